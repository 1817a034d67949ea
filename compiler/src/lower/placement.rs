//! Which instances stay, and the name, index, address and ports of each new one.

use std::collections::{BTreeMap, HashSet};

use ipnet::Ipv4Net;

use super::address::Allocator;
use super::{Intent, LowerError, Origin, PublicAddresses, SiteFacts, ports};
use crate::blueprint::{Blueprint, RoleBlueprint};
use crate::name::{Digest, RoleName};
use crate::system::{Instance, Phase};
use crate::target::Placement;

pub(super) fn place(
    blueprint: &Blueprint,
    counts: &BTreeMap<&RoleName, u32>,
    origin: Origin,
    site: &SiteFacts,
    network: Ipv4Net,
    intent: &Intent,
) -> Result<Vec<Placement>, LowerError> {
    let mut placer = Placer {
        origin,
        site,
        intent,
        addresses: Allocator::new(network, site.public_addresses, origin.model),
        names: origin.model.instances.values().map(|it| it.placement.name.clone()).collect(),
    };
    let mut existing = origin.model.by_role();
    let mut placements = Vec::new();
    for (name, role) in &blueprint.roles {
        let mut candidates = existing.remove(name).unwrap_or_default();
        candidates.retain(|it| network.contains(&it.placement.address));
        candidates.retain(|it| *intent != Intent::Remove(it.placement.id.clone()));
        placements.extend(placer.role(name, role, counts[name] as usize, candidates)?);
    }
    Ok(placements)
}

struct Placer<'a> {
    origin: Origin<'a>,
    site: &'a SiteFacts,
    intent: &'a Intent,
    addresses: Allocator,
    names: HashSet<String>,
}

impl Placer<'_> {
    fn role(
        &mut self,
        name: &RoleName,
        role: &RoleBlueprint,
        count: usize,
        mut existing: Vec<&Instance>,
    ) -> Result<Vec<Placement>, LowerError> {
        let build = role.build.id();
        let intent = self.intent;
        let can_stay = |it: &Instance| {
            let is_replaced =
                matches!(intent, Intent::Replace(ids) if ids.contains(&it.placement.id));
            it.placement.build == build && it.phase < Phase::Destroying && !is_replaced
        };
        // When there are too many, the first to go are those already leaving, then those that are
        // not ready or whose last step failed, then the highest indexes.
        existing.sort_by_key(|it| {
            let is_sound = it.phase == Phase::Ready && it.error.is_none();
            let is_spurned = if *intent == Intent::Rollback { !is_sound } else { it.leaving };
            (!can_stay(it), is_spurned, !is_sound, it.leaving, it.placement.index)
        });
        let mut holders: BTreeMap<u32, Option<&Instance>> = BTreeMap::new();
        for instance in existing {
            if holders.len() < count {
                holders.entry(instance.placement.index).or_insert(Some(instance));
            }
        }
        for index in 1.. {
            if holders.len() == count {
                break;
            }
            holders.entry(index).or_insert(None);
        }

        let mut placements = Vec::with_capacity(count);
        for (index, holder) in holders {
            let before = holder.map(|it| &it.placement);
            let mut placement = match holder {
                Some(holder) if can_stay(holder) => holder.placement.clone(),
                _ => self.fresh(name, role, &build, index, before)?,
            };
            let inherited = before.and_then(|it| it.public_address);
            placement.public_address = match (role.is_public, self.site.public_addresses) {
                (false, _) => None,
                (true, PublicAddresses::Own) => Some(placement.address),
                (true, PublicAddresses::Floating) if inherited.is_some() => inherited,
                (true, PublicAddresses::Floating) => {
                    let seed = self.origin.seed.derive(&format!("{name} {index}"));
                    Some(self.addresses.public(&seed)?)
                }
            };
            placements.push(placement);
        }
        Ok(placements)
    }

    fn fresh(
        &mut self,
        role_name: &RoleName,
        role: &RoleBlueprint,
        build: &Digest,
        index: u32,
        predecessor: Option<&Placement>,
    ) -> Result<Placement, LowerError> {
        let Origin { seed, revision, .. } = self.origin;
        let mut seed = seed.derive(&format!("{role_name} {index} {revision}"));
        let name = loop {
            let name = format!("{}-{:08x}", role_name.host_prefix(), seed.pick("name", u32::MAX));
            if self.names.insert(name.clone()) {
                break name;
            }
            seed = seed.derive("again");
        };
        // A public endpoint belongs to the index.
        let inherited = predecessor.filter(|_| role.is_public).map(|it| &it.ports);
        let ports = ports::assign(&role.build.exports, inherited, &self.site.busy_ports, &seed);
        Ok(Placement {
            id: seed.derive("id").0.as_str().into(),
            name,
            role: role_name.clone(),
            index,
            site: self.site.name.clone(),
            address: self.addresses.private(&seed)?,
            public_address: None,
            ports: ports.ok_or_else(|| LowerError::NoPorts { role: role_name.clone() })?,
            build: build.clone(),
        })
    }
}
