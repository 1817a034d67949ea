//! Why ancor could not connect to a site or to an instance.

use ancor_compiler::name::SiteName;

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub(super) enum ConnectError {
    #[error("{instance} has not been created yet. `ancor environment commit` creates it")]
    NotCreated { instance: String },
    #[error("{instance} is external, so ancor cannot log in to it")]
    External { instance: String },
    #[error("{instance} has `user_data`, so ancor cannot log in to it. Use its cloud's console")]
    Immutable { instance: String },
    #[error(
        "neither Puppet nor Ansible configures `{role}`. To run its `configure` hook again, use \
         `ancor role restart {role}`"
    )]
    NothingToConverge { role: String },
    #[error(
        "the environment `{environment}` is on the site `{site}`. Declare that site in ancor.yaml \
         again, with `provider: {provider}`"
    )]
    SiteNotDeclared { environment: String, site: SiteName, provider: String },
    #[error(
        "a Puppet master configures instances at `{site}`. Declare the site's `puppet` in \
         ancor.yaml again"
    )]
    MasterNotDeclared { site: SiteName },
    #[error(
        "the instances of `{environment}` at the site `{site}` are not on this machine. Run this \
         command where they are. If they no longer exist, remove the environment with --force"
    )]
    OnAnotherMachine { environment: String, site: SiteName },
}

impl From<ConnectError> for Error {
    fn from(error: ConnectError) -> Self {
        use ConnectError::*;
        match error {
            MasterNotDeclared { .. } | OnAnotherMachine { .. } => Error::Site(error.into()),
            _ => Error::Refused(error.into()),
        }
    }
}
