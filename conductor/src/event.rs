//! The progress events that the command line and the server receive while a change runs.

use std::fmt;
use std::time::Duration;

use ancor_compiler::plan::StepId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Receives events. It must return quickly, because steps wait for it.
pub type Observer<'a> = &'a (dyn Fn(Event) + Sync);

/// Steps that have no effect, such as barriers, are neither reported nor counted.
#[derive(Debug)]
pub enum Event<'a> {
    /// Slow work before the first step, such as building an image.
    Preparing(&'a str),
    /// A plan begins. A change may run several plans.
    Began { steps: usize },
    /// A step has started.
    Started(&'a StepLabel),
    /// A step has succeeded, and took this long.
    Succeeded(&'a StepLabel, Duration),
    /// A step has failed, or an instance has failed its check.
    Failed(&'a StepFailure),
    /// ancor is planning again to recover from these failures. Another `Began` follows.
    Replanning { failures: &'a [StepFailure], retry: usize, retries: usize },
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StepLabel {
    #[schema(value_type = usize)]
    pub id: StepId,
    pub kind: String,
    /// The name of the step's instance, role or site.
    pub subject: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StepFailure {
    pub step: StepLabel,
    pub message: String,
    /// The last lines that the step printed.
    pub output: String,
    /// Whether a debugger made the step fail. Only the process that ran the step knows this.
    #[serde(skip)]
    pub is_injected: bool,
}

impl fmt::Display for StepLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<14} {}", self.kind, self.subject)
    }
}

impl fmt::Display for StepFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed at its {} step: {}", self.step.subject, self.step.kind, self.message)
    }
}
