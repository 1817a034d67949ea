//! The part of an environment that is at one site, as a provider is told of it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ancor_compiler::blueprint::Build;
use ancor_compiler::name::{ChannelName, RoleName, SiteName, VolumeId};
use ancor_compiler::requirement::Size;
use ancor_compiler::system::{Firewall, Instance, Phase, SystemModel, Volume};
use ancor_compiler::target::{Placement, Ports, Purpose, Target};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone)]
pub struct Layout {
    pub site: SiteName,
    /// Whether that has been made, or may have been.
    pub has_network: bool,
    pub network: Option<Ipv4Net>,
    /// One for each machine.
    pub instances: Vec<Standing>,
    pub walls: BTreeMap<RoleName, SiteFirewall>,
    pub volumes: BTreeMap<VolumeId, Volume>,
    /// The planned addresses that are to have an outer one.
    pub floating_ips: BTreeSet<Ipv4Addr>,
    /// Whether the change in hand goes on without instances that cannot be reached.
    pub is_forced: bool,
    pub is_teardown: bool,
}

/// An instance, and how far it is.
#[derive(Clone)]
pub struct Standing {
    pub placement: Placement,
    pub build: Arc<Build>,
    pub phase: Phase,
    /// The public address that leads to it, or may.
    pub exposure: Option<Ipv4Addr>,
    /// The other role on its machine, during a promotion.
    pub peer: Option<RoleName>,
    /// Whether no step has left its walls or its public address half changed.
    pub is_settled: bool,
}

/// An instance to create.
#[derive(Clone)]
pub struct Machine {
    pub placement: Placement,
    pub build: Arc<Build>,
    pub wall: SiteFirewall,
    /// Its role, or for a replica its master's. Anti-affinity keeps the instances of one family apart.
    pub family: RoleName,
    /// Whether it has an outer address.
    pub is_floating_ip: bool,
    /// Those of its volumes that an instance has been ready with.
    pub used_volumes: BTreeSet<VolumeId>,
}

/// A role's firewall at one site.
#[derive(Clone, Debug)]
pub struct SiteFirewall {
    pub role: RoleName,
    pub network: Ipv4Net,
    /// With the addresses that the site sees.
    pub firewall: Firewall,
    /// These two are only for a cloud, where the role's instances share their rules: the ports that any has,
    /// and whether ancor logs in to any.
    pub ports: Vec<(ChannelName, Ports)>,
    pub logs_in: bool,
}

/// One way in which a site is not as the model has it.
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
    /// An instance was made from another image, or with another profile, than its site names now.
    Outdated,
    /// A server is between two states, or in one that its cloud does not know. It may come back by itself.
    Transient,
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
        let mut wall = Self {
            role: role.clone(),
            network: network.unwrap_or_default(),
            firewall,
            ports: Vec::new(),
            logs_in: false,
        };
        for member in members.filter(|it| it.placement.flavor.is_some()) {
            wall.logs_in |= !model.build_of(member).method.is_immutable();
            for port in
                member.placement.ports.iter().map(|(channel, ports)| (channel.clone(), *ports))
            {
                if !wall.ports.contains(&port) {
                    wall.ports.push(port);
                }
            }
        }
        wall
    }

    /// What a machine behind these admits.
    pub fn union(walls: &[SiteFirewall]) -> Firewall {
        walls.iter().fold(Firewall::default(), |all, it| all.union(&it.firewall))
    }
}

impl Layout {
    /// `model` has adopted `target`.
    pub fn of(model: &SystemModel, target: &Target, site: &SiteName) -> Self {
        let (mut instances, mut walls) = (Vec::new(), BTreeMap::new());
        for (role, mut members) in model.by_role() {
            members.retain(|it| it.placement.site == *site && !it.is_superseded());
            let known = model.firewalls.get(role);
            for &it in &members {
                let peer = model.promotion_peer(it);
                if peer.is_none_or(|peer| peer.precedence() < it.precedence()) {
                    instances.push(Standing {
                        placement: it.placement.clone(),
                        build: model.build_of(it).clone(),
                        phase: it.phase,
                        exposure: it.exposure.as_ref().map(|it| it.value),
                        peer: peer.map(|it| it.placement.role.clone()),
                        is_settled: peer.is_none()
                            && known.is_none_or(|it| it.settled)
                            && it.exposure.as_ref().is_none_or(|it| it.settled),
                    });
                }
            }
            if !members.is_empty() {
                let firewall = known.map(|it| it.value.clone()).unwrap_or_default();
                walls.insert(
                    role.clone(),
                    SiteFirewall::new(model, target, (role, site), firewall, members.into_iter()),
                );
            }
        }
        let (created, volumes) =
            (model.networks.get(site), model.volumes.iter().filter(|it| it.1.site == *site));
        Self {
            site: site.clone(),
            is_forced: false,
            is_teardown: target.purpose == Purpose::Teardown,
            has_network: created.is_some(),
            network: created.map(|it| it.value).or(target.networks.get(site).copied()),
            instances,
            walls,
            volumes: volumes.map(|(id, it)| (id.clone(), it.clone())).collect(),
            floating_ips: model
                .needed_floating_ips(target)
                .into_iter()
                .filter(|it| it.1.site == *site)
                .map(|it| it.0)
                .collect(),
        }
    }

    /// The instances that must be running.
    pub fn running(&self) -> impl Iterator<Item = &Standing> {
        self.instances.iter().filter(|it| match it.build.method.is_immutable() {
            true => (Phase::Started..Phase::Stopping).contains(&it.phase),
            false => (Phase::Created..Phase::Destroying).contains(&it.phase),
        })
    }

    pub fn has_instance(&self, name: &str) -> bool {
        self.instances.iter().any(|it| it.placement.name == name)
    }

    /// Whether a volume's first instance is yet to be made, so that the volume may be too.
    pub fn is_volume_pending(&self, id: &VolumeId) -> bool {
        let holds = |it: &Standing| it.placement.volumes.values().any(|it| it.id == *id);
        self.instances.iter().any(|it| it.phase < Phase::Created && holds(it))
    }

    pub fn drift(&self, kind: DriftKind, subject: impl ToString, detail: impl ToString) -> Drift {
        Drift {
            site: self.site.clone(),
            kind,
            subject: subject.to_string(),
            detail: detail.to_string(),
        }
    }

    /// For the volumes that a site has: which of the layout's are not among them, and which are not its.
    pub fn compare_volumes(&self, found: &BTreeSet<&str>) -> Vec<Drift> {
        let missing = self
            .volumes
            .keys()
            .filter(|id| !found.contains(id.as_str()) && !self.is_volume_pending(id));
        let stray = found.iter().filter(|id| !self.volumes.contains_key(**id));
        (missing.map(|id| self.drift(DriftKind::Missing, id, "the volume is gone")))
            .chain(stray.map(|id| {
                self.drift(DriftKind::Stray, id, "a volume that the environment does not have")
            }))
            .collect()
    }
}

impl Machine {
    pub fn size_of(&self, key: &str) -> Size {
        self.build.options.sizes.get(key).copied().unwrap_or(Size(1))
    }
}
