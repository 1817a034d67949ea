//! The form in which a plan is shown to users and scripts.

use std::collections::HashMap;

use ancor_compiler::name::{RoleName, SiteName};
use ancor_compiler::plan::{
    self, Change, DataChange, Opening, Plan, ResourceChange, StepId, Waivers,
};
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Target;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A plan, with the names of instances in place of their ids.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PlanReport {
    pub environment: String,
    pub site: Option<SiteName>,
    pub changes: Vec<Change>,
    pub data: Vec<DataChange>,
    pub openings: Vec<Opening>,
    /// How the roles' Puppet catalogs change.
    #[serde(default)]
    pub catalogs: Vec<ResourceChange>,
    pub steps: Vec<StepReport>,
    pub downtime: Vec<RoleName>,
    pub data_loss: Vec<String>,
    pub waivers: Waivers,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StepReport {
    #[schema(value_type = usize)]
    pub id: StepId,
    pub kind: String,
    pub instance: Option<String>,
    pub role: Option<RoleName>,
    pub reason: String,
    #[schema(value_type = Vec<usize>)]
    pub after: Vec<StepId>,
}

impl PlanReport {
    pub(super) fn new(name: &str, model: &SystemModel, target: &Target, plan: &Plan) -> Self {
        let model = model.renamed(&target.renames);
        let existing = model.instances.values().map(|it| &it.placement);
        let placements = existing.chain(&target.instances).chain(&target.temporary_replicas);
        let placements: HashMap<_, _> = placements.map(|it| (&it.id, it)).collect();
        let step = |(id, step): (StepId, &plan::Step)| {
            let placement = step.action.instance().and_then(|id| placements.get(id));
            StepReport {
                id,
                kind: step.action.kind().into(),
                instance: placement.map(|it| it.name.clone()),
                role: placement.map(|it| &it.role).or(step.action.role()).cloned(),
                reason: step.reason.word().into(),
                after: step.after.clone(),
            }
        };
        Self {
            environment: name.into(),
            site: None,
            changes: plan.changes.clone(),
            data: plan.data.clone(),
            openings: plan.openings.clone(),
            catalogs: plan.catalogs.clone(),
            steps: plan.steps.iter().enumerate().map(step).collect(),
            downtime: plan.downtime.iter().cloned().collect(),
            data_loss: plan.data_loss.clone(),
            waivers: plan.waivers.clone(),
            notes: plan.notes.clone(),
        }
    }
}
