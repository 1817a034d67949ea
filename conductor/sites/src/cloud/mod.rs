//! What OpenStack and EC2 have in common: all that decides what to call, and when.
//!
//! Nothing about a cloud is stored but its outer addresses. Every resource is found again by the
//! environment's brand and its own name, so a step can be repeated from any point.

mod api;
mod drift;
mod guest;
mod images;
mod jump;
mod login;
mod power;
mod retry;
mod room;
mod servers;
mod upkeep;
mod walls;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ancor_compiler::lower::{ImageNeeds, InternetAccess, MachineSource, SiteFacts};
use ancor_compiler::name::{InstanceId, VolumeId};
use ancor_compiler::plan::Plan;
use ancor_compiler::target::Placement;
use async_trait::async_trait;
use ipnet::Ipv4Net;
use tokio::sync::{Mutex, OnceCell};

use crate::error::{Error, Result};
use crate::layout::{Drift, Layout, Machine, SiteFirewall};
use crate::provider::{Owner, Provider, within};
use crate::settings::{CloudSite, Endpoint, Site};
use crate::ssh::{self, Connections};
use crate::transport::Transport;
pub(super) use api::{
    Address, Boot, Cloud, Disk, DiskState, Group, Image, Offer, OwnerTags, Quota, Resource, Rule,
    Server, State,
};
pub(super) use images::DEBIANS;
pub use jump::NAME;
pub(super) use retry::{Answer, Backoff, Fault, Outcome, check_max_backoff, ensure, remove, send};

/// Its id, and the rules that it has been given.
type KnownGroup = (String, Option<BTreeSet<Rule>>);

/// An environment's servers at one cloud site.
pub(super) struct Fleet {
    cloud: Box<dyn Cloud>,
    site: Site,
    options: CloudSite,
    environment_id: String,
    ssh_secret: Result<String, String>,
    connections: Connections,
    offer: OnceCell<Offer>,
    /// By `os`.
    images: Mutex<HashMap<String, Arc<[Image]>>>,
    /// The machines that have been given a host key of their own since they booted.
    rekeyed: std::sync::Mutex<BTreeSet<InstanceId>>,
    /// By name.
    groups: Mutex<HashMap<String, KnownGroup>>,
    /// The outer addresses that the model has been told of.
    reserved: Mutex<BTreeSet<Ipv4Addr>>,
    /// Those that have been allocated, and are yet to show in a listing.
    unlisted: Mutex<Vec<Address>>,
    jump: Mutex<Option<Ipv4Addr>>,
    jump_made: OnceCell<()>,
}

impl Fleet {
    pub fn new(cloud: Box<dyn Cloud>, site: &Site, options: &CloudSite, owner: Owner) -> Self {
        Self {
            cloud,
            site: site.clone(),
            options: options.clone(),
            environment_id: owner.id.into(),
            ssh_secret: owner.ssh_secret.map(String::from).map_err(String::from),
            connections: Connections::default(),
            offer: OnceCell::new(),
            images: Mutex::default(),
            rekeyed: std::sync::Mutex::new(owner.host_keys.keys().cloned().collect()),
            unlisted: Mutex::default(),
            groups: Mutex::default(),
            reserved: Mutex::default(),
            jump: Mutex::default(),
            jump_made: OnceCell::new(),
        }
    }

    /// As it was when it was first asked for.
    async fn offer(&self) -> Outcome<&Offer> {
        self.offer.get_or_try_init(|| self.cloud.offer()).await
    }
}

#[async_trait]
impl Provider for Arc<Fleet> {
    async fn describe(&self) -> Result<String> {
        let (cloud, flavors) = (self.cloud.describe().await?, self.offer().await?.flavors.len());
        self.check_ssh().await.map(|remark| format!("{cloud}, with {flavors} flavors{remark}"))
    }

    fn caveats(&self) -> Vec<String> {
        Vec::from_iter((self.has_own_jump() && self.options.ssh.from.is_empty()).then(|| {
            format!(
                "to log in to instances at `{}`, ancor runs a jump host whose sshd anyone can reach. Narrow that with `ssh: {{ from: }}`",
                self.site.name
            )
        }))
    }

    async fn facts(&self) -> Result<SiteFacts> {
        // Others may have taken addresses in an existing network since.
        let offer = match self.offer.get() {
            Some(_) if self.site.existing.is_some() => self.cloud.offer().await?,
            _ => self.offer().await?.clone(),
        };
        let Offer { flavors, mut zones, existing, network_bits, has_addresses, .. } = offer;
        if let Some(name) =
            self.options.flavors.iter().find(|name| flavors.iter().all(|it| it.name != **name))
        {
            return Err(Error::Site(
                format!(
                    "the site `{}` lists the flavor `{name}`, which its cloud does not offer",
                    self.site.name
                )
                .into(),
            ));
        }
        let mut facts =
            SiteFacts::new(self.site.pool(), network_bits, format!("site {}", self.site.name));
        if let Some((range, taken)) = existing {
            (facts.pool, facts.is_existing) = (within(&self.site, range)?, true);
            facts.taken = taken.into_iter().map(Ipv4Net::from).collect();
            let had_zones = !zones.is_empty();
            zones.retain_mut(|zone| zone.range.narrow_to(facts.pool));
            if had_zones && zones.is_empty() {
                return Err(Error::Site(
                    format!(
                        "no subnet of `{}` is within {}. Give it a `cidr` that has one",
                        self.site.name, facts.pool
                    )
                    .into(),
                ));
            }
        }
        let internet_access =
            if has_addresses { InternetAccess::Floating } else { InternetAccess::Closed };
        Ok(SiteFacts {
            internet_access,
            machine_source: MachineSource::Cloud { flavors, zones },
            ..facts
        })
    }

