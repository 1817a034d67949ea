//! Chooses a new instance's machine: a flavor and an address in a zone, or a host from a pool.

use std::net::Ipv4Addr;

use super::placement::Placer;
use super::sharing::UNPLACED;
use super::{Flavor, ImageNeeds, LowerError, MachineSource, PoolHost, Seed, ZoneRange};
use crate::blueprint::RoleBlueprint;
use crate::name::{RoleName, SiteName};
use crate::requirement::Needs;
use crate::target::{PLACEHOLDER_RANGE, Placement};

/// One index of a role, with the site and zone chosen for it.
#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    pub name: &'a RoleName,
    pub role: &'a RoleBlueprint,
    pub index: u32,
    pub site: &'a SiteName,
    pub zone: Option<&'a String>,
    /// The instance that has the index now.
    pub before: Option<&'a Placement>,
}

impl<'a> Slot<'a> {
    /// The stable instance whose identity the new instance takes over.
    pub fn kept(&self) -> Option<&'a Placement> {
        self.before.filter(|it| it.is_stable && self.role.is_stable)
    }
}

pub(super) struct Machine {
    pub address: Ipv4Addr,
    pub zone: Option<String>,
    pub flavor: Option<String>,
}

impl Placer<'_> {
    pub(super) fn machine(&mut self, slot: Slot, seed: &Seed) -> Result<Machine, LowerError> {
        let (network, site) = (self.networks[slot.site], slot.site.clone());
        let moves = |it: &&Placement| {
            it.site != site
                || slot.zone.is_some_and(|zone| it.zone.as_ref() != Some(zone))
                || !network.contains(&it.address)
                || self.needs_public_subnet(it)
        };
        if let Some(kept) = slot.kept().filter(moves) {
            let (role, instance) = (slot.name.clone(), kept.name.clone());
            return Err(LowerError::StableMoves { role, instance });
        }
        let kept = slot.kept().map(|it| Machine {
            address: it.address,
            zone: it.zone.clone(),
            flavor: None,
        });
        let (flavors, zones, kept) = match (&self.sites[slot.site].machine_source, kept) {
            (MachineSource::Cloud { flavors, zones }, kept) => (flavors, zones, kept),
            (MachineSource::Pool { .. }, Some(machine))
                if !self.hosts.get(&machine.address).is_some_and(|it| can_run(it, slot.role)) =>
            {
                let (role, host) = (slot.name.clone(), machine.address);
                return Err(LowerError::StableHost { site, role, host });
            }
            (MachineSource::Pool { .. }, _) if self.packed_sites.contains(slot.site) => {
                return Ok(Machine { address: UNPLACED, zone: slot.zone.cloned(), flavor: None });
            }
            (_, Some(machine)) => return Ok(machine),
            (MachineSource::OnDemand, None) => {
                let range = self.sites[slot.site].range_within(network);
                // If the range is full, the old instance leaves first and passes on its address.
                let predecessor = slot.before.filter(|it| {
                    it.site == site && it.promoted_from.is_none() && network.contains(&it.address)
                });
                let address = self
                    .addresses
                    .private(range, seed)
                    .or_else(|full| predecessor.map(|it| it.address).ok_or(full))?;
                return Ok(Machine { address, zone: None, flavor: None });
            }
            (MachineSource::Pool { hosts, left_out, .. }, None) => {
                let PoolHost { address, zone, .. } = self.host(slot, hosts, left_out)?.clone();
                return Ok(Machine { address, zone, flavor: None });
            }
        };
        let flavor = Some(self.flavor(slot, flavors)?.name.clone());
        if let Some(machine) = kept {
            return Ok(Machine { flavor, ..machine });
        }
        let data =
            self.reusable.of_index(slot.name, slot.role, slot.index).filter(|it| it.1.site == site);
        let zone = match (slot.zone, data) {
            (Some(name), Some((id, _))) => match zones.iter().find(|it| it.name == *name) {
                None => {
                    return Err(LowerError::NoZone { site, id: id.clone(), zone: name.clone() });
                }
                zone => zone,
            },
            (None, Some(_)) => None,
            (name, None) => zones.iter().find(|it| Some(&it.name) == name).or(zones.first()),
        };
        let private =
            zone.and_then(|it| it.private_range).filter(|_| !self.may_be_public(slot.name));
        let range = private.or(zone.map(|it| it.range));
        let range = range.unwrap_or(ZoneRange::Whole).within(network);
        let address = self.addresses.in_cloud(range, seed)?;
        Ok(Machine { address, zone: zone.map(|it| it.name.clone()), flavor })
    }

    fn flavor<'f>(&self, slot: Slot, flavors: &'f [Flavor]) -> Result<&'f Flavor, LowerError> {
        let needs = slot.role.build.needs.or(Needs::FALLBACK);
        let (os, anything) = (slot.role.build.os(), ImageNeeds::default());
        let image = self.sites[slot.site].images.get(os).unwrap_or(&anything);
        Flavor::smallest(flavors, needs, image).ok_or_else(|| {
            let (site, role) = (slot.site.clone(), slot.name.clone());
            if Flavor::smallest(flavors, needs, &anything).is_none() {
                return LowerError::NoFlavor { site, role, needs };
            }
            LowerError::NoFlavorForImage { site, role, os: os.into(), image: image.to_string() }
        })
    }

    /// Prefers the host with the index's data, then a free host, then the replaced instance's host.
    fn host<'h>(
        &mut self,
        slot: Slot,
        hosts: &'h [PoolHost],
        left_out: &str,
    ) -> Result<&'h PoolHost, LowerError> {
        let (site, needs) = (slot.site.clone(), slot.role.build.needs);
        let data =
            self.reusable.of_index(slot.name, slot.role, slot.index).filter(|it| it.1.site == site);
        if let Some((id, host)) = data.and_then(|(id, volume)| Some((id.clone(), volume.host?))) {
            self.check_volume_host(&site, &id, host)?;
            let found = hosts.iter().find(|it| it.address == host);
            return found.ok_or(LowerError::HostLost { site, id, host });
        }
        let fitting = || hosts.iter().filter(|it| can_run(it, slot.role));
        let free = fitting().filter(|it| self.addresses.is_free(it.address));
        let free = free.min_by_key(|it| {
            (slot.zone.is_some() && it.zone.as_ref() != slot.zone, it.has.cpu, it.has.memory)
        });
        let held = slot.before.filter(|it| it.site == site).map(|it| it.address);
        let own = || fitting().find(|it| Some(it.address) == held);
        let host = free.or_else(own).ok_or_else(|| {
            let needs = (!needs.is_empty()).then(|| format!(" with its `needs` of {needs}"));
            let labels = slot.role.placement.labels.iter();
            let labels: String =
                labels.map(|(key, it)| format!(", labelled `{key}: {it}`")).collect();
            let drained = hosts.iter().filter(|it| it.is_drained);
            let drained: String =
                drained.map(|it| format!("; {} is drained", it.address)).collect();
            let why = needs.unwrap_or_default() + &labels + &drained + left_out;
            LowerError::NoHost { site, role: slot.name.clone(), why }
        })?;
        self.addresses.hold(host.address);
        Ok(host)
    }

    /// The public address for the instance at `address`. It is inherited if the site can move it.
    pub(super) fn public_address(
        &mut self,
        slot: Slot,
        address: Ipv4Addr,
    ) -> Result<Option<Ipv4Addr>, LowerError> {
        if !slot.role.is_public {
            return Ok(None);
        }
        let (range, before) = match &self.sites[slot.site].machine_source {
            MachineSource::OnDemand => {
                (self.networks[slot.site], slot.before.filter(|it| !it.is_pooled))
            }
            MachineSource::Cloud { .. } => {
                (PLACEHOLDER_RANGE, slot.before.filter(|it| it.site == *slot.site))
            }
            MachineSource::Pool { .. } => {
                let declared = self.hosts.get(&address).map(|it| it.public_address);
                let held = || slot.before.filter(|it| it.address == address)?.public_address;
                return Ok(declared.or_else(held).or(Some(address)));
            }
        };
        match before.and_then(|it| it.public_address).filter(|it| range.contains(it)) {
            None => {
                let seed = self.baseline.seed.derive(&format!("{} {}", slot.name, slot.index));
                self.addresses.public(self.sites[slot.site].range_within(range), &seed).map(Some)
            }
            inherited => Ok(inherited),
        }
    }
}

/// Whether the host could run an instance of the role if it ran nothing else.
fn can_run(host: &PoolHost, role: &RoleBlueprint) -> bool {
    !host.is_drained
        && role.build.needs.are_met_by(host.has)
        && role.placement.missing_label(&host.labels).is_none()
}
