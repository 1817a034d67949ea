//! What a region has, and how much of it the account may use.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::lower::{Flavor, Zone, ZoneRange};
use ancor_compiler::requirement::{Needs, Size};
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::Ec2;
use super::network::{PRIVATE_OFFSET, WayOut, is_private};
use super::query::{Call, filtered, items, parsed, text};
use crate::cloud::{DEBIANS, Fault, Offer, Outcome, Quota, Resource};

/// For a site that lists none. All are x86-64, and count against the quota for standard instances.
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
const DEBIAN: &str = "136693071363";

impl Ec2 {
    pub(super) async fn gather(&self) -> Outcome<Offer> {
        let listed = &self.options.flavors;
        let names = if listed.is_empty() {
            FLAVORS.to_vec()
        } else {
            listed.iter().map(String::as_str).collect()
        };
        let types = self
            .api
            .list(
                Call("DescribeInstanceTypes", filtered(&[("instance-type", &names)])),
                "instanceTypeSet",
            )
            .await?;
        let flavor = |name: &&str| {
            let it = types.iter().find(|it| it["instanceType"] == *name)?;
            let memory = parsed::<u64>(&it["memoryInfo"]["sizeInMiB"]).map(|it| Size(it << 20));
            // An old type also lists i386, before x86_64.
            let architecture =
                items(&it["processorInfo"]["supportedArchitectures"]).iter().map(text).max();
            Some(Flavor {
                architecture,
                name: (*name).into(),
                has: Needs { cpu: parsed(&it["vCpuInfo"]["defaultVCpus"]), memory, disk: None },
            })
        };
        let flavors: Vec<_> = names.iter().filter_map(flavor).collect();
        let mut offerings = filtered(&[("instance-type", &names)]);
        offerings["LocationType"] = "availability-zone".into();
        let offerings = self
            .api
            .list(Call("DescribeInstanceTypeOfferings", offerings), "instanceTypeOfferingSet")
            .await?;
        // Some old zones have few types. One that the site lists is taken at its word.
        let offered = |zone: &str| offerings.iter().filter(|it| it["location"] == zone).count();
        let most = offerings.iter().map(|it| offered(&text(&it["location"]))).max().unwrap_or(0);
        let zones = offerings.iter().map(|it| text(&it["location"]));
        let fit: BTreeSet<_> = zones
            .filter(|it| 2 * offered(it) >= most)
            .chain(self.options.zones.iter().cloned())
            .collect();
        let (zones, existing, ways_out) = match &self.site.existing {
            None => (self.own_zones(&fit).await?, None, Vec::new()),
            Some(vpc) => {
                let (zones, subnets): (Vec<_>, Vec<_>) =
                    self.existing_zones(vpc, &fit).await?.into_iter().unzip();
                let existing = self.existing(vpc, &zones).await?;
                (zones, Some(existing), self.ways_out(vpc, &subnets).await?)
            }
        };
        // An Elastic IP works only in a subnet that has a route to an internet gateway.
        let has_addresses = ways_out.iter().all(|it| *it == WayOut::InternetGateway);
        let isolated = zones.iter().zip(ways_out).filter(|it| it.1 == WayOut::None);
        let isolated_zones = isolated.map(|it| it.0.name.clone()).collect();
        Ok(Offer { flavors, zones, existing, network_bits: 16, has_addresses, isolated_zones })
    }

