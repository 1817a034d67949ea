//! Runs the jump host. A network that ancor creates cannot be reached from outside, so it gets one
//! server with a floating IP, through which ancor logs in to the others.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ancor_compiler::lower::{Flavor, ZoneRange};
use ancor_compiler::requirement::Needs;
use ipnet::Ipv4Net;

use super::{Backoff, CloudError, CloudProvider, Outcome, Server, ServerSpec, State};
use crate::error::Result;
use crate::layout::Layout;
use crate::ssh::Connection;

/// The name of the jump host's server and group. It cannot clash, as no instance or role has a dot.
pub const NAME: &str = "jump.ancor";

const BOOT_TIME: Duration = Duration::from_secs(300);

/// If each zone has its own subnet, the jump host can be in any of the first three. Every role's
/// group admits all three addresses, so the jump host can move without a change of rules.
const SUBNETS: usize = 3;

/// Returns the jump host's address in a network or subnet. Lowering never assigns this address.
pub(super) fn address(network: Ipv4Net) -> Ipv4Addr {
    (u32::from(network.network()) + 10).into()
}

impl CloudProvider {
    pub(super) fn has_own_jump(&self) -> bool {
        self.site.existing.is_none()
    }

    pub(super) fn needs_jump(&self, layout: &Layout) -> bool {
        self.has_own_jump() && layout.site_firewalls.values().any(|it| it.logs_in)
    }

    pub(super) async fn jump_flavor(&self) -> Outcome<&Flavor> {
        let image = self.needs_of(self.os_of_jump().await?).await?;
        let flavor = Flavor::smallest(&self.capabilities().await?.flavors, Needs::FALLBACK, &image);
        Ok(flavor.ok_or(CloudError::NoJumpFlavor)?)
    }

    /// Returns every address that the jump host may have in a network.
    pub(super) async fn addresses_of_jump(&self, network: Ipv4Net) -> Outcome<Vec<Ipv4Addr>> {
        let has_subnets =
            self.capabilities().await?.zones.iter().any(|it| it.range != ZoneRange::Whole);
        let subnets = (0..if has_subnets { SUBNETS } else { 1 }).map(ZoneRange::Eighth);
        Ok(subnets.map(|it| address(it.within(network))).collect())
    }

    /// Returns the floating IP of ancor's own jump host, if one is running.
    pub(super) async fn jump_address(&self) -> Outcome<Option<Ipv4Addr>> {
        let mut known = self.jump.lock().await;
        if known.is_none() && self.has_own_jump() {
            let servers = self.cloud.servers(Some(NAME)).await?;
            let Some(port) = servers.into_iter().filter(may_run).find_map(|it| it.port) else {
                return Ok(None);
            };
            let addresses = self.cloud.addresses().await?;
            *known =
                addresses.iter().find(|it| it.port.as_ref() == Some(&port)).map(|it| it.address);
        }
        Ok(*known)
    }

    /// Connects to ancor's own jump host, or to the one that the site names, if any.
    pub(super) async fn connect_to_jump(&self) -> Result<Option<Arc<Connection>>> {
        if !self.has_own_jump() {
            return self.connections.jump(&self.options.ssh).await;
        }
        let not_running = || CloudError::JumpNotRunning { site: self.site.name.clone() };
        let address = self.jump_address().await?.ok_or_else(not_running)?;
        let opened = self.log_in(address, &self.first_host_key(NAME)?, None).await;
        Ok(Some(opened.map_err(|error| CloudError::JumpLoginFailed(error.into()))?))
    }

    /// The jump host has no state, so a stopped or failed one is replaced. A running one that does
    /// not answer is kept, because the problem may be on this machine and others may be using it.
    pub(super) async fn ensure_jump(&self, network: Ipv4Net) -> Result<()> {
        let make = async {
            let server = self.boot_jump(network).await?;
            *self.jump.lock().await =
                Some(self.assign_floating_ip(address(network), &server).await?);
            let (mut backoff, began) = (Backoff::new(), Instant::now());
            while let Err(error) = self.connect_to_jump().await {
                if began.elapsed() > BOOT_TIME {
                    let cause = error.into();
                    return Err(CloudError::JumpUnreachable { cause, name: NAME }.into());
                }
                backoff.pause().await;
            }
            Ok(())
        };
        self.jump_ready.get_or_try_init(|| make).await.copied()
    }

    /// Tries one zone after another, since a cloud can offer one that is dead or full.
    async fn boot_jump(&self, network: Ipv4Net) -> Result<Server> {
        // A server in a transient state may still accept logins.
        if let [server @ Server { state: State::Unknown(_), port: Some(_), .. }] =
            &self.cloud.servers(Some(NAME)).await?[..]
        {
            return Ok(server.clone());
        }
        let allowed = self.addresses_of_jump(network).await?;
        let user_data = self.user_data_for_login(NAME)?;
        let zones = self.capabilities().await?.zones.iter();
        let places = zones.map(|it| (Some(it.name.as_str()), address(it.range.within(network))));
        let mut places = places.filter(|it| allowed.contains(&it.1));
        let (zone, address) = places.next().unwrap_or((None, address(network)));
        let mut spec = ServerSpec {
            name: NAME,
            network,
            address,
            zone,
            flavor: &self.jump_flavor().await?.name,
            os: self.os_of_jump().await?,
            needs: Needs::FALLBACK,
            groups: BTreeSet::from([self.group(NAME, Some(self.rules_of_jump())).await?]),
            user_data: &user_data,
            profile: None,
            anti_affinity: None,
        };
        loop {
            let error = match self.ensure_server(&spec).await {
                Ok(server) => return Ok(server),
                Err(error) => error,
            };
            match places.next() {
                Some(next) if !self.cloud.servers(Some(NAME)).await?.iter().any(may_run) => {
                    self.delete_servers(NAME).await?;
                    (spec.zone, spec.address) = next;
                }
                _ => return Err(error),
            }
        }
    }
}

fn may_run(server: &Server) -> bool {
    matches!(server.state, State::Running | State::Unknown(_))
}
