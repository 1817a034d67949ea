//! Verifies an operator's host when no key is declared or pinned for it.
//!
//! ssh checks the host against the user's and the system's `known_hosts` files, which ancor only
//! reads. A host that is in none of them must present the key that ancor saw last. Cloud servers
//! are not verified this way: their keys are known before they boot, and addresses get reused.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};

use super::error::SshError;
use crate::error::Result;
use crate::settings::{Endpoint, Ssh};

/// The `known_hosts` files. ssh finds the home folder in passwd, and most other programs in `HOME`.
static FILES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let account = Command::new("sh").args(["-c", r#"getent passwd "$(id -u)""#]).output().ok();
    let account = account
        .and_then(|it| Some(String::from_utf8_lossy(&it.stdout).split(':').nth(5)?.to_owned()));
    let mut homes = Vec::from_iter(std::env::home_dir().into_iter().chain(account.map(Into::into)));
    homes.dedup();
    let own = homes
        .iter()
        .flat_map(|it| [".ssh/known_hosts", ".ssh/known_hosts2"].map(|file| it.join(file)));
    own.chain(["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"].map(Into::into)).collect()
});

pub(crate) struct KnownHost {
    /// The name that the operator wrote, which may differ from the address that ssh connects to.
    host: String,
    /// The host's name in the format of a `known_hosts` file.
    entry: String,
    /// ancor's own `known_hosts` file. If a host has several lines, the last one applies.
    seen: PathBuf,
}

impl KnownHost {
    pub fn new(host: &str, port: Option<u16>, ssh: &Ssh) -> Self {
        let entry = match port {
            None | Some(22) => host.to_lowercase(),
            Some(port) => format!("[{}]:{port}", host.to_lowercase()),
        };
        Self { host: host.into(), entry, seen: ssh.known_hosts.clone() }
    }

    /// Returns options with which ssh writes an unknown key to `known_hosts` in `folder`. The other
    /// files are passed as symlinks, because versions of ssh parse a path in an option differently.
    pub(super) fn options(&self, to: &Endpoint, folder: &Path) -> std::io::Result<Vec<String>> {
        let mut files = format!("UserKnownHostsFile={}/known_hosts", folder.display());
        for (nth, file) in FILES.iter().enumerate() {
            std::os::unix::fs::symlink(file, link(folder, nth))?;
            files += &format!(" {}", link(folder, nth));
        }
        // These options make ssh print the fingerprint of a key that it already knows.
        let fixed = ["StrictHostKeyChecking=accept-new", "VisualHostKey=yes", "LogLevel=INFO"];
        let alias = (self.host != to.host).then(|| format!("HostKeyAlias={}", self.entry));
        Ok(fixed.map(String::from).into_iter().chain([files]).chain(alias).collect())
    }

    /// Checks and returns the host's key after a login, or `None` if a certificate verified the
    /// host. `learned` is the `known_hosts` file that ssh wrote.
    pub(super) fn accept(&self, learned: &str, stderr: &str) -> Result<Option<String>> {
        let Some(key) = learned.lines().find_map(key_of) else { return Ok(known_key(stderr)) };
        match self.last_seen() {
            Some(seen) if seen != key => Err(self.changed(&self.seen).into()),
            _ => Ok(Some(key)),
        }
    }

    /// Ignores a failure to write, because an instance's key is also pinned in the store.
    pub(super) fn remember(&self, key: &str) {
        if self.last_seen().is_some_and(|it| it == key) {
            return;
        }
        let is_unended =
            fs::read(&self.seen).is_ok_and(|it| it.last().is_some_and(|&it| it != b'\n'));
        let line = format!("{}{} {key}\n", if is_unended { "\n" } else { "" }, self.entry);
        let file = fs::OpenOptions::new().create(true).append(true).open(&self.seen);
        let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
    }

    pub(super) fn refusal(&self, folder: &Path, stderr: &str) -> SshError {
        let is_blamed = |nth: &usize| stderr.contains(&format!("{}:", link(folder, *nth)));
        match (0..FILES.len()).find(is_blamed) {
            Some(nth) => self.changed(&FILES[nth]),
            None => SshError::KeyRefused { host: self.host.clone() },
        }
    }

    fn changed(&self, file: &Path) -> SshError {
        let file = file.display().to_string();
        SshError::KnownKeyChanged { host: self.host.clone(), entry: self.entry.clone(), file }
    }

    fn last_seen(&self) -> Option<String> {
        let text = read_lossy(&self.seen);
        let line = text.lines().rfind(|it| it.split_whitespace().next() == Some(&self.entry))?;
        key_of(line)
    }
}

fn link(folder: &Path, nth: usize) -> String {
    format!("{}/known-{nth}", folder.display())
}

pub(super) fn read_lossy(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into()
}

/// Finds the key whose fingerprint ssh printed first. A server's banner can only come later, so it
/// cannot forge the fingerprint.
fn known_key(stderr: &str) -> Option<String> {
    let shown =
        stderr.split_once("Host key fingerprint is SHA256:")?.1.split_whitespace().next()?;
    let is_shown = |key: &String| {
        let blob = key.rsplit(' ').next().and_then(|it| BASE64_STANDARD.decode(it).ok());
        blob.is_some_and(|it| BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, &it)) == shown)
    };
    FILES.iter().find_map(|file| read_lossy(file).lines().filter_map(key_of).find(is_shown))
}

/// Returns the key on a line of a `known_hosts` file, as `TYPE BASE64`.
fn key_of(line: &str) -> Option<String> {
    let words: Vec<_> = line.split_whitespace().take(3).collect();
    match words[..] {
        [host, kind, key] if !host.starts_with(['#', '@']) => Some(format!("{kind} {key}")),
        _ => None,
    }
}
