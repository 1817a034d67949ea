//! The kinds of error that the conductor returns. Callers and HTTP statuses depend on the kind.

use std::path::{Path, PathBuf};

use ancor_compiler::diagnostic::{Diagnostic, suggest};
use ancor_compiler::emit::{TemplateError, TooLarge};
use ancor_compiler::lower::LowerError;
use ancor_compiler::planner::PlanError;
use ancor_compiler::requirement::Spec;
use ancor_compiler::verify::Violation;
use ancor_sites::Error as SiteError;
use ancor_store::Error as StoreError;

use crate::event::StepFailure;
use crate::plan_report::PlanReport;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The specific error, which is a variant of the failing module's own enum.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

pub(crate) const HALTED: &str = "it was halted";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file that the user wrote has mistakes.
    #[error("nothing was changed, because of the errors above")]
    Invalid(Vec<Diagnostic>),
    /// A name, a file or a value is invalid, whatever the state of the environment.
    #[error("{0}")]
    Malformed(Cause),
    /// The caller's token does not allow the request.
    #[error("{0}")]
    Forbidden(Cause),
    /// The request is not possible in the environment's current state.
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
    /// The change needs a waiver, and `plan` would run with it. `why` is a [`PlanError`], or only
    /// that error's text if it came from a server.
    #[error("{why}")]
    NeedsWaiver { why: Cause, plan: Box<PlanReport> },
    #[error(transparent)]
    Template(#[from] TemplateError),
    #[error(transparent)]
    Picture(#[from] TooLarge),
    #[error("the plan was not proved safe, so it will not run. This is a bug in ancor. {0}")]
    Unproved(#[from] Violation),
    /// An empty `failures` means that the change was halted.
    #[error("{}", advice_for(failures))]
    Unfinished { failures: Vec<StepFailure> },
    /// The change has ended or was rolled back, and the system is not in the requested state.
    #[error("{0}")]
    Unhealthy(Cause),

    /// A command on an instance failed. `output` is the end of what it printed.
    #[error("{what}")]
    Hook { what: Cause, output: String },
    #[error("the instance is not running: {0}")]
    Gone(Cause),
    /// A provider failed, or could not reach its site.
    #[error("{0}")]
    Site(Cause),
    #[error("the store failed: {0}")]
    Store(Cause),
    /// The store works, but one of its records is damaged or was written by a newer ancor.
    #[error("the store failed: {0}")]
    Unreadable(Cause),
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io { action: &'static str, path: PathBuf, cause: std::io::Error },
}

impl Error {
    /// Returns the stable name of this kind of error, as the API and the logs report it.
    pub fn code(&self) -> &'static str {
        match self {
            Error::Malformed(_) => "malformed",
            Error::Forbidden(_) => "forbidden",
            Error::NotFound { .. } => "not-found",
            Error::Invalid(_) | Error::Template(_) => "invalid",
            Error::Locked { .. } => "locked",
            Error::Refused(_) | Error::NeedsWaiver { .. } | Error::Gone(_) => "refused",
            Error::Lower(_) | Error::Plan(_) | Error::Picture(_) => "refused",
            Error::Unfinished { .. } => "unfinished",
            Error::Unhealthy(_) => "unhealthy",
            Error::Hook { .. } | Error::Site(_) => "site",
            Error::Store(_) | Error::Unreadable(_) => "store",
            Error::Unproved(_) | Error::Io { .. } => "internal",
        }
    }

    pub(crate) fn not_found(kind: &'static str, name: &str, help: impl Into<String>) -> Self {
        Error::NotFound { kind, name: name.into(), help: help.into() }
    }

    /// Like [`Error::not_found`], with help that suggests one of the `known` names.
    pub(crate) fn unknown<'a>(
        kind: &'static str,
        name: &str,
        known: impl Iterator<Item = &'a str>,
    ) -> Self {
        Self::not_found(kind, name, suggest(name, known))
    }

    /// Converts a planner's error, into a diagnostic if the error refers to places in the spec.
    pub(crate) fn at_spec(error: PlanError, spec: Option<&Spec>) -> Self {
        spec.and_then(|spec| error.diagnostic(spec))
            .map_or(error.into(), |it| Error::Invalid(vec![it]))
    }

    /// Returns a self-contained message, for output that shows no diagnostics or failed steps.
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

    /// Returns a function for `map_err`. `action` is the verb in "cannot ACTION PATH".
    pub fn io(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Error::Io { action, path: path.as_ref().into(), cause }
    }
}

fn advice_for(failures: &[StepFailure]) -> &'static str {
    if failures.iter().any(|it| it.step.kind == "restore") {
        return "the restore is unfinished, and the data may be half overwritten. Remove the cause and \
                resume it with `ancor environment commit`, or load other data with `ancor backup \
                restore ID`. `ancor instance logs NAME` shows an instance's output";
    }
    "the change is unfinished. If the spec or its files are at fault, correct them and run \
     `ancor up SPEC`, or undo the change with `ancor environment rollback`. Otherwise resume \
     it with `ancor environment commit`. `ancor instance logs NAME` shows an instance's output"
}

/// Returns the first `max` items as text, followed by a count of the rest.
pub(crate) fn first_few(items: &[impl ToString], max: usize) -> Vec<String> {
    let more = (items.len() > max).then(|| format!("and {} more", items.len() - max));
    items.iter().take(max).map(ToString::to_string).chain(more).collect()
}

impl From<Box<Diagnostic>> for Error {
    fn from(diagnostic: Box<Diagnostic>) -> Self {
        Error::Invalid(vec![*diagnostic])
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Locked { space, holder } => Self::Locked { environment: space, holder },
            StoreError::Io { action, path, cause } => Self::Io { action, path, cause },
            StoreError::DamagedRecord { .. } => Self::Unreadable(error.into()),
            _ => Self::Store(error.into()),
        }
    }
}

impl From<SiteError> for Error {
    fn from(error: SiteError) -> Self {
        match error {
            SiteError::Malformed(cause) => Self::Malformed(cause),
            SiteError::Refused(cause) => Self::Refused(cause),
            SiteError::Site(cause) => Self::Site(cause),
            SiteError::Gone(cause) => Self::Gone(cause),
            SiteError::Hook { what, output } => Self::Hook { what, output },
            SiteError::Unproved(violation) => Self::Unproved(violation),
            SiteError::Io { action, path, cause } => Self::Io { action, path, cause },
        }
    }
}
