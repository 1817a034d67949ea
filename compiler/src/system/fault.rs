//! Applies faults to the model, and tracks the restarts that withdraw failed instances.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::{Faults, Instance, Key, Phase, SystemModel};
use crate::name::{InstanceId, RoleName};
use crate::policy::Remedy;
use crate::requirement::Hook;
use crate::target::Target;

impl SystemModel {
    /// The model as the planner and the verifier see it: with the target's renames and faults
    /// applied. Withdrawn instances are removed, so a list that names one names a lost member.
    pub fn for_planning(&self, target: &Target) -> Cow<'_, Self> {
        let mut model = self.renamed(&target.renames);
        if !target.faults.is_empty() {
            model.to_mut().apply_faults(&target.faults);
        }
        for withdrawn in &target.withdrawn {
            model.to_mut().instances.remove(&withdrawn.id);
        }
        model
    }

    /// Whether an importer keeps listing the members of `role` while they restart. In an import
    /// cycle, an importer that restarted to drop them would make them restart again.
    pub fn keeps_listing(&self, importer: &Instance, role: &RoleName) -> bool {
        if !self.restarts_for_lists(importer) {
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

    /// Call this before running a withdrawal plan that restarts these instances.
    pub fn mark_restarts<'a>(&mut self, ids: impl Iterator<Item = &'a InstanceId>) -> Vec<Key> {
        let mark = |id: &InstanceId| {
            self.instances.get_mut(id)?.restarts_for_withdrawal = true;
            Some(Key::Instance(id.clone()))
        };
        ids.filter_map(mark).collect()
    }

    /// Returns a draining instance to `Ready`, unless a `drain` hook may have stopped its service.
    pub fn undo_drain(&mut self, id: &InstanceId) -> Option<Key> {
        let it = self.instances.get(id).filter(|it| it.phase == Phase::Draining)?;
        if self.build_of(it).hooks.contains_key(&Hook::Drain) {
            return None;
        }
        self.instances.get_mut(id)?.phase = Phase::Ready;
        Some(Key::Instance(id.clone()))
    }

    /// Moves each failed instance back to a phase from which the normal joining steps repair it.
    pub fn apply_faults(&mut self, faults: &Faults) -> Vec<Key> {
        let mut touched = Vec::new();
        for (id, failure) in &faults.failed {
            let is_promoting = |it: &Instance| {
                self.promotion_peer(it).is_some() && !it.has_served || it.promoted_to.is_some()
            };
            // A promotion that has begun cannot be undone.
            let Some(before) = self.instances.get(id).filter(|it| !is_promoting(it)) else {
                continue;
            };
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
        // A drained cluster member still counts towards the quorum, so it must wait its turn again.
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
