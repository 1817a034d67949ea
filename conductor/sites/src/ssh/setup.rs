//! Making a bare host fit for an instance: its programs, its packages and its volumes.

use ancor_compiler::blueprint::Build;
use ancor_compiler::requirement::Method;
use ancor_compiler::target::Mount;

use super::{Connection, quoted};
use crate::error::Result;
use crate::layout::Machine;

/// What the agent and the transport run, each with its package.
const PROGRAMS: [&str; 6] = [
    "tar=tar",
    "awk=mawk",
    "flock=util-linux",
    "setsid=util-linux",
    "prlimit=util-linux",
    "timeout=coreutils",
];

/// Where a volume's data is.
pub(crate) enum Backing {
    Folder(String),
    /// The first block device that matches one of these shell patterns.
    Device(Vec<String>),
}

impl Connection {
    /// `more` are further programs, each as `PROGRAM=PACKAGE`.
    pub(crate) async fn equip(&self, build: &Build, more: &[&str]) -> Result<()> {
        let tool = match build.method {
            Method::Ansible { .. } => Some("ansible-playbook=ansible-core"),
            _ => build.method.runs_puppet().then_some("puppet=puppet-agent"),
        };
        let mut wanted = [&PROGRAMS, more, tool.as_slice()].concat();
        wanted.extend((!build.volumes.is_empty()).then_some("mount=mount"));
        wanted.extend(build.packages.iter().map(String::as_str));
        let script = include_str!("equip.sh");
        self.administer("install what the role needs", script, &wanted, &[]).await.map(drop)
    }
}

/// Defines the functions that mount volumes. It counts towards a cloud's limit on a role's user data.
pub(crate) const MOUNTING: &str = concat!(include_str!("mount.sh"), include_str!("edit.sh"));

/// Has each boot wait for the volumes in `/etc/fstab`, and cover the path of one that does not come.
pub(crate) fn guard_script() -> String {
    let at_boot = quoted(concat!(include_str!("fstab.sh"), include_str!("cover.sh")).trim_end());
    let functions = concat!(include_str!("fstab.sh"), include_str!("boot.sh"));
    format!("{MOUNTING}{functions}guard_volumes {at_boot}\n")
}

/// Mounts each of a machine's volumes at its path, unless it is there. `backings` are in their order.
pub(crate) fn mount_script(machine: &Machine, backings: impl Iterator<Item = Backing>) -> String {
    let mut volumes: Vec<_> = machine.placement.volumes.values().zip(backings).collect();
    // One may be within another.
    volumes.sort_by_key(|it| &it.0.path);
    let line = |(Mount { id, path }, backing): (&Mount, Backing)| {
        let (function, source) = match backing {
            Backing::Folder(folder) => ("mount_folder", folder),
            Backing::Device(patterns) => ("mount_device", patterns.join(" ")),
        };
        let used = if machine.used_volumes.contains(id) { id.as_str() } else { "" };
        format!("{function} {} {} {}\n", quoted(path), quoted(&source), quoted(used))
    };
    let lines: String = volumes.into_iter().map(line).collect();
    match machine.build.method.is_immutable() {
        // cloud-init runs this at every boot, and waits for it.
        true => format!("{MOUNTING}{lines}"),
        false => format!("{MOUNTING}{lines}{}", guard_script()),
    }
}

/// Lets the file system on each device that is there fill it, once that has so many GiB. Every
/// commit runs this, so it also guards the volumes of a machine that an earlier version has set up.
pub(crate) fn grow_script(devices: impl Iterator<Item = (Vec<String>, u64)>) -> String {
    let line = |(patterns, size): (Vec<String>, u64)| {
        format!("grow_device {} {size}\n", quoted(&patterns.join(" ")))
    };
    [guard_script(), include_str!("grow.sh").into()].into_iter().chain(devices.map(line)).collect()
}
