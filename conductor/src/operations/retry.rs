//! Planning again, from what is there, when instances fail to come up.

use std::collections::BTreeSet;

use ancor_compiler::lower::{Intent, lower};
use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Action, Operation, Reason};
use ancor_compiler::{planner, verify::verify};

use super::Change;
use crate::Result;
use crate::event::{Event, StepFailure};
use crate::executor::Controls;

#[derive(Default)]
pub(super) struct Retries {
    made: usize,
    /// The instances that have been given a second try.
    failed: BTreeSet<InstanceId>,
}

impl Change<'_> {
    /// Takes on a new plan for the same target, and says whether it has.
    pub(super) async fn plan_around(
        &mut self,
        failures: &[StepFailure],
        retries: &mut Retries,
        controls: &Controls<'_>,
    ) -> bool {
        if failures.is_empty() || retries.made == controls.retries || *controls.halt.borrow() {
            return false;
        }
        let Some(discarded) = self.to_discard(failures, retries) else { return false };
        // If no plan is left, the failures are still what the user needs to hear of.
        if self.plan_again(discarded).await.is_err() {
            return false;
        }
        retries.made += 1;
        (controls.observer)(Event::Replanning {
            failures,
            retry: retries.made,
            retries: controls.retries,
        });
        true
    }

    /// The instances to put new ones in place of: those that could not be created, and those that
    /// have failed twice. `None` if a failure is not one to plan around.
    fn to_discard(
        &self,
        failures: &[StepFailure],
        retries: &mut Retries,
    ) -> Option<BTreeSet<InstanceId>> {
        let mut discarded = BTreeSet::new();
        for step in failures.iter().map(|failure| &self.plan.steps[failure.step.id]) {
            let (id, operation) = match &step.action {
                Action::CreateNetwork { .. } => continue,
                Action::Instance { id, operation } => (id, operation),
                _ => return None,
            };
            let instance = self.environment.model.instances.get(id)?;
            let is_rollout = step.reason == Reason::Replace;
            let is_discarded = match operation {
                _ if instance.has_served || instance.leaving => return None,
                Operation::Create => true,
                // A rollout takes this as the verdict on what it rolls out.
                Operation::Ready { .. } if is_rollout => return None,
                _ => !retries.failed.insert(id.clone()) && !is_rollout,
            };
            discarded.extend(is_discarded.then(|| id.clone()));
        }
        Some(discarded)
    }

    async fn plan_again(&mut self, discarded: BTreeSet<InstanceId>) -> Result<()> {
        let (environment, blueprint) = (&self.environment, &self.revision.target.blueprint);
        let facts = self.conductor.facts(&environment.name, &self.providers).await?;
        let target = lower(blueprint, environment.origin(), &facts, &Intent::Retry(discarded))?;
        let plan = planner::plan(&environment.model, &target, &self.revision.waivers)?;
        verify(&environment.model, &target, &plan)?;
        (self.revision.target, self.plan) = (target, plan);
        Ok(())
    }
}
