//! Implements [`Cloud`] with OpenStack's Nova, Neutron, Cinder and Glance.

mod affinity;
mod capabilities;
mod compute;
mod error;
mod network;
mod session;
mod settings;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ancor_compiler::requirement::Size;
use async_trait::async_trait;
use ipnet::Ipv4Net;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use crate::cloud::json::{items, text};
use crate::cloud::{
    Address, Backoff, BootRequest, Capabilities, Cloud, Disk, Fault, Group, Image, Outcome,
    OwnerTags, Quota, Rule, Server, State,
};
use crate::error::Result;
use crate::settings::{CloudSite, OpenStackSite, Site};
use compute::{OWNER, disk_of};
use error::OpenStackError;
use network::address_of;
use session::Service::{Cinder, Neutron, Nova};
use session::Session;

pub(super) struct OpenStack {
    session: Session,
    site: Site,
    options: CloudSite,
    own_options: OpenStackSite,
    owner: OwnerTags,
    flavors: OnceCell<Vec<Value>>,
    external: OnceCell<Option<String>>,
    server_network: OnceCell<network::ServerNetwork>,
    server_group_lock: Mutex<()>,
}

impl OpenStack {
    pub fn new(
        site: &Site,
        options: &CloudSite,
        own: &OpenStackSite,
        owner: OwnerTags,
    ) -> Result<Self> {
        Ok(Self {
            session: Session::new(own.cloud.as_deref(), options.region.as_deref())?,
            site: site.clone(),
            options: options.clone(),
            own_options: own.clone(),
            owner,
            flavors: OnceCell::new(),
            external: OnceCell::new(),
            server_network: OnceCell::new(),
            server_group_lock: Mutex::default(),
        })
    }

    /// The text in a description or in metadata that marks a resource as this environment's.
    fn owner_marker(&self) -> String {
        let OwnerTags { id, environment, site, .. } = &self.owner;
        format!("ancor environment {environment} ({id}) at {}", site.as_str().replace(' ', "_"))
    }

    fn own_tag(&self) -> String {
        format!("ancor-{}", self.owner.id)
    }

    fn tags(&self) -> Vec<String> {
        let configured = self.owner.tags.iter().map(|(key, value)| format!("{key}={value}"));
        configured.chain([self.own_tag()]).collect()
    }
}

#[async_trait]
impl Cloud for OpenStack {
    async fn describe(&self) -> Outcome<String> {
        let project = text(&self.session.token().await?.body["project"]["name"]);
        Ok(format!("OpenStack at {}, in the project {project}", self.session.auth_url))
    }

    async fn capabilities(&self) -> Outcome<Capabilities> {
        self.read_capabilities().await
    }

    async fn images(&self, name: &str) -> Outcome<Vec<Image>> {
        Ok(vec![self.find_image(name).await?])
    }

    async fn quotas(&self) -> Outcome<Vec<Quota>> {
        self.read_quotas().await
    }

    /// Every server has a group, so servers need not be listed.
    async fn ids_with_same_name(&self) -> Outcome<BTreeSet<String>> {
        let mut markers: Vec<_> =
            self.marked_volumes(None).await?.into_iter().map(|it| it.0).collect();
        let project = self.session.project().await?;
        for kind in ["/networks", "/security-groups", "/floatingips"] {
            let found = self.session.list(Neutron, kind, &[("project_id", &project)]).await?;
            markers.extend(found.iter().map(|it| text(&it["description"])));
        }
        let start = format!("ancor environment {} (", self.owner.environment);
        let id_of = |marker: &String| Some(marker.strip_prefix(&start)?.split_once(')')?.0.into());
        Ok(markers.iter().filter_map(id_of).collect())
    }

    async fn has_network(&self) -> Outcome<Option<bool>> {
        match self.site.existing {
            Some(_) => Ok(None),
            None => Ok(Some(!self.owned("networks", None).await?.is_empty())),
        }
    }

    async fn ensure_network(&self, cidr: Ipv4Net) -> Outcome<()> {
        if self.site.existing.is_some() { Ok(()) } else { self.create_network(cidr).await }
    }

    async fn remove_network(&self) -> Outcome<()> {
        self.remove_server_groups().await?;
        self.delete_networks(0).await
    }

