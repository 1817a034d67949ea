//! The target: every name, address, port and firewall rule that should exist after a change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::backup::Restore;
use crate::blueprint::{Blueprint, RoleConfig};
use crate::constraint::{Constraint, Term};
use crate::fault::Faults;
use crate::firewall::Firewall;
use crate::name::{ChannelName, Digest, InstanceId, RoleName, SiteName, VolumeId};
use crate::requirement::{Needs, Protocol};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub purpose: Purpose,
    pub blueprint: Blueprint,
    /// Counts that were set by scaling. These roles no longer follow their `min`.
    pub scaled: BTreeMap<RoleName, u32>,
    /// The roles that this change renames, from old name to new name.
    pub renames: BTreeMap<RoleName, RoleName>,
    /// Each role's earlier names. A spec that returns to an earlier name keeps the instances.
    pub former_names: BTreeMap<RoleName, BTreeSet<RoleName>>,
    /// Sites that share a network have the same range.
    pub networks: BTreeMap<SiteName, Ipv4Net>,
    /// Sorted by role and index, which `instances_of` relies on.
    pub instances: Vec<Placement>,
    /// Replicas that are created only to be promoted, because no existing replica qualifies.
    #[serde(rename = "stand_ins", default, skip_serializing_if = "Vec::is_empty")]
    pub temporary_replicas: Vec<Placement>,
    /// Failed instances that keep their index and count towards their role. No member list names
    /// them, no firewall admits them and no step acts on them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withdrawn: Vec<Placement>,
    /// Instances that leave all member lists and stop, for a reboot of their host or a restore. They
    /// keep their index, their files and their volumes, and the next plan starts them again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub suspended: Vec<Placement>,
    /// Faults to apply to the model before the first step.
    #[serde(default, skip_serializing_if = "Faults::is_empty")]
    pub faults: Faults,
    /// The instances that must restart, even if their data stays the same.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub restarts: BTreeSet<InstanceId>,
    /// The instances that must be configured again, even if their data stays the same.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub reruns: BTreeSet<InstanceId>,
    /// The instances that get a backup step: when they stop, or before a backup is loaded into them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub backups: BTreeSet<InstanceId>,
    /// The backups to load, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restores: Vec<Restore>,
    /// A role that admits no connections has no entry.
    pub firewalls: BTreeMap<RoleName, Firewall>,
    pub limits: Limits,
    /// The phases that come before the blueprint's own configurations, if credentials are replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<PhaseConfigs>,
}

/// The configurations of the roles that differ from the blueprint in one phase of a rotation.
pub type PhaseConfigs = BTreeMap<RoleName, Arc<RoleConfig>>;

/// The limits that every step of a plan must respect.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub constraints: Vec<Constraint>,
    /// The most instances that this environment may have at each site.
    pub capacity: BTreeMap<SiteName, u32>,
    /// Each role's count in the last change that finished.
    pub committed: BTreeMap<RoleName, u32>,
    /// The indexes that a stable role's cluster counts as members, even if no instance has them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub members: BTreeMap<RoleName, BTreeSet<u32>>,
    /// Sites with the same value here can connect to each other directly.
    pub reach: BTreeMap<SiteName, String>,
    /// Routes between sites that differ in `reach`, by source site and then destination site.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub routes: BTreeMap<SiteName, BTreeMap<SiteName, Route>>,
    /// The hosts on which the change creates instances, at sites that share their hosts.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hosts: BTreeMap<Ipv4Addr, HostRoom>,
}

/// What a host offers to one environment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostRoom {
    /// The host's resources, less the `needs` of other environments. An unset one has no limit.
    pub left: Needs,
    /// The ports of other environments' instances, and of the host's own services.
    pub taken_ports: Vec<Ports>,
    /// The number of instances and volumes that other environments have on the host.
    pub others: u32,
}

/// How the instances of one site connect to those of another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub source: Source,
    /// Whether importers connect to the member's floating IP instead of its own address.
    #[serde(rename = "to_outer")]
    pub to_floating_ip: bool,
}

/// The source address that a member sees on an importer's connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    #[default]
    Own,
    /// The importer's floating IP.
    #[serde(rename = "outer")]
    FloatingIp,
    /// One address that the importer's whole site shares.
    Nat(Ipv4Addr),
}

/// Placeholders for floating IPs, which are unknown until the cloud allocates them. A target holds
/// an address from this reserved range, and `SystemModel::real_address` translates it.
pub const PLACEHOLDER_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(240, 0, 0, 0), 5);

/// Formats a public address for display, without showing a placeholder.
pub fn public_name(address: Ipv4Addr) -> String {
    if PLACEHOLDER_RANGE.contains(&address) {
        "a floating address".into()
    } else {
        address.to_string()
    }
}

