//! How far a plan has got, and what stopped it.

use ancor_compiler::plan::StepId;
use ancor_compiler::system::Instance;

use crate::event::{StepFailure, StepLabel};
use crate::state::health::{Check, Checks};

#[derive(Clone, Default)]
pub(crate) struct Outcome {
    /// Whether every step has succeeded.
    pub is_done: bool,
    /// Whether the plan has been given up for a withdrawal, which has put its lists out of date.
    pub is_void: bool,
    pub failures: Vec<StepFailure>,
    /// The instances that were in service, and that have been found not to be healthy.
    pub unhealthy: Checks,
    /// A report for each of those that has held the change up.
    failed_checks: Vec<StepFailure>,
}

impl Outcome {
    /// `step` is the one that the check came before or after, and `when` says so in words.
    pub fn add_unhealthy(
        &mut self,
        instance: &Instance,
        check: &Check,
        step: StepId,
        when: &str,
    ) -> &StepFailure {
        self.unhealthy.insert(instance.placement.id.clone(), check.clone());
        let subject = instance.placement.name.clone();
        let step = StepLabel { id: step, kind: "check".into(), subject };
        let message = format!("{}, {when}", check.detail);
        self.failed_checks.push(StepFailure { step, message, output: String::new() });
        &self.failed_checks[self.failed_checks.len() - 1]
    }

    /// Whether nothing of the change's own has failed. It may have been halted, or have made way for a withdrawal.
    pub fn has_no_failure(&self) -> bool {
        self.failures.is_empty() && self.failed_checks.is_empty()
    }

    pub fn into_failures(self) -> Vec<StepFailure> {
        [self.failures, self.failed_checks].concat()
    }
}
