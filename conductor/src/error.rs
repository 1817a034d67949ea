//! Why an operation failed or was refused. Each message names the cause and, where there is one,
//! the fix.

use std::path::{Path, PathBuf};

use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::emit::{TemplateError, TooLarge};
use ancor_compiler::lower::LowerError;
use ancor_compiler::planner::PlanError;
use ancor_compiler::requirement::Spec;
use ancor_compiler::verify::Violation;

use crate::event::StepFailure;
use crate::plan_report::PlanReport;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of the module that failed. Each module has an enum of its own.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

pub(crate) const HALTED: &str = "it was halted";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Mistakes in a file of the user's.
    #[error("nothing was changed, because of the errors above")]
    Invalid(Vec<Diagnostic>),
    /// A name, a file or a value that no state would make acceptable.
    #[error("{0}")]
    Malformed(Cause),
    /// The caller's token does not allow it.
    #[error("{0}")]
    Forbidden(Cause),
    /// The request makes no sense for the environment as it is.
    #[error("{0}")]
    Refused(Cause),
    #[error("there is no {kind} `{name}`; {help}")]
    NotFound { kind: &'static str, name: String, help: String },
    #[error("the environment `{environment}` is being changed by {holder}. Wait for it to finish")]
    Locked { environment: String, holder: String },
    #[error(transparent)]
    Lower(#[from] LowerError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// A change that needs a waiver, with the plan that it would have.
    #[error("{why}")]
    NeedsWaiver { why: String, plan: Box<PlanReport> },
    #[error(transparent)]
    Template(#[from] TemplateError),
    #[error(transparent)]
    Picture(#[from] TooLarge),
    #[error("the plan was not proved safe, so it will not run. This is a bug in ancor. {0}")]
    Unproved(#[from] Violation),
    /// With no failures, it was halted.
    #[error("the change is unfinished. `ancor environment commit` goes on from here")]
    Unfinished { failures: Vec<StepFailure> },
    /// The change has ended, or has been undone, and the system is not as it was asked to be.
    #[error("{0}")]
    Unhealthy(Cause),

    /// A command on an instance failed. `output` is the end of what it printed.
    #[error("{what}")]
    Hook { what: Cause, output: String },
    /// The instance is not there, or not running.
    #[error("the instance is not running: {0}")]
    Gone(Cause),
    /// A provider could not do what was asked.
    #[error("{0}")]
    Site(Cause),
    #[error("the store failed: {0}")]
    Store(Cause),
    /// The store works, and one of its records is damaged or from a newer ancor.
    #[error("the store failed: {0}")]
    Unreadable(Cause),
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io { action: &'static str, path: PathBuf, cause: std::io::Error },
}

impl Error {
    /// A planner's refusal, as a diagnostic if it is about places in the spec.
    pub(crate) fn at_spec(error: PlanError, spec: Option<&Spec>) -> Self {
        spec.and_then(|spec| error.diagnostic(spec))
            .map_or(error.into(), |it| Error::Invalid(vec![it]))
    }

    /// The message, for where no diagnostics or failed steps are shown above it.
    pub fn in_one_line(&self) -> String {
        match self {
            Error::Invalid(found) => {
                let errors = found.iter().filter(|it| it.is_error()).map(|it| {
                    let (line, column) = it.position();
                    format!("{}:{line}:{column}: {it}", it.source.name())
                });
                errors.take(3).collect::<Vec<_>>().join("; ")
            }
            Error::Unfinished { failures } => {
                failures.first().map_or(HALTED.into(), ToString::to_string)
            }
            error => error.to_string(),
        }
    }

    /// For `map_err`. `action` completes "cannot ... PATH".
    pub fn io(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Error::Io { action, path: path.as_ref().into(), cause }
    }
}

impl From<Box<Diagnostic>> for Error {
    fn from(diagnostic: Box<Diagnostic>) -> Self {
        Error::Invalid(vec![*diagnostic])
    }
}

impl From<ancor_store::Error> for Error {
    fn from(error: ancor_store::Error) -> Self {
        match error {
            ancor_store::Error::Locked { space, holder } => {
                Self::Locked { environment: space, holder }
            }
            ancor_store::Error::Io { action, path, cause } => Self::Io { action, path, cause },
            ancor_store::Error::Unreadable(_) => Self::Unreadable(error.into()),
            _ => Self::Store(error.into()),
        }
    }
}

impl From<ancor_sites::Error> for Error {
    fn from(error: ancor_sites::Error) -> Self {
        match error {
            ancor_sites::Error::Malformed(cause) => Self::Malformed(cause),
            ancor_sites::Error::Refused(cause) => Self::Refused(cause),
            ancor_sites::Error::Site(cause) => Self::Site(cause),
            ancor_sites::Error::Gone(cause) => Self::Gone(cause),
            ancor_sites::Error::Hook { what, output } => Self::Hook { what, output },
            ancor_sites::Error::Unproved(violation) => Self::Unproved(violation),
            ancor_sites::Error::Io { action, path, cause } => Self::Io { action, path, cause },
        }
    }
}
