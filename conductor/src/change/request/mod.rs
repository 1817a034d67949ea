//! Turns each kind of request into a `Proposal`, which says what the compiler must plan.

mod backup;
mod converge;
pub(crate) mod edit;
mod images;
mod restart;
pub(crate) mod restore;
mod rollback;
mod rotate;
mod unchanged_files;
mod values;

use ancor_compiler::lower::Intent;
use ancor_compiler::name::RoleName;
use ancor_compiler::plan::Waivers;
use ancor_compiler::system::{Faults, Instance};
use ancor_store::{Lease, Write};

use super::pipeline::{Proposal, Reviewed, base_revision};
use super::{ChangeError, StaleReason};
use crate::reconcile::SupervisorIntent;
use crate::state::environment::{PENDING, find_instance};
use crate::state::{Context, Environment, PlanFile};
use crate::{Error, Result};
pub(crate) use backup::check_role as check_backup_role;
pub(super) use backup::propose_scheduled as propose_scheduled_backup;
pub use edit::Edit;
pub use rotate::SecretSelection;
pub(super) use {rollback::replaced_secret, values::kept_values};

#[derive(Clone)]
pub enum Request<'a> {
    /// Run a spec, creating the environment if needed.
    Spec(Edit<'a>),
    /// Run exactly this plan.
    Planned(Box<PlanFile>),
    /// Run the pending plan, or else resume an unfinished change.
    Commit,
    /// Resume an unfinished change, even if a plan is pending.
    Resume,
    /// Set a role's count. `None` lets the count follow `min` again.
    Scale { role: &'a str, count: Option<u32> },
    /// Raise a role's count by one.
    AddInstance { role: &'a str },
    /// Scale a role down by this instance.
    RemoveInstance { name: &'a str },
    /// Replace an instance, even during an unfinished change.
    ReplaceInstance { name: &'a str },
    /// Replace every instance of a role.
    ReplaceAll { role: &'a str },
    /// Stop and start an instance.
    RestartInstance { name: &'a str },
    /// Stop and start every instance of a role, in waves.
    RestartRole { role: &'a str },
    /// Run Puppet or Ansible on every instance of a role, as a rollout.
    Converge { role: &'a str },
    /// Replace secrets or certificates.
    RotateSecrets(SecretSelection),
    /// Restart the instances of these roles, and copy their volumes while they are stopped.
    Backup { roles: &'a [String] },
    /// Load these backups. An environment that is gone is deployed again from their spec.
    Restore { ids: &'a [String] },
    /// Run the spec of an earlier revision, by default the previous spec. With `restore_secrets`,
    /// also restore that revision's secrets.
    Rollback { revision: Option<u64>, restore_secrets: bool },
    /// Remove everything except the volumes.
    RemoveEnvironment,
    /// Check every instance, and repair those that fail.
    Repair,
}

/// What starts a change. Every trigger becomes a `Proposal`, and is then planned in the same way.
pub(crate) enum Trigger<'a> {
    Requested(Request<'a>),
    FromSupervisor(&'a SupervisorIntent),
    /// The role's volumes are due to be copied.
    ScheduledBackup(&'a RoleName),
    Proposed(Box<Proposal>),
}

pub(super) async fn propose(
    context: &Context,
    environment: &Environment,
    request: Request<'_>,
    options: &StageOptions,
    lease: Option<&Lease>,
) -> Result<Proposal> {
    let modify = |intent| Proposal::modifying(environment, intent);
    match request {
        Request::Spec(edit) => edit::propose_edit(context, environment, edit, options).await,
        Request::Planned(file) => {
            let PlanFile { environment: name, header, basis, pending, bundles, .. } = *file;
            if name != environment.name {
                return Err(ChangeError::PlanForOtherEnvironment { environment: name }.into());
            }
            if header.id != environment.header.id {
                return Err(StaleReason::EnvironmentRecreated.into());
            }
            if header.rekeys != environment.header.rekeys
                || values::has_replaced_key(context, environment, &pending.revision).await?
            {
                return Err(StaleReason::Rekeyed.into());
            }
            let deployed = environment.latest().map(|it| it.target.blueprint.id());
            let is_superseded =
                deployed != basis && deployed != Some(pending.revision.target.blueprint.id());
            let reviewed = Reviewed { pending, revision: header.revision, is_superseded };
            Ok(Proposal { bundles, ..Proposal::from_plan(environment, reviewed) })
        }
        Request::Resume => Proposal::resuming(environment),
        Request::Commit => propose_commit(context, environment, lease).await,
        Request::Scale { role, count } => modify(Intent::Scale(role.into(), count)),
        Request::AddInstance { role } => {
            let role = RoleName::from(role);
            // Repeating a failed `add` finishes it, and does not add a second instance.
            let count =
                environment.revisions().map(|it| it.target.count_of(&role)).min().unwrap_or(0);
            modify(Intent::Scale(role, Some(count as u32 + 1)))
        }
        Request::RemoveInstance { name } => {
            base_revision(environment)?;
            modify(Intent::Remove(find_instance(&environment.model, name)?.placement.id.clone()))
        }
        Request::ReplaceInstance { name } => {
            if let (Err(refusal), None) = (base_revision(environment), &environment.active) {
                return Err(refusal);
            }
            let named = find_instance(&environment.model, name)?;
            if base_revision(environment).is_err() {
                let intent = Intent::Retry([named.placement.id.clone()].into());
                return Ok(Proposal { intent, ..Proposal::interrupting(environment)? });
            }
            // A leaving instance already has a replacement, so finish that replacement.
            let shares_index = |it: &Instance| {
                (&it.placement.role, it.placement.index)
                    == (&named.placement.role, named.placement.index)
            };
            modify(replacing(environment, |it| shares_index(it) && (it.leaving || !named.leaving)))
        }
        Request::ReplaceAll { role } => {
            let roles = &base_revision(environment)?.target.blueprint.roles;
            if !roles.contains_key(role) {
                return Err(Error::unknown("role", role, roles.keys().map(RoleName::as_str)));
            }
            modify(replacing(environment, |it| it.placement.role.as_str() == role))
        }
        Request::RestartInstance { name } => restart::propose_for_instance(environment, name),
        Request::RestartRole { role } => restart::propose_for_role(environment, role),
        Request::Converge { role } => converge::propose(context, environment, role).await,
        Request::RotateSecrets(selection) => {
            rotate::propose(context, environment, selection, options).await
        }
        Request::Backup { roles } => backup::propose(context, environment, roles),
        Request::Restore { ids } => {
            Box::pin(restore::propose(context, environment, ids, options)).await
        }
        Request::Rollback { revision, restore_secrets } => {
            rollback::propose_rollback(context, environment, revision, restore_secrets).await
        }
        Request::Repair => modify(Intent::Repair(Faults::default())),
        Request::RemoveEnvironment => {
            Ok(Proposal::from_revision(environment, None, Intent::Teardown))
        }
    }
}

async fn propose_commit(
    context: &Context,
    environment: &Environment,
    lease: Option<&Lease>,
) -> Result<Proposal> {
    if let Some(pending) = environment.fresh_pending() {
        let (pending, revision) = (pending.clone(), environment.header.revision);
        let reviewed = Reviewed { pending, revision, is_superseded: false };
        return Ok(Proposal::from_plan(environment, reviewed));
    }
    // If a user's change is unfinished, resume it instead, as ancor has told the user to expect.
    if environment.pending.is_some()
        && environment.active.as_ref().is_none_or(|it| it.cause.is_some())
    {
        if let Some(lease) = lease {
            context.store.write(lease, vec![Write::DeleteKind(PENDING)]).await?;
        }
        return Err(ChangeError::StalePendingPlan.into());
    }
    Proposal::resuming(environment)
}

fn replacing(environment: &Environment, chosen: impl Fn(&Instance) -> bool) -> Intent {
    let instances = environment.model.instances.iter().filter(|(_, instance)| chosen(instance));
    Intent::Replace(instances.map(|(id, _)| id.clone()).collect())
}

#[derive(Clone, Debug, Default)]
pub struct StageOptions {
    pub waivers: Waivers,
    /// Plan without taking the lease. The change can be shown, but not saved or run.
    pub dry_run: bool,
    /// Plan from the stored model, without checking the instances first.
    pub no_refresh: bool,
    /// The plan will only be stored, so do not halt a repair that the supervisor is running.
    pub plan_only: bool,
    /// The caller may not read secrets, so the plan must not reveal whether a guess is right.
    pub may_not_read_secrets: bool,
    /// The caller may not run code on this machine, so its Puppet code is not compiled.
    pub may_not_run_code: bool,
    /// The only environment whose backups the caller may read, if there is such a limit.
    pub only_environment: Option<String>,
    /// Who asks for the change, for the history.
    pub actor: Option<String>,
}
