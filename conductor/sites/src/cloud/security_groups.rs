//! Implements each role's firewall as a security group.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ancor_compiler::target::Placement;
use ipnet::Ipv4Net;

use super::{CloudProvider, Group, Outcome, Rule, ensure};
use crate::layout::SiteFirewall;

const ANYONE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0);

impl CloudProvider {
    pub(super) async fn rules_of(&self, role: &SiteFirewall) -> Outcome<BTreeSet<Rule>> {
        let SiteFirewall { network, firewall, .. } = role;
        let mut rules = BTreeSet::new();
        for (channel, ports) in &role.ports {
            let ranges = firewall.ranges.get(channel).into_iter().flatten().copied();
            let sources = match firewall.public.contains(channel) {
                true => vec![ANYONE],
                false => firewall.sources(channel).map(Ipv4Net::from).chain(ranges).collect(),
            };
            let (protocol, range) = (ports.protocol(), ports.first()..=ports.last());
            rules.extend(sources.into_iter().map(|source| allow(protocol, &range, source)));
        }
        for rule in &self.options.extra_rules {
            if rule.roles.is_empty() || rule.roles.iter().any(|it| it == role.role.as_str()) {
                rules.extend(rule.from.iter().map(|it| allow(rule.protocol, &rule.ports, *it)));
            }
        }
        if role.logs_in && self.has_own_jump() {
            let addresses = self.addresses_of_jump(*network).await?;
            rules.extend(addresses.into_iter().flat_map(|it| ssh_from(&[], it.into())));
        } else if role.logs_in {
            let subnet = self.capabilities().await?.existing.as_ref().map_or(*network, |it| it.0);
            let jump = self.options.ssh.jump.as_ref().and_then(|it| it.host.parse().ok());
            let jump = jump.filter(|it: &Ipv4Addr| subnet.contains(it));
            rules.extend(ssh_from(&self.options.ssh.from, jump.map_or(subnet, Ipv4Net::from)));
        }
        Ok(rules)
    }

    pub(super) fn rules_of_jump(&self) -> BTreeSet<Rule> {
        ssh_from(&self.options.ssh.from, ANYONE)
    }

    /// Returns a group's id, and creates the group if needed. With `rules`, also sets its rules.
    pub(super) async fn group(&self, name: &str, rules: Option<BTreeSet<Rule>>) -> Outcome<String> {
        let mut known = self.groups.lock().await;
        if let Some((id, _)) = known.get(name).filter(|it| rules.is_none() || it.1 == rules) {
            return Ok(id.clone());
        }
        known.remove(name);
        let find = || async { Ok(self.cloud.groups(Some(name)).await?.into_iter().next()) };
        let group = ensure(find, || self.cloud.create_group(name)).await?;
        if let Some(rules) = &rules {
            self.set_rules(&group, rules).await?;
        }
        known.insert(name.into(), (group.id.clone(), rules));
        Ok(group.id)
    }

    /// Adds rules before removing any, so that no permitted client is refused in between.
    async fn set_rules(&self, group: &Group, rules: &BTreeSet<Rule>) -> Outcome<()> {
        let (missing, extra) = differences(group, rules);
        if !missing.is_empty() {
            self.cloud.add_rules(group, &missing).await?;
        }
        if !extra.is_empty() {
            let ids: Vec<_> = extra.iter().map(|(_, id)| id.as_str()).collect();
            self.cloud.remove_rules(group, &ids).await?;
        }
        Ok(())
    }

    /// Sets the members' groups, which change when a role is renamed or a replica is promoted.
    pub(super) async fn assign_groups(
        &self,
        members: &[Placement],
        groups: &BTreeSet<String>,
    ) -> Outcome<()> {
        let only = if let [one] = members { Some(one.name.as_str()) } else { None };
        let names: BTreeSet<_> = members.iter().map(|it| &it.name).collect();
        for server in self.cloud.servers(only).await? {
            if names.contains(&server.name) && server.port.is_some() && server.groups != *groups {
                self.cloud.set_groups(&server, groups).await?;
            }
        }
        Ok(())
    }
}

fn allow(protocol: impl ToString, ports: &RangeInclusive<u16>, source: Ipv4Net) -> Rule {
    let (from, to) = ((*ports.start()).into(), (*ports.end()).into());
    Rule { protocol: protocol.to_string(), from, to, source: source.to_string() }
}

fn ssh_from(declared: &[Ipv4Net], default: Ipv4Net) -> BTreeSet<Rule> {
    let sources = declared.iter().copied().chain(declared.is_empty().then_some(default));
    sources.map(|source| allow("tcp", &(22..=22), source)).collect()
}

/// Returns the rules that a group lacks, and the rules that it should not have.
pub(super) fn differences<'a>(
    group: &'a Group,
    rules: &BTreeSet<Rule>,
) -> (Vec<Rule>, Vec<&'a (Rule, String)>) {
    let has: BTreeSet<_> = group.rules.iter().map(|it| &it.0).collect();
    let missing = rules.iter().filter(|it| !has.contains(it)).cloned().collect();
    (missing, group.rules.iter().filter(|it| !rules.contains(&it.0)).collect())
}
