//! Checks that a cloud has the images, routes and quota for a plan, before anything is created.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ancor_compiler::lower::SiteFacts;
use ancor_compiler::plan::{Action, Operation, Plan, Step};
use ancor_compiler::requirement::Needs;
use ancor_compiler::system::Phase;
use ancor_compiler::verify::peak;

use super::error::Shortfall;
use super::{CloudError, CloudProvider, DEBIAN_RELEASES, Resource, State, jump, security_groups};
use crate::error::Result;
use crate::layout::{Layout, SiteInstance};

impl CloudProvider {
    pub(super) async fn check_plan(&self, layout: &Layout, plan: &Plan) -> Result<()> {
        let site = self.site.name.clone();
        let planned: Vec<_> =
            layout.instances.iter().filter(|it| it.phase < Phase::Created).collect();
        self.check_internet_routes(&planned).await?;
        self.check_private_subnets(layout).await?;
        self.check_volume_names(&planned).await?;
        let jump_os = if self.needs_jump(layout) { Some(self.os_of_jump().await?) } else { None };
        for os in planned.iter().map(|it| it.build.os()).chain(jump_os).collect::<BTreeSet<_>>() {
            self.images_of(os).await?;
        }
        let only_for_jump = layout.floating_ips.is_empty();
        if (!only_for_jump || jump_os.is_some()) && !self.capabilities().await?.has_addresses {
            return Err(CloudError::NoPublicAddresses { site, only_for_jump }.into());
        }

        let demand = self.demand(layout, plan).await?;
        let mut shortfalls = Vec::new();
        for quota in self.cloud.quotas().await?.into_iter().filter(|it| it.limit >= 0) {
            let needed = demand.get(&quota.resource).copied().unwrap_or(0);
            let left = (quota.limit - quota.used).max(0);
            if needed > left {
                shortfalls.push(Shortfall { quota: quota.name, needed, left, limit: quota.limit });
            }
        }
        match shortfalls.is_empty() {
            true => Ok(()),
            false => Err(CloudError::QuotaExceeded { site, shortfalls }.into()),
        }
    }

    /// Debian's stock image installs packages from the internet. An image that the site names is
    /// exempt, because it may contain the packages or use a mirror.
    async fn check_internet_routes(&self, planned: &[&SiteInstance]) -> Result<()> {
        let isolated = &self.capabilities().await?.isolated_zones;
        for SiteInstance { placement, build, .. } in planned {
            let os = build.os();
            let is_stock = DEBIAN_RELEASES.contains(&os) && !self.options.images.contains_key(os);
            let installs = build.method.manages_machine() || !build.packages.is_empty();
            let zone = placement.zone.clone().filter(|it| isolated.contains(it));
            if let Some(zone) = zone.filter(|_| is_stock && installs) {
                let role = placement.role.clone();
                return Err(CloudError::NoInternetRoute { role, zone }.into());
            }
        }
        Ok(())
    }

    /// An instance that talks to another site over the internet needs a public address of its own.
    async fn check_private_subnets(&self, layout: &Layout) -> Result<()> {
        let zones = &self.capabilities().await?.zones;
        let network = layout.network.unwrap_or_default();
        for SiteInstance { placement, .. } in &layout.instances {
            if layout.floating_ips.contains(&placement.address)
                && SiteFacts::is_private(zones, network, placement.address)
            {
                let (role, site) = (placement.role.clone(), self.site.name.clone());
                return Err(CloudError::FloatingIpInPrivateSubnet { role, site }.into());
            }
        }
        Ok(())
    }

    /// A replacement finds its volume by name, and would get the older of two with the same name.
    async fn check_volume_names(&self, planned: &[&SiteInstance]) -> Result<()> {
        let mounts = planned.iter().flat_map(|it| it.placement.volumes.values());
        let names: BTreeSet<_> = mounts.map(|it| it.id.as_str()).collect();
        let mut disks = if names.is_empty() { Vec::new() } else { self.cloud.disks(None).await? };
        disks.retain(|it| names.contains(it.name.as_str()));
        for (nth, used) in disks.iter().enumerate().filter(|it| it.1.holder.is_some()) {
            if let Some(older) = disks[..nth].iter().find(|it| it.name == used.name) {
                let [name, attached, older] = [&used.name, &used.id, &older.id].map(String::clone);
                return Err(CloudError::AmbiguousVolume { name, attached, older }.into());
            }
        }
        Ok(())
    }

