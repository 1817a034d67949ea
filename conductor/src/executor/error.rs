//! Why a step failed. The message is shown after the names of the step and its instance.

use ancor_compiler::name::{InstanceId, SiteName};

use crate::error::{Cause, Error};

/// Simulations share this message, so that their traces read like those of real runs.
pub(crate) const INJECTED: &str = "the debugger made it fail";

#[derive(Debug, thiserror::Error)]
pub(super) enum StepError {
    #[error("the repository for backups is not open")]
    NoRepository,
    #[error("the backup that must come first has failed: {0}. To continue without it, add --force")]
    NotBackedUp(String),
    #[error("{INJECTED}")]
    Injected,
    #[error("{instance} has no data until its configure step has run")]
    NoData { instance: String },
    #[error("{0} is not in the model")]
    NotInModel(InstanceId),
    #[error("the replica to promote is not in the model")]
    NoReplica,
    #[error("this step does not create a machine")]
    NoMachine,
    #[error("the site `{0}` is not connected")]
    NotConnected(SiteName),
    #[error("{detail}")]
    ObserverUnhealthy { detail: String },
    #[error("a key in $ANCOR_OUTPUTS contains a secret. Write secrets only in values")]
    SecretInOutputKey,
    #[error("it has not applied the member list from which the failed member was withdrawn")]
    ListNotApplied,
    #[error(
        "it may still take writes, now or when its machine next boots: {0}. Once you are sure \
         that it cannot, add --force"
    )]
    MayTakeWrites(Cause),
    #[error(
        "it may still write to its volumes: {0}. Once you are sure that it does not, add --force"
    )]
    MayWriteToVolumes(Cause),
    #[error(
        "this external host has reported no successful Puppet run in {waited}, so it may still use \
         a member of {roles} that must stop. Run Puppet on the host and commit again, or accept \
         that its requests may fail with --allow-downtime={roles}"
    )]
    NoReport { waited: String, roles: String },
    #[error("{0}. To continue and leave the certificate valid, add --force")]
    NotRevoked(Cause),
    #[error("{0}. To continue and leave the host as it is, add --force")]
    HostNotReleased(Cause),
    #[error("{0}. To continue anyway, add --force")]
    NotShutDown(Cause),
}

impl From<StepError> for Error {
    fn from(error: StepError) -> Self {
        use StepError::*;
        match error {
            Injected | NoData { .. } => Error::Refused(error.into()),
            NotInModel(_) | NoReplica | NoMachine => Error::Gone(error.into()),
            _ => Error::Site(error.into()),
        }
    }
}
