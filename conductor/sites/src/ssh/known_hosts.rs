//! Who a host of the operator's is, when no key is declared or pinned for it.
//!
//! ssh checks it against the user's and the system's files, which ancor only reads. A host that is in
//! none of those must show the key that ancor saw last. A machine that ancor makes on a cloud is not
//! looked up at all: its key is known before it boots, and its address may have been another's.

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

/// ssh takes the home from the account, and most other programs take it from `HOME`.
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

#[derive(Clone)]
pub(crate) struct KnownHost {
    /// As the operator has written it, which need not be the address that is connected to.
    host: String,
    /// As a `known_hosts` file has it.
    entry: String,
    /// The keys that ancor has seen, in that format. A host's last line counts.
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

    /// ssh writes a key that it does not know to `known_hosts` in `folder`. It gets the other files as links
    /// there, since its versions differ on what a path in an option means.
    pub(super) fn options(&self, to: &Endpoint, folder: &Path) -> std::io::Result<Vec<String>> {
        let mut files = format!("UserKnownHostsFile={}/known_hosts", folder.display());
        for (nth, file) in FILES.iter().enumerate() {
            std::os::unix::fs::symlink(file, link(folder, nth))?;
            files += &format!(" {}", link(folder, nth));
        }
        // With these, it prints the fingerprint of a key that it knows.
        let fixed = ["StrictHostKeyChecking=accept-new", "VisualHostKey=yes", "LogLevel=INFO"];
        let alias = (self.host != to.host).then(|| format!("HostKeyAlias={}", self.entry));
        Ok(fixed.map(String::from).into_iter().chain([files]).chain(alias).collect())
    }

    /// The key of a host that ssh has logged in to, unless a certificate has vouched for it. `learned` is
    /// what ssh has written, and `said` what it has printed.
    pub(super) fn accept(&self, learned: &str, said: &str) -> Result<Option<String>> {
        let Some(key) = learned.lines().find_map(key_of) else {
            return Ok(known_key(said));
        };
        match self.last_seen() {
            Some(seen) if seen != key => Err(self.changed(&self.seen).into()),
            _ => Ok(Some(key)),
        }
    }

    /// A home that cannot be written to does not stop a login. An instance's key is pinned in the store.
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

    /// Why ssh has refused the host's key.
    pub(super) fn refusal(&self, folder: &Path, said: &str) -> SshError {
        let is_blamed = |nth: &usize| said.contains(&format!("{}:", link(folder, *nth)));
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

/// The key that has the fingerprint which ssh has printed. A server's banner can only come after that.
fn known_key(said: &str) -> Option<String> {
    let shown = said.split_once("Host key fingerprint is SHA256:")?.1.split_whitespace().next()?;
    let is_shown = |key: &String| {
        let blob = key.rsplit(' ').next().and_then(|it| BASE64_STANDARD.decode(it).ok());
        blob.is_some_and(|it| BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, &it)) == shown)
    };
    FILES.iter().find_map(|file| read_lossy(file).lines().filter_map(key_of).find(is_shown))
}

/// The key on a line of a `known_hosts` file, as its type and its base64.
fn key_of(line: &str) -> Option<String> {
    let words: Vec<_> = line.split_whitespace().take(3).collect();
    match words[..] {
        [host, kind, key] if !host.starts_with(['#', '@']) => Some(format!("{kind} {key}")),
        _ => None,
    }
}
