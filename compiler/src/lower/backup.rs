//! Decides which instances a change backs up, and which archives each instance is restored from.

use std::collections::{BTreeMap, BTreeSet};

use super::{Baseline, Intent, LowerError};
use crate::backup::{Archive, Contents, Restore};
use crate::name::{InstanceId, RoleName};
use crate::system::{Instance, Phase, SystemModel};
use crate::target::Target;

/// The instances that get a backup step. The conductor takes the backups that stop nothing.
pub(super) fn backups(
    baseline: Baseline,
    target: &Target,
    intent: &Intent,
) -> Result<BTreeSet<InstanceId>, LowerError> {
    let (model, roles) = (baseline.model, &target.blueprint.roles);
    if !target.restores.is_empty() {
        let is_due = |restore: &&Restore| {
            matches!(intent, Intent::Restore(_)) || model.awaits_backup(&restore.role)
        };
        let overwritten = target.restores.iter().filter(is_due).flat_map(|it| target.loading(it));
        return Ok(overwritten.filter(|it| model.has_data(it)).map(|it| it.id.clone()).collect());
    }
    let mut copied = match baseline.observed.takes_backups {
        true => model.roles_at_risk(target),
        false => BTreeSet::new(),
    };
    // A hook that this change adds cannot run before it.
    let has_hook = |role: &RoleName| {
        let mut members =
            model.instances.values().filter(|it| it.placement.role == *role && it.has_served);
        members.any(|it| model.build_of(it).options.backup_hooks.is_some())
    };
    copied.retain(|it| roles[*it].backup.is_some() && !has_hook(it));
    if let Intent::Backup(requested) = intent {
        copied.extend(requested);
    }
    if let Some(it) = target.withdrawn.iter().find(|it| copied.contains(&it.role)) {
        return Err(LowerError::BackupOfFailed { instance: it.name.clone() });
    }
    let holds_data = |it: &&Instance| {
        copied.contains(&it.placement.role)
            && it.has_served
            && it.phase < Phase::Destroying
            && !it.is_demoted
            && !it.placement.volumes.is_empty()
    };
    // An unfinished rollout can have two instances at one index.
    let holders = model.instances.values().filter(holds_data).map(|it| &it.placement);
    let by_index: BTreeMap<_, _> = holders.map(|it| ((&it.role, it.index), &it.id)).collect();
    Ok(by_index.into_values().cloned().collect())
}

/// A resumed restore covers only the instances that have not loaded their archives.
pub(super) fn restores(
    baseline: Baseline,
    target: &Target,
    intent: &Intent,
) -> Result<Vec<Restore>, LowerError> {
    match (intent, baseline.previous) {
        (Intent::Restore(backups), _) => {
            let mut restores: Vec<_> =
                backups.iter().map(|it| assign(target, it)).collect::<Result<_, _>>()?;
            // An exporter needs fewer roles than its importers, so it comes first.
            restores.sort_by_cached_key(|it| {
                target.blueprint.with_imports([&it.role], |it| !it.weak).len()
            });
            Ok(restores)
        }
        (Intent::Resume | Intent::Retry(_), Some(previous)) => {
            let remaining =
                previous.restores.iter().map(|it| remaining(baseline.model, target, it));
            Ok(remaining.filter(|it| !it.archives.is_empty()).collect())
        }
        _ => Ok(Vec::new()),
    }
}

/// If an instance has been replaced since the restore began, its replacement loads the archives.
fn remaining(model: &SystemModel, target: &Target, restore: &Restore) -> Restore {
    let archives = restore.archives.iter().filter_map(|(id, archives)| {
        let awaiting = model.instances.get(id).filter(|it| it.restore.is_some())?;
        let mut holders = target.instances_of(&restore.role).iter();
        let holder = holders.find(|it| it.index == awaiting.placement.index)?;
        Some((holder.id.clone(), archives.clone()))
    });
    Restore { archives: archives.collect(), ..restore.clone() }
}

