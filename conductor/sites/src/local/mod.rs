//! The `local` site: each instance is a folder, a loopback address and processes of this user.

mod claim;
mod public;
pub mod relay;
mod shell;

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ancor_compiler::lower::{InternetAccess, SiteFacts};
use ancor_compiler::name::VolumeId;
use ancor_compiler::target::{Placement, Target};
use ancor_store::permissions::make_private;
use async_trait::async_trait;
use ipnet::Ipv4Net;

use crate::error::{Error, Result};
use crate::host::{self, find_program};
use crate::layout::{Drift, DriftKind, Layout, Machine, SiteFirewall};
pub(crate) use crate::processes::Mark;
use crate::provider::{Owner, Provider, volume_is_gone};
use crate::settings::Site;
use crate::transport::Transport;
use public::PublicAddress;

/// In an instance's folder: its channels that no outsider may use.
const CLOSED_CHANNELS: &str = "closed";

/// What the agent and this provider run, beyond POSIX.
const PROGRAMS: [&str; 4] = ["prlimit", "flock", "setsid", "timeout"];

/// Where the machine's own names live: `localhost`, its host name, and the resolver.
const SYSTEM_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 23);

const NETWORK_MARKER: &str = ".network-";

pub(super) struct Local {
    site: Site,
    /// The environment's folder, which has one for each instance.
    folder: PathBuf,
    /// Where that was made. It differs once ANCOR_HOME has been moved.
    first_folder: PathBuf,
    /// The same for its volumes, which outlasts that.
    volumes: PathBuf,
    relay: Vec<OsString>,
}

impl Local {
    pub fn new(site: &Site, owner: Owner, relay: &[OsString]) -> Result<Self> {
        if !Path::new("/proc/self/limits").exists() {
            return Err(Error::Site("a `local` site needs Linux, with /proc mounted".into()));
        }
        if let Some(program) = PROGRAMS.iter().find(|program| find_program(program).is_none()) {
            let fix = "install util-linux and coreutils";
            return Err(Error::Site(
                format!("a `local` site needs `{program}` in PATH; {fix}").into(),
            ));
        }
        let names = ["local", "volumes"].map(|it| format!("{it}-{}-{}", owner.name, owner.id));
        let has_any = |home: &Path| names.iter().any(|it| home.join(it).exists());
        // Servers on one machine have homes of their own, and all find the instances in the first.
        let first = owner.first_home.unwrap_or(owner.home);
        let has_moved = !first.is_dir() || (has_any(owner.home) && !has_any(first));
        let home = if has_moved { owner.home } else { first };
        if home.to_str().is_none() {
            return Err(Error::Site("a `local` site needs ANCOR_HOME to be UTF-8".into()));
        }
        let first_folder = first.join(&names[0]);
        let [folder, volumes] = names.map(|it| home.join(it));
        // They hold the instances' secrets and data, and the user may have made the home for all to read.
        [&folder, &volumes].into_iter().for_each(|it| make_private(it));
        Ok(Self { site: site.clone(), folder, first_folder, volumes, relay: relay.to_vec() })
    }

    /// A volume's path is in its instance's data, and does not follow a home that is moved. A hook would
    /// make an empty folder there.
    fn check_volume_paths(&self, target: &Target) -> Result<()> {
        let here = target.instances.iter().filter(|it| it.site == self.site.name);
        let mut folders =
            here.flat_map(|it| it.volumes.values()).filter_map(|it| Path::new(&it.path).parent());
        let real = self.volumes.canonicalize().ok();
        let is_ours =
            |it: &Path| it == self.volumes || (real.is_some() && it.canonicalize().ok() == real);
        match folders.find(|it| !is_ours(it)) {
            None => Ok(()),
            Some(old) if self.folder.exists() => {
                let [old, new] = [old, &self.volumes].map(|it| it.parent().unwrap_or(it).display());
                Err(Error::Site(format!(
                    "ANCOR_HOME has moved to {new}, but running instances know their volumes by paths in \
                     {old}. Move it back, or make {old} a symbolic link to it"
                ).into()))
            }
            Some(_) => Err(Error::Site(
                "this plan has the paths of another ANCOR_HOME for its volumes. Plan it again here"
                    .into(),
            )),
        }
    }

    /// The environment's `local` sites share its folder, which lasts while any has this in it.
    fn marker(&self, cidr: Ipv4Net) -> PathBuf {
        self.folder.join(format!("{NETWORK_MARKER}{}", cidr.network()))
    }

    fn instance(&self, placement: &Placement) -> (PathBuf, Mark) {
        (self.folder.join(&placement.name), Mark::of(placement.machine().as_str()))
    }

    fn public(&self, address: Ipv4Addr) -> PublicAddress<'_> {
        PublicAddress::new(&self.folder, &self.first_folder, address, &self.relay)
    }
}

#[async_trait]
impl Provider for Local {
    async fn describe(&self) -> Result<String> {
        Ok(format!("processes on this machine, at addresses in {}", self.site.pool()))
    }

    fn caveats(&self) -> Vec<String> {
        vec![format!(
            "the site `{}` runs the spec's commands on this machine, as this user, and enforces \
             no firewall",
            self.site.name
        )]
    }

    /// Each takes four file descriptors, of the usual 1,024.
    fn parallelism(&self) -> usize {
        64
    }

    async fn facts(&self) -> Result<SiteFacts> {
        let (wildcard, specific): (Vec<_>, Vec<_>) =
            host::bound_sockets().into_iter().partition(|socket| socket.ip().is_unspecified());
        let mut taken = claim::by_others(&self.folder);
        taken.push(SYSTEM_RANGE);
        taken.extend(specific.iter().map(|socket| Ipv4Net::from(*socket.ip())));
        Ok(SiteFacts {
            taken,
            busy_ports: wildcard.iter().map(|socket| socket.port()).collect(),
            volume_folder: Some(self.volumes.to_string_lossy().into()),
            internet_access: self.site.nat.map_or(InternetAccess::Closed, InternetAccess::Machine),
            ..SiteFacts::new(self.site.pool(), 12, "local".into())
        })
    }

