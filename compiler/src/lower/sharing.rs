//! Gives a host to each new instance at a site that shares its hosts. This comes after all other
//! choices, because whether the instances fit depends on all of them together.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use foldhash::{HashMap, HashSet};

use super::packing::{Choice, Claim, Group, Host, NoRoom, Packing, Predecessor, Request};
use super::placement::Placer;
use super::{LowerError, MachineSource, PoolHost, ports};
use crate::name::{InstanceId, RoleName, SiteName, VolumeId};
use crate::system::{Instance, Phase};
use crate::target::{Placement, Ports};

/// The address of a new instance until it has a host.
pub(super) const UNPLACED: Ipv4Addr = Ipv4Addr::UNSPECIFIED;
/// How many hosts an error describes.
const MAX_DESCRIBED: usize = 6;

/// The placement of the new instances of one site.
struct Site<'p, 'a> {
    placer: &'p Placer<'a>,
    name: &'a SiteName,
    packing: Packing<'a>,
    host_at: HashMap<Ipv4Addr, usize>,
    families: HashMap<&'a RoleName, usize>,
    /// For each role and index, the leaving instance that is still on a host.
    predecessors: HashMap<(&'a RoleName, u32), &'a Instance>,
    /// The host of each shared volume that an instance has or will have there.
    volume_hosts: HashMap<VolumeId, Ipv4Addr>,
}

impl<'a> Placer<'a> {
    /// Completes the placements whose address is [`UNPLACED`].
    pub(super) fn assign_hosts(&self, all: &mut [&mut Placement]) -> Result<(), LowerError> {
        for (name, facts) in self.sites.iter().filter(|it| self.packed_sites.contains(it.0)) {
            let MachineSource::Pool { hosts, left_out, .. } = &facts.machine_source else {
                continue;
            };
            let is_new = |it: &Placement| it.address == UNPLACED && it.promoted_from.is_none();
            let new: Vec<_> =
                (0..all.len()).filter(|&at| all[at].site == *name && is_new(all[at])).collect();
            if !new.is_empty() {
                Site::new(self, name, hosts, all).assign(all, &new, left_out)?;
            }
        }
        // A promoted instance is on the host of its replica.
        for at in 0..all.len() {
            let origin = all[at].promoted_from.as_ref().filter(|_| all[at].address == UNPLACED);
            let Some(replica) = origin.and_then(|id| all.iter().find(|it| it.id == *id)) else {
                continue;
            };
            let Placement { address, zone, ports, .. } = Placement::clone(replica);
            let public_address = all[at].public_address.map(|_| self.public_address_of(address));
            let promoted = &mut *all[at];
            (promoted.address, promoted.zone) = (address, zone);
            (promoted.ports, promoted.public_address) = (ports, public_address);
        }
        Ok(())
    }

    fn public_address_of(&self, host: Ipv4Addr) -> Ipv4Addr {
        self.hosts.get(&host).map_or(host, |it| it.public_address)
    }
}

impl<'p, 'a> Site<'p, 'a> {
    fn new(
        placer: &'p Placer<'a>,
        name: &'a SiteName,
        hosts: &'a [PoolHost],
        all: &[&mut Placement],
    ) -> Self {
        let (model, roles) = (placer.baseline.model, &placer.blueprint.roles);
        let mut families: HashMap<_, _> = roles.keys().zip(0..).collect();
        for (master, role) in roles {
            let family = families[master];
            families.extend(role.failover.as_ref().map(|replicas| (replicas, family)));
        }
        let shared = model.volumes.iter().filter(|it| it.1.is_shared);
        let mut site = Self {
            placer,
            name,
            packing: Packing {
                hosts: hosts.iter().map(Host::new).collect(),
                members: vec![HashMap::default(); roles.len()],
            },
            host_at: hosts.iter().map(|it| it.address).zip(0..).collect(),
            families,
            predecessors: HashMap::default(),
            volume_hosts: shared.filter_map(|(id, it)| Some((id.clone(), it.host?))).collect(),
        };
        let kept = all.iter().filter(|it| it.address != UNPLACED && it.site == *name);
        for it in kept.clone() {
            let shared = it.volumes.values().filter(|it| it.is_shared);
            site.volume_hosts.extend(shared.map(|mount| (mount.id.clone(), it.address)));
            if let Some(&host) = site.host_at.get(&it.address) {
                *site.packing.members[site.families[&it.role]].entry(host).or_default() += 1;
            }
        }
        site.add_tenants(&kept.map(|it| &it.id).collect());
        site
    }

