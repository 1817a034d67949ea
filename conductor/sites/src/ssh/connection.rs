//! Keeps one SSH master connection open to each host. All commands on that host share it.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tokio::process::{Child, ChildStdin, Command};

use super::error::SshError;
use super::known_hosts::{KnownHost, read_lossy};
use crate::error::{Error, Result};
use crate::host::find_program;
use crate::settings::{Endpoint, Ssh};

const LOGIN_TIME: Duration = Duration::from_secs(60);
const KEY_REFUSED: &str = "Host key verification failed";

/// Runs ssh until its input closes, and then ends it and removes its folder. The input also closes
/// when ancor is killed, so no connection or key file outlives ancor.
const MASTER_SCRIPT: &str = r#"exec 3<&0
{ cat <&3; rm -rf "$0"; kill 0; } >/dev/null 2>&1 &
exec ssh "$@" </dev/null >/dev/null 2>"$0/errors" 3<&-"#;

const OPTIONS: [&str; 9] = [
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=6",
    "GlobalKnownHostsFile=/dev/null",
    "HashKnownHosts=no",
    "UpdateHostKeys=no",
    "CheckHostIP=no",
    "LogLevel=ERROR",
];

pub(crate) struct Login {
    /// If this has no `host_key`, the login needs a [`KnownHost`] to verify the host.
    pub endpoint: Endpoint,
    pub identity: Identity,
    pub via: Option<Arc<Connection>>,
}

pub(crate) enum Identity {
    /// The agent's keys, and those in `~/.ssh`.
    Default,
    File(PathBuf),
    Text(String),
}

pub(crate) struct Connection {
    pub host: String,
    /// This is `None` if the host was verified by a certificate.
    pub host_key: Option<String>,
    /// Whether the host was verified by the `known_hosts` files instead of by a given key.
    is_looked_up: bool,
    master: Mutex<Child>,
    folder: TempDir,
    _stdin: Option<ChildStdin>,
    _via: Option<Arc<Connection>>,
}

type Slot = Arc<tokio::sync::Mutex<Option<Arc<Connection>>>>;

#[derive(Default)]
pub(crate) struct Connections(Mutex<HashMap<(String, Option<u16>), Slot>>);

impl Identity {
    pub fn of(ssh: &Ssh) -> Self {
        ssh.key_file.clone().map_or(Self::Default, Self::File)
    }
}

impl Connections {
    fn slot(&self, endpoint: &Endpoint) -> Slot {
        let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        slots.entry((endpoint.host.clone(), endpoint.port)).or_default().clone()
    }

    /// Returns the open connection to the endpoint, if it was verified with the same host key.
    pub async fn existing(&self, endpoint: &Endpoint) -> Option<Arc<Connection>> {
        self.slot(endpoint).lock().await.clone().filter(|it| it.is_usable_for(endpoint))
    }

    /// Opens or reuses a connection. If `login` has no host key, the host is verified as `known`.
    pub async fn open(&self, login: &Login, known: Option<&KnownHost>) -> Result<Arc<Connection>> {
        let slot = self.slot(&login.endpoint);
        let mut slot = slot.lock().await;
        match slot.clone().filter(|it| it.is_usable_for(&login.endpoint)) {
            Some(open) => Ok(open),
            None => Ok(slot.insert(Connection::open(login, known).await?.into()).clone()),
        }
    }

    pub async fn close(&self, endpoint: &Endpoint) {
        self.slot(endpoint).lock().await.take();
    }

    pub async fn jump(&self, ssh: &Ssh) -> Result<Option<Arc<Connection>>> {
        let Some(endpoint) = ssh.jump.clone() else { return Ok(None) };
        let known = KnownHost::new(&endpoint.host, endpoint.port, ssh);
        let login = Login { endpoint, identity: Identity::of(ssh), via: None };
        Ok(Some(self.open(&login, Some(&known)).await.map_err(SshError::JumpHost)?))
    }
}