    /// A zone keeps the subnet that it has, and the others get the first eighths that are free.
    async fn own_zones(&self, fit: &BTreeSet<String>) -> Outcome<Vec<Zone>> {
        let all = self
            .api
            .list(Call("DescribeAvailabilityZones", json!({})), "availabilityZoneInfo")
            .await?;
        let plain = all
            .iter()
            .filter(|it| it["zoneType"].as_str().is_none_or(|it| it == "availability-zone"));
        let mut names: Vec<_> = plain.map(|it| text(&it["zoneName"])).collect();
        names.sort();
        names.retain(|it| fit.contains(it));
        if let Some(zone) =
            self.options.zones.iter().find(|zone| all.iter().all(|it| it["zoneName"] != **zone))
        {
            return Err(Fault::Refused(format!(
                "{} has no zone `{zone}`; {}",
                self.api.region,
                suggest(zone, names.iter().map(String::as_str))
            )));
        }
        let names = if self.options.zones.is_empty() {
            &names[..names.len().min(3)]
        } else {
            &self.options.zones
        };
        let eighth = |it: &Value| {
            let cidr = parsed::<Ipv4Net>(&it["cidrBlock"])?;
            Some((
                text(&it["availabilityZone"]),
                (u32::from(cidr.network()) >> (32 - cidr.prefix_len())) as usize % 8,
            ))
        };
        let (mut made, mut used) = (BTreeMap::new(), BTreeSet::new());
        for subnet in self.subnets().await? {
            let Some((zone, nth)) = eighth(&subnet) else { continue };
            let public = if is_private(&subnet) { nth.saturating_sub(PRIVATE_OFFSET) } else { nth };
            made.insert(zone, public);
            used.extend([public, nth]);
        }
        let has_private = self.own_options.private_subnets;
        let most = if has_private { PRIVATE_OFFSET } else { 8 };
        let too_many = || {
            let with = if has_private { " with `private_subnets`" } else { "" };
            Fault::Refused(format!(
                "an environment{with} can use {most} zones in its lifetime. List fewer"
            ))
        };
        if made.values().any(|it| *it >= most) {
            return Err(too_many());
        }
        let mut free = (0..most).filter(|nth| !used.contains(nth));
        let zone = |name: &String| {
            let nth = made.get(name).copied().or_else(|| free.next()).ok_or_else(too_many)?;
            let private_range = has_private.then_some(ZoneRange::Eighth(nth + PRIVATE_OFFSET));
            Ok(Zone { private_range, ..Zone::new(name.clone(), ZoneRange::Eighth(nth)) })
        };
        names.iter().map(zone).collect()
    }

    /// Each with the id of its subnet.
    async fn existing_zones(
        &self,
        vpc: &str,
        fit: &BTreeSet<String>,
    ) -> Outcome<Vec<(Zone, String)>> {
        let mut zones = Vec::<(Zone, String)>::new();
        for subnet in self.subnets().await? {
            let (name, Some(cidr)) =
                (text(&subnet["availabilityZone"]), parsed::<Ipv4Net>(&subnet["cidrBlock"]))
            else {
                continue;
            };
            let is_allowed =
                self.site.cidr.is_none_or(|it| it.contains(&cidr) || cidr.contains(&it));
            if is_allowed
                && fit.contains(&name)
                && zones.iter().all(|it| it.0.name != name)
                && (self.options.zones.is_empty() || self.options.zones.contains(&name))
            {
                zones.push((Zone::new(name, ZoneRange::Fixed(cidr)), text(&subnet["subnetId"])));
            }
        }
        zones.sort_by_key(|(zone, _)| {
            (self.options.zones.iter().position(|it| *it == zone.name), zone.name.clone())
        });
        match self.options.zones.iter().find(|name| zones.iter().all(|it| it.0.name != **name)) {
            Some(name) => Err(Fault::Refused(format!(
                "the VPC {vpc} has no subnet to use in {name}. Correct the site's `zones`"
            ))),
            None if zones.is_empty() => Err(Fault::Refused(format!(
                "there is no VPC {vpc} with a subnet to use. Correct the site's `network`"
            ))),
            None => Ok(zones),
        }
    }

    /// Of a VPC's ranges, the one that has the first zone's subnet.
    async fn existing(
        &self,
        vpc: &str,
        zones: &[Zone],
    ) -> Outcome<(Ipv4Net, Vec<std::net::Ipv4Addr>)> {
        let of_vpc = || filtered(&[("vpc-id", &[vpc])]);
        let found = self.api.list(Call("DescribeVpcs", of_vpc()), "vpcSet").await?;
        let blocks: Vec<_> = found
            .iter()
            .flat_map(|it| items(&it["cidrBlockAssociationSet"]))
            .chain(&found)
            .collect();
        let has_first =
            |it: &Ipv4Net| zones.first().is_some_and(|zone| it.contains(&zone.range.within(*it)));
        let range = blocks.iter().filter_map(|it| parsed(&it["cidrBlock"])).find(has_first);
        let interfaces = self
            .api
            .list(Call("DescribeNetworkInterfaces", of_vpc()), "networkInterfaceSet")
            .await?;
        let held =
            interfaces.iter().flat_map(|it| items(&it["privateIpAddressesSet"]).iter().chain([it]));
        Ok((
            range.unwrap_or_default(),
            held.filter_map(|it| parsed(&it["privateIpAddress"])).collect(),
        ))
    }

