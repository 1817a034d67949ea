//! Manages the public addresses of a `local` site. Each has a [`super::relay`] process, which reads
//! a configuration file and reports the result in a status file.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fs, io};

use ancor_compiler::target::{Placement, Ports};
use serde::{Deserialize, Serialize};

use super::error::LocalError;
use super::{Local, shell};
use crate::error::{Error, Result};
use crate::processes::ProcessMark;

const RELAY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) struct RelayConfig {
    /// The relay starts its status file with this number once it has applied the configuration.
    pub serial: u64,
    pub address: Ipv4Addr,
    /// The address of the instance to forward to.
    pub holder: Option<Ipv4Addr>,
    pub ports: Vec<Ports>,
}

pub(super) struct PublicAddress<'a> {
    pub address: Ipv4Addr,
    path: PathBuf,
    mark: ProcessMark,
    /// The command that runs a relay, without the path of its configuration.
    relay: &'a [OsString],
}

impl Local {
    pub(super) fn public(&self, address: Ipv4Addr) -> PublicAddress<'_> {
        let name = format!(".public-{}", address.to_string().replace('.', "-"));
        // With the folder's original path, the relay is still found after `ANCOR_HOME` has moved.
        let mark = ProcessMark::of(&self.first_folder.join(&name).to_string_lossy());
        PublicAddress { address, mark, path: self.folder.join(name), relay: &self.relay }
    }

    /// Lists the addresses that have a relay configuration.
    pub(super) fn public_addresses(&self) -> Vec<PublicAddress<'_>> {
        let address = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(".public-")?.replace('-', ".").parse().ok()
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(address).map(|it| self.public(it)).collect()
    }
}

impl PublicAddress<'_> {
    pub async fn forward_to(&self, placement: &Placement, ports: Vec<Ports>) -> Result<()> {
        if placement.ports.is_empty() {
            return self.remove().await;
        }
        let serial = self.config().map_or(0, |config| config.serial + 1);
        let (address, holder) = (self.address, Some(placement.address));
        self.apply(RelayConfig { serial, address, holder, ports }).await
    }

    /// Stops forwarding to `placement`. New connections then wait for the next holder.
    pub async fn detach_from(&self, placement: &Placement) -> Result<()> {
        let Some(config) = self.config() else { return Ok(()) };
        if config.holder.is_some_and(|it| it != placement.address) {
            return Ok(());
        }
        self.apply(RelayConfig { serial: config.serial + 1, holder: None, ..config }).await
    }

    pub async fn respawn(&self) -> Result<()> {
        match self.config().filter(|_| !self.relay.is_empty() && !self.mark.send_sighup()) {
            Some(config) => self.apply(RelayConfig { serial: config.serial + 1, ..config }).await,
            None => Ok(()),
        }
    }

    pub fn forwards_to(&self, placement: &Placement) -> bool {
        self.config().is_some_and(|config| config.holder == Some(placement.address))
    }

    pub fn is_relay_alive(&self) -> bool {
        self.config().is_none() || !self.mark.processes().is_empty()
    }

    pub async fn remove(&self) -> Result<()> {
        self.mark.kill_all().await?;
        for path in [status_path(&self.path), self.path.clone()].iter().filter(|it| it.exists()) {
            fs::remove_file(path).map_err(Error::io("remove", path))?;
        }
        Ok(())
    }

    fn config(&self) -> Option<RelayConfig> {
        serde_json::from_slice(&fs::read(&self.path).ok()?).ok()
    }

    /// Writes the configuration and waits until the relay has applied it. Starts a relay if needed.
    async fn apply(&self, config: RelayConfig) -> Result<()> {
        let write = || replace_file(&self.path, &serde_json::to_vec(&config)?);
        write().map_err(Error::io("write", &self.path))?;
        let (address, began, mut has_started) = (self.address, Instant::now(), false);
        while began.elapsed() < RELAY_TIMEOUT {
            let status = fs::read_to_string(status_path(&self.path)).unwrap_or_default();
            match status.strip_prefix(&format!("{}\n", config.serial)) {
                Some("") => return Ok(()),
                Some(cause) => return Err(LocalError::RelayFailed(address, cause.into()).into()),
                // A new relay reads the file anyway, and may not have a handler for SIGHUP yet.
                None if has_started || self.mark.send_sighup() => {}
                None if config.holder.is_none() => return Ok(()),
                None => has_started = self.start().await.map(|()| true)?,
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Err(LocalError::RelayTimeout(address).into())
    }

    async fn start(&self) -> Result<()> {
        if self.relay.is_empty() {
            return Err(LocalError::NoRelay.into());
        }
        let mut command = tokio::process::Command::new("prlimit");
        command.args([&self.mark.option(), "--", "setsid", "-f"]).args(self.relay);
        command.env_clear().envs(shell::operator_variables(shell::is_always_passed));
        // The path is relative to the working directory, so it stays valid if the home is renamed.
        command.arg(Path::new(".").join(self.path.file_name().unwrap_or_default()));
        command.current_dir(self.path.parent().unwrap_or(&self.path)).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command.status().await.map(drop).map_err(Error::io("start a relay for", &self.path))
    }
}

pub(super) fn status_path(config_path: &Path) -> PathBuf {
    config_path.with_extension("answer")
}

/// Replaces a file atomically. Unlike `files::replace`, this never recreates a removed folder.
pub(super) fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    fs::write(&file, bytes)?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
