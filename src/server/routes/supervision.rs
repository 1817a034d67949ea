//! Health, and the supervisor.

use ancor_conductor::query::{self, StatusRow, Supervision};
use ancor_conductor::reconcile::Decision;
use ancor_conductor::state::health::{Sample, Span};
use ancor_conductor::supervisor::{self, Instruction};
use axum::response::Response;
use jiff::Timestamp;

use super::environments::Slug;
use super::instances::Id;
use crate::server::access::Caller;
use crate::server::extract::{Json, Page, Path, Query, Within};
use crate::server::{Answer, apart};

/// Run the ready checks now
#[utoipa::path(get, path = "/v1/environments/{slug}/status", params(Slug, Page), responses((status = 200, body = [StatusRow])))]
pub async fn status(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    page: Page,
) -> Answer<Response> {
    let name = caller.existing(&slug).await?;
    let rows =
        apart(&caller.server, async move |server| query::status(&server.context, &name).await)
            .await?;
    Ok(page.of(rows, |it| it))
}

/// List the supervisor's last decisions, oldest first
#[utoipa::path(get, path = "/v1/environments/{slug}/decisions", params(Slug, Page), responses((status = 200, body = [Decision])))]
pub async fn decisions(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    page: Page,
) -> Answer<Response> {
    Ok(page.of(
        query::list_decisions(&caller.server.context, &caller.existing(&slug).await?).await?,
        |it| it,
    ))
}

/// Pause or resume the supervisor, or set an environment's lifetime
#[utoipa::path(post, path = "/v1/environments/{slug}/supervision", params(Slug), request_body = Instruction,
    responses((status = 200, body = Supervision)))]
pub async fn instruct(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Json(instruction): Json<Instruction>,
) -> Answer<Json<Supervision>> {
    let name = caller.existing(&slug).await?;
    Ok(Json(
        supervisor::instruct(&caller.server.context, &name, &instruction, Timestamp::now()).await?,
    ))
}

/// List how an instance's health has changed, oldest first
#[utoipa::path(get, path = "/v1/instances/{id}/checks", params(Id, Within, Page), responses((status = 200, body = [Span])))]
pub async fn checks(
    caller: Caller,
    Path(Id { id }): Path<Id>,
    Query(within): Query<Within>,
    page: Page,
) -> Answer<Response> {
    let node = caller.instance(within.environment.as_deref(), &id).await?;
    Ok(page.of(query::list_checks(&caller.server.context, node.environment(), &id).await?, |it| it))
}

/// List a role's last samples, oldest first
#[utoipa::path(get, path = "/v1/roles/{role}/metrics", params(("role" = String, Path), Within, Page),
    responses((status = 200, body = [Sample])))]
pub async fn samples(
    caller: Caller,
    Path(role): Path<String>,
    Query(within): Query<Within>,
    page: Page,
) -> Answer<Response> {
    let (environment, role) = caller.role(within.environment.as_deref(), &role).await?;
    Ok(page.of(query::list_samples(&caller.server.context, &environment, &role).await?, |it| it))
}