    /// Leaving instances count too, because they go only after their replacements have come.
    fn add_tenants(&mut self, kept: &HashSet<&InstanceId>) {
        let model = self.placer.baseline.model;
        let is_present = |it: &&Instance| {
            let is_kept = kept.contains(&it.placement.id);
            (is_kept || it.phase > Phase::Planned) && !it.is_detached
        };
        for instance in model.instances.values().filter(is_present) {
            let it = &instance.placement;
            let Some(&host) = self.host_at.get(&it.address).filter(|_| it.site == *self.name)
            else {
                continue;
            };
            let earlier = it.promoted_from.iter().chain(&it.takes_over);
            let old = earlier.filter_map(|id| model.instances.get(id)).find(is_present);
            let (claim, old) = (self.claim_of(instance), old.map(|it| self.claim_of(it)));
            self.packing.hosts[host].add(&claim, old.as_ref());
            if !kept.contains(&it.id) && instance.promoted_to.is_none() {
                self.predecessors.insert((&it.role, it.index), instance);
            }
        }
    }

    fn claim_of(&self, instance: &Instance) -> Claim {
        Claim {
            amounts: self.placer.baseline.model.build_of(instance).needs.amounts(0),
            ports: instance.placement.ports.values().copied().collect(),
            is_whole: !instance.placement.shares_host,
        }
    }

    fn assign(
        mut self,
        all: &mut [&mut Placement],
        new: &[usize],
        left_out: &str,
    ) -> Result<(), LowerError> {
        let members = by_shared_volumes(all, new);
        let promoted: HashSet<_> = all.iter().filter_map(|it| it.promoted_from.as_ref()).collect();
        self.predecessors.retain(|_, it| !promoted.contains(&it.placement.id));
        let mut groups = Vec::with_capacity(members.len());
        for members in &members {
            let placements = members.iter().map(|&at| &*all[at]);
            let host = self.fixed_host(placements.clone())?;
            groups.push(Group { requests: placements.map(|it| self.request(it)).collect(), host });
        }
        let choices = self.packing.place(&groups).map_err(|no_room| {
            let members = members[no_room.group].iter().map(|&at| &*all[at]);
            self.explain(members, groups[no_room.group].host.is_some(), no_room, left_out)
        })?;
        for ((members, group), choice) in members.iter().zip(&groups).zip(choices) {
            for (&at, request) in members.iter().zip(&group.requests) {
                self.complete(all[at], request, choice)?;
            }
        }
        Ok(())
    }

    fn predecessor_of(&self, new: &Placement) -> Option<&'a Instance> {
        let (role, _) = self.placer.blueprint.roles.get_key_value(&new.role)?;
        self.predecessors.get(&(role, new.index)).copied()
    }

    /// Whether the new instance must have all the ports that it has been given, on any host.
    fn keeps_ports(&self, new: &Placement) -> bool {
        let is_known = new.is_stable || self.placer.blueprint.roles[&new.role].is_public;
        is_known && self.predecessor_of(new).is_some()
    }

