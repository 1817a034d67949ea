//! Making and removing a server, with its disks and its outer address.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Instant;

use ancor_compiler::requirement::{Needs, Size};
use ancor_compiler::target::Placement;
use ipnet::Ipv4Net;

use super::{
    Address, Backoff, Boot, Disk, DiskState, Fault, Fleet, Outcome, Server, State, ensure,
};
use crate::error::Result;
use crate::layout::Machine;
use crate::provider::volume_is_gone;
use crate::settings::Strictness;
use crate::ssh::{Backing, mount_script};

/// How many listings may lack a server that has been booted, on a cloud whose listings do not lag.
const MOST_UNSEEN: u32 = 12;

pub(super) struct Order<'a> {
    pub name: &'a str,
    pub network: Ipv4Net,
    pub address: Ipv4Addr,
    pub zone: Option<&'a str>,
    pub flavor: &'a str,
    pub os: &'a str,
    pub needs: Needs,
    pub groups: BTreeSet<String>,
    pub user_data: &'a str,
    pub profile: Option<&'a str>,
    pub kept_apart: Option<(&'a str, Strictness)>,
}

impl Fleet {
    /// Returns once it runs, with its disks and its address.
    pub(super) async fn launch(
        &self,
        machine: &Machine,
        disks: &[Disk],
        user_data: &str,
    ) -> Result<()> {
        let Machine { placement, build, wall, family, .. } = machine;
        let (role, family) = (placement.role.as_str(), family.as_str());
        let order = Order {
            name: &placement.name,
            network: wall.network,
            address: placement.address,
            zone: placement.zone.as_deref(),
            flavor: placement.flavor.as_deref().unwrap_or_default(),
            os: build.os(),
            needs: build.needs.or(Needs::FALLBACK),
            groups: BTreeSet::from([self.group(placement.role.as_str(), None).await?]),
            user_data,
            profile: self.cloud.profile_of(role),
            kept_apart: self.options.anti_affinity.of(&[family, role]).map(|it| (family, *it)),
        };
        let server = self.ensure_server(&order).await?;
        for (nth, disk) in disks.iter().enumerate() {
            self.ensure_attached(&server, &disk.name, nth).await?;
        }
        if machine.is_floating_ip {
            self.lead(placement.address, &server).await?;
        }
        Ok(())
    }

    pub(super) async fn ensure_server(&self, order: &Order<'_>) -> Result<Server> {
        let Order { name, network, address, zone, user_data, profile, kept_apart, .. } = *order;
        // What an earlier try has left is adopted only if it is one sound server.
        let mut found = self.cloud.servers(Some(name)).await?;
        if found.iter().any(|it| matches!(it.state, State::Unknown(_))) {
            found = self.await_built(name, "").await?;
        }
        if let [server @ Server { state: State::Running, port: Some(_), .. }] = &found[..] {
            return Ok(server.clone());
        }
        let flavor = self.offer().await?.flavors.iter().find(|it| it.name == order.flavor);
        let flavor = flavor.ok_or_else(|| {
            Fault::Refused(format!(
                "the flavor `{}` is not on offer any more. Plan again",
                order.flavor
            ))
        })?;
        let image = self.image_for(order.os, flavor).await?;
        let disk = order.needs.disk.max(image.least.disk).unwrap_or(Size(1));
        for _ in 0..3 {
            if found.len() > 1
                || found.iter().any(|it| it.state == State::Running && it.port.is_none())
                || found.iter().any(|it| {
                    !matches!(it.state, State::Unbooted | State::Building | State::Running)
                })
            {
                self.delete_servers(name).await?;
            }
            let token = format!("{:032x}", rand::random::<u128>());
            let boot = Boot {
                name,
                token: &token,
                network,
                address,
                zone,
                flavor,
                image: &image.id,
                disk,
                groups: &order.groups,
                user_data,
                profile,
                kept_apart,
            };
            let is_booted = || async {
                Ok(self
                    .cloud
                    .servers(Some(name))
                    .await?
                    .iter()
                    .any(|it| it.state != State::Unbooted)
                    .then_some(()))
            };
            ensure(is_booted, || self.cloud.boot(&boot)).await?;
            found = self.await_built(name, &token).await?;
            match &found[..] {
                [Server { state: State::Failed(why) | State::Stopped(why), .. }] => {
                    return Err(
                        Fault::Refused(format!("the server {name} did not start: {why}")).into()
                    );
                }
                [server] if server.state == State::Running && server.port.is_some() => {
                    return Ok(server.clone());
                }
                _ => {}
            }
        }
        Err(Fault::Refused(format!(
            "the cloud keeps making two servers named {name}, or one with no address"
        ))
        .into())
    }

