//! Joining: create, configure, start, ready, publish. An instance that an earlier plan left part
//! way joins from where it is.

use std::collections::{BTreeSet, HashMap};

use super::draft::{Draft, Inputs, RoleTrack};
use crate::name::{ChannelName, InstanceId};
use crate::plan::{Operation, StepId};
use crate::system::{Delta, Phase};

impl Draft<'_> {
    pub fn join(&mut self) {
        // Creating waits for no other instance: addresses are known already.
        for role in 0..self.roles.len() {
            for instance in self.joiners(role) {
                self.prepare(role, instance);
            }
        }
        let mut inputs = self.inputs_that_do_not_wait();
        for cycle in self.graph.starting.exporters_first.clone() {
            let mut started = Vec::new();
            for &role in &cycle {
                started.extend(self.start_joiners(role, std::mem::take(&mut inputs[role])));
            }
            // In a cycle, a ready check may need the others to be running.
            let gate = self.together(&cycle, started);

            for &role in &cycle {
                let joiners = self.joiners(role).into_iter();
                let ready = joiners.map(|it| self.operate(it, Operation::Ready, gate.as_slice()));
                let ready = ready.collect();
                self.publish_list(role, self.final_list(role), ready);
                self.move_public_addresses(role);
            }
        }
    }

    /// The instances that must pass a ready check before the role's final list is published. Where
    /// that list drops members, these include any whose last reconfigure was never confirmed: it may
    /// have broken them, and they may be all that the list has left.
    fn joiners(&self, role: usize) -> Vec<usize> {
        let RoleTrack { staying, leaving, .. } = &self.roles[role];
        let joins = |&instance: &usize| {
            let track = &self.instances[instance];
            let is_in_doubt = track.before.is_some_and(|it| !it.unconfirmed.is_empty());
            track.phase() != Phase::Ready || (is_in_doubt && !leaving.is_empty())
        };
        staying.iter().copied().filter(joins).collect()
    }

    /// Brings an instance to where it exists and its service is not running.
    fn prepare(&mut self, role: usize, instance: usize) {
        let phase = self.instances[instance].phase();
        if phase < Phase::Created {
            let after = [&self.networks_created, self.roles[role].opened.as_slice()].concat();
            self.operate(instance, Operation::Create, &after);
        }
        if phase == Phase::Draining {
            self.operate(instance, Operation::Drain, &[]);
        }
        if matches!(phase, Phase::Started | Phase::Draining | Phase::Stopping) {
            self.operate(instance, Operation::Stop, &[]);
        }
    }

    /// For each role with joiners, their lists over weak and cyclic imports: the members that are
    /// ready now. If none is, it is the final list, ready or not, which is how a cycle first starts.
    fn inputs_that_do_not_wait(&mut self) -> Vec<Inputs> {
        let mut published: HashMap<_, Inputs> = HashMap::new();
        let mut all = Vec::new();
        for role in 0..self.roles.len() {
            let mut inputs = Inputs::default();
            let wanted = self.roles[role].wanted.as_ref().map(|wanted| wanted.0);
            let wanted = wanted.filter(|_| !self.joiners(role).is_empty());
            for (name, link) in wanted.into_iter().flat_map(|it| &it.wiring.imports) {
                let exporter = self.role_at[name];
                if !link.weak && !self.graph.starting.joins(role, exporter) {
                    continue;
                }
                let early = published.entry((exporter, &link.channels)).or_insert_with(|| {
                    self.publish_list(exporter, self.early_list(exporter, &link.channels), vec![]);
                    let mut early = Inputs::default();
                    self.read_latest(exporter, &mut early);
                    early
                });
                inputs.views.extend(early.views.clone());
                inputs.after.extend(&early.after);
            }
            all.push(inputs);
        }
        all
    }

    fn early_list(&self, role: usize, channels: &BTreeSet<ChannelName>) -> BTreeSet<InstanceId> {
        let track = &self.roles[role];
        let ready: BTreeSet<_> = (track.staying.iter().chain(&track.leaving))
            .map(|&instance| &self.instances[instance])
            .filter(|it| it.phase() == Phase::Ready)
            .filter(|it| channels.iter().all(|channel| it.placement.ports.contains_key(channel)))
            .map(|it| it.placement.id.clone())
            .collect();
        if ready.is_empty() || self.joiners(role).is_empty() {
            self.final_list(role)
        } else {
            ready
        }
    }

    fn final_list(&self, role: usize) -> BTreeSet<InstanceId> {
        let staying = self.roles[role].staying.iter();
        staying.map(|&instance| self.instances[instance].placement.id.clone()).collect()
    }

    fn publish_list(&mut self, role: usize, list: BTreeSet<InstanceId>, after: Vec<StepId>) {
        let members = &self.roles[role].members;
        let add = list.difference(members).cloned().collect();
        let remove = members.difference(&list).cloned().collect();
        self.publish(role, Delta { add, remove }, after);
    }

    /// Configures and starts a role's joiners. Their other imports have been published by now.
    fn start_joiners(&mut self, role: usize, mut inputs: Inputs) -> Vec<StepId> {
        let Some((wanted, wiring)) = self.roles[role].wanted.clone() else { return Vec::new() };
        for name in wanted.wiring.imports.keys() {
            if !inputs.views.contains_key(name) {
                self.read_latest(self.role_at[name], &mut inputs);
            }
        }
        let joiners = self.joiners(role);
        let start = |joiner| {
            self.configure(joiner, &wiring, &inputs);
            let is_running = self.instances[joiner].phase() == Phase::Ready;
            (!is_running).then(|| self.operate(joiner, Operation::Start, &[]))
        };
        joiners.into_iter().filter_map(start).collect()
    }
}
