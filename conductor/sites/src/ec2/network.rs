//! A VPC, with a subnet for each zone that is used, and its security groups.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ancor_compiler::lower::ZoneRange;
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::nat::PRIVATE;
use super::query::{Call, filtered, items, parsed, text};
use super::read::tag;
use super::{Ec2, NAME};
use crate::cloud::{Boot, Fault, Group, Outcome, Rule, ensure, remove};

/// With `private_subnets`, a zone's private subnet is this many eighths of the network after its public one.
pub(super) const PRIVATE_OFFSET: usize = 4;

#[derive(Clone)]
pub(super) struct Subnet {
    pub id: String,
    pub cidr: Ipv4Net,
    /// Whether its way out is an internet gateway.
    pub is_public: bool,
}

/// Where a subnet's traffic for the internet goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WayOut {
    InternetGateway,
    /// A NAT gateway, a transit gateway, or the like.
    Other,
    None,
}

impl Ec2 {
    /// The way out of each of a VPC's subnets.
    pub(super) async fn ways_out(&self, vpc: &str, subnets: &[String]) -> Outcome<Vec<WayOut>> {
        let tables = self
            .api
            .list(Call("DescribeRouteTables", filtered(&[("vpc-id", &[vpc])])), "routeTableSet")
            .await?;
        let with = |key: &str, value: &str| {
            tables.iter().find(|it| items(&it["associationSet"]).iter().any(|it| it[key] == value))
        };
        let way_out = |id: &String| {
            let table = with("subnetId", id).or(with("main", "true"));
            let routes = table.map_or(&[][..], |it| items(&it["routeSet"]));
            let mut routes = routes.iter().filter(|it| it["state"] != "blackhole");
            if routes.clone().any(|it| text(&it["gatewayId"]).starts_with("igw-")) {
                return WayOut::InternetGateway;
            }
            // A firewall appliance is sometimes given the two halves of all addresses.
            let is_default = |it: &Value| {
                parsed::<Ipv4Net>(&it["destinationCidrBlock"]).is_some_and(|it| it.prefix_len() < 2)
            };
            if routes.any(is_default) { WayOut::Other } else { WayOut::None }
        };
        Ok(subnets.iter().map(way_out).collect())
    }

    /// Of two, the one that has the gateway comes first.
    pub(super) async fn own_vpcs(&self) -> Outcome<Vec<Value>> {
        let mut vpcs = self.own("DescribeVpcs", "vpcSet", None).await?;
        if vpcs.len() > 1 {
            let gateways = self.own_gateways().await?;
            vpcs.sort_by_key(|vpc| {
                gateways.iter().all(|it| it["attachmentSet"][0]["vpcId"] != vpc["vpcId"])
            });
        }
        Ok(vpcs)
    }

    async fn own_gateways(&self) -> Outcome<Vec<Value>> {
        self.own("DescribeInternetGateways", "internetGatewaySet", None).await
    }

    pub(super) async fn vpc(&self) -> Outcome<&String> {
        let find = || async {
            let own =
                if self.site.existing.is_none() { self.own_vpcs().await? } else { Vec::new() };
            let id = self.site.existing.clone().or(own.first().map(|it| text(&it["vpcId"])));
            id.ok_or_else(|| Fault::Refused("the environment's VPC is gone".into()))
        };
        self.vpc.get_or_try_init(find).await
    }

    pub(super) async fn subnets(&self) -> Outcome<Vec<Value>> {
        let Some(vpc) = &self.site.existing else {
            return self.own("DescribeSubnets", "subnetSet", None).await;
        };
        let mut all = self
            .api
            .list(Call("DescribeSubnets", filtered(&[("vpc-id", &[vpc])])), "subnetSet")
            .await?;
        let listed = &self.own_options.subnets;
        if let Some(id) = listed.iter().find(|id| all.iter().all(|it| it["subnetId"] != **id)) {
            return Err(Fault::Refused(format!(
                "the VPC {vpc} has no subnet {id}. Correct the site's `network`"
            )));
        }
        all.retain(|it| listed.is_empty() || listed.contains(&text(&it["subnetId"])));
        all.sort_by_key(|it| parsed::<Ipv4Net>(&it["cidrBlock"]));
        Ok(all)
    }

