//! The `ec2` site.

mod affinity;
mod credentials;
mod nat;
mod network;
mod offer;
mod query;
mod read;

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::time::Duration;

use ancor_compiler::requirement::{Needs, Size};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::Ipv4Net;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use crate::cloud::{
    Address, Boot, Cloud, Disk, Fault, Group, Image, Offer, Outcome, OwnerTags, Quota, Rule,
    Server, remove,
};
use crate::error::Result;
use crate::settings::{CloudSite, Ec2Site, Site};
use network::Subnet;
use query::{Api, Call, filtered, items, parsed, text};
use read::{address_of, disk_of, server_of, tag};

/// The tags that make the brand, and the one with a resource's own name.
const ID: &str = "ancor:environment-id";
const ENVIRONMENT: &str = "ancor:environment";
const SITE: &str = "ancor:site";
const NAME: &str = "ancor:name";

pub(super) struct Ec2 {
    api: Api,
    site: Site,
    options: CloudSite,
    own_options: Ec2Site,
    tags: OwnerTags,
    vpc: OnceCell<String>,
    /// The subnets that servers have been booted in. A listing may lack one that has just been made.
    subnets_in_use: Mutex<Vec<Subnet>>,
    /// The names of the placement groups that are known to exist.
    placement_groups: Mutex<BTreeSet<String>>,
    /// For each volume that is being made, the token that makes EC2 take every try for the same one.
    volume_tokens: Mutex<HashMap<String, String>>,
}

impl Ec2 {
    pub fn new(site: &Site, options: &CloudSite, own: &Ec2Site, tags: OwnerTags) -> Result<Self> {
        Ok(Self {
            api: Api::new(options, own)?,
            site: site.clone(),
            options: options.clone(),
            own_options: own.clone(),
            tags,
            vpc: OnceCell::new(),
            subnets_in_use: Mutex::default(),
            placement_groups: Mutex::default(),
            volume_tokens: Mutex::default(),
        })
    }

    /// Ours of one kind, in an order that does not change.
    async fn own(
        &self,
        action: &'static str,
        key: &str,
        name: Option<&str>,
    ) -> Outcome<Vec<Value>> {
        let ([by_id, by_name], id, names) =
            ([ID, NAME].map(|it| format!("tag:{it}")), [self.tags.id.as_str()], name.as_slice());
        let filters = [(by_id.as_str(), &id[..]), (by_name.as_str(), names)];
        let mut found =
            self.api.list(Call(action, filtered(&filters[..1 + names.len()])), key).await?;
        if key == "reservationSet" {
            found = found.iter().flat_map(|it| items(&it["instancesSet"])).cloned().collect();
        }
        found.retain(|it| {
            tag(it, ID) == id[0]
                && tag(it, SITE) == self.tags.site.as_str()
                && name.is_none_or(|name| tag(it, NAME) == name)
        });
        found.sort_by_key(|it| {
            ["createTime", "launchTime", "allocationId", "internetGatewayId", "vpcId"]
                .map(|key| text(&it[key]))
        });
        Ok(found)
    }

    fn tags(&self, kind: &str, own: &[(&str, &str)]) -> Value {
        let all = self
            .tags
            .tags
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .chain(own.iter().copied());
        json!({ "ResourceType": kind, "Tag": all.map(|(key, value)| json!({ "Key": key, "Value": value })).collect::<Value>() })
    }

    /// Makes a resource of a `kind`, with its tags.
    async fn create(
        &self,
        action: &'static str,
        kind: &str,
        name: &str,
        mut parameters: Value,
    ) -> Outcome<Value> {
        let OwnerTags { id, environment, site, .. } = &self.tags;
        let shown =
            if ["instance", "volume"].contains(&kind) { name.into() } else { self.tags.name(name) };
        let own = self.tags(
            kind,
            &[
                (ID, id),
                (ENVIRONMENT, environment),
                (SITE, site.as_str()),
                (NAME, name),
                ("Name", &shown),
            ],
        );
        // An instance's own disk goes with it, so it is not one of ours to find.
        let root =
            (kind == "instance" && !self.tags.tags.is_empty()).then(|| self.tags("volume", &[]));
        parameters["TagSpecification"] = [own].into_iter().chain(root).collect();
        self.api.call(Call(action, parameters)).await
    }

