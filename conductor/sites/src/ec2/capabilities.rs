//! Reads a region's instance types, zones and images, and the account's quotas.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::lower::{Flavor, Zone, ZoneRange};
use ancor_compiler::requirement::{Needs, Size};
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::network::{InternetRoute, PRIVATE_OFFSET, is_private};
use super::query::filtered;
use super::{Ec2, Ec2Error};
use crate::cloud::json::{items, parsed, text};
use crate::cloud::{Capabilities, DEBIAN_RELEASES, Outcome, Quota, Resource};

/// The default flavors. All are x86-64, and count against the quota for standard instances.
const FLAVORS: [&str; 12] = [
    "t3.micro",
    "t3.small",
    "t3.medium",
    "t3.large",
    "t3.xlarge",
    "t3.2xlarge",
    "m6i.4xlarge",
    "m6i.8xlarge",
    "m6i.16xlarge",
    "r6i.2xlarge",
    "r6i.4xlarge",
    "r6i.16xlarge",
];

/// The account that publishes Debian's images.
const DEBIAN_ACCOUNT: &str = "136693071363";

impl Ec2 {
    pub(super) async fn read_capabilities(&self) -> Outcome<Capabilities> {
        let mut names: Vec<_> = self.options.flavors.iter().map(String::as_str).collect();
        if names.is_empty() {
            names.extend(FLAVORS);
        }
        let by_type = [("instance-type", &names[..])];
        let types = self.api.list("DescribeInstanceTypes", "instanceTypeSet", &by_type).await?;
        let flavor = |name: &&str| {
            let it = types.iter().find(|it| it["instanceType"] == *name)?;
            let memory = parsed::<u64>(&it["memoryInfo"]["sizeInMiB"]).map(|it| Size(it << 20));
            // An old type also lists i386, before x86_64.
            let architecture =
                items(&it["processorInfo"]["supportedArchitectures"]).iter().map(text).max();
            let has = Needs { cpu: parsed(&it["vCpuInfo"]["defaultVCpus"]), memory, disk: None };
            Some(Flavor { architecture, name: (*name).into(), has })
        };
        let flavors: Vec<_> = names.iter().filter_map(flavor).collect();
        let mut query = filtered(&by_type);
        query["LocationType"] = "availability-zone".into();
        let (action, key) = ("DescribeInstanceTypeOfferings", "instanceTypeOfferingSet");
        let offerings = self.api.search(action, key, query).await?;
        // Skip old zones that have few of the instance types, unless the site lists them.
        let offered = |zone: &str| offerings.iter().filter(|it| it["location"] == zone).count();
        let most = offerings.iter().map(|it| offered(&text(&it["location"]))).max().unwrap_or(0);
        let zones = offerings.iter().map(|it| text(&it["location"]));
        let mut fit: BTreeSet<_> = zones.filter(|it| 2 * offered(it) >= most).collect();
        fit.extend(self.options.zones.iter().cloned());
        let (zones, existing, internet_routes) = match &self.site.existing {
            None => (self.own_zones(&fit).await?, None, Vec::new()),
            Some(vpc) => {
                let (zones, subnets): (Vec<_>, Vec<_>) =
                    self.vpc_zones(vpc, &fit).await?.into_iter().unzip();
                let existing = self.existing(vpc, &zones).await?;
                (zones, Some(existing), self.internet_routes(vpc, &subnets).await?)
            }
        };
        // An Elastic IP works only in a subnet that has a route to an internet gateway.
        let has_addresses = internet_routes.iter().all(|it| *it == InternetRoute::InternetGateway);
        let isolated = zones.iter().zip(internet_routes).filter(|it| it.1 == InternetRoute::None);
        let isolated_zones = isolated.map(|it| it.0.name.clone()).collect();
        let network_bits = 16;
        Ok(Capabilities { flavors, zones, existing, network_bits, has_addresses, isolated_zones })
    }

