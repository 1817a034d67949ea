//! The `local` site: each instance is a folder, a loopback address and processes of this user.

mod claim;
mod error;
mod inheritance;
mod public;
pub mod relay;
mod shell;

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ancor_compiler::blueprint::Build;
use ancor_compiler::lower::{InternetAccess, SiteFacts};
use ancor_compiler::name::VolumeId;
use ancor_compiler::requirement::Service;
use ancor_compiler::target::{Placement, Target};
use ancor_store::permissions::make_private;
use async_trait::async_trait;
use ipnet::Ipv4Net;
use rustix::process::{Resource, getrlimit};

use crate::error::{Error, Result, SharedError};
use crate::host::{self, find_program};
use crate::layout::{Drift, DriftKind, Layout, Machine, SiteFirewall};
use crate::processes::ProcessMark;
use crate::provider::{Owner, Provider, Variables, files_caveat, limit_caveats};
use crate::settings::Site;
use crate::transport::{Command, Output, Streams, Transport, command_failed};
use error::LocalError;

/// A file in an instance's folder. It lists the channels that its public address must not forward.
const CLOSED_CHANNELS: &str = "closed";
const NETWORK_MARKER: &str = ".network-";
/// The programs beyond POSIX that this provider and the agent script need.
const PROGRAMS: [&str; 4] = ["prlimit", "flock", "setsid", "timeout"];
/// The loopback range that the system uses for `localhost`, its host name and its resolver.
const SYSTEM_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 23);

pub(super) struct Local {
    site: Site,
    /// The environment's folder, which contains a folder for each instance.
    folder: PathBuf,
    /// The original path of `folder`, which differs if `ANCOR_HOME` has been moved.
    first_folder: PathBuf,
    /// The folder of the environment's volumes, which can outlive `folder`.
    volumes: PathBuf,
    relay: Vec<OsString>,
}

/// Lists the environments that have `local` instances in a home, each with its folder.
pub fn local_environments(home: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(home).into_iter().flatten().flatten();
    let environment = |entry: fs::DirEntry| {
        let file_name = entry.file_name();
        let (name, _id) = file_name.to_str()?.strip_prefix("local-")?.rsplit_once('-')?;
        Some((name.into(), entry.path()))
    };
    entries.filter_map(environment).collect()
}

impl Local {
    pub fn new(site: &Site, owner: Owner, relay: &[OsString]) -> Result<Self> {
        if !Path::new("/proc/self/limits").exists() {
            return Err(LocalError::NoProc.into());
        }
        if let Some(program) = PROGRAMS.iter().find(|program| find_program(program).is_none()) {
            return Err(LocalError::MissingProgram(program).into());
        }
        inheritance::pass_nothing_on();
        let names = ["local", "volumes"].map(|it| format!("{it}-{}-{}", owner.name, owner.id));
        let has_any = |home: &Path| names.iter().any(|it| home.join(it).exists());
        // Servers on one machine have separate homes, but all keep the instances in the first home.
        let first = owner.first_home.unwrap_or(owner.home);
        let has_moved = !first.is_dir() || (has_any(owner.home) && !has_any(first));
        let home = if has_moved { owner.home } else { first };
        if home.to_str().is_none() {
            return Err(LocalError::HomeNotUtf8.into());
        }
        let first_folder = first.join(&names[0]);
        let [folder, volumes] = names.map(|it| home.join(it));
        // These folders hold secrets and data, and the home may be world-readable.
        [&folder, &volumes].into_iter().for_each(|it| make_private(it));
        Ok(Self { site: site.clone(), folder, first_folder, volumes, relay: relay.to_vec() })
    }

