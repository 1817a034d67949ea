//! The `static` site: a pool of existing hosts, each of which runs one instance or, with
//! `share_hosts`, several.
//!
//! Each host records which environment has claimed it, so separate installations of ancor can share
//! a pool. The work on a host is done by `host.sh` and the other scripts in this folder.

mod claim;
mod facts;
mod firewall;
mod reboot;
mod report;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ancor_compiler::blueprint::Build;
use ancor_compiler::lower::SiteFacts;
use ancor_compiler::name::{InstanceId, RoleName, VolumeId};
use ancor_compiler::requirement::{Protocol, Service};
use ancor_compiler::target::{Placement, Target};
use async_trait::async_trait;
use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use ipnet::Ipv4Net;

use crate::error::{Error, Result, SharedError};
use crate::layout::{Drift, Layout, Machine, SiteFirewall};
use crate::provider::{
    DEFAULT_PARALLELISM, HostStatus, Owner, Progress, Provider, Variables, limit_caveats,
};
use crate::settings::{Endpoint, Host, PoolSite, Site};
use crate::ssh::{self, Connection, Connections, Identity, KnownHost, Login, SshAccess};
use crate::transport::{Command, Output, Streams, Transport, command_failed};
use report::HostReport;

const SCRIPT: &str = concat!(
    include_str!("../ssh/edit.sh"),
    include_str!("../ssh/fstab.sh"),
    include_str!("processes.sh"),
    include_str!("../ssh/units.sh"),
    include_str!("retire_units.sh"),
    include_str!("firewall.sh"),
    include_str!("other_firewalls.sh"),
    include_str!("release.sh"),
    include_str!("tenants.sh"),
    include_str!("volumes.sh"),
    include_str!("host.sh"),
);

pub(super) struct Pool {
    site: Site,
    options: PoolSite,
    /// Each host with its address, or `None` if its name does not resolve.
    hosts: Vec<(Host, Option<Ipv4Addr>)>,
    /// The environment as hosts record it: `ID.NAME`.
    owner: String,
    host_keys: Mutex<BTreeMap<InstanceId, String>>,
    /// What each host answered when the hosts were last inspected.
    last_reports: Mutex<BTreeMap<Ipv4Addr, HostReport>>,
    connections: Connections,
}

impl Pool {
    pub async fn new(site: &Site, options: &PoolSite, owner: Owner<'_>) -> Self {
        let resolve = |host: Host| async {
            let found = tokio::net::lookup_host((host.endpoint.host.clone(), 0)).await;
            let addresses = found.into_iter().flatten().filter_map(|it| match it.ip() {
                IpAddr::V4(address) => Some(address),
                IpAddr::V6(_) => None,
            });
            (host, addresses.min())
        };
        Self {
            site: site.clone(),
            options: options.clone(),
            hosts: join_all(options.hosts.iter().cloned().map(resolve).collect::<Vec<_>>()).await,
            owner: format!("{}.{}", owner.id, owner.name),
            host_keys: owner.host_keys.clone().into(),
            last_reports: Mutex::default(),
            connections: Connections::default(),
        }
    }

    fn host_keys(&self) -> MutexGuard<'_, BTreeMap<InstanceId, String>> {
        self.host_keys.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn last_reports(&self) -> MutexGuard<'_, BTreeMap<Ipv4Addr, HostReport>> {
        self.last_reports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn last_report(&self, address: Ipv4Addr) -> Option<HostReport> {
        self.last_reports().get(&address).cloned()
    }

    fn listed(&self, address: Ipv4Addr) -> Option<&Endpoint> {
        self.hosts.iter().find(|it| it.1 == Some(address)).map(|it| &it.0.endpoint)
    }

    /// A host that is no longer listed gets the site's settings, so its instance can be removed.
    fn endpoint(&self, address: Ipv4Addr) -> Endpoint {
        let Endpoint { user, port, host_key, .. } =
            self.listed(address).cloned().unwrap_or_default();
        let ssh = &self.options.ssh;
        let (user, port) = (user.or(ssh.user.clone()), port.or(ssh.port));
        Endpoint { user, host: address.to_string(), port, host_key }
    }

    /// Verifies the host by its declared key, or else by `pinned`, or else by `known_hosts`.
    async fn connect(&self, address: Ipv4Addr, pinned: Option<String>) -> Result<Arc<Connection>> {
        let mut endpoint = self.endpoint(address);
        endpoint.host_key = endpoint.host_key.or(pinned);
        let ssh = &self.options.ssh;
        let known =
            KnownHost::new(&self.listed(address).unwrap_or(&endpoint).host, endpoint.port, ssh);
        let via = self.connections.jump(ssh).await?;
        let login = Login { endpoint, identity: Identity::of(ssh), via };
        self.connections.open(&login, Some(&known)).await
    }

    async fn upgrade_host(&self, placement: &Placement, role: &SiteFirewall) -> Result<()> {
        if !placement.volumes.is_empty() {
            let connection = self.open(placement).await?;
            connection.run_script("guard the volumes", &ssh::guard_script(), &[], &[]).await?;
        }
        self.load_firewall(placement, &role.firewall, false).await
    }
}