impl Connection {
    async fn open(login: &Login, known: Option<&KnownHost>) -> Result<Self> {
        find_program("ssh").ok_or(SshError::NoClient)?;
        let Endpoint { host, port, user, .. } = &login.endpoint;
        let via = login.via.as_ref().map(|it| &it.host);
        tracing::debug!(host, port, user, via, "opening an SSH connection");
        // Use /tmp because a socket's path must be short, and goes into ssh's options unquoted.
        let folder =
            TempDir::with_prefix_in("ancor-ssh-", "/tmp").map_err(Error::io("write in", "/tmp"))?;
        let looked_up = known.filter(|_| login.endpoint.host_key.is_none());
        let mut command = master_command(login, looked_up, folder.path())
            .map_err(Error::io("write in", folder.path()))?;
        let mut master = command.spawn().map_err(Error::io("run", "ssh"))?;
        let (stdin, began) = (master.stdin.take(), Instant::now());
        let read = |name| read_lossy(&folder.path().join(name));
        // ssh creates the socket once it has logged in.
        while !folder.path().join("socket").exists() {
            if !matches!(master.try_wait(), Ok(None)) || began.elapsed() > LOGIN_TIME {
                let stderr = read("errors");
                let refused = looked_up.filter(|_| stderr.contains(KEY_REFUSED));
                let error = refused.map(|known| known.refusal(folder.path(), &stderr));
                return Err(error.unwrap_or_else(|| refusal(login, &stderr)).into());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let _ = fs::remove_file(folder.path().join("key"));
        let host_key = match looked_up {
            Some(known) => known.accept(&read("known_hosts"), &read("errors"))?,
            None => login.endpoint.host_key.clone(),
        };
        if let Some((known, key)) = known.zip(host_key.as_ref()) {
            known.remember(key);
        }
        Ok(Self {
            host: host.clone(),
            host_key,
            is_looked_up: looked_up.is_some(),
            master: master.into(),
            folder,
            _stdin: stdin,
            _via: login.via.clone(),
        })
    }

    fn is_usable_for(&self, endpoint: &Endpoint) -> bool {
        let is_trusted = match endpoint.host_key {
            Some(_) => endpoint.host_key == self.host_key,
            None => self.is_looked_up,
        };
        is_trusted && self.has_master()
    }

    fn has_master(&self) -> bool {
        matches!(self.master.lock().unwrap_or_else(PoisonError::into_inner).try_wait(), Ok(None))
    }

    /// Waits briefly first, because ssh takes a moment to exit after its connection is lost.
    pub(super) async fn is_alive(&self) -> bool {
        tokio::time::sleep(Duration::from_millis(100)).await;
        self.has_master()
    }

    /// Returns the options that make `ssh` use this connection and never open one of its own.
    pub(super) fn client_options(&self) -> [String; 7] {
        let socket = format!("{}/socket", self.folder.path().display());
        ["-F", "/dev/null", "-S", &socket, "-o", "ProxyCommand=false", "-T"].map(String::from)
    }
}

fn master_command(login: &Login, known: Option<&KnownHost>, folder: &Path) -> io::Result<Command> {
    let Login { endpoint, identity, via } = login;
    let path = folder.display();
    let write = |name: &str, text: &str| {
        let mut options = fs::OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        options.open(folder.join(name))?.write_all(text.as_bytes())
    };
    let mut command = Command::new("sh");
    command.args(["-c", MASTER_SCRIPT]).arg(folder);
    command.args(["-F", "/dev/null", "-M", "-N", "-S", &format!("{path}/socket")]);
    let pinned = endpoint.host_key.as_ref().map(|key| format!("instance {key}\n"));
    write("known_hosts", &pinned.unwrap_or_default())?;
    // If an option is given twice, ssh uses the first value.
    let mut options = match known {
        Some(known) => known.options(endpoint, folder)?,
        None => vec![
            format!("UserKnownHostsFile={path}/known_hosts"),
            "HostKeyAlias=instance".into(),
            "StrictHostKeyChecking=yes".into(),
        ],
    };
    options.extend(OPTIONS.map(String::from));
    options.extend(endpoint.user.iter().map(|user| format!("User={user}")));
    options.extend(endpoint.port.map(|port| format!("Port={port}")));
    let proxy = via.as_ref().map(|jump| jump.client_options().join(" "));
    options.extend(proxy.map(|it| format!("ProxyCommand=ssh {it} -W %h:%p jump")));
    let key = match identity {
        Identity::Default => None,
        Identity::File(file) => Some(file.clone()),
        Identity::Text(key) => write("key", key).map(|()| Some(folder.join("key")))?,
    };
    if let Some(key) = key {
        command.arg("-i").arg(key).args(["-o", "IdentitiesOnly=yes"]);
    }
    command.args(options.iter().flat_map(|option| ["-o", option])).args(["--", &endpoint.host]);
    // In its own process group, the connection survives Ctrl-C, so running steps can finish.
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    Ok(command)
}

fn refusal(login: &Login, output: &str) -> SshError {
    let host = login.endpoint.host.clone();
    // ssh's drawing of a known host's key says nothing about the cause.
    let noise = ["|", "+-", "Host key fingerprint", "Warning: Permanently"];
    let is_noise = |line: &str| line.is_empty() || noise.iter().any(|it| line.starts_with(it));
    let lines: Vec<_> = output.lines().map(str::trim).filter(|it| !is_noise(it)).collect();
    let stderr = lines[lines.len().saturating_sub(2)..].join("; ");
    if output.contains(KEY_REFUSED) {
        SshError::PinnedKeyChanged { host }
    } else if stderr.contains("Permission denied") && !matches!(login.identity, Identity::Text(_)) {
        SshError::LoginDenied { host, stderr }
    } else if stderr.is_empty() {
        SshError::NoAnswer { host }
    } else {
        SshError::Login { host, stderr }
    }
}
