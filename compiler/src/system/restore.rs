//! The stages of a restore, and how far each instance has got with one.
//!
//! A restore alternates between ordinary plans, which stop and start whole roles, and the steps that
//! back up and load data. The planner and the verifier each handle one stage at a time.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Key, Phase, SystemModel};
use crate::backup::Restore;
use crate::name::{InstanceId, RoleName};
use crate::plan::Operation;
use crate::target::{Placement, Target};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RestoreProgress {
    AwaitsBackup,
    /// The instance's data has been saved, or it had none. It may be partly overwritten.
    BackedUp,
}

pub(crate) enum RestoreStage<'a> {
    /// A plan that stops and starts these roles. The other roles that exist keep running.
    Plan {
        stopped: BTreeSet<&'a RoleName>,
        started: BTreeSet<&'a RoleName>,
    },
    Backup(&'a Restore),
    Load(&'a Restore),
}

impl Target {
    pub fn is_restored(&self, role: &RoleName) -> bool {
        self.restores.iter().any(|it| it.role == *role)
    }

    /// The instances that load a part of the backup.
    pub(crate) fn loading(&self, restore: &Restore) -> impl Iterator<Item = &Placement> {
        self.instances_of(&restore.role).iter().filter(|it| restore.archives.contains_key(&it.id))
    }

    /// The step that loads a backup into one instance. A restart puts files that a hook has replaced
    /// into use, but a cluster's hook works through the running members.
    pub(crate) fn restore_operation(&self, restore: &Restore) -> Operation {
        let role = &self.blueprint.roles[&restore.role];
        let hooks = role.build.options.backup_hooks.as_ref().filter(|_| restore.uses_hook());
        let restarts = hooks.is_some_and(|it| !it.is_replicated) && !role.build.volumes.is_empty();
        Operation::Restore { replicas: role.failover.clone(), restarts }
    }
}

impl SystemModel {
    pub(crate) fn restore_stages<'a>(&self, target: &'a Target) -> Vec<RestoreStage<'a>> {
        let (blueprint, mut stages) = (&target.blueprint, Vec::new());
        let users: BTreeSet<_> =
            target.restores.iter().flat_map(|it| blueprint.users_of(&it.role)).collect();
        for restore in &target.restores {
            let started = blueprint.with_imports([&restore.role], |it| !it.weak);
            let start = RestoreStage::Plan { stopped: &users - &started, started };
            let stopped = users.iter().copied().chain([&restore.role]).collect();
            let stop = RestoreStage::Plan { stopped, started: BTreeSet::new() };
            let data = [RestoreStage::Backup(restore), RestoreStage::Load(restore)];
            if restore.uses_hook() {
                let operation = target.restore_operation(restore);
                let restarts = matches!(operation, Operation::Restore { restarts: true, .. });
                stages.extend([start].into_iter().chain(data).chain(restarts.then_some(stop)));
            } else {
                // An instance that has served is not started first, since its data may be damaged.
                let has_new = !restore.archives.keys().all(|id| self.has_served(id));
                stages.extend(has_new.then_some(start).into_iter().chain([stop]).chain(data));
            }
        }
        let started = blueprint.roles.keys().collect();
        stages.push(RestoreStage::Plan { stopped: BTreeSet::new(), started });
        stages
    }

    /// The target of a stage that begins with this model. Only the first stage applies faults, and only
    /// the last gives a restored role its public addresses.
    pub(crate) fn stage_target(
        &self,
        whole: &Target,
        [stopped, started]: [&BTreeSet<&RoleName>; 2],
        [is_first, is_last]: [bool; 2],
    ) -> Target {
        let mut target = Target { restores: Vec::new(), backups: BTreeSet::new(), ..whole.clone() };
        if !is_first {
            target.faults = Default::default();
        }
        let existing = || self.instances.values().filter(|it| it.phase > Phase::Planned);
        let present: BTreeSet<_> = existing().map(|it| &it.placement.role).collect();
        let runs = |it: &Placement| {
            !stopped.contains(&it.role)
                && (started.contains(&it.role) || present.contains(&it.role))
        };
        target.instances.retain(runs);
        for it in target.instances.iter_mut().filter(|it| !is_last && whole.is_restored(&it.role)) {
            it.public_address = None;
        }
        for it in existing().filter(|it| stopped.contains(&it.placement.role)) {
            match it.phase {
                _ if whole.withdrawn.iter().any(|other| other.id == it.placement.id) => {}
                phase if (Phase::Configuring..=Phase::Stopped).contains(&phase) => {
                    target.suspended.push(it.placement.clone())
                }
                // It has no service to stop, and a later stage continues with it.
                _ => target.withdrawn.push(it.placement.clone()),
            }
        }
        let is_due =
            |id: &InstanceId| self.instances.get(id).is_some_and(|it| it.phase == Phase::Ready);
        let running: BTreeSet<_> = target.instances.iter().map(|it| it.id.clone()).collect();
        target.restarts.retain(|id| is_first && is_due(id) && running.contains(id));
        target.firewalls = target.least_firewalls();
        target
    }

    /// Whether an instance has data, or will find some on its volumes.
    pub fn has_data(&self, it: &Placement) -> bool {
        let mut volumes = it.volumes.values().filter_map(|it| self.volumes.get(&it.id));
        self.has_served(&it.id) || volumes.any(|it| it.has_data)
    }

    /// Whether some instance has still to load a backup.
    pub fn is_restoring(&self) -> bool {
        self.instances.values().any(|it| it.restore.is_some())
    }

    /// Whether a restore has still to back the role up. It has then overwritten nothing.
    pub fn awaits_backup(&self, role: &RoleName) -> bool {
        let mut members = self.instances.values().filter(|it| it.placement.role == *role);
        members.any(|it| it.restore == Some(RestoreProgress::AwaitsBackup))
    }

    /// The instances whose data an unfinished restore may have half overwritten, and that the target
    /// would keep as they are.
    pub fn half_restored<'a>(&self, target: &'a Target) -> Vec<&'a Placement> {
        let begun = self.instances.values().filter(|it| it.restore.is_some());
        let roles: BTreeSet<_> = begun.map(|it| &it.placement.role).collect();
        let roles =
            roles.into_iter().filter(|it| !self.awaits_backup(it) && !target.is_restored(it));
        roles.flat_map(|it| target.instances_of(it)).collect()
    }

    pub(super) fn adopt_restores(&mut self, target: &Target) -> Vec<Key> {
        let mut touched = Vec::new();
        for (id, instance) in &mut self.instances {
            let is_restored = target.restores.iter().any(|it| it.archives.contains_key(id));
            let progress = is_restored.then(|| match target.backups.contains(id) {
                true => RestoreProgress::AwaitsBackup,
                false => RestoreProgress::BackedUp,
            });
            if std::mem::replace(&mut instance.restore, progress) != progress {
                touched.push(Key::Instance(id.clone()));
            }
        }
        touched
    }

    /// No later change may start these replicas again, or give their volumes to new ones.
    pub(super) fn mark_diverged(&mut self, replicas: &RoleName) -> Vec<Key> {
        let mut touched = Vec::new();
        for (id, it) in &mut self.instances {
            if it.placement.role == *replicas && it.phase > Phase::Planned {
                it.has_diverged = true;
                touched.push(Key::Instance(id.clone()));
            }
        }
        for (id, it) in
            self.volumes.iter_mut().filter(|it| it.1.role == *replicas && !it.1.is_shared)
        {
            it.is_retained = true;
            touched.push(Key::Volume(id.clone()));
        }
        touched
    }
}
