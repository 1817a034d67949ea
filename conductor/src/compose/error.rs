//! Why a Compose application could not be read.

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub(super) enum ComposeError {
    #[error(
        "Compose resolves the files for ancor, and neither `docker compose` nor `docker-compose` \
         runs here. Install Docker Compose. It needs no running engine for this"
    )]
    NoCompose,
    #[error("Compose refuses the files:\n{0}")]
    Refused(String),
    #[error(
        "Compose {version} refuses the files:\n{message}\nIf the files are correct, install Docker \
         Compose 2 or later, since version 1 lacks parts of today's format"
    )]
    RefusedByVersion1 { version: String, message: String },
    #[error("the output of `compose config` cannot be read: {0}. Try another version of Compose")]
    UnreadableOutput(String),
    #[error("the files define no service. Name the file that has `services`")]
    NoServices,
}

impl From<ComposeError> for Error {
    fn from(error: ComposeError) -> Self {
        match error {
            ComposeError::NoCompose => Error::Refused(error.into()),
            _ => Error::Malformed(error.into()),
        }
    }
}
