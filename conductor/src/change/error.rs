//! Why a change was refused or has failed.

use ancor_compiler::emit::{NOT_A_TEMPLATE, TemplateError};
use ancor_compiler::name::{RoleName, SiteName};
use ancor_compiler::verify::Violation;

use crate::Error;
use crate::error::first_few;
use crate::event::StepFailure;

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error("this change needs a backup first, and {0}. To continue without one, add --force")]
    NotBackedUpFirst(crate::Cause),
    #[error("{0}")]
    BackupFailed(crate::Cause),
    #[error(
        "{volume} was not deleted, because its backup failed: {why}. To delete it without one, add --no-backup"
    )]
    NotBackedUpBeforePurge { volume: String, why: String },
    #[error(
        "`{role}` has no data that ancor can back up. Give it `volumes`, or `backup` and `restore` hooks"
    )]
    NothingToBackUp { role: RoleName },
    #[error("`{role}` holds replicas. Back up `{master}`, whose backups are taken from a replica")]
    BackupOfReplica { role: RoleName, master: RoleName },
    #[error("two of these backups are of `{role}`. Choose one")]
    SeveralBackups { role: RoleName },
    #[error("name at least one backup")]
    NoBackups,
    #[error(
        "nothing is deployed in `{environment}`, and the backup is of `{source_environment}`. Deploy a spec \
         there first, or restore with `-e {source_environment}`"
    )]
    RestoreIntoNothing { environment: String, source_environment: String },
    #[error(
        "the repository has no spec of `{environment}` that this key opens. Deploy the spec with \
         `ancor up`, and then restore the backup"
    )]
    NoSpecInBackups { environment: String },
    // The request does not fit the environment.
    #[error(
        "the Puppet code has eyaml values that are new to `{role}`, and only Puppet can tell which \
        of them that role may have. Plan on a machine that has Puppet, hiera-eyaml and the key, and \
        without ANCOR_PUPPET=off"
    )]
    EyamlNeedsPuppet { role: RoleName },
    #[error(
        "this rollback would give `{role}` an eyaml value that has since been replaced. If that \
        value is still safe, add --restore-secrets. Otherwise revert the code and plan the spec"
    )]
    RestoresEyamlSecret { role: RoleName },
    #[error(
        "this rollback would give `{role}` a secret that has since been rotated. Plan the earlier \
        spec instead, with a new value for that parameter"
    )]
    RestoresRotatedSecret { role: RoleName },
    #[error(
        "`{name}` is a parameter, so its new value comes from you. Add `--set-env {name}=VARIABLE`, \
        `--set-file {name}=FILE` or `--values FILE`"
    )]
    RotationNeedsValue { name: String },
    #[error(
        "ancor generates the secrets of channels itself. Name the parameter that the value is for, \
        or leave the value out"
    )]
    RotationTakesNoValue,
    #[error("the new value of `{name}` is one that a secret parameter has now. Give another value")]
    RotationKeepsValue { name: String },
    #[error(
        "no channel has a secret that ancor generates. `ancor secret list` shows what can be rotated"
    )]
    NothingToRotate,
    #[error("the environment has no certificate authority, because no channel has `tls`")]
    NoAuthority,
    #[error("the environment `{environment}` exists already. Choose another name")]
    EnvironmentExists { environment: String },
    #[error("nothing is planned. Run `ancor environment plan SPEC`")]
    NothingPlanned,
    #[error(
        "nothing is deployed in `{environment}` yet. Plan a spec and run `ancor environment \
        commit`"
    )]
    NothingDeployed { environment: String },
    #[error(
        "a change to `{environment}` is unfinished, and this would undo it. Finish it with \
        `ancor environment commit`, undo it with `ancor environment rollback`, or plan another \
        spec"
    )]
    UnfinishedChange { environment: String },
    #[error(
        "a change to `{environment}` is unfinished. Undo it with `ancor environment rollback`, or \
        finish it with `ancor environment commit`, and then restore the backup"
    )]
    RestoreDuringChange { environment: String },
    #[error(
        "this spec shares no goal with the one in `{environment}`, so it would replace that \
        system. Name another environment with -e, or add --replace-spec"
    )]
    DifferentSystem { environment: String },
    #[error(
        "the environment `{environment}` is on the site `{site}`, and stays there. To move \
        roles, give them `sites: [{requested}]`; or name another environment with -e"
    )]
    SiteIsFixed { environment: String, site: SiteName, requested: SiteName },
    #[error(
        "cannot purge the volume {volume}: {instance} uses it. Remove that instance, or its \
        role, first"
    )]
    VolumeInUse { volume: String, instance: String },
    #[error(
        "no server is changing `{environment}`. A change that runs in a terminal stops with \
        Ctrl-C there"
    )]
    NothingToHalt { environment: String },
    #[error("a dry run cannot be saved or run")]
    DryRun,

    // The change would expose or lose a secret.
    #[error(
        "`{name}` becomes a secret, but its value has been in the clear in plans and in the \
        history. Give it a new one, with `--set-env {name}=VARIABLE` or `--set-file \
        {name}=FILE`"
    )]
    SecretWasVisible { name: String },
    #[error(
        "this token cannot give the secret `{name}`, because the plan would show whether that \
        is its value now. Leave it out, since the environment keeps it. To change it, use a token \
        with the `operate` scope"
    )]
    SecretNeedsScope { name: String },
    #[error(
        "this rollback would put an earlier value in place of the secret at `{path}`. If that \
        value has not leaked, add --restore-secrets. Otherwise edit the spec, and give it the \
        latest secret"
    )]
    RestoresParameterSecret { path: String },
    #[error(
        "this rollback would put the secret `{name}` back into use, which has been replaced. \
        If it has not leaked, add --restore-secrets. Otherwise edit the spec, and keep its \
        secrets"
    )]
    RestoresChannelSecret { name: String },
    #[error(
        "several channels of `{role}` with the secret `{secret}` are added or removed, so it \
        is not clear which value `{name}` should keep. Rename one channel at a time, and add or \
        remove others in a separate change"
    )]
    AmbiguousSecret { role: RoleName, secret: String, name: String },

    // A stored plan cannot run.
    #[error("this plan is for the environment `{environment}`. Add -e {environment}")]
    PlanForOtherEnvironment { environment: String },
    #[error("this plan is stale: {0}. Run `ancor environment plan SPEC` again")]
    StalePlan(StaleReason),
    #[error(
        "the pending plan is stale: the environment has changed since it was made. Run `ancor \
        environment plan SPEC` again"
    )]
    StalePendingPlan,
    #[error(
        "this plan is stale: its spec is partly deployed. To resume that change, run `ancor \
        environment commit`"
    )]
    PlanPartlyApplied,
    #[error("this plan is stale: its changes have already been made, so nothing is left to do")]
    PlanAlreadyApplied,

    // A check of the sites or of the plan has failed.
    #[error("{provider_message}")]
    SiteUnreachable { provider_message: String },
    #[error(
        "no resource of `{environment}` was found at `{site}`. Check that the site's \
        credentials still lead to the same project and region. If all the resources are \
        permanently gone, remove the environment with --force"
    )]
    NotAtSite { environment: String, site: SiteName },
    #[error(
        "the site `{site}` already holds an environment named `{environment}`, which this \
        store knows nothing of, so this would build a second one. Use the store that has it, or \
        `ancor state import` its backup. For another system, choose another name with -e"
    )]
    NameTakenAtSite { environment: String, site: SiteName },
    #[error("for the role `{role}`, in `{folder}`, {cause}. {NOT_A_TEMPLATE}")]
    InvalidTemplate { role: RoleName, folder: String, cause: TemplateError },
    #[error("for the role `{role}`, {cause}")]
    InvalidUserData { role: RoleName, cause: Box<Error> },
    #[error("for the role `{role}`, {cause}")]
    InvalidVariable { role: RoleName, cause: TemplateError },
    #[error("`{role}` is external, so ancor cannot restart its members")]
    RestartOfExternal { role: RoleName },
    #[error(
        "`{role}` has `user_data`, so ancor cannot log in to restart it. Replace its instances \
         with `ancor instance replace` or `ancor instance replace_all`"
    )]
    RestartOfImmutable { role: RoleName },
    #[error(
        "{unhealthy} fails its check, and this would stop {stopped} as well. Run `ancor \
        environment repair` first, or add --force"
    )]
    QuorumAtRisk { unhealthy: String, stopped: String },
    #[error(
        "{instance} is half way to being the master of `{role}`, and may have writes that no \
        other instance has. To finish the promotion, run `ancor environment commit`. To abandon it \
        and promote another replica, add --force"
    )]
    PromotionUnfinished { instance: String, role: RoleName },

    // The change could not begin, or could not finish.
    #[error("another environment has taken capacity since this was planned: {}. Run the command \
        again", .0.detail)]
    CapacityTaken(Violation),
    #[error(
        "nothing was changed: {instance} has failed since this was planned. Run the command \
        again"
    )]
    FailedSincePlanned { instance: String },
    #[error("the change was stopped before the first step")]
    HaltedBeforeFirstStep,
    #[error(
        "the rest of this change would do more than its plan showed. To review the rest and \
        resume, run `ancor environment commit`"
    )]
    ExceedsShownPlan,
    #[error("no repair is left to try")]
    NoRemedyLeft,
    #[error(
        "the change has been taken over {count} times, and each server stopped before it \
        ended"
    )]
    TooManyTakeovers { count: u32 },
    #[error("nothing is deployed in `{environment}`")]
    NothingToWithdraw { environment: String },
    #[error("the change has been rolled back, because {0}")]
    RolledBack(StepFailure),
    #[error("the change has ended, but `{environment}` is not healthy:{}\nSee `ancor status` and \
        `ancor instance logs NAME`, then run `ancor environment repair` or `ancor instance replace \
        NAME`", list(.unhealthy))]
    EndedUnhealthy { environment: String, unhealthy: Vec<String> },
    #[error("`{environment}` is not fully repaired:{}{}", list(.unhealthy), list(.errors))]
    RepairIncomplete { environment: String, unhealthy: Vec<String>, errors: Vec<String> },
}

