//! Chooses the environment's network at each site, and allocates addresses within it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use ipnet::Ipv4Net;

use super::{Baseline, LowerError, MachineSource, Seed, SiteFacts, Sites, ZoneRange};
use crate::blueprint::Blueprint;
use crate::name::{RoleName, SiteName};
use crate::system::{Phase, SystemModel};
use crate::target::Target;

pub(super) type Networks = BTreeMap<SiteName, Ipv4Net>;

/// Each site keeps its network, shares another site's, or gets a free range with space to grow.
pub(super) fn networks(
    blueprint: &Blueprint,
    counts: &HashMap<&RoleName, u32>,
    baseline: Baseline,
    sites: &Sites,
) -> Result<Networks, LowerError> {
    let mut known = Networks::new();
    for (name, network) in &baseline.model.networks {
        // Someone else may have taken the range between planning and creating the network.
        let mut instances = baseline.model.instances.values();
        let in_use = instances.any(|it| it.placement.site == *name && it.phase > Phase::Planned);
        let is_taken = sites
            .get(name)
            .is_some_and(|it| !it.is_existing && overlaps(&it.taken, &network.value));
        if network.settled || in_use || !is_taken {
            known.insert(name.clone(), network.value);
        }
    }
    let instances = counts.values().map(|&count| count as usize).sum();
    let mut networks = Networks::new();
    for name in blueprint.sites() {
        let site = sites.get(name).ok_or_else(|| LowerError::UnknownSite(name.clone()))?;
        let is_shared = |other: &SiteName| {
            site.shares_network && sites.get(other).is_some_and(|it| it.reach == site.reach)
        };
        let shared = || known.iter().find(|(other, _)| is_shared(other)).map(|(_, cidr)| cidr);
        let cidr = match known.get(name).or_else(shared) {
            Some(&cidr) => cidr,
            None if site.is_existing => site.pool,
            None => {
                // A pool of hosts has no range of its own.
                let own: Vec<_> =
                    known.values().copied().filter(|it| it.prefix_len() > 0).collect();
                free_range(baseline.seed, site, &own, instances).ok_or_else(|| {
                    LowerError::NoFreeRange { site: name.clone(), pool: site.pool, instances }
                })?
            }
        };
        known.insert(name.clone(), cidr);
        networks.insert(name.clone(), cidr);
    }
    Ok(networks)
}

fn overlaps(ranges: &[Ipv4Net], range: &Ipv4Net) -> bool {
    ranges.iter().any(|it| it.contains(range) || range.contains(it))
}

fn free_range(seed: &Seed, site: &SiteFacts, own: &[Ipv4Net], instances: usize) -> Option<Ipv4Net> {
    // Replacing every instance briefly doubles the count, and some instances need two addresses.
    let mut needed = (4 * instances + 8).next_power_of_two().ilog2() as u8;
    // All instances may land in one zone, which has only an eighth of the network.
    if let MachineSource::Cloud { zones, .. } = &site.machine_source
        && zones.iter().any(|it| matches!(it.range, ZoneRange::Eighth(_)))
    {
        needed = needed.max(8) + 3;
    }
    let pool_bits = 32 - site.pool.prefix_len();
    let preferred = match site.network_bits {
        bits if bits == pool_bits => bits,
        bits => bits.min(pool_bits.saturating_sub(4)).max(8),
    };
    let bits = preferred.max(needed).min(pool_bits);
    let ranges = 1u32 << (pool_bits - bits);
    let first = seed.pick("network", ranges);
    let base = u32::from(site.pool.network());
    let nth = |nth: u32| {
        Ipv4Net::new_assert((base + (((first + nth) % ranges) << bits)).into(), 32 - bits)
    };
    (0..ranges).map(nth).find(|range| !overlaps(&site.taken, range) && !overlaps(own, range))
}

/// Allocates addresses that no instance holds, including leaving instances.
pub(super) struct Allocator {
    used: HashSet<Ipv4Addr>,
    /// The addresses of pool hosts, which may lie in another site's network.
    pooled: HashSet<Ipv4Addr>,
}