#[async_trait]
impl SshAccess for Pool {
    async fn open(&self, placement: &Placement) -> Result<Arc<Connection>> {
        let pinned = self.host_keys().get(placement.machine()).cloned();
        self.connect(placement.address, pinned).await
    }
}

#[async_trait]
impl Provider for Arc<Pool> {
    async fn describe(&self) -> Result<String> {
        let reports = self.reports().await.into_iter();
        let reports = reports.map(|it| it.1).collect::<Result<Vec<_>>>()?;
        let free = reports.iter().filter(|it| it.1.owners().next().is_none()).count();
        Ok(format!("{} hosts, of which {free} are free", reports.len()))
    }

    fn caveats(&self) -> Vec<String> {
        let site = &self.site.name;
        vec![match self.options.share_hosts {
            true => format!(
                "the site `{site}` keeps the packages and images that it installs on its hosts"
            ),
            false => format!(
                "the site `{site}` runs the spec's commands as root on its hosts, and what they \
                 install stays after an instance"
            ),
        }]
    }

    async fn service_caveats(
        &self,
        placement: &Placement,
        build: &Build,
        service: &Service,
    ) -> Vec<String> {
        let supported = self.last_report(placement.address).map(|it| it.supported_limits());
        let mut caveats = limit_caveats(build, service.limits, supported.unwrap_or_default());
        if placement.shares_host && service.user.is_some() && build.method.container().is_none() {
            caveats
                .push("ignores `user`, because each instance of a shared host has its own".into());
        }
        caveats
    }

    async fn facts(&self) -> Result<SiteFacts> {
        Ok(self.site_facts().await)
    }

    async fn check(&self, target: &Target) -> Result<()> {
        for it in target.instances.iter().filter(|it| it.site == self.site.name) {
            let port = self.endpoint(it.address).port.unwrap_or(22);
            let mut tcp = it.ports.iter().filter(|it| it.1.protocol() == Protocol::Tcp);
            if let Some((channel, _)) =
                tcp.find(|(_, ports)| (ports.first()..=ports.last()).contains(&port))
            {
                let (channel, role) = (channel.to_string(), it.role.clone());
                let error = PoolError::SshPort { channel, role, port, address: it.address };
                return Err(Error::Refused(error.into()));
            }
        }
        Ok(())
    }

    async fn is_name_in_use(&self, include_own: bool) -> Result<bool> {
        let name = self.owner.rsplit('.').next();
        let has_name =
            |it: &str| it.rsplit('.').next() == name && (include_own || it != self.owner);
        let reports = self.reports().await;
        Ok(reports.iter().flat_map(|it| &it.1).any(|it| it.1.owners().any(has_name)))
    }

    /// Updates the firewall and boot order of hosts that an older ancor set up. Failures are
    /// ignored so that they block no change, and the next commit tries again.
    async fn clean_up(&self, layout: &Layout) -> Result<()> {
        let is_outdated = |address| self.last_report(address).is_some_and(|it| it.is_outdated());
        let due = layout.running().filter(|it| it.is_settled).map(|it| &it.placement);
        let due: Vec<_> = due.filter(|it| is_outdated(it.address)).collect();
        for batch in due.chunks(16) {
            let updates =
                batch.iter().map(|it| self.upgrade_host(it, &layout.site_firewalls[&it.role]));
            join_all(updates.collect::<Vec<_>>()).await;
        }
        Ok(())
    }

    async fn reserve(&self, layout: &Layout) -> Result<BTreeMap<Ipv4Addr, Ipv4Addr>> {
        self.tidy_shared_hosts(layout).await;
        Ok(BTreeMap::new())
    }

    async fn prepare(
        &self,
        target: &Target,
        created: &[&Placement],
        progress: Progress<'_>,
    ) -> Result<()> {
        let mut builds: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for it in created {
            let build = &target.blueprint.roles[&it.role].build;
            if let Some(container) = build.method.container() {
                builds
                    .entry(it.address)
                    .or_default()
                    .insert(container.image.clone(), build.clone());
            }
        }
        let pull = async |(address, builds): (Ipv4Addr, BTreeMap<String, Arc<Build>>)| {
            let host = self.connect(address, None).await?;
            for (image, build) in builds {
                progress(&format!("pulling {image} on {address}"));
                host.install_packages(&build, &[]).await?;
                host.pull_image(&build).await?;
            }
            Ok(())
        };
        stream::iter(builds).map(pull).buffer_unordered(DEFAULT_PARALLELISM).try_collect().await
    }

    async fn hosts(&self) -> Vec<HostStatus> {
        self.host_statuses().await
    }

    async fn reboot(
        &self,
        host: Ipv4Addr,
        command: Option<&str>,
        progress: Progress<'_>,
    ) -> Result<()> {
        self.reboot_host(host, command, progress).await
    }

    async fn drift(&self, layout: &Layout) -> Result<Vec<Drift>> {
        Ok(self.find_drift(layout).await)
    }