    async fn delete(&self, action: &'static str, parameters: Value) -> Outcome<()> {
        remove(|| self.api.call(Call(action, parameters.clone()))).await
    }
}

/// From `/dev/sdf`, which is the first that EC2 recommends for data.
fn device_letter(nth: usize) -> char {
    ('f'..='z').nth(nth).unwrap_or('z')
}

#[async_trait]
impl Cloud for Ec2 {
    async fn describe(&self) -> Outcome<String> {
        Ok(format!("EC2 in {}, at {}", self.api.region, self.api.endpoint))
    }

    async fn offer(&self) -> Outcome<Offer> {
        self.gather().await
    }

    async fn images(&self, name: &str) -> Outcome<Vec<Image>> {
        let image = |it: &Value| Image {
            id: text(&it["imageId"]),
            least: Needs::default(),
            architecture: Some(text(&it["architecture"])).filter(|it| !it.is_empty()),
        };
        Ok(self.find_images(name).await?.iter().map(image).collect())
    }

    fn lag(&self) -> Duration {
        query::LAG
    }

    fn profile_of(&self, role: &str) -> Option<&str> {
        self.own_options.instance_profile.of(&[role]).map(String::as_str)
    }

    async fn quotas(&self) -> Outcome<Vec<Quota>> {
        self.read_quotas().await
    }

    /// Every instance has a group, so instances need not be listed.
    async fn namesakes(&self) -> Outcome<BTreeSet<String>> {
        let (named, mut ids) = (
            filtered(&[(&format!("tag:{ENVIRONMENT}"), &[&self.tags.environment])]),
            BTreeSet::new(),
        );
        for (action, key) in [
            ("DescribeVpcs", "vpcSet"),
            ("DescribeSecurityGroups", "securityGroupInfo"),
            ("DescribeVolumes", "volumeSet"),
            ("DescribeAddresses", "addressesSet"),
        ] {
            let found = self.api.list(Call(action, named.clone()), key).await?;
            let standing = found.iter().filter(|it| {
                tag(it, ENVIRONMENT) == self.tags.environment
                    && !text(&it["status"]).starts_with("delet")
            });
            ids.extend(standing.map(|it| tag(it, ID)));
        }
        Ok(ids)
    }

    async fn has_network(&self) -> Outcome<Option<bool>> {
        if self.site.existing.is_some() {
            Ok(None)
        } else {
            Ok(Some(!self.own_vpcs().await?.is_empty()))
        }
    }

    async fn ensure_network(&self, cidr: Ipv4Net) -> Outcome<()> {
        if self.site.existing.is_some() { Ok(()) } else { self.make_network(cidr).await }
    }

    async fn remove_network(&self) -> Outcome<()> {
        self.remove_placement_groups().await?;
        self.subnets_in_use.lock().await.clear();
        self.unmake_networks(None).await
    }

    /// Of two VPCs, the one in use has the subnets.
    async fn finish(&self) -> Outcome<()> {
        match self.subnets().await?.first().filter(|_| self.site.existing.is_none()) {
            Some(subnet) => self.unmake_networks(Some(&text(&subnet["vpcId"]))).await,
            None => Ok(()),
        }
    }

    async fn groups(&self, name: Option<&str>) -> Outcome<Vec<Group>> {
        self.list_groups(name).await
    }

    async fn create_group(&self, name: &str) -> Outcome<Group> {
        let OwnerTags { id, environment, .. } = &self.tags;
        // Names are unique in a VPC whatever their case, and an existing one has other environments.
        let own = format!(
            "{}-{:.8}",
            self.tags.name(name),
            ancor_compiler::name::Digest::of_parts([id, name]).as_str()
        );
        let group = json!({ "GroupName": own, "GroupDescription": format!("{name} of the ancor environment {environment}"), "VpcId": self.vpc().await? });
        let made = self.create("CreateSecurityGroup", "security-group", name, group).await?;
        Ok(Group { id: text(&made["groupId"]), name: name.into(), rules: Vec::new() })
    }