    /// Refuses volume paths in another home. An instance's data has the absolute path of each
    /// volume, so after `ANCOR_HOME` is moved a hook would create an empty folder at the old path.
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
                let [old, new] = [old, &self.volumes].map(|it| it.parent().unwrap_or(it).into());
                Err(LocalError::HomeMoved { old, new }.into())
            }
            Some(_) => Err(LocalError::PlanFromOtherHome.into()),
        }
    }

    /// Returns the path that marks a network as existing. An environment's `local` sites share one
    /// folder, which is removed with the last marker.
    fn marker(&self, cidr: Ipv4Net) -> PathBuf {
        self.folder.join(format!("{NETWORK_MARKER}{}", cidr.network()))
    }

    fn folder_of(&self, placement: &Placement) -> PathBuf {
        self.folder.join(&placement.name)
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

    async fn service_caveats(
        &self,
        _: &Placement,
        build: &Build,
        service: &Service,
    ) -> Vec<String> {
        let mut caveats = limit_caveats(build, service.limits, [false; 2]);
        caveats.extend(files_caveat(service.limits, getrlimit(Resource::Nofile).maximum));
        caveats.extend(
            service.user.as_ref().map(|_| "ignores `user`, and runs the service as you".into()),
        );
        caveats
    }

    /// Each step uses four file descriptors, and the usual limit is 1,024.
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
            instance_folder: Some(self.folder.to_string_lossy().into()),
            volume_folder: Some(self.volumes.to_string_lossy().into()),
            internet_access: self.site.nat.map_or(InternetAccess::Closed, InternetAccess::Machine),
            ..SiteFacts::new(self.site.pool(), 12, "local".into())
        })
    }

    /// No folder counts as stray, since the environment's other `local` sites may own it.
    async fn drift(&self, layout: &Layout) -> Result<Vec<Drift>> {
        let gone =
            layout.running().map(|it| &it.placement).filter(|it| !self.folder_of(it).is_dir());
        let gone = gone.map(|it| layout.drift(DriftKind::Missing, &it.name, "its folder is gone"));
        let volumes =
            layout.volumes.keys().map(VolumeId::as_str).filter(|id| self.volumes.join(id).is_dir());
        let detached = layout.running().filter(|it| {
            it.is_settled && it.exposure.is_some_and(|it| !self.public(it).is_relay_alive())
        });
        let detail = "the relay for its public address has died";
        let detached =
            detached.map(|it| layout.drift(DriftKind::Detached, &it.placement.name, detail));
        Ok(gone.chain(detached).chain(layout.compare_volumes(&volumes.collect())).collect())
    }

    async fn has_network(&self, cidr: Ipv4Net) -> Result<bool> {
        Ok(self.marker(cidr).exists())
    }

    async fn check(&self, target: &Target) -> Result<()> {
        self.check_volume_paths(target)?;
        let lowest = host::lowest_port();
        let roles = target.blueprint.roles.iter();
        for (name, role) in roles.filter(|it| it.1.sites.contains(&self.site.name)) {
            let mut pinned = role.build.exports.values().filter_map(|channel| channel.number);
            if let Some(port) = pinned.find(|&port| port < lowest) {
                return Err(LocalError::PrivilegedPort { role: name.clone(), port, lowest }.into());
            }
        }
        Ok(())
    }

    async fn respawn(&self) {
        claim::update_after_move(&self.first_folder, &self.folder);
        for public in self.public_addresses() {
            // A relay that cannot start must not block changing or removing the environment.
            let _ = public.respawn().await;
        }
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()> {
        let marker = self.marker(cidr);
        fs::create_dir_all(&marker).map_err(Error::io("create", &marker))?;
        make_private(&self.folder);
        claim::take(cidr, &self.folder)
    }

    async fn remove_network(&self, cidr: Ipv4Net) -> Result<()> {
        for public in self.public_addresses().iter().filter(|it| cidr.contains(&it.address)) {
            public.remove().await?;
        }
        claim::release(cidr, &self.folder)?;
        remove_folder(&self.marker(cidr))?;
        let mut entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let is_used =
            entries.any(|it| it.file_name().to_string_lossy().starts_with(NETWORK_MARKER));
        if is_used { Ok(()) } else { remove_folder(&self.folder) }
    }

    async fn create_instance(&self, machine: &Machine) -> Result<()> {
        let Machine { placement, site_firewall, used_volumes, .. } = machine;
        if let Some(id) = used_volumes.iter().find(|id| !self.volumes.join(id.as_str()).is_dir()) {
            return Err(SharedError::VolumeGone(id.clone()).into());
        }
        let volumes = placement.volumes.values().map(|it| self.volumes.join(it.id.as_str()));
        for folder in volumes.chain([self.folder_of(placement)]) {
            fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
        }
        [&self.folder, &self.volumes].into_iter().for_each(|it| make_private(it));
        self.set_firewall(std::slice::from_ref(placement), std::slice::from_ref(site_firewall))
            .await
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()> {
        let folder = self.folder_of(placement);
        let held = self.public_addresses().into_iter();
        // If the folder is already gone, a replacement may have taken over the instance's address.
        for address in held.filter(|it| folder.is_dir() && it.forwards_to(placement)) {
            address.remove().await?;
        }
        // Without this file of the agent's, nothing starts the service again.
        let _ = fs::remove_file(folder.join("serving"));
        ProcessMark::of(placement.machine().as_str()).kill_all().await?;
        remove_folder(&folder)
    }

    async fn read_volume(
        &self,
        id: &VolumeId,
        _: Option<Ipv4Addr>,
        output: Output<'_>,
    ) -> Result<()> {
        let root = self.volumes.join(id.as_str()).to_string_lossy().into();
        let (shell, mut errors) =
            (shell::Shell { root, mark: ProcessMark::of(id.as_str()) }, Vec::new());
        let streams = Streams { input: &mut tokio::io::empty(), output, errors: &mut errors };
        match shell
            .run(
                &Command::new(&["tar", "--create", "--sparse", "--xattrs", "--file=-", "."]),
                streams,
            )
            .await?
        {
            0 => Ok(()),
            _ => Err(command_failed(SharedError::VolumeNotRead(id.clone()), &errors)),
        }
    }

    async fn remove_volume(&self, id: &VolumeId, _: Option<Ipv4Addr>) -> Result<()> {
        remove_folder(&self.volumes.join(id.as_str()))?;
        // This fails, as intended, while the folder holds other volumes.
        let _ = fs::remove_dir(&self.volumes);
        Ok(())
    }

    /// No firewall is enforced. This only stops public addresses from forwarding closed channels.
    async fn set_firewall(&self, members: &[Placement], firewalls: &[SiteFirewall]) -> Result<()> {
        let firewall = SiteFirewall::union(firewalls);
        for it in members.iter().filter(|it| self.folder_of(it).is_dir()) {
            let closed = it.ports.keys().filter(|channel| !firewall.is_open(channel));
            let closed: String = closed.map(|channel| format!("{channel}\n")).collect();
            let path = self.folder_of(it).join(CLOSED_CHANNELS);
            if fs::read_to_string(&path).unwrap_or_default() != closed {
                fs::write(&path, closed).map_err(Error::io("write", &path))?;
            }
            let held = it.public_address.filter(|&address| self.public(address).forwards_to(it));
            if let Some(address) = held {
                self.expose(it, address).await?;
            }
        }
        Ok(())
    }

    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        let closed =
            fs::read_to_string(self.folder_of(placement).join(CLOSED_CHANNELS)).unwrap_or_default();
        let open =
            placement.ports.iter().filter(|it| closed.lines().all(|line| line != it.0.as_str()));
        self.public(address).forward_to(placement, open.map(|it| *it.1).collect()).await
    }

    async fn unexpose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        self.public(address).detach_from(placement).await
    }

    async fn ansible_variables(&self, _: &Placement) -> Result<Variables> {
        Ok(vec![("ansible_connection", "local".into())])
    }

    fn transport(&self, placement: &Placement) -> Box<dyn Transport> {
        let root = self.folder_of(placement).to_string_lossy().into();
        Box::new(shell::Shell { root, mark: ProcessMark::of(placement.machine().as_str()) })
    }
}

fn remove_folder(folder: &Path) -> Result<()> {
    let removed = match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        // Some tools, such as Go, leave folders that are read-only.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            make_writable(folder).and_then(|()| fs::remove_dir_all(folder))
        }
        outcome => outcome,
    };
    removed.map_err(Error::io("remove", folder))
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
