//! Listing, adding and protecting environments.

use ancor_conductor::query::{self, EnvironmentDetail, EnvironmentRow, ReadModel};
use ancor_conductor::state::history::Entry;
use ancor_conductor::{Result, change};
use ancor_sites::layout::Drift;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::{Caller, Created, Json, List, Operation, Path, Query, Resource, Slug, Within};

pub struct ListEnvironments;

impl Operation for ListEnvironments {
    const ROUTE: &str = "GET /v1/environments";
    const ABOUT: &str = "List environments";
    type Input = Query<Within>;
    type Reply = List<EnvironmentRow>;

    async fn run(caller: &Caller, Query(within): Self::Input) -> Result<Vec<EnvironmentRow>> {
        let read_models = caller.read_models(within.environment.as_deref()).await?;
        let mut rows: Vec<_> = read_models.iter().map(ReadModel::summary).collect();
        if within.environment.is_none() {
            rows.extend(caller.unreadable_environments().await?);
            rows.sort_by(|a, b| a.slug.cmp(&b.slug));
        }
        Ok(rows)
    }
}

pub struct ShowEnvironment;

impl Operation for ShowEnvironment {
    const ROUTE: &str = "GET /v1/environments/{slug}";
    const ABOUT: &str = "Show an environment, with its roles and public endpoints";
    type Input = Path<Slug>;
    type Reply = Json<EnvironmentDetail>;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<EnvironmentDetail> {
        query::show_environment(&caller.context, &caller.read_model(&slug).await?).await
    }
}

pub struct ListHistory;

impl Operation for ListHistory {
    const ROUTE: &str = "GET /v1/environments/{slug}/history";
    const ABOUT: &str = "List the finished changes, oldest first";
    type Input = Path<Slug>;
    type Reply = List<Entry>;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<Vec<Entry>> {
        query::list_history(&caller.context, &caller.existing(&slug).await?).await
    }
}

pub struct FindDrift;

impl Operation for FindDrift {
    const ROUTE: &str = "GET /v1/environments/{slug}/drift";
    const ABOUT: &str = "List how an environment's sites differ from its stored state";
    type Input = Path<Slug>;
    type Reply = List<Drift>;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<Vec<Drift>> {
        query::find_drift(&caller.context, &caller.existing(&slug).await?).await
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct OnlyRole {
    /// Default: every role that Puppet or Ansible configures.
    pub role: Option<String>,
}

pub struct FindResourceDrift;

impl Operation for FindResourceDrift {
    const ROUTE: &str = "GET /v1/environments/{slug}/resource-drift";
    const ABOUT: &str = "List what a Puppet or Ansible run would change on the instances";
    type Input = (Path<Slug>, Query<OnlyRole>);
    type Reply = List<Drift>;

    async fn run(caller: &Caller, (Path(at), Query(only)): Self::Input) -> Result<Vec<Drift>> {
        let name = caller.existing(&at.slug).await?;
        query::find_resource_drift(&caller.context, &name, only.role.as_deref()).await
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewEnvironment {
    #[schema(example = "staging")]
    pub slug: String,
}

pub struct AddEnvironment;

impl Operation for AddEnvironment {
    const ROUTE: &str = "POST /v1/environments";
    const ABOUT: &str = "Create an empty environment";
    type Input = Json<NewEnvironment>;
    type Reply = Created<EnvironmentRow>;

    async fn run(caller: &Caller, Json(new): Self::Input) -> Result<EnvironmentRow> {
        let name = caller.name(&new.slug).await?;
        change::add_environment(&caller.context, &name).await?;
        Ok(caller.read_model(&name).await?.summary())
    }
}

impl Resource for EnvironmentRow {
    fn location(&self) -> Option<String> {
        Some(format!("/v1/environments/{}", self.slug))
    }
}

/// Set either `commit` or `protected`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EnvironmentEdit {
    /// Run the pending plan, or resume an unfinished change.
    pub commit: Option<bool>,
    /// Whether to refuse to remove the environment or to replace its spec with an unrelated one.
    pub protected: Option<bool>,
}

/// The same route also commits, so `server::routes::environments::edit` describes and serves it.
pub struct Protect;

impl Operation for Protect {
    const ROUTE: &str = "PUT /v1/environments/{slug}";
    const ABOUT: &str = "Set the protection";
    type Input = (Path<Slug>, Json<EnvironmentEdit>);
    type Reply = Json<EnvironmentRow>;

    async fn run(caller: &Caller, (Path(at), Json(edit)): Self::Input) -> Result<EnvironmentRow> {
        let name = caller.name(&at.slug).await?;
        change::protect(&caller.context, &name, edit.protected == Some(true)).await?;
        Ok(caller.read_model(&name).await?.summary())
    }
}
