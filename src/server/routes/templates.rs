//! Templates, and requests for environments.

use ancor_conductor::catalogue;
use ancor_conductor::state::catalogue::{
    NewRequest, Published, RequestAction, RequestRow, Template,
};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api::Publication;
use crate::server::access::Caller;
use crate::server::extract::{Json, Page, Path};
use crate::server::{Answer, apart};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Name {
    #[param(example = "quickstart")]
    name: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Id {
    /// A request's id.
    id: String,
}

/// List templates
#[utoipa::path(get, path = "/v1/templates", params(Page), responses((status = 200, body = [Template])))]
pub async fn list(caller: Caller, page: Page) -> Answer<Response> {
    Ok(page.of(catalogue::list_templates(&caller.server.context).await?, |it| it))
}

/// Show a template
#[utoipa::path(get, path = "/v1/templates/{name}", params(Name), responses((status = 200, body = Template)))]
pub async fn show(caller: Caller, Path(Name { name }): Path<Name>) -> Answer<Json<Template>> {
    Ok(Json(catalogue::show_template(&caller.server.context, &name).await?))
}

/// Publish a template, or a new version of it
#[utoipa::path(put, path = "/v1/templates/{name}", params(Name), request_body = Publication, responses((status = 200, body = Published)))]
pub async fn publish(
    caller: Caller,
    Path(Name { name }): Path<Name>,
    Json(Publication { spec, values, terms }): Json<Publication>,
) -> Answer<Json<Published>> {
    apart(&caller.server, async move |server| {
        catalogue::publish(&server.context, &name, &spec.into_file()?, values, terms).await
    })
    .await
    .map(Json)
}

/// Stop offering a template
#[utoipa::path(delete, path = "/v1/templates/{name}", params(Name), responses((status = 200, body = Template)))]
pub async fn withdraw(caller: Caller, Path(Name { name }): Path<Name>) -> Answer<Json<Template>> {
    apart(&caller.server, async move |server| {
        catalogue::withdraw_template(&server.context, &name).await
    })
    .await
    .map(Json)
}

/// List the token's requests, or for an operator everyone's, oldest first
#[utoipa::path(get, path = "/v1/requests", params(Page), responses((status = 200, body = [RequestRow])))]
pub async fn requests(caller: Caller, page: Page) -> Answer<Response> {
    Ok(page.of(catalogue::list_requests(&caller.server.context, &caller.actor()).await?, |it| it))
}

/// Show a request, with its environment's addresses
#[utoipa::path(get, path = "/v1/requests/{id}", params(Id), responses((status = 200, body = RequestRow)))]
pub async fn request(caller: Caller, Path(Id { id }): Path<Id>) -> Answer<Json<RequestRow>> {
    Ok(Json(catalogue::show_request(&caller.server.context, &caller.actor(), &id).await?))
}

/// Ask for an environment
///
/// It is deployed in the background, after any approval that the template asks for.
#[utoipa::path(post, path = "/v1/requests", request_body = NewRequest, responses((status = 201, body = RequestRow)))]
pub async fn ask(caller: Caller, Json(new): Json<NewRequest>) -> Answer<Response> {
    let actor = caller.actor();
    let row = apart(&caller.server, async move |server| {
        catalogue::create_request(&server.context, &actor, new).await
    })
    .await?;
    let location = [(header::LOCATION, format!("/v1/requests/{}", row.id))];
    Ok((StatusCode::CREATED, location, Json(row)).into_response())
}

/// Approve, deny, upgrade, renew or remove a request
#[utoipa::path(post, path = "/v1/requests/{id}", params(Id), request_body = RequestAction, responses((status = 200, body = RequestRow)))]
pub async fn act(
    caller: Caller,
    Path(Id { id }): Path<Id>,
    Json(action): Json<RequestAction>,
) -> Answer<Json<RequestRow>> {
    let actor = caller.actor();
    apart(&caller.server, async move |server| {
        catalogue::act_on_request(&server.context, &actor, &id, action).await
    })
    .await
    .map(Json)
}
