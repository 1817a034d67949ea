//! Applies the start and the outcome of each step to the schedule and the model. This code has no
//! side effects, so a simulation can drive the same code as a commit.

use ancor_compiler::plan::{Action, Operation, Plan, StepId};
use ancor_compiler::system::{Key, Outputs, SystemModel};

use super::schedule::{OutOfTurn, Schedule};
use crate::state::removed_logs::RemovedLog;

/// `begin` and `end` return the keys of the model's records that they changed.
#[derive(Clone)]
pub(crate) struct Core<'a> {
    pub plan: &'a Plan,
    pub schedule: Schedule,
}

/// What a successful step learned about its instance.
pub(crate) enum Found {
    Nothing,
    HostKey(String),
    Outputs(Outputs),
    Log(RemovedLog),
}

impl<'a> Core<'a> {
    pub fn new(plan: &'a Plan, parallelism: usize) -> Self {
        Self { plan, schedule: Schedule::new(plan, parallelism) }
    }

    pub fn begin(&mut self, model: &mut SystemModel, id: StepId) -> Result<Vec<Key>, OutOfTurn> {
        self.schedule.start(id)?;
        Ok(model.begin(&self.plan.steps[id].action))
    }

    pub fn end(
        &mut self,
        model: &mut SystemModel,
        id: StepId,
        outcome: Result<Found, &str>,
    ) -> Result<Vec<Key>, OutOfTurn> {
        self.schedule.finish(id, outcome.is_ok() || self.may_fail(id))?;
        let action = &self.plan.steps[id].action;
        let mut changed = match (action.instance(), outcome) {
            (_, Err(_)) if self.may_fail(id) => return Ok(Vec::new()),
            (_, Err(error)) => return Ok(Vec::from_iter(model.fail(action, error))),
            (Some(instance), Ok(Found::Outputs(outputs))) => model.set_outputs(instance, outputs),
            (Some(instance), Ok(Found::HostKey(key))) => {
                model.host_keys.insert(instance.clone(), key);
                vec![Key::HostKey(instance.clone())]
            }
            _ => Vec::new(),
        };
        changed.extend(model.finish(action));
        Ok(changed)
    }

    /// Whether the step can fail without failing its instance or blocking later steps.
    pub fn may_fail(&self, id: StepId) -> bool {
        match self.plan.steps[id].action {
            Action::Instance { operation: Operation::Observe, .. } => true,
            // The instance must start again. Only a restore cannot go on without its backup.
            Action::Instance { operation: Operation::Backup, .. } => self.plan.stages.is_empty(),
            _ => false,
        }
    }
}
