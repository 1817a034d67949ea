//! The facts about a site that lowering needs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::name::SiteName;
use crate::requirement::Needs;
use crate::system::{Phase, SystemModel};
use crate::target::{HostRoom, Placement, Target};

pub type Sites = BTreeMap<SiteName, SiteFacts>;

#[derive(Clone, Debug)]
pub struct SiteFacts {
    /// The range from which an environment's network is taken.
    pub pool: Ipv4Net,
    /// Whether `pool` is itself an existing network.
    pub is_existing: bool,
    /// The fewest host bits of a new network, provided that `pool` can hold several such networks.
    pub network_bits: u8,
    /// The ranges that others use or, in an existing network, the addresses that they use.
    pub taken: Vec<Ipv4Net>,
    pub busy_ports: BTreeSet<u16>,
    /// The folder that holds the volumes, if the site cannot mount them at the paths in the spec.
    pub volume_folder: Option<String>,
    /// The same, only for an instance that runs an image.
    pub image_volume_folder: Option<String>,
    /// The same, only for any other instance that shares its host.
    pub shared_host_volume_folder: Option<String>,
    /// The folder that has a root folder for each instance, unless each has a file system of its own.
    pub instance_folder: Option<String>,
    /// Sites with the same value here can connect to each other directly.
    pub reach: String,
    /// Whether sites with the same `reach` must also share one network in order to connect.
    pub shares_network: bool,
    /// The other sites whose private addresses this site's instances can connect to.
    pub reaches: BTreeSet<SiteName>,
    pub internet_access: InternetAccess,
    pub machine_source: MachineSource,
    /// On a cloud, the requirements of the image for each `os`.
    pub images: BTreeMap<String, ImageNeeds>,
    /// How many instances fit at the site, besides those of other environments.
    pub capacity: Option<u32>,
    /// Whether the site did not answer, so these facts were reconstructed from the last target.
    pub is_remembered: bool,
}

/// How a site's instances connect to the outside, and whether the outside can connect to them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InternetAccess {
    Closed,
    /// Outgoing connections come from one address. There are no incoming connections.
    Nat(Ipv4Addr),
    /// Like `Nat`, for a site within one machine. The address also applies to sites it `reaches`.
    Machine(Ipv4Addr),
    /// The instances' own addresses are globally routable.
    Global,
    /// Each instance can get a floating IP.
    Floating,
}

/// Where a site's machines come from.
#[derive(Clone, Debug)]
pub enum MachineSource {
    /// The site creates a machine at any address, and has no flavors.
    OnDemand,
    Cloud {
        flavors: Vec<Flavor>,
        zones: Vec<Zone>,
    },
    /// The hosts that the environment may use. `left_out` explains the others in errors.
    Pool {
        /// Whether a host may run several instances, also of other environments.
        is_shared: bool,
        hosts: Vec<PoolHost>,
        left_out: String,
    },
}

#[derive(Clone, Debug)]
pub struct Flavor {
    pub name: String,
    pub has: Needs,
    /// The CPU architecture, if the cloud reports it.
    pub architecture: Option<String>,
}

/// What an image requires of the flavor that it boots on.
#[derive(Clone, Debug, Default)]
pub struct ImageNeeds {
    pub least: Needs,
    /// Empty if the cloud does not report them, in which case any flavor is accepted.
    pub architectures: BTreeSet<String>,
}

#[derive(Clone, Debug)]
pub struct Zone {
    pub name: String,
    pub range: ZoneRange,
    /// A subnet that cannot have public addresses. Roles that are not public are placed there.
    pub private_range: Option<ZoneRange>,
}

/// The addresses that an instance in a zone can have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ZoneRange {
    Whole,
    /// One of eight equal parts of the environment's network.
    Eighth(usize),
    Fixed(Ipv4Net),
}

#[derive(Clone, Debug)]
pub struct PoolHost {
    pub address: Ipv4Addr,
    pub public_address: Ipv4Addr,
    pub zone: Option<String>,
    pub has: Needs,
    pub labels: BTreeMap<String, String>,
    /// Whether the host must get no new instance.
    pub is_drained: bool,
    pub room: HostRoom,
}

impl PoolHost {
    /// A host on which nothing runs.
    pub fn new(address: Ipv4Addr, has: Needs) -> Self {
        let (labels, room) = (BTreeMap::new(), HostRoom { left: has, ..HostRoom::default() });
        Self { address, public_address: address, zone: None, has, labels, is_drained: false, room }
    }
}

/// The room on each shared host where the target has an instance that is yet to be created.
pub fn host_rooms(
    model: &SystemModel,
    target: &Target,
    sites: &Sites,
) -> BTreeMap<Ipv4Addr, HostRoom> {
    let offered = sites.values().flat_map(|site| match &site.machine_source {
        MachineSource::Pool { is_shared: true, hosts, .. } => &hosts[..],
        _ => &[],
    });
    let mut offered = offered.filter(|it| !it.is_drained).peekable();
    let is_new = |it: &&Placement| {
        it.is_pooled && model.instances.get(&it.id).is_none_or(|it| it.phase == Phase::Planned)
    };
    let has_hosts = offered.peek().is_some();
    let all = target.instances.iter().chain(&target.temporary_replicas).take_while(|_| has_hosts);
    let used: BTreeSet<_> = all.filter(is_new).map(|it| it.address).collect();
    offered
        .filter(|it| used.contains(&it.address))
        .map(|it| (it.address, it.room.clone()))
        .collect()
}

