//! Traces. They have the spec, its files and its parameters, so `read` is not enough for them.

use ancor_conductor::query;
use ancor_conductor::state::trace::{Head, Trace};
use axum::response::Response;
use serde::Deserialize;
use utoipa::IntoParams;

use super::environments::Slug;
use crate::server::Answer;
use crate::server::access::Caller;
use crate::server::extract::{Json, Page, Path, Query};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Which {
    /// Any that the change has had. Default: the last.
    revision: Option<u64>,
}

/// List the changes whose traces are kept, oldest first
#[utoipa::path(get, path = "/v1/environments/{slug}/traces", params(Slug, Page), responses((status = 200, body = [Head])))]
pub async fn list(caller: Caller, Path(Slug { slug }): Path<Slug>, page: Page) -> Answer<Response> {
    Ok(page.of(
        query::list_traces(&caller.server.context, &caller.existing(&slug).await?).await?,
        |it| it,
    ))
}

/// Get a change's trace, for `ancor debug replay`
#[utoipa::path(get, path = "/v1/environments/{slug}/trace", params(Slug, Which), responses((status = 200, body = Trace)))]
pub async fn show(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Query(Which { revision }): Query<Which>,
) -> Answer<Json<Trace>> {
    Ok(Json(
        query::show_trace(&caller.server.context, &caller.existing(&slug).await?, revision).await?,
    ))
}
