//! Describes to a provider the part of an environment that is at its site.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ancor_compiler::blueprint::Build;
use ancor_compiler::name::{ChannelName, RoleName, SiteName, VolumeId};
use ancor_compiler::system::{Firewall, Instance, Phase, SystemModel, Volume};
use ancor_compiler::target::{Placement, Ports, Purpose, Target};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone)]
pub struct Layout {
    pub site: SiteName,
    /// Whether the network has been created, or may have been.
    pub has_network: bool,
    pub network: Option<Ipv4Net>,
    /// One entry for each machine, even while a promotion puts two instances on it.
    pub instances: Vec<SiteInstance>,
    pub site_firewalls: BTreeMap<RoleName, SiteFirewall>,
    pub volumes: BTreeMap<VolumeId, Volume>,
    /// The planned addresses that need a floating IP.
    pub floating_ips: BTreeSet<Ipv4Addr>,
    /// Whether the current change continues without instances that cannot be reached.
    pub is_forced: bool,
    pub is_teardown: bool,
}

#[derive(Clone)]
pub struct SiteInstance {
    pub placement: Placement,
    pub build: Arc<Build>,
    pub phase: Phase,
    /// The public address that is, or may be, routed to the instance.
    pub exposure: Option<Ipv4Addr>,
    /// Whether its firewall and public address are in a known state, with no change in flight.
    pub is_settled: bool,
}

/// An instance to create.
#[derive(Clone)]
pub struct Machine {
    pub placement: Placement,
    pub build: Arc<Build>,
    pub site_firewall: SiteFirewall,
    /// The instance's role, or for a replica its master's role. Anti-affinity keeps the instances
    /// of one family apart.
    pub family: RoleName,
    pub has_floating_ip: bool,
    /// The volumes that may hold data, because an instance has become ready with them.
    pub used_volumes: BTreeSet<VolumeId>,
}

/// A role's firewall at one site.
#[derive(Clone, Debug)]
pub struct SiteFirewall {
    pub role: RoleName,
    pub network: Ipv4Net,
    /// The rules, with source addresses as they appear at this site.
    pub firewall: Firewall,
    /// Every port of the role's instances. Only clouds need this, as their rules are per role.
    pub ports: Vec<(ChannelName, Ports)>,
    /// Whether ancor logs in to any of the role's cloud instances.
    pub logs_in: bool,
}

/// A difference between what exists at a site and what ancor has recorded.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Drift {
    pub site: SiteName,
    pub kind: DriftKind,
    /// An instance, a role, a volume, or the site's own name for a resource.
    pub subject: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DriftKind {
    Missing,
    Stopped,
    Unreachable,
    Rules,
    Detached,
    Stray,
    /// An instance's service has exited, or fails its check.
    Failed,
    /// An instance was created with another image or profile than its site's settings now name.
    Outdated,
    /// A server is changing state, or its cloud does not know its state. It may recover
    /// automatically.
    Transient,
    /// A Puppet or Ansible run would change a resource of an instance.
    Resource,
}

impl SiteFirewall {
    /// `members` are the role's instances at the site.
    pub fn new<'a>(
        model: &SystemModel,
        target: &Target,
        (role, site): (&RoleName, &SiteName),
        firewall: Firewall,
        members: impl Iterator<Item = &'a Instance>,
    ) -> Self {
        let firewall = model.as_seen_at(site, &target.limits, firewall);
        let network =
            model.networks.get(site).map(|it| it.value).or(target.networks.get(site).copied());
        let (mut ports, mut logs_in) = (Vec::new(), false);
        for member in members.filter(|it| it.placement.flavor.is_some()) {
            logs_in |= !model.build_of(member).method.is_immutable();
            for (channel, range) in &member.placement.ports {
                let port = (channel.clone(), *range);
                if !ports.contains(&port) {
                    ports.push(port);
                }
            }
        }
        Self { role: role.clone(), network: network.unwrap_or_default(), firewall, ports, logs_in }
    }

    /// Returns the combined rules for a machine that has several roles.
    pub fn union(site_firewalls: &[SiteFirewall]) -> Firewall {
        site_firewalls.iter().fold(Firewall::default(), |all, it| all.union(&it.firewall))
    }
}

