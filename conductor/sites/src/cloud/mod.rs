//! The provider for OpenStack and EC2 sites. This folder decides which calls to make and when. The
//! `openstack` and `ec2` folders send the calls, through the [`Cloud`] trait.
//!
//! ancor stores nothing about a cloud except its floating IPs. It finds every resource again by the
//! environment's owner tags and the resource's name, so a step can be repeated from any point.

mod addresses;
mod api;
mod cloud_init;
mod disks;
mod drift;
mod error;
mod images;
pub(super) mod json;
mod jump;
mod login;
mod maintenance;
mod power;
mod preflight;
mod retry;
mod security_groups;
mod servers;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ancor_compiler::lower::{ImageNeeds, InternetAccess, MachineSource, SiteFacts};
use ancor_compiler::name::{InstanceId, VolumeId};
use ancor_compiler::plan::Plan;
use ancor_compiler::target::{Placement, Target};
use async_trait::async_trait;
use ipnet::Ipv4Net;
use tokio::sync::{Mutex, OnceCell};

use crate::error::Result;
use crate::layout::{Drift, Layout, Machine, SiteFirewall};
use crate::provider::{Owner, Progress, Provider, Variables, usable_range};
use crate::registry;
use crate::settings::{CloudSite, Site};
use crate::ssh::{self, Connections};
use crate::transport::Transport;
pub(super) use api::{
    Address, BootRequest, Capabilities, Cloud, Disk, DiskState, Group, Image, OwnerTags, Quota,
    Resource, Rule, Server, ServerSpec, State,
};
use cloud_init::prepend_script;
use error::{CloudError, Pending};
pub(super) use error::{Fault, Outcome};
pub(super) use images::DEBIAN_RELEASES;
pub use jump::NAME as JUMP_HOST;
pub(super) use retry::{Backoff, Response, check_max_backoff, ensure, remove, send};

/// A security group's id, and its rules if this process has set them.
type KnownGroup = (String, Option<BTreeSet<Rule>>);

pub(super) struct CloudProvider {
    cloud: Box<dyn Cloud>,
    site: Site,
    options: CloudSite,
    environment_id: String,
    ssh_secret: Result<String, String>,
    connections: Connections,
    capabilities: OnceCell<Capabilities>,
    /// The images for each `os`.
    images: Mutex<HashMap<String, Arc<[Image]>>>,
    /// The machines whose first host key has been replaced.
    rekeyed: std::sync::Mutex<BTreeSet<InstanceId>>,
    groups: Mutex<HashMap<String, KnownGroup>>,
    /// The floating IPs that are recorded in the model.
    reserved: Mutex<BTreeSet<Ipv4Addr>>,
    /// The floating IPs that are allocated but do not appear in the cloud's listings yet.
    unlisted: Mutex<Vec<Address>>,
    jump: Mutex<Option<Ipv4Addr>>,
    jump_ready: OnceCell<()>,
}

impl CloudProvider {
    pub fn new(cloud: Box<dyn Cloud>, site: &Site, options: &CloudSite, owner: Owner) -> Self {
        Self {
            cloud,
            site: site.clone(),
            options: options.clone(),
            environment_id: owner.id.into(),
            ssh_secret: owner.ssh_secret.map(String::from).map_err(String::from),
            connections: Connections::default(),
            capabilities: OnceCell::new(),
            images: Mutex::default(),
            rekeyed: std::sync::Mutex::new(owner.host_keys.keys().cloned().collect()),
            unlisted: Mutex::default(),
            groups: Mutex::default(),
            reserved: Mutex::default(),
            jump: Mutex::default(),
            jump_ready: OnceCell::new(),
        }
    }

    async fn capabilities(&self) -> Outcome<&Capabilities> {
        self.capabilities.get_or_try_init(|| self.cloud.capabilities()).await
    }
}

#[async_trait]
impl Provider for Arc<CloudProvider> {
    async fn describe(&self) -> Result<String> {
        let cloud = self.cloud.describe().await?;
        let flavors = self.capabilities().await?.flavors.len();
        self.check_ssh().await.map(|remark| format!("{cloud}, with {flavors} flavors{remark}"))
    }