    /// Returns the peak amount of each resource that the plan adds.
    async fn demand(&self, layout: &Layout, plan: &Plan) -> Result<BTreeMap<Resource, i64>> {
        let cloud = &self.cloud;
        let (servers, groups, addresses) =
            tokio::try_join!(cloud.servers(None), cloud.groups(None), cloud.addresses())?;
        let has_volumes = layout.instances.iter().any(|it| !it.placement.volumes.is_empty());
        let disks = if has_volumes { cloud.disks(None).await? } else { Vec::new() };
        let booted = servers.iter().filter(|it| it.state != State::Unbooted);
        let booted: BTreeSet<_> = booted.map(|it| it.name.as_str()).collect();
        let makes_jump = self.needs_jump(layout) && !booted.contains(jump::NAME);
        let jump = if makes_jump { Some(self.jump_flavor().await?.has) } else { None };

        let flavors = &self.capabilities().await?.flavors;
        let size = |instance: &SiteInstance| {
            let name = instance.placement.flavor.as_ref()?;
            flavors.iter().find(|it| it.name == *name).map(|it| it.has)
        };
        let here: HashMap<_, _> =
            layout.instances.iter().map(|it| (&it.placement.id, it)).collect();
        type Weight = fn(Needs) -> i64;
        let weights: [(_, Weight); 3] = [
            (Resource::Servers, |_| 1),
            (Resource::Cores, |it| it.cpu.unwrap_or(0).into()),
            (Resource::MemoryMib, |it| it.memory.map_or(0, |it| (it.0 >> 20) as i64)),
        ];
        let mut demand = BTreeMap::new();
        for (resource, weight) in weights {
            let change = |step: &Step| {
                let Action::Instance { id, operation } = &step.action else { return 0 };
                let Some(&instance) = here.get(id) else { return 0 };
                let is_detached = || {
                    let detach = Action::Instance { id: id.clone(), operation: Operation::Detach };
                    !instance.placement.volumes.is_empty()
                        && plan.steps.iter().any(|it| it.action == detach)
                };
                let is_booted = booted.contains(instance.placement.name.as_str());
                let sign = match operation {
                    Operation::Create if !is_booted => 1,
                    Operation::Detach if is_booted => -1,
                    Operation::Destroy if is_booted && !is_detached() => -1,
                    _ => 0,
                };
                sign * weight(size(instance).unwrap_or_default())
            };
            demand.insert(resource, peak(plan, change)? + jump.map_or(0, weight));
        }

        let mut add =
            |resource, amount: usize| *demand.entry(resource).or_default() += amount as i64;
        let mut wanted =
            Vec::from_iter(self.needs_jump(layout).then(|| (jump::NAME, self.rules_of_jump())));
        for firewall in layout.site_firewalls.values() {
            wanted.push((firewall.role.as_str(), self.rules_of(firewall).await?));
        }
        add(Resource::RulesOfOneGroup, wanted.iter().map(|it| it.1.len()).max().unwrap_or(0));
        for (name, rules) in &wanted {
            let group = groups.iter().find(|it| it.name == *name);
            add(Resource::Groups, group.is_none().into());
            // A new group starts with two egress rules.
            let missing = group.map(|group| security_groups::differences(group, rules).0.len());
            add(Resource::Rules, missing.unwrap_or(rules.len() + 2));
        }
        let mut unallocated = self.wanted_floating_ips(layout);
        unallocated.retain(|planned| addresses.iter().all(|it| it.planned != *planned));
        add(Resource::Addresses, unallocated.len());
        let lacks_network = layout.network.is_some() && cloud.has_network().await? == Some(false);
        add(Resource::Networks, lacks_network.into());
        let mut sizes = BTreeMap::new();
        for instance @ SiteInstance { placement, build, phase, .. } in &layout.instances {
            sizes.extend(placement.volumes.iter().filter_map(|(key, mount)| {
                Some((mount.id.as_str(), build.options.sizes.get(key)?.gibibytes()))
            }));
            // A flavor without a disk boots from a volume, which also counts.
            if *phase < Phase::Created && size(instance).is_some_and(|it| it.disk.is_none()) {
                let root = build.needs.or(Needs::FALLBACK).disk;
                sizes.extend(root.map(|disk| (placement.name.as_str(), disk.gibibytes())));
            }
        }
        for (name, size) in sizes {
            let has = disks.iter().find(|it| it.name == name).map(|it| it.gibibytes);
            add(Resource::Disks, has.is_none().into());
            add(Resource::DiskGib, size.saturating_sub(has.unwrap_or(0)) as usize);
        }
        Ok(demand)
    }
}