impl SiteFacts {
    /// A site that takes its network from `pool`, and reaches only sites with the same `reach`.
    pub fn new(pool: Ipv4Net, network_bits: u8, reach: String) -> Self {
        Self {
            pool,
            is_existing: false,
            network_bits,
            taken: Vec::new(),
            busy_ports: BTreeSet::new(),
            volume_folder: None,
            image_volume_folder: None,
            shared_host_volume_folder: None,
            instance_folder: None,
            reach,
            shares_network: false,
            reaches: BTreeSet::new(),
            internet_access: InternetAccess::Closed,
            machine_source: MachineSource::OnDemand,
            images: BTreeMap::new(),
            capacity: None,
            is_remembered: false,
        }
    }

    /// Reconstructs enough facts from a target to keep a site's instances, but not to create any.
    /// Returns `None` if the target does not use the site.
    pub fn remembered(target: &Target, site: &SiteName) -> Option<Self> {
        let (network, reach) = (target.networks.get(site)?, target.limits.reach.get(site)?);
        let machine_source = match target.all().find(|it| it.site == *site) {
            Some(it) if it.is_pooled => {
                MachineSource::Pool { is_shared: false, hosts: Vec::new(), left_out: String::new() }
            }
            Some(it) if it.flavor.is_some() => {
                MachineSource::Cloud { flavors: Vec::new(), zones: Vec::new() }
            }
            _ => MachineSource::OnDemand,
        };
        Some(Self { machine_source, is_remembered: true, ..Self::new(*network, 0, reach.clone()) })
    }

    /// Dummy sites for commands that have no state. They share a network so large that adding a
    /// role to a spec almost never changes another role's addresses.
    pub fn stateless<'a>(names: impl IntoIterator<Item = &'a SiteName>) -> Sites {
        let pool = Ipv4Net::new_assert([10, 0, 0, 0].into(), 8);
        let facts = Self { shares_network: true, ..Self::new(pool, 24, String::new()) };
        names.into_iter().map(|name| (name.clone(), facts.clone())).collect()
    }

    /// The part of an environment's network that new instances get addresses from. In an existing
    /// network, the site's range may have been narrowed since the environment was created.
    pub(super) fn range_within(&self, network: Ipv4Net) -> Ipv4Net {
        if self.is_existing && network.contains(&self.pool) { self.pool } else { network }
    }

    /// Whether an address is in a subnet that cannot have public addresses.
    pub fn is_private(zones: &[Zone], network: Ipv4Net, address: Ipv4Addr) -> bool {
        let mut ranges = zones.iter().filter_map(|it| it.private_range);
        ranges.any(|it| it.within(network).contains(&address))
    }

    pub(super) fn zone_names(&self) -> Vec<&String> {
        match &self.machine_source {
            MachineSource::OnDemand => Vec::new(),
            MachineSource::Cloud { zones, .. } => zones.iter().map(|it| &it.name).collect(),
            MachineSource::Pool { hosts, .. } => {
                BTreeSet::from_iter(hosts.iter().flat_map(|it| &it.zone)).into_iter().collect()
            }
        }
    }
}

impl Zone {
    pub fn new(name: String, range: ZoneRange) -> Self {
        Self { name, range, private_range: None }
    }
}

impl fmt::Display for ImageNeeds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let architectures = Vec::from_iter(self.architectures.iter().cloned()).join(" or ");
        let least = if self.least.is_empty() { String::new() } else { self.least.to_string() };
        let and = if architectures.is_empty() || least.is_empty() { "" } else { " and " };
        write!(f, "{architectures}{and}{least}")
    }
}

impl Flavor {
    /// The site's own order breaks ties. A flavor without a disk comes after one with a disk.
    pub fn smallest<'a>(flavors: &'a [Self], needs: Needs, image: &ImageNeeds) -> Option<&'a Self> {
        let boots = |it: &Self| {
            let is_built_for =
                |it| image.architectures.is_empty() || image.architectures.contains(it);
            image.least.are_met_by(it.has) && it.architecture.as_ref().is_none_or(is_built_for)
        };
        let fitting = flavors.iter().filter(|it| needs.are_met_by(it.has) && boots(it));
        fitting.min_by_key(|it| (it.has.cpu, it.has.memory, it.has.disk.is_none(), it.has.disk))
    }
}

impl ZoneRange {
    /// Restricts a fixed range to `allowed`, and returns whether any addresses remain.
    pub fn narrow_to(&mut self, allowed: Ipv4Net) -> bool {
        match self {
            Self::Fixed(range) if range.contains(&allowed) => *range = allowed,
            Self::Fixed(range) => return allowed.contains(&*range),
            _ => {}
        }
        true
    }

    pub fn within(self, network: Ipv4Net) -> Ipv4Net {
        match self {
            Self::Whole => network,
            Self::Fixed(range) => range,
            Self::Eighth(nth) => {
                let eighths = network.subnets(network.prefix_len() + 3).ok();
                eighths.and_then(|mut it| it.nth(nth)).unwrap_or(network)
            }
        }
    }
}
