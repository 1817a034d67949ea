//! The errors of the `docker` site.

use ancor_compiler::name::SiteName;
use bollard::errors::Error as EngineError;

use crate::error::{Error, Result};

const MUST_VERIFY: &str =
    "ancor sends secrets only to an engine whose certificate it has checked. Turn that check on";

#[derive(Debug, thiserror::Error)]
pub(super) enum DockerError {
    #[error(
        "the site `{site}` needs a Docker engine, and none answers at {host} ({cause}). Start it, \
         check that this user may use it, or set DOCKER_HOST"
    )]
    NoEngine { site: SiteName, host: String, cause: EngineError },
    #[error(
        "ancor cannot reach a Docker engine at {0}. Use a `unix://` socket, which `ssh -L` can \
         forward, or `tcp://` with DOCKER_TLS_VERIFY"
    )]
    UnsupportedHost(String),
    #[error(
        "Docker has no context `{0}`. Choose another with `docker context use`, or set DOCKER_HOST"
    )]
    UnknownContext(String),
    #[error("DOCKER_TLS is set without DOCKER_TLS_VERIFY, and {MUST_VERIFY}")]
    UnverifiedHost,
    #[error("the Docker context `{0}` has `skip-tls-verify`, and {MUST_VERIFY}")]
    UnverifiedContext(String),
    #[error(
        "the engine no longer has the image that {0} stood for when this was planned. Build it \
         again, and apply the spec"
    )]
    LocalImageGone(String),
    #[error("Docker could not {action}: {}", message_of(.cause))]
    Request { action: &'static str, cause: EngineError },
    #[error("the site `{site}` needs the Docker network `{name}`. Create it with a `--subnet`")]
    MissingNetwork { site: SiteName, name: String },
    #[error(
        "the environment's network is gone from Docker, so the container cannot be created. `ancor \
         environment drift` shows what is missing"
    )]
    NetworkGone,
    #[error("there is no container {0}")]
    NoContainer(String),
    #[error("the container {0} has stopped")]
    ContainerStopped(String),
    #[error("could not {action}")]
    Script { action: &'static str },
    #[error("no image has been prepared for the container. This is a bug in ancor")]
    NoImage,
    #[error("Docker could not pull {image}: {}", message_of(.cause))]
    Pull { image: String, cause: EngineError },
    #[error("pulling {0} did not finish within an hour. Pull it with `docker pull`, and try again")]
    PullTimedOut(String),
    #[error("the site's image {0} cannot run instances")]
    UnfitImage(String),
    #[error("could not install the roles' packages on {base}")]
    Install { base: String },
    #[error("{0}: it took too long")]
    TimedOut(Box<Self>),
    #[error(
        "{}Without a registry the instance image is built with mmdebstrap, which is not installed. \
         Install it, or name an `image` for the site in ancor.yaml",
        .pull_error.iter().map(|it| format!("{it}. ")).collect::<String>()
    )]
    NoMmdebstrap { pull_error: Option<Error> },
    #[error("mmdebstrap could not build the instance image; check the roles' `packages`")]
    Mmdebstrap,
    #[error("mmdebstrap did not finish within an hour. Check this machine's apt mirrors")]
    MmdebstrapTimedOut,
}

impl From<DockerError> for Error {
    fn from(error: DockerError) -> Self {
        use DockerError::{ContainerStopped, NoContainer};
        match error {
            NoContainer(_) | ContainerStopped(_) => Error::Gone(error.into()),
            _ => Error::Site(error.into()),
        }
    }
}

fn message_of(error: &EngineError) -> String {
    match error {
        EngineError::DockerResponseServerError { message, .. } => message.clone(),
        error => error.to_string(),
    }
}

pub(super) fn http_status(error: &EngineError) -> Option<u16> {
    match error {
        EngineError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// For `map_err`. `action` completes the sentence "Docker could not ...".
pub(super) fn failed(action: &'static str) -> impl FnOnce(EngineError) -> Error {
    move |cause| DockerError::Request { action, cause }.into()
}

/// Turns the engine's "not found" into `None`.
pub(super) fn found<T>(outcome: Result<T, EngineError>, action: &'static str) -> Result<Option<T>> {
    match outcome {
        Err(error) if http_status(&error) == Some(404) => Ok(None),
        outcome => outcome.map(Some).map_err(failed(action)),
    }
}
