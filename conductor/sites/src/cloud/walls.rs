//! A security group for each role.

use std::collections::BTreeSet;

use ancor_compiler::target::Placement;
use ipnet::Ipv4Net;

use super::{Fleet, Group, Outcome, Rule, ensure};
use crate::layout::SiteFirewall;

const ANYONE: &str = "0.0.0.0/0";

impl Fleet {
    pub(super) async fn rules_of(&self, wall: &SiteFirewall) -> Outcome<BTreeSet<Rule>> {
        let network = wall.network;
        let mut rules = BTreeSet::new();
        for (channel, ports) in &wall.ports {
            let sources: Vec<_> = match wall.firewall.public.contains(channel) {
                true => vec![ANYONE.into()],
                false => {
                    let ranges = wall.firewall.ranges.get(channel).into_iter().flatten().copied();
                    wall.firewall
                        .sources(channel)
                        .map(Ipv4Net::from)
                        .chain(ranges)
                        .map(|it| it.to_string())
                        .collect()
                }
            };
            let (protocol, from, to) =
                (ports.protocol().to_string(), ports.first().into(), ports.last().into());
            rules.extend(sources.into_iter().map(|source| Rule {
                protocol: protocol.clone(),
                from,
                to,
                source,
            }));
        }
        for rule in &self.options.extra_rules {
            if rule.roles.is_empty() || rule.roles.iter().any(|it| it == wall.role.as_str()) {
                rules.extend(rule.from.iter().map(|source| Rule {
                    protocol: rule.protocol.to_string(),
                    from: (*rule.ports.start()).into(),
                    to: (*rule.ports.end()).into(),
                    source: source.to_string(),
                }));
            }
        }
        if wall.logs_in {
            let own = self.offer().await?.existing.as_ref().map_or(network, |it| it.0);
            let named = self.options.ssh.jump.as_ref().and_then(|it| it.host.parse().ok());
            rules.extend(match self.has_own_jump() {
                true => {
                    let addresses = self.addresses_of_jump(network).await?;
                    addresses.into_iter().flat_map(|it| ssh_from(&[], it.into())).collect()
                }
                false => ssh_from(
                    &self.options.ssh.from,
                    named
                        .filter(|it| own.contains(it))
                        .map_or(own, |it: std::net::Ipv4Addr| it.into()),
                ),
            });
        }
        Ok(rules)
    }

    pub(super) fn rules_of_jump(&self) -> BTreeSet<Rule> {
        ssh_from(&self.options.ssh.from, Ipv4Net::default())
    }

    /// Makes a group if need be, and gives it exactly `rules` if there are any to give. Returns its id.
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

    /// It adds before it removes, so that nobody who is to be admitted is refused meanwhile.
    async fn set_rules(&self, group: &Group, rules: &BTreeSet<Rule>) -> Outcome<()> {
        let (missing, extra) = differences(group, rules);
        if !missing.is_empty() {
            self.cloud.add_rules(group, &missing).await?;
        }
        if !extra.is_empty() {
            self.cloud
                .remove_rules(group, &Vec::from_iter(extra.iter().map(|it| it.1.as_str())))
                .await?;
        }
        Ok(())
    }

    /// A rename or a promotion gives a server another role's group.
    pub(super) async fn put_behind(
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

fn ssh_from(declared: &[Ipv4Net], usual: Ipv4Net) -> BTreeSet<Rule> {
    let sources = declared.iter().copied().chain(declared.is_empty().then_some(usual));
    sources
        .map(|it| Rule { protocol: "tcp".into(), from: 22, to: 22, source: it.to_string() })
        .collect()
}

/// The rules that a group lacks, and those that it should not have.
pub(super) fn differences<'a>(
    group: &'a Group,
    rules: &BTreeSet<Rule>,
) -> (Vec<Rule>, Vec<&'a (Rule, String)>) {
    let has: BTreeSet<_> = group.rules.iter().map(|it| &it.0).collect();
    let missing = rules.iter().filter(|it| !has.contains(it)).cloned().collect();
    (missing, group.rules.iter().filter(|it| !rules.contains(&it.0)).collect())
}