#[derive(Debug, thiserror::Error)]
pub enum StaleReason {
    #[error("the plan was made for another environment of this name")]
    EnvironmentRecreated,
    #[error("`ancor state rekey` has given the store another key since the plan was made")]
    Rekeyed,
    #[error("revision {0} has changed the environment since the plan was made")]
    NewRevision(u64),
    #[error("the environment has changed since the plan was made, and the steps would differ now")]
    StepsDiffer,
    #[error(
        "another spec has been committed since the plan was made, and the plan would undo that spec"
    )]
    OtherSpecCommitted,
    #[error("the site `{0}` has another provider now")]
    ProviderChanged(SiteName),
    #[error("{} now", .0.detail)]
    CapacityTaken(Violation),
    #[error("{instance} had failed when the plan was made, and is healthy now")]
    InstanceRecovered { instance: String },
    #[error("{instance} fails its check now ({detail})")]
    InstanceFailed { instance: String, detail: String },
}

impl From<ChangeError> for Error {
    fn from(error: ChangeError) -> Self {
        let kind = match error {
            ChangeError::SecretNeedsScope { .. } => Error::Forbidden,
            ChangeError::RolledBack(_) | ChangeError::EndedUnhealthy { .. } => Error::Unhealthy,
            ChangeError::SiteUnreachable { .. }
            | ChangeError::BackupFailed(_)
            | ChangeError::NotAtSite { .. }
            | ChangeError::RepairIncomplete { .. } => Error::Site,
            _ => Error::Refused,
        };
        kind(error.into())
    }
}

impl From<StaleReason> for Error {
    fn from(reason: StaleReason) -> Self {
        ChangeError::StalePlan(reason).into()
    }
}

/// Formats the first few items as indented lines, and counts the rest.
fn list(items: &[String]) -> String {
    first_few(items, 5).iter().map(|it| format!("\n  {it}")).collect()
}
