//! How far a plan got, and what stopped it.

use std::collections::VecDeque;

use ancor_compiler::plan::StepId;
use ancor_compiler::system::Instance;

use crate::event::{StepFailure, StepLabel};
use crate::state::health::{Check, Checks};
use crate::state::removed_logs::{KEPT_LOGS, RemovedLog};

#[derive(Clone, Default)]
pub(crate) struct Outcome {
    /// Whether every step succeeded.
    pub is_done: bool,
    /// Whether the plan was abandoned because a withdrawal made its member lists out of date.
    pub is_obsolete: bool,
    /// Whether a rotation stopped before its last phase, because outputs that may contain the old
    /// secret have changed and their importers do not have them yet.
    pub awaits_outputs: bool,
    pub failures: Vec<StepFailure>,
    /// The instances that were in service and then failed a check.
    pub unhealthy: Checks,
    /// A report for each unhealthy instance that has held up the change.
    failed_checks: Vec<StepFailure>,
    /// The logs of the instances that were removed last.
    pub logs: VecDeque<RemovedLog>,
}

impl Outcome {
    pub fn add_log(&mut self, log: RemovedLog) {
        if self.logs.len() == KEPT_LOGS {
            self.logs.pop_front();
        }
        self.logs.push_back(log);
    }

    /// Records a failed check made before or after `step`. `when` ends the failure's message.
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
        let failure = StepFailure { step, message, output: String::new(), is_injected: false };
        self.failed_checks.push(failure);
        &self.failed_checks[self.failed_checks.len() - 1]
    }

    /// Whether no step or check of the change failed. The plan may still be halted or obsolete.
    pub fn has_no_failure(&self) -> bool {
        self.failures.is_empty() && self.failed_checks.is_empty()
    }

    pub fn into_failures(self) -> Vec<StepFailure> {
        [self.failures, self.failed_checks].concat()
    }
}
