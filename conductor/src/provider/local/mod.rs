//! The `local` site: each instance is a folder, a loopback address and processes of this user.

mod claim;
mod processes;
mod public;
pub mod relay;
mod shell;

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ancor_compiler::lower::SiteFacts;
use ancor_compiler::system::Firewall;
use ancor_compiler::target::{Placement, Target};
use async_trait::async_trait;
use ipnet::Ipv4Net;

use super::{Owner, Provider, find_program, host};
use crate::config::Site;
use crate::transport::Transport;
use crate::{Error, Result};
use processes::Mark;
use public::PublicAddress;

/// What the agent and this provider run, beyond POSIX.
const PROGRAMS: [&str; 4] = ["prlimit", "flock", "setsid", "timeout"];

/// Where the machine's own names live: `localhost`, its host name, and the resolver.
const MACHINES_OWN: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 23);

const MARKER: &str = ".network-";

pub(super) struct Local {
    site: Site,
    /// The environment's folder, which has one for each instance.
    folder: PathBuf,
    relay: Vec<OsString>,
}

impl Local {
    pub fn new(site: &Site, owner: Owner, relay: &[OsString]) -> Result<Self> {
        if !Path::new("/proc/self/limits").exists() {
            return Err(Error::Site("a `local` site needs Linux, with /proc mounted".into()));
        }
        if let Some(program) = PROGRAMS.iter().find(|program| find_program(program).is_none()) {
            let fix = "install util-linux and coreutils";
            return Err(Error::Site(format!("a `local` site needs `{program}` in PATH; {fix}")));
        }
        if owner.home.to_str().is_none() {
            return Err(Error::Site("a `local` site needs ANCOR_HOME to be UTF-8".into()));
        }
        let folder = owner.home.join(format!("local-{}-{}", owner.name, owner.id));
        Ok(Self { site: site.clone(), folder, relay: relay.to_vec() })
    }

    /// The environment's `local` sites share its folder, which lasts while any has this in it.
    fn marker(&self, cidr: Ipv4Net) -> PathBuf {
        self.folder.join(format!("{MARKER}{}", cidr.network()))
    }

    fn instance(&self, placement: &Placement) -> (PathBuf, Mark) {
        (self.folder.join(&placement.name), Mark::of(placement.id.as_str()))
    }

    fn public(&self, address: Ipv4Addr) -> PublicAddress<'_> {
        PublicAddress::new(&self.folder, address, &self.relay)
    }
}

#[async_trait]
impl Provider for Local {
    async fn describe(&self) -> Result<String> {
        Ok(format!("processes on this machine, at addresses in {}", self.site.cidr))
    }

    fn caveats(&self) -> Vec<String> {
        vec![format!(
            "the site `{}` runs the spec's commands on this machine, as this user, and enforces \
             no firewall",
            self.site.name
        )]
    }

    async fn facts(&self) -> Result<SiteFacts> {
        let (everywhere, somewhere): (Vec<_>, Vec<_>) =
            host::bound_sockets().into_iter().partition(|socket| socket.ip().is_unspecified());
        let mut taken = claim::by_others(&self.folder);
        taken.push(MACHINES_OWN);
        taken.extend(somewhere.iter().map(|socket| Ipv4Net::from(*socket.ip())));
        Ok(SiteFacts {
            pool: self.site.cidr,
            network_bits: 12,
            taken,
            busy_ports: everywhere.iter().map(|socket| socket.port()).collect(),

            reach: "local".into(),
            shares_network: false,
            capacity: None,
        })
    }

    async fn check(&self, target: &Target) -> Result<()> {
        let lowest = host::lowest_port();
        for (name, role) in
            target.blueprint.roles.iter().filter(|it| it.1.sites.contains(&self.site.name))
        {
            let mut pinned = role.build.exports.values().filter_map(|channel| channel.number);
            if let Some(port) = pinned.find(|&port| port < lowest) {
                return Err(Error::Site(format!(
                    "`{name}` exports port {port}, but this user may listen only on {lowest} and \
                     above. Change or remove its `number`, or use `--site docker`"
                )));
            }
        }
        Ok(())
    }

    async fn revive(&self) {
        for address in PublicAddress::all(&self.folder) {
            // A relay that cannot start must not keep the environment from being changed or removed.
            let _ = self.public(address).revive().await;
        }
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()> {
        let marker = self.marker(cidr);
        fs::create_dir_all(&marker).map_err(Error::io("create", &marker))?;
        claim::take(cidr, &self.folder)
    }

    async fn remove_network(&self, cidr: Ipv4Net) -> Result<()> {
        for address in PublicAddress::all(&self.folder).into_iter().filter(|it| cidr.contains(it)) {
            self.public(address).remove().await?;
        }
        claim::release(cidr, &self.folder)?;
        let marker = self.marker(cidr);
        remove_folder(&marker).map_err(Error::io("remove", &marker))?;
        let mut entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        if entries.any(|it| it.file_name().as_encoded_bytes().starts_with(MARKER.as_bytes())) {
            return Ok(());
        }
        remove_folder(&self.folder).map_err(Error::io("remove", &self.folder))
    }

    async fn create_instance(&self, placement: &Placement, _: &Firewall) -> Result<()> {
        let (folder, _) = self.instance(placement);
        fs::create_dir_all(&folder).map_err(Error::io("create", &folder))
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()> {
        let (folder, mark) = self.instance(placement);
        let held = PublicAddress::all(&self.folder).into_iter().map(|it| self.public(it));
        for address in held.filter(|it| it.leads_to(placement)) {
            address.remove().await?;
        }
        mark.end_all().await?;
        remove_folder(&folder).map_err(Error::io("remove", &folder))
    }

    async fn set_firewall(&self, _: &[Placement], _: &Firewall) -> Result<()> {
        Ok(())
    }

    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        self.public(address).lead_to(placement).await
    }

    async fn conceal(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        self.public(address).take_from(placement).await
    }

    fn transport(&self, placement: &Placement) -> Box<dyn Transport> {
        let (folder, mark) = self.instance(placement);
        Box::new(shell::Shell { root: folder.to_string_lossy().into(), mark })
    }
}

fn remove_folder(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        // Some tools, such as Go, leave folders that are read-only.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            make_writable(folder)?;
            fs::remove_dir_all(folder)
        }
        outcome => outcome,
    }
}

fn make_writable(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            make_writable(&entry.path())?;
        }
    }
    Ok(())
}
