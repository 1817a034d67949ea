//! Lowering: blueprint + system model + intent -> target.
//!
//! Every name, address, port and firewall rule is fixed here, before anything is created. That is
//! why import cycles deploy.

mod address;
mod count;
mod placement;
pub(crate) mod ports;
mod rename;
mod seed;

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;

pub use seed::Seed;

use crate::blueprint::Blueprint;
use crate::name::{InstanceId, RoleName, SiteName};
use crate::system::{Firewall, SystemModel};
use crate::target::{Limits, Purpose, Target};

/// Where a change starts from.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub model: &'a SystemModel,
    /// The target of the last change that began, whether or not it finished.
    pub previous: Option<&'a Target>,
    /// The target of the last change that finished.
    pub committed: Option<&'a Target>,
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
    /// The previous target again, but with new instances in place of these.
    Retry(BTreeSet<InstanceId>),
    /// An earlier blueprint. Instances that still serve are kept over the ones meant to replace them.
    Rollback,
    Teardown,
}

/// The facts of the sites that the blueprint or the model names.
pub type Sites = BTreeMap<SiteName, SiteFacts>;

/// What lowering needs to know about a site.
#[derive(Clone, Debug)]
pub struct SiteFacts {
    /// Where an environment's network is taken from.
    pub pool: Ipv4Net,
    /// A new network has at least 2 to this power addresses, if the pool has room for several.
    pub network_bits: u8,
    /// Ranges that others use.
    pub taken: Vec<Ipv4Net>,
    /// Ports not to pick.
    pub busy_ports: BTreeSet<u16>,

    /// Instances can connect only where their sites have the same value here.
    pub reach: String,
    /// Whether they must also be on one network for that, which such sites then share.
    pub shares_network: bool,
    /// How many instances it has room for, besides those of other environments.
    pub capacity: Option<u32>,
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
    #[error("there is no site `{0}`. Declare it in ancor.yaml")]
    UnknownSite(SiteName),
    #[error(
        "`{importer}` imports `{role}`, but the site `{from}` has no route to `{to}`. `local` sites \
         reach each other, and so do `docker` sites with the same `cidr` and `internet`"
    )]
    NoRoute { importer: RoleName, role: RoleName, from: SiteName, to: SiteName },
    #[error(
        "`{new}` cannot take over from `{old}`, since both are deployed. Remove `renamed_from`, or \
         first apply a spec without `{new}`"
    )]
    RenameClash { old: RoleName, new: RoleName },
}

impl SiteFacts {
    /// Imaginary sites, for commands that have no state. Their one network is so large that a role
    /// added to a spec almost never takes an address that another had.
    pub fn stateless<'a>(names: impl IntoIterator<Item = &'a SiteName>) -> Sites {
        let facts = Self {
            pool: Ipv4Net::new_assert([10, 0, 0, 0].into(), 8),
            network_bits: 24,
            taken: Vec::new(),
            busy_ports: BTreeSet::new(),

            reach: String::new(),
            shares_network: true,
            capacity: None,
        };
        names.into_iter().map(|name| (name.clone(), facts.clone())).collect()
    }
}

pub fn lower(
    blueprint: &Blueprint,
    origin: Origin,
    sites: &Sites,
    intent: &Intent,
) -> Result<Target, LowerError> {
    let purpose = match intent {
        Intent::Apply => Purpose::Spec,
        Intent::Resume | Intent::Retry(_) => {
            origin.previous.map_or(Purpose::Spec, |previous| previous.purpose)
        }
        Intent::Scale(..) | Intent::Remove(_) => Purpose::Scale,
        Intent::Replace(_) => Purpose::Replace,
        Intent::Rollback => Purpose::Rollback,
        Intent::Teardown => Purpose::Teardown,
    };
    let rename::Renames { now: renames, former_names } = rename::renames(blueprint, origin)?;
    let model = origin.model.renamed(&renames);
    let origin = Origin { model: &model, ..origin };
    let scaled = count::scaled(blueprint, origin, &renames, intent)?;
    let mut limits = Limits {
        constraints: blueprint.constraints.clone(),
        capacity: sites
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.capacity?)))
            .collect(),
        committed: count::committed(origin, &former_names),
        reach: sites.iter().map(|(name, it)| (name.clone(), it.reach.clone())).collect(),
    };
    if purpose == Purpose::Teardown {
        let previous = origin.previous.iter().flat_map(|it| &it.limits.constraints);
        limits.constraints = previous.filter(|it| it.holds_when_empty()).cloned().collect();
        return Ok(Target { scaled, former_names, limits, ..Target::teardown() });
    }

    let counts = count::counts(blueprint, &scaled)?;
    let networks = address::networks(blueprint, &counts, origin, sites)?;
    for (site, reach) in limits.reach.iter_mut().filter(|(site, _)| sites[*site].shares_network) {
        let network = networks.get(site).or(model.networks.get(site).map(|it| &it.value));
        reach.extend(network.map(|cidr| format!(" {cidr}")));
    }
    let instances =
        placement::place(blueprint, &counts, origin, &renames, sites, &networks, intent)?;
    let (blueprint, firewalls) = (blueprint.clone(), BTreeMap::new());
    let mut target = Target {
        purpose,
        blueprint,
        scaled,
        renames,
        former_names,
        networks,
        instances,
        firewalls,
        limits,
    };
    check_routes(&target)?;
    target.firewalls = self::firewalls(&target);
    Ok(target)
}

fn check_routes(target: &Target) -> Result<(), LowerError> {
    let (roles, reach) = (&target.blueprint.roles, &target.limits.reach);
    for (importer, role) in roles {
        for exporter in role.wiring.imports.keys() {
            for from in &role.sites {
                if let Some(to) = roles[exporter].sites.iter().find(|to| reach[*to] != reach[from])
                {
                    let (importer, role) = (importer.clone(), exporter.clone());
                    let (from, to) = (from.clone(), to.clone());
                    return Err(LowerError::NoRoute { importer, role, from, to });
                }
            }
        }
    }
    Ok(())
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
