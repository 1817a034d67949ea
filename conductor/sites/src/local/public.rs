//! A `local` site's public addresses. Each has a [`super::relay`], which takes its orders from a file.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fs, io};

use ancor_compiler::target::{Placement, Ports};
use serde::{Deserialize, Serialize};

use super::shell;
use crate::error::{Error, Result};
use crate::processes::Mark;

const RELAY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) struct RelayConfig {
    /// The relay's answer starts with it.
    pub serial: u64,
    pub address: Ipv4Addr,
    pub holder: Option<Ipv4Addr>,
    pub ports: Vec<Ports>,
}

pub(super) struct PublicAddress<'a> {
    address: Ipv4Addr,
    path: PathBuf,
    mark: Mark,
    /// The command line that runs a relay, less the path of its orders.
    relay: &'a [std::ffi::OsString],
}

impl<'a> PublicAddress<'a> {
    /// `first_folder` is where `folder` was made. It marks the relay, which so is found after a move too.
    pub fn new(
        folder: &Path,
        first_folder: &Path,
        address: Ipv4Addr,
        relay: &'a [std::ffi::OsString],
    ) -> Self {
        let name = format!(".public-{}", address.to_string().replace('.', "-"));
        let mark = Mark::of(&first_folder.join(&name).to_string_lossy());
        Self { address, mark, path: folder.join(name), relay }
    }

    /// The addresses that have orders in a folder.
    pub fn all(folder: &Path) -> Vec<Ipv4Addr> {
        let address = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(".public-")?.replace('-', ".").parse().ok()
        };
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(address).collect()
    }

    pub async fn forward_to(&self, placement: &Placement, ports: Vec<Ports>) -> Result<()> {
        if placement.ports.is_empty() {
            return self.remove().await;
        }
        let serial = self.config().map_or(0, |config| config.serial + 1);
        self.apply(RelayConfig {
            serial,
            address: self.address,
            holder: Some(placement.address),
            ports,
        })
        .await
    }

    /// Lets new connections wait for the next holder, if `placement` is the one that it has.
    pub async fn detach_from(&self, placement: &Placement) -> Result<()> {
        match self.config().filter(|config| config.holder.is_none_or(|it| it == placement.address))
        {
            Some(config) => {
                self.apply(RelayConfig { serial: config.serial + 1, holder: None, ..config }).await
            }
            None => Ok(()),
        }
    }

    pub async fn revive(&self) -> Result<()> {
        match self.config().filter(|_| !self.relay.is_empty() && !self.mark.send_sighup()) {
            Some(config) => self.apply(RelayConfig { serial: config.serial + 1, ..config }).await,
            None => Ok(()),
        }
    }

    pub fn forwards_to(&self, placement: &Placement) -> bool {
        self.config().is_some_and(|config| config.holder == Some(placement.address))
    }

    pub fn is_relay_alive(&self) -> bool {
        self.config().is_none() || self.mark.is_in_use()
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

    /// Returns once the relay follows the order. It starts one if none runs.
    async fn apply(&self, config: RelayConfig) -> Result<()> {
        let write = || replace_file(&self.path, &serde_json::to_vec(&config)?);
        write().map_err(Error::io("write", &self.path))?;
        let (began, mut has_started) = (Instant::now(), false);
        let refuse = |why: &str| {
            Err(Error::Site(format!("cannot answer at {}: {why}", self.address).into()))
        };
        while began.elapsed() < RELAY_TIMEOUT {
            let answer = fs::read_to_string(status_path(&self.path)).unwrap_or_default();
            match answer.strip_prefix(&format!("{}\n", config.serial)) {
                Some("") => return Ok(()),
                Some(problem) => return refuse(problem),
                // One that has just been started reads the order unasked, and may not yet bear a signal.
                None if has_started || self.mark.send_sighup() => {}
                None if config.holder.is_none() => return Ok(()),
                None => has_started = self.start().await.map(|()| true)?,
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        refuse("its relay does not respond")
    }

    async fn start(&self) -> Result<()> {
        if self.relay.is_empty() {
            return Err(Error::Site("this program has no relay for public addresses".into()));
        }
        let mut command = tokio::process::Command::new("prlimit");
        command.args([&self.mark.option(), "--", "setsid", "-f"]).args(self.relay);
        command.env_clear().envs(shell::operator_variables(shell::is_always_passed));
        // It finds its orders from its working folder, which follows a home that is renamed.
        command.arg(Path::new(".").join(self.path.file_name().unwrap_or_default()));
        command
            .current_dir(self.path.parent().unwrap_or(&self.path))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
            .process_group(0)
            .status()
            .await
            .map(drop)
            .map_err(Error::io("start a relay for", &self.path))
    }
}

pub(super) fn status_path(orders: &Path) -> PathBuf {
    orders.with_extension("answer")
}

/// No reader sees half of it.
pub(super) fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    fs::write(&file, bytes)?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
