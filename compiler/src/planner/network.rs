//! Plans the steps for networks, firewalls and public addresses.

use foldhash::HashMap;

use super::draft::{Attempt, Draft};
use super::input::Member;
use super::leave::Use;
use super::member_state::Task;
use crate::blueprint::Link;
use crate::name::Digest;
use crate::plan::{Action, Operation, StepId};
use crate::system::{Config, Firewall, InFlight, Phase};

impl<'a> Draft<'a> {
    /// Creates networks, and widens each firewall to admit both the old and the new importers.
    pub fn prepare_network(&mut self) {
        let input = self.input;
        // Sites that share a network must not race to create it.
        let mut last = HashMap::default();
        for (site, &cidr) in &input.target.networks {
            if input.model.networks.get(site) != Some(&InFlight { value: cidr, settled: true }) {
                let action = Action::CreateNetwork { site: site.clone(), cidr };
                let step = self.step(action, last.get(&cidr).copied());
                last.insert(cidr, step);
                self.networks.insert(site, step);
            }
        }
        for (role, it) in input.roles.iter().enumerate() {
            let (current, wanted) = self.firewalls(role);
            let widest = self.widest(role);
            let is_used = !wanted.is_empty() || !input.graph.imports_of(role).is_empty();
            if is_used && (!current.settled || widest != *current.value) {
                let action = Action::Firewall { role: it.name.clone(), firewall: widest };
                self.widened[role] = Some(self.step(action, []));
            }
        }
    }

    /// Returns the firewall steps that a member needs in order to reach a configuration's imports.
    pub fn firewall_steps(&self, member: usize, role_config: &Digest) -> Vec<StepId> {
        let (input, it) = (self.input, &self.input.members[member]);
        let imports = input.role_config(it.role, role_config).imports.iter();
        let closed = imports.filter(|(name, link)| {
            let current = input.model.firewalls.get(*name);
            !current.is_some_and(|current| current.settled && admits(&current.value, it, link))
        });
        closed.filter_map(|(name, _)| self.widened[input.role_at[name]]).collect()
    }

    /// Narrows each firewall once the dropped rules are unused, and removes unwanted networks.
    pub fn clean_up_network(&mut self) {
        let input = self.input;
        for (role, it) in input.roles.iter().enumerate() {
            let (current, firewall) = self.firewalls(role);
            let widened = self.widened[role];
            if self.widest(role) == *firewall && (current.settled || widened.is_some()) {
                continue;
            }
            let mut after: Vec<_> = widened.into_iter().collect();
            let imports = input.graph.imports_of(role).iter();
            for user in imports.flat_map(|it| input.roles[it.importer].members()) {
                let member = &input.members[user];
                let is_dropped = |config: &Config| {
                    let link =
                        input.role_config(member.role, &config.role_config).imports.get(it.name);
                    link.is_some_and(|link| !admits(firewall, member, link))
                };
                if let Use::Until(step) = self.use_of(user, &is_dropped) {
                    after.push(step);
                }
            }
            // This step updates existing instances, so it must not overlap a create or a destroy.
            let comes_or_goes = |step: &StepId| {
                let kind = self.steps[*step].action.kind();
                matches!(kind, "create" | "destroy" | "promote" | "release" | "detach")
            };
            let steps = |member| self.steps_of(member);
            let replicas = it.members().filter_map(|member| input.members[member].promoted_from);
            after.extend(it.members().chain(replicas).flat_map(steps).filter(comes_or_goes));
            let (role, firewall) = (it.name.clone(), firewall.clone());
            self.step(Action::Firewall { role, firewall }, after);
        }

        let mut last = HashMap::default();
        for (site, network) in &input.model.networks {
            if input.target.networks.contains_key(site) {
                continue;
            }
            let cidr = network.value;
            let there =
                (0..input.members.len()).filter(|&it| input.members[it].placement.site == *site);
            let mut after: Vec<_> = there.filter_map(|member| self.state(member).last).collect();
            // The last site to give up a shared network removes it.
            let sharers = input.target.networks.iter().filter(|it| *it.1 == cidr);
            after.extend(sharers.filter_map(|(site, _)| self.networks.get(site)));
            after.extend(last.get(&cidr).copied());
            last.insert(cidr, self.step(Action::RemoveNetwork { site: site.clone(), cidr }, after));
        }
    }

    /// Returns the firewall rules that temporary replicas need until they are promoted.
    fn temporary_rules(&self, role: usize) -> Firewall {
        let (target, mut firewall) = (self.input.target, Firewall::default());
        for it in &target.temporary_replicas {
            let imports = &target.blueprint.roles[&it.role].role_config.imports;
            let link = imports.get(self.input.roles[role].name);
            for channel in link.into_iter().flat_map(|link| &link.channels) {
                let importers = firewall.importers.entry(channel.clone()).or_default();
                importers.entry(it.role.clone()).or_default().insert(it.address);
            }
        }
        firewall
    }

    /// Returns a role's current firewall and its firewall in the target.
    fn firewalls(&self, role: usize) -> (InFlight<&'a Firewall>, &'a Firewall) {
        let (input, name) = (self.input, self.input.roles[role].name);
        let current = input.model.firewalls.get(name);
        let value = current.map_or(Firewall::CLOSED, |it| &it.value);
        let wanted = input.target.firewalls.get(name).unwrap_or(Firewall::CLOSED);
        (InFlight { value, settled: current.is_none_or(|it| it.settled) }, wanted)
    }

    /// Returns a firewall that admits everything that the role must admit at any point in the plan.
    fn widest(&self, role: usize) -> Firewall {
        let (current, wanted) = self.firewalls(role);
        self.temporary_rules(role).union(current.value).union(wanted)
    }

    /// Gives the members that are ready at the start the public addresses that the target assigns.
    pub fn update_public_addresses(&mut self) -> Attempt {
        for role in 0..self.input.roles.len() {
            let ready: Vec<_> =
                self.due(role, Task::Serve).union(self.due(role, Task::Refresh)).copied().collect();
            ready.into_iter().try_for_each(|member| self.move_public_address(member))?;
        }
        Ok(())
    }

    /// Points a ready member's public address at it. An address that no member inherits stays in
    /// place until its holder is destroyed.
    pub fn move_public_address(&mut self, member: usize) -> Attempt {
        let (input, it) = (self.input, &self.input.members[member]);
        let wanted = it.placement.public_address;
        match self.state(member).exposure.clone() {
            Some(held) if Some(held.value) != wanted => {
                self.add_operation(member, Operation::Unexpose { address: held.value }, &[])?;
            }
            Some(held) if held.settled => return Ok(()),
            _ => {}
        }
        let Some(address) = wanted else { return Ok(()) };
        let mut after: Vec<_> = self.widened[it.role].into_iter().collect();
        if let Some(&holder) =
            input.public_holders.get(&address).filter(|_| !it.placement.shares_host)
        {
            after.extend(self.state(member).last);
            if self.state(holder).phase != Phase::Planned {
                self.add_operation(holder, Operation::Unexpose { address }, &after)?;
            }
            after.extend(self.state(holder).last);
        }
        self.add_operation(member, Operation::Expose { address }, &after).map(drop)
    }
}

fn admits(firewall: &Firewall, member: &Member, link: &Link) -> bool {
    let placement = member.placement;
    link.channels.iter().all(|channel| {
        let admitted = firewall.importers.get(channel).and_then(|it| it.get(&placement.role));
        admitted.is_some_and(|addresses| addresses.contains(&placement.address))
    })
}
