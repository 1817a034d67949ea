//! Decides which instances stay, and the name, index, site, address and ports of each new instance.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use foldhash::{HashMap, HashSet};

use super::address::{Allocator, Networks};
use super::machine::{Machine, Slot};
use super::sharing::UNPLACED;
use super::volume::ReusableVolumes;
use super::{
    Baseline, Intent, LowerError, MachineSource, PoolHost, SiteFacts, Sites, immutable, ports,
};
use crate::blueprint::{Blueprint, RoleBlueprint};
use crate::name::{Digest, InstanceId, RoleName, SiteName};
use crate::policy::Remedy;
use crate::requirement::Host;
use crate::system::{Faults, Instance, Phase};
use crate::target::{Placement, Target};

/// Returns the instances and the temporary replicas for a target that has none yet.
pub(super) fn place(
    target: &Target,
    counts: &HashMap<&RoleName, u32>,
    baseline: Baseline,
    sites: &Sites,
    intent: &Intent,
) -> Result<(Vec<Placement>, Vec<Placement>), LowerError> {
    let Target { blueprint, renames, networks, faults, .. } = target;
    let (mut hosts, mut packed_sites) = (HashMap::default(), HashSet::default());
    for (name, site) in sites {
        let MachineSource::Pool { is_shared, hosts: offered, .. } = &site.machine_source else {
            continue;
        };
        hosts.extend(offered.iter().map(|it| (it.address, it)));
        let mut existing = baseline.model.instances.values().map(|it| &it.placement);
        let was_shared = existing.any(|it| it.site == *name && it.shares_host);
        packed_sites.extend((*is_shared || was_shared).then_some(name));
    }
    let mut placer = Placer {
        hosts,
        packed_sites,
        stable_hosts: HashMap::default(),
        zone_names: sites.iter().map(|(name, it)| (name, it.zone_names())).collect(),
        blueprint,
        counts,
        baseline,
        renames,
        sites,
        networks,
        intent,
        faults,
        addresses: Allocator::new(baseline.model, blueprint, sites),
        names: baseline.model.instances.values().map(|it| it.placement.name.clone()).collect(),
        reusable: ReusableVolumes::new(baseline.model),
        temporary_replicas: Vec::new(),
        outdated: HashSet::default(),
    };
    placer.check_shared_volumes()?;
    placer.release_stranded_replicas();
    let (mut existing, mut successors) = (baseline.model.by_role(), HashMap::default());
    for (name, role) in blueprint.roles.iter().filter(|(name, _)| counts[name] > 0) {
        let successor = placer.successor(name, role, existing.entry(name).or_default())?;
        successors.extend(successor.map(|it| (name, it)));
    }
    let promoted_replicas: HashSet<_> =
        successors.values().filter_map(|it| it.promoted_from.clone()).collect();
    let mut placements = BTreeMap::new();
    for (name, role) in immutable::dependency_order(blueprint) {
        let mut candidates = existing.remove(name).unwrap_or_default();
        placer.outdated = immutable::outdated(baseline.model, role, &candidates, &placements);
        candidates.retain(|it| {
            let is_promoted =
                promoted_replicas.contains(&it.placement.id) || it.promoted_to.is_some();
            let is_temporary = it.leaving && it.phase == Phase::Planned;
            !is_promoted && !is_temporary && *intent != Intent::Remove(it.placement.id.clone())
        });
        let placed = match successors.remove(name) {
            Some(successor) => vec![successor],
            None if role.is_external() => placer.place_external(name, role, &candidates)?,
            None => placer.place_role(name, role, counts[name] as usize, candidates)?,
        };
        placed.iter().try_for_each(|it| placer.check_volume_sizes(role, it))?;
        placements.insert(name, placed);
    }
    let mut instances = Vec::with_capacity(placements.values().map(Vec::len).sum());
    placements.into_values().for_each(|it| instances.extend(it));
    let mut temporary_replicas = std::mem::take(&mut placer.temporary_replicas);
    if !placer.packed_sites.is_empty() {
        placer.assign_hosts(&mut Vec::from_iter(
            instances.iter_mut().chain(&mut temporary_replicas),
        ))?;
    }
    Ok((instances, temporary_replicas))
}