/// Matches the backup's instances with the role's, in the order of their indexes.
fn assign(target: &Target, backup: &Contents) -> Result<Restore, LowerError> {
    let Contents { id, role, .. } = backup;
    let unfit =
        |why: String| LowerError::BackupDoesNotFit { id: id.clone(), role: role.clone(), why };
    let Some(build) = target.blueprint.roles.get(role).map(|it| &it.build) else {
        return Err(unfit("this environment has no such role. Deploy a spec that has it".into()));
    };
    if let Some(master) = target.blueprint.master_of(role) {
        return Err(unfit(format!("it holds the replicas of `{master}`, which copy their data")));
    }
    let mut by_index: BTreeMap<_, Vec<Archive>> = BTreeMap::new();
    for archive in &backup.archives {
        match &archive.volume {
            None if build.options.backup_hooks.is_none() => {
                return Err(unfit(
                    "a hook made it, and the role has no `restore` hook. Add one".into(),
                ));
            }
            Some(key) if !build.volumes.contains_key(key) || build.method.is_immutable() => {
                return Err(unfit(format!("the role has no volume `{key}` that ancor can write")));
            }
            _ => by_index.entry(archive.index).or_default().push(archive.clone()),
        }
    }
    let (instances, saved) = (target.instances_of(role), by_index.len());
    let uses_hook = backup.archives.iter().any(|it| it.volume.is_none());
    let is_replicated = build.options.backup_hooks.as_ref().is_some_and(|it| it.is_replicated);
    let is_shared =
        |it: &Archive| it.volume.as_ref().is_some_and(|it| build.shared_volumes.contains(it));
    let needs_only_one = uses_hook && is_replicated || backup.archives.iter().all(is_shared);
    let is_master = target.blueprint.roles[role].failover.is_some();
    let archives: BTreeMap<_, _> = if backup.is_partial && !needs_only_one && !is_master {
        instances
            .iter()
            .filter_map(|it| Some((it.id.clone(), by_index.remove(&it.index)?)))
            .collect()
    } else if saved == instances.len() || needs_only_one && saved == 1 {
        instances.iter().map(|it| it.id.clone()).zip(by_index.into_values()).collect()
    } else {
        BTreeMap::new()
    };
    if archives.is_empty() {
        let highest = backup.archives.iter().map(|it| it.index as usize).max().unwrap_or(1);
        let (needed, count) =
            (if backup.is_partial { highest.max(1) } else { saved }, instances.len());
        return Err(unfit(format!(
            "its data needs {needed} of the role's instances, and there are {count}. Run \
             `ancor role scale {role} {needed}` first"
        )));
    }
    Ok(Restore { backup: id.clone(), role: role.clone(), archives })
}

/// Refuses a restore during which some user of the data could not be stopped.
pub(super) fn check_restores(model: &SystemModel, target: &Target) -> Result<(), LowerError> {
    let blueprint = &target.blueprint;
    let mut promoted = target.instances.iter().filter(|it| it.promoted_from.is_some());
    let fails_over = promoted.any(|it| !model.has_served(&it.id));
    for restore @ Restore { backup, role, .. } in &target.restores {
        let (users, needed) =
            (blueprint.users_of(role), blueprint.with_imports([role], |it| !it.weak));
        let cannot_stop = |it: &RoleName| {
            let wanted = &blueprint.roles[it];
            (wanted.is_external() || wanted.build.method.is_immutable())
                && model.instances.values().any(|instance| instance.placement.role == *it)
        };
        let why = if let Some(user) = users.iter().find(|it| cannot_stop(it)) {
            format!("ancor cannot stop `{user}`, which uses it. Remove that import for the restore")
        } else if let Some(user) =
            users.intersection(&needed).next().filter(|_| restore.uses_hook())
        {
            format!(
                "`{user}` must stop, but the role needs it to run its hook. Make that import weak"
            )
        } else if !target.phases.is_empty() || fails_over {
            "a rotation or a failover must end first. Run `ancor environment commit` or `repair`"
                .into()
        } else {
            continue;
        };
        return Err(LowerError::BackupDoesNotFit { id: backup.clone(), role: role.clone(), why });
    }
    Ok(())
}