/// The kind of request that led to a change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Spec,
    Scale,
    Replace,
    Rollback,
    Repair,
    Rotate,
    RotateSecrets,
    Restart,
    Converge,
    Backup,
    Restore,
    Teardown,
}

/// The identity and location that lowering chooses for an instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub id: InstanceId,
    /// A valid host name, or an external member's certname. Never parse it: roles can be renamed.
    pub name: String,
    pub role: RoleName,
    /// Starts at 1. A replacement inherits the index.
    pub index: u32,
    pub site: SiteName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flavor: Option<String>,
    pub address: Ipv4Addr,
    /// Whether `address` belongs to a host in a pool. A replacement may take over that host.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pooled: bool,
    /// Whether other instances may run on that host too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shares_host: bool,
    /// The instance on the same host whose room or ports this one needs. That one leaves first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub takes_over: Option<InstanceId>,
    /// Whether a replacement takes over this instance's name, address and ports.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stable: bool,
    /// May be a placeholder from [`PLACEHOLDER_RANGE`].
    pub public_address: Option<Ipv4Addr>,
    pub ports: BTreeMap<ChannelName, Ports>,
    /// For an image, the port in the container to which each channel with a `container_port` leads.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub container_ports: BTreeMap<ChannelName, u16>,
    pub build: Digest,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub volumes: BTreeMap<String, Mount>,
    /// Where the service finds its certificate, if its role has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls_folder: Option<String>,
    /// The replica that this instance is promoted from. Both share one machine, name and address,
    /// and both stay in the model until no importer lists the replica.
    #[serde(rename = "origin", default, skip_serializing_if = "Option::is_none")]
    pub promoted_from: Option<InstanceId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub id: VolumeId,
    /// The path on the instance's machine. An image sees the volume at the path in its build.
    pub path: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_shared: bool,
}

/// The port, or the range of ports, of one channel on an instance, as it appears in instance data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Ports {
    Single { port: u16, protocol: Protocol },
    Range { from_port: u16, to_port: u16, protocol: Protocol },
}

impl Target {
    pub fn teardown() -> Self {
        Self { purpose: Purpose::Teardown, ..Self::default() }
    }

    /// The configuration of a role at the end of the first phase, or of a change without phases.
    pub fn first_config<'a>(&'a self, role: &RoleName) -> Option<&'a RoleConfig> {
        self.config_after(0, role)
    }

    /// The configuration of a role at the end of the phase with this index.
    pub(crate) fn config_after<'a>(
        &'a self,
        nth: usize,
        role: &RoleName,
    ) -> Option<&'a RoleConfig> {
        let early = self.phases.get(nth).and_then(|it| it.get(role));
        Some(early.or(self.blueprint.roles.get(role).map(|it| &it.role_config))?)
    }

    /// The configurations of the blueprint and of every phase.
    pub fn role_configs(&self) -> impl Iterator<Item = &Arc<RoleConfig>> {
        let last = self.blueprint.roles.values().map(|it| &it.role_config);
        last.chain(self.phases.iter().flat_map(BTreeMap::values))
    }

    /// The target of one phase. The first does all the other work, and the later ones reconfigure.
    pub(crate) fn in_phase(&self, nth: usize) -> Target {
        let mut target = Target { phases: Vec::new(), ..self.clone() };
        for (name, config) in self.phases.get(nth).into_iter().flatten() {
            target
                .blueprint
                .roles
                .entry(name.clone())
                .and_modify(|it| it.role_config = config.clone());
        }
        if nth > 0 {
            (target.renames, target.faults, target.temporary_replicas) = Default::default();
            (target.restarts, target.reruns, target.backups) = Default::default();
        }
        target
    }

    /// The firewalls that admit exactly the importers among `instances`.
    pub(crate) fn least_firewalls(&self) -> BTreeMap<RoleName, Firewall> {
        let mut firewalls: BTreeMap<RoleName, Firewall> = BTreeMap::new();
        for (name, role) in &self.blueprint.roles {
            let addresses: BTreeSet<_> =
                self.instances_of(name).iter().map(|it| it.address).collect();
            if addresses.is_empty() {
                continue;
            }
            for (channel, range) in role.openings() {
                firewalls.entry(name.clone()).or_default().open(channel, range);
            }
            let imports =
                role.role_config.imports.iter().map(|(exporter, link)| (exporter, &link.channels));
            for (exporter, channels) in imports.chain(&role.observes) {
                let admitted = &mut firewalls.entry(exporter.clone()).or_default().importers;
                for channel in channels {
                    let importers = admitted.entry(channel.clone()).or_default();
                    importers.insert(name.clone(), addresses.clone());
                }
            }
        }
        firewalls
    }

    /// The target's instances, including the withdrawn and the suspended ones.
    pub fn all(&self) -> impl Iterator<Item = &Placement> {
        self.instances.iter().chain(&self.withdrawn).chain(&self.suspended)
    }

    pub fn count_of(&self, role: &RoleName) -> usize {
        let out_of_service = self.withdrawn.iter().chain(&self.suspended);
        self.instances_of(role).len() + out_of_service.filter(|it| it.role == *role).count()
    }

    pub fn is_suspended(&self, id: &InstanceId) -> bool {
        self.suspended.iter().any(|it| it.id == *id)
    }

    /// Sets a site's capacity, less what the withdrawn instances occupy.
    pub fn set_capacity(&mut self, site: &SiteName, capacity: u32) {
        let withdrawn = self.withdrawn.iter().filter(|it| it.site == *site).count() as u32;
        self.limits.capacity.insert(site.clone(), capacity.saturating_sub(withdrawn));
    }

    pub fn instances_of(&self, role: &RoleName) -> &[Placement] {
        let rest = &self.instances[self.instances.partition_point(|it| it.role < *role)..];
        &rest[..rest.partition_point(|it| it.role == *role)]
    }
}

