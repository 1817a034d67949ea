//! The `docker` site: one container for each instance, on one bridge network for each environment.
//! Docker passes no traffic between bridges, so sites that must reach each other share a bridge.
//!
//! A public address is a second address on the bridge, which the host reaches directly. Published
//! ports would not work: Docker ignores them on an internal network, and they are fixed when a
//! container is created, so they could not move to a replacement.

mod application;
mod boot;
mod client;
mod drift;
mod error;
mod exec;
mod firewall;
mod image;
mod limits;
mod network;
mod rootfs;
mod volume;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use ancor_compiler::blueprint::Build;
use ancor_compiler::lower::{InternetAccess, SiteFacts};
use ancor_compiler::name::VolumeId;
use ancor_compiler::requirement::{Hook, Needs, ResourceLimits, Service};
use ancor_compiler::system::Firewall;
use ancor_compiler::target::{Placement, Target};
use async_trait::async_trait;
use bollard::errors::Error as EngineError;
use bollard::models as api;
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, RemoveContainerOptions, RemoveVolumeOptions,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use ipnet::Ipv4Net;

use crate::error::{Error, Result, SharedError};
use crate::host;
use crate::layout::{Drift, Layout, Machine, SiteFirewall};
use crate::provider::{
    LocalImage, Owner, Progress, Provider, Variables, files_caveat, limit_caveats,
};
use crate::settings::{DockerSite, Site};
use crate::transport::{Output, Transport};
use error::{DockerError, failed, found, http_status};
use exec::Exec;

const ENVIRONMENT_LABEL: &str = "ancor.environment";
const SITE_LABEL: &str = "ancor.site";
/// Records a public address, which Docker does not know of, so that other environments avoid it.
const PUBLIC_LABEL: &str = "ancor.public-address";
/// Records the `image` or `base_image` that the site had when the container was created.
const SOURCE_LABEL: &str = "ancor.image-source";

/// A container cannot raise its limit on open files. Recent engines allow this many by default.
const MAX_FILES: u64 = 524_288;

const BUSY_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Docker {
    engine: bollard::Docker,
    site: Site,
    options: DockerSite,
    environment_id: String,
    /// The prefix of the name of each network, container and volume.
    prefix: String,
    home: PathBuf,
    /// The name and subnet of the site's `existing` network.
    existing: Option<(String, Ipv4Net)>,
    /// The path of the engine's socket on its machine.
    socket: String,
    image: OnceLock<String>,
    /// The image for the instances of `image` implementations.
    agent_image: OnceLock<String>,
}

impl Docker {
    pub async fn connect(site: &Site, options: &DockerSite, owner: Owner<'_>) -> Result<Self> {
        let endpoint = client::Endpoint::find()?;
        let engine = endpoint.connect(&site.name).await?;
        let existing = match &site.existing {
            Some(name) => {
                Some((name.clone(), network::existing(&engine, site, name).await?.subnet))
            }
            None => None,
        };
        Ok(Self {
            engine,
            existing,
            site: site.clone(),
            options: options.clone(),
            environment_id: owner.id.into(),
            prefix: format!("ancor-{}-{}", owner.name, owner.id),
            home: owner.home.into(),
            socket: endpoint.socket().into(),
            image: OnceLock::new(),
            agent_image: OnceLock::new(),
        })
    }

    fn container_name(&self, placement: &Placement) -> String {
        format!("{}-{}", self.prefix, placement.name)
    }

    fn exec(&self, placement: &Placement) -> Exec {
        Exec { engine: self.engine.clone(), container: self.container_name(placement) }
    }

    fn address_range(&self) -> Ipv4Net {
        self.existing.as_ref().map_or(self.site.pool(), |it| it.1)
    }

    /// The labels of a container or a volume.
    fn labels(&self) -> HashMap<String, String> {
        let labels =
            [(ENVIRONMENT_LABEL, &*self.environment_id), (SITE_LABEL, self.site.name.as_str())];
        labels.map(|(key, value)| (key.into(), value.into())).into()
    }

    fn volume_name(&self, id: &VolumeId) -> String {
        format!("{}-{id}", self.prefix)
    }

