//! Logs in to a cloud's servers, with keys that are derived from the environment's secret.

use std::net::Ipv4Addr;
use std::sync::{Arc, PoisonError};

use ancor_compiler::target::Placement;
use async_trait::async_trait;

use super::{Backoff, CloudError, CloudProvider, Pending, State, cloud_init};
use crate::error::{Error, Result};
use crate::host::find_program;
use crate::settings::Endpoint;
use crate::ssh::{self, Connection, Identity, KeyPair, Login, SshAccess};

/// Installing packages and resolving names can fail while cloud-init is still running.
const AWAIT_CLOUD_INIT: &str = r#"! command -v cloud-init >/dev/null || timeout 600 cloud-init status --wait >/dev/null 2>&1 || true
mkdir -p "$1""#;

/// sshd rereads its key for each connection. From OpenSSH 9.8 it does so only when reloaded.
const REPLACE_HOST_KEY: &str = r#"set -eu
key=/etc/ssh/ssh_host_ed25519_key
(umask 077 && cat >"$key.new")
printf '%s\n' "$1" >"$key.pub"
mv "$key.new" "$key"
sync "$key" "$key.pub"
systemctl reload ssh 2>/dev/null || systemctl reload sshd 2>/dev/null || true"#;

impl CloudProvider {
    fn key(&self, purpose: &str) -> Result<KeyPair> {
        let secret =
            self.ssh_secret.clone().map_err(|reason| CloudError::NoSshSecret { reason })?;
        KeyPair::derive(&secret, purpose)
    }

    /// The host key that a server gets in its user data.
    pub(super) fn first_host_key(&self, name: &str) -> Result<KeyPair> {
        self.key(&format!("host {name} at {}", self.site.name))
    }

    /// The host key that replaces the first one, during the first login.
    pub(super) fn own_host_key(&self, placement: &Placement) -> Result<KeyPair> {
        self.key(&format!("machine {}", placement.machine()))
    }

    fn current_host_key(&self, placement: &Placement) -> Result<KeyPair> {
        let rekeyed = self.rekeyed.lock().unwrap_or_else(PoisonError::into_inner);
        match rekeyed.contains(placement.machine()) {
            true => self.own_host_key(placement),
            false => self.first_host_key(&placement.name),
        }
    }

    /// Any process on a server can read the user data, so the first host key is not secret.
    pub(super) async fn replace_host_key(
        &self,
        placement: &Placement,
        connection: &Connection,
    ) -> Result<()> {
        let KeyPair { public, private } = self.own_host_key(placement)?;
        let key = private.as_bytes();
        connection.run_script("replace the host key", REPLACE_HOST_KEY, &[&public], key).await?;
        let mut rekeyed = self.rekeyed.lock().unwrap_or_else(PoisonError::into_inner);
        rekeyed.insert(placement.machine().clone());
        Ok(())
    }

    pub(super) fn user_data_for_login(&self, name: &str) -> Result<String> {
        let own = self.key("login")?.public;
        let authorized =
            [&own].into_iter().chain(&self.options.ssh.authorized_keys).map(String::as_str);
        Ok(cloud_init::for_login(name, &self.first_host_key(name)?, authorized.collect()))
    }

    pub(super) async fn log_in(
        &self,
        address: Ipv4Addr,
        host_key: &KeyPair,
        via: Option<Arc<Connection>>,
    ) -> Result<Arc<Connection>> {
        let identity = Identity::Text(self.key("login")?.private);
        let login = Login { endpoint: pinned(address, host_key), identity, via };
        self.connections.open(&login, None).await
    }

    /// Returns once cloud-init has finished. Every failed login is retried, because sshd may answer
    /// before cloud-init has installed the host key and created ancor's user.
    pub(super) async fn await_boot(&self, placement: &Placement) -> Result<Arc<Connection>> {
        // An earlier try at creating the instance may already have replaced the key.
        let (usual, replaced) = (self.current_host_key(placement)?, self.own_host_key(placement)?);
        let mut backoff = Backoff::new();
        let connection = loop {
            let via = self.connect_to_jump().await?;
            let error = match self.log_in(placement.address, &usual, via.clone()).await {
                Ok(connection) => break connection,
                Err(error) => error,
            };
            if let Ok(connection) = self.log_in(placement.address, &replaced, via).await {
                break connection;
            }
            backoff.poll(Pending::Login(error)).await?;
        };
        let root = ssh::root_of(placement);
        connection.run_script("wait for cloud-init", AWAIT_CLOUD_INIT, &[&root], &[]).await?;
        Ok(connection)
    }

    /// Checks the site's `ssh` settings. Returns a remark for the site's description, if any.
    pub(super) async fn check_ssh(&self) -> Result<&'static str> {
        if let Some(path) = &self.options.ssh.key_file {
            std::fs::File::open(path).map_err(Error::io("read the site's `key_file`", path))?;
        }
        self.connections.jump(&self.options.ssh).await?;
        Ok(match find_program("ssh") {
            Some(_) => "",
            None => "; `ssh` is not in PATH, so only roles with `user_data` can run here",
        })
    }
}

pub(super) fn endpoint(host: impl ToString) -> Endpoint {
    Endpoint { user: Some(cloud_init::USER.into()), host: host.to_string(), ..Endpoint::default() }
}

fn pinned(address: Ipv4Addr, host_key: &KeyPair) -> Endpoint {
    Endpoint { host_key: Some(host_key.public.clone()), ..endpoint(address) }
}

#[async_trait]
impl SshAccess for CloudProvider {
    async fn open(&self, placement: &Placement) -> Result<Arc<Connection>> {
        let (Placement { name, address, .. }, key) = (placement, self.current_host_key(placement)?);
        if let Some(open) = self.connections.existing(&pinned(*address, &key)).await {
            return Ok(open);
        }
        let servers = self.cloud.servers(Some(name)).await?;
        let log_in = async { self.log_in(*address, &key, self.connect_to_jump().await?).await };
        let name = name.clone();
        match servers.into_iter().find(|it| it.port.is_some()).map(|it| it.state) {
            Some(State::Running | State::Building) => log_in.await,
            // In these two states the server's operating system may still be running.
            Some(State::Unknown(state)) => log_in.await.map_err(|error| {
                CloudError::LoginFailed { name, state, cause: error.into() }.into()
            }),
            Some(State::Failed(reason)) => {
                log_in.await.map_err(|_| CloudError::ServerFailed { name, reason }.into())
            }
            Some(State::Stopped(_)) => Err(CloudError::ServerStopped { name }.into()),
            None | Some(State::Unbooted | State::Deleting) => {
                Err(CloudError::NoServer { name }.into())
            }
        }
    }
}
