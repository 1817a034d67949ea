//! The errors of a lookup in an image registry.

use reqwest::StatusCode;

use crate::error::Error;

#[derive(Debug, thiserror::Error)]
#[error("cannot look up the image {image}: {problem}")]
pub(super) struct RegistryError {
    pub image: String,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("this is not the name of an image")]
    NotAReference,
    #[error("its registry does not answer ({0}). Check the name, and this machine's network")]
    Unreachable(String),
    #[error("its registry does not have it. Check the name and the tag, or push the image")]
    NotFound,
    #[error(
        "its registry refuses access, which may also mean that the image does not exist. Check the \
         name, or run `docker login {registry}`"
    )]
    Denied { registry: String },
    #[error(
        "its registry has no TLS, so the login would be sent in the clear. Give it a certificate, \
         or list {registry} under `insecure-registries` in this machine's /etc/docker/daemon.json"
    )]
    LoginInTheClear { registry: String },
    #[error("its registry answers with {0}. Try again later")]
    Status(StatusCode),
    #[error("its registry's answer does not describe an image for Linux")]
    NotAnImage,
}

impl Problem {
    pub fn unreachable(error: &reqwest::Error) -> Self {
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
        Self::Unreachable(causes.last().map(ToString::to_string).unwrap_or_default())
    }
}

impl From<RegistryError> for Error {
    fn from(error: RegistryError) -> Self {
        match error.problem {
            Problem::Unreachable(_) | Problem::Status(_) => Error::Site(error.into()),
            _ => Error::Refused(error.into()),
        }
    }
}