    /// Docker creates a missing volume, and fills it with the image's files at that path.
    fn mounts(&self, placement: &Placement) -> Vec<api::Mount> {
        let options = api::MountVolumeOptions { labels: Some(self.labels()), ..Default::default() };
        let mounts = placement.volumes.values().map(|it| api::Mount {
            typ: Some(api::MountType::VOLUME),
            source: Some(self.volume_name(&it.id)),
            target: Some(it.path.clone()),
            volume_options: Some(options.clone()),
            ..Default::default()
        });
        mounts.collect()
    }

    fn container(&self, machine: &Machine, image: &str, network: &str) -> api::ContainerCreateBody {
        let Machine { placement, build, .. } = machine;
        let mut labels = self.labels();
        labels.insert(SOURCE_LABEL.into(), self.image_source());
        labels.insert("ancor.instance".into(), placement.id.to_string());
        labels.extend(placement.public_address.map(|it| (PUBLIC_LABEL.into(), it.to_string())));
        let ipv4_address = Some(placement.address.to_string());
        let ipam_config = Some(api::EndpointIpamConfig { ipv4_address, ..Default::default() });
        let endpoint = api::EndpointSettings { ipam_config, ..Default::default() };
        let body = api::ContainerCreateBody {
            image: Some(image.into()),
            hostname: Some(placement.name.clone()),
            user: Some("root".into()),
            entrypoint: Some(vec!["sh".into(), boot::INIT_PATH.into()]),
            stop_timeout: Some(build.timeout(Hook::Stop).as_secs() as i64 + 5),
            labels: Some(labels),
            host_config: Some(api::HostConfig {
                // NET_ADMIN is for the firewall, and hooks run without it. Without SYS_PTRACE,
                // Debian's init scripts cannot see a daemon that runs as another user.
                cap_add: Some(vec!["NET_ADMIN".into(), "SYS_PTRACE".into()]),
                network_mode: Some(network.into()),
                restart_policy: boot::restart_policy(),
                mounts: Some(self.mounts(placement)),
                // Docker's 64 MB are too few for PostgreSQL. Unused shared memory costs nothing.
                shm_size: build.needs.or(Needs::FALLBACK).memory.map(|it| it.0 as i64),
                ..Default::default()
            }),
            networking_config: Some(api::NetworkingConfig {
                endpoints_config: Some([(network.into(), endpoint)].into()),
            }),
            ..Default::default()
        };
        match build.method.container() {
            Some(_) => self.with_engine(body, &self.container_name(placement)),
            None if self.options.boots_systemd => boot::with_systemd(body),
            None => body,
        }
    }

    async fn remove_container(&self, name: &str) -> Result<()> {
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        let remove = || self.engine.remove_container(name, Some(options.clone()));
        found(retry_while(409, remove).await, "remove a container").map(drop)
    }

    async fn load_firewall(&self, placement: &Placement, firewall: &Firewall) -> Result<()> {
        let confined_to = (!self.options.internet).then(|| self.address_range());
        let rules = firewall::ruleset(placement, firewall, confined_to);
        let exec = self.exec(placement);
        match exec.run_script("load the firewall", drift::LOAD, &rules).await {
            // A stopped container loads the rules when it starts.
            Err(Error::Gone(why)) => {
                exec.write_file(boot::FIREWALL_PATH, &rules).await.and(Err(Error::Gone(why)))
            }
            outcome => outcome,
        }
    }

    async fn containers(&self, filter: &str, value: &str) -> Result<Vec<api::ContainerSummary>> {
        let filters = Some([(filter.into(), vec![value.into()])].into());
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        self.engine.list_containers(Some(options)).await.map_err(failed("list containers"))
    }
}

#[async_trait]
impl Provider for Docker {
    async fn describe(&self) -> Result<String> {
        let version = self.engine.version().await.map_err(failed("report its version"))?;
        let version = version.version.unwrap_or_default();
        let image = self.describe_image().await;
        Ok(format!("Docker {version}, at addresses in {}; {image}", self.address_range()))
    }

