//! Lowering: blueprint + system model + intent -> target.
//!
//! Every name, address, port and firewall rule is fixed here, before anything is created. That is
//! why import cycles deploy.

mod address;
mod count;
mod placement;
pub(crate) mod ports;
mod seed;

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;

pub use seed::Seed;

use crate::blueprint::Blueprint;
use crate::name::{InstanceId, RoleName, SiteName};
use crate::system::{Firewall, SystemModel};
use crate::target::{Purpose, Target};

/// Where a change starts from.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub model: &'a SystemModel,
    /// The target of the last change that began, whether or not it finished.
    pub previous: Option<&'a Target>,
    pub seed: &'a Seed,
    /// Differs for every change that begins, so that no later instance repeats a name.
    pub revision: u64,
}

/// What the user wants besides the blueprint.
#[derive(Clone, Debug, PartialEq)]
pub enum Intent {
    /// The blueprint, with counts as they are.
    Apply,
    /// The previous target again.
    Resume,
    /// A role's count; `None` lets it follow `min` again.
    Scale(RoleName, Option<u32>),
    Remove(InstanceId),
    /// New instances in place of these.
    Replace(BTreeSet<InstanceId>),
    /// An earlier blueprint. Instances that still serve are kept over the ones meant to replace them.
    Rollback,
    Teardown,
}

/// What lowering needs to know about a site.
#[derive(Clone, Debug)]
pub struct SiteFacts {
    pub name: SiteName,
    /// Where an environment's network is taken from.
    pub pool: Ipv4Net,
    /// A new network has at least 2 to this power addresses, if the pool has room for several.
    pub network_bits: u8,
    /// Ranges that others use.
    pub taken: Vec<Ipv4Net>,
    /// Ports not to pick.
    pub busy_ports: BTreeSet<u16>,
    pub public_addresses: PublicAddresses,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PublicAddresses {
    /// A public instance is reached at its own address.
    Own,
    /// It gets a second address, which passes to its replacement.
    Floating,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LowerError {
    #[error("`{role}` cannot have {count} instances: its `min` is {min}. Lower `min` in the spec")]
    BelowMin { role: RoleName, count: u32, min: u32 },
    #[error("`{role}` cannot have {count} instances: its `max` is {max}. Raise `max` in the spec")]
    AboveMax { role: RoleName, count: u32, max: u32 },
    #[error("an environment holds at most {} instances", crate::requirement::MAX_INSTANCES)]
    TooMany,
    #[error(
        "`{importer}` needs `{role}`, which would have no instances. Scale `{role}` up or \
         `{importer}` to 0 first, or make the import weak"
    )]
    NeededRoleEmpty { role: RoleName, importer: RoleName },
    #[error("there is no role `{role}`; {help}")]
    UnknownRole { role: RoleName, help: String },
    #[error(
        "the site `{site}` has no free range in {pool} for {instances} instances. Give it a \
         larger `cidr` in ancor.yaml, or remove an environment"
    )]
    NoFreeRange { site: SiteName, pool: Ipv4Net, instances: usize },
    #[error(
        "the environment's network {cidr} is full, and a network cannot grow. Deploy this many \
         instances to a new environment"
    )]
    NetworkFull { cidr: Ipv4Net },
    #[error("the channels of `{role}` do not fit in the ports that can be picked")]
    NoPorts { role: RoleName },
}

impl SiteFacts {
    /// An imaginary site for commands that have no state. Its one network is so large that a role
    /// added to a spec almost never takes an address that another had.
    pub fn stateless() -> Self {
        Self {
            name: "default".into(),
            pool: Ipv4Net::new_assert([10, 0, 0, 0].into(), 8),
            network_bits: 24,
            taken: Vec::new(),
            busy_ports: BTreeSet::new(),
            public_addresses: PublicAddresses::Floating,
        }
    }
}

pub fn lower(
    blueprint: &Blueprint,
    origin: Origin,
    site: &SiteFacts,
    intent: &Intent,
) -> Result<Target, LowerError> {
    let purpose = match intent {
        Intent::Apply => Purpose::Spec,
        Intent::Resume => origin.previous.map_or(Purpose::Spec, |previous| previous.purpose),
        Intent::Scale(..) | Intent::Remove(_) => Purpose::Scale,
        Intent::Replace(_) => Purpose::Replace,
        Intent::Rollback => Purpose::Rollback,
        Intent::Teardown => Purpose::Teardown,
    };
    let scaled = count::scaled(blueprint, origin, intent)?;
    if purpose == Purpose::Teardown {
        return Ok(Target { scaled, ..Target::teardown() });
    }
    let counts = count::counts(blueprint, &scaled)?;
    let total = counts.values().map(|&count| count as usize).sum();
    let network = address::network(origin, site, total)?;
    let instances = placement::place(blueprint, &counts, origin, site, network, intent)?;
    let mut target = Target {
        purpose,
        blueprint: blueprint.clone(),
        scaled,
        networks: [(site.name.clone(), network)].into(),
        instances,
        firewalls: BTreeMap::new(),
    };
    target.firewalls = firewalls(&target);
    Ok(target)
}

fn firewalls(target: &Target) -> BTreeMap<RoleName, Firewall> {
    let mut firewalls: BTreeMap<RoleName, Firewall> = BTreeMap::new();
    for (name, role) in &target.blueprint.roles {
        let addresses: BTreeSet<_> =
            target.instances_of(name).iter().map(|it| it.address).collect();
        if addresses.is_empty() {
            continue;
        }
        if role.is_public && !role.build.exports.is_empty() {
            let public = role.build.exports.keys().cloned().collect();
            firewalls.entry(name.clone()).or_default().public = public;
        }
        for (exporter, link) in &role.wiring.imports {
            let admitted = &mut firewalls.entry(exporter.clone()).or_default().importers;
            for channel in &link.channels {
                admitted
                    .entry(channel.clone())
                    .or_default()
                    .insert(name.clone(), addresses.clone());
            }
        }
    }
    firewalls
}