    /// The images for an id, `OWNER/NAME`, or the name of one of the account's own, newest first. A name with `*`
    /// can match several.
    pub(super) async fn find_images(&self, name: &str) -> Outcome<Vec<Value>> {
        let (owner, patterns) = match name.split_once('/') {
            _ if DEBIANS.contains(&name) => {
                (DEBIAN, ["amd64", "arm64"].map(|it| format!("{name}-{it}-*")).into())
            }
            Some((owner, pattern))
                if owner == "amazon" || owner.bytes().all(|it| it.is_ascii_digit()) =>
            {
                (owner, vec![pattern.to_owned()])
            }
            _ => ("self", vec![name.to_owned()]),
        };
        let is_id = name.starts_with("ami-");
        let mut parameters = filtered(&[
            (
                if is_id { "image-id" } else { "name" },
                &Vec::from_iter(patterns.iter().map(String::as_str)),
            ),
            ("state", &["available"]),
        ]);
        parameters["Owner"] = json!((!is_id).then_some([owner]));
        parameters["IncludeDeprecated"] = is_id.into();
        let mut found = self.api.list(Call("DescribeImages", parameters), "imagesSet").await?;
        found.sort_by_key(|it| Reverse(text(&it["creationDate"])));
        let none = || Fault::Missing(format!("{} has no image `{name}`", self.api.region));
        Some(found).filter(|it| !it.is_empty()).ok_or_else(none)
    }

    pub(super) async fn read_quotas(&self) -> Outcome<Vec<Quota>> {
        let known = [
            (Resource::Cores, "Running On-Demand Standard instances (vCPUs)", "ec2", "L-1216C47A"),
            (Resource::Addresses, "EC2-VPC Elastic IPs", "ec2", "L-0263D0A3"),
            (Resource::Networks, "VPCs per Region", "vpc", "L-F678F1CE"),
            (
                Resource::RulesOfOneGroup,
                "Inbound or outbound rules per security group",
                "vpc",
                "L-0EA8095F",
            ),
        ];
        let mut quotas = Vec::new();
        for (resource, name, service, code) in known {
            let Some(limit) = self.api.quota(service, code).await else { continue };
            let list = |action, key| self.api.list(Call(action, json!({})), key);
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
        let running = Call(
            "DescribeInstances",
            filtered(&[("instance-state-name", &["pending", "running"])]),
        );
        let reservations = self.api.list(running, "reservationSet").await?;
        let instances = reservations.iter().flat_map(|it| items(&it["instancesSet"]));
        let counted = instances.filter(|it| {
            is_standard(&text(&it["instanceType"])) && it["instanceLifecycle"] != "spot"
        });
        Ok(counted
            .map(|it| {
                ["coreCount", "threadsPerCore"]
                    .map(|key| parsed(&it["cpuOptions"][key]).unwrap_or(1))
                    .iter()
                    .product::<i64>()
            })
            .sum())
    }
}

fn is_standard(flavor: &str) -> bool {
    flavor.starts_with(['a', 'c', 'd', 'h', 'i', 'm', 'r', 't', 'z'])
        && !["dl", "hpc", "inf", "mac", "trn"].iter().any(|it| flavor.starts_with(it))
}

/// An Elastic IP from a pool of the account's own does not count, nor does one that a service such as a balancer manages.
fn uses_quota(address: &Value) -> bool {
    matches!(text(&address["publicIpv4Pool"]).as_str(), "" | "amazon")
        && text(&address["serviceManaged"]).is_empty()
}