pub(super) struct Placer<'a> {
    pub blueprint: &'a Blueprint,
    pub counts: &'a HashMap<&'a RoleName, u32>,
    pub baseline: Baseline<'a>,
    renames: &'a BTreeMap<RoleName, RoleName>,
    pub sites: &'a Sites,
    pub networks: &'a Networks,
    pub intent: &'a Intent,
    pub faults: &'a Faults,
    pub addresses: Allocator,
    /// The hosts that the pools offer.
    pub hosts: HashMap<Ipv4Addr, &'a PoolHost>,
    /// The sites at which a host may have several instances.
    pub packed_sites: HashSet<&'a SiteName>,
    /// The host on which each new instance with a stable identity must stay, at those sites.
    pub stable_hosts: HashMap<InstanceId, Ipv4Addr>,
    pub zone_names: HashMap<&'a SiteName, Vec<&'a String>>,
    names: HashSet<String>,
    pub reusable: ReusableVolumes<'a>,
    pub temporary_replicas: Vec<Placement>,
    /// The immutable instances of the current role whose data is out of date.
    outdated: HashSet<&'a InstanceId>,
}

impl Placer<'_> {
    fn place_role(
        &mut self,
        name: &RoleName,
        role: &RoleBlueprint,
        count: usize,
        existing: Vec<&Instance>,
    ) -> Result<Vec<Placement>, LowerError> {
        let holders = self.holders(name, role, count, existing);
        let sites = self.choose_sites(name, role, &holders);
        let zones = self.choose_zones(name, role, &holders, &sites);
        let build = role.build.id();
        let mut placements = Vec::with_capacity(count);
        for (((index, holder), site), zone) in holders.into_iter().zip(sites).zip(&zones) {
            let before = holder.map(|it| &it.placement);
            let slot = Slot { name, role, index, site, zone: zone.as_ref(), before };
            let mut placement = match holder {
                Some(it)
                    if (&it.placement.site, &it.placement.zone) == (site, zone)
                        && self.can_stay(role, it) =>
                {
                    Placement {
                        build: build.clone(),
                        is_stable: role.is_stable || self.shares_identity(&it.placement),
                        ..it.placement.clone()
                    }
                }
                _ => self.new_placement(slot, &build)?,
            };
            placement.public_address = self.public_address(slot, placement.address)?;
            placements.push(placement);
        }
        Ok(placements)
    }

    /// Whether a stable instance shares its name and address with its predecessor or replacement.
    fn shares_identity(&self, own: &Placement) -> bool {
        let mut others = self.baseline.model.instances.values().map(|it| &it.placement);
        own.is_stable && others.any(|it| it.name == own.name && it.id != own.id)
    }

    /// Places an external role's members. A member keeps its index while its certname is listed.
    /// Changing its address or ports replaces it under the same name.
    fn place_external(
        &self,
        name: &RoleName,
        role: &RoleBlueprint,
        existing: &[&Instance],
    ) -> Result<Vec<Placement>, LowerError> {
        if let Intent::Replace(ids) = self.intent
            && existing.iter().any(|it| ids.contains(&it.placement.id))
        {
            return Err(LowerError::External(name.clone()));
        }
        let mut by_certname: HashMap<_, Vec<_>> = HashMap::default();
        for &instance in existing {
            by_certname.entry(&instance.placement.name).or_default().push(instance);
        }
        let staying = |host: &Host| {
            let fits = |it: &&&Instance| {
                it.placement.address == host.address
                    && it.phase < Phase::Destroying
                    && self.baseline.model.build_of(it).is_compatible_with(&role.build)
            };
            by_certname.get(&host.certname)?.iter().find(fits).map(|it| &it.placement)
        };
        let (mut taken, build) = (HashSet::default(), role.build.id());
        let mut keep_index = |host: &Host| {
            let first = || Some(&by_certname.get(&host.certname)?.first()?.placement);
            staying(host).or_else(first).map(|it| it.index).filter(|&index| taken.insert(index))
        };
        let kept: Vec<_> = role.hosts.iter().map(&mut keep_index).collect();
        let mut free = (1..).filter(|index| !taken.contains(index));

        let Baseline { seed, revision, .. } = self.baseline;
        let ports = ports::assign(&role.build.exports, None, &Default::default(), seed)
            .ok_or_else(|| LowerError::NoPorts { role: name.clone() })?;
        let place = |(host, index): (&Host, Option<u32>)| {
            let Host { certname, address } = host;
            let new_id = || {
                let seed = seed.derive(&format!("{name} {certname} {address} {build} {revision}"));
                seed.0.as_str().into()
            };
            Placement {
                id: staying(host).map_or_else(new_id, |it| it.id.clone()),
                name: certname.clone(),
                role: name.clone(),
                index: index.or_else(|| free.next()).unwrap_or_default(),
                site: SiteName::EXTERNAL.into(),
                zone: None,
                flavor: None,
                address: *address,
                is_pooled: false,
                shares_host: false,
                takes_over: None,
                is_stable: false,
                public_address: None,
                ports: ports.clone(),
                container_ports: BTreeMap::new(),
                build: build.clone(),
                volumes: BTreeMap::new(),
                tls_folder: None,
                promoted_from: None,
            }
        };
        let mut placements: Vec<_> = role.hosts.iter().zip(kept).map(place).collect();
        placements.sort_by_key(|it| it.index);
        Ok(placements)
    }

    pub fn is_replaced(&self, id: &InstanceId) -> bool {
        use Intent::{Replace, Retry, Rotate};
        matches!(self.intent, Replace(ids) | Rotate(ids) | Retry(ids) if ids.contains(id))
            || self.faults.remedy(id) == Some(Remedy::Replace)
    }

    /// Whether the role holds the replicas of a role that the change restores.
    pub fn is_seeded_again(&self, role: &RoleName) -> bool {
        matches!(self.intent, Intent::Restore(backups)
            if backups.iter().any(|it| self.blueprint.master_of(role) == Some(&it.role)))
    }

    pub fn can_stay(&self, role: &RoleBlueprint, instance: &Instance) -> bool {
        let Placement { id, site, address, public_address, .. } = &instance.placement;
        let has_floating_ip = || self.baseline.model.floating_ips.contains_key(address);
        !self.is_replaced(id)
            && !self.outdated.contains(id)
            && !instance.is_demoted
            && !instance.has_diverged
            && !self.is_seeded_again(&instance.placement.role)
            // Changing `is_public` changes the source address, which other sites' rules contain.
            && (role.is_public == public_address.is_some() || !has_floating_ip())
            && instance.phase < Phase::Destroying
            && role.sites.contains(site)
            && self.networks[site].contains(address)
            && !self.needs_public_subnet(&instance.placement)
            && !self.is_misplaced(role, &instance.placement)
            && self.baseline.model.build_of(instance).is_compatible_with(&role.build)
    }

    /// Whether the instance's host breaks its role's `placement`. Only applying a spec moves such an
    /// instance, so that an edit of a host's labels does not make a scaling or a repair move it.
    fn is_misplaced(&self, role: &RoleBlueprint, it: &Placement) -> bool {
        let host = self.hosts.get(&it.address).filter(|_| it.is_pooled);
        let lacks_label = host.is_some_and(|it| role.placement.missing_label(&it.labels).is_some());
        matches!(self.intent, Intent::Apply | Intent::Rollback)
            && (lacks_label || it.shares_host && role.placement.alone)
    }

    /// Whether the instance may need a public address, but is in a subnet that cannot have one.
    pub fn needs_public_subnet(&self, it: &Placement) -> bool {
        matches!(&self.sites[&it.site].machine_source, MachineSource::Cloud { zones, .. }
            if SiteFacts::is_private(zones, self.networks[&it.site], it.address))
            && self.may_be_public(&it.role)
    }

    /// A replica takes over its master's public address when it is promoted.
    pub fn may_be_public(&self, role: &RoleName) -> bool {
        let is_public = |role| self.blueprint.roles.get(role).is_some_and(|it| it.is_public);
        is_public(role) || self.blueprint.master_of(role).is_some_and(is_public)
    }

    /// The role's indexes in the target, each with the instance that has it now.
    ///
    /// When a role shrinks, it drops instances in this order: those already leaving, those that are
    /// not ready or whose last step failed, those that fail their check, those at the fullest site
    /// or zone, and the highest indexes. A stable role always drops the highest indexes.
    fn holders<'i>(
        &self,
        name: &RoleName,
        role: &RoleBlueprint,
        count: usize,
        mut existing: Vec<&'i Instance>,
    ) -> BTreeMap<u32, Option<&'i Instance>> {
        let drop_order = |it: &Instance| {
            let is_ready = it.phase == Phase::Ready && it.error.is_none();
            let can_stay = self.can_stay(role, it);
            let is_unhealthy = self.baseline.observed.unhealthy.contains(&it.placement.id);
            match self.intent {
                // Abandon a replacement that fails to start while the old instance still serves.
                Intent::Rollback | Intent::Repair(_) => {
                    [!can_stay, !is_ready || is_unhealthy, it.phase != Phase::Ready, it.leaving]
                }
                // A leaving instance was being replaced, so it must not displace its replacement.
                Intent::Retry(_) => [it.leaving, false, false, false],
                _ => [!can_stay, it.leaving, !is_ready, is_unhealthy],
            }
        };
        existing.sort_by_cached_key(|it| (drop_order(it), it.placement.index));
        let mut indexes = HashSet::default();
        existing.retain(|it| indexes.insert(it.placement.index));
        if role.is_stable {
            let previous = self.baseline.previous.into_iter().flat_map(|it| it.all());
            let wanted: HashSet<_> =
                previous.filter(|it| it.role == *name).map(|it| it.index).collect();
            existing.sort_by_key(|it| (!wanted.contains(&it.placement.index), it.placement.index));
            existing.truncate(count);
        }
        let mut at_site: HashMap<_, usize> = HashMap::default();
        let ranked = existing.into_iter().map(|it| {
            let rank = at_site
                .entry((&it.placement.site, it.placement.zone.as_ref().filter(|_| role.spreads)))
                .or_default();
            *rank += 1;
            ((drop_order(it), *rank, it.placement.index), it)
        });
        let ranked: BTreeMap<_, _> = ranked.collect();

        let kept = ranked.into_values().take(count);
        let mut holders: BTreeMap<_, _> = kept.map(|it| (it.placement.index, Some(it))).collect();
        let last_used = holders.is_empty().then(|| self.reusable.last_used_indexes(name));
        for index in last_used.into_iter().flatten().chain(1..) {
            if holders.len() == count {
                break;
            }
            holders.entry(index).or_insert(None);
        }
        holders
    }

    /// Chooses a site for each index: the site with its instance or data, or else the emptiest
    /// site. Existing instances are rebalanced only when the role's `sites` change.
    fn choose_sites<'r>(
        &self,
        name: &RoleName,
        role: &'r RoleBlueprint,
        holders: &BTreeMap<u32, Option<&Instance>>,
    ) -> Vec<&'r SiteName> {
        let rebalances = self.previous_role(name).is_some_and(|it| it.sites != role.sites);
        let (share, mut remainder) =
            (holders.len() / role.sites.len(), holders.len() % role.sites.len());
        let mut counts: BTreeMap<_, usize> = role.sites.iter().map(|site| (site, 0)).collect();
        let keep = |(&index, holder): (&u32, &Option<&Instance>)| {
            let had = holder.map(|it| it.placement.site.clone());
            let site =
                role.sites.get(&had.or_else(|| {
                    Some(self.reusable.of_index(name, role, index)?.1.site.clone())
                })?)?;
            let count = counts.get_mut(site)?;
            if rebalances && *count >= share {
                remainder = remainder.checked_sub(1).filter(|_| *count == share)?;
            }
            *count += 1;
            Some(site)
        };
        let kept: Vec<_> = holders.iter().map(keep).collect();
        let mut emptiest = || {
            let (&site, count) = counts.iter_mut().min_by_key(|(_, count)| **count)?;
            *count += 1;
            Some(site)
        };
        kept.into_iter().filter_map(|site| site.or_else(&mut emptiest)).collect()
    }

    /// The role as it was in the previous target.
    pub fn previous_role(&self, name: &RoleName) -> Option<&RoleBlueprint> {
        let was = self.renames.iter().find(|(_, new)| *new == name).map_or(name, |(old, _)| old);
        self.baseline.previous?.blueprint.roles.get(was)
    }

    pub fn new_placement(&mut self, slot: Slot, build: &Digest) -> Result<Placement, LowerError> {
        let Slot { name: role_name, role, index, site, before, .. } = slot;
        let Baseline { seed, revision, .. } = self.baseline;
        let unique = seed.derive(&format!("{role_name} {index} {revision}"));
        // A stable index always gets the same name and address, since its volume may record them.
        let mut seed = if role.is_stable {
            seed.derive(&format!("{role_name} {index} stable"))
        } else {
            unique.clone()
        };
        let name = loop {
            if let Some(kept) = slot.kept() {
                break kept.name.clone();
            }
            let name = format!("{}-{:08x}", role_name.host_prefix(), seed.pick("name", u32::MAX));
            // New volumes are named after the instance, so their names must be free too.
            let is_taken =
                |key| self.baseline.model.volumes.contains_key(format!("{name}-{key}").as_str());
            if (role.is_stable || !role.build.volumes.keys().any(is_taken))
                && self.names.insert(name.clone())
            {
                break name;
            }
            seed = seed.derive("again");
        };
        // A public endpoint belongs to the index, so a replacement keeps its ports.
        let inherited = before.filter(|_| role.is_public).or(slot.kept()).map(|it| &it.ports);
        let facts = &self.sites[site];
        let rotated =
            before.filter(|_| matches!(self.intent, Intent::Rotate(_)) && inherited.is_none());
        let mut busy =
            if slot.kept().is_some() { Cow::default() } else { Cow::Borrowed(&facts.busy_ports) };
        for ports in rotated.iter().flat_map(|it| it.ports.values()) {
            busy.to_mut().insert(ports.first());
        }
        // On a cloud, a role's instances share firewall rules, so they share ports until rotated.
        let shared =
            matches!(facts.machine_source, MachineSource::Cloud { .. }).then(|| match rotated {
                Some(_) => self.baseline.seed.derive(&format!("{role_name} {revision}")),
                None => self.baseline.seed.derive(role_name.as_str()),
            });
        let ports =
            ports::assign(&role.build.exports, inherited, &busy, shared.as_ref().unwrap_or(&seed));
        let Machine { address, zone, flavor } = self.machine(slot, &seed)?;
        let id: InstanceId =
            if role.is_stable { &unique } else { &seed }.derive("id").0.as_str().into();
        if let Some(kept) = slot.kept().filter(|_| address == UNPLACED) {
            self.stable_hosts.insert(id.clone(), kept.address);
        }
        let channels =
            role.build.exports.iter().filter(|_| role.build.method.container().is_some());
        let container_ports =
            channels.filter_map(|(name, it)| Some((name.clone(), it.container_port?)));
        let placement = Placement {
            id,
            name,
            role: role_name.clone(),
            index,
            site: site.clone(),
            zone,
            flavor,
            address,
            is_pooled: matches!(facts.machine_source, MachineSource::Pool { .. }),
            shares_host: matches!(
                facts.machine_source,
                MachineSource::Pool { is_shared: true, .. }
            ) && !role.needs_whole_host(),
            takes_over: None,
            is_stable: role.is_stable,
            public_address: None,
            container_ports: container_ports.collect(),
            ports: ports.ok_or_else(|| LowerError::NoPorts { role: role_name.clone() })?,
            build: build.clone(),
            volumes: BTreeMap::new(),
            tls_folder: None,
            promoted_from: None,
        };
        Ok(Placement { volumes: self.mounts(role, &placement)?, ..placement })
    }
}