    async fn service_caveats(
        &self,
        _: &Placement,
        build: &Build,
        service: &Service,
    ) -> Vec<String> {
        let mut caveats =
            limit_caveats(build, service.limits, self.supported_limits().await.unwrap_or_default());
        caveats.extend(files_caveat(service.limits, Some(MAX_FILES)));
        caveats
    }

    async fn set_limits(
        &self,
        placement: &Placement,
        build: &Build,
        limits: ResourceLimits,
    ) -> Result<()> {
        // The agent gives an application's container its limits.
        if build.method.container().is_some() {
            return Ok(());
        }
        self.limit_container(placement, build, limits).await
    }

    async fn facts(&self) -> Result<SiteFacts> {
        let image_volume_folder = Some(application::VOLUME_FOLDER.into());
        if let Some((network, _)) = &self.existing {
            return Ok(SiteFacts { image_volume_folder, ..self.facts_of_existing(network).await? });
        }
        let [own, others] = self.networks().await?;
        let routes = host::routes().into_iter().filter(|route| own.iter().all(|it| it.1 != *route));
        let taken = others.iter().map(|it| it.1).chain(routes).collect();
        let pool = self.site.pool();
        let internet_access = self.site.nat.map_or(InternetAccess::Closed, InternetAccess::Machine);
        let facts = SiteFacts::new(pool, 10, format!("docker {pool} {}", self.options.internet));
        Ok(SiteFacts { taken, shares_network: true, internet_access, image_volume_folder, ..facts })
    }

    async fn has_network(&self, cidr: Ipv4Net) -> Result<bool> {
        let network = self.engine.inspect_network(&self.network_name(cidr), None).await;
        Ok(self.existing.is_some() || found(network, "find a network")?.is_some())
    }

    async fn drift(&self, layout: &Layout) -> Result<Vec<Drift>> {
        self.find_drift(layout).await
    }

    async fn outdated(&self, layout: &Layout) -> Result<Vec<Drift>> {
        self.find_outdated(layout).await
    }

    async fn prepare(
        &self,
        target: &Target,
        created: &[&Placement],
        progress: Progress<'_>,
    ) -> Result<()> {
        let methods = created.iter().map(|it| &target.blueprint.roles[&it.role].build.method);
        let containers: BTreeSet<_> = methods.clone().filter_map(|it| it.container()).collect();
        if methods.clone().any(|it| it.container().is_none()) {
            let image = self.ensure_image(target, progress).await?;
            self.image.get_or_init(|| image);
        }
        if !containers.is_empty() {
            self.fetch_images(containers, progress).await?;
            let image = self.ensure_agent_image(progress).await?;
            self.agent_image.get_or_init(|| image);
        }
        Ok(())
    }

    async fn local_image(&self, image: &str) -> Result<Option<LocalImage>> {
        self.find_local_image(image).await
    }

    async fn images(&self) -> BTreeMap<String, String> {
        let Some(name) = self.image.get() else { return BTreeMap::new() };
        let id = self.engine.inspect_image(name).await.ok().and_then(|it| it.id);
        [("docker".into(), id.unwrap_or(name.clone()))].into()
    }

    fn can_power_on(&self) -> bool {
        true
    }

