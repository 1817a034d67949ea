//! Manages the VPC, and a subnet for each zone that is in use.

use std::net::Ipv4Addr;

use ancor_compiler::lower::ZoneRange;
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::nat::PRIVATE;
use super::read::tag;
use super::{Ec2, Ec2Error, NAME};
use crate::cloud::json::{items, parsed, text};
use crate::cloud::{Fault, Outcome, ServerSpec, ensure};

/// A zone's private subnet is this many eighths of the network after its public subnet.
pub(super) const PRIVATE_OFFSET: usize = 4;

#[derive(Clone)]
pub(super) struct Subnet {
    pub id: String,
    pub cidr: Ipv4Net,
    /// Whether the subnet has a route to an internet gateway.
    pub is_public: bool,
}

/// Where a subnet's traffic for the internet goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InternetRoute {
    InternetGateway,
    /// A NAT gateway, a transit gateway, or the like.
    Other,
    None,
}

impl Ec2 {
    pub(super) async fn internet_routes(
        &self,
        vpc: &str,
        subnets: &[String],
    ) -> Outcome<Vec<InternetRoute>> {
        let by_vpc = [("vpc-id", &[vpc][..])];
        let tables = self.api.list("DescribeRouteTables", "routeTableSet", &by_vpc).await?;
        let with = |key: &str, value: &str| {
            tables.iter().find(|it| items(&it["associationSet"]).iter().any(|it| it[key] == value))
        };
        let internet_route = |id: &String| {
            let table = with("subnetId", id).or(with("main", "true"));
            let routes = table.map_or(&[][..], |it| items(&it["routeSet"]));
            let mut routes = routes.iter().filter(|it| it["state"] != "blackhole");
            if routes.clone().any(|it| text(&it["gatewayId"]).starts_with("igw-")) {
                return InternetRoute::InternetGateway;
            }
            // A route to a firewall appliance is sometimes written as two /1 routes.
            let is_default = |it: &Value| {
                parsed::<Ipv4Net>(&it["destinationCidrBlock"]).is_some_and(|it| it.prefix_len() < 2)
            };
            if routes.any(is_default) { InternetRoute::Other } else { InternetRoute::None }
        };
        Ok(subnets.iter().map(internet_route).collect())
    }

    /// If there are duplicates, the VPC that has the internet gateway comes first.
    pub(super) async fn own_vpcs(&self) -> Outcome<Vec<Value>> {
        let mut vpcs = self.owned("DescribeVpcs", "vpcSet", None).await?;
        if vpcs.len() > 1 {
            let gateways = self.own_gateways().await?;
            vpcs.sort_by_key(|vpc| {
                gateways.iter().all(|it| it["attachmentSet"][0]["vpcId"] != vpc["vpcId"])
            });
        }
        Ok(vpcs)
    }

    async fn own_gateways(&self) -> Outcome<Vec<Value>> {
        self.owned("DescribeInternetGateways", "internetGatewaySet", None).await
    }

    pub(super) async fn vpc(&self) -> Outcome<&String> {
        if let Some(id) = &self.site.existing {
            return Ok(id);
        }
        let find = || async {
            Ok(text(&self.own_vpcs().await?.first().ok_or(Ec2Error::VpcGone)?["vpcId"]))
        };
        self.vpc.get_or_try_init(find).await
    }

    pub(super) async fn subnets(&self) -> Outcome<Vec<Value>> {
        let Some(vpc) = &self.site.existing else {
            return self.owned("DescribeSubnets", "subnetSet", None).await;
        };
        let mut all = self.api.list("DescribeSubnets", "subnetSet", &[("vpc-id", &[vpc])]).await?;
        let listed = &self.own_options.subnets;
        if let Some(id) = listed.iter().find(|id| all.iter().all(|it| it["subnetId"] != **id)) {
            return Err(Ec2Error::UnknownSubnet { vpc: vpc.clone(), id: id.clone() }.into());
        }
        all.retain(|it| listed.is_empty() || listed.contains(&text(&it["subnetId"])));
        all.sort_by_key(|it| parsed::<Ipv4Net>(&it["cidrBlock"]));
        Ok(all)
    }

    pub(super) async fn create_network(&self, cidr: Ipv4Net) -> Outcome<()> {
        let find = || async { Ok(self.own_vpcs().await?.into_iter().next()) };
        let create = || async {
            let vpc = json!({ "CidrBlock": cidr });
            Ok(self.create("CreateVpc", "vpc", "network", vpc).await?["vpc"].take())
        };
        let vpc = text(&ensure(find, create).await?["vpcId"]);
        let find = || async { Ok(self.own_gateways().await?.into_iter().next()) };
        let create = || async {
            let created =
                self.create("CreateInternetGateway", "internet-gateway", "network", json!({}));
            Ok(created.await?["internetGateway"].take())
        };
        let gateway = ensure(find, create).await?["internetGatewayId"].take();
        let attachment = json!({ "InternetGatewayId": gateway, "VpcId": vpc });
        ignore_conflict(self.api.call("AttachInternetGateway", &attachment).await)?;

        // EC2 creates the main route table together with the VPC, but may list it late.
        let main = [("vpc-id", &[vpc.as_str()][..]), ("association.main", &["true"])];
        let find = || async {
            let tables = self.api.list("DescribeRouteTables", "routeTableSet", &main).await?;
            Ok(tables.into_iter().next())
        };
        let retry = || async { Err(Ec2Error::NoRouteTable { vpc: vpc.clone() }.into()) };
        let table = ensure(find, retry).await?["routeTableId"].take();
        let route = json!({
            "RouteTableId": table, "DestinationCidrBlock": "0.0.0.0/0", "GatewayId": gateway,
        });
        ignore_conflict(self.api.call("CreateRoute", &route).await)?;
        self.vpc.get_or_init(|| async { vpc }).await;
        Ok(())
    }

