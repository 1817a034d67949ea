//! A plan with names in place of ids.

use std::collections::HashMap;

use ancor_compiler::name::{RoleName, SiteName};
use ancor_compiler::plan::{self, Plan, StepId, Waivers};
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Target;
use serde::Serialize;

/// A plan for people and scripts.
#[derive(Debug, Serialize)]
pub struct PlanReport {
    pub environment: String,
    pub site: Option<SiteName>,
    pub changes: Vec<plan::Change>,
    pub data: Vec<plan::DataChange>,
    pub steps: Vec<StepReport>,
    pub downtime: Vec<RoleName>,
    pub data_loss: Vec<String>,
    pub waivers: Waivers,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct StepReport {
    pub id: StepId,
    pub kind: &'static str,
    pub instance: Option<String>,
    pub role: Option<RoleName>,
    pub reason: &'static str,
    pub after: Vec<StepId>,
}

impl PlanReport {
    pub(super) fn new(
        environment: &str,
        model: &SystemModel,
        target: &Target,
        plan: &Plan,
    ) -> Self {
        let model = model.renamed(&target.renames);
        let existing = model.instances.values().map(|it| &it.placement);
        let placements = existing.chain(&target.instances);
        let placements: HashMap<_, _> = placements.map(|it| (&it.id, it)).collect();
        let step = |(id, step): (StepId, &plan::Step)| {
            let placement = step.action.instance().and_then(|id| placements.get(id));
            StepReport {
                id,
                kind: step.action.kind(),
                instance: placement.map(|it| it.name.clone()),
                role: placement.map(|it| &it.role).or(step.action.role()).cloned(),
                reason: step.reason.word(),
                after: step.after.clone(),
            }
        };
        Self {
            environment: environment.into(),
            site: None,
            changes: plan.changes.clone(),
            data: plan.data.clone(),
            steps: plan.steps.iter().enumerate().map(step).collect(),
            downtime: plan.downtime.iter().cloned().collect(),
            data_loss: plan.data_loss.clone(),
            waivers: plan.waivers.clone(),
            notes: plan.notes.clone(),
        }
    }
}