    /// `token` is that of the boot, if this process has asked for it.
    async fn await_built(&self, name: &str, token: &str) -> Outcome<Vec<Server>> {
        let (mut backoff, mut unseen, began) = (Backoff::new(), 0, Instant::now());
        loop {
            let found = self.cloud.servers(Some(name)).await?;
            let still = found.iter().find_map(|it| match &it.state {
                State::Building => Some("being built"),
                State::Unknown(state) => Some(state.as_str()),
                _ => None,
            });
            if found.iter().all(|it| it.state == State::Unbooted) {
                // A listing can lag behind a boot, but a server can also be gone as soon as it has failed.
                unseen += 1;
                let why = if unseen < MOST_UNSEEN {
                    None
                } else {
                    self.cloud.why_gone(name, token).await?
                };
                if why.is_some() || (unseen >= MOST_UNSEEN && began.elapsed() >= self.cloud.lag()) {
                    let why = why.unwrap_or("it was gone as soon as it was made".into());
                    return Err(Fault::Refused(format!("the server {name} did not start: {why}")));
                }
            } else if still.is_none() {
                return Ok(found);
            }
            backoff
                .poll(|| format!("the server {name} is still {}", still.unwrap_or("not listed")))
                .await?;
        }
    }

    /// Returns once nothing of that name is left.
    pub(super) async fn delete_servers(&self, name: &str) -> Outcome<()> {
        let mut backoff = Backoff::new();
        loop {
            let found = self.cloud.servers(Some(name)).await?;
            if found.is_empty() {
                return Ok(());
            }
            for server in found.iter().filter(|it| it.state != State::Deleting) {
                self.cloud.delete_server(server).await?;
            }
            if found.iter().any(|it| it.state != State::Unbooted) {
                backoff.poll(|| format!("the server {name} is still being deleted")).await?;
            }
        }
    }

    /// Of several with one name, the one that is attached comes first, and then the oldest.
    pub(super) async fn disks(&self, name: Option<&str>) -> Outcome<Vec<Disk>> {
        let mut disks = self.cloud.disks(name).await?;
        disks.sort_by_key(|it| it.holder.is_none());
        Ok(disks)
    }

    /// In the order of their keys. One that has had data is never made again, empty.
    pub(super) async fn ensure_disks(&self, machine: &Machine) -> Outcome<Vec<Disk>> {
        let mut disks = Vec::new();
        for (key, mount) in &machine.placement.volumes {
            let (name, size) = (mount.id.as_str(), machine.size_of(key));
            let find = || async { Ok(self.disks(Some(name)).await?.into_iter().next()) };
            if !machine.used_volumes.contains(&mount.id)
                && let Some(Disk { state: DiskState::Failed(_), .. }) = find().await?
            {
                self.delete_disks(name).await?;
            }
            let create = || async {
                if machine.used_volumes.contains(&mount.id) {
                    return Err(Fault::Refused(volume_is_gone(&mount.id)));
                }
                self.cloud.create_disk(name, size, machine.placement.zone.as_deref()).await
            };
            disks.push(ensure(find, create).await?);
        }
        Ok(disks)
    }

    /// A disk once it is in no passing state, or `None` if there is none.
    pub(super) async fn settled_disk(&self, name: &str) -> Outcome<Option<Disk>> {
        let mut backoff = Backoff::new();
        loop {
            match self.disks(Some(name)).await?.into_iter().next() {
                Some(Disk { state: DiskState::Busy(state), .. }) => {
                    backoff.poll(|| format!("the volume {name} is still {state}")).await?
                }
                disk => return Ok(disk),
            }
        }
    }

