//! Publishing and reading templates.

use std::collections::BTreeMap;

use ancor_conductor::state::catalogue::{Published, Template, TemplateOptions};
use ancor_conductor::{Result, catalogue};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::{Caller, Json, List, Operation, Path, PostedSpec};

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Name {
    #[param(example = "quickstart")]
    pub name: String,
}

pub struct ListTemplates;

impl Operation for ListTemplates {
    const ROUTE: &str = "GET /v1/templates";
    const ABOUT: &str = "List templates";
    type Input = ();
    type Reply = List<Template>;

    async fn run(caller: &Caller, (): Self::Input) -> Result<Vec<Template>> {
        catalogue::list_templates(&caller.context).await
    }
}

pub struct ShowTemplate;

impl Operation for ShowTemplate {
    const ROUTE: &str = "GET /v1/templates/{name}";
    const ABOUT: &str = "Show a template";
    type Input = Path<Name>;
    type Reply = Json<Template>;

    async fn run(caller: &Caller, Path(Name { name }): Self::Input) -> Result<Template> {
        catalogue::show_template(&caller.context, &name).await
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Publication {
    pub spec: PostedSpec,
    /// Fixed values that requesters cannot set. They add to the last version's, and null unsets.
    #[serde(default)]
    pub values: BTreeMap<String, serde_json::Value>,
    #[serde(default)]
    pub terms: TemplateOptions,
}

pub struct Publish;

impl Operation for Publish {
    const ROUTE: &str = "PUT /v1/templates/{name}";
    const ABOUT: &str = "Publish a template, or a new version of it";
    type Input = (Path<Name>, Json<Publication>);
    type Reply = Json<Published>;

    async fn run(caller: &Caller, (Path(at), Json(publication)): Self::Input) -> Result<Published> {
        let Publication { spec, values, terms } = publication;
        catalogue::publish(&caller.context, &at.name, &spec.into_file()?, values, terms).await
    }
}

pub struct WithdrawTemplate;

impl Operation for WithdrawTemplate {
    const ROUTE: &str = "DELETE /v1/templates/{name}";
    const ABOUT: &str = "Stop offering a template";
    type Input = Path<Name>;
    type Reply = Json<Template>;

    async fn run(caller: &Caller, Path(Name { name }): Self::Input) -> Result<Template> {
        catalogue::withdraw_template(&caller.context, &name).await
    }
}
