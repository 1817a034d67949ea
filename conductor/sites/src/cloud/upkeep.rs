//! What is put right at a whole site before a change and after it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::Ipv4Addr;

use super::{Backoff, Disk, DiskState, Fault, Fleet, Group, Outcome, State, jump, walls};
use crate::error::Result;
use crate::layout::{Layout, Standing};
use crate::ssh::{self, Door};

impl Fleet {
    /// The layout's outer addresses, and the jump host's.
    pub(super) fn floating_ip_of(&self, layout: &Layout) -> BTreeSet<Ipv4Addr> {
        let jump = layout.network.filter(|_| self.needs_jump(layout)).map(jump::address);
        layout.floating_ips.iter().copied().chain(jump).collect()
    }

    pub(super) async fn before_change(
        &self,
        layout: &Layout,
    ) -> Result<BTreeMap<Ipv4Addr, Ipv4Addr>> {
        let mut reserved = BTreeMap::new();
        // A removal must not wait for a quota.
        let wanted = || layout.floating_ips.iter().filter(|_| !layout.is_teardown);
        if wanted().next().is_some() {
            reserved
                .extend(self.addresses().await?.iter().rev().map(|it| (it.planned, it.address)));
        }
        for &planned in wanted() {
            if let std::collections::btree_map::Entry::Vacant(slot) = reserved.entry(planned) {
                slot.insert(self.ensure_address(planned).await?.address);
            }
        }
        self.reserved.lock().await.extend(reserved.values());
        // A new import can give an address to a server that runs already.
        for it in layout
            .running()
            .filter(|it| it.exposure.is_none() && reserved.contains_key(&it.placement.address))
        {
            if let Some(server) = self.server_of(&it.placement).await? {
                self.lead(it.placement.address, &server).await?;
            }
        }
        if let Some(network) = layout
            .network
            .filter(|_| self.needs_jump(layout) && !(layout.is_forced && layout.is_teardown))
        {
            let servers = self.cloud.servers(None).await?;
            let is_up = |it: &Standing| {
                servers.iter().any(|server| {
                    let may_be_started =
                        matches!(server.state, State::Stopped(_)) && !layout.is_teardown;
                    server.name == it.placement.name
                        && (server.state == State::Running || may_be_started)
                })
            };
            if layout.running().any(|it| !it.build.method.is_immutable() && is_up(it)) {
                self.ensure_jump(network)
                    .await
                    .or_else(|error| if layout.is_forced { Ok(()) } else { Err(error) })?;
            }
        }
        Ok(reserved)
    }

    pub(super) async fn after_change(&self, layout: &Layout) -> Result<()> {
        let cloud = &self.cloud;
        if !self.needs_jump(layout) {
            self.delete_servers(jump::NAME).await?;
        }
        let (servers, groups, addresses) =
            tokio::try_join!(cloud.servers(None), cloud.groups(None), self.addresses())?;
        // A create that was thought lost can land after its repetition.
        let has_port = |name: &str| {
            servers
                .iter()
                .any(|it| it.name == name && it.port.is_some() && it.state == State::Running)
        };
        for double in servers
            .iter()
            .filter(|it| it.port.is_none() && it.state != State::Deleting && has_port(&it.name))
        {
            cloud.delete_server(double).await?;
        }
        let (floating_ips, mut seen) = (self.floating_ip_of(layout), HashSet::new());
        for address in addresses
            .iter()
            .filter(|it| !floating_ips.contains(&it.planned) || !seen.insert(it.planned))
            .collect::<Vec<_>>()
        {
            self.release(address).await?;
        }

        self.groups.lock().await.clear();
        let mut ids = BTreeMap::new();
        for wall in layout.walls.values() {
            let (name, rules) = (wall.role.as_str(), self.rules_of(wall).await?);
            let is_exact = |it: &&Group| matches!(walls::differences(it, &rules), (missing, extra) if missing.is_empty() && extra.is_empty());
            let exact =
                groups.iter().find(|it| it.name == name).filter(is_exact).map(|it| it.id.clone());
            ids.insert(
                name,
                match exact {
                    Some(id) => id,
                    None => self.group(name, Some(rules)).await?,
                },
            );
        }
        let roles: BTreeMap<_, _> = layout
            .instances
            .iter()
            .map(|it| (&it.placement.name, it.placement.role.as_str()))
            .collect();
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
        self.size_disks(layout).await?;
        Ok(cloud.finish().await?)
    }

    async fn size_disks(&self, layout: &Layout) -> Result<()> {
        if layout.volumes.is_empty() {
            return Ok(());
        }
        let disks = self.disks(None).await?;
        // A create that was repeated has left an empty one. A later one of the name may be a restored backup.
        for (nth, double) in disks.iter().enumerate().filter(|it| it.1.state == DiskState::Free) {
            let is_used =
                |it: &Disk| it.name == double.name && matches!(it.state, DiskState::Attached(_));
            if disks[..nth].iter().any(|it| {
                is_used(it) && it.created > 0 && (0..240).contains(&(double.created - it.created))
            }) {
                self.cloud.delete_disk(double).await?;
            }
        }
        for it in layout.running().filter(|it| !it.placement.volumes.is_empty()) {
            let (mut own, mut has_grown) = (Vec::new(), false);
            for (key, mount) in &it.placement.volumes {
                let found = disks.iter().find(|it| it.name == mount.id.as_str());
                let Some((disk, &size)) = found.zip(it.build.options.sizes.get(key)) else {
                    continue;
                };
                if disk.gibibytes < size.gibibytes() {
                    let advised = |fault| {
                        Fault::Refused(format!(
                            "{fault}. To do without, run `ancor environment rollback`"
                        ))
                    };
                    self.grow(disk, size).await.map_err(advised)?;
                    has_grown = true;
                }
                own.push((disk, size.gibibytes()));
            }
            // An earlier commit may have ended between growing a disk and growing what is on it.
            if (has_grown || !layout.is_forced)
                && own.len() == it.placement.volumes.len()
                && !it.build.method.is_immutable()
            {
                let script = ssh::grow_script(
                    own.iter()
                        .enumerate()
                        .map(|(nth, &(disk, size))| (self.cloud.device_paths(disk, nth), size)),
                );
                let grown = async {
                    self.open(&it.placement)
                        .await?
                        .administer("grow the file system", &script, &[], &[])
                        .await
                };
                grown
                    .await
                    .map(drop)
                    .or_else(|error| if has_grown { Err(error) } else { Ok(()) })?;
            }
        }
        Ok(())
    }

    async fn grow(&self, disk: &Disk, size: ancor_compiler::requirement::Size) -> Outcome<()> {
        let (mut backoff, mut is_asked) = (Backoff::new(), false);
        while let Some(disk) =
            self.settled_disk(&disk.name).await?.filter(|it| it.gibibytes < size.gibibytes())
        {
            match &disk.state {
                DiskState::Failed(state) => {
                    return Err(Fault::Refused(format!(
                        "the volume {} could not grow: it is {state}",
                        disk.name
                    )));
                }
                _ if is_asked => {
                    backoff.poll(|| format!("the volume {} has not grown", disk.name)).await?
                }
                _ => match self.cloud.grow_disk(&disk, size).await {
                    Err(fault @ Fault::Unsure(_)) => backoff.after(fault).await?,
                    outcome => is_asked = outcome.map(|()| true)?,
                },
            }
        }
        Ok(())
    }

    /// Removes all that carries the brand, but for volumes.
    pub(super) async fn clear(&self) -> Outcome<()> {
        for name in
            self.cloud.servers(None).await?.into_iter().map(|it| it.name).collect::<BTreeSet<_>>()
        {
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
