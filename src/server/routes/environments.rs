//! The original ANCOR's routes for committing and removing an environment.

use ancor_conductor::query::EnvironmentRow;
use axum::http::StatusCode;
use axum::response::IntoResponse;

use crate::api::operations::environments::{EnvironmentEdit, Protect};
use crate::api::{
    Action, ApiResult, Caller, ChangeRequest, Json, Operation, Path, Planned, Problem, Slug,
    offload,
};
use crate::server::runs;
use crate::server::state::State;

/// Commit, or set the protection
///
/// A commit runs in the background, and the environment is `locked` until it ends.
#[utoipa::path(put, path = "/v1/environments/{slug}", params(Slug), request_body = EnvironmentEdit,
    responses((status = 202, body = Planned), (status = 200, body = EnvironmentRow)))]
pub async fn edit(
    server: State,
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Json(edit): Json<EnvironmentEdit>,
) -> ApiResult {
    let name = caller.existing(&slug).await?;
    match (edit.commit, edit.protected) {
        (Some(true), None) => {
            let accepted =
                runs::start(&server, &caller, name, ChangeRequest::of(Action::Commit {})).await?;
            Ok((StatusCode::ACCEPTED, Json(accepted.planned)).into_response())
        }
        (None | Some(false), Some(_)) => {
            let input = (Path(Slug { slug }), Json(edit));
            let edited = offload(&caller, async |caller| Protect::run(caller, input).await);
            Ok(Json(edited.await?).into_response())
        }
        _ => Err(Problem::malformed(
            r#"send either {"commit": true} or {"protected": true or false}"#,
        )),
    }
}

/// Remove an environment and all that runs in it, in the background
#[utoipa::path(delete, path = "/v1/environments/{slug}", params(Slug),
    responses((status = 200, body = Planned)))]
pub async fn remove(server: State, caller: Caller, path: Path<Slug>) -> ApiResult<Json<Planned>> {
    let request = ChangeRequest::of(Action::RemoveEnvironment {});
    let runs::Accepted { planned, mut updates } =
        runs::start(&server, &caller, caller.existing(&path.0.slug).await?, request).await?;
    // An empty environment is removed before the response is sent.
    while planned.report.steps.is_empty() && updates.recv().await.is_some() {}
    Ok(Json(planned))
}
