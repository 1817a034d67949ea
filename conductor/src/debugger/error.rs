//! The errors of exploring and replaying a change.

use std::path::PathBuf;

use ancor_compiler::name::{RoleName, SiteName};

use crate::Error;
use crate::state::trace::Entry;

#[derive(Debug, thiserror::Error)]
pub(super) enum DebuggerError {
    #[error(
        "this change has {count} steps, and at most {limit} can be explored. Give its roles fewer \
         instances: their races are the same"
    )]
    TooManySteps { count: usize, limit: usize },
    #[error(
        "`{0}` is external, so scratch instances would connect to its real hosts. List test hosts \
         as its `members`, or add --allow-external"
    )]
    ExternalRole(RoleName),
    #[error(
        "`{0}` is not on this machine, where scratch environments must run. Name a `local` or \
         `docker` site with --site"
    )]
    RemoteSite(SiteName),
    #[error("interrupted")]
    Interrupted,
    #[error("a scratch environment could not be created: {0}")]
    ScratchNotCreated(Box<Entry>),
    #[error(
        "the scratch environment in {} could not be removed: {}. The next `ancor debug explore \
         --live` or `ancor debug replay` tries again", .home.display(), .cause.in_one_line()
    )]
    ScratchNotRemoved { home: PathBuf, cause: Error },
    #[error(
        "the system that the change starts from could not be deployed: {}. Explore that deployment \
         first", .0.in_one_line()
    )]
    BaselineFailed(Error),
    #[error("the trace has no spec. Write it again with `ancor debug trace`")]
    TraceWithoutSpec,
    #[error(
        "this trace is not of a change of spec, so it has no spec to replace. Leave out --spec"
    )]
    SpecNotApplicable,
}

impl From<DebuggerError> for Error {
    fn from(error: DebuggerError) -> Self {
        use DebuggerError::*;
        match error {
            ScratchNotCreated(_) | ScratchNotRemoved { .. } => Error::Site(error.into()),
            TraceWithoutSpec => Error::Malformed(error.into()),
            _ => Error::Refused(error.into()),
        }
    }
}