    fn caveats(&self) -> Vec<String> {
        Vec::from_iter((self.has_own_jump() && self.options.ssh.from.is_empty()).then(|| {
            format!(
                "to log in to instances at `{}`, ancor runs a jump host whose sshd anyone can \
                 reach. Narrow that with `ssh: {{ from: }}`",
                self.site.name
            )
        }))
    }

    async fn facts(&self) -> Result<SiteFacts> {
        // Others may have taken addresses in an existing network since.
        let capabilities = match self.capabilities.get() {
            Some(_) if self.site.existing.is_some() => self.cloud.capabilities().await?,
            _ => self.capabilities().await?.clone(),
        };
        let Capabilities { flavors, mut zones, existing, network_bits, has_addresses, .. } =
            capabilities;
        let site = self.site.name.clone();
        let is_unknown = |name: &&String| flavors.iter().all(|it| it.name != **name);
        if let Some(flavor) = self.options.flavors.iter().find(is_unknown).cloned() {
            return Err(CloudError::UnknownFlavor { site, flavor }.into());
        }
        let mut facts = SiteFacts::new(self.site.pool(), network_bits, format!("site {site}"));
        if let Some((range, taken)) = existing {
            (facts.pool, facts.is_existing) = (usable_range(&self.site, range)?, true);
            facts.taken = taken.into_iter().map(Ipv4Net::from).collect();
            let had_zones = !zones.is_empty();
            zones.retain_mut(|zone| zone.range.narrow_to(facts.pool));
            if had_zones && zones.is_empty() {
                return Err(CloudError::NoSubnetInRange { site, cidr: facts.pool }.into());
            }
        }
        facts.internet_access =
            if has_addresses { InternetAccess::Floating } else { InternetAccess::Closed };
        facts.instance_folder = Some(crate::ssh::BASE.into());
        facts.image_volume_folder = Some("/var/lib/ancor-volumes".into());
        facts.machine_source = MachineSource::Cloud { flavors, zones };
        Ok(facts)
    }

    async fn image_needs(&self, os: &str) -> Option<ImageNeeds> {
        self.needs_of(os).await.ok()
    }

    async fn has_network(&self, _: Ipv4Net) -> Result<bool> {
        match self.cloud.has_network().await? {
            Some(false) => Err(CloudError::NetworkMissing { site: self.site.name.clone() }.into()),
            _ => Ok(true),
        }
    }

    async fn check_quota(&self, layout: &Layout, plan: &Plan) -> Result<()> {
        self.check_plan(layout, plan).await
    }

    /// A server pulls its image when it is created. Its predecessor may have to stop before that, so
    /// this makes sure that the registry still has the image.
    async fn prepare(
        &self,
        target: &Target,
        created: &[&Placement],
        _: Progress<'_>,
    ) -> Result<()> {
        let methods = created.iter().map(|it| &target.blueprint.roles[&it.role].build.method);
        let images = methods.filter_map(|it| Some(it.container()?.pinned_name()));
        for image in images.collect::<BTreeSet<_>>() {
            registry::digest_of(&image).await?;
        }
        Ok(())
    }

    async fn images(&self) -> BTreeMap<String, String> {
        let known = self.images.lock().await;
        let newest = known.iter().filter_map(|(os, images)| Some((os, images.first()?.id.clone())));
        newest.map(|(os, id)| (format!("{os} at {}", self.site.name), id)).collect()
    }

    async fn is_name_in_use(&self, include_own: bool) -> Result<bool> {
        let ids = self.cloud.ids_with_same_name().await?;
        Ok(ids.iter().any(|id| include_own || *id != self.environment_id))
    }

    async fn reserve(&self, layout: &Layout) -> Result<BTreeMap<Ipv4Addr, Ipv4Addr>> {
        self.before_change(layout).await
    }

    async fn clean_up(&self, layout: &Layout) -> Result<()> {
        self.after_change(layout).await
    }

    async fn drift(&self, layout: &Layout) -> Result<Vec<Drift>> {
        Ok(self.find_drift(layout).await?)
    }

    async fn outdated(&self, layout: &Layout) -> Result<Vec<Drift>> {
        Ok(self.find_outdated(layout).await?)
    }

    fn can_power_on(&self) -> bool {
        true
    }

