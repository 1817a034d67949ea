//! Running work on a thread of its own, so that planning delays no Hiera lookup, and a client that
//! disconnects does not cancel the work.

use std::sync::LazyLock;

use ancor_conductor::Result;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;

use super::{ApiResult, Problem};

/// The stack size of a main thread, so that a server can plan anything that the command line can.
pub const STACK_SIZE: usize = 8 << 20;

/// A runtime that only supplies threads. The work waits for SQLite, which runs on the main runtime's
/// blocking threads. If the two shared a pool, a burst of requests could fill it and deadlock.
static POOL: LazyLock<Runtime> = LazyLock::new(|| {
    let pool = Builder::new_current_thread().thread_stack_size(STACK_SIZE).build();
    pool.expect("a runtime without drivers needs nothing from the system")
});

/// Runs `work` on its own thread with a clone of `shared`, and waits for the result.
pub async fn offload<S: Clone + Send + 'static, T: Send + 'static>(
    shared: &S,
    work: impl AsyncFnOnce(&S) -> Result<T> + Send + 'static,
) -> ApiResult<T> {
    Ok(spawn_offloaded(shared, work).await.map_err(Problem::internal)??)
}

pub fn spawn_offloaded<S: Clone + Send + 'static, T: Send + 'static>(
    shared: &S,
    work: impl AsyncFnOnce(&S) -> T + Send + 'static,
) -> JoinHandle<T> {
    let (shared, runtime) = (shared.clone(), Handle::current());
    POOL.spawn_blocking(move || runtime.block_on(work(&shared)))
}

#[test]
fn offloaded_work_leaves_the_blocking_threads_to_the_store() {
    let runtime =
        Builder::new_multi_thread().max_blocking_threads(1).enable_time().build().unwrap();
    let _entered = runtime.enter();
    let work = spawn_offloaded(&(), async |()| {
        let query = tokio::task::spawn_blocking(|| "rows");
        tokio::time::timeout(std::time::Duration::from_secs(60), query).await
    });
    assert_eq!(runtime.block_on(work).unwrap().expect("a deadlock").unwrap(), "rows");
}
