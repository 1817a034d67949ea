//! Floating IPs: addresses that a cloud allocates for public roles and for traffic between sites.
//!
//! They are reserved before a plan's first step and released after its last. Each one therefore
//! outlives the rules and data that contain it, and no step has to wait for one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Firewall, Key, SystemModel};
use crate::name::{RoleName, SiteName};
use crate::target::{Limits, PLACEHOLDER_RANGE, Placement, Source, Target};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FloatingIp {
    pub site: SiteName,
    /// `None` until the cloud has answered. The record is written before the request is sent.
    pub address: Option<Ipv4Addr>,
    /// The sites whose importers receive this address instead of the private one.
    pub given_to: BTreeSet<SiteName>,
}

impl SystemModel {
    /// The floating IPs that the instances need, for both their current data and the target's.
    pub fn needed_floating_ips(&self, target: &Target) -> BTreeMap<Ipv4Addr, FloatingIp> {
        let cross_site = self.cross_site(target);
        let mut needed = BTreeMap::new();
        for instance in self.instances.values() {
            let it = &instance.placement;
            let public =
                it.public_address.into_iter().chain(instance.exposure.as_ref().map(|it| it.value));
            let public = public.filter(|it| PLACEHOLDER_RANGE.contains(it)).map(|it| (it, None));
            let own = cross_site.get(&(&it.role, &it.site)).map(|sites| (it.address, Some(sites)));
            for (planned, sites) in public.chain(own) {
                let address = self.floating_ips.get(&planned).and_then(|it| it.address);
                let floating_ip =
                    FloatingIp { site: it.site.clone(), address, given_to: BTreeSet::new() };
                let entry = needed.entry(planned).or_insert(floating_ip);
                entry.given_to.extend(sites.into_iter().flatten().cloned());
            }
        }
        needed
    }

    /// The (role, site) pairs whose instances need floating IPs to connect across sites. Each value
    /// is the set of sites whose importers receive those addresses.
    fn cross_site<'a>(
        &'a self,
        target: &'a Target,
    ) -> HashMap<(&'a RoleName, &'a SiteName), BTreeSet<SiteName>> {
        let mut cross_site: HashMap<_, BTreeSet<_>> = HashMap::default();
        if target.limits.routes.is_empty() {
            return cross_site;
        }
        let (mut sites, mut imports) = (HashMap::<_, BTreeSet<_>>::default(), BTreeSet::new());
        for instance in self.instances.values() {
            let Placement { role, site, .. } = &instance.placement;
            sites.entry(role).or_default().insert(site);
            let wanted = target.blueprint.roles.get(role);
            let observed = wanted.into_iter().flat_map(|it| it.observes.keys());
            let in_use = instance.configs_in_use().map(|it| &self.role_configs[&it.role_config]);
            let imported =
                in_use.chain(wanted.map(|it| &it.role_config)).flat_map(|it| it.imports.keys());
            imports.extend(imported.chain(observed).map(|exporter| (role, site, exporter)));
        }
        for (importer, from, exporter) in imports {
            for &to in sites.get(exporter).into_iter().flatten() {
                let route = target.limits.route(from, to).unwrap_or_default();
                if route.source == Source::FloatingIp {
                    cross_site.entry((importer, from)).or_default();
                }
                if route.to_floating_ip {
                    cross_site.entry((exporter, to)).or_default().insert(from.clone());
                }
            }
        }
        cross_site
    }

    pub(super) fn reserve_floating_ips(&mut self, target: &Target) -> Vec<Key> {
        let mut needed = self.needed_floating_ips(target);
        needed.retain(|planned, it| self.floating_ips.get(planned) != Some(it));
        let touched = needed.keys().copied().map(Key::FloatingIp).collect();
        self.floating_ips.extend(needed);
        touched
    }

    /// Call this after a plan has finished and the sites have released the unused addresses.
    pub fn release_floating_ips(&mut self, target: &Target) -> Vec<Key> {
        let needed = self.needed_floating_ips(target);
        let unused = self.floating_ips.extract_if(.., |it, _| !needed.contains_key(it));
        unused.map(|it| Key::FloatingIp(it.0)).collect()
    }

    /// Translates a placeholder to its floating IP, or `None` if that is not allocated yet.
    pub fn real_address(&self, planned: Ipv4Addr) -> Option<Ipv4Addr> {
        if PLACEHOLDER_RANGE.contains(&planned) {
            self.floating_ips.get(&planned)?.address
        } else {
            Some(planned)
        }
    }

    /// The address at which importers at `site` reach a member.
    pub fn address_from(&self, site: &SiteName, member: &Placement) -> Ipv4Addr {
        let given = self.floating_ips.get(&member.address).filter(|it| it.given_to.contains(site));
        given.and_then(|it| it.address).unwrap_or(member.address)
    }

    /// Translates the importers' addresses in a firewall to the source addresses that `site` sees.
    pub fn as_seen_at(&self, site: &SiteName, limits: &Limits, mut firewall: Firewall) -> Firewall {
        if limits.routes.is_empty() {
            return firewall;
        }
        let mut seen: HashMap<_, Vec<_>> = HashMap::default();
        for it in self.instances.values().map(|it| &it.placement) {
            let seen = seen.entry(it.address).or_default();
            match limits.route(&it.site, site).map(|route| route.source) {
                Some(Source::Own) => seen.push(it.address),
                Some(Source::Nat(address)) => seen.push(address),
                // An instance that has a public address connects from that address.
                Some(Source::FloatingIp) => {
                    let planned = it.public_address.into_iter().chain([it.address]);
                    seen.extend(planned.filter_map(|it| self.floating_ips.get(&it)?.address));
                }
                None => {}
            }
        }
        for addresses in firewall.importers.values_mut().flat_map(BTreeMap::values_mut) {
            *addresses =
                addresses.iter().filter_map(|it| seen.get(it)).flatten().copied().collect();
        }
        firewall
    }
}
