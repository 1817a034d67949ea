//! The routes that plan a spec and start a change.

use ancor_compiler::yaml;
use ancor_conductor::Error;
use ancor_conductor::change::StageOptions;
use ancor_conductor::state::token::Scope;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;

use crate::api::{
    Action, ApiResult, Apply, Body, Caller, ChangeRequest, Json, Path, PlanRequest, Planned,
    PostedSpec, Slug, Update, offload, require_type,
};
use crate::server::error::ServerError;
use crate::server::runs;
use crate::server::state::State;
use crate::server::stream::reply_to_change;

/// Plan a spec with its files
///
/// Unless asked to `store` the plan, this changes nothing and does not wait for a running change.
#[utoipa::path(post, path = "/v1/environments/{slug}/plans", params(Slug),
    request_body = PlanRequest, responses((status = 200, body = Planned)))]
pub async fn plan(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Json(request): Json<PlanRequest>,
) -> ApiResult<Json<Planned>> {
    let PlanRequest { apply, waivers, store, with_file, no_refresh } = request;
    let name = caller.name(&slug).await?;
    if store && caller.require(Scope::Operate).is_err() {
        return Err(Error::from(ServerError::MayNotStorePlan).into());
    }
    let (dry_run, may_not_read_secrets) = (!store, caller.require(Scope::Hiera).is_err());
    let options = StageOptions {
        waivers,
        dry_run,
        no_refresh,
        plan_only: true,
        may_not_read_secrets,
        may_not_run_code: caller.require(Scope::Operate).is_err(),
        ..StageOptions::default()
    };
    let planned = offload(&caller.context, async move |context| {
        let change = Action::Apply(apply).stage(context, &name, &options).await?;
        let planned = Planned::of(&change, with_file)?;
        if store {
            change.save().await?;
        }
        Ok(planned)
    });
    planned.await.map(Json)
}

/// Plan a spec that is sent as plain ARML, and store the pending plan
///
/// Creates the environment if needed. The spec's files must be in the role library.
#[utoipa::path(post, path = "/v1/environments/{slug}/plan", params(Slug),
    request_body(content = String, content_type = "application/yaml"),
    responses((status = 202, body = Planned)))]
pub async fn plan_arml(
    caller: Caller,
    slug: Path<Slug>,
    headers: HeaderMap,
    Body(arml): Body,
) -> ApiResult {
    require_type(&headers, &["application/yaml", "application/x-yaml", "text/yaml"])?;
    let text = yaml::decode("spec.yaml", &arml).map_err(Error::from)?.text().into();
    let spec = PostedSpec { text, name: None, folders: Default::default() };
    let (values, waivers) = Default::default();
    let apply = Apply { spec, values, site: None, replace_spec: false, update_library: false };
    let request = PlanRequest { apply, waivers, store: true, with_file: false, no_refresh: false };
    Ok((StatusCode::ACCEPTED, plan(caller, slug, Json(request)).await?).into_response())
}

/// Make any change, or show its plan
///
/// The change runs in the background, even if the client disconnects. With `Accept:
/// text/event-stream`, the response streams the change's events until it ends.
#[utoipa::path(post, path = "/v1/environments/{slug}/changes", params(Slug),
    request_body = ChangeRequest,
    responses(
        (status = 202, body = Planned),
        (status = 200, description = "A dry run, or the events",
            content((Planned = "application/json"), (Update = "text/event-stream")))))]
pub async fn change(
    server: State,
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    headers: HeaderMap,
    Json(request): Json<ChangeRequest>,
) -> ApiResult {
    let name = match request.action {
        Action::Apply(_) | Action::CommitFile { .. } => caller.name(&slug).await?,
        _ => caller.existing(&slug).await?,
    };
    let is_dry = request.dry_run;
    let runs::Accepted { planned, updates } = runs::start(&server, &caller, name, request).await?;
    Ok(reply_to_change(&headers, is_dry, planned, |plan| Update::Plan { plan }, updates))
}