    async fn add_rules(&self, group: &Group, rules: &[Rule]) -> Outcome<()> {
        self.make_rules(group, rules).await
    }

    async fn remove_rules(&self, group: &Group, rules: &[&str]) -> Outcome<()> {
        self.delete(
            "RevokeSecurityGroupIngress",
            json!({ "GroupId": group.id, "SecurityGroupRuleId": rules }),
        )
        .await
    }

    async fn remove_group(&self, group: &Group) -> Outcome<()> {
        self.delete("DeleteSecurityGroup", json!({ "GroupId": group.id })).await
    }

    async fn servers(&self, name: Option<&str>) -> Outcome<Vec<Server>> {
        Ok(self
            .own("DescribeInstances", "reservationSet", name)
            .await?
            .iter()
            .filter_map(server_of)
            .collect())
    }

    async fn boot(&self, boot: &Boot<'_>) -> Outcome<()> {
        let image = self.find_images(boot.image).await?.swap_remove(0);
        let root = items(&image["blockDeviceMapping"])
            .iter()
            .find(|it| it["deviceName"] == image["rootDeviceName"]);
        let size = boot
            .disk
            .gibibytes()
            .max(root.and_then(|it| parsed(&it["ebs"]["volumeSize"])).unwrap_or(0));
        let subnet = self.subnet_for(boot).await?;
        let placement = match boot.kept_apart {
            Some((role, strictness)) => Some(self.placement_group(role, strictness).await?),
            None => None,
        };
        let profile = boot
            .profile
            .map(|it| json!({ if it.starts_with("arn:") { "Arn" } else { "Name" }: it }));
        let instance = json!({
            "ClientToken": boot.token, "ImageId": boot.image, "InstanceType": boot.flavor.name, "MinCount": 1, "MaxCount": 1,
            "UserData": BASE64_STANDARD.encode(boot.user_data),
            "IamInstanceProfile": profile, "Placement": { "GroupName": placement },
            // The metadata has the user data and the profile's credentials, so no forged request is to read it.
            "MetadataOptions": { "HttpTokens": "required", "HttpPutResponseHopLimit": 1 },
            "BlockDeviceMapping": [{
                "DeviceName": image["rootDeviceName"],
                "Ebs": {
                    "VolumeSize": size, "VolumeType": "gp3", "DeleteOnTermination": true,
                    "Encrypted": true, "KmsKeyId": self.own_options.kms_key,
                },
            }],
            "NetworkInterface": [{
                "DeviceIndex": 0, "SubnetId": subnet.id, "PrivateIpAddress": boot.address,
                "SecurityGroupId": boot.groups, "DeleteOnTermination": true,
                // An internet gateway lets only a public address out. Its group lets nobody in by that.
                "AssociatePublicIpAddress": subnet.is_public.then_some(true),
            }],
        });
        self.create("RunInstances", "instance", boot.name, instance).await.map(drop)
    }

    async fn why_gone(&self, name: &str, token: &str) -> Outcome<Option<String>> {
        let all = self.own("DescribeInstances", "reservationSet", Some(name)).await?;
        let gone = all
            .iter()
            .find(|it| it["clientToken"] == token && it["instanceState"]["name"] == "terminated");
        Ok(gone.and_then(|it| it["stateReason"]["message"].as_str()).map(String::from))
    }

    async fn set_groups(&self, server: &Server, groups: &BTreeSet<String>) -> Outcome<()> {
        self.api
            .call(Call(
                "ModifyInstanceAttribute",
                json!({ "InstanceId": server.id, "GroupId": groups }),
            ))
            .await
            .map(drop)
    }

