//! Manages Neutron's networks, security groups and floating IPs. Setting tags takes a second call,
//! so the owner marker is in each resource's description.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::session::Service::Neutron;
use super::{OpenStack, OpenStackError};
use crate::cloud::json::{items, parsed, text};
use crate::cloud::{Address, Backoff, Fault, Group, Outcome, Rule, ensure, remove};

/// The network that servers are on.
pub(super) struct ServerNetwork {
    pub network: String,
    pub subnet: Value,
}

pub(super) const KINDS: [&str; 6] =
    ["networks", "subnets", "routers", "security-groups", "ports", "floatingips"];

impl OpenStack {
    /// Lists the environment's resources of one kind, oldest first.
    pub(super) async fn owned(&self, kind: &str, name: Option<&str>) -> Outcome<Vec<Value>> {
        let (marker, project) = (self.owner_marker(), self.session.project().await?);
        let mut filters = vec![("project_id", project.as_str())];
        // A floating IP has no name, so its description also contains its planned address.
        filters.extend((kind != "floatingips").then_some(("description", marker.as_str())));
        filters.extend(name.map(|name| ("name", name)));
        let mut found = self.session.list(Neutron, &format!("/{kind}"), &filters).await?;
        found.retain(|it| {
            text(&it["description"]).split(" for ").next() == Some(&marker)
                && name.is_none_or(|name| it["name"] == name)
        });
        found.sort_by_key(|it| (text(&it["created_at"]), text(&it["id"])));
        Ok(found)
    }

    pub(super) async fn create(&self, kind: &str, mut fields: Value) -> Outcome<Value> {
        let singular = kind.trim_end_matches('s').replace('-', "_");
        if fields["description"].is_null() {
            fields["description"] = self.owner_marker().into();
        }
        let action = format!("create a {}", singular.replace('_', " "));
        let (path, body) = (format!("/{kind}"), json!({ &singular: fields }));
        let created = self.session.post(Neutron, &path, body, &action).await?[&singular].take();
        self.tag(kind, &created).await.map(|()| created)
    }

    pub(super) async fn ensure(&self, kind: &str, fields: Value) -> Outcome<Value> {
        let find =
            || async { Ok(self.owned(kind, fields["name"].as_str()).await?.into_iter().next()) };
        ensure(find, || self.create(kind, fields.clone())).await
    }

    pub(super) async fn tag(&self, kind: &str, resource: &Value) -> Outcome<()> {
        if items(&resource["tags"]).iter().any(|it| *it == self.own_tag()) {
            return Ok(());
        }
        let path = format!("/{kind}/{}/tags", text(&resource["id"]));
        match self.session.put(Neutron, &path, json!({ "tags": self.tags() }), "set tags").await {
            Ok(_) | Err(Fault::Missing(_)) => Ok(()),
            Err(fault) => Err(fault),
        }
    }

    async fn network_named(&self, name: &str, key: &'static str) -> Outcome<Value> {
        let mut found = self.session.list(Neutron, "/networks", &[("name", name)]).await?;
        if found.is_empty() {
            found = self.session.list(Neutron, "/networks", &[("id", name)]).await?;
        }
        match found.len() {
            1 => Ok(found.remove(0)),
            0 => Err(OpenStackError::UnknownNetwork { name: name.into(), key }.into()),
            count => Err(OpenStackError::AmbiguousNetwork { name: name.into(), count, key }.into()),
        }
    }

    /// Returns the id of the external network that the site names, or else of the only one.
    pub(super) async fn external(&self) -> Outcome<Option<&String>> {
        let find = || async {
            if let Some(name) = &self.own_options.external_network {
                return Ok(Some(text(&self.network_named(name, "external_network").await?["id"])));
            }
            let all =
                self.session.list(Neutron, "/networks", &[("router:external", "true")]).await?;
            Ok(if let [only] = &all[..] { Some(text(&only["id"])) } else { None })
        };
        self.external.get_or_try_init(find).await.map(Option::as_ref)
    }

    pub(super) async fn server_network(&self) -> Outcome<&ServerNetwork> {
        let find = || async {
            let subnets = match &self.site.existing {
                None => self.owned("subnets", None).await?,
                Some(name) => {
                    let id = text(&self.network_named(name, "network").await?["id"]);
                    let filters = [("network_id", id.as_str()), ("ip_version", "4")];
                    self.session.list(Neutron, "/subnets", &filters).await?
                }
            };
            let has_cidr = |it: &&Value| {
                self.site
                    .cidr
                    .zip(parsed::<Ipv4Net>(&it["cidr"]))
                    .is_some_and(|(wanted, has)| has.contains(&wanted))
            };
            let subnet = subnets.iter().find(has_cidr).or(subnets.first());
            let subnet = subnet.ok_or(OpenStackError::NoSubnet)?;
            Ok(ServerNetwork { network: text(&subnet["network_id"]), subnet: subnet.clone() })
        };
        self.server_network.get_or_try_init(find).await
    }

