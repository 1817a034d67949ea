//! Which instances stay, and the name, index, site, address and ports of each new one.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::address::{Allocator, Networks};
use super::{Intent, LowerError, Origin, Sites, ports};
use crate::blueprint::{Blueprint, RoleBlueprint};
use crate::name::{Digest, RoleName, SiteName};
use crate::system::{Instance, Phase};
use crate::target::Placement;

pub(super) fn place(
    blueprint: &Blueprint,
    counts: &BTreeMap<&RoleName, u32>,
    origin: Origin,
    renames: &BTreeMap<RoleName, RoleName>,
    sites: &Sites,
    networks: &Networks,
    intent: &Intent,
) -> Result<Vec<Placement>, LowerError> {
    let mut placer = Placer {
        origin,
        renames,
        sites,
        networks,
        intent,
        addresses: Allocator::new(origin.model),
        names: origin.model.instances.values().map(|it| it.placement.name.clone()).collect(),
    };
    let mut existing = origin.model.by_role();
    let mut placements = Vec::new();
    for (name, role) in &blueprint.roles {
        let mut candidates = existing.remove(name).unwrap_or_default();
        candidates.retain(|it| *intent != Intent::Remove(it.placement.id.clone()));
        placements.extend(placer.role(name, role, counts[name] as usize, candidates)?);
    }
    Ok(placements)
}

struct Placer<'a> {
    origin: Origin<'a>,
    renames: &'a BTreeMap<RoleName, RoleName>,
    sites: &'a Sites,
    networks: &'a Networks,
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
        existing: Vec<&Instance>,
    ) -> Result<Vec<Placement>, LowerError> {
        let holders = self.holders(role, count, existing);
        let sites = self.spread(name, role, &holders);
        let build = role.build.id();
        let mut placements = Vec::with_capacity(count);
        for ((index, holder), site) in holders.into_iter().zip(sites) {
            let before = holder.map(|it| &it.placement);
            let mut placement = match holder {
                Some(it) if it.placement.site == *site && self.can_stay(role, it) => {
                    Placement { build: build.clone(), ..it.placement.clone() }
                }
                _ => self.fresh(name, role, &build, index, site, before)?,
            };
            let network = self.networks[site];
            let inherited =
                before.and_then(|it| it.public_address).filter(|it| network.contains(it));
            placement.public_address = match inherited {
                _ if !role.is_public => None,
                Some(_) => inherited,
                None => Some(
                    self.addresses
                        .public(network, &self.origin.seed.derive(&format!("{name} {index}")))?,
                ),
            };
            placements.push(placement);
        }
        Ok(placements)
    }

    fn can_stay(&self, role: &RoleBlueprint, instance: &Instance) -> bool {
        let Placement { id, site, address, .. } = &instance.placement;
        let is_replaced =
            matches!(self.intent, Intent::Replace(ids) | Intent::Retry(ids) if ids.contains(id));
        !is_replaced
            && instance.phase < Phase::Destroying
            && role.sites.contains(site)
            && self.networks[site].contains(address)
            && self.origin.model.build_of(instance).serves_as(&role.build)
    }

    /// The role's indexes in the target, each with the instance that has it now.
    ///
    /// When there are too many, the first to go are those already leaving, then those that are not
    /// ready or whose last step failed, then those at the fullest site, then the highest indexes.
    fn holders<'i>(
        &self,
        role: &RoleBlueprint,
        count: usize,
        mut existing: Vec<&'i Instance>,
    ) -> BTreeMap<u32, Option<&'i Instance>> {
        let standing = |it: &Instance| {
            let is_sound = it.phase == Phase::Ready && it.error.is_none();
            let can_stay = self.can_stay(role, it);
            match self.intent {
                Intent::Rollback => [!can_stay, !is_sound, false, it.leaving],
                // What is leaving was to be replaced, and must not stand in for its replacement.
                Intent::Retry(_) => [it.leaving, false, false, false],
                _ => [!can_stay, it.leaving, !is_sound, false],
            }
        };
        existing.sort_by_cached_key(|it| (standing(it), it.placement.index));
        let mut indexes = HashSet::new();
        existing.retain(|it| indexes.insert(it.placement.index));
        let mut at_site: HashMap<_, usize> = HashMap::new();
        let ranked = existing.into_iter().map(|it| {
            let rank = at_site.entry(&it.placement.site).or_default();
            *rank += 1;
            ((standing(it), *rank, it.placement.index), it)
        });
        let ranked: BTreeMap<_, _> = ranked.collect();

        let kept = ranked.into_values().take(count);
        let mut holders: BTreeMap<_, _> = kept.map(|it| (it.placement.index, Some(it))).collect();
        for index in 1.. {
            if holders.len() == count {
                break;
            }
            holders.entry(index).or_insert(None);
        }
        holders
    }

    /// A site for each index: the one it has, or else the emptiest. Only a change of the role's
    /// `sites` moves instances to even them out.
    fn spread<'r>(
        &self,
        name: &RoleName,
        role: &'r RoleBlueprint,
        holders: &BTreeMap<u32, Option<&Instance>>,
    ) -> Vec<&'r SiteName> {
        let was = self.renames.iter().find(|(_, new)| *new == name).map_or(name, |(old, _)| old);
        let before = self.origin.previous.and_then(|it| it.blueprint.roles.get(was));
        let evens_out = before.is_some_and(|it| it.sites != role.sites);
        let (share, mut spare) =
            (holders.len() / role.sites.len(), holders.len() % role.sites.len());
        let mut counts: BTreeMap<_, usize> = role.sites.iter().map(|site| (site, 0)).collect();
        let keep = |holder: &Option<&Instance>| {
            let site = role.sites.get(&holder.as_ref()?.placement.site)?;
            let count = counts.get_mut(site)?;
            if evens_out && *count >= share {
                spare = spare.checked_sub(1).filter(|_| *count == share)?;
            }
            *count += 1;
            Some(site)
        };
        let kept: Vec<_> = holders.values().map(keep).collect();
        let mut emptiest = || {
            let (&site, count) = counts.iter_mut().min_by_key(|(_, count)| **count)?;
            *count += 1;
            Some(site)
        };
        kept.into_iter().filter_map(|site| site.or_else(&mut emptiest)).collect()
    }

    fn fresh(
        &mut self,
        role_name: &RoleName,
        role: &RoleBlueprint,
        build: &Digest,
        index: u32,
        site: &SiteName,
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
        let facts = &self.sites[site];
        let ports = ports::assign(&role.build.exports, inherited, &facts.busy_ports, &seed);
        Ok(Placement {
            id: seed.derive("id").0.as_str().into(),
            name,
            role: role_name.clone(),
            index,
            site: site.clone(),
            address: self.addresses.private(self.networks[site], &seed)?,
            public_address: None,
            ports: ports.ok_or_else(|| LowerError::NoPorts { role: role_name.clone() })?,
            build: build.clone(),
        })
    }
}
