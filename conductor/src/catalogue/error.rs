//! The errors of requests for environments.

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("you have {open} of `{template}` already, which is its limit. Remove one first")]
    LimitReached { open: u32, template: String },
    #[error("this needs a token with the `operate` scope. Ask an operator to do it")]
    NotOperator,
    #[error("{0} is over. Make another request")]
    Over(String),
    #[error("{0} is not waiting for an approval. `ancor template requests` shows its state")]
    NotAwaitingApproval(String),
    #[error("{0} now asks for something else. Read it again")]
    ChangedSinceRead(String),
    #[error(
        "{0} is for a template that has been withdrawn. Deny it, or publish the template again"
    )]
    TemplateWithdrawn(String),
    #[error("{0} is still waiting for its previous action. Try again after that")]
    ActionPending(String),
    #[error("{0} has no environment yet, so there is nothing to renew")]
    NoEnvironment(String),
    #[error("another environment is already named `{0}`. Make a new request")]
    NameTaken(String),
    /// Holds the checker's messages about the values.
    #[error("{0}")]
    InvalidValues(String),
    #[error("this ancor sends no e-mail, so leave `email` out")]
    NoMailServer,
    #[error("write the `email` like you@example.org")]
    InvalidEmail,
}

impl From<RequestError> for Error {
    fn from(error: RequestError) -> Self {
        use RequestError::{InvalidEmail, InvalidValues, NotOperator};
        match error {
            NotOperator => Error::Forbidden(error.into()),
            InvalidValues(_) | InvalidEmail => Error::Malformed(error.into()),
            _ => Error::Refused(error.into()),
        }
    }
}
