//! Running work on a thread of its own, so that planning delays no Hiera lookup, and a client that
//! disconnects does not cancel the work.

use ancor_conductor::Result;
use tokio::task::JoinHandle;

use super::{ApiResult, Problem};

/// The stack size of a main thread, so that a server can plan anything that the command line can.
pub const STACK_SIZE: usize = 8 << 20;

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
    let shared = shared.clone();
    tokio::task::spawn_blocking(move || tokio::runtime::Handle::current().block_on(work(&shared)))
}
