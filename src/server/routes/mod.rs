//! Every route, under what it asks of a token. The OpenAPI document comes from the same table.

mod changes;
mod environments;
mod events;
mod instances;
mod puppet;
mod specs;
mod supervision;
mod templates;
mod traces;
mod upkeep;

use std::sync::Arc;

use ancor_conductor::state::token::Scope;
use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::access::{self, Need};
use super::{Server, State};
use crate::api::Problem;
use crate::output::word;

type Routes = OpenApiRouter<Arc<Server>>;

/// Bodies are held in memory. The largest has room for a folder of 256 MiB in base64.
pub(super) const SMALL: usize = 1 << 20;
const REPORT: usize = 64 << 20;
const FILES: usize = 512 << 20;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "ancor",
        description = "Plans and changes systems, and gives Puppet masters their data."
    ),
    components(schemas(Problem, crate::api::PictureFormat, ancor_conductor::query::Subject))
)]
struct Document;

pub(super) fn all(server: &Arc<Server>, dashboard: Router<Arc<Server>>) -> Router {
    let valid = Routes::new()
        .routes(routes!(upkeep::version))
        .route("/v1/", get(upkeep::version))
        .routes(routes!(upkeep::openapi));
    let hiera = Routes::new()
        .routes(routes!(puppet::data))
        .routes(routes!(puppet::value))
        .routes(routes!(puppet::classify))
        .routes(routes!(puppet::export))
        .routes(routes!(puppet::inventory))
        .routes(routes!(puppet::report));
    let read = Routes::new()
        .routes(routes!(environments::list))
        .routes(routes!(environments::show))
        .routes(routes!(environments::history))
        .routes(routes!(environments::drift))
        .routes(routes!(changes::pending_plan))
        .routes(routes!(environments::graph))
        .routes(routes!(environments::goals))
        .routes(routes!(environments::roles))
        .routes(routes!(environments::tasks))
        .routes(routes!(environments::volumes))
        .routes(routes!(instances::list))
        .routes(routes!(instances::show))
        .routes(routes!(instances::logs))
        .routes(routes!(supervision::status))
        .routes(routes!(supervision::decisions))
        .routes(routes!(supervision::checks))
        .routes(routes!(supervision::samples))
        .routes(routes!(events::watch));
    let read_all = Routes::new().routes(routes!(upkeep::metrics)).routes(routes!(upkeep::doctor));
    let plan = Routes::new()
        .routes(routes!(changes::plan))
        .routes(routes!(changes::plan_file))
        .routes(routes!(specs::check))
        .routes(routes!(specs::compile))
        .routes(routes!(specs::diff));
    let request = Routes::new()
        .routes(routes!(templates::list))
        .routes(routes!(templates::show))
        .routes(routes!(templates::requests, templates::ask))
        .routes(routes!(templates::request, templates::act));
    let operate = Routes::new()
        .routes(routes!(environments::add))
        .routes(routes!(environments::edit, environments::remove))
        .routes(routes!(environments::purge))
        .routes(routes!(changes::plan_arml))
        .routes(routes!(changes::change))
        .routes(routes!(changes::halt))
        .routes(routes!(supervision::instruct))
        .routes(routes!(traces::list))
        .routes(routes!(traces::show))
        .routes(routes!(instances::add))
        .routes(routes!(instances::replace, instances::remove))
        .routes(routes!(instances::replace_all))
        .routes(routes!(instances::exec));
    let operate_all = Routes::new()
        .routes(routes!(templates::publish, templates::withdraw))
        .routes(routes!(upkeep::tokens, upkeep::create_token))
        .routes(routes!(upkeep::revoke_token))
        .routes(routes!(upkeep::export_state, upkeep::import_state));
    let groups = [
        (None, SMALL, Routes::new().routes(routes!(upkeep::health))),
        (Some(Need::Valid), SMALL, valid),
        (Some(Need::Scope(Scope::Hiera)), REPORT, hiera),
        (Some(Need::Scope(Scope::Read)), SMALL, read),
        (Some(Need::Everywhere(Scope::Read)), SMALL, read_all),
        (Some(Need::Scope(Scope::Plan)), FILES, plan),
        (Some(Need::Everywhere(Scope::Request)), SMALL, request),
        (Some(Need::Scope(Scope::Operate)), FILES, operate),
        (Some(Need::Everywhere(Scope::Operate)), FILES, operate_all),
    ];

    let mut all = Routes::with_openapi(Document::openapi());
    for (need, limit, mut routes) in groups {
        describe(&mut routes, need);
        if let Some(need) = need {
            routes = routes
                .route_layer(from_fn_with_state((server.clone(), need, limit), access::admit));
        }
        all = all.merge(routes);
    }
    let (router, mut document) = all.split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    server.document.get_or_init(|| document);

    let unknown = |status, code| {
        move || async move {
            Problem::new(status, code, "there is no such route; /v1/openapi.json lists them")
        }
    };
    let mut router = router
        .merge(dashboard)
        .fallback(unknown(StatusCode::NOT_FOUND, "no-route"))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED, "no-route"));
    if !server.has_tokens {
        router = router.layer(from_fn(access::refuse_foreign));
    }
    router.layer(from_fn_with_state(server.clone(), surround)).with_state(server.clone())
}

/// What every request gets. It is one layer, because each copies all those inside it per request.
async fn surround(server: State, request: Request, next: Next) -> Response {
    harden(server.metrics.measure(request, next).await)
}

/// Adds to the document what every route of a group has in common.
fn describe(routes: &mut Routes, need: Option<Need>) {
    let problem = ResponseBuilder::new()
        .description("Refused or failed")
        .content("application/problem+json", Content::new(Some(Ref::from_schema_name("Problem"))))
        .build();
    let scopes = need.map(|need| match need {
        Need::Valid => Vec::new(),
        Need::Scope(scope) => vec![word(scope)],
        Need::Everywhere(scope) => vec![word(scope), "all-environments".into()],
    });
    for path in routes.get_openapi_mut().paths.paths.values_mut() {
        for operation in
            [&mut path.get, &mut path.post, &mut path.put, &mut path.delete].into_iter().flatten()
        {
            operation.security =
                scopes.clone().map(|scopes| vec![SecurityRequirement::new("token", scopes)]);
            operation.responses.responses.insert("default".into(), problem.clone().into());
            // Handlers in different modules share names.
            let module = operation.tags.iter().flatten().next().cloned().unwrap_or_default();
            operation.operation_id =
                operation.operation_id.take().map(|id| format!("{module}_{id}"));
        }
    }
}

/// No cache may keep an instance's data, and no browser may run a user's text in a log or a picture.
fn harden(mut response: Response) -> Response {
    let fixed = [
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
        ),
    ];
    for (name, value) in fixed {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
