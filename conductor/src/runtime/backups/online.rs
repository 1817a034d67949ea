//! Backs a role up through its `backup` hook, while it serves.

use ancor_compiler::blueprint::Build;
use ancor_compiler::name::RoleName;
use ancor_compiler::requirement::Hook;
use ancor_compiler::system::Instance;

use super::{BackupError, complete, describe, save_hook_output};
use crate::Result;
use crate::runtime::configurer::{Lifecycle, failover_build};
use crate::runtime::repository::{Backup, BackupReason, Repository};
use crate::runtime::sites;
use crate::state::{Context, Environment, Redactor, backup, secrets};

pub(crate) struct Online<'a> {
    pub context: &'a Context,
    pub environment: &'a Environment,
    pub repository: &'a Repository,
    pub reason: BackupReason,
}

/// Whether the instances that hold the role's data have a `backup` hook.
pub(crate) fn has_hook(environment: &Environment, role: &RoleName) -> bool {
    holders(environment, role)
        .iter()
        .any(|it| environment.model.build_of(it).options.backup_hooks.is_some())
}

/// For each index, the instance with its data. A rollout can have two instances at one index.
fn holders<'a>(environment: &'a Environment, role: &RoleName) -> Vec<&'a Instance> {
    let members = environment.model.instances.values().filter(|it| it.placement.role == *role);
    let mut holders = Vec::from_iter(members.filter(|it| it.has_served && !it.is_detached));
    holders.sort_by_key(|it| (it.placement.index, !is_usable(it), it.leaving));
    holders.dedup_by_key(|it| it.placement.index);
    holders
}

fn is_usable(instance: &Instance) -> bool {
    instance.is_in_service() && instance.failure.is_none() && !instance.has_diverged
}

impl Online<'_> {
    /// A failure is recorded too.
    pub async fn take(&self, role: &RoleName) -> Result<Backup> {
        let redactor = secrets::build_redactor(self.context, self.environment).await;
        match self.save(role, &redactor.unwrap_or(Redactor::Everything)).await {
            Ok(backup) => Ok(backup),
            Err(error) => {
                let why = describe(&error);
                self.context
                    .notes(&self.environment.name)
                    .record_backup_failure(role, why.clone())
                    .await?;
                Err(BackupError::Failed { role: role.clone(), why }.into())
            }
        }
    }

    async fn save(&self, role: &RoleName, redactor: &Redactor) -> Result<Backup> {
        let (model, holders) = (&self.environment.model, holders(self.environment, role));
        if holders.iter().any(|it| it.restore.is_some()) && !model.awaits_backup(role) {
            return Err(BackupError::RestoreUnfinished.into());
        }
        let first = *holders.first().ok_or(BackupError::NoInstance)?;
        let hooks = model.build_of(first).options.backup_hooks.as_ref();
        let is_replicated = hooks.is_some_and(|it| it.is_replicated);
        // A replacement that has not served yet may have the only copy of its index's data.
        let lacks_holder = |it: &&Instance| {
            it.placement.role == *role
                && !it.leaving
                && model.has_data(&it.placement)
                && holders.iter().all(|other| other.placement.index != it.placement.index)
        };
        if let Some(it) = model.instances.values().find(lacks_holder).filter(|_| !is_replicated) {
            return Err(BackupError::NotInService(it.placement.name.clone()).into());
        }
        // Each list has instances with the same data, of which one is enough.
        let choices: Vec<Vec<_>> = match is_replicated {
            true => vec![holders],
            false => {
                holders.into_iter().map(|it| self.replicas_of(it).chain([it]).collect()).collect()
            }
        };
        let mut backup = Backup::begin(self.environment, role, self.reason);
        for candidates in choices {
            let holder = candidates[candidates.len() - 1];
            let mut saved = Err(BackupError::NotInService(holder.placement.name.clone()).into());
            for it in candidates.into_iter().filter(|it| is_usable(it)) {
                saved = self.save_from(it, holder, &backup).await.map_err(|error| {
                    let cause = describe(&redactor.error(error)).into();
                    BackupError::OnInstance { instance: it.placement.name.clone(), cause }.into()
                });
                if saved.is_ok() {
                    break;
                }
            }
            let saved: Result<_> = saved;
            backup.add(holder.placement.index, None, saved?);
        }
        let state = backup::export(self.context).await?.to_text();
        complete(self.context.store(), self.repository, backup, &state).await
    }

    fn replicas_of<'a>(
        &'a self,
        master: &Instance,
    ) -> impl Iterator<Item = &'a Instance> + use<'a> {
        let roles = self.environment.revisions().map(|it| &it.target.blueprint.roles);
        let role = roles.filter_map(|it| it.get(&master.placement.role)?.failover.as_ref()).next();
        role.into_iter().flat_map(|role| holders(self.environment, role))
    }

    async fn save_from(
        &self,
        source: &Instance,
        holder: &Instance,
        of: &Backup,
    ) -> Result<(String, u64)> {
        let model = &self.environment.model;
        let (own, masters) = (model.build_of(source), model.build_of(holder));
        let mut build = failover_build([own, masters], Vec::new());
        // A replica that has its master's files can run its master's hook.
        if own.options.backup_hooks.is_none() && own.options.files == masters.options.files {
            build.options.backup_hooks = masters.options.backup_hooks.clone();
        }
        let lifecycle = self.connect(source, build).await?;
        if source.placement.role != holder.placement.role && is_usable(holder) {
            let master = self.connect(holder, failover_build([masters, own], Vec::new())).await?;
            let goal = master.position().await?;
            if lifecycle.await_position(goal, lifecycle.build.timeout(Hook::Promote)).await? < goal
            {
                return Err(BackupError::ReplicaBehind.into());
            }
        }
        save_hook_output(self.repository, &lifecycle, of).await
    }

    async fn connect(&self, instance: &Instance, build: Build) -> Result<Lifecycle> {
        let Self { context, environment, .. } = self;
        let provider =
            sites::connect_if_present(context, environment, &instance.placement.site).await?;
        Ok(Lifecycle {
            build: build.into(),
            ..Lifecycle::new(&*provider, &environment.model, instance)
        })
    }
}