    async fn power_on(&self, placement: &Placement) -> Result<()> {
        if self.start(&placement.name).await? {
            self.await_boot(placement).await?;
        }
        Ok(())
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()> {
        Ok(self.cloud.ensure_network(cidr).await?)
    }

    async fn remove_network(&self, _: Ipv4Net) -> Result<()> {
        Ok(self.clear().await?)
    }

    async fn create_instance(&self, machine: &Machine) -> Result<()> {
        let Machine { placement, build, site_firewall, .. } = machine;
        self.group(site_firewall.role.as_str(), Some(self.rules_of(site_firewall).await?)).await?;
        let disks = self.ensure_disks(machine).await?;
        if build.method.is_immutable() {
            return Ok(());
        }
        let user_data = self.user_data_for_login(&placement.name)?;
        let jump = async {
            if self.has_own_jump() { self.ensure_jump(site_firewall.network).await } else { Ok(()) }
        };
        let (launched, jump) = tokio::join!(self.launch(machine, &disks, &user_data), jump);
        launched.and(jump)?;
        let connection = self.await_boot(placement).await?;
        self.replace_host_key(placement, &connection).await?;
        connection.install_packages(build, &[]).await?;
        connection.pull_image(build).await?;
        if !disks.is_empty() {
            let script = self.mount_script(machine, &disks);
            connection.run_script("mount the volumes", &script, &[], &[]).await?;
        }
        Ok(())
    }

    async fn boot(&self, machine: &Machine, user_data: &str) -> Result<()> {
        let disks = self.ensure_disks(machine).await?;
        let user_data = match disks.is_empty() {
            true => user_data.into(),
            false => prepend_script(&self.mount_script(machine, &disks), user_data),
        };
        self.launch(machine, &disks, &user_data).await
    }

    fn check_user_data(&self, placement: &Placement, user_data: &str) -> Result<()> {
        let limit = self.cloud.max_user_data();
        let size = match placement.volumes.len() {
            0 => user_data.len(),
            count => prepend_script(ssh::MOUNT_FUNCTIONS, user_data).len() + 256 * count,
        };
        if size > limit {
            let site = self.site.name.clone();
            return Err(CloudError::UserDataTooLarge { size, limit, site }.into());
        }
        Ok(())
    }

    fn host_key(&self, placement: &Placement) -> Option<String> {
        self.own_host_key(placement).ok().map(|it| it.public)
    }

    async fn power_off(&self, placement: &Placement) -> Result<()> {
        Ok(self.shut_down(&placement.name).await?)
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()> {
        self.connections.close(&login::endpoint(placement.address)).await;
        Ok(self.delete_servers(&placement.name).await?)
    }

    async fn remove_volume(&self, id: &VolumeId, _: Option<Ipv4Addr>) -> Result<()> {
        Ok(self.delete_disks(id.as_str()).await?)
    }

    async fn set_firewall(&self, members: &[Placement], firewalls: &[SiteFirewall]) -> Result<()> {
        let mut groups = BTreeSet::new();
        for (nth, firewall) in firewalls.iter().enumerate() {
            let rules = self.rules_of(firewall).await?;
            groups.insert(self.group(firewall.role.as_str(), (nth == 0).then_some(rules)).await?);
        }
        Ok(self.assign_groups(members, &groups).await?)
    }

    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        let missing = || CloudError::NoServer { name: placement.name.clone() };
        let server = self.server_of(placement).await?.ok_or_else(missing)?;
        self.assign_floating_ip(address, &server).await?;
        Ok(())
    }

    async fn unexpose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        let Some(server) = self.server_of(placement).await? else { return Ok(()) };
        let all = self.addresses().await?;
        if all.iter().any(|it| it.planned == placement.address) {
            // The server gets back the floating IP with which it reaches other sites.
            self.assign_floating_ip(placement.address, &server).await?;
        } else if let Some(public) =
            all.iter().find(|it| it.planned == address && it.port == server.port)
        {
            self.cloud.associate(public, None).await?;
        }
        Ok(())
    }

    fn transport(&self, placement: &Placement) -> Box<dyn Transport> {
        Box::new(ssh::Ssh::new(self.clone(), placement))
    }

    async fn ansible_variables(&self, _: &Placement) -> Result<Variables> {
        let own_jump = self.jump_address().await?.map(login::endpoint);
        let jump = own_jump.as_ref().or(self.options.ssh.jump.as_ref());
        Ok(ssh::ansible_variables(&login::endpoint(""), jump))
    }
}