impl Layout {
    /// `model` must already have adopted `target`.
    pub fn of(model: &SystemModel, target: &Target, site: &SiteName) -> Self {
        let (mut instances, mut site_firewalls) = (Vec::new(), BTreeMap::new());
        for (role, mut members) in model.by_role() {
            members.retain(|it| it.placement.site == *site && !it.is_superseded());
            let known = model.firewalls.get(role);
            for &it in &members {
                let peer = model.promotion_peer(it);
                if peer.is_none_or(|peer| peer.precedence() < it.precedence()) {
                    instances.push(SiteInstance {
                        placement: it.placement.clone(),
                        build: model.build_of(it).clone(),
                        phase: it.phase,
                        exposure: it.exposure.as_ref().map(|it| it.value),
                        is_settled: peer.is_none()
                            && known.is_none_or(|it| it.settled)
                            && it.exposure.as_ref().is_none_or(|it| it.settled),
                    });
                }
            }
            if !members.is_empty() {
                let firewall = known.map(|it| it.value.clone()).unwrap_or_default();
                let members = members.into_iter();
                let firewall = SiteFirewall::new(model, target, (role, site), firewall, members);
                site_firewalls.insert(role.clone(), firewall);
            }
        }
        let created = model.networks.get(site);
        let volumes = model.volumes.iter().filter(|it| it.1.site == *site);
        let floating_ips = model.needed_floating_ips(target).into_iter();
        Self {
            site: site.clone(),
            is_forced: false,
            is_teardown: target.purpose == Purpose::Teardown,
            has_network: created.is_some(),
            network: created.map(|it| it.value).or(target.networks.get(site).copied()),
            instances,
            site_firewalls,
            volumes: volumes.map(|(id, it)| (id.clone(), it.clone())).collect(),
            floating_ips: floating_ips.filter(|it| it.1.site == *site).map(|it| it.0).collect(),
        }
    }

    /// The instances that must be running.
    pub fn running(&self) -> impl Iterator<Item = &SiteInstance> {
        self.instances.iter().filter(|it| match it.build.method.is_immutable() {
            true => (Phase::Started..Phase::Stopping).contains(&it.phase),
            false => (Phase::Created..Phase::Destroying).contains(&it.phase),
        })
    }

    pub fn has_instance(&self, name: &str) -> bool {
        self.instances.iter().any(|it| it.placement.name == name)
    }

    pub fn drift(&self, kind: DriftKind, subject: impl ToString, detail: impl ToString) -> Drift {
        let (subject, detail) = (subject.to_string(), detail.to_string());
        Drift { site: self.site.clone(), kind, subject, detail }
    }

    /// Compares the volumes found at a site with the layout's, and reports missing and stray ones.
    pub fn compare_volumes(&self, found: &BTreeSet<&str>) -> Vec<Drift> {
        let missing = self.volumes.keys().filter(|id| !found.contains(id.as_str()));
        // A volume may not exist yet if an instance that uses it is still to be created.
        let planned = self.instances.iter().filter(|it| it.phase < Phase::Created);
        let pending: Vec<_> = planned.flat_map(|it| it.placement.volumes.values()).collect();
        let missing = missing.filter(|id| pending.iter().all(|it| it.id != **id));
        let missing = missing.map(|id| self.drift(DriftKind::Missing, id, "the volume is gone"));
        let stray = found.iter().filter(|id| !self.volumes.contains_key(**id));
        let detail = "a volume that the environment does not have";
        missing.chain(stray.map(|id| self.drift(DriftKind::Stray, id, detail))).collect()
    }
}
