//! The instances' data, for Puppet masters and for Ansible.

use std::collections::BTreeSet;

use ancor_conductor::Result;
use ancor_conductor::query::{self, Classification, LookupClient, Node};
use axum::body::Bytes;
use axum::http::{HeaderValue, header};
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use crate::api::{ApiResult, Caller, Files, Json, Operation, Path, Problem, Query, Slug, Within};

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(names("certname"), parameter_in = Path)]
pub struct Certname(pub String);

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(names("certname", "key"), parameter_in = Path)]
pub struct KeyPath(
    pub String,
    /// The key. Dots select nested keys and list items.
    pub String,
);

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Lookup {
    /// An environment's name or id. Default: all that the token covers.
    pub environment: Option<String>,
    /// Set this to `instances` to omit that key, whose size grows with the environment.
    pub without: Option<String>,
    /// Also find an external member that is only planned.
    pub planned: Option<bool>,
    /// With `false`, secrets are placeholders. Default: `true`, since a master needs them.
    pub reveal: Option<bool>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Prefix {
    /// A prefix for every top-level key, such as `ancor::`.
    pub prefix: Option<String>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Reveal {
    /// Return the values of secrets instead of placeholders.
    #[serde(default)]
    pub reveal: bool,
}

impl Lookup {
    async fn find(&self, caller: &Caller, certname: &str) -> Result<Node> {
        let is_person = self.planned == Some(true);
        let client = if is_person { LookupClient::Person } else { LookupClient::Master };
        caller.node(self.environment.as_deref(), certname, client).await
    }

    fn reveals(&self) -> bool {
        self.reveal != Some(false)
    }

    async fn node(&self, caller: &Caller, certname: &str) -> Result<Node> {
        let node = self.find(caller, certname).await?;
        Ok(if self.reveals() { query::reveal(&caller.context, node)? } else { node })
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(value_type = Object)]
pub struct Object(pub Value);

type DataInput = (Path<Certname>, Query<Lookup>);

pub struct LookUpData;

impl Operation for LookUpData {
    const ROUTE: &str = "GET /v1/hiera/{certname}";
    const ABOUT: &str = "Look up an instance's data\n\n\
        The instance is found by the whole certname, or by its first part if the rest is one of \
        the `domains` in ancor.yaml. Only a 404 whose `missing.kind` is `instance` means that \
        ancor does not manage the node.";
    type Input = DataInput;
    type Reply = Json<Object>;

    async fn run(caller: &Caller, input: Self::Input) -> Result<Object> {
        let (Path(Certname(certname)), Query(lookup)) = input;
        lookup.node(caller, &certname).await?.data(true).map(Object)
    }
}

/// Serves [`LookUpData`]. A Puppet master calls this route for every catalog, so it starts no
/// thread, and it uses a cache unless the master asks for `instances`.
pub async fn serve_data(caller: Caller, input: DataInput) -> ApiResult {
    let (Path(Certname(certname)), Query(lookup)) = input;
    match lookup.without.as_deref() {
        None => Ok(Json(lookup.node(&caller, &certname).await?.data(true)?).into_response()),
        Some("instances") => {
            let node = lookup.find(&caller, &certname).await?;
            let data = query::cached_data(&caller.context, node, lookup.reveals())?;
            let json = HeaderValue::from_static("application/json");
            Ok(([(header::CONTENT_TYPE, json)], Bytes::from_owner(data)).into_response())
        }
        Some(_) => Err(Problem::malformed("`without` can only be `instances`")),
    }
}

pub struct LookUpKey;

impl Operation for LookUpKey {
    const ROUTE: &str = "GET /v1/hiera/{certname}/{key}";
    const ABOUT: &str = "Look up one key of an instance's data";
    type Input = (Path<KeyPath>, Query<Lookup>);
    type Reply = Json<Value>;

    async fn run(caller: &Caller, input: Self::Input) -> Result<Value> {
        let (Path(KeyPath(certname, key)), Query(lookup)) = input;
        lookup.node(caller, &certname).await?.value(&key)
    }
}

/// Serves [`LookUpKey`] without a thread, so that a lookup never waits behind slow requests.
pub async fn serve_key(caller: Caller, at: Path<KeyPath>, lookup: Query<Lookup>) -> ApiResult {
    Ok(Json(LookUpKey::run(&caller, (at, lookup)).await?).into_response())
}

pub struct Classify;

impl Operation for Classify {
    const ROUTE: &str = "GET /v1/enc/{certname}";
    const ABOUT: &str = "Classify a node, as an external node classifier does";
    type Input = (Path<Certname>, Query<Within>);
    type Reply = Json<Classification>;

    async fn run(caller: &Caller, input: Self::Input) -> Result<Classification> {
        let (Path(Certname(certname)), Query(Within { environment })) = input;
        let found = caller.node(environment.as_deref(), &certname, LookupClient::Master).await;
        Node::if_found(found)?.map_or(Ok(Classification::default()), |node| node.classification())
    }
}

/// Serves [`Classify`] without a thread, like [`serve_key`].
pub async fn serve_enc(caller: Caller, at: Path<Certname>, within: Query<Within>) -> ApiResult {
    Ok(Json(Classify::run(&caller, (at, within)).await?).into_response())
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Certnames {
    pub certnames: BTreeSet<String>,
}

pub struct ListCertnames;

impl Operation for ListCertnames {
    const ROUTE: &str = "GET /v1/certnames";
    const ABOUT: &str = "List the certnames that have data\n\n\
        A Puppet master keeps this list, so that it can tell ancor's nodes from its other nodes \
        while no server answers.";
    type Input = Query<Within>;
    type Reply = Json<Certnames>;

    async fn run(caller: &Caller, Query(Within { environment }): Self::Input) -> Result<Certnames> {
        let only = caller.only_environment(environment.as_deref()).await?;
        Ok(Certnames { certnames: query::certnames(&caller.context, only.as_deref()).await? })
    }
}

pub struct ExportHierarchy;

impl Operation for ExportHierarchy {
    const ROUTE: &str = "GET /v1/environments/{slug}/export";
    const ABOUT: &str = "Export every instance's published data as a Hiera hierarchy";
    type Input = (Path<Slug>, (Query<Prefix>, Query<Reveal>));
    type Reply = Json<Files>;

    async fn run(caller: &Caller, input: Self::Input) -> Result<Files> {
        let (Path(at), (Query(Prefix { prefix }), Query(Reveal { reveal }))) = input;
        let (name, prefix) = (caller.existing(&at.slug).await?, prefix.unwrap_or_default());
        Ok((&query::export(&caller.context, &name, &prefix, reveal).await?).into())
    }
}

pub struct ShowInventory;

impl Operation for ShowInventory {
    const ROUTE: &str = "GET /v1/environments/{slug}/inventory";
    const ABOUT: &str = "Get every instance's published data as an inventory for Ansible";
    type Input = (Path<Slug>, Query<Reveal>);
    type Reply = Json<Object>;

    async fn run(caller: &Caller, (Path(at), Query(secrets)): Self::Input) -> Result<Object> {
        let name = caller.existing(&at.slug).await?;
        query::inventory(&caller.context, &name, secrets.reveal).await.map(Object)
    }
}