    async fn start_server(&self, server: &Server) -> Outcome<()> {
        self.api.call(Call("StartInstances", json!({ "InstanceId": [server.id] }))).await.map(drop)
    }

    async fn delete_server(&self, server: &Server) -> Outcome<()> {
        self.delete("TerminateInstances", json!({ "InstanceId": [server.id] })).await
    }

    async fn disks(&self, name: Option<&str>) -> Outcome<Vec<Disk>> {
        let all = self.own("DescribeVolumes", "volumeSet", name).await?;
        Ok(all.iter().filter(|it| !text(&it["status"]).starts_with("delet")).map(disk_of).collect())
    }

    async fn create_disk(&self, name: &str, size: Size, zone: Option<&str>) -> Outcome<Disk> {
        let fresh = format!("{:032x}", rand::random::<u128>());
        let token = self.volume_tokens.lock().await.entry(name.into()).or_insert(fresh).clone();
        let volume = json!({
            "ClientToken": token, "AvailabilityZone": zone, "Size": size.gibibytes(), "VolumeType": "gp3",
            "Encrypted": true, "KmsKeyId": self.own_options.kms_key,
        });
        Ok(Disk {
            name: name.into(),
            ..disk_of(&self.create("CreateVolume", "volume", name, volume).await?)
        })
    }

    async fn grow_disk(&self, disk: &Disk, size: Size) -> Outcome<()> {
        match self
            .api
            .call(Call("ModifyVolume", json!({ "VolumeId": disk.id, "Size": size.gibibytes() })))
            .await
        {
            // An earlier try is under way.
            Err(Fault::Refused(why)) if why.contains("IncorrectModificationState") => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn attach(&self, server: &Server, disk: &Disk, nth: usize) -> Outcome<()> {
        let attachment = json!({ "InstanceId": server.id, "VolumeId": disk.id, "Device": format!("/dev/sd{}", device_letter(nth)) });
        self.api.call(Call("AttachVolume", attachment)).await.map(drop)
    }

    /// On Nitro its serial number is its id, and on Xen it has the letter that it was attached with.
    fn device_paths(&self, disk: &Disk, nth: usize) -> Vec<String> {
        let serial: String = disk.id.chars().filter(char::is_ascii_alphanumeric).collect();
        vec![format!("/dev/disk/by-id/*{serial}"), format!("/dev/xvd{}", device_letter(nth))]
    }

    async fn delete_disk(&self, disk: &Disk) -> Outcome<()> {
        self.volume_tokens.lock().await.remove(&disk.name);
        self.delete("DeleteVolume", json!({ "VolumeId": disk.id })).await
    }

    async fn addresses(&self) -> Outcome<Vec<Address>> {
        let all = self.own("DescribeAddresses", "addressesSet", None).await?;
        Ok(all.iter().filter_map(|it| address_of(it, tag(it, NAME).parse().ok())).collect())
    }

    async fn allocate(&self, planned: Ipv4Addr) -> Outcome<Address> {
        let made = self
            .create(
                "AllocateAddress",
                "elastic-ip",
                &planned.to_string(),
                json!({ "Domain": "vpc" }),
            )
            .await?;
        address_of(&made, Some(planned)).ok_or_else(|| Fault::Unsure("EC2 gave no address".into()))
    }

    async fn associate(&self, address: &Address, port: Option<&str>) -> Outcome<()> {
        match (port, &address.association) {
            (Some(instance), _) => {
                let association = json!({ "AllocationId": address.id, "InstanceId": instance, "AllowReassociation": true });
                self.api.call(Call("AssociateAddress", association)).await.map(drop)
            }
            (None, Some(id)) => {
                self.delete("DisassociateAddress", json!({ "AssociationId": id })).await
            }
            (None, None) => Ok(()),
        }
    }

    async fn release(&self, address: &Address) -> Outcome<()> {
        self.associate(address, None).await?;
        self.delete("ReleaseAddress", json!({ "AllocationId": address.id })).await
    }

    fn most_user_data(&self) -> usize {
        16 << 10
    }
}
