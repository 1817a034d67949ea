//! Requests for environments that are made from templates.

use ancor_conductor::state::catalogue::{NewRequest, RequestAction, RequestRow};
use ancor_conductor::{Result, catalogue};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::api::{Caller, Created, Json, List, Operation, Path, Resource};

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct RequestId {
    /// A request's id.
    pub id: String,
}

pub struct ListRequests;

impl Operation for ListRequests {
    const ROUTE: &str = "GET /v1/requests";
    const ABOUT: &str = "List the token's requests, or all for an operator, oldest first";
    type Input = ();
    type Reply = List<RequestRow>;

    async fn run(caller: &Caller, (): Self::Input) -> Result<Vec<RequestRow>> {
        catalogue::list_requests(&caller.context, &caller.actor()).await
    }
}

pub struct ShowRequest;

impl Operation for ShowRequest {
    const ROUTE: &str = "GET /v1/requests/{id}";
    const ABOUT: &str = "Show a request, with its environment's addresses";
    type Input = Path<RequestId>;
    type Reply = Json<RequestRow>;

    async fn run(caller: &Caller, Path(RequestId { id }): Self::Input) -> Result<RequestRow> {
        catalogue::show_request(&caller.context, &caller.actor(), &id).await
    }
}

pub struct CreateRequest;

impl Operation for CreateRequest {
    const ROUTE: &str = "POST /v1/requests";
    const ABOUT: &str = "Request an environment from a template\n\n\
        The environment is deployed in the background, after approval if the template needs it.";
    type Input = Json<NewRequest>;
    type Reply = Created<RequestRow>;

    async fn run(caller: &Caller, Json(new): Self::Input) -> Result<RequestRow> {
        catalogue::create_request(&caller.context, &caller.actor(), new).await
    }
}

impl Resource for RequestRow {
    fn location(&self) -> Option<String> {
        Some(format!("/v1/requests/{}", self.id))
    }
}

pub struct ActOnRequest;

impl Operation for ActOnRequest {
    const ROUTE: &str = "POST /v1/requests/{id}";
    const ABOUT: &str = "Approve, deny, upgrade, renew or remove a request";
    type Input = (Path<RequestId>, Json<RequestAction>);
    type Reply = Json<RequestRow>;

    async fn run(caller: &Caller, (Path(at), Json(action)): Self::Input) -> Result<RequestRow> {
        catalogue::act_on_request(&caller.context, &caller.actor(), &at.id, action).await
    }
}