    /// Each zone gets an eighth of the VPC: its subnet's eighth, or else the first that is free.
    async fn own_zones(&self, fit: &BTreeSet<String>) -> Outcome<Vec<Zone>> {
        let all = self.api.list("DescribeAvailabilityZones", "availabilityZoneInfo", &[]).await?;
        let is_regular =
            |it: &&Value| it["zoneType"].as_str().is_none_or(|it| it == "availability-zone");
        let mut names: Vec<_> =
            all.iter().filter(is_regular).map(|it| text(&it["zoneName"])).collect();
        names.sort();
        names.retain(|it| fit.contains(it));
        let listed = &self.options.zones;
        if let Some(zone) = listed.iter().find(|zone| all.iter().all(|it| it["zoneName"] != **zone))
        {
            let suggestion = suggest(zone, names.iter().map(String::as_str));
            let (region, zone) = (self.api.region.clone(), zone.clone());
            return Err(Ec2Error::UnknownZone { region, zone, suggestion }.into());
        }
        let names = if listed.is_empty() { &names[..names.len().min(3)] } else { listed };
        let (mut created, mut used) = (BTreeMap::new(), BTreeSet::new());
        for subnet in self.subnets().await? {
            let Some(cidr) = parsed::<Ipv4Net>(&subnet["cidrBlock"]) else { continue };
            let nth = (u32::from(cidr.network()) >> (32 - cidr.prefix_len())) as usize % 8;
            let public = if is_private(&subnet) { nth.saturating_sub(PRIVATE_OFFSET) } else { nth };
            created.insert(text(&subnet["availabilityZone"]), public);
            used.extend([public, nth]);
        }
        let has_private = self.own_options.private_subnets;
        let limit = if has_private { PRIVATE_OFFSET } else { 8 };
        let too_many = || Ec2Error::TooManyZones { limit, private_subnets: has_private };
        if created.values().any(|it| *it >= limit) {
            return Err(too_many().into());
        }
        let mut free = (0..limit).filter(|nth| !used.contains(nth));
        let zone = |name: &String| {
            let nth = created.get(name).copied().or_else(|| free.next()).ok_or_else(too_many)?;
            let private_range = has_private.then_some(ZoneRange::Eighth(nth + PRIVATE_OFFSET));
            Ok(Zone { private_range, ..Zone::new(name.clone(), ZoneRange::Eighth(nth)) })
        };
        names.iter().map(zone).collect()
    }

    /// Returns the usable zones of an existing VPC, each with the id of its subnet.
    async fn vpc_zones(&self, vpc: &str, fit: &BTreeSet<String>) -> Outcome<Vec<(Zone, String)>> {
        let (listed, mut zones) = (&self.options.zones, Vec::<(Zone, String)>::new());
        for subnet in self.subnets().await? {
            let name = text(&subnet["availabilityZone"]);
            let Some(cidr) = parsed::<Ipv4Net>(&subnet["cidrBlock"]) else { continue };
            let is_allowed =
                self.site.cidr.is_none_or(|it| it.contains(&cidr) || cidr.contains(&it));
            if is_allowed
                && fit.contains(&name)
                && zones.iter().all(|it| it.0.name != name)
                && (listed.is_empty() || listed.contains(&name))
            {
                zones.push((Zone::new(name, ZoneRange::Fixed(cidr)), text(&subnet["subnetId"])));
            }
        }
        zones.sort_by_key(|(zone, _)| {
            (listed.iter().position(|it| *it == zone.name), zone.name.clone())
        });
        match listed.iter().find(|name| zones.iter().all(|it| it.0.name != **name)).cloned() {
            Some(zone) => Err(Ec2Error::NoSubnetInZone { vpc: vpc.into(), zone }.into()),
            None if zones.is_empty() => Err(Ec2Error::NoUsableSubnet { vpc: vpc.into() }.into()),
            None => Ok(zones),
        }
    }

    /// Returns the VPC's range that contains the first zone's subnet, and the addresses in use.
    async fn existing(&self, vpc: &str, zones: &[Zone]) -> Outcome<(Ipv4Net, Vec<Ipv4Addr>)> {
        let by_vpc = [("vpc-id", &[vpc][..])];
        let found = self.api.list("DescribeVpcs", "vpcSet", &by_vpc).await?;
        let interfaces =
            self.api.list("DescribeNetworkInterfaces", "networkInterfaceSet", &by_vpc).await?;
        let blocks = found.iter().flat_map(|it| items(&it["cidrBlockAssociationSet"]));
        let has_first =
            |it: &Ipv4Net| zones.first().is_some_and(|zone| it.contains(&zone.range.within(*it)));
        let range = blocks.chain(&found).filter_map(|it| parsed(&it["cidrBlock"])).find(has_first);
        let held =
            interfaces.iter().flat_map(|it| items(&it["privateIpAddressesSet"]).iter().chain([it]));
        let taken = held.filter_map(|it| parsed(&it["privateIpAddress"])).collect();
        Ok((range.unwrap_or_default(), taken))
    }

