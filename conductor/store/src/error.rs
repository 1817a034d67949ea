//! Why a store could not do what was asked.

use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{space}` is being changed by {holder}. Wait for that to finish")]
    Locked { space: String, holder: String },
    #[error("{0}")]
    Store(String),
    #[error("{0}")]
    Unreadable(String),
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io { action: &'static str, path: PathBuf, cause: std::io::Error },
}

impl Error {
    /// For `map_err`. `action` completes "cannot ... PATH".
    pub fn io(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Error::Io { action, path: path.as_ref().into(), cause }
    }
}