    async fn create_network(&self, _: Ipv4Net) -> Result<()> {
        Ok(())
    }

    async fn remove_network(&self, _: Ipv4Net) -> Result<()> {
        Ok(())
    }

    async fn create_instance(&self, machine: &Machine) -> Result<()> {
        let placement = &machine.placement;
        let connection = self.open(placement).await?;
        self.host_keys()
            .extend(connection.host_key.clone().map(|key| (placement.machine().clone(), key)));
        self.claim(&connection, machine).await?;
        connection.install_packages(&machine.build, &["nft=nftables"]).await?;
        connection.pull_image(&machine.build).await?;
        self.load_firewall(placement, &machine.site_firewall.firewall, true).await?;
        self.prepare_volumes(&connection, machine).await
    }

    fn host_key(&self, placement: &Placement) -> Option<String> {
        self.host_keys().get(placement.machine()).cloned()
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()> {
        let release = ["release", &self.owner, &placement.name];
        let connection = self.open(placement).await?;
        connection.run_script("remove the instance", SCRIPT, &release, &[]).await.map(drop)
    }

    async fn read_volume(
        &self,
        id: &VolumeId,
        host: Option<Ipv4Addr>,
        output: Output<'_>,
    ) -> Result<()> {
        let host = host.filter(|&it| self.listed(it).is_some());
        let host = host.ok_or_else(|| SharedError::VolumeNotRead(id.clone()))?;
        let pack = r#"{ cd "./$0" || cd "./.images/$0"; } 2>/dev/null && exec tar --create --sparse --xattrs --file=- ."#;
        let (command, mut errors) = (Command::new(&["sh", "-c", pack, id.as_str()]), Vec::new());
        let mut streams = Streams { input: &mut tokio::io::empty(), output, errors: &mut errors };
        let folder = format!("{}/volumes/{}", ssh::BASE, self.owner);
        match self.connect(host, None).await?.run(&folder, &[], &command, &mut streams).await? {
            0 => Ok(()),
            _ => Err(command_failed(SharedError::VolumeNotRead(id.clone()), &errors)),
        }
    }

    async fn remove_volume(&self, id: &VolumeId, host: Option<Ipv4Addr>) -> Result<()> {
        if let Some((unknown, _)) = self.hosts.iter().find(|it| it.1.is_none()) {
            let host = unknown.endpoint.host.clone();
            return Err(Error::Site(PoolError::VolumeHostUnresolved { host }.into()));
        }
        // An operator abandons the volumes of a lost host by removing that host from the pool.
        let Some(host) = host.filter(|&it| self.listed(it).is_some()) else {
            return Ok(());
        };
        let purge = ["purge", &self.owner, id.as_str(), &self.group_of(id).name];
        let connection = self.connect(host, None).await?;
        connection.run_script("remove the volume", SCRIPT, &purge, &[]).await.map(drop)
    }

    async fn set_firewall(&self, members: &[Placement], firewalls: &[SiteFirewall]) -> Result<()> {
        let firewall = SiteFirewall::union(firewalls);
        for batch in members.chunks(16) {
            let loads = batch.iter().map(|it| self.load_firewall(it, &firewall, false));
            try_join_all(loads.collect::<Vec<_>>()).await?;
        }
        Ok(())
    }

    /// There is nothing to do, because a host's public address is fixed.
    async fn expose(&self, _: &Placement, _: Ipv4Addr) -> Result<()> {
        Ok(())
    }

    async fn unexpose(&self, _: &Placement, _: Ipv4Addr) -> Result<()> {
        Ok(())
    }

    fn transport(&self, placement: &Placement) -> Box<dyn Transport> {
        Box::new(ssh::Ssh::new(self.clone(), placement))
    }

    async fn ansible_variables(&self, placement: &Placement) -> Result<Variables> {
        let ssh = &self.options.ssh;
        let mut variables =
            ssh::ansible_variables(&self.endpoint(placement.address), ssh.jump.as_ref());
        let key_file = ssh.key_file.as_ref().map(|it| it.display().to_string());
        variables.extend(key_file.map(|it| ("ansible_ssh_private_key_file", it)));
        Ok(variables)
    }
}

#[derive(Debug, thiserror::Error)]
enum PoolError {
    #[error(
        "`{channel}` of `{role}` has port {port}, where sshd listens on {address}. Its firewall \
         would lock you out; change its `number`"
    )]
    SshPort { channel: String, role: RoleName, port: u16, address: Ipv4Addr },
    #[error("{host} has no IPv4 address. Check its name in the site's `hosts`")]
    Unresolved { host: String },
    #[error(
        "{address} has not come back within {minutes} minutes of its reboot. Start it, and then run \
         `ancor environment repair` for each of its environments"
    )]
    NotBack { address: Ipv4Addr, minutes: u64 },
    #[error(
        "the name {host} has no IPv4 address, and the volume may be on that host. Correct the \
         site's `hosts`"
    )]
    VolumeHostUnresolved { host: String },
}
