//! What surrounds the instances: networks, firewalls and public addresses.

use std::collections::HashMap;

use super::draft::Draft;
use crate::plan::{Action, Operation};
use crate::system::{Firewall, Settling};

impl Draft<'_> {
    /// Creates networks, and widens each firewall to admit the importers of both models.
    pub fn open(&mut self) {
        for (site, &cidr) in &self.target.networks {
            if self.model.networks.get(site) != Some(&Settling { value: cidr, settled: true }) {
                let step = self.step(Action::CreateNetwork { site: site.clone(), cidr }, []);
                self.networks_created.push(step);
            }
        }
        for role in 0..self.roles.len() {
            let (current, wanted) = self.firewalls(role);
            let firewall = current.value.union(&wanted);
            if !wanted.is_empty() && (!current.settled || firewall != current.value) {
                let action = Action::Firewall { role: self.roles[role].name.clone(), firewall };
                self.roles[role].opened = Some(self.step(action, self.networks_created.clone()));
            }
        }
    }

    /// Narrows each firewall once nothing uses what it drops, and removes unwanted networks.
    pub fn close(&mut self) {
        for role in 0..self.roles.len() {
            let (current, firewall) = self.firewalls(role);
            let opened = self.roles[role].opened;
            if current.value.union(&firewall) != firewall || (!current.settled && opened.is_none())
            {
                let confirmed = self.confirm(role);
                let after: Vec<_> = self.last_steps(role).chain(confirmed).chain(opened).collect();
                let action = Action::Firewall { role: self.roles[role].name.clone(), firewall };
                self.roles[role].closed = Some(self.step(action, after));
            }
        }
        for (site, network) in &self.model.networks {
            if !self.target.networks.contains_key(site) {
                let destroyed = self.instances.iter().filter_map(|it| it.last);
                let closed = self.roles.iter().filter_map(|it| it.closed);
                let after: Vec<_> = destroyed.chain(closed).collect();
                self.step(Action::RemoveNetwork { site: site.clone(), cidr: network.value }, after);
            }
        }
    }

    fn firewalls(&self, role: usize) -> (Settling<Firewall>, Firewall) {
        let name = self.roles[role].name;
        let closed = Settling { value: Firewall::default(), settled: true };
        let current = self.model.firewalls.get(name).cloned().unwrap_or(closed);
        (current, self.target.firewalls.get(name).cloned().unwrap_or_default())
    }

    /// Points each public address of a role at its instance in the target, once that is ready.
    /// An address that nobody inherits stays until its instance is destroyed.
    pub fn move_public_addresses(&mut self, role: usize) {
        let exposure = |draft: &Self, instance: usize| {
            draft.instances[instance].before.and_then(|it| it.exposure.clone())
        };
        let leaving = self.roles[role].leaving.iter();
        let holders: HashMap<_, _> =
            leaving.filter_map(|&it| Some((exposure(self, it)?.value, it))).collect();

        for instance in self.roles[role].staying.clone() {
            let wanted = self.instances[instance].placement.public_address;
            match exposure(self, instance) {
                Some(held) if Some(held.value) != wanted => {
                    self.operate(instance, Operation::Conceal { address: held.value }, &[]);
                }
                Some(held) if held.settled => continue,
                _ => {}
            }
            let Some(address) = wanted else { continue };
            let mut after: Vec<_> = self.roles[role].opened.into_iter().collect();
            if let Some(&holder) = holders.get(&address) {
                after.extend(self.instances[instance].last);
                after = vec![self.operate(holder, Operation::Conceal { address }, &after)];
            }
            self.operate(instance, Operation::Expose { address }, &after);
        }
    }
}
