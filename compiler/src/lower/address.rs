//! The environment's network, and addresses within it.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::ops::Range;

use ipnet::Ipv4Net;

use super::{LowerError, Origin, PublicAddresses, Seed, SiteFacts};
use crate::system::{Phase, SystemModel};

/// The environment's network at a site: the one it has, or a free range with room to grow.
pub(super) fn network(
    origin: Origin,
    site: &SiteFacts,
    instances: usize,
) -> Result<Ipv4Net, LowerError> {
    let is_free = |net: &Ipv4Net| !site.taken.iter().any(|it| it.contains(net) || net.contains(it));
    if let Some(known) = origin.model.networks.get(&site.name) {
        // Someone else can take a range between the plan and its creation.
        let in_use = origin.model.instances.values().any(|it| it.phase > Phase::Planned);
        if known.settled || in_use || is_free(&known.value) {
            return Ok(known.value);
        }
    }

    // Replacing every instance doubles their number for a while, and some need two addresses.
    let needed = (4 * instances + 8).next_power_of_two().ilog2() as u8;
    let pool_bits = 32 - site.pool.prefix_len();
    let roomy = match site.network_bits {
        bits if bits == pool_bits => bits,
        bits => bits.min(pool_bits.saturating_sub(4)).max(8),
    };
    let bits = roomy.max(needed).min(pool_bits);
    let ranges = 1u32 << (pool_bits - bits);
    let first = origin.seed.pick("network", ranges);
    let base = u32::from(site.pool.network());
    let nth = |nth: u32| {
        Ipv4Net::new_assert((base + (((first + nth) % ranges) << bits)).into(), 32 - bits)
    };
    let found = (0..ranges).map(nth).find(is_free);
    found.ok_or(LowerError::NoFreeRange { site: site.name.clone(), pool: site.pool, instances })
}

/// Hands out the addresses of a network that no instance holds, not even one that is leaving.
pub(super) struct Allocator {
    cidr: Ipv4Net,
    private: Range<u32>,
    public: Range<u32>,
    used: HashSet<Ipv4Addr>,
}

impl Allocator {
    pub fn new(cidr: Ipv4Net, public: PublicAddresses, model: &SystemModel) -> Self {
        // The first address after the network's own is the gateway's.
        let (first, end) = (u32::from(cidr.network()) + 2, u32::from(cidr.broadcast()));
        let split = match public {
            PublicAddresses::Own => end,
            PublicAddresses::Floating => end - end.saturating_sub(first) / 4,
        };
        let held = model.instances.values().flat_map(|it| {
            let exposed = it.exposure.as_ref().map(|exposure| exposure.value);
            [Some(it.placement.address), it.placement.public_address, exposed]
        });
        Self { cidr, private: first..split, public: split..end, used: held.flatten().collect() }
    }

    pub fn private(&mut self, seed: &Seed) -> Result<Ipv4Addr, LowerError> {
        self.take(self.private.clone(), seed, "address")
    }

    pub fn public(&mut self, seed: &Seed) -> Result<Ipv4Addr, LowerError> {
        self.take(self.public.clone(), seed, "public address")
    }

    fn take(
        &mut self,
        from: Range<u32>,
        seed: &Seed,
        choice: &str,
    ) -> Result<Ipv4Addr, LowerError> {
        let start = from.start + seed.pick(choice, from.len() as u32);
        let candidates = (start..from.end).chain(from.start..start).map(Ipv4Addr::from);
        // Addresses that end in 0 or 255 are valid here, but some software refuses them.
        let mut usable = candidates.filter(|address| !matches!(address.octets()[3], 0 | 255));
        let found = usable.find(|&address| self.used.insert(address));
        found.ok_or(LowerError::NetworkFull { cidr: self.cidr })
    }
}