    async fn finish(&self) -> Outcome<()> {
        self.delete_networks(1).await?;
        for kind in network::KINDS {
            for resource in self.owned(kind, None).await? {
                self.tag(kind, &resource).await?;
            }
        }
        Ok(())
    }

    async fn groups(&self, name: Option<&str>) -> Outcome<Vec<Group>> {
        let name = name.map(|name| self.owner.name(name));
        let groups = self.owned("security-groups", name.as_deref()).await?;
        Ok(groups.iter().map(|it| self.group_of(it)).collect())
    }

    async fn create_group(&self, name: &str) -> Outcome<Group> {
        let group = json!({ "name": self.owner.name(name) });
        Ok(self.group_of(&self.create("security-groups", group).await?))
    }

    /// Neutron creates all of a request's rules or none. After a lost answer or a duplicate, this
    /// reads the group again and sends only the missing rules.
    async fn add_rules(&self, group: &Group, rules: &[Rule]) -> Outcome<()> {
        let (mut missing, mut backoff) = (BTreeSet::from_iter(rules), Backoff::new());
        while !missing.is_empty() {
            let rule = |it: &&Rule| {
                json!({
                    "security_group_id": group.id, "direction": "ingress", "ethertype": "IPv4",
                    "protocol": it.protocol, "port_range_min": it.from, "port_range_max": it.to,
                    "remote_ip_prefix": it.source,
                })
            };
            let body =
                json!({ "security_group_rules": missing.iter().map(rule).collect::<Value>() });
            match self.session.post(Neutron, "/security-group-rules", body, "add rules").await {
                Err(fault @ (Fault::Unsure(_) | Fault::Conflict(_))) => {
                    backoff.after(fault).await?
                }
                outcome => return outcome.map(drop),
            }
            let path = format!("/security-groups/{}", group.id);
            let now = self.session.get(Neutron, &path, "show a security group").await?;
            let now = self.group_of(&now["security_group"]);
            missing.retain(|rule| now.rules.iter().all(|it| it.0 != **rule));
        }
        Ok(())
    }

    async fn remove_rules(&self, _: &Group, ids: &[&str]) -> Outcome<()> {
        for id in ids {
            let path = format!("/security-group-rules/{id}");
            self.session.delete(Neutron, &path, "remove a rule").await?;
        }
        Ok(())
    }

    async fn remove_group(&self, group: &Group) -> Outcome<()> {
        let path = format!("/security-groups/{}", group.id);
        self.session.delete(Neutron, &path, "delete a security group").await
    }

    async fn servers(&self, name: Option<&str>) -> Outcome<Vec<Server>> {
        self.list_servers(name).await
    }

    async fn boot(&self, boot: &BootRequest<'_>) -> Outcome<()> {
        self.boot_server(boot).await
    }

    async fn set_groups(&self, server: &Server, groups: &BTreeSet<String>) -> Outcome<()> {
        let path = format!("/ports/{}", server.port.as_deref().unwrap_or_default());
        let body = json!({ "port": { "security_groups": groups } });
        self.session.put(Neutron, &path, body, "set a port's groups").await.map(drop)
    }

    async fn shut_down(&self, server: &Server) -> Outcome<bool> {
        if matches!(server.state, State::Failed(_)) && !self.has_ever_run(server).await? {
            return Ok(false);
        }
        self.act_on(server, "os-stop", "stop").await.map(|()| true)
    }

    async fn start_server(&self, server: &Server) -> Outcome<()> {
        let action = match &server.state {
            State::Stopped(how) if how == "SUSPENDED" => "resume",
            State::Stopped(how) if how.starts_with("SHELVED") => "unshelve",
            _ => "os-start",
        };
        self.act_on(server, action, "start").await
    }

    /// The server's port remains, and is then listed as a server in the state `Unbooted`.
    async fn delete_server(&self, server: &Server) -> Outcome<()> {
        compute::refuse_if_displaced(server)?;
        let (service, kind) =
            if server.state == State::Unbooted { (Neutron, "ports") } else { (Nova, "servers") };
        let path = format!("/{kind}/{}", server.id);
        self.session.delete(service, &path, &format!("delete {}", server.name)).await
    }

