//! Planning, and every kind of change.

use ancor_compiler::yaml;
use ancor_conductor::Error;
use ancor_conductor::change::{self, Staging, StoredPlan};
use ancor_conductor::state::plan_file::PlanFile;
use ancor_conductor::state::token::Scope;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::environments::Slug;
use crate::api::{
    Action, Apply, ChangeRequest, PlanRequest, Planned, PostedPlan, PostedSpec, Update,
};
use crate::server::access::Caller;
use crate::server::extract::{Body, Json, Path, require_type};
use crate::server::stream::events;
use crate::server::{Answer, apart, runs};

/// Plan a spec with its files
///
/// Unless asked to `store` the plan, this changes nothing and does not wait for a running change.
#[utoipa::path(post, path = "/v1/environments/{slug}/plans", params(Slug), request_body = PlanRequest,
    responses((status = 200, body = Planned)))]
pub async fn plan(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Json(request): Json<PlanRequest>,
) -> Answer<Json<Planned>> {
    let (name, PlanRequest { apply, waivers, store, with_file, no_refresh }) =
        (caller.name(&slug).await?, request);
    if store {
        caller.require(Scope::Operate).map_err(|_| {
            Error::Forbidden("storing a plan needs a token with the `operate` scope. Add --out FILE or --dry-run".into())
        })?;
    }
    let may_not_read_secrets = caller.require(Scope::Hiera).is_err();
    let planned = apart(&caller.server, async move |server| {
        let staging = Staging {
            waivers,
            dry_run: !store,
            no_refresh,
            only_plans: true,
            may_not_read_secrets,
        };
        let change = Action::Apply(apply).stage(&server.context, &name, &staging).await?;
        Planned::of(&change, with_file)?.saving(change, &staging).await
    });
    planned.await.map(Json)
}

/// Show the pending plan, and why it is stale if it is
#[utoipa::path(get, path = "/v1/environments/{slug}/plan", params(Slug), responses((status = 200, body = StoredPlan)))]
pub async fn pending_plan(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
) -> Answer<Json<StoredPlan>> {
    let name = caller.existing(&slug).await?;
    apart(&caller.server, async move |server| change::show_plan(&server.context, &name, None).await)
        .await
        .map(Json)
}

/// Show the plan in a file, and why it is stale if it is
#[utoipa::path(post, path = "/v1/environments/{slug}/plan-file", params(Slug), request_body = PostedPlan,
    responses((status = 200, body = StoredPlan)))]
pub async fn plan_file(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Json(PostedPlan { file }): Json<PostedPlan>,
) -> Answer<Json<StoredPlan>> {
    let name = caller.name(&slug).await?;
    let shown = apart(&caller.server, async move |server| {
        change::show_plan(&server.context, &name, Some(PlanFile::from_bytes("this", &file.0)?))
            .await
    });
    shown.await.map(Json)
}

/// Plan bare ARML, and make that the pending plan
///
/// Makes the environment if need be. The spec's files must be in the role library.
#[utoipa::path(post, path = "/v1/environments/{slug}/plan", params(Slug),
    request_body(content = String, content_type = "application/yaml"), responses((status = 202, body = Planned)))]
pub async fn plan_arml(
    caller: Caller,
    slug: Path<Slug>,
    headers: HeaderMap,
    Body(arml): Body,
) -> Answer<Response> {
    require_type(&headers, &["application/yaml", "application/x-yaml", "text/yaml"])?;
    let text = yaml::decode("spec.yaml", &arml).map_err(Error::from)?.text().into();
    let spec = PostedSpec { text, name: None, folders: Default::default() };
    let apply = Apply {
        spec,
        values: Default::default(),
        site: None,
        replace_spec: false,
        update_library: false,
    };
    let request = PlanRequest {
        apply,
        waivers: Default::default(),
        store: true,
        with_file: false,
        no_refresh: false,
    };
    Ok((StatusCode::ACCEPTED, plan(caller, slug, Json(request)).await?).into_response())
}

/// Make any change, or show its plan
///
/// The change runs in the background, whether or not the caller stays. With
/// `Accept: text/event-stream` the answer follows it to its end.
#[utoipa::path(post, path = "/v1/environments/{slug}/changes", params(Slug), request_body = ChangeRequest,
    responses(
        (status = 202, body = Planned),
        (status = 200, description = "A dry run, or the events",
            content((Planned = "application/json"), (Update = "text/event-stream")))))]
pub async fn change(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    headers: HeaderMap,
    Json(request): Json<ChangeRequest>,
) -> Answer<Response> {
    let name = match request.action {
        Action::Apply(_) | Action::CommitFile { .. } => caller.name(&slug).await?,
        _ => caller.existing(&slug).await?,
    };
    let is_dry = request.dry_run;
    let runs::Accepted { planned, mut updates } =
        runs::start(&caller.server, name, request).await?;
    let accepted = headers.get(header::ACCEPT).and_then(|it| it.to_str().ok());
    Ok(if is_dry {
        Json(planned).into_response()
    } else if accepted.is_some_and(|it| it.contains("text/event-stream")) {
        let rest = stream::poll_fn(move |context| updates.poll_recv(context));
        events(stream::iter([Update::Plan { plan: planned.into() }]).chain(rest))
    } else {
        (StatusCode::ACCEPTED, Json(planned)).into_response()
    })
}

/// Stop a change after the steps that are running
///
/// Any server takes this, whichever runs the change. A commit goes on from there.
#[utoipa::path(post, path = "/v1/environments/{slug}/halt", params(Slug), responses((status = 202)))]
pub async fn halt(caller: Caller, Path(Slug { slug }): Path<Slug>) -> Answer<StatusCode> {
    change::halt(&caller.server.context, &caller.existing(&slug).await?).await?;
    Ok(StatusCode::ACCEPTED)
}
