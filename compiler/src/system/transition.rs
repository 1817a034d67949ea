//! How the model changes as a plan runs. `begin` records what may be true from the moment a step
//! starts, so the model stays an upper bound on reality even if the step's outcome is lost.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{Instance, Phase, Settling, SystemModel};
use crate::name::{Digest, InstanceId, RoleName, SiteName};
use crate::plan::{Action, Operation, Plan};
use crate::target::Target;

/// One record of the model, which a store can write or delete on its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Network(SiteName),
    Instance(InstanceId),
    Delta(RoleName, u64),
    Firewall(RoleName),
    Build(Digest),
    Wiring(Digest),
}

impl SystemModel {
    /// Takes on a target's instances and definitions. Comes before the first step of its plan.
    pub fn adopt(&mut self, target: &Target) -> Vec<Key> {
        let mut touched = self.rename(&target.renames);
        for role in target.blueprint.roles.values() {
            let (build, wiring) = (role.build.id(), role.wiring.id());
            if self.builds.insert(build.clone(), role.build.clone()).is_none() {
                touched.push(Key::Build(build));
            }
            if self.wirings.insert(wiring.clone(), role.wiring.clone()).is_none() {
                touched.push(Key::Wiring(wiring));
            }
        }

        let wanted: HashSet<_> = target.instances.iter().map(|it| &it.id).collect();
        self.instances.retain(|id, instance| {
            let leaving = !wanted.contains(id);
            let forgotten = leaving && instance.phase == Phase::Planned;
            if forgotten || instance.leaving != leaving {
                instance.leaving = leaving;
                touched.push(Key::Instance(id.clone()));
            }
            !forgotten
        });
        for placement in &target.instances {
            match self.instances.get_mut(&placement.id) {
                Some(known) if known.placement == *placement => continue,
                Some(known) => known.placement = placement.clone(),
                None => {
                    let planned = Instance::planned(placement.clone());
                    self.instances.insert(placement.id.clone(), planned);
                }
            }
            touched.push(Key::Instance(placement.id.clone()));
        }
        touched
    }

    /// Records that a step is about to run.
    pub fn begin(&mut self, action: &Action) -> Option<Key> {
        match action {
            Action::CreateNetwork { site, cidr } | Action::RemoveNetwork { site, cidr } => {
                self.networks.insert(site.clone(), Settling { value: *cidr, settled: false });
                Some(Key::Network(site.clone()))
            }
            Action::Firewall { role, firewall } => {
                let known = self.firewalls.entry(role.clone()).or_default();
                *known = Settling { value: known.value.union(firewall), settled: false };
                Some(Key::Firewall(role.clone()))
            }
            Action::Publish { .. } | Action::Await { .. } | Action::Confirm { .. } => None,
            Action::Instance { id, operation } => {
                begin_operation(self.instances.get_mut(id)?, operation);
                Some(Key::Instance(id.clone()))
            }
        }
    }

    /// Records that a step has succeeded.
    pub fn finish(&mut self, action: &Action) -> Option<Key> {
        match action {
            Action::CreateNetwork { site, .. } => {
                self.networks.get_mut(site)?.settled = true;
                Some(Key::Network(site.clone()))
            }
            Action::RemoveNetwork { site, .. } => {
                self.networks.remove(site);
                Some(Key::Network(site.clone()))
            }
            Action::Firewall { role, firewall } => {
                if firewall.is_empty() {
                    self.firewalls.remove(role);
                } else {
                    let settled = Settling { value: firewall.clone(), settled: true };
                    self.firewalls.insert(role.clone(), settled);
                }
                Some(Key::Firewall(role.clone()))
            }
            Action::Publish { role, generation, delta } => {
                self.views.entry(role.clone()).or_default().0.insert(*generation, delta.clone());
                Some(Key::Delta(role.clone(), *generation))
            }
            Action::Await { .. } | Action::Confirm { .. } => None,
            Action::Instance { id, operation: Operation::Destroy } => {
                self.instances.remove(id);
                Some(Key::Instance(id.clone()))
            }
            Action::Instance { id, operation } => {
                finish_operation(self.instances.get_mut(id)?, operation);
                Some(Key::Instance(id.clone()))
            }
        }
    }

    /// Records that a step has failed. What `begin` recorded stands.
    pub fn fail(&mut self, action: &Action, error: &str) -> Option<Key> {
        let id = action.instance()?;
        self.instances.get_mut(id)?.error = Some(error.into());
        Some(Key::Instance(id.clone()))
    }

    /// Drops the definitions and generations that no instance refers to. Comes after a whole plan.
    pub fn prune(&mut self) -> Vec<Key> {
        let mut touched = Vec::new();
        let (mut builds, mut wirings) = (BTreeSet::new(), BTreeSet::new());
        let mut oldest: BTreeMap<&RoleName, u64> = BTreeMap::new();
        for instance in self.instances.values() {
            builds.insert(&instance.placement.build);
            oldest.entry(&instance.placement.role).or_insert(u64::MAX);
            for config in instance.configs_in_use().chain(&instance.published) {
                wirings.insert(&config.wiring);
                for (role, &generation) in &config.views {
                    let oldest = oldest.entry(role).or_insert(generation);
                    *oldest = generation.min(*oldest);
                }
            }
        }
        let unused_builds = self.builds.extract_if(.., |id, _| !builds.contains(id));
        touched.extend(unused_builds.map(|(id, _)| Key::Build(id)));
        let unused_wirings = self.wirings.extract_if(.., |id, _| !wirings.contains(id));
        touched.extend(unused_wirings.map(|(id, _)| Key::Wiring(id)));
        self.views.retain(|role, view| {
            let generations = match oldest.get(role) {
                Some(&oldest) => view.forget_before(oldest.min(view.generation())),
                None => view.0.keys().copied().collect(),
            };
            touched.extend(generations.into_iter().map(|it| Key::Delta(role.clone(), it)));
            oldest.contains_key(role)
        });
        touched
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
        model
    }
}

fn begin_operation(instance: &mut Instance, operation: &Operation) {
    instance.error = None;
    match operation {
        Operation::Create => instance.phase = Phase::Creating,
        Operation::Configure { config } => {
            instance.published = Some(config.clone());
            instance.unconfirmed.push(config.clone());
            if instance.phase != Phase::Ready {
                instance.phase = Phase::Configuring;
            }
        }
        Operation::Start => instance.phase = Phase::Started,
        Operation::Ready { .. } => {}
        Operation::Expose { address } | Operation::Conceal { address } => {
            instance.exposure = Some(Settling { value: *address, settled: false });
        }
        Operation::Drain => instance.phase = Phase::Draining,
        Operation::Stop => instance.phase = Phase::Stopping,
        Operation::Destroy => instance.phase = Phase::Destroying,
    }
}

fn finish_operation(instance: &mut Instance, operation: &Operation) {
    match operation {
        Operation::Create => instance.phase = Phase::Created,
        Operation::Ready { .. } => {
            instance.phase = Phase::Ready;
            instance.has_served = true;
            instance.applied = instance.published.clone();
            instance.unconfirmed.clear();
        }
        Operation::Expose { address } => {
            instance.exposure = Some(Settling { value: *address, settled: true });
        }
        Operation::Conceal { .. } => instance.exposure = None,
        Operation::Stop => {
            instance.phase = Phase::Stopped;
            instance.applied = None;
            instance.unconfirmed.clear();
        }
        Operation::Configure { .. } | Operation::Start | Operation::Drain | Operation::Destroy => {}
    }
}