impl Allocator {
    pub fn new(model: &SystemModel, blueprint: &Blueprint, sites: &Sites) -> Self {
        let held = model.instances.values().flat_map(|it| {
            let exposed = it.exposure.as_ref().map(|exposure| exposure.value);
            [Some(it.placement.address), it.placement.public_address, exposed]
        });
        let hosts = blueprint.roles.values().flat_map(|role| &role.hosts);
        let with_data =
            model.volumes.values().filter(|it| !it.is_retained).filter_map(|it| it.host);
        let pooled = sites.values().flat_map(|site| match &site.machine_source {
            MachineSource::Pool { hosts, .. } => &hosts[..],
            _ => &[],
        });
        let pooled: HashSet<_> = pooled.map(|it| it.address).collect();
        // A pool's hosts count as taken for other sites on its network, but not for the pool.
        let others = sites.values().filter(|it| it.is_existing).flat_map(|it| &it.taken);
        let others = others.map(Ipv4Net::addr).filter(|it| !pooled.contains(it));
        let used =
            held.flatten().chain(hosts.map(|host| host.address)).chain(with_data).chain(others);
        Self { used: used.collect(), pooled }
    }

    pub fn is_free(&self, address: Ipv4Addr) -> bool {
        !self.used.contains(&address)
    }

    pub fn hold(&mut self, address: Ipv4Addr) {
        self.used.insert(address);
    }

    /// Skips a subnet's first addresses, which serve the cloud's router, DHCP, DNS and a jump host.
    pub fn in_cloud(&mut self, cidr: Ipv4Net, seed: &Seed) -> Result<Ipv4Addr, LowerError> {
        let (first, end) = (u32::from(cidr.network()), u32::from(cidr.broadcast()));
        let kept = (end - first).div_ceil(2).min(16);
        self.take(first + kept..end, seed, "address").ok_or(LowerError::NetworkFull { cidr })
    }

    pub fn private(&mut self, cidr: Ipv4Net, seed: &Seed) -> Result<Ipv4Addr, LowerError> {
        self.take(ranges(cidr).0, seed, "address").ok_or(LowerError::NetworkFull { cidr })
    }

    pub fn public(&mut self, cidr: Ipv4Net, seed: &Seed) -> Result<Ipv4Addr, LowerError> {
        self.take(ranges(cidr).1, seed, "public address").ok_or(LowerError::NetworkFull { cidr })
    }

    fn take(&mut self, from: Range<u32>, seed: &Seed, choice: &str) -> Option<Ipv4Addr> {
        let start = from.start + seed.pick(choice, from.len() as u32);
        let candidates = (start..from.end).chain(from.start..start).map(Ipv4Addr::from);
        let mut usable = candidates.filter(is_usable);
        usable.find(|&address| !self.pooled.contains(&address) && self.used.insert(address))
    }
}

/// The sites at which the target's instances leave no address free, each with its range.
pub fn full_ranges<'a>(target: &'a Target, sites: &Sites) -> Vec<(&'a SiteName, Ipv4Net)> {
    let range_if_full = |(name, &network): (&'a SiteName, &Ipv4Net)| {
        let site =
            sites.get(name).filter(|it| matches!(it.machine_source, MachineSource::OnDemand))?;
        let range = site.range_within(network);
        let mut addresses = ranges(range).0.map(Ipv4Addr::from).filter(is_usable);
        if addresses.clone().nth(target.instances.len() + site.taken.len()).is_some() {
            return None;
        }
        let others = site.taken.iter().filter(|_| site.is_existing).map(Ipv4Net::addr);
        let used: HashSet<_> = target.all().map(|it| it.address).chain(others).collect();
        addresses.all(|it| used.contains(&it)).then_some((name, range))
    };
    target.networks.iter().filter_map(range_if_full).collect()
}

/// Addresses that end in 0 or 255 are valid in a large network, but some software refuses them.
fn is_usable(address: &Ipv4Addr) -> bool {
    !matches!(address.octets()[3], 0 | 255)
}

/// The private and the public part of a network.
fn ranges(cidr: Ipv4Net) -> (Range<u32>, Range<u32>) {
    // The first address after the network address belongs to the gateway.
    let (first, end) = (u32::from(cidr.network()) + 2, u32::from(cidr.broadcast()));
    let split = end - end.saturating_sub(first) / 4;
    (first..split, split..end)
}
