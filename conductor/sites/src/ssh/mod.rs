//! The SSH transport, which the `static` and cloud providers share. It runs this machine's OpenSSH
//! client, and needs only sshd on the host.

mod connection;
mod error;
mod keys;
mod known_hosts;
mod session;
mod setup;

use std::sync::Arc;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::target::Placement;
use async_trait::async_trait;

use crate::error::{Error, Result};
use crate::files::to_tar;
use crate::processes::ProcessMark;
use crate::provider::Variables;
use crate::settings::Endpoint;
use crate::transport::{Command, Streams, Transport, capture, command_failed};
pub(crate) use connection::{Connection, Connections, Identity, Login};
use error::SshError;
pub(crate) use keys::KeyPair;
pub(crate) use known_hosts::KnownHost;
pub(crate) use setup::{MOUNT_FUNCTIONS, VolumeSource, grow_script, guard_script, mount_script};

/// Shell functions for editing the configuration files of a host.
pub const EDIT_SCRIPT: &str = include_str!("edit.sh");

/// Shell functions that record which systemd units belong to a machine's instance.
const UNIT_FUNCTIONS: &str = concat!(include_str!("edit.sh"), include_str!("units.sh"));

/// The folder on a host that has a subfolder for each instance.
pub(crate) const BASE: &str = "/var/lib/ancor";

/// How a provider logs in to its instances.
#[async_trait]
pub(crate) trait SshAccess: Send + Sync {
    /// The error is [`Error::Gone`] if the site knows that the instance is not running.
    async fn open(&self, placement: &Placement) -> Result<Arc<Connection>>;
}

pub(crate) struct Ssh {
    access: Arc<dyn SshAccess>,
    placement: Placement,
    root: String,
}

impl Ssh {
    pub fn new(access: Arc<dyn SshAccess>, placement: &Placement) -> Self {
        Self { access, placement: placement.clone(), root: root_of(placement) }
    }
}

/// Whether a volume is used where a `static` host stores it, and so is not mounted anywhere.
pub(crate) fn is_plain_folder(path: &str) -> bool {
    path.strip_prefix(BASE).is_some_and(|it| it.starts_with("/volumes/"))
}

pub(crate) fn root_of(placement: &Placement) -> String {
    format!("{BASE}/{}", placement.name)
}

#[async_trait]
impl Transport for Ssh {
    fn root(&self) -> &str {
        &self.root
    }

    fn shares_cores(&self) -> bool {
        false
    }

    async fn run(&self, command: &Command, mut streams: Streams<'_>) -> Result<i32> {
        let mut marked = command.clone();
        let mark = ProcessMark::of(self.placement.machine().as_str()).option();
        marked.arguments.splice(0..0, ["prlimit".into(), mark, "--".into()]);
        // Hooks that ancor polls change no systemd unit, so they are not watched. Nor do backups and jobs.
        // Neither do those on a shared host, which do not run as root.
        let shares_host = self.placement.shares_host;
        if let Some(hook) = command.hook.filter(|it| {
            !shares_host && !["ready", "position", "backup", "archive", "job"].contains(it)
        }) {
            let watch = format!(r#"{UNIT_FUNCTIONS}BASE=$0; watch_hook "$@""#);
            marked
                .arguments
                .splice(0..0, ["sh".into(), "-c".into(), watch, BASE.into(), hook.into()]);
        }
        // A hook must not run while a volume is unmounted, or the service would start empty on the
        // system disk. Work that starts nothing is exempt.
        let uses_volumes = command
            .hook
            .is_some_and(|it| !["drain", "demote", "terminate", "stop", "upgrade"].contains(&it));
        let volumes = self.placement.volumes.values().filter(|_| uses_volumes);
        let mounts: Vec<_> =
            volumes.map(|it| it.path.as_str()).filter(|it| !is_plain_folder(it)).collect();
        // This tells the agent and the default hooks that the instance has its ports to itself.
        marked.variables.push(("ANCOR_MACHINE".into(), "1".into()));
        marked.variables.extend(shares_host.then(|| ("ANCOR_SHARES_HOST".into(), "1".into())));
        let connection = self.access.open(&self.placement).await?;
        match connection.run(&self.root, &mounts, &marked, &mut streams).await {
            // The connection was lost while idle. The command never started, so a retry is safe.
            Err(Error::Site(cause))
                if matches!(cause.downcast_ref(), Some(SshError::NotStarted { .. }))
                    && !connection.is_alive().await =>
            {
                let again = self.access.open(&self.placement).await?;
                again.run(&self.root, &mounts, &marked, &mut streams).await
            }
            outcome => outcome,
        }
    }

    async fn upload(&self, files: &Bundle) -> Result<()> {
        let archive = to_tar(files).map_err(Error::io("pack files for", &self.root))?;
        let unpack = Command::new(&["sh", "-c", "umask 022 && exec tar -xmf -"]);
        let (status, output) = capture(self, &unpack, &archive).await?;
        let failure = SshError::Upload { instance: self.placement.name.clone() };
        if status == 0 { Ok(()) } else { Err(command_failed(failure, &output)) }
    }
}

/// Returns the inventory variables with which an operator's own Ansible reaches a host.
pub(crate) fn ansible_variables(host: &Endpoint, jump: Option<&Endpoint>) -> Variables {
    let via = |it: &Endpoint| {
        let user = it.user.as_ref().map_or(String::new(), |user| format!("{user}@"));
        format!("-J {user}{}:{}", it.host, it.port.unwrap_or(22))
    };
    let variables = [
        ("ansible_user", host.user.clone()),
        ("ansible_port", host.port.map(|it| it.to_string())),
        ("ansible_ssh_common_args", jump.map(via)),
    ];
    variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}
