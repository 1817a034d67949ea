//! Prepares a host for an instance: installs programs and packages, and mounts volumes.
//!
//! `mount.sh` and `edit.sh` go into cloud user data, and `fstab.sh` and `cover.sh` are written to
//! hosts. Any edit to those four, even of a comment, changes what machines receive.

use ancor_compiler::blueprint::Build;
use ancor_compiler::target::Mount;

use super::{BASE, Connection, UNIT_FUNCTIONS};
use crate::engine::{CHOOSE_ENGINE, kept_tag};
use crate::error::Result;
use crate::layout::Machine;
use crate::provider::{PUPPET_CORE_TYPES, tool};
use crate::registry::Login;
use crate::transport::quoted;

/// The programs that the agent and the transport need, each as `PROGRAM=PACKAGE`.
const PROGRAMS: [&str; 6] = [
    "tar=tar",
    "awk=mawk",
    "flock=util-linux",
    "setsid=util-linux",
    "prlimit=util-linux",
    "timeout=coreutils",
];

pub(crate) enum VolumeSource {
    Folder(String),
    /// The first block device that matches one of these shell patterns.
    Device(Vec<String>),
}

impl Connection {
    /// Installs whatever the role needs and the host lacks. `more` adds to `PROGRAMS`.
    pub(crate) async fn install_packages(&self, build: &Build, more: &[&str]) -> Result<()> {
        let tool = tool(&build.method).map(|(program, package)| format!("{program}={package}"));
        let mut wanted = [&PROGRAMS, more, tool.as_deref().as_slice()].concat();
        wanted.extend((!build.volumes.is_empty()).then_some("mount=mount"));
        wanted.extend(build.http_check.as_ref().map(|_| "bash=bash"));
        // A machine that has Docker needs no Podman.
        let for_images =
            ["dockerd,podman=podman", "nft=nftables", "ip=iproute2", "nsenter=util-linux"];
        wanted.extend(for_images.into_iter().filter(|_| build.method.container().is_some()));
        wanted.extend(build.packages.iter().map(String::as_str));
        // The units that the packages enable belong to the instance, even if an install fails.
        let install = include_str!("install.sh");
        let core_types = PUPPET_CORE_TYPES.join(" ");
        let script = format!(
            "{UNIT_FUNCTIONS}BASE={BASE} CORE_TYPES='{core_types}'; [ ! -L $BASE/claim ] || begin_watch; trap end_watch EXIT\n(\n{install})"
        );
        self.run_script("install what the role needs", &script, &wanted, &[]).await.map(drop)
    }

    /// Pulls the build's image, if it has one, with the login that this machine has for it.
    pub(crate) async fn pull_image(&self, build: &Build) -> Result<()> {
        let Some(container) = build.method.container() else { return Ok(()) };
        let login = Login::for_image(&container.image).await?.map(|it| it.to_file());
        let script = format!("{CHOOSE_ENGINE}{}", include_str!("pull.sh"));
        let names = [&*container.pinned_name(), &kept_tag(container)];
        let input = login.as_deref().unwrap_or_default().as_bytes();
        self.run_script("pull the image", &script, &names, input).await.map(drop)
    }
}

/// The shell functions that mount volumes. They count towards a cloud's limit on user data.
pub(crate) const MOUNT_FUNCTIONS: &str = concat!(include_str!("mount.sh"), include_str!("edit.sh"));

/// Returns a script that makes each boot wait for the volumes in `/etc/fstab`, and mount a
/// read-only placeholder at the path of a volume that is missing.
pub(crate) fn guard_script() -> String {
    let at_boot = quoted(concat!(include_str!("fstab.sh"), include_str!("cover.sh")).trim_end());
    let functions = concat!(include_str!("fstab.sh"), include_str!("boot.sh"));
    format!("{MOUNT_FUNCTIONS}{functions}guard_volumes {at_boot}\n")
}

/// Returns a script that mounts a machine's volumes. `from` has one entry for each, in order.
pub(crate) fn mount_script(machine: &Machine, from: impl Iterator<Item = VolumeSource>) -> String {
    let mut volumes: Vec<_> = machine.placement.volumes.values().zip(from).collect();
    // Mount outer paths first, because one volume may be inside another.
    volumes.sort_by_key(|it| &it.0.path);
    let line = |(Mount { id, path, .. }, source): (&Mount, VolumeSource)| {
        let (function, source) = match source {
            VolumeSource::Folder(folder) => ("mount_folder", folder),
            VolumeSource::Device(patterns) => ("mount_device", patterns.join(" ")),
        };
        let used = if machine.used_volumes.contains(id) { id.as_str() } else { "" };
        format!("{function} {} {} {}\n", quoted(path), quoted(&source), quoted(used))
    };
    let lines: String = volumes.into_iter().map(line).collect();
    match machine.build.method.is_immutable() {
        // No guard is needed, because cloud-init runs this script at every boot and waits for it.
        true => format!("{MOUNT_FUNCTIONS}{lines}"),
        false => format!("{MOUNT_FUNCTIONS}{lines}{}", guard_script()),
    }
}

/// Returns a script that waits for each device to reach its size in GiB, and grows its file system.
/// Every commit runs it, so it also adds `guard_script` to machines that an older ancor set up.
pub(crate) fn grow_script(devices: impl Iterator<Item = (Vec<String>, u64)>) -> String {
    let line = |(patterns, size): (Vec<String>, u64)| {
        format!("grow_device {} {size}\n", quoted(&patterns.join(" ")))
    };
    [guard_script(), include_str!("grow.sh").into()].into_iter().chain(devices.map(line)).collect()
}
