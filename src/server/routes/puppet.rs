//! What a Puppet master, or Ansible, calls.

use ancor_conductor::query::{self, Asker, Classification, Node};
use ancor_conductor::state::notes::Report;
use axum::body::Bytes;
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::environments::Slug;
use crate::api::{Files, Problem};
use crate::server::access::Caller;
use crate::server::extract::{Body, Json, Path, Query, Within};
use crate::server::{Answer, apart};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Lookup {
    /// An environment's name or id. Default: all that the token covers.
    environment: Option<String>,
    /// `instances` leaves out that key, which grows with the environment.
    without: Option<String>,
    /// Also answer for an external member that is only planned.
    planned: Option<bool>,
    /// With `false`, secrets are placeholders. Default: `true`, since a master needs them.
    reveal: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Prefix {
    /// What to start every top-level key with, such as `ancor::`.
    prefix: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Reveal {
    /// Give secrets, and not placeholders.
    #[serde(default)]
    reveal: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Receipt {
    /// False for a node that is not ancor's.
    kept: bool,
}

impl Lookup {
    async fn find(&self, caller: &Caller, certname: &str) -> Answer<Node> {
        let asker = if self.planned == Some(true) { Asker::Person } else { Asker::Master };
        Ok(caller.node(self.environment.as_deref(), certname, asker).await?)
    }

    fn reveals(&self) -> bool {
        self.reveal != Some(false)
    }

    async fn node(&self, caller: &Caller, certname: &str) -> Answer<Node> {
        let node = self.find(caller, certname).await?;
        Ok(if self.reveals() { query::reveal(&caller.server.context, node)? } else { node })
    }
}

/// Look up an instance's data
///
/// It is matched on the whole certname, or else on its first part if the rest is one of the `domains` of
/// ancor.yaml. Only a 404 whose
/// `missing.kind` is `instance` means that the node is not ancor's.
#[utoipa::path(get, path = "/v1/hiera/{certname}", params(("certname" = String, Path), Lookup), responses((status = 200, body = Object)))]
pub async fn data(
    caller: Caller,
    Path(certname): Path<String>,
    Query(lookup): Query<Lookup>,
) -> Answer<Response> {
    match lookup.without.as_deref() {
        None => Ok(Json(lookup.node(&caller, &certname).await?.data(true)?).into_response()),
        Some("instances") => {
            let node = lookup.find(&caller, &certname).await?;
            let answer = Bytes::from_owner(query::cached_data(
                &caller.server.context,
                node,
                lookup.reveals(),
            )?);
            let json = HeaderValue::from_static("application/json");
            Ok(([(header::CONTENT_TYPE, json)], answer).into_response())
        }
        Some(_) => Err(Problem::malformed("`without` can only be `instances`")),
    }
}

/// Look up one key of an instance's data
#[utoipa::path(get, path = "/v1/hiera/{certname}/{key}",
    params(("certname" = String, Path), ("key" = String, Path, description = "Dots lead into mappings and lists"), Lookup),
    responses((status = 200, body = Value)))]
pub async fn value(
    caller: Caller,
    Path((certname, key)): Path<(String, String)>,
    Query(lookup): Query<Lookup>,
) -> Answer<Json<Value>> {
    Ok(Json(lookup.node(&caller, &certname).await?.value(&key)?))
}

/// Classify a node, as an external node classifier does
#[utoipa::path(get, path = "/v1/enc/{certname}", params(("certname" = String, Path), Within), responses((status = 200, body = Classification)))]
pub async fn classify(
    caller: Caller,
    Path(certname): Path<String>,
    Query(within): Query<Within>,
) -> Answer<Json<Classification>> {
    let node =
        Node::if_ours(caller.node(within.environment.as_deref(), &certname, Asker::Master).await)?;
    Ok(Json(node.map(|node| node.classification()).transpose()?.unwrap_or_default()))
}

/// Export every instance's published data as a Hiera hierarchy
#[utoipa::path(get, path = "/v1/environments/{slug}/export", params(Slug, Prefix, Reveal), responses((status = 200, body = Files)))]
pub async fn export(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Query(Prefix { prefix }): Query<Prefix>,
    Query(Reveal { reveal }): Query<Reveal>,
) -> Answer<Json<Files>> {
    let (name, prefix) = (caller.existing(&slug).await?, prefix.unwrap_or_default());
    apart(&caller.server, async move |server| {
        Ok(Json((&query::export(&server.context, &name, &prefix, reveal).await?).into()))
    })
    .await
}

/// Give every instance's published data as an inventory for Ansible
#[utoipa::path(get, path = "/v1/environments/{slug}/inventory", params(Slug, Reveal), responses((status = 200, body = Object)))]
pub async fn inventory(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Query(Reveal { reveal }): Query<Reveal>,
) -> Answer<Json<Value>> {
    let name = caller.existing(&slug).await?;
    apart(&caller.server, async move |server| {
        query::inventory(&server.context, &name, reveal).await
    })
    .await
    .map(Json)
}

/// Take a report from Puppet's `http` processor
///
/// The token may come as the password of Basic authentication.
#[utoipa::path(post, path = "/v1/webhook/puppet", params(Within),
    request_body(content((String = "application/x-yaml"), (Object = "application/json"))), responses((status = 200, body = Receipt)))]
pub async fn report(
    caller: Caller,
    Query(within): Query<Within>,
    Body(body): Body,
) -> Answer<Json<Receipt>> {
    let (certname, report) = Report::parse(&body)?;
    let node =
        Node::if_ours(caller.node(within.environment.as_deref(), &certname, Asker::Master).await)?;
    if let Some(node) = &node {
        query::record_report(&caller.server.context, node, &report).await?;
    }
    Ok(Json(Receipt { kept: node.is_some() }))
}
