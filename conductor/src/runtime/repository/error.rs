//! Why the repository for backups cannot be used.

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub(crate) enum RepositoryError {
    #[error(
        "there is no repository for backups. Name one in ancor.yaml, like \
         `backups: {{ repository: /srv/backups }}`"
    )]
    NotConfigured,
    #[error("backups need the program `restic` on this machine, version 0.14 or later. Install it")]
    NoRestic,
    #[error(
        "there is no repository at {0}. Check `backups` in ancor.yaml. The first `ancor backup \
         create` creates one"
    )]
    Missing(String),
    #[error(
        "the repository at {0} has vanished. Mount its disk, or put it back. To start a new \
         repository instead, name another location under `backups` in ancor.yaml"
    )]
    Vanished(String),
    #[error(
        "{origin} does not open the repository at {location}. Restore the key that it was made with. \
         If the repository has a password of its own, name that in `backups.password_file`"
    )]
    WrongPassword { origin: String, location: String },
    #[error("restic could not {action} at {location}: {message}")]
    Failed { action: &'static str, location: String, message: String },
}

impl From<RepositoryError> for Error {
    fn from(error: RepositoryError) -> Self {
        match error {
            RepositoryError::Failed { .. } => Self::Site(error.into()),
            _ => Self::Refused(error.into()),
        }
    }
}
