//! Creates and deletes servers.

use std::collections::BTreeSet;
use std::time::Instant;

use ancor_compiler::requirement::{Needs, Size};
use ancor_compiler::target::Placement;

use super::{
    Backoff, BootRequest, CloudError, CloudProvider, Disk, Outcome, Pending, Server, ServerSpec,
    State, ensure,
};
use crate::error::Result;
use crate::layout::Machine;

/// How many listings may lack a new server before it counts as gone, if listings do not lag.
const MAX_UNSEEN: u32 = 12;

impl CloudProvider {
    /// Returns once the server runs and has its disks and its floating IP.
    pub(super) async fn launch(
        &self,
        machine: &Machine,
        disks: &[Disk],
        user_data: &str,
    ) -> Result<()> {
        let Machine { placement, build, site_firewall, family, .. } = machine;
        let (role, family) = (placement.role.as_str(), family.as_str());
        let spec = ServerSpec {
            name: &placement.name,
            network: site_firewall.network,
            address: placement.address,
            zone: placement.zone.as_deref(),
            flavor: placement.flavor.as_deref().unwrap_or_default(),
            os: build.os(),
            needs: build.needs.or(Needs::FALLBACK),
            groups: BTreeSet::from([self.group(role, None).await?]),
            user_data,
            profile: self.cloud.profile_of(role),
            anti_affinity: self.options.anti_affinity.of(&[family, role]).map(|it| (family, *it)),
        };
        let server = self.ensure_server(&spec).await?;
        for (nth, disk) in disks.iter().enumerate() {
            self.attach_disk(&server, &disk.name, nth).await?;
        }
        if machine.has_floating_ip {
            self.assign_floating_ip(placement.address, &server).await?;
        }
        Ok(())
    }

    pub(super) async fn ensure_server(&self, spec: &ServerSpec<'_>) -> Result<Server> {
        let name = spec.name;
        // Adopt the result of an earlier try only if it is a single healthy server.
        let mut found = self.cloud.servers(Some(name)).await?;
        if found.iter().any(|it| matches!(it.state, State::Unknown(_))) {
            found = self.await_built(name, "").await?;
        }
        if let [server @ Server { state: State::Running, port: Some(_), .. }] = &found[..] {
            return Ok(server.clone());
        }
        let flavor = self.capabilities().await?.flavors.iter().find(|it| it.name == spec.flavor);
        let flavor = flavor.ok_or(CloudError::FlavorWithdrawn { flavor: spec.flavor.into() })?;
        let image = self.image_for(spec.os, flavor).await?;
        let disk = spec.needs.disk.max(image.least.disk).unwrap_or(Size(1));
        let is_usable = |server: &Server| match server.state {
            State::Unbooted | State::Building => true,
            State::Running => server.port.is_some(),
            _ => false,
        };
        for _ in 0..3 {
            if found.len() > 1 || !found.iter().all(is_usable) {
                self.delete_servers(name).await?;
            }
            let token = format!("{:032x}", rand::random::<u128>());
            let boot = BootRequest { spec, token: &token, flavor, image: &image.id, disk };
            let is_booted = || async {
                let servers = self.cloud.servers(Some(name)).await?;
                Ok(servers.iter().any(|it| it.state != State::Unbooted).then_some(()))
            };
            ensure(is_booted, || self.cloud.boot(&boot)).await?;
            found = self.await_built(name, &token).await?;
            match &found[..] {
                [Server { state: State::Failed(reason) | State::Stopped(reason), .. }] => {
                    let reason = reason.clone();
                    return Err(CloudError::BootFailed { name: name.into(), reason }.into());
                }
                [server] if server.state == State::Running && server.port.is_some() => {
                    return Ok(server.clone());
                }
                _ => {}
            }
        }
        Err(CloudError::DuplicateServers { name: name.into() }.into())
    }

    /// Waits until no server with this name is being built or in an unknown state. `token` is the
    /// boot's token, or empty if this process did not request the boot.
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
                // A listing can lag behind a boot, but a failed server can also vanish at once.
                unseen += 1;
                if unseen >= MAX_UNSEEN {
                    if let Some(reason) = self.cloud.termination_reason(name, token).await? {
                        return Err(CloudError::BootFailed { name: name.into(), reason }.into());
                    }
                    if began.elapsed() >= self.cloud.lag() {
                        return Err(CloudError::ServerVanished { name: name.into() }.into());
                    }
                }
            } else if still.is_none() {
                return Ok(found);
            }
            let state = still.unwrap_or("not listed").into();
            backoff.poll(Pending::Server { name: name.into(), state }).await?;
        }
    }

    /// Returns once no server or port with this name is left.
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
                let state = "being deleted".into();
                backoff.poll(Pending::Server { name: name.into(), state }).await?;
            }
        }
    }

    pub(super) async fn server_of(&self, placement: &Placement) -> Outcome<Option<Server>> {
        let mut found = self.cloud.servers(Some(&placement.name)).await?.into_iter();
        Ok(found
            .find(|it| it.port.is_some() && !matches!(it.state, State::Unbooted | State::Deleting)))
    }
}
