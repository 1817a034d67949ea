//! The errors of the `local` site.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use ancor_compiler::name::RoleName;
use ipnet::Ipv4Net;

use crate::error::Error;

#[derive(Debug, thiserror::Error)]
pub(super) enum LocalError {
    #[error("a `local` site needs Linux, with /proc mounted. Use another site")]
    NoProc,
    #[error("a `local` site needs `{0}` in PATH; install util-linux and coreutils")]
    MissingProgram(&'static str),
    #[error("a `local` site needs ANCOR_HOME to be UTF-8")]
    HomeNotUtf8,
    #[error(
        "ANCOR_HOME has moved to {new}, but running instances know their volumes by paths in \
         {old}. Move it back, or make {old} a symbolic link to it"
    )]
    HomeMoved { old: PathBuf, new: PathBuf },
    #[error(
        "this plan was made with another ANCOR_HOME, and a `local` site keeps its volumes in that \
         folder. Plan the change again here"
    )]
    PlanFromOtherHome,
    #[error(
        "`{role}` exports port {port}, but this user may listen only on {lowest} and above. \
         Change or remove its `number`, or use `--site docker`"
    )]
    PrivilegedPort { role: RoleName, port: u16, lowest: u16 },
    #[error("another environment has just taken the address range {0}. Plan the change again")]
    RangeTaken(Ipv4Net),
    #[error("cannot listen at the public address {0}: {1}")]
    RelayFailed(Ipv4Addr, String),
    #[error("the relay process for the public address {0} does not respond")]
    RelayTimeout(Ipv4Addr),
    #[error("this program has no relay for public addresses")]
    NoRelay,
    #[error("its folder {0} is missing")]
    FolderMissing(String),
}

impl From<LocalError> for Error {
    fn from(error: LocalError) -> Self {
        match error {
            LocalError::FolderMissing(_) => Error::Gone(error.into()),
            _ => Error::Site(error.into()),
        }
    }
}