    /// Returns the images for an id, for `OWNER/NAME`, or for the name of one of the account's own
    /// images, newest first. A name with `*` can match several.
    pub(super) async fn find_images(&self, name: &str) -> Outcome<Vec<Value>> {
        let (owner, patterns) = match name.split_once('/') {
            _ if DEBIAN_RELEASES.contains(&name) => {
                (DEBIAN_ACCOUNT, ["amd64", "arm64"].map(|it| format!("{name}-{it}-*")).into())
            }
            Some((owner, pattern))
                if owner == "amazon" || owner.bytes().all(|it| it.is_ascii_digit()) =>
            {
                (owner, vec![pattern.to_owned()])
            }
            _ => ("self", vec![name.to_owned()]),
        };
        let is_id = name.starts_with("ami-");
        let patterns: Vec<_> = patterns.iter().map(String::as_str).collect();
        let key = if is_id { "image-id" } else { "name" };
        let mut parameters = filtered(&[(key, &patterns), ("state", &["available"])]);
        parameters["Owner"] = json!((!is_id).then_some([owner]));
        parameters["IncludeDeprecated"] = is_id.into();
        let mut found = self.api.search("DescribeImages", "imagesSet", parameters).await?;
        found.sort_by_key(|it| Reverse(text(&it["creationDate"])));
        if found.is_empty() {
            let region = self.api.region.clone();
            return Err(Ec2Error::NoImage { region, name: name.into() }.into());
        }
        Ok(found)
    }

    pub(super) async fn read_quotas(&self) -> Outcome<Vec<Quota>> {
        let rules = "Inbound or outbound rules per security group";
        let known = [
            (Resource::Cores, "Running On-Demand Standard instances (vCPUs)", "ec2", "L-1216C47A"),
            (Resource::Addresses, "EC2-VPC Elastic IPs", "ec2", "L-0263D0A3"),
            (Resource::Networks, "VPCs per Region", "vpc", "L-F678F1CE"),
            (Resource::RulesOfOneGroup, rules, "vpc", "L-0EA8095F"),
        ];
        let mut quotas = Vec::new();
        for (resource, name, service, code) in known {
            let Some(limit) = self.api.quota(service, code).await else { continue };
            let list = |action, key| self.api.list(action, key, &[]);
            let used = match resource {
                Resource::Cores => self.standard_cores().await?,
                Resource::Addresses => {
                    let addresses = list("DescribeAddresses", "addressesSet").await?;
                    addresses.iter().filter(|it| uses_quota(it)).count() as i64
                }
                Resource::Networks => list("DescribeVpcs", "vpcSet").await?.len() as i64,
                _ => 0,
            };
            quotas.push(Quota { resource, name: name.into(), limit, used });
        }
        quotas.retain(|it| {
            it.resource != Resource::Cores || self.options.flavors.iter().all(|it| is_standard(it))
        });
        Ok(quotas)
    }

    async fn standard_cores(&self) -> Outcome<i64> {
        let running = [("instance-state-name", &["pending", "running"][..])];
        let reservations = self.api.list("DescribeInstances", "reservationSet", &running).await?;
        let instances = reservations.iter().flat_map(|it| items(&it["instancesSet"]));
        let counted = instances.filter(|it| {
            is_standard(&text(&it["instanceType"])) && it["instanceLifecycle"] != "spot"
        });
        let cpu = |instance: &Value, key| parsed::<i64>(&instance["cpuOptions"][key]).unwrap_or(1);
        Ok(counted.map(|it| cpu(it, "coreCount") * cpu(it, "threadsPerCore")).sum())
    }
}

fn is_standard(flavor: &str) -> bool {
    flavor.starts_with(['a', 'c', 'd', 'h', 'i', 'm', 'r', 't', 'z'])
        && !["dl", "hpc", "inf", "mac", "trn"].iter().any(|it| flavor.starts_with(it))
}

/// An Elastic IP does not count if it is from the account's own pool or a service manages it.
fn uses_quota(address: &Value) -> bool {
    matches!(text(&address["publicIpv4Pool"]).as_str(), "" | "amazon")
        && text(&address["serviceManaged"]).is_empty()
}
