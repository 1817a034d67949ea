//! Site-wide work before a change's first step and after its last.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::Ipv4Addr;

use super::{CloudProvider, Outcome, Server, State, jump, security_groups};
use crate::error::Result;
use crate::layout::{Layout, SiteInstance};

impl CloudProvider {
    /// Returns the planned addresses that need a floating IP, including the jump host's.
    pub(super) fn wanted_floating_ips(&self, layout: &Layout) -> BTreeSet<Ipv4Addr> {
        let jump = layout.network.filter(|_| self.needs_jump(layout)).map(jump::address);
        layout.floating_ips.iter().copied().chain(jump).collect()
    }

    pub(super) async fn before_change(
        &self,
        layout: &Layout,
    ) -> Result<BTreeMap<Ipv4Addr, Ipv4Addr>> {
        let mut reserved = BTreeMap::new();
        // A teardown allocates nothing, so that a full quota cannot block it.
        if !layout.is_teardown && !layout.floating_ips.is_empty() {
            let allocated = self.addresses().await?;
            reserved.extend(allocated.iter().rev().map(|it| (it.planned, it.address)));
            for &planned in &layout.floating_ips {
                if let Entry::Vacant(slot) = reserved.entry(planned) {
                    slot.insert(self.ensure_address(planned).await?.address);
                }
            }
        }
        self.reserved.lock().await.extend(reserved.values());
        // A new import can give a floating IP to a server that is already running.
        for SiteInstance { placement, exposure, .. } in layout.running() {
            if exposure.is_none()
                && reserved.contains_key(&placement.address)
                && let Some(server) = self.server_of(placement).await?
            {
                self.assign_floating_ip(placement.address, &server).await?;
            }
        }
        if let Some(network) = layout.network
            && self.will_log_in_through_jump(layout).await?
            && let Err(error) = self.ensure_jump(network).await
            && !layout.is_forced
        {
            return Err(error);
        }
        Ok(reserved)
    }

    async fn will_log_in_through_jump(&self, layout: &Layout) -> Outcome<bool> {
        if !self.needs_jump(layout) || (layout.is_forced && layout.is_teardown) {
            return Ok(false);
        }
        let mut servers = self.cloud.servers(None).await?;
        servers.retain(|server| match server.state {
            State::Running => true,
            State::Stopped(_) => !layout.is_teardown,
            _ => false,
        });
        let is_up = |name: &str| servers.iter().any(|it| it.name == name);
        Ok(layout.running().any(|it| !it.build.method.is_immutable() && is_up(&it.placement.name)))
    }

    pub(super) async fn after_change(&self, layout: &Layout) -> Result<()> {
        let cloud = &self.cloud;
        if !self.needs_jump(layout) {
            self.delete_servers(jump::NAME).await?;
        }
        let (servers, groups, addresses) =
            tokio::try_join!(cloud.servers(None), cloud.groups(None), self.addresses())?;
        // A create request whose answer was lost can take effect after its retry.
        let is_live = |it: &&Server| it.port.is_some() && it.state == State::Running;
        let live: HashSet<_> = servers.iter().filter(is_live).map(|it| &it.name).collect();
        for server in &servers {
            if server.port.is_none()
                && server.state != State::Deleting
                && live.contains(&server.name)
            {
                cloud.delete_server(server).await?;
            }
        }
        let (needed, mut seen) = (self.wanted_floating_ips(layout), HashSet::new());
        for address in &addresses {
            if !needed.contains(&address.planned) || !seen.insert(address.planned) {
                self.release(address).await?;
            }
        }

        self.groups.lock().await.clear();
        let mut ids = BTreeMap::new();
        for firewall in layout.site_firewalls.values() {
            let (name, rules) = (firewall.role.as_str(), self.rules_of(firewall).await?);
            let up_to_date = groups.iter().find(|it| it.name == name).filter(|group| {
                let (missing, extra) = security_groups::differences(group, &rules);
                missing.is_empty() && extra.is_empty()
            });
            let id = match up_to_date {
                Some(group) => group.id.clone(),
                None => self.group(name, Some(rules)).await?,
            };
            ids.insert(name, id);
        }
        let placements = layout.instances.iter().map(|it| &it.placement);
        let roles: BTreeMap<_, _> = placements.map(|it| (&it.name, it.role.as_str())).collect();
        let mut in_use: BTreeSet<_> = ids.values().cloned().collect();
        for server in servers.iter().filter(|it| it.port.is_some()) {
            match roles.get(&server.name).map(|role| BTreeSet::from([ids[role].clone()])) {
                Some(wanted) if wanted != server.groups => {
                    cloud.set_groups(server, &wanted).await?
                }
                Some(_) => {}
                None => in_use.extend(server.groups.iter().cloned()),
            }
        }
        for group in groups.iter().filter(|it| !in_use.contains(&it.id)) {
            cloud.remove_group(group).await?;
        }
        self.reconcile_disks(layout).await?;
        Ok(cloud.finish().await?)
    }

    /// Removes every resource with the owner tags, except volumes.
    pub(super) async fn clear(&self) -> Outcome<()> {
        let servers = self.cloud.servers(None).await?;
        for name in BTreeSet::from_iter(servers.into_iter().map(|it| it.name)) {
            self.delete_servers(&name).await?;
        }
        for address in self.addresses().await? {
            self.release(&address).await?;
        }
        self.groups.lock().await.clear();
        for group in self.cloud.groups(None).await? {
            self.cloud.remove_group(&group).await?;
        }
        self.cloud.remove_network().await
    }
}
