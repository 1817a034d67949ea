//! The routes that stream the output of a job.

use ancor_conductor::Result;
use ancor_conductor::jobs::JobHandle;
use ancor_sites::transport::Streams;
use tokio::sync::{mpsc, oneshot};

use crate::api::operations::jobs::{JobArguments, JobLog, JobPath};
use crate::api::{ApiResult, Caller, Json, Output, Path, Problem, Query, spawn_offloaded};
use crate::server::stream::{events, plain_text, received, relay};

/// Run a job
///
/// The run continues if the client disconnects. All its output arrives as `stdout`.
#[utoipa::path(post, path = "/v1/environments/{slug}/jobs/{name}/runs", params(JobPath),
    request_body = JobArguments, operation_id = "run_job",
    responses((status = 200, body = Output, content_type = "text/event-stream")))]
pub async fn run(
    caller: Caller,
    Path(path): Path<JobPath>,
    Json(body): Json<JobArguments>,
) -> ApiResult {
    let start = async move |job: &JobHandle| job.start(&body.arguments).await;
    let follow = async |job: &JobHandle, run, streams: Streams| {
        Ok(job.follow(run, streams.output).await?.exit_status())
    };
    Ok(events(received(stream(&caller, path, start, follow).await?)))
}

/// Read what a run of a job has printed
#[utoipa::path(get, path = "/v1/environments/{slug}/jobs/{name}/logs", params(JobPath, JobLog),
    operation_id = "job_logs", responses((status = 200, body = String, content_type = "text/plain")))]
pub async fn logs(
    caller: Caller,
    Path(path): Path<JobPath>,
    Query(log): Query<JobLog>,
) -> ApiResult {
    let find = async move |job: &JobHandle| job.find_run(log.run).await;
    let print = async move |job: &JobHandle, run, streams: Streams| {
        job.print_log(&run, log.follow == Some(true), streams.output).await.map(|()| 0)
    };
    Ok(plain_text(stream(&caller, path, find, print).await?))
}

/// An error of `begin` becomes the response's status. The response then carries what `print` prints.
async fn stream<T>(
    caller: &Caller,
    path: JobPath,
    begin: impl AsyncFnOnce(&JobHandle) -> Result<T> + Send + 'static,
    print: impl AsyncFnOnce(&JobHandle, T, Streams) -> Result<i32> + Send + 'static,
) -> ApiResult<mpsc::Receiver<Output>> {
    let ((reply, replied), (sender, receiver)) = (oneshot::channel(), mpsc::channel(16));
    spawn_offloaded(caller, async move |caller| {
        let beginning = async {
            let job = path.open(caller).await?;
            begin(&job).await.map(|begun| (job, begun))
        };
        let (job, begun) = match beginning.await {
            Ok(both) => both,
            Err(error) => return drop(reply.send(Err(error))),
        };
        let _ = reply.send(Ok(()));
        relay(caller.clone(), sender, &mut tokio::io::empty(), async |streams| {
            print(&job, begun, streams).await
        })
        .await;
    });
    replied.await.map_err(Problem::internal)??;
    Ok(receiver)
}
