//! A plan that the verifier has proved. The executor runs no other kind.

use std::collections::BTreeSet;
use std::ops::Deref;

use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Action, Operation, Plan, ResourceChange, StepId};
use ancor_compiler::planner::{self, Scope};
use ancor_compiler::system::{Observed, SystemModel};
use ancor_compiler::target::Target;
use ancor_compiler::verify::{self, Gates, Violation};

/// Each constructor runs the verifier, except `default`, whose plan is empty.
#[derive(Default)]
pub(crate) struct VerifiedPlan {
    plan: Plan,
    gates: Gates,
    observed: Observed,
}

impl VerifiedPlan {
    pub fn new(
        model: &SystemModel,
        target: &Target,
        plan: Plan,
        observed: Observed,
    ) -> Result<Self, Violation> {
        Ok(Self { gates: verify::prove(model, target, &plan)?, plan, observed })
    }

    /// Plans the next update that withdraws the model's failed instances from their importers'
    /// lists. The gates of that plan do not rely on the `suspects`.
    pub fn list_update(
        model: &SystemModel,
        target: &Target,
        scope: &Scope,
        suspects: &BTreeSet<InstanceId>,
    ) -> Result<Self, Violation> {
        let plan = planner::plan_list_update(model, target, scope);
        let observed = Observed { unhealthy: suspects.clone(), ..Observed::default() };
        Ok(Self { gates: verify::prove_list_update(model, target, &plan)?, plan, observed })
    }

    pub fn gates(&self) -> &Gates {
        &self.gates
    }

    /// What was known about the instances' health at planning time.
    pub fn observed(&self) -> &Observed {
        &self.observed
    }

    pub(super) fn instance_of(&self, step: StepId) -> Option<&InstanceId> {
        self.steps[step].action.instance()
    }

    pub(super) fn is_ready_check(&self, step: StepId) -> bool {
        let action = &self.steps[step].action;
        matches!(action, Action::Instance { operation: Operation::Ready { .. }, .. })
    }

    pub fn add_notes(&mut self, notes: impl IntoIterator<Item = String>) {
        self.plan.notes.extend(notes);
    }

    pub fn set_catalogs(&mut self, catalogs: Vec<ResourceChange>) {
        self.plan.catalogs = catalogs;
    }

    /// Edits through this reference are not verified again.
    pub fn unverified_mut(&mut self) -> &mut Plan {
        &mut self.plan
    }

    pub fn into_plan(self) -> Plan {
        self.plan
    }
}

impl Deref for VerifiedPlan {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}