/// A resource that only one instance can hold at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ExclusiveResource<'a> {
    Volume(&'a VolumeId),
    /// A pool's host, or an address. A replacement takes it over if no other is free.
    Host(Ipv4Addr),
    /// The part of a pool's host that the instance with this id was given.
    Room(&'a InstanceId),
}

impl Placement {
    pub fn exclusive_resources(&self) -> impl Iterator<Item = ExclusiveResource<'_>> {
        let volumes = self.volumes.values().filter(|it| !it.is_shared);
        // A promoted instance shares its replica's address, and an external member its host's.
        let is_own = self.promoted_from.is_none() && !self.site.is_external();
        let holds_address = !self.shares_host && (self.is_pooled || self.is_stable || is_own);
        let rooms = self.is_pooled.then(|| self.machine()).into_iter().chain(&self.takes_over);
        (volumes.map(|it| ExclusiveResource::Volume(&it.id)))
            .chain(holds_address.then_some(ExclusiveResource::Host(self.address)))
            .chain(rooms.map(ExclusiveResource::Room))
    }

    /// The ports on which the service itself listens. Only an image's can differ from `ports`.
    pub fn listening_ports(&self) -> impl Iterator<Item = (&ChannelName, Ports)> {
        self.ports.iter().map(|(channel, &ports)| match self.container_ports.get(channel) {
            Some(&port) => (channel, Ports::Single { port, protocol: ports.protocol() }),
            None => (channel, ports),
        })
    }

    /// The id under which the provider created this instance's machine.
    pub fn machine(&self) -> &InstanceId {
        self.promoted_from.as_ref().unwrap_or(&self.id)
    }
}

impl Term {
    /// Whether an instance matches this term's role and site.
    pub fn counts(&self, placement: &Placement) -> bool {
        self.role.as_ref().is_none_or(|role| *role == placement.role)
            && self.site.as_ref().is_none_or(|site| *site == placement.site)
    }
}

impl Limits {
    /// A route to or from an external host is assumed to exist, since ancor does not manage it.
    pub fn route(&self, from: &SiteName, to: &SiteName) -> Option<Route> {
        match from.is_external() || to.is_external() || self.reach.get(from) == self.reach.get(to) {
            true => Some(Route::default()),
            false => self.routes.get(from)?.get(to).copied(),
        }
    }

    pub fn connects(&self, from: &SiteName, to: &SiteName) -> bool {
        self.route(from, to).is_some()
    }
}

impl Ports {
    pub fn first(self) -> u16 {
        let (Ports::Single { port, .. } | Ports::Range { from_port: port, .. }) = self;
        port
    }

    pub fn last(self) -> u16 {
        let (Ports::Single { port, .. } | Ports::Range { to_port: port, .. }) = self;
        port
    }

    pub fn overlaps(self, other: Ports) -> bool {
        self.protocol() == other.protocol()
            && self.first() <= other.last()
            && other.first() <= self.last()
    }

    pub fn protocol(self) -> Protocol {
        let (Ports::Single { protocol, .. } | Ports::Range { protocol, .. }) = self;
        protocol
    }
}

impl std::fmt::Display for Ports {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Ports::Single { port, .. } => write!(f, "{port}"),
            Ports::Range { from_port, to_port, .. } => write!(f, "{from_port}-{to_port}"),
        }
    }
}
