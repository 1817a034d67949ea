//! The dashboard: pages rendered on the server, with forms that do what the API does. A handler
//! returns data in a [`Page`](page::Page). Only `page` produces HTML, so all data is escaped.

mod catalogue;
mod chart;
mod details;
mod editor;
mod environments;
mod form;
mod hosts;
mod page;
mod requests;
mod review;
mod session;
mod tally;
mod timeline;
mod topology;

use std::sync::Arc;

use ancor_conductor::Result;
use axum::extract::DefaultBodyLimit;
use axum::http::header;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use axum::{Extension, Router};

use super::routes::SMALL;
use crate::api::Need;
use crate::server::state::Server;

/// The size limit of a form that contains a spec.
const LARGE: usize = 32 << 20;

const ASSETS: [(&str, &str, &str); 4] = [
    ("/assets/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/assets/live.js", "text/javascript; charset=utf-8", include_str!("assets/live.js")),
    ("/assets/editor.js", "text/javascript; charset=utf-8", include_str!("assets/editor.js")),
    ("/assets/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

pub(super) fn routes(server: &Arc<Server>) -> Result<Router<Arc<Server>>> {
    let valid = Router::new()
        .route("/", get(environments::overview))
        .route("/sign-out", post(session::sign_out));
    let read = Router::new()
        .route("/environments/{slug}", get(environments::show))
        .route("/environments/{slug}/steps", get(timeline::show))
        .route("/environments/{slug}/history", get(environments::history))
        .route("/environments/{slug}/roles/{role}", get(details::role))
        .route("/environments/{slug}/instances/{name}", get(details::instance));
    let operate = Router::new()
        .route("/environments", post(environments::add))
        .route("/environments/{slug}/spec", get(editor::show).post(editor::check))
        .route("/environments/{slug}/plan", post(review::plan))
        .route("/environments/{slug}/commit", post(review::commit))
        .route("/environments/{slug}/control", post(environments::control));
    let request = Router::new()
        .route("/templates", get(catalogue::list))
        .route("/templates/{name}", get(requests::form).post(requests::create))
        .route("/requests", get(requests::list))
        .route("/requests/{id}", get(requests::show).post(requests::act));
    let publish = Router::new()
        .route("/publish", get(catalogue::form).post(catalogue::publish))
        .route("/templates/{name}/withdraw", post(catalogue::withdraw));
    let groups = [
        (Need::Valid, SMALL, valid),
        (Need::READ, SMALL, read),
        (Need::READ_ALL, SMALL, Router::new().route("/hosts", get(hosts::list))),
        (Need::OPERATE, LARGE, operate),
        (Need::REQUEST, SMALL, request),
        (Need::OPERATE_ALL, LARGE, publish),
    ];

    let mut all = Router::new().route("/sign-in", get(session::form).post(session::sign_in));
    for (need, limit, routes) in groups {
        let authorize = from_fn_with_state((server.clone(), need), session::authorize);
        all = all.merge(routes.route_layer(authorize).layer(DefaultBodyLimit::max(limit)));
    }
    all = all
        .route_layer(from_fn(session::refuse_cross_site))
        .route_layer(from_fn(page::render))
        .route_layer(Extension(Arc::new(page::templates()?)));
    for (path, kind, text) in ASSETS {
        all = all.route(path, get(move || async move { ([(header::CONTENT_TYPE, kind)], text) }));
    }
    Ok(all)
}
