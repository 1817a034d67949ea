//! The backups of a change: those that precede its first step, and those that its steps take.

use std::collections::BTreeSet;
use std::sync::Arc;

use ancor_compiler::name::{RoleName, VolumeId};
use ancor_compiler::plan::Plan;
use ancor_compiler::target::{Purpose, Target};
use jiff::Timestamp;

use super::run::progress;
use super::{Change, ChangeError};
use crate::executor::Controls;
use crate::runtime::backups::{
    BackupError, Online, StepBackups, back_up_store, back_up_volumes, has_hook,
};
use crate::runtime::repository::{Access, Backup, BackupReason, Repository};
use crate::state::last_backups::Renames;
use crate::state::{Context, Environment, backup};
use crate::{Result, notify};

/// A role that is backed up before a change.
pub(super) struct BackupFirst {
    /// The role's name before the change, and after it.
    names: [RoleName; 2],
    is_healthy: bool,
    /// Whether the change loses its data, with the user's consent.
    is_lost: bool,
    /// The volumes to copy, if the role has no instance that could run its hook.
    volumes: Vec<VolumeId>,
}

/// Chooses the roles to back up first, and returns the plan's notes on backups.
pub(super) fn choose(
    context: &Context,
    environment: &Environment,
    target: &Target,
    plan: &Plan,
    is_healthy: impl Fn(&RoleName) -> bool,
) -> (Vec<BackupFirst>, Vec<String>) {
    if context.config.backups.is_none() {
        let asking = target.blueprint.roles.iter().filter(|it| it.1.backup.is_some());
        let warning =
            |name| format!("WARNING: {name} is not backed up, because ancor.yaml has no `backups`");
        return (Vec::new(), asking.map(|it| warning(it.0)).collect());
    }
    let model = environment.model.renamed(&target.renames);
    let at_risk =
        if target.restores.is_empty() { model.roles_at_risk(target) } else { BTreeSet::new() };
    let lost = plan
        .data_loss
        .iter()
        .filter_map(|it| model.instance_named(it))
        .map(|it| &it.placement.role);
    let lost: BTreeSet<_> = lost.map(|it| target.blueprint.master_of(it).unwrap_or(it)).collect();
    let (mut chosen, mut notes) = (Vec::new(), Vec::new());
    for (name, role) in target.blueprint.roles.iter().filter(|it| target.count_of(it.0) == 1) {
        if role.backup.as_ref().is_some_and(|it| it.is_refused_for_one_instance(&role.build)) {
            notes.push(format!("WARNING: the scheduled backups of {name} will fail, because they would stop its only instance. Add `allow_downtime: true` to its `backup`"));
        }
    }
    for &role in at_risk.union(&lost).filter(|it| !target.is_restored(it)) {
        let old = target.renames.iter().find(|it| it.1 == role).map_or(role, |it| it.0);
        let is_copied = target.backups.iter().any(|id| model.instances[id].placement.role == *role);
        let has_no_instance = model.instances.values().all(|it| it.placement.role != *role);
        let kept =
            target.instances_of(role).iter().flat_map(|it| it.volumes.values()).map(|it| &it.id);
        let kept = kept
            .filter(|id| has_no_instance && model.volumes.get(*id).is_some_and(|it| it.has_data));
        let volumes = Vec::from_iter(BTreeSet::from_iter(kept.cloned()));
        if volumes.iter().any(|id| context.config.is_cloud(&model.volumes[id].site)) {
            notes.push(format!("WARNING: {role} is not backed up first, because its site can read a volume only through an instance"));
        } else if has_hook(environment, old) || !volumes.is_empty() {
            let (is_healthy, is_lost) = (is_healthy(old), lost.contains(role));
            chosen.push(BackupFirst {
                names: [old.clone(), role.clone()],
                is_healthy,
                is_lost,
                volumes,
            });
            notes.push(format!("{role} is backed up before the first step"));
        } else if !is_copied && lost.contains(role) {
            notes.push(format!(
                "WARNING: {role} is not backed up first, because it has no `backup` hook"
            ));
        } else if !is_copied {
            notes.push(format!(
                "{role} is not backed up first. That needs instances with a `backup` hook, or volumes and the key `backup`"
            ));
        }
    }
    (chosen, notes)
}