    async fn disks(&self, name: Option<&str>) -> Outcome<Vec<Disk>> {
        let mut found = self.marked_volumes(name).await?;
        found.retain(|(marker, it)| {
            *marker == self.owner_marker() && name.is_none_or(|name| it["name"] == name)
        });
        found.sort_by_key(|(_, it)| (text(&it["created_at"]), text(&it["id"])));
        Ok(found.iter().map(|it| disk_of(&it.1)).collect())
    }

    async fn create_disk(&self, name: &str, size: Size, zone: Option<&str>) -> Outcome<Disk> {
        let mut metadata = self.owner.tags.clone();
        metadata.insert(OWNER.into(), self.owner_marker());
        let mut volume = json!({ "name": name, "size": size.gibibytes(), "metadata": metadata });
        if let Some(kind) = &self.own_options.volume_type {
            volume["volume_type"] = kind.as_str().into();
        }
        if let Some(zone) = zone {
            // Many clouds have a single storage zone for all their compute zones.
            let zones = self.session.get(Cinder, "/os-availability-zone", "list zones").await?;
            if items(&zones["availabilityZoneInfo"]).iter().any(|it| it["zoneName"] == zone) {
                volume["availability_zone"] = zone.into();
            }
        }
        let body = json!({ "volume": volume });
        let created =
            self.session.post(Cinder, "/volumes", body, &format!("create {name}")).await?;
        Ok(disk_of(&created["volume"]))
    }

    async fn grow_disk(&self, disk: &Disk, size: Size) -> Outcome<()> {
        let body = json!({ "os-extend": { "new_size": size.gibibytes() } });
        let path = format!("/volumes/{}/action", disk.id);
        self.session.post(Cinder, &path, body, &format!("grow {}", disk.name)).await.map(drop)
    }

    async fn attach(&self, server: &Server, disk: &Disk, _: usize) -> Outcome<()> {
        let path = format!("/servers/{}/os-volume_attachments", server.id);
        let body = json!({ "volumeAttachment": { "volumeId": disk.id } });
        match self.session.post(Nova, &path, body, &format!("attach {}", disk.name)).await {
            // An earlier try has taken effect after all.
            Err(Fault::Refused(why))
                if why.contains("already attached") || why.contains("status must be") =>
            {
                Err(Fault::Conflict(why))
            }
            outcome => outcome.map(drop),
        }
    }

    /// virtio truncates a serial number to 20 characters.
    fn device_paths(&self, disk: &Disk, _: usize) -> Vec<String> {
        let serial: String =
            disk.id.chars().filter(|c| c.is_ascii_hexdigit() || *c == '-').take(20).collect();
        vec![format!("/dev/disk/by-id/*{serial}*")]
    }

    async fn delete_disk(&self, disk: &Disk) -> Outcome<()> {
        let (path, action) = (format!("/volumes/{}", disk.id), format!("delete {}", disk.name));
        match self.session.call(Cinder, Method::DELETE, &path, None, &action).await {
            Ok(_) | Err(Fault::Missing(_)) => Ok(()),
            // The volume is already being deleted, or is not detached yet.
            Err(Fault::Refused(why)) if why.contains("status must be") => Err(Fault::Conflict(why)),
            Err(fault) => Err(fault),
        }
    }

    async fn addresses(&self) -> Outcome<Vec<Address>> {
        Ok(self.owned("floatingips", None).await?.iter().filter_map(address_of).collect())
    }

    async fn allocate(&self, planned: Ipv4Addr) -> Outcome<Address> {
        let external = self.external().await?.ok_or(OpenStackError::NoExternalNetwork)?;
        let description = format!("{} for {planned}", self.owner_marker());
        let fields = json!({ "floating_network_id": external, "description": description });
        let created = self.create("floatingips", fields).await?;
        Ok(address_of(&created).ok_or(OpenStackError::NoAddress)?)
    }

    async fn associate(&self, address: &Address, port: Option<&str>) -> Outcome<()> {
        let path = format!("/floatingips/{}", address.id);
        let body = json!({ "floatingip": { "port_id": port } });
        self.session.put(Neutron, &path, body, &format!("move {}", address.address)).await.map(drop)
    }

    async fn release(&self, address: &Address) -> Outcome<()> {
        let path = format!("/floatingips/{}", address.id);
        self.session.delete(Neutron, &path, &format!("release {}", address.address)).await
    }

    /// Nova takes 65,535 characters of base64.
    fn max_user_data(&self) -> usize {
        65_532 / 4 * 3
    }
}
