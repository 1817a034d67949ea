//! Shows a stored plan or a plan file, and says whether it can still run.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ChangeError, Request, StageOptions, StaleReason, stage};
use crate::plan_report::PlanReport;
use crate::state::{Context, Environment, Pending, PlanFile};
use crate::{Error, Result};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct StoredPlan {
    #[serde(flatten)]
    pub report: PlanReport,
    pub planned_at: Timestamp,
    /// Why a commit would refuse the plan now. Null if the plan can run.
    pub stale: Option<String>,
}

/// Shows `file`, or else the pending plan. Checks the instances as a commit would.
pub async fn show_plan(
    context: &Context,
    name: &str,
    file: Option<PlanFile>,
) -> Result<StoredPlan> {
    let environment = match (context.environment(name).await, &file) {
        (Err(Error::NotFound { .. }), Some(file)) => Environment::empty(name, file.header.clone()),
        (loaded, _) => loaded?,
    };
    let pending = file.as_ref().map(|it| &it.pending).or(environment.pending.as_ref());
    let missing = || Error::not_found("stored plan in", name, "`ancor plan SPEC` stores one");
    let Pending { revision, plan, planned_at, .. } = pending.ok_or_else(missing)?;
    let planned_for = file.as_ref().map_or(name, |it| &it.environment);
    let mut report = PlanReport::new(planned_for, &environment.model, &revision.target, plan);
    report.site = revision.site.clone();
    let planned_at = *planned_at;

    let request = match file {
        Some(file) => Request::Planned(file.into()),
        None if environment.fresh_pending().is_some() => Request::Commit,
        None => {
            let reason = StaleReason::NewRevision(environment.header.changed_at);
            let stale = Some(ChangeError::StalePlan(reason).to_string());
            return Ok(StoredPlan { report, planned_at, stale });
        }
    };
    let options = StageOptions { dry_run: true, ..StageOptions::default() };
    let stale = match stage(context, name, request, &options).await {
        Err(error @ (Error::Store(_) | Error::Unreadable(_))) => return Err(error),
        staged => staged.err().map(|it| it.in_one_line()),
    };
    Ok(StoredPlan { report, planned_at, stale })
}