    async fn ensure_attached(&self, server: &Server, name: &str, nth: usize) -> Outcome<()> {
        let (mut waiting, mut trying) = (Backoff::new(), Backoff::new());
        loop {
            match self.settled_disk(name).await? {
                Some(Disk { state: DiskState::Attached(holder), .. }) if holder == server.id => {
                    return Ok(());
                }
                Some(Disk { state: DiskState::Failed(state), .. }) => {
                    return Err(Fault::Refused(format!(
                        "the volume {name} is in the state {state}. Ask the cloud's operator why"
                    )));
                }
                Some(disk @ Disk { state: DiskState::Free, .. }) => {
                    match self.cloud.attach(server, &disk, nth).await {
                        Err(fault @ (Fault::Unsure(_) | Fault::Conflict(_))) => {
                            trying.after(fault).await?
                        }
                        outcome => outcome?,
                    }
                }
                // The cloud is yet to list it, or to take it from the server that has been deleted.
                _ => {}
            }
            waiting.poll(|| format!("the volume {name} is not free to be attached")).await?;
        }
    }

    pub(super) async fn delete_disks(&self, name: &str) -> Outcome<()> {
        let mut backoff = Backoff::new();
        while let Some(disk) = self.settled_disk(name).await? {
            match self.cloud.delete_disk(&disk).await {
                Err(fault @ (Fault::Unsure(_) | Fault::Conflict(_))) => {
                    backoff.after(fault).await?
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub(super) fn mount_script(&self, machine: &Machine, disks: &[Disk]) -> String {
        mount_script(
            machine,
            disks
                .iter()
                .enumerate()
                .map(|(nth, disk)| Backing::Device(self.cloud.device_paths(disk, nth))),
        )
    }

    /// Of two that stand for one, the one that is in use comes first.
    pub(super) async fn addresses(&self) -> Outcome<Vec<Address>> {
        let (mut all, reserved) = (self.cloud.addresses().await?, self.reserved.lock().await);
        let mut unlisted = self.unlisted.lock().await;
        unlisted.retain(|new| all.iter().all(|it| it.id != new.id));
        all.extend(unlisted.iter().cloned());
        all.sort_by_key(|it| (!reserved.contains(&it.address), it.port.is_none()));
        Ok(all)
    }

    pub(super) async fn ensure_address(&self, planned: Ipv4Addr) -> Outcome<Address> {
        let find =
            || async { Ok(self.addresses().await?.into_iter().find(|it| it.planned == planned)) };
        let allocate = || async {
            let address = self.cloud.allocate(planned).await?;
            self.unlisted.lock().await.push(address.clone());
            Ok(address)
        };
        ensure(find, allocate).await
    }

    pub(super) async fn release(&self, address: &Address) -> Outcome<()> {
        self.unlisted.lock().await.retain(|it| it.id != address.id);
        self.cloud.release(address).await
    }

    /// Leads the address that stands for `planned` to a server, in place of any other. Returns it.
    pub(super) async fn lead(&self, planned: Ipv4Addr, server: &Server) -> Outcome<Ipv4Addr> {
        let all = self.addresses().await?;
        let address = match all.iter().find(|it| it.planned == planned) {
            Some(address) => address.clone(),
            None => self.ensure_address(planned).await?,
        };
        if address.port != server.port {
            for other in all.iter().filter(|it| it.port.is_some() && it.port == server.port) {
                self.cloud.associate(other, None).await?;
            }
            self.cloud.associate(&address, server.port.as_deref()).await?;
        }
        Ok(address.address)
    }

    pub(super) async fn server_of(&self, placement: &Placement) -> Outcome<Option<Server>> {
        let found = self.cloud.servers(Some(&placement.name)).await?;
        Ok(found
            .into_iter()
            .find(|it| it.port.is_some() && !matches!(it.state, State::Unbooted | State::Deleting)))
    }
}
