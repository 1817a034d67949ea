//! The errors of access checks, and of reading a server's responses.

use ancor_conductor::Error;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error(
        "this needs a token with the `{scope}` scope. An operator can create one with \
         `ancor token create NAME --scope {scope}`"
    )]
    MissingScope { scope: String },
    #[error("this token is only for `{only}`. Use one for all environments")]
    NeedsAllEnvironments { only: String },
    #[error("this token is only for `{only}`. Use a token for the environment that you named")]
    OtherEnvironment { only: String },
    #[error(
        "the server sent the file {path}, which would land outside the folder. Check that the URL \
         names the right server"
    )]
    FileOutsideFolder { path: String },
    #[error("cannot read the server's answer ({0}). Check that it is an ancor of this version")]
    UnreadableResponse(serde_json::Error),
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        use ApiError::*;
        match error {
            FileOutsideFolder { .. } | UnreadableResponse(_) => Self::Refused(error.into()),
            _ => Self::Forbidden(error.into()),
        }
    }
}
