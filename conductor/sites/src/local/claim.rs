//! Claims loopback ranges, so that no two environments on this machine use the same addresses.
//!
//! A claim is a symbolic link in `/tmp` to the environment's folder, so every user and `ANCOR_HOME`
//! sees it. Creating the link is atomic. A claim whose folder is gone is stale.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use ipnet::Ipv4Net;

use super::error::LocalError;
use crate::error::{Error, Result};

/// `TMPDIR` is not used, because it can differ between users.
const FOLDER: &str = "/tmp";
const PREFIX: &str = "ancor-range-";

pub(super) fn by_others(own: &Path) -> Vec<Ipv4Net> {
    // A stale claim still blocks the range if this user cannot remove it.
    let blocks = |claim: &Path| !is_own(claim, own) && (!is_stale(claim) || !is_removable(claim));
    claims().filter(|(claim, _)| blocks(claim)).map(|(_, cidr)| cidr).collect()
}

fn claims() -> impl Iterator<Item = (PathBuf, Ipv4Net)> {
    fs::read_dir(FOLDER).into_iter().flatten().flatten().filter_map(|entry| {
        let cidr = entry.file_name().to_str()?.strip_prefix(PREFIX)?.replace('_', "/");
        Some((entry.path(), cidr.parse().ok()?))
    })
}

pub(super) fn take(cidr: Ipv4Net, own: &Path) -> Result<()> {
    let path = path(cidr);
    if is_stale(&path) {
        let _ = fs::remove_file(&path);
    }
    if let Err(error) = symlink(own, &path)
        && error.kind() != ErrorKind::AlreadyExists
    {
        return Err(Error::io("create", &path)(error));
    }
    // Checking after the link exists ensures that one of two overlapping claims sees the other.
    if by_others(own).iter().any(|other| other.contains(&cidr) || cidr.contains(other)) {
        release(cidr, own)?;
        return Err(LocalError::RangeTaken(cidr).into());
    }
    Ok(())
}

/// Points the claims of an environment whose home has moved at its new folder.
pub(super) fn update_after_move(old: &Path, new: &Path) {
    for (claim, _) in claims().take_while(|_| old != new) {
        if is_own(&claim, old) && is_stale(&claim) {
            // If this fails, others still avoid the range while it has bound sockets.
            let _ = fs::remove_file(&claim).and_then(|()| symlink(new, &claim));
        }
    }
}

pub(super) fn release(cidr: Ipv4Net, own: &Path) -> Result<()> {
    let path = path(cidr);
    if is_own(&path, own) {
        fs::remove_file(&path).map_err(Error::io("remove", &path))?;
    }
    Ok(())
}

fn path(cidr: Ipv4Net) -> PathBuf {
    Path::new(FOLDER).join(format!("{PREFIX}{}_{}", cidr.network(), cidr.prefix_len()))
}

fn is_own(claim: &Path, own: &Path) -> bool {
    let is_same = |folder: PathBuf| {
        folder == own || own.canonicalize().is_ok_and(|it| folder.canonicalize().ok() == Some(it))
    };
    fs::read_link(claim).is_ok_and(is_same)
}

fn is_stale(claim: &Path) -> bool {
    fs::read_link(claim).is_ok_and(|folder| matches!(folder.try_exists(), Ok(false)))
}

fn is_removable(claim: &Path) -> bool {
    let user = rustix::process::geteuid();
    user.is_root() || fs::symlink_metadata(claim).is_ok_and(|it| it.uid() == user.as_raw())
}
