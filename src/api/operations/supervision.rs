//! Checking health, and reading and controlling the supervisor.

use ancor_conductor::Result;
use ancor_conductor::query::{self, Finding, StatusRow, Supervision};
use ancor_conductor::reconcile::Decision;
use ancor_conductor::state::health::{Sample, Span};
use ancor_conductor::supervisor::{self, Instruction};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::api::{Caller, Id, Json, List, Operation, Path, Query, Slug, Within};

pub struct CheckStatus;

impl Operation for CheckStatus {
    const ROUTE: &str = "GET /v1/environments/{slug}/status";
    const ABOUT: &str = "Run the ready checks now";
    type Input = Path<Slug>;
    type Reply = List<StatusRow>;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<Vec<StatusRow>> {
        query::status(&caller.context, &caller.existing(&slug).await?).await
    }
}

pub struct ListDecisions;

impl Operation for ListDecisions {
    const ROUTE: &str = "GET /v1/environments/{slug}/decisions";
    const ABOUT: &str = "List the supervisor's last decisions, oldest first";
    type Input = Path<Slug>;
    type Reply = List<Decision>;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<Vec<Decision>> {
        query::list_decisions(&caller.context, &caller.existing(&slug).await?).await
    }
}

pub struct Instruct;

impl Operation for Instruct {
    const ROUTE: &str = "POST /v1/environments/{slug}/supervision";
    const ABOUT: &str = "Pause or resume the supervisor, or set an environment's lifetime";
    type Input = (Path<Slug>, Json<Instruction>);
    type Reply = Json<Supervision>;

    async fn run(caller: &Caller, (Path(at), Json(body)): Self::Input) -> Result<Supervision> {
        let name = caller.existing(&at.slug).await?;
        supervisor::instruct(&caller.context, &name, &body, Timestamp::now()).await
    }
}

pub struct ListChecks;

impl Operation for ListChecks {
    const ROUTE: &str = "GET /v1/instances/{id}/checks";
    const ABOUT: &str = "List how an instance's health has changed, oldest first";
    type Input = (Path<Id>, Query<Within>);
    type Reply = List<Span>;

    async fn run(caller: &Caller, (Path(at), Query(within)): Self::Input) -> Result<Vec<Span>> {
        let node = caller.instance(within.environment.as_deref(), &at.id).await?;
        query::list_checks(&caller.context, node.environment(), &at.id).await
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(names("role"), parameter_in = Path)]
pub struct RolePath(pub String);

pub struct ListSamples;

impl Operation for ListSamples {
    const ROUTE: &str = "GET /v1/roles/{role}/metrics";
    const ABOUT: &str = "List a role's last samples, oldest first";
    type Input = (Path<RolePath>, Query<Within>);
    type Reply = List<Sample>;

    async fn run(caller: &Caller, input: Self::Input) -> Result<Vec<Sample>> {
        let (Path(RolePath(role)), Query(within)) = input;
        let (environment, role) = caller.role(within.environment.as_deref(), &role).await?;
        query::list_samples(&caller.context, &environment, &role).await
    }
}

pub struct Doctor;

impl Operation for Doctor {
    const ROUTE: &str = "GET /v1/doctor";
    const ABOUT: &str = "Check the server's machine, the sites and the environments";
    type Input = ();
    type Reply = List<Finding, false>;

    async fn run(caller: &Caller, (): Self::Input) -> Result<Vec<Finding>> {
        query::doctor(&caller.context).await
    }
}