    /// Returns the subnet for a server's address. In ancor's own VPC, creates the subnet if needed.
    pub(super) async fn subnet_for(&self, spec: &ServerSpec<'_>) -> Outcome<Subnet> {
        let mut known = self.subnets_in_use.lock().await;
        if let Some(subnet) = known.iter().find(|it| it.cidr.contains(&spec.address)) {
            return Ok(subnet.clone());
        }
        let subnet = match &self.site.existing {
            Some(vpc) => self.existing_subnet(vpc, spec.address).await?,
            None => self.own_subnet(spec, &mut known).await?,
        };
        known.push(subnet.clone());
        Ok(subnet)
    }

    async fn existing_subnet(&self, vpc: &str, address: Ipv4Addr) -> Outcome<Subnet> {
        let subnets = self.subnets().await?;
        let found = subnets.iter().filter_map(subnet_of).find(|it| it.cidr.contains(&address));
        let subnet = found.ok_or(Ec2Error::NoSubnetForAddress { vpc: vpc.into(), address })?;
        let internet_route = self.internet_routes(vpc, std::slice::from_ref(&subnet.id)).await?;
        Ok(Subnet { is_public: internet_route == [InternetRoute::InternetGateway], ..subnet })
    }

    async fn own_subnet(&self, spec: &ServerSpec<'_>, known: &mut Vec<Subnet>) -> Outcome<Subnet> {
        let eighth = |nth| ZoneRange::Eighth(nth).within(spec.network);
        let nth = (0..8).find(|&nth| eighth(nth).contains(&spec.address)).unwrap_or_default();
        let zone = spec.zone.unwrap_or("subnet");
        let Some(public) =
            nth.checked_sub(PRIVATE_OFFSET).filter(|_| self.own_options.private_subnets)
        else {
            return self.subnet_at(zone, eighth(nth), spec.zone).await;
        };
        // The private subnet comes first, because removal skips NAT resources if there is none.
        let name = format!("{PRIVATE}{zone}");
        let private = self.subnet_at(&name, eighth(nth), spec.zone).await?;
        if known.iter().all(|it| it.cidr != eighth(public)) {
            known.push(self.subnet_at(zone, eighth(public), spec.zone).await?);
        }
        for public in known.iter().filter(|it| it.cidr == eighth(public)) {
            self.ensure_nat(&name, &private, public).await?;
        }
        Ok(private)
    }

    /// Finds or creates the subnet with this range.
    async fn subnet_at(&self, name: &str, cidr: Ipv4Net, zone: Option<&str>) -> Outcome<Subnet> {
        let find = || async {
            Ok(self.subnets().await?.iter().filter_map(subnet_of).find(|it| it.cidr == cidr))
        };
        let create = || async {
            let subnet =
                json!({ "VpcId": self.vpc().await?, "CidrBlock": cidr, "AvailabilityZone": zone });
            let created = self.create("CreateSubnet", "subnet", name, subnet).await?;
            let id = text(&created["subnet"]["subnetId"]);
            Ok(Subnet { id, cidr, is_public: !name.starts_with(PRIVATE) })
        };
        ensure(find, create).await
    }

    /// Removes the environment's VPCs with their subnets and gateways, except for the VPC `kept`.
    pub(super) async fn delete_networks(&self, kept: Option<&String>) -> Outcome<()> {
        let is_kept = |it: &Value| kept.is_some_and(|vpc| it["vpcId"] == **vpc);
        let subnets = self.owned("DescribeSubnets", "subnetSet", None).await?;
        if kept.is_none() && subnets.iter().any(is_private) {
            self.remove_nat().await?;
        }
        for subnet in subnets.iter().filter(|it| !is_kept(it)) {
            self.delete("DeleteSubnet", json!({ "SubnetId": subnet["subnetId"] })).await?;
        }
        let mut gateways = self.own_gateways().await?;
        gateways.retain(|it| !items(&it["attachmentSet"]).iter().any(is_kept));
        for gateway in &gateways {
            let id = &gateway["internetGatewayId"];
            for attachment in items(&gateway["attachmentSet"]) {
                let attachment = json!({ "InternetGatewayId": id, "VpcId": attachment["vpcId"] });
                self.delete("DetachInternetGateway", attachment).await?;
            }
            self.delete("DeleteInternetGateway", json!({ "InternetGatewayId": id })).await?;
        }
        for vpc in self.own_vpcs().await?.iter().filter(|it| !is_kept(it)) {
            self.delete("DeleteVpc", json!({ "VpcId": vpc["vpcId"] })).await?;
        }
        Ok(())
    }
}

/// Whether this is a private subnet that ancor created.
pub(super) fn is_private(subnet: &Value) -> bool {
    tag(subnet, NAME).starts_with(PRIVATE)
}

fn subnet_of(subnet: &Value) -> Option<Subnet> {
    let (id, cidr) = (text(&subnet["subnetId"]), parsed(&subnet["cidrBlock"])?);
    Some(Subnet { id, cidr, is_public: !is_private(subnet) })
}

/// Treats a conflict as success, for a call that can conflict only with its own earlier try.
pub(super) fn ignore_conflict(outcome: Outcome<Value>) -> Outcome<()> {
    match outcome {
        Ok(_) | Err(Fault::Conflict(_)) => Ok(()),
        Err(fault) => Err(fault),
    }
}
