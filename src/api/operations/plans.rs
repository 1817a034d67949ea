//! Showing a stored plan, and halting a change.

use ancor_conductor::Result;
use ancor_conductor::change::{self, StoredPlan};
use ancor_conductor::state::plan_file::PlanFile;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::{Accepted, Bytes, Caller, Json, Operation, Path, Slug};

pub struct ShowPendingPlan;

impl Operation for ShowPendingPlan {
    const ROUTE: &str = "GET /v1/environments/{slug}/plan";
    const ABOUT: &str = "Show the pending plan, and why it is stale if it is";
    type Input = Path<Slug>;
    type Reply = Json<StoredPlan>;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<StoredPlan> {
        change::show_plan(&caller.context, &caller.existing(&slug).await?, None).await
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PostedPlan {
    pub file: Bytes,
}

pub struct ShowPlanFile;

impl Operation for ShowPlanFile {
    const ROUTE: &str = "POST /v1/environments/{slug}/plan-file";
    const ABOUT: &str = "Show the plan in a file, and why it is stale if it is";
    type Input = (Path<Slug>, Json<PostedPlan>);
    type Reply = Json<StoredPlan>;

    async fn run(caller: &Caller, (Path(at), Json(posted)): Self::Input) -> Result<StoredPlan> {
        let name = caller.name(&at.slug).await?;
        let file = PlanFile::from_bytes("this", &posted.file.0)?;
        change::show_plan(&caller.context, &name, Some(file)).await
    }
}

pub struct Halt;

impl Operation for Halt {
    const ROUTE: &str = "POST /v1/environments/{slug}/halt";
    const ABOUT: &str = "Stop a change after the steps that are running\n\n\
        Any server of the store accepts this request. A later commit resumes the change.";
    type Input = Path<Slug>;
    type Reply = Accepted;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<()> {
        change::halt(&caller.context, &caller.existing(&slug).await?).await
    }
}