    fn request(&self, new: &Placement) -> Request<'a> {
        let role = &self.placer.blueprint.roles[&new.role];
        let keeps_ports = self.keeps_ports(new);
        let fixed =
            new.ports.iter().filter(|it| keeps_ports || role.build.exports[it.0].number.is_some());
        let ports = fixed.map(|it| *it.1).collect();
        let predecessor = self.predecessor_of(new).map(|instance| {
            let old = &instance.placement;
            let mut volumes = new.volumes.values().filter(|it| !it.is_shared);
            Predecessor {
                host: self.host_at[&old.address],
                claim: self.claim_of(instance),
                must_leave_first: old.name == new.name
                    || !(old.shares_host && new.shares_host)
                    || volumes.any(|it| old.volumes.values().any(|other| other.id == it.id)),
                is_public: role.is_public && old.public_address.is_some(),
            }
        });
        let mut zones = self.placer.zone_names[self.name].iter().copied();
        Request {
            claim: Claim {
                amounts: role.build.needs.amounts(0),
                ports,
                is_whole: !new.shares_host,
            },
            rules: &role.placement,
            family: self.families[&new.role],
            zone: zones.find(|it| role.spreads && new.zone.as_ref() == Some(it)),
            predecessor,
        }
    }

    /// The host that has the volumes or the stable address of these instances, if there is one.
    fn fixed_host<'m>(
        &self,
        members: impl Iterator<Item = &'m Placement>,
    ) -> Result<Option<usize>, LowerError> {
        let (mut found, mut stable): (Option<(&VolumeId, Ipv4Addr)>, _) = (None, None);
        for it in members {
            stable = stable.or(self.placer.stable_hosts.get(&it.id).copied());
            for id in it.volumes.values().map(|it| &it.id) {
                let recorded = || self.placer.baseline.model.volumes.get(id)?.host;
                let Some(host) = self.volume_hosts.get(id).copied().or_else(recorded) else {
                    continue;
                };
                self.placer.check_volume_host(self.name, id, host)?;
                if let Some((other, _)) = found.replace((id, host)).filter(|it| it.1 != host) {
                    return Err(LowerError::VolumesApart {
                        first: other.clone(),
                        second: id.clone(),
                    });
                }
            }
        }
        Ok(found.map(|it| it.1).or(stable).map(|it| self.host_at[&it]))
    }

    fn complete(
        &mut self,
        new: &mut Placement,
        request: &Request,
        choice: Choice,
    ) -> Result<(), LowerError> {
        let old = request.takes_over(choice).and(self.predecessor_of(new));
        new.takes_over = old.map(|it| it.placement.machine().clone());
        let (keeps_ports, host) = (self.keeps_ports(new), &mut self.packing.hosts[choice.host]);
        (new.address, new.zone) = (host.facts.address, host.facts.zone.clone());
        new.public_address = new.public_address.map(|_| host.facts.public_address);
        let exports = &self.placer.blueprint.roles[&new.role].build.exports;
        let picked = |ports: &BTreeMap<_, Ports>| -> Vec<Ports> {
            let picked = ports.iter().filter(|it| !keeps_ports && exports[it.0].number.is_none());
            picked.map(|it| *it.1).collect()
        };
        let is_taken = |port: &Ports| host.ports.iter().any(|it| it.overlaps(*port));
        if picked(&new.ports).iter().any(is_taken) {
            let busy = host.ports.iter().flat_map(|it| it.first()..=it.last()).collect();
            let free = ports::assign(exports, Some(&new.ports), &busy, self.placer.baseline.seed);
            let free = free.filter(|it| !picked(it).iter().any(is_taken));
            new.ports = free.ok_or_else(|| LowerError::NoPorts { role: new.role.clone() })?;
        }
        host.ports.extend(picked(&new.ports));
        Ok(())
    }

    fn explain<'m>(
        &self,
        members: impl Iterator<Item = &'m Placement> + Clone,
        is_fixed: bool,
        NoRoom { shortages, .. }: NoRoom,
        left_out: &str,
    ) -> LowerError {
        let roles: BTreeSet<_> = members.clone().map(|it| format!("`{}`", it.role)).collect();
        let mut what = Vec::from_iter(roles).join(" and ");
        let mut volumes = members.flat_map(|it| it.volumes.values());
        if let Some(volume) = volumes.find(|it| is_fixed || it.is_shared) {
            what += &format!(" on the host of the volume {}", volume.id);
        }
        let described = shortages.iter().take(MAX_DESCRIBED);
        let mut hosts: Vec<_> = described
            .map(|(host, why)| format!("{} {why}", self.packing.hosts[*host].facts.address))
            .collect();
        let more = shortages.len().saturating_sub(MAX_DESCRIBED);
        hosts.extend((more > 0).then(|| format!("{more} more have no room either")));
        hosts.extend(left_out.strip_prefix("; ").map(String::from));
        LowerError::NoRoom { site: self.name.clone(), what, hosts: hosts.join("; ") }
    }
}

/// Groups the new instances so that those with a shared volume in common are together.
fn by_shared_volumes(all: &[&mut Placement], new: &[usize]) -> Vec<Vec<usize>> {
    let mut links = petgraph::unionfind::UnionFind::new(new.len());
    let mut first_users = HashMap::default();
    for (nth, &at) in new.iter().enumerate() {
        for mount in all[at].volumes.values().filter(|it| it.is_shared) {
            links.union(*first_users.entry(&mount.id).or_insert(nth), nth);
        }
    }
    let mut groups = vec![Vec::new(); new.len()];
    new.iter().enumerate().for_each(|(nth, &at)| groups[links.find_mut(nth)].push(at));
    groups.retain(|it| !it.is_empty());
    groups
}
