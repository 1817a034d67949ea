//! The jump host. A network of the environment's own has no way in, so it gets one server whose sshd can be
//! reached from outside.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ancor_compiler::lower::{Flavor, ZoneRange};
use ancor_compiler::requirement::Needs;
use ipnet::Ipv4Net;

use super::servers::Order;
use super::{Backoff, Fault, Fleet, Outcome, Server, State};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::ssh::Connection;

/// Of its server and of its group. No instance or role has a dot in its name.
pub const NAME: &str = "jump.ancor";

const BOOT_TIME: Duration = Duration::from_secs(300);

/// Where each zone has a subnet of its own, it can be in the first three. Every role's group admits it at
/// each of them, so that it can move without a change of rules.
const SUBNETS: usize = 3;

/// Its address in a network or a subnet. It is among those at the start that lowering leaves alone.
pub(super) fn address(network: Ipv4Net) -> Ipv4Addr {
    (u32::from(network.network()) + 10).into()
}

impl Fleet {
    pub(super) fn has_own_jump(&self) -> bool {
        self.site.existing.is_none()
    }

    pub(super) fn needs_jump(&self, layout: &Layout) -> bool {
        self.has_own_jump() && layout.walls.values().any(|it| it.logs_in)
    }

    pub(super) async fn jump_flavor(&self) -> Outcome<&Flavor> {
        let image = self.needs_of(self.os_of_jump().await?).await?;
        let flavor = Flavor::smallest(&self.offer().await?.flavors, Needs::FALLBACK, &image);
        flavor.ok_or_else(|| {
            Fault::Refused(format!(
                "no flavor has {} and can boot Debian, for the jump host. Allow one under the site's `flavors`",
                Needs::FALLBACK
            ))
        })
    }

    /// Every address that it may have in a network.
    pub(super) async fn addresses_of_jump(&self, network: Ipv4Net) -> Outcome<Vec<Ipv4Addr>> {
        let has_subnets = self.offer().await?.zones.iter().any(|it| it.range != ZoneRange::Whole);
        let subnets = (0..if has_subnets { SUBNETS } else { 1 }).map(ZoneRange::Eighth);
        Ok(subnets.map(|it| address(it.within(network))).collect())
    }

    /// Its outer address, if there is a jump host of our own.
    pub(super) async fn find_jump(&self) -> Outcome<Option<Ipv4Addr>> {
        if !self.has_own_jump() {
            return Ok(None);
        }
        let servers = self.cloud.servers(Some(NAME)).await?;
        let port = servers.iter().filter(|it| may_run(it)).find_map(|it| it.port.as_ref());
        let Some(port) = port else { return Ok(None) };
        Ok(self
            .cloud
            .addresses()
            .await?
            .into_iter()
            .find(|it| it.port.as_ref() == Some(port))
            .map(|it| it.address))
    }

    pub(super) async fn way_in(&self) -> Result<Option<Arc<Connection>>> {
        if !self.has_own_jump() {
            return self.connections.jump(&self.options.ssh).await;
        }
        let mut known = self.jump.lock().await;
        *known = match *known {
            None => self.find_jump().await?,
            known => known,
        };
        let lost = || {
            Error::Site(format!(
                "the jump host at `{}` is not running. `ancor environment commit` makes another",
                self.site.name
            ).into())
        };
        let address = known.ok_or_else(lost)?;
        drop(known);
        let opened = self.log_in(address, &self.first_host_key(NAME)?, None).await;
        opened
            .map(Some)
            .map_err(|error| Error::Site(format!("the jump host failed: {error}").into()))
    }

    /// It keeps nothing, so one that has stopped or failed is replaced. One that runs and does not answer is
    /// kept, since the fault may be on this machine's side, and others may be using it.
    pub(super) async fn ensure_jump(&self, network: Ipv4Net) -> Result<()> {
        let make = async {
            let server = self.boot_jump(network).await?;
            *self.jump.lock().await = Some(self.lead(address(network), &server).await?);
            let (mut backoff, began) = (Backoff::new(), Instant::now());
            while let Err(error) = self.way_in().await {
                if began.elapsed() > BOOT_TIME {
                    return Err(Error::Site(format!(
                        "{error}. Check that the site's `ssh.from` has this machine's address, and its image \
                         cloud-init. If the server {NAME} is broken or its zone is lost, delete it, and the \
                         next commit makes another"
                    ).into()));
                }
                backoff.poll(String::new).await?;
            }
            Ok(())
        };
        self.jump_made.get_or_try_init(|| make).await.copied()
    }

    /// Tries one zone after another, since a cloud can offer one that is dead or full.
    async fn boot_jump(&self, network: Ipv4Net) -> Result<Server> {
        // One in a passing state may well take a login.
        if let [server @ Server { state: State::Unknown(_), port: Some(_), .. }] =
            &self.cloud.servers(Some(NAME)).await?[..]
        {
            return Ok(server.clone());
        }
        let (allowed, user_data) =
            (self.addresses_of_jump(network).await?, self.user_data_for_login(NAME)?);
        let zones = self.offer().await?.zones.iter();
        let places = zones.map(|it| (Some(it.name.as_str()), address(it.range.within(network))));
        let mut places = places.filter(|it| allowed.contains(&it.1));
        let (zone, address) = places.next().unwrap_or((None, address(network)));
        let mut order = Order {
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
            kept_apart: None,
        };
        loop {
            let error = match self.ensure_server(&order).await {
                Ok(server) => return Ok(server),
                Err(error) => error,
            };
            match places.next() {
                Some(next) if !self.cloud.servers(Some(NAME)).await?.iter().any(may_run) => {
                    self.delete_servers(NAME).await?;
                    (order.zone, order.address) = next;
                }
                _ => return Err(error),
            }
        }
    }
}

fn may_run(server: &Server) -> bool {
    matches!(server.state, State::Running | State::Unknown(_))
}
