//! How the model changes as a plan runs. `begin` records what may be true once a step has started,
//! so the model remains an upper bound on what exists even if the step's outcome is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use foldhash::HashSet;

use super::{InFlight, Instance, MonitoredMembers, Phase, RestoreProgress, SystemModel};
use crate::name::{Digest, InstanceId, RoleName, SiteName, VolumeId};
use crate::plan::{Action, Operation, Plan, Step};
use crate::target::Target;

/// Identifies a record of the model, which a store can write or delete separately.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Network(SiteName),
    Instance(InstanceId),
    Delta(RoleName, u64),
    Firewall(RoleName),
    Volume(VolumeId),
    FloatingIp(Ipv4Addr),
    HostKey(InstanceId),
    Migrated(RoleName),
    Build(Digest),
    RoleConfig(Digest),
}

impl SystemModel {
    /// Adds a target's instances, builds and configs to the model. Call this before the first step.
    pub fn adopt(&mut self, target: &Target) -> Vec<Key> {
        let mut touched = self.rename(&target.renames);
        touched.extend(self.apply_faults(&target.faults));
        for role in target.blueprint.roles.values() {
            let id = role.build.id();
            if self.builds.insert(id.clone(), role.build.clone()).is_none() {
                touched.push(Key::Build(id));
            }
        }
        for role_config in target.role_configs() {
            let id = role_config.id();
            if self.role_configs.insert(id.clone(), role_config.clone()).is_none() {
                touched.push(Key::RoleConfig(id));
            }
        }

        let wanted: HashSet<_> = target.all().map(|it| &it.id).collect();
        self.instances.retain(|id, instance| {
            let leaving = !wanted.contains(id);
            let forgotten = leaving && instance.phase == Phase::Planned;
            let was_restarting = std::mem::take(&mut instance.restarts_for_withdrawal);
            let flags = (leaving, target.restarts.contains(id), target.reruns.contains(id));
            let had = (instance.leaving, instance.awaits_restart, instance.awaits_rerun);
            if forgotten || was_restarting || had != flags {
                (instance.leaving, instance.awaits_restart, instance.awaits_rerun) = flags;
                touched.push(Key::Instance(id.clone()));
            }
            !forgotten
        });
        for placement in target.all() {
            let (id, monitored) = (&placement.id, MonitoredMembers::of(target, placement));
            let is_current =
                |it: &Instance| it.placement == *placement && it.monitored == monitored;
            if !self.instances.get(id).is_some_and(is_current) {
                let planned = || Instance::planned(placement.clone());
                let instance = self.instances.entry(id.clone()).or_insert_with(planned);
                (instance.placement, instance.monitored) = (placement.clone(), monitored);
                touched.push(Key::Instance(id.clone()));
            }
        }
        touched.extend(self.adopt_migrations(target));
        touched.extend(self.adopt_restores(target));
        for placement in &target.temporary_replicas {
            let temporary = || Instance { leaving: true, ..Instance::planned(placement.clone()) };
            self.instances.entry(placement.id.clone()).or_insert_with(temporary);
            touched.push(Key::Instance(placement.id.clone()));
        }
        let holders = target.instances.iter().filter(|it| !it.volumes.is_empty()).map(|it| &it.id);
        let holders: Vec<_> =
            holders.filter(|id| self.instances[*id].phase > Phase::Creating).collect();
        touched.extend(self.record_volumes(holders));
        touched.extend(self.mark_outlived(target));
        touched.extend(self.reserve_floating_ips(target));
        touched
    }

    /// Records that a step is about to run.
    pub fn begin(&mut self, action: &Action) -> Vec<Key> {
        match action {
            Action::CreateNetwork { site, cidr } | Action::RemoveNetwork { site, cidr } => {
                self.networks.insert(site.clone(), InFlight { value: *cidr, settled: false });
                vec![Key::Network(site.clone())]
            }
            Action::Firewall { role, firewall } => {
                let known = self.firewalls.entry(role.clone()).or_default();
                *known = InFlight { value: known.value.union(firewall), settled: false };
                vec![Key::Firewall(role.clone())]
            }
            Action::Publish { .. } | Action::Await { .. } | Action::Confirm { .. } => Vec::new(),
            Action::Instance { id, operation } => {
                // A reload does not give new outputs to a variable that reads them.
                let stays_outdated =
                    self.instances.get(id).is_some_and(|it| self.has_stale_variables(it));
                let mut touched = Vec::from_iter(self.edit(id, |it| {
                    begin_operation(it, operation);
                    it.is_outdated |= stays_outdated;
                }));
                match operation {
                    Operation::Create => touched.extend(self.record_volumes([id])),
                    Operation::Configure { .. } | Operation::Observe => {
                        let all = self.instances.values().map(|it| &it.placement);
                        let digest = self.instances.get(id).and_then(|it| it.monitored.digest(all));
                        self.edit(id, |it| {
                            it.last_sent = digest.map(|value| InFlight { value, settled: false })
                        });
                    }
                    Operation::Restore { replicas: Some(role), .. } => {
                        touched.extend(self.mark_diverged(role))
                    }
                    Operation::Promote => touched
                        .extend(self.edit_replica(id, |it| it.promoted_to = Some(id.clone()))),
                    _ => {}
                }
                touched
            }
        }
    }