    pub(super) async fn make_network(&self, cidr: Ipv4Net) -> Outcome<()> {
        let find = || async { Ok(self.own_vpcs().await?.into_iter().next()) };
        let create = || async {
            Ok(self.create("CreateVpc", "vpc", "network", json!({ "CidrBlock": cidr })).await?["vpc"].take())
        };
        let vpc = text(&ensure(find, create).await?["vpcId"]);
        let find = || async { Ok(self.own_gateways().await?.into_iter().next()) };
        let create = || async {
            Ok(self
                .create("CreateInternetGateway", "internet-gateway", "network", json!({}))
                .await?["internetGateway"]
                .take())
        };
        let gateway = ensure(find, create).await?["internetGatewayId"].take();
        done(
            self.api
                .call(Call(
                    "AttachInternetGateway",
                    json!({ "InternetGatewayId": gateway, "VpcId": vpc }),
                ))
                .await,
        )?;

        let main = Call(
            "DescribeRouteTables",
            filtered(&[("vpc-id", &[&vpc]), ("association.main", &["true"])]),
        );
        let find =
            || async { Ok(self.api.list(main.clone(), "routeTableSet").await?.into_iter().next()) };
        let table = ensure(find, || async {
            Err(Fault::Unsure(format!("the VPC {vpc} has no route table")))
        })
        .await?;
        let route = json!({ "RouteTableId": table["routeTableId"], "DestinationCidrBlock": "0.0.0.0/0", "GatewayId": gateway });
        done(self.api.call(Call("CreateRoute", route)).await)?;
        self.vpc.get_or_init(|| async { vpc }).await;
        Ok(())
    }

    /// The subnet that has a server's address. In a VPC of our own it is made if need be, with its way out.
    pub(super) async fn subnet_for(&self, boot: &Boot<'_>) -> Outcome<Subnet> {
        let mut known = self.subnets_in_use.lock().await;
        if let Some(subnet) = known.iter().find(|it| it.cidr.contains(&boot.address)) {
            return Ok(subnet.clone());
        }
        let subnet = match &self.site.existing {
            Some(vpc) => self.existing_subnet(vpc, boot.address).await?,
            None => self.own_subnet(boot, &mut known).await?,
        };
        known.push(subnet.clone());
        Ok(subnet)
    }

    async fn existing_subnet(&self, vpc: &str, address: Ipv4Addr) -> Outcome<Subnet> {
        let found = self
            .subnets()
            .await?
            .iter()
            .filter_map(subnet_of)
            .find(|it| it.cidr.contains(&address));
        let subnet = found.ok_or_else(|| Fault::Refused(format!("no subnet has {address}")))?;
        let way_out = self.ways_out(vpc, std::slice::from_ref(&subnet.id)).await?;
        Ok(Subnet { is_public: way_out == [WayOut::InternetGateway], ..subnet })
    }

    async fn own_subnet(&self, boot: &Boot<'_>, known: &mut Vec<Subnet>) -> Outcome<Subnet> {
        let eighth = |nth| ZoneRange::Eighth(nth).within(boot.network);
        let nth = (0..8).find(|&nth| eighth(nth).contains(&boot.address)).unwrap_or_default();
        let zone = boot.zone.unwrap_or("subnet");
        let Some(public) =
            nth.checked_sub(PRIVATE_OFFSET).filter(|_| self.own_options.private_subnets)
        else {
            return self.ensure_subnet(zone, eighth(nth), boot.zone).await;
        };
        // The private subnet comes first, because it is the sign that there is a way out to remove.
        let name = format!("{PRIVATE}{zone}");
        let private = self.ensure_subnet(&name, eighth(nth), boot.zone).await?;
        if known.iter().all(|it| it.cidr != eighth(public)) {
            known.push(self.ensure_subnet(zone, eighth(public), boot.zone).await?);
        }
        for public in known.iter().filter(|it| it.cidr == eighth(public)) {
            self.ensure_way_out(&name, &private, public).await?;
        }
        Ok(private)
    }

    async fn ensure_subnet(
        &self,
        name: &str,
        cidr: Ipv4Net,
        zone: Option<&str>,
    ) -> Outcome<Subnet> {
        let find = || async {
            Ok(self.subnets().await?.iter().filter_map(subnet_of).find(|it| it.cidr == cidr))
        };
        let create = || async {
            let subnet =
                json!({ "VpcId": self.vpc().await?, "CidrBlock": cidr, "AvailabilityZone": zone });
            let id = text(
                &self.create("CreateSubnet", "subnet", name, subnet).await?["subnet"]["subnetId"],
            );
            Ok(Subnet { id, cidr, is_public: !name.starts_with(PRIVATE) })
        };
        ensure(find, create).await
    }

