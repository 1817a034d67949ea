//! The kinds of error that providers and transports return, and the errors of the shared modules.

use std::path::{Path, PathBuf};

use ancor_compiler::name::{SiteName, VolumeId};
use ipnet::Ipv4Net;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The specific error, which is a variant of the failing module's own enum.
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
    /// Returns a function for `map_err`. `action` is the verb in "cannot ACTION PATH".
    pub fn io(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Error::Io { action, path: path.as_ref().into(), cause }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SharedError {
    #[error("this site can read a volume only through an instance")]
    VolumeUnreadable,
    #[error("the files of the volume {0} could not be read")]
    VolumeNotRead(VolumeId),
    #[error("{0} exists already. Move it, or choose another folder")]
    FileExists(PathBuf),
    #[error("the archive's entry {0} leads outside its folder")]
    EntryOutsideFolder(String),
    #[error("{0} has no certificate in PEM format")]
    NoCertificate(String),
    /// The parser's own message is omitted because it may quote a password.
    #[error("{} is not Docker's JSON, at line {line}. Correct it", .path.display())]
    InvalidJson { path: PathBuf, line: usize },
    #[error("cannot set up HTTPS: {0}")]
    Https(reqwest::Error),
    #[error("process {0} will not end, even after SIGKILL. End it, and then try again")]
    ProcessSurvives(i32),
    #[error(
        "this site is not a cloud, so it cannot apply `user_data`. Place the role on a cloud site"
    )]
    UserDataUnsupported,
    #[error(
        "the `cidr` of `{site}` is not within its existing network, {network}. Change it, or \
         leave it out"
    )]
    CidrOutsideNetwork { site: SiteName, network: Ipv4Net },
    #[error(
        "the volume {0} is gone from its site. Put it back, or accept an empty one with \
         --allow-data-loss"
    )]
    VolumeGone(VolumeId),
}

impl From<SharedError> for Error {
    fn from(error: SharedError) -> Self {
        match error {
            SharedError::FileExists(_) => Error::Refused(error.into()),
            _ => Error::Site(error.into()),
        }
    }
}