    /// Records that a step has succeeded.
    pub fn finish(&mut self, action: &Action) -> Vec<Key> {
        match action {
            Action::CreateNetwork { site, .. } => {
                self.networks.entry(site.clone()).and_modify(|it| it.settled = true);
                vec![Key::Network(site.clone())]
            }
            Action::RemoveNetwork { site, .. } => {
                self.networks.remove(site);
                vec![Key::Network(site.clone())]
            }
            Action::Firewall { role, firewall } => {
                if firewall.is_empty() {
                    self.firewalls.remove(role);
                } else {
                    let settled = InFlight { value: firewall.clone(), settled: true };
                    self.firewalls.insert(role.clone(), settled);
                }
                vec![Key::Firewall(role.clone())]
            }
            Action::Publish { role, generation, delta } => {
                self.views.entry(role.clone()).or_default().0.insert(*generation, delta.clone());
                vec![Key::Delta(role.clone(), *generation)]
            }
            Action::Await { .. } | Action::Confirm { .. } => Vec::new(),
            Action::Instance { id, operation: Operation::Destroy | Operation::Release } => {
                self.instances.remove(id);
                vec![Key::Instance(id.clone())]
            }
            Action::Instance { id, operation } => {
                let mut touched =
                    Vec::from_iter(self.edit(id, |it| finish_operation(it, operation)));
                if matches!(operation, Operation::Ready { .. })
                    && self.instances.get(id).is_some_and(|it| !it.leaving)
                {
                    touched.extend(self.record_volumes([id]));
                }
                if let (Operation::Migrate, Some(it)) = (operation, self.instances.get(id)) {
                    let (role, build) = (it.placement.role.clone(), self.build_of(it).clone());
                    touched.extend(self.record_migration(&role, &build));
                }
                if let (Operation::Job { name, release }, Some(it)) =
                    (operation, self.instances.get(id))
                {
                    let role = it.placement.role.clone();
                    touched.extend(self.record_job(&role, name, release));
                }
                if *operation == Operation::Promote {
                    touched.extend(self.edit_replica(id, forget_data));
                    touched.extend(self.record_volumes([id]));
                }
                touched
            }
        }
    }

    fn edit(&mut self, id: &InstanceId, edit: impl FnOnce(&mut Instance)) -> Option<Key> {
        edit(self.instances.get_mut(id)?);
        Some(Key::Instance(id.clone()))
    }

    fn edit_replica(&mut self, id: &InstanceId, edit: impl FnOnce(&mut Instance)) -> Option<Key> {
        self.edit(&self.instances.get(id)?.placement.promoted_from.clone()?, edit)
    }

    /// Records that a step has failed. The changes that `begin` made are kept.
    pub fn fail(&mut self, action: &Action, error: &str) -> Option<Key> {
        self.edit(action.instance()?, |it| it.error = Some(error.into()))
    }

