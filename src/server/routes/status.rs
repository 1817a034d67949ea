//! The routes about the server itself: its version, health, metrics and OpenAPI document.

use std::time::Duration;

use ancor_conductor::query::Finding;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::operations::supervision::Doctor;
use crate::api::{ApiResult, Caller, Json, Operation, Problem, Version, offload};
use crate::server::runs;
use crate::server::state::State;

/// This is shorter than the usual timeout of a load balancer's health check.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, ToSchema)]
#[schema(as = ServerHealth)]
pub struct Health {
    /// Always `ok`.
    status: &'static str,
}

/// Show the server's version
#[utoipa::path(get, path = "/v1", responses((status = 200, body = Version)))]
pub async fn version() -> Json<Version> {
    Json(Version::own())
}

/// Check that the server reaches its store, can do its background work, and is not stopping
#[utoipa::path(get, path = "/v1/health", responses((status = 200, body = Health)))]
pub async fn health(server: State) -> ApiResult<Json<Health>> {
    let unavailable = |code, why| Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, code, why));
    match tokio::time::timeout(HEALTH_TIMEOUT, server.context.store().stamps()).await {
        _ if server.runs.is_stopping() => Err(runs::stopping()),
        Ok(Ok(_)) if server.failures.all().is_empty() => Ok(Json(Health { status: "ok" })),
        Ok(Ok(_)) => unavailable(
            "supervisor",
            "the supervisor or other background work is failing. `ancor doctor` and the server's \
             log say why",
        ),
        // This route needs no token, so the response does not give the cause.
        _ => unavailable("store", "the store does not answer"),
    }
}

/// Describe the API
#[utoipa::path(get, path = "/v1/openapi.json", responses((status = 200, body = Object)))]
pub async fn openapi(server: State) -> Response {
    Json(server.document.get()).into_response()
}

/// Get metrics for Prometheus
#[utoipa::path(get, path = "/metrics",
    responses((status = 200, body = String, content_type = "application/openmetrics-text")))]
pub async fn metrics(server: State) -> ApiResult {
    let text =
        offload(&server, async |server| server.metrics.render(&server.context).await).await?;
    let media_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, media_type)], text).into_response())
}

/// Serves [`Doctor`], and adds the failures of this server's background work.
pub async fn doctor(server: State, caller: Caller) -> ApiResult<Json<Vec<Finding>>> {
    let mut findings = offload(&caller, async |caller| Doctor::run(caller, ()).await).await?;
    let failures = server.failures.all().into_iter();
    findings.extend(failures.map(|(work, why)| Finding::new(work, Err(why), true)));
    Ok(Json(findings))
}