    async fn image_needs(&self, os: &str) -> Option<ImageNeeds> {
        self.needs_of(os).await.ok()
    }

    async fn has_network(&self, _: Ipv4Net) -> Result<bool> {
        match self.cloud.has_network().await? {
            Some(false) => Err(Error::Site(format!(
                "the environment's network is not at `{}`. Check that its credentials lead to the project and region that \
                 they did. If all of it is gone for good, remove the environment with --force",
                self.site.name
            ).into())),
            _ => Ok(true),
        }
    }

    async fn check_quota(&self, layout: &Layout, plan: &Plan) -> Result<()> {
        self.refuse_without_room(layout, plan).await
    }

    async fn images(&self) -> BTreeMap<String, String> {
        let known = self.images.lock().await;
        let newest = known.iter().filter_map(|(os, images)| Some((os, images.first()?.id.clone())));
        newest.map(|(os, id)| (format!("{os} at {}", self.site.name), id)).collect()
    }

    async fn has_namesake(&self, or_own: bool) -> Result<bool> {
        Ok(self.cloud.namesakes().await?.iter().any(|id| or_own || *id != self.environment_id))
    }

    async fn reserve(&self, layout: &Layout) -> Result<BTreeMap<Ipv4Addr, Ipv4Addr>> {
        self.before_change(layout).await
    }

    async fn tidy(&self, layout: &Layout) -> Result<()> {
        self.after_change(layout).await
    }

    async fn drift(&self, layout: &Layout) -> Result<Vec<Drift>> {
        Ok(self.compare(layout).await?)
    }

    async fn outdated(&self, layout: &Layout) -> Result<Vec<Drift>> {
        Ok(self.find_outdated(layout).await?)
    }

    fn can_wake(&self) -> bool {
        true
    }

    async fn wake(&self, placement: &Placement) -> Result<()> {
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
        let Machine { placement, build, wall, .. } = machine;
        self.group(wall.role.as_str(), Some(self.rules_of(wall).await?)).await?;
        let disks = self.ensure_disks(machine).await?;
        if build.method.is_immutable() {
            return Ok(());
        }
        let user_data = self.user_data_for_login(&placement.name)?;
        let jump = async {
            if self.has_own_jump() { self.ensure_jump(wall.network).await } else { Ok(()) }
        };
        let (launched, jump) = tokio::join!(self.launch(machine, &disks, &user_data), jump);
        launched.and(jump)?;
        let connection = self.await_boot(placement).await?;
        self.replace_host_key(placement, &connection).await?;
        connection.equip(build, &[]).await?;
        if !disks.is_empty() {
            connection
                .administer("mount the volumes", &self.mount_script(machine, &disks), &[], &[])
                .await?;
        }
        Ok(())
    }

    async fn boot(&self, machine: &Machine, user_data: &str) -> Result<()> {
        let disks = self.ensure_disks(machine).await?;
        let user_data = match disks.is_empty() {
            true => user_data.into(),
            false => guest::after_script(&self.mount_script(machine, &disks), user_data),
        };
        self.launch(machine, &disks, &user_data).await
    }

    fn check_user_data(&self, placement: &Placement, user_data: &str) -> Result<()> {
        let most = self.cloud.most_user_data();
        let size = match placement.volumes.len() {
            0 => user_data.len(),
            volumes => guest::after_script(ssh::MOUNTING, user_data).len() + 256 * volumes,
        };
        match size > most {
            true => Err(Error::Refused(
                format!(
                    "the user data has {size} bytes, and `{}` takes {most}. Put more in the image",
                    self.site.name
                )
                .into(),
            )),
            false => Ok(()),
        }
    }

    fn host_key(&self, placement: &Placement) -> Option<String> {
        self.own_host_key(placement).ok().map(|it| it.public)
    }

    async fn power_off(&self, placement: &Placement) -> Result<()> {
        Ok(self.shut_down(&placement.name).await?)
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()> {
        self.connections
            .close(&Endpoint { host: placement.address.to_string(), ..Endpoint::default() })
            .await;
        Ok(self.delete_servers(&placement.name).await?)
    }

    async fn remove_volume(&self, id: &VolumeId, _: Option<Ipv4Addr>) -> Result<()> {
        Ok(self.delete_disks(id.as_str()).await?)
    }

    async fn set_firewall(&self, members: &[Placement], walls: &[SiteFirewall]) -> Result<()> {
        let mut groups = BTreeSet::new();
        for (nth, wall) in walls.iter().enumerate() {
            let rules = self.rules_of(wall).await?;
            groups.insert(self.group(wall.role.as_str(), (nth == 0).then_some(rules)).await?);
        }
        Ok(self.put_behind(members, &groups).await?)
    }

    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        let server = self
            .server_of(placement)
            .await?
            .ok_or_else(|| Error::Gone(format!("there is no server {}", placement.name).into()))?;
        Ok(self.lead(address, &server).await.map(drop)?)
    }

    async fn unexpose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        let Some(server) = self.server_of(placement).await? else { return Ok(()) };
        let all = self.addresses().await?;
        if all.iter().any(|it| it.planned == placement.address) {
            // It goes back to the address by which it talks to other sites.
            self.lead(placement.address, &server).await?;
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

    async fn ansible_variables(&self, _: &Placement) -> Result<Vec<(&'static str, String)>> {
        let at =
            |host: String| Endpoint { user: Some(guest::USER.into()), host, ..Endpoint::default() };
        let mut known = self.jump.lock().await;
        if known.is_none() {
            *known = self.find_jump().await?;
        }
        let own = known.map(|address| at(address.to_string()));
        Ok(ssh::ansible_variables(
            &at(String::new()),
            own.as_ref().or(self.options.ssh.jump.as_ref()),
        ))
    }
}