    /// Drops unused builds, configs and generations. Call this after a plan has finished.
    pub fn prune(&mut self) -> Vec<Key> {
        let mut touched = Vec::new();
        // An error on a ready instance comes from a step of an abandoned plan.
        for (id, it) in self.instances.iter_mut().filter(|it| it.1.phase == Phase::Ready) {
            touched.extend(it.error.take().map(|_| Key::Instance(id.clone())));
        }
        let (mut builds, mut role_configs) = (BTreeSet::new(), BTreeSet::new());
        let mut oldest: BTreeMap<&RoleName, u64> = BTreeMap::new();
        for instance in self.instances.values() {
            builds.insert(&instance.placement.build);
            oldest.entry(&instance.placement.role).or_insert(u64::MAX);
            for config in instance.configs_in_use().chain(&instance.published) {
                role_configs.insert(&config.role_config);
                for (role, &generation) in &config.views {
                    let oldest = oldest.entry(role).or_insert(generation);
                    *oldest = generation.min(*oldest);
                }
            }
        }
        let machines: HashSet<_> =
            self.instances.values().map(|it| it.placement.machine()).collect();
        let unused_keys = self.host_keys.extract_if(.., |id, _| !machines.contains(id));
        touched.extend(unused_keys.map(|(id, _)| Key::HostKey(id)));
        let unused_builds = self.builds.extract_if(.., |id, _| !builds.contains(id));
        touched.extend(unused_builds.map(|(id, _)| Key::Build(id)));
        let unused_configs = self.role_configs.extract_if(.., |id, _| !role_configs.contains(id));
        touched.extend(unused_configs.map(|(id, _)| Key::RoleConfig(id)));
        self.views.retain(|role, view| {
            let generations = match oldest.get(role) {
                Some(&oldest) => view.merge_up_to(oldest.min(view.generation())),
                None => view.0.keys().copied().collect(),
            };
            touched.extend(generations.into_iter().map(|it| Key::Delta(role.clone(), it)));
            oldest.contains_key(role)
        });
        touched
    }

    /// Records that all these steps have succeeded, for planning or verifying what follows them.
    pub(crate) fn apply(&mut self, steps: &[Step]) {
        for step in steps {
            self.begin(&step.action);
            self.finish(&step.action);
        }
        // Which members an observer was sent then depends on the order in which the steps ran.
        let removes = |it: &Step| {
            matches!(
                it.action,
                Action::Instance { operation: Operation::Destroy | Operation::Release, .. }
            )
        };
        if steps.iter().any(removes) {
            let sent = self.instances.values_mut().filter_map(|it| it.last_sent.as_mut());
            sent.for_each(|it| it.settled = false);
        }
    }

    /// The model that results if every step of `plan` succeeds.
    pub fn after(&self, target: &Target, plan: &Plan) -> SystemModel {
        let mut model = self.clone();
        model.adopt(target);
        for step in &plan.steps {
            model.begin(&step.action);
            model.finish(&step.action);
        }
        model.prune();
        model.release_floating_ips(target);
        model
    }
}

fn begin_operation(instance: &mut Instance, operation: &Operation) {
    instance.error = None;
    match operation {
        Operation::Create | Operation::Promote => instance.phase = Phase::Creating,
        Operation::Configure { config } => {
            instance.published = Some(config.clone());
            instance.unconfirmed.push(config.clone());
            (instance.is_outdated, instance.awaits_rerun) = (false, false);
            if instance.phase != Phase::Ready {
                instance.phase = Phase::Configuring;
            }
        }
        Operation::Start => instance.phase = Phase::Started,
        Operation::Ready { .. }
        | Operation::CatchUp
        | Operation::Resign
        | Operation::Migrate
        | Operation::Job { .. }
        | Operation::Backup
        | Operation::Restore { .. }
        | Operation::Observe => {}
        Operation::Demote | Operation::Fence => instance.is_demoted = true,
        Operation::Expose { address } | Operation::Unexpose { address } => {
            instance.exposure = Some(InFlight { value: *address, settled: false });
        }
        Operation::Drain => instance.phase = Phase::Draining,
        Operation::Stop => instance.phase = Phase::Stopping,
        Operation::Detach | Operation::Destroy | Operation::Release => {
            instance.phase = Phase::Destroying
        }
    }
}

fn finish_operation(instance: &mut Instance, operation: &Operation) {
    match operation {
        Operation::Create | Operation::Promote => instance.phase = Phase::Created,
        Operation::Ready { .. } => {
            instance.phase = Phase::Ready;
            (instance.has_served, instance.failure) = (true, None);
            instance.applied = instance.published.clone();
            instance.unconfirmed.clear();
        }
        Operation::Expose { address } => {
            instance.exposure = Some(InFlight { value: *address, settled: true });
        }
        Operation::Unexpose { .. } => instance.exposure = None,
        Operation::Detach => instance.is_detached = true,
        Operation::Backup => {
            instance.restore = instance.restore.and(Some(RestoreProgress::BackedUp))
        }
        Operation::Restore { restarts, .. } => {
            (instance.restore, instance.awaits_restart) = (None, *restarts)
        }
        Operation::Configure { .. } | Operation::Observe => {
            instance.last_sent.iter_mut().for_each(|it| it.settled = true)
        }
        Operation::Stop | Operation::Resign => {
            (instance.phase, instance.awaits_restart) = (Phase::Stopped, false);
            forget_data(instance);
        }
        _ => {}
    }
}

fn forget_data(instance: &mut Instance) {
    instance.applied = None;
    instance.unconfirmed.clear();
}
