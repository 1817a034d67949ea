//! Receiving a Puppet master's reports.

use ancor_conductor::query::{self, LookupClient, Node};
use ancor_conductor::state::notes::Report;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::{ApiResult, Body, Caller, Json, Query, Within};

#[derive(Serialize, ToSchema)]
pub struct Receipt {
    /// False if ancor does not manage the node.
    kept: bool,
}

/// Receive a report from Puppet's `http` processor
///
/// The token may come as the password of Basic authentication.
#[utoipa::path(post, path = "/v1/webhook/puppet", params(Within),
    request_body(content((String = "application/x-yaml"), (Object = "application/json"))),
    responses((status = 200, body = Receipt)))]
pub async fn report(caller: Caller, query: Query<Within>, body: Body) -> ApiResult<Json<Receipt>> {
    let (certname, report) = Report::parse(&body.0)?;
    let found = caller.node(query.0.environment.as_deref(), &certname, LookupClient::Master).await;
    let node = Node::if_found(found)?;
    if let Some(node) = &node {
        query::record_report(&caller.context, node, &report).await?;
    }
    Ok(Json(Receipt { kept: node.is_some() }))
}