    /// Its folders are the environment's at every `local` site, so none is called a stray.
    async fn drift(&self, layout: &Layout) -> Result<Vec<Drift>> {
        let gone =
            layout.running().map(|it| &it.placement).filter(|it| !self.instance(it).0.is_dir());
        let gone = gone.map(|it| layout.drift(DriftKind::Missing, &it.name, "its folder is gone"));
        let volumes =
            layout.volumes.keys().map(VolumeId::as_str).filter(|id| self.volumes.join(id).is_dir());
        let detached = layout.running().filter(|it| {
            it.is_settled && it.exposure.is_some_and(|it| !self.public(it).is_relay_alive())
        });
        let detached = detached.map(|it| {
            layout.drift(
                DriftKind::Detached,
                &it.placement.name,
                "the relay for its public address has died",
            )
        });
        Ok(gone.chain(detached).chain(layout.compare_volumes(&volumes.collect())).collect())
    }

    async fn has_network(&self, cidr: Ipv4Net) -> Result<bool> {
        Ok(self.marker(cidr).exists())
    }

    async fn check(&self, target: &Target) -> Result<()> {
        self.check_volume_paths(target)?;
        let lowest = host::lowest_port();
        for (name, role) in
            target.blueprint.roles.iter().filter(|it| it.1.sites.contains(&self.site.name))
        {
            let mut pinned = role.build.exports.values().filter_map(|channel| channel.number);
            if let Some(port) = pinned.find(|&port| port < lowest) {
                return Err(Error::Site(format!(
                    "`{name}` exports port {port}, but this user may listen only on {lowest} and \
                     above. Change or remove its `number`, or use `--site docker`"
                ).into()));
            }
        }
        Ok(())
    }

    async fn revive(&self) {
        claim::update_after_move(&self.first_folder, &self.folder);
        for address in PublicAddress::all(&self.folder) {
            // A relay that cannot start must not keep the environment from being changed or removed.
            let _ = self.public(address).revive().await;
        }
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()> {
        let marker = self.marker(cidr);
        fs::create_dir_all(&marker).map_err(Error::io("create", &marker))?;
        make_private(&self.folder);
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
        if entries
            .any(|it| it.file_name().as_encoded_bytes().starts_with(NETWORK_MARKER.as_bytes()))
        {
            return Ok(());
        }
        remove_folder(&self.folder).map_err(Error::io("remove", &self.folder))
    }

    async fn create_instance(&self, machine: &Machine) -> Result<()> {
        let Machine { placement, wall, used_volumes, .. } = machine;
        if let Some(id) = used_volumes.iter().find(|id| !self.volumes.join(id.as_str()).is_dir()) {
            return Err(Error::Site(volume_is_gone(id).into()));
        }
        let volumes = placement.volumes.values().map(|it| self.volumes.join(it.id.as_str()));
        let mut folders = volumes.chain([self.instance(placement).0]);
        folders.try_for_each(|folder| {
            fs::create_dir_all(&folder).map_err(Error::io("create", &folder))
        })?;
        [&self.folder, &self.volumes].into_iter().for_each(|it| make_private(it));
        self.set_firewall(std::slice::from_ref(placement), std::slice::from_ref(wall)).await
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()> {
        let (folder, mark) = self.instance(placement);
        let held = PublicAddress::all(&self.folder).into_iter().map(|it| self.public(it));
        // Once its folder is gone, its address may have passed to its replacement.
        for address in held.filter(|it| folder.is_dir() && it.forwards_to(placement)) {
            address.remove().await?;
        }
        mark.kill_all().await?;
        remove_folder(&folder).map_err(Error::io("remove", &folder))
    }

    async fn remove_volume(&self, id: &VolumeId, _: Option<Ipv4Addr>) -> Result<()> {
        let folder = self.volumes.join(id.as_str());
        remove_folder(&folder).map_err(Error::io("remove", &folder))?;
        // It stays while it has others.
        let _ = fs::remove_dir(&self.volumes);
        Ok(())
    }

    /// It only keeps closed channels off the public addresses.
    async fn set_firewall(&self, members: &[Placement], walls: &[SiteFirewall]) -> Result<()> {
        let firewall = SiteFirewall::union(walls);
        for it in members.iter().filter(|it| self.instance(it).0.is_dir()) {
            let closed = it.ports.keys().filter(|channel| !firewall.is_open(channel));
            let closed: String = closed.map(|channel| format!("{channel}\n")).collect();
            let path = self.instance(it).0.join(CLOSED_CHANNELS);
            if fs::read_to_string(&path).unwrap_or_default() != closed {
                fs::write(&path, closed).map_err(Error::io("write", &path))?;
            }
            if let Some(address) =
                it.public_address.filter(|&address| self.public(address).forwards_to(it))
            {
                self.expose(it, address).await?;
            }
        }
        Ok(())
    }

    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        let closed = fs::read_to_string(self.instance(placement).0.join(CLOSED_CHANNELS))
            .unwrap_or_default();
        let open =
            placement.ports.iter().filter(|it| closed.lines().all(|line| line != it.0.as_str()));
        self.public(address).forward_to(placement, open.map(|it| *it.1).collect()).await
    }

    async fn unexpose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        self.public(address).detach_from(placement).await
    }

    async fn ansible_variables(&self, _: &Placement) -> Result<Vec<(&'static str, String)>> {
        Ok(vec![("ansible_connection", "local".into())])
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
