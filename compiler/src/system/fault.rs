//! What has been found broken between changes, and how the model takes that in.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Instance, Key, Phase, SystemModel};
use crate::name::{InstanceId, RoleName};
use crate::policy::Remedy;
use crate::requirement::Hook;
use crate::target::Target;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Faults {
    pub failed: BTreeMap<InstanceId, Failure>,
    /// The roles whose rules are not as they were set.
    pub firewalls: BTreeSet<RoleName>,
    /// The instances whose public address does not lead to them.
    pub addresses: BTreeSet<InstanceId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub why: String,
    /// With none, it is only withdrawn.
    pub remedy: Option<Remedy>,
}

impl Faults {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn remedy(&self, id: &InstanceId) -> Option<Remedy> {
        self.failed.get(id)?.remedy
    }
}

impl SystemModel {
    /// The model that a target's plan is about: with its names and its faults, and without the
    /// instances that it has withdrawn, which are then as any others that a list names and that are gone.
    pub fn facing(&self, target: &Target) -> Cow<'_, Self> {
        let mut model = self.renamed(&target.renames);
        if !target.faults.is_empty() {
            model.to_mut().suffer(&target.faults);
        }
        for withdrawn in &target.withdrawn {
            model.to_mut().instances.remove(&withdrawn.id);
        }
        model
    }

    /// Whether an importer goes on naming the members of a role while they restart. It does if it would
    /// have to restart to drop them, and that would restart them again because they import it in turn.
    pub fn keeps_naming(&self, importer: &Instance, role: &RoleName) -> bool {
        if !self.build_of(importer).restarts_on_change() {
            return false;
        }
        let configs = self.instances.values().filter_map(|it| Some((it, it.published.as_ref()?)));
        let imports: BTreeSet<_> = configs
            .flat_map(|(it, config)| config.views.keys().map(|to| (&it.placement.role, to)))
            .collect();
        let (mut reached, mut next) = (BTreeSet::from([role]), vec![role]);
        while let Some(from) = next.pop() {
            let imported = imports.iter().filter(|it| it.0 == from).map(|it| it.1);
            next.extend(imported.filter(|it| reached.insert(it)));
        }
        reached.contains(&importer.placement.role)
    }

    /// Comes before a withdrawal's plan that restarts these instances.
    pub fn mark_restarts<'a>(&mut self, ids: impl Iterator<Item = &'a InstanceId>) -> Vec<Key> {
        let mark = |id: &InstanceId| {
            self.instances.get_mut(id)?.restarts_for_withdrawal = true;
            Some(Key::Instance(id.clone()))
        };
        ids.filter_map(mark).collect()
    }

    /// Takes back the drain of an instance that still serves, and whose drain only waited.
    pub fn undo_drain(&mut self, id: &InstanceId) -> Option<Key> {
        let it = self.instances.get(id).filter(|it| it.phase == Phase::Draining)?;
        if self.build_of(it).hooks.contains_key(&Hook::Drain) {
            return None;
        }
        self.instances.get_mut(id)?.phase = Phase::Ready;
        Some(Key::Instance(id.clone()))
    }

    /// A failed instance goes back to a phase from which joining again is its remedy.
    pub fn suffer(&mut self, faults: &Faults) -> Vec<Key> {
        let mut touched = Vec::new();
        for (id, failure) in &faults.failed {
            let has_twin =
                |it: &Instance| self.twin_of(it).is_some() && !it.has_served || it.heir.is_some();
            // A promotion that has begun can only go on.
            let Some(before) = self.instances.get(id).filter(|it| !has_twin(it)) else { continue };
            let reloads = !self.build_of(before).restarts_on_change();
            let phase = match (before.phase, failure.remedy) {
                (phase, _) if !(Phase::Configuring..=Phase::Stopping).contains(&phase) => phase,
                (_, Some(Remedy::Reconfigure)) if reloads => Phase::Configuring,
                _ => Phase::Stopping,
            };
            self.instances.entry(id.clone()).and_modify(|it| {
                (it.phase, it.failure) = (phase, Some(failure.why.clone()));
                it.error.get_or_insert_with(|| failure.why.clone());
            });
        }
        // A drained member of a cluster still counts for its quorum, so it must wait for its turn again.
        let failed = faults.failed.keys().filter_map(|id| self.instances.get(id));
        let clusters = failed.map(|it| &it.placement).filter(|it| it.is_stable);
        let clusters: BTreeSet<_> = clusters.map(|it| it.role.clone()).collect();
        for (id, it) in self.instances.iter_mut().filter(|_| !clusters.is_empty()) {
            if it.phase == Phase::Draining
                && it.failure.is_none()
                && clusters.contains(&it.placement.role)
            {
                it.phase = Phase::Ready;
                touched.push(Key::Instance(id.clone()));
            }
        }
        for id in faults.failed.keys().chain(&faults.addresses) {
            let Some(instance) = self.instances.get_mut(id) else { continue };
            instance.exposure.iter_mut().for_each(|it| it.settled = false);
            touched.push(Key::Instance(id.clone()));
        }
        for role in &faults.firewalls {
            self.firewalls.entry(role.clone()).or_default().settled = false;
            touched.push(Key::Firewall(role.clone()));
        }
        touched
    }
}