    async fn power_on(&self, placement: &Placement) -> Result<()> {
        let name = self.container_name(placement);
        let container =
            found(self.engine.inspect_container(&name, None).await, "find a container")?;
        if container.and_then(|it| it.state?.running) != Some(false) {
            return Ok(());
        }
        self.engine.start_container(&name, None).await.map_err(failed("start the container"))?;
        self.load_firewall(placement, &Firewall::default()).await?;
        self.exec(placement).await_systemd().await
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()> {
        // Older engines allow two networks with the same name, so check first.
        if self.has_network(cidr).await? {
            return Ok(());
        }
        self.create_bridge(cidr).await
    }

    async fn remove_network(&self, cidr: Ipv4Net) -> Result<()> {
        let removed = self.engine.remove_network(&self.network_name(cidr)).await;
        found(removed, "remove the network").map(drop)
    }

    async fn create_instance(&self, machine: &Machine) -> Result<()> {
        let (placement, firewall) = (&machine.placement, &machine.site_firewall.firewall);
        let image = if machine.build.method.container().is_some() {
            &self.agent_image
        } else {
            &self.image
        };
        let image = image.get().ok_or(DockerError::NoImage)?;
        let [own, _] = self.networks().await?;
        let network =
            self.existing.iter().chain(&own).find(|(_, cidr)| cidr.contains(&placement.address));
        let (network, _) = network.ok_or(DockerError::NetworkGone)?;
        for id in &machine.used_volumes {
            let volume = self.engine.inspect_volume(&self.volume_name(id)).await;
            found(volume, "find a volume")?.ok_or_else(|| SharedError::VolumeGone(id.clone()))?;
        }
        let name = self.container_name(placement);
        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        let body = self.container(machine, image, network);
        // Status 409 means that an earlier attempt has already created the container.
        if let Err(error) = self.engine.create_container(Some(options), body).await
            && http_status(&error) != Some(409)
        {
            return Err(failed("create the container")(error));
        }
        let created = retry_while(404, || self.engine.inspect_container(&name, None)).await;
        created.map_err(failed("find the container"))?;
        self.exec(placement).install_init().await?;
        self.engine.start_container(&name, None).await.map_err(failed("start the container"))?;
        self.load_firewall(placement, firewall).await?;
        if self.options.boots_systemd { self.exec(placement).await_systemd().await } else { Ok(()) }
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()> {
        let name = self.container_name(placement);
        self.remove_container(&name).await?;
        self.remove_application(&name).await
    }

    async fn read_volume(
        &self,
        id: &VolumeId,
        _: Option<Ipv4Addr>,
        output: Output<'_>,
    ) -> Result<()> {
        self.copy_volume(id, output).await
    }

    async fn remove_volume(&self, id: &VolumeId, _: Option<Ipv4Addr>) -> Result<()> {
        let removed =
            self.engine.remove_volume(&self.volume_name(id), None::<RemoveVolumeOptions>).await;
        found(removed, "remove the volume").map(drop)
    }

    async fn set_firewall(&self, members: &[Placement], firewalls: &[SiteFirewall]) -> Result<()> {
        let firewall = &SiteFirewall::union(firewalls);
        let load =
            async |member: Placement| unless_gone(self.load_firewall(&member, firewall).await);
        stream::iter(members.to_vec()).map(load).buffer_unordered(8).try_collect().await
    }

    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        // `arping` updates the host's ARP cache, which may still have the address's last holder.
        let script = format!(
            "nft -f - && ip address replace {address}/32 dev eth0 || exit
             arping -q -U -c 1 -I eth0 {address} </dev/null >/dev/null 2>&1 &
             {}",
            boot::SAVE_PUBLIC
        );
        let rules = firewall::forwarding(address, placement.address);
        self.exec(placement).run_script("add the public address", &script, &rules).await
    }

    async fn unexpose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        let script = format!("ip address flush dev eth0 to {address}/32 && {}", boot::SAVE_PUBLIC);
        let exec = self.exec(placement);
        match exec.run_script("remove the public address", &script, "").await {
            // A stopped container must not take the address again when it starts.
            Err(Error::Gone(_)) => unless_gone(exec.write_file(boot::PUBLIC_PATH, "").await),
            outcome => outcome,
        }
    }

    async fn ansible_variables(&self, placement: &Placement) -> Result<Variables> {
        Ok(vec![
            ("ansible_connection", "community.docker.docker".into()),
            ("ansible_host", self.container_name(placement)),
        ])
    }

    fn transport(&self, placement: &Placement) -> Box<dyn Transport> {
        Box::new(self.exec(placement))
    }
}

/// Retries a call while it returns the status `busy`. Docker continues a request whose client has
/// died, and refuses the same request from the next conductor until it has finished.
async fn retry_while<T, F>(busy: u16, call: impl Fn() -> F) -> Result<T, EngineError>
where
    F: Future<Output = Result<T, EngineError>>,
{
    let began = Instant::now();
    loop {
        match call().await {
            Err(error) if http_status(&error) == Some(busy) && began.elapsed() < BUSY_LIMIT => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            outcome => return outcome,
        }
    }
}

fn unless_gone(outcome: Result<()>) -> Result<()> {
    if matches!(outcome, Err(Error::Gone(_))) { Ok(()) } else { outcome }
}