    /// Returns the range of the existing network, and the addresses that are known to be taken.
    pub(super) async fn existing(&self) -> Outcome<(Ipv4Net, Vec<Ipv4Addr>)> {
        let ServerNetwork { network, subnet } = self.server_network().await?;
        let ports = self.session.list(Neutron, "/ports", &[("network_id", network)]).await?;
        let held = ports.iter().flat_map(|it| items(&it["fixed_ips"])).map(|it| &it["ip_address"]);
        let taken = held.chain([&subnet["gateway_ip"]]).filter_map(parsed);
        // Addresses outside the allocation pools may belong to machines that Neutron does not know.
        // They count as taken, unless the site chooses its own `cidr`.
        let range = parsed::<Ipv4Net>(&subnet["cidr"]).unwrap_or_default();
        let bounds =
            |pool: &Value| Some(parsed::<Ipv4Addr>(&pool["start"])?..=parsed(&pool["end"])?);
        let pools: Vec<_> = items(&subnet["allocation_pools"]).iter().filter_map(bounds).collect();
        let all =
            range.hosts().take_while(|_| self.site.cidr.is_none() && range.prefix_len() >= 12);
        let outside_pools = all.filter(|it| !pools.iter().any(|pool| pool.contains(it)));
        Ok((range, taken.chain(outside_pools).collect()))
    }

    pub(super) async fn create_network(&self, cidr: Ipv4Net) -> Outcome<()> {
        let name = self.owner.name("network");
        let network = self.ensure("networks", json!({ "name": name })).await?;
        // Neutron takes its DHCP ports from this pool. ancor's addresses all come after it.
        let [start, end] = [2, 9].map(|nth| Ipv4Addr::from(u32::from(cidr.network()) + nth));
        let subnet = json!({
            "name": name, "network_id": network["id"], "ip_version": 4, "cidr": cidr,
            "allocation_pools": [{ "start": start, "end": end }],
            "dns_nameservers": self.own_options.dns,
        });
        let subnet = self.ensure("subnets", subnet).await?;
        let Some(external) = self.external().await? else { return Ok(()) };
        let router = json!({ "name": name, "external_gateway_info": { "network_id": external } });
        let router = text(&self.ensure("routers", router).await?["id"]);
        let path = format!("/routers/{router}/add_router_interface");
        let (body, mut backoff) = (json!({ "subnet_id": subnet["id"] }), Backoff::new());
        // Adding the interface twice is an error, so check for it after every failure.
        while self.interfaces(&router, &network).await?.is_empty() {
            if let Err(fault) =
                self.session.put(Neutron, &path, body.clone(), "connect the router").await
                && self.interfaces(&router, &network).await?.is_empty()
            {
                backoff.after_call(fault, true).await?;
            }
        }
        Ok(())
    }

    async fn interfaces(&self, router: &str, network: &Value) -> Outcome<Vec<Value>> {
        let filters = [("device_id", router), ("network_id", &text(&network["id"]))];
        self.session.list(Neutron, "/ports", &filters).await
    }

    /// Removes the routers and networks beyond the first `kept` of each.
    pub(super) async fn delete_networks(&self, kept: usize) -> Outcome<()> {
        let networks = self.owned("networks", None).await?;
        for router in self.owned("routers", None).await?.iter().skip(kept) {
            let router = text(&router["id"]);
            let path = format!("/routers/{router}");
            let detach = format!("{path}/remove_router_interface");
            for network in &networks {
                for port in self.interfaces(&router, network).await? {
                    let body = || json!({ "port_id": port["id"] });
                    remove(|| self.session.put(Neutron, &detach, body(), "disconnect the router"))
                        .await?;
                }
            }
            self.session.delete(Neutron, &path, "delete the router").await?;
        }
        for network in networks.iter().skip(kept) {
            let path = format!("/networks/{}", text(&network["id"]));
            self.session.delete(Neutron, &path, "delete the network").await?;
        }
        Ok(())
    }

    pub(super) fn group_of(&self, group: &Value) -> Group {
        let rule = |it: &Value| {
            let anyone = if it["ethertype"] == "IPv6" { "::/0" } else { "0.0.0.0/0" };
            let keys = ["remote_ip_prefix", "remote_group_id", "remote_address_group_id"];
            let source = keys.iter().find_map(|key| it[key].as_str());
            let rule = Rule {
                protocol: it["protocol"].as_str().unwrap_or("any").into(),
                from: it["port_range_min"].as_i64().unwrap_or(1),
                to: it["port_range_max"].as_i64().unwrap_or(65535),
                source: source.unwrap_or(anyone).into(),
            };
            (rule, text(&it["id"]))
        };
        let (name, rules) = (text(&group["name"]), items(&group["security_group_rules"]));
        Group {
            id: text(&group["id"]),
            name: name.strip_prefix(&self.owner.name("")).unwrap_or(&name).into(),
            rules: rules.iter().filter(|it| it["direction"] == "ingress").map(rule).collect(),
        }
    }
}

pub(super) fn address_of(address: &Value) -> Option<Address> {
    Some(Address {
        id: text(&address["id"]),
        planned: address["description"].as_str()?.rsplit(' ').next()?.parse().ok()?,
        address: parsed(&address["floating_ip_address"])?,
        port: address["port_id"].as_str().map(String::from),
        association: None,
    })
}