    /// Removes every VPC and gateway but for the one that is `kept`, and its own.
    pub(super) async fn unmake_networks(&self, kept: Option<&String>) -> Outcome<()> {
        let is_kept = |it: &Value| kept.is_some_and(|vpc| it["vpcId"] == **vpc);
        let delete = async |action, parameters: Value| {
            remove(|| self.api.call(Call(action, parameters.clone()))).await
        };
        let subnets = self.own("DescribeSubnets", "subnetSet", None).await?;
        if kept.is_none() && subnets.iter().any(is_private) {
            self.remove_ways_out().await?;
        }
        for subnet in subnets.iter().filter(|it| !is_kept(it)) {
            delete("DeleteSubnet", json!({ "SubnetId": subnet["subnetId"] })).await?;
        }
        for gateway in self
            .own_gateways()
            .await?
            .iter()
            .filter(|it| !items(&it["attachmentSet"]).iter().any(is_kept))
        {
            let id = &gateway["internetGatewayId"];
            for attachment in items(&gateway["attachmentSet"]) {
                delete(
                    "DetachInternetGateway",
                    json!({ "InternetGatewayId": id, "VpcId": attachment["vpcId"] }),
                )
                .await?;
            }
            delete("DeleteInternetGateway", json!({ "InternetGatewayId": id })).await?;
        }
        for vpc in self.own_vpcs().await?.iter().filter(|it| !is_kept(it)) {
            delete("DeleteVpc", json!({ "VpcId": vpc["vpcId"] })).await?;
        }
        Ok(())
    }

    pub(super) async fn list_groups(&self, name: Option<&str>) -> Outcome<Vec<Group>> {
        let listed = self.own("DescribeSecurityGroups", "securityGroupInfo", name).await?;
        let group = |it: &Value| {
            (
                text(&it["groupId"]),
                Group { id: text(&it["groupId"]), name: tag(it, NAME), rules: Vec::new() },
            )
        };
        let mut groups: BTreeMap<_, _> = listed.iter().map(group).collect();
        // A filter takes 200 values.
        for ids in groups.keys().cloned().collect::<Vec<_>>().chunks(200) {
            let call = Call(
                "DescribeSecurityGroupRules",
                filtered(&[("group-id", &Vec::from_iter(ids.iter().map(String::as_str)))]),
            );
            for it in self
                .api
                .list(call, "securityGroupRuleSet")
                .await?
                .iter()
                .filter(|it| it["isEgress"] != "true")
            {
                let sources = [
                    &it["cidrIpv4"],
                    &it["cidrIpv6"],
                    &it["prefixListId"],
                    &it["referencedGroupInfo"]["groupId"],
                ];
                let rule = Rule {
                    protocol: text(&it["ipProtocol"]).replace("-1", "any"),
                    from: parsed(&it["fromPort"]).unwrap_or(-1),
                    to: parsed(&it["toPort"]).unwrap_or(-1),
                    source: sources
                        .into_iter()
                        .map(text)
                        .find(|it| !it.is_empty())
                        .unwrap_or_default(),
                };
                groups
                    .entry(text(&it["groupId"]))
                    .and_modify(|group| group.rules.push((rule, text(&it["securityGroupRuleId"]))));
            }
        }
        Ok(groups.into_values().collect())
    }

    /// All of a request's rules are made or none, so after a duplicate each is sent on its own.
    pub(super) async fn make_rules(&self, group: &Group, rules: &[Rule]) -> Outcome<()> {
        let authorize = |rules: &[Rule]| {
            let rule = |it: &Rule| json!({ "IpProtocol": it.protocol, "FromPort": it.from, "ToPort": it.to, "IpRanges": [{ "CidrIp": it.source }] });
            let parameters = json!({ "GroupId": group.id, "IpPermissions": rules.iter().map(rule).collect::<Value>() });
            self.api.call(Call("AuthorizeSecurityGroupIngress", parameters))
        };
        match authorize(rules).await {
            Err(Fault::Conflict(_)) => {}
            outcome => return outcome.map(drop),
        }
        for rule in rules.chunks(1) {
            done(authorize(rule).await)?;
        }
        Ok(())
    }
}

/// Whether it is a private subnet of our own.
pub(super) fn is_private(subnet: &Value) -> bool {
    tag(subnet, NAME).starts_with(PRIVATE)
}

fn subnet_of(subnet: &Value) -> Option<Subnet> {
    let (id, cidr) = (text(&subnet["subnetId"]), parsed(&subnet["cidrBlock"])?);
    Some(Subnet { id, cidr, is_public: !is_private(subnet) })
}

/// For a call that conflicts only with its having been done.
pub(super) fn done(outcome: Outcome<Value>) -> Outcome<()> {
    match outcome {
        Ok(_) | Err(Fault::Conflict(_)) => Ok(()),
        Err(fault) => Err(fault),
    }
}
