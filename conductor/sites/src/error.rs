//! Why a site, or a command on one of its instances, could not do what was asked.

use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of the module that failed. Each module has an enum of its own.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// The variants are the kinds of failure that callers treat differently.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting has a value that cannot be used.
    #[error(transparent)]
    Malformed(Cause),
    /// The site works, but cannot hold what the spec asks for.
    #[error(transparent)]
    Refused(Cause),
    /// The site failed, or could not be reached.
    #[error(transparent)]
    Site(Cause),
    /// The instance does not exist, or is not running.
    #[error("the instance is not running: {0}")]
    Gone(Cause),
    /// A command exited with an error. `output` is the end of what it printed.
    #[error("{what}")]
    Hook { what: Cause, output: String },
    /// The verifier could not bound how much of a quota the plan needs.
    #[error(transparent)]
    Unproved(#[from] ancor_compiler::verify::Violation),
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io { action: &'static str, path: PathBuf, cause: std::io::Error },
}

impl Error {
    /// For `map_err`. `action` completes "cannot ... PATH".
    pub fn io(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Error::Io { action, path: path.as_ref().into(), cause }
    }
}
