//! The router: the shared operations of `api`, and the routes that only a server has. The OpenAPI
//! document is built from the same tables.

mod changes;
mod environments;
mod events;
mod hosts;
mod instances;
mod jobs;
mod puppet;
mod specs;
mod status;

use std::sync::Arc;

use ancor_conductor::query::Subject;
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
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};
use utoipa_axum::routes;

use super::access;
use crate::api::operations::graph::PictureFormat;
use crate::api::operations::supervision::Doctor;
use crate::api::{Need, Problem, operations, route_with};
use crate::server::state::{Server, State};
use crate::text::word;

type Routes = OpenApiRouter<Arc<Server>>;

/// The size limits of bodies, which are held in memory. `FILES` fits a folder of 256 MiB in base64.
pub(super) const SMALL: usize = 1 << 20;
const REPORT: usize = 64 << 20;
const FILES: usize = 512 << 20;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "ancor",
        description = "Plans and changes systems, and gives Puppet masters their data."
    ),
    components(schemas(Problem, PictureFormat, Subject))
)]
struct Document;

pub(super) fn all(server: &Arc<Server>, dashboard: Router<Arc<Server>>) -> Router {
    // These routes stream, start a change in the background, or have no command of their own.
    let own = [
        (Need::Valid, routes!(status::version)),
        (Need::READ_ALL, route_with::<Doctor, _, _>("_doctor", status::doctor)),
        (Need::Valid, routes!(status::openapi)),
        (Need::HIERA, routes!(puppet::report)),
        (Need::READ, routes!(instances::show)),
        (Need::READ, routes!(instances::logs)),
        (Need::READ, routes!(jobs::logs)),
        (Need::READ, routes!(events::watch)),
        (Need::READ_ALL, routes!(status::metrics)),
        (Need::PLAN, routes!(changes::plan)),
        (Need::PLAN, routes!(specs::check)),
        (Need::PLAN, routes!(specs::compile)),
        (Need::PLAN, routes!(specs::diff)),
        (Need::OPERATE, routes!(environments::edit, environments::remove)),
        (Need::OPERATE, routes!(changes::plan_arml)),
        (Need::OPERATE, routes!(changes::change)),
        (Need::OPERATE, routes!(instances::add)),
        (Need::OPERATE, routes!(instances::replace, instances::remove)),
        (Need::OPERATE, routes!(instances::replace_all)),
        (Need::OPERATE, routes!(instances::exec)),
        (Need::OPERATE, routes!(jobs::run)),
        (Need::OPERATE_ALL, routes!(hosts::change_hosts)),
    ];
    let authorize =
        |need| from_fn_with_state((server.clone(), need, body_limit(need)), access::authorize);
    let mut all = Routes::with_openapi(Document::openapi())
        .merge(described(routes!(status::health), None))
        .route("/v1/", get(status::version).route_layer(authorize(Need::Valid)));
    for (need, route) in operations::table().into_iter().chain(own) {
        all = all.merge(described(route, Some(need)).route_layer(authorize(need)));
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
    router.layer(from_fn_with_state(server.clone(), measure_and_harden)).with_state(server.clone())
}

/// Measures and hardens each response. This is one layer, since axum clones each layer per request.
async fn measure_and_harden(server: State, request: Request, next: Next) -> Response {
    harden(server.metrics.measure(request, next).await)
}

fn body_limit(need: Need) -> usize {
    match need {
        Need::Scope(Scope::Hiera) => REPORT,
        Need::Scope(Scope::Plan | Scope::Operate) | Need::Everywhere(Scope::Operate) => FILES,
        _ => SMALL,
    }
}

/// Adds the scope that a route needs, and the form of its errors, to its description.
fn described(route: UtoipaMethodRouter<Arc<Server>>, need: Option<Need>) -> Routes {
    let mut routes = Routes::new().routes(route);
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
        let operations = [&mut path.get, &mut path.post, &mut path.put, &mut path.delete];
        for operation in operations.into_iter().flatten() {
            operation.security =
                scopes.clone().map(|scopes| vec![SecurityRequirement::new("token", scopes)]);
            operation.responses.responses.insert("default".into(), problem.clone().into());
            // Every released id starts with an underscore.
            let id = operation.operation_id.get_or_insert_default();
            *id = format!("_{}", id.trim_start_matches('_'));
        }
    }
    routes
}

/// Stops caches from keeping an instance's data, and browsers from running text in a log or
/// picture.
fn harden(mut response: Response) -> Response {
    let policy = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'";
    let fixed = [
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, policy),
    ];
    for (name, value) in fixed {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
