//! Which loopback ranges are whose, across every user and `ANCOR_HOME` of the machine.
//!
//! A claim is a symbolic link in `/tmp` to the environment's folder. Making one is atomic, and one
//! whose folder is gone claims nothing.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ipnet::Ipv4Net;

use crate::error::{Error, Result};

/// Not `TMPDIR`, which differs between users.
const FOLDER: &str = "/tmp";
const PREFIX: &str = "ancor-range-";

pub(super) fn by_others(own: &Path) -> Vec<Ipv4Net> {
    let claimed = |entry: fs::DirEntry| {
        let cidr =
            entry.file_name().to_str()?.strip_prefix(PREFIX)?.replace('_', "/").parse().ok()?;
        // A stale claim that this user cannot remove still stands in the way.
        let stands = !is_stale(&entry.path()) || !is_removable(&entry.path());
        (stands && !is_own(&entry.path(), own)).then_some(cidr)
    };
    fs::read_dir(FOLDER).into_iter().flatten().flatten().filter_map(claimed).collect()
}

pub(super) fn take(cidr: Ipv4Net, own: &Path) -> Result<()> {
    let path = path(cidr);
    if is_stale(&path) {
        let _ = fs::remove_file(&path);
    }
    match std::os::unix::fs::symlink(own, &path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            return Err(Error::io("create", &path)(error));
        }
        _ => {}
    }
    // Looking after claiming means that two overlapping claims cannot both go unnoticed.
    if by_others(own).iter().any(|other| other.contains(&cidr) || cidr.contains(other)) {
        release(cidr, own)?;
        return Err(Error::Site(format!("another environment has just taken {cidr}").into()));
    }
    Ok(())
}

/// Points the claims of an environment whose home has moved at its new folder.
pub(super) fn update_after_move(old: &Path, new: &Path) {
    let claims = fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|it| it.path());
    let is_claim =
        |it: &PathBuf| it.file_name().is_some_and(|it| it.to_string_lossy().starts_with(PREFIX));
    for claim in claims.take_while(|_| old != new).filter(is_claim) {
        if is_own(&claim, old) && is_stale(&claim) {
            // Without its claim, the range is still avoided for the sockets that are bound in it.
            let _ = fs::remove_file(&claim).and_then(|()| std::os::unix::fs::symlink(new, &claim));
        }
    }
}

pub(super) fn release(cidr: Ipv4Net, own: &Path) -> Result<()> {
    let path = path(cidr);
    if is_own(&path, own) {
        fs::remove_file(&path).map_err(Error::io("remove", &path))
    } else {
        Ok(())
    }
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
    use std::os::unix::fs::MetadataExt;
    let user = rustix::process::geteuid();
    user.is_root() || fs::symlink_metadata(claim).is_ok_and(|it| it.uid() == user.as_raw())
}
