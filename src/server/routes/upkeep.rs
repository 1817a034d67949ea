//! The server itself: its health, its tokens and its state.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_conductor::query::{self, Finding};
use ancor_conductor::state::backup;
use ancor_conductor::state::state_file::{StateFile, StateSummary};
use ancor_conductor::state::token::{self, Grant, NewToken, Scope, Token};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::{Problem, Version};
use crate::server::extract::{Body, Json, Page, Path, Query};
use crate::server::{Answer, State, apart, runs};

/// Shorter than a load balancer's usual patience.
const HEALTH_TIME: Duration = Duration::from_secs(2);

#[derive(Serialize, ToSchema)]
#[schema(as = ServerHealth)]
pub struct Health {
    /// Always `ok`.
    status: &'static str,
}

// A mistyped `environment` must not make a token for all.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    /// For people, and for the server's log.
    name: String,
    scopes: BTreeSet<Scope>,
    /// The only environment that it may see or change.
    environment: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Import {
    /// Forget an environment that differs from the file's one of that name.
    replace: Option<bool>,
}

/// Tell the server's version
#[utoipa::path(get, path = "/v1", responses((status = 200, body = Version)))]
pub async fn version() -> Json<Version> {
    Json(Version::own())
}

/// Tell whether the server reaches its store, can do its background work, and is not stopping
#[utoipa::path(get, path = "/v1/health", responses((status = 200, body = Health)))]
pub async fn health(server: State) -> Answer<Json<Health>> {
    match tokio::time::timeout(HEALTH_TIME, server.context.store().stamps()).await {
        _ if server.runs.is_stopping() => Err(runs::stopping()),
        Ok(Ok(_)) if !server.troubles.all().is_empty() => Err(Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "supervisor",
            "the supervisor or other background work is failing. `ancor doctor` and the server's log say why",
        )),
        Ok(Ok(_)) => Ok(Json(Health { status: "ok" })),
        // Anyone may ask, so the cause goes only to the log.
        _ => {
            Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "store", "the store does not answer"))
        }
    }
}

/// Describe the API
#[utoipa::path(get, path = "/v1/openapi.json", responses((status = 200, body = Object)))]
pub async fn openapi(server: State) -> Response {
    Json(server.document.get()).into_response()
}

/// Give metrics to Prometheus
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "application/openmetrics-text")))]
pub async fn metrics(server: State) -> Answer<Response> {
    let text = apart(&server, async |server| server.metrics.render(&server.context).await).await?;
    Ok((
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        text,
    )
        .into_response())
}

/// Check the server's machine, the sites and the environments
#[utoipa::path(get, path = "/v1/doctor", responses((status = 200, body = [Finding])))]
pub async fn doctor(server: State) -> Answer<Json<Vec<Finding>>> {
    let mut findings = apart(&server, async |server| query::doctor(&server.context).await).await?;
    findings.extend(
        server.troubles.all().into_iter().map(|(work, why)| Finding::new(work, Err(why), true)),
    );
    Ok(Json(findings))
}

/// List the tokens that are not revoked
#[utoipa::path(get, path = "/v1/tokens", params(Page), responses((status = 200, body = [Token])))]
pub async fn tokens(server: State, page: Page) -> Answer<Response> {
    Ok(page.of(token::list(&server.context).await?, |it| it))
}

/// Make a token
///
/// Its text is in this answer and nowhere else.
#[utoipa::path(post, path = "/v1/tokens", request_body = TokenRequest, responses((status = 201, body = NewToken)))]
pub async fn create_token(server: State, Json(request): Json<TokenRequest>) -> Answer<Response> {
    let TokenRequest { name, scopes, environment } = request;
    let grant = Grant { name, scopes, environment };
    let token = apart(&server, async |server| token::create(&server.context, grant).await).await?;
    Ok((StatusCode::CREATED, Json(token)).into_response())
}

/// Revoke a token
#[utoipa::path(delete, path = "/v1/tokens/{id}", params(("id" = String, Path, description = "Its id or name")),
    responses((status = 200, body = Token)))]
pub async fn revoke_token(server: State, Path(id): Path<String>) -> Answer<Json<Token>> {
    apart(&server, async move |server| token::revoke(&server.context, &id).await).await.map(Json)
}

/// Export all the state
#[utoipa::path(get, path = "/v1/state", responses((status = 200, body = String, content_type = "application/x-ndjson")))]
pub async fn export_state(server: State) -> Answer<Response> {
    let text =
        apart(&server, async |server| Ok(backup::export(&server.context).await?.to_text())).await?;
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], text).into_response())
}

/// Import an exported state
#[utoipa::path(post, path = "/v1/state", params(Import), request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, body = StateSummary)))]
pub async fn import_state(
    server: State,
    Query(import): Query<Import>,
    Body(body): Body,
) -> Answer<Json<StateSummary>> {
    apart(&server, async move |server| {
        let file = StateFile::from_bytes(&body)?;
        let summary = file.summary();
        backup::import(&server.context, file, import.replace == Some(true))
            .await
            .map(|()| Json(summary))
    })
    .await
}