impl Change<'_> {
    /// Takes the backups that come first, and reads all that the change will restore. Returns what the
    /// plan's steps need, if any of them uses the repository.
    pub(super) async fn prepare_backups(
        &self,
        controls: &Controls<'_>,
    ) -> Result<Option<Arc<StepBackups>>> {
        let (context, target) = (self.context, &self.revision.target);
        let has_steps = !target.backups.is_empty() || !target.restores.is_empty();
        if self.backups.is_some() || !has_steps && self.backups_first.is_empty() {
            return Ok(self.backups.clone());
        }
        let report = &|text: &str| progress(controls, text);
        let only_reads = target.backups.is_empty() && self.backups_first.is_empty();
        let access = if only_reads { Access::Read } else { Access::Write };
        let repository = match Repository::open(context, access, report).await {
            Ok(repository) => repository,
            Err(error) => {
                self.record_unusable_repository(&error).await?;
                return if has_steps {
                    Err(error)
                } else {
                    self.go_without(error, true, controls).map(|()| None)
                };
            }
        };
        for restore in &target.restores {
            report(&format!("Reading the backup {}.", restore.backup));
            for archive in restore.archives.values().flatten() {
                repository.check(archive).await?;
            }
        }
        let (environment, reason) = (&self.environment, BackupReason::Change);
        let online = Online { context, environment, repository: &repository, reason };
        let notes = context.notes(&environment.name);
        for BackupFirst { names, is_healthy, is_lost, volumes } in &self.backups_first {
            let role = names.iter().find(|it| has_hook(environment, it)).unwrap_or(&names[1]);
            report(&format!("Backing up {role}."));
            let taken = match volumes.is_empty() {
                true => online.take(role).await,
                false => back_up_volumes(context, environment, &repository, volumes, reason).await,
            };
            match taken {
                Ok(backup) => {
                    notes.set_taken_first(&names[1], &backup.id).await?;
                    self.report_and_prune(&repository, &backup, controls).await
                }
                Err(error) => {
                    // An unfinished change that has its backup may have left the role half replaced.
                    let has_backup =
                        self.follows_unfinished && notes.was_taken_first(&names[1]).await?;
                    self.go_without(error, *is_healthy || !(*is_lost || has_backup), controls)?
                }
            }
        }
        if !has_steps {
            return Ok(None);
        }
        let state = backup::export(context).await?.to_text();
        Ok(Some(StepBackups::new(repository, context.store.clone(), state).into()))
    }

    /// The roles whose instances have a backup step.
    fn copied_roles(&self) -> BTreeSet<&RoleName> {
        let (instances, ids) = (&self.environment.model.instances, &self.revision.target.backups);
        ids.iter().filter_map(|id| Some(&instances.get(id)?.placement.role)).collect()
    }

    /// Makes sure that a requested backup is reported as failed if another change finishes in its place.
    pub(super) async fn await_copies(&self) -> Result<()> {
        if self.revision.target.purpose == Purpose::Backup {
            for role in self.copied_roles() {
                self.context.notes(&self.environment.name).await_backup(role).await?;
            }
        }
        Ok(())
    }

    async fn record_unusable_repository(&self, error: &crate::Error) -> Result<()> {
        let (context, name, why) = (self.context, &self.environment.name, error.in_one_line());
        for role in self.backups_first.iter().map(|it| &it.names[0]).chain(self.copied_roles()) {
            context.notes(name).record_backup_failure(role, why.clone()).await?;
        }
        if self.revision.target.purpose == Purpose::Backup {
            notify::failure(context, name, "a backup", why).await?;
        }
        Ok(())
    }

    fn go_without(
        &self,
        error: crate::Error,
        is_required: bool,
        controls: &Controls<'_>,
    ) -> Result<()> {
        if is_required && !self.plan.waivers.force {
            return Err(ChangeError::NotBackedUpFirst(error.into()).into());
        }
        progress(controls, &format!("warning: {error}"));
        Ok(())
    }

    pub(super) fn backup_reason(&self) -> BackupReason {
        match (self.revision.target.purpose, &self.revision.cause) {
            (Purpose::Backup, None) => BackupReason::Manual,
            (Purpose::Backup, Some(_)) => BackupReason::Schedule,
            (Purpose::Restore, _) => BackupReason::Restore,
            _ => BackupReason::Change,
        }
    }

    /// Releases the repository. Fails if the backups were the purpose of the change, and one has failed.
    pub(super) async fn finish_backups(&mut self, controls: &Controls<'_>) -> Result<()> {
        let (mut failures, is_purpose) =
            (Vec::new(), self.revision.target.purpose == Purpose::Backup);
        let notes = self.context.notes(&self.environment.name);
        for role in notes.awaited_backups().await? {
            let why = BackupError::Incomplete.to_string();
            notes.record_backup_failure(&role, why.clone()).await?;
            // The change that began this backup has it among its outcomes.
            if !is_purpose || self.backups.is_none() {
                failures.push(BackupError::Failed { role, why }.into());
            }
        }
        if let Some(backups) = self.backups.take() {
            for outcome in backups.outcomes().await {
                match outcome {
                    Ok(backup) => {
                        self.report_and_prune(&backups.repository, &backup, controls).await
                    }
                    Err(error) if is_purpose => failures.push(error),
                    Err(error) => progress(controls, &format!("warning: {error}")),
                }
            }
            self.remember_restored(&backups.repository).await?;
        }
        // The change's backups have the store from before it, which names instances that are gone.
        if self.takes_backups
            && !is_purpose
            && let Err(error) = Box::pin(back_up_store(self.context)).await
        {
            progress(controls, &format!("warning: {error}"));
        }
        for error in &failures {
            notify::failure(self.context, &self.environment.name, "a backup", error.to_string())
                .await?;
        }
        failures
            .into_iter()
            .find(|_| is_purpose)
            .map_or(Ok(()), |it| Err(ChangeError::BackupFailed(it.into()).into()))
    }

    /// Makes the backups of each renamed role follow it, so that no new role of the old name prunes them.
    pub(super) async fn rename_backups(&self) -> Result<()> {
        let new_names = self.revision.target.renames.clone();
        if new_names.is_empty() || self.context.config.backups.is_none() {
            return Ok(());
        }
        let renames = Renames {
            environment_id: self.environment.header.id.clone(),
            at: Timestamp::now(),
            new_names,
        };
        self.context.notes(&self.environment.name).record_renames(&renames).await
    }

    /// Names the backups that the steps of a failed change have taken, and releases the repository.
    pub(super) async fn abandon_backups(&mut self, controls: &Controls<'_>) {
        let Some(backups) = self.backups.take() else { return };
        backups.outcomes().await.iter().flatten().for_each(|it| report(it, controls));
    }

    /// An environment that was lost knows nothing of its backups, except the one that it came from.
    async fn remember_restored(&self, repository: &Repository) -> Result<()> {
        let notes = self.context.notes(&self.environment.name);
        let known = notes.last_backups().await?;
        for restore in
            self.revision.target.restores.iter().filter(|it| !known.contains_key(&it.role))
        {
            let backup = repository.find(&restore.backup)?;
            if backup.environment == self.environment.name {
                notes.set_last_backup(&restore.role, &backup.as_last()).await?;
            }
        }
        Ok(())
    }

    /// A restore prunes nothing, since the backup that it loads could be the one too many. Nor does a
    /// change that follows an unfinished one, whose backup may be the last from before a failed migration.
    async fn report_and_prune(
        &self,
        repository: &Repository,
        backup: &Backup,
        controls: &Controls<'_>,
    ) {
        report(backup, controls);
        if self.revision.target.purpose != Purpose::Restore && !self.follows_unfinished {
            let roles = &self.revision.target.blueprint.roles;
            let keep = roles.get(&backup.role).and_then(|it| it.backup.as_ref()?.keep);
            if let Err(error) = repository.prune(backup, keep).await {
                progress(controls, &format!("warning: {error}"));
            }
        }
    }
}

fn report(backup: &Backup, controls: &Controls<'_>) {
    progress(controls, &format!("Backed up {} as {}.", backup.role, backup.id));
}
