//! Implements [`Cloud`] with EC2's Query API.

mod affinity;
mod capabilities;
mod credentials;
mod error;
mod nat;
mod network;
mod query;
mod read;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::time::Duration;

use ancor_compiler::name::Digest;
use ancor_compiler::requirement::{Needs, Size};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::Ipv4Net;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use crate::cloud::json::{items, parsed, text};
use crate::cloud::{
    Address, BootRequest, Capabilities, Cloud, Disk, Fault, Group, Image, Outcome, OwnerTags,
    Quota, Rule, Server, remove,
};
use crate::error::Result;
use crate::settings::{CloudSite, Ec2Site, Site};
use error::Ec2Error;
use network::{Subnet, ignore_conflict};
use query::{Action, Api};
use read::{address_of, disk_of, rule_of, server_of, tag};

/// The keys of the owner tags, and of the tag that holds a resource's name.
const ID: &str = "ancor:environment-id";
const ENVIRONMENT: &str = "ancor:environment";
const SITE: &str = "ancor:site";
const NAME: &str = "ancor:name";

pub(super) struct Ec2 {
    api: Api,
    site: Site,
    options: CloudSite,
    own_options: Ec2Site,
    owner: OwnerTags,
    vpc: OnceCell<String>,
    /// The subnets in which servers have been booted. A listing may lack a newly created subnet.
    subnets_in_use: Mutex<Vec<Subnet>>,
    /// The names of the placement groups that are known to exist.
    placement_groups: Mutex<BTreeSet<String>>,
    /// The idempotency token of each volume that is being created, so that a retry adds no volume.
    volume_tokens: Mutex<HashMap<String, String>>,
}

impl Ec2 {
    pub fn new(site: &Site, options: &CloudSite, own: &Ec2Site, owner: OwnerTags) -> Result<Self> {
        Ok(Self {
            api: Api::new(options, own)?,
            site: site.clone(),
            options: options.clone(),
            own_options: own.clone(),
            owner,
            vpc: OnceCell::new(),
            subnets_in_use: Mutex::default(),
            placement_groups: Mutex::default(),
            volume_tokens: Mutex::default(),
        })
    }

    /// Lists the environment's resources of one kind, in a stable order.
    async fn owned(&self, action: Action, key: &str, name: Option<&str>) -> Outcome<Vec<Value>> {
        let [by_id, by_name] = [ID, NAME].map(|it| format!("tag:{it}"));
        let filters = [(&*by_id, &[&*self.owner.id][..]), (&*by_name, name.as_slice())];
        let count = if name.is_some() { 2 } else { 1 };
        let mut found = self.api.list(action, key, &filters[..count]).await?;
        if key == "reservationSet" {
            found = found.iter().flat_map(|it| items(&it["instancesSet"])).cloned().collect();
        }
        found.retain(|it| {
            tag(it, ID) == self.owner.id
                && tag(it, SITE) == self.owner.site.as_str()
                && name.is_none_or(|name| tag(it, NAME) == name)
        });
        found.sort_by_key(|it| {
            ["createTime", "launchTime", "allocationId", "internetGatewayId", "vpcId"]
                .map(|key| text(&it[key]))
        });
        Ok(found)
    }

    async fn find(&self, action: Action, key: &str, name: &str) -> Outcome<Option<Value>> {
        Ok(self.owned(action, key, Some(name)).await?.into_iter().next())
    }

    fn tag_specification(&self, kind: &str, extra: &[(&str, &str)]) -> Value {
        let configured = self.owner.tags.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let all = configured.chain(extra.iter().copied());
        let tags: Value = all.map(|(key, value)| json!({ "Key": key, "Value": value })).collect();
        json!({ "ResourceType": kind, "Tag": tags })
    }

    /// Creates a resource of the given `kind`, with the owner tags.
    async fn create(
        &self,
        action: Action,
        kind: &str,
        name: &str,
        mut parameters: Value,
    ) -> Outcome<Value> {
        let OwnerTags { id, environment, site, .. } = &self.owner;
        let shown = if ["instance", "volume"].contains(&kind) {
            name.into()
        } else {
            self.owner.name(name)
        };
        let ownership = [(ID, id.as_str()), (ENVIRONMENT, environment), (SITE, site.as_str())];
        let names = [(NAME, name), ("Name", &shown)];
        let own = self.tag_specification(kind, &[&ownership[..], &names].concat());
        // The root volume is deleted with its instance, so it gets only the operator's tags.
        let tags_root = kind == "instance" && !self.owner.tags.is_empty();
        let root = tags_root.then(|| self.tag_specification("volume", &[]));
        parameters["TagSpecification"] = [own].into_iter().chain(root).collect();
        self.api.call(action, &parameters).await
    }

    async fn delete(&self, action: Action, parameters: Value) -> Outcome<()> {
        remove(|| self.api.call(action, &parameters)).await
    }
}

/// Device names start at `/dev/sdf`, the first that EC2 recommends for data volumes.
fn device_letter(nth: usize) -> char {
    ('f'..='z').nth(nth).unwrap_or('z')
}

fn is_deleted(resource: &Value) -> bool {
    resource["status"] == "deleting" || resource["status"] == "deleted"
}

#[async_trait]
impl Cloud for Ec2 {
    async fn describe(&self) -> Outcome<String> {
        Ok(format!("EC2 in {}, at {}", self.api.region, self.api.endpoint))
    }

    async fn capabilities(&self) -> Outcome<Capabilities> {
        self.read_capabilities().await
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
    async fn ids_with_same_name(&self) -> Outcome<BTreeSet<String>> {
        let (filter, environment) = (format!("tag:{ENVIRONMENT}"), self.owner.environment.as_str());
        let mut ids = BTreeSet::new();
        for (action, key) in [
            ("DescribeVpcs", "vpcSet"),
            ("DescribeSecurityGroups", "securityGroupInfo"),
            ("DescribeVolumes", "volumeSet"),
            ("DescribeAddresses", "addressesSet"),
        ] {
            let mut found = self.api.list(action, key, &[(&filter, &[environment])]).await?;
            found.retain(|it| tag(it, ENVIRONMENT) == environment && !is_deleted(it));
            ids.extend(found.iter().map(|it| tag(it, ID)));
        }
        Ok(ids)
    }

    async fn has_network(&self) -> Outcome<Option<bool>> {
        match self.site.existing {
            Some(_) => Ok(None),
            None => Ok(Some(!self.own_vpcs().await?.is_empty())),
        }
    }

    async fn ensure_network(&self, cidr: Ipv4Net) -> Outcome<()> {
        if self.site.existing.is_some() { Ok(()) } else { self.create_network(cidr).await }
    }

    async fn remove_network(&self) -> Outcome<()> {
        self.remove_placement_groups().await?;
        self.subnets_in_use.lock().await.clear();
        self.delete_networks(None).await
    }

    /// Removes a duplicate VPC. The VPC in use is the one that has subnets.
    async fn finish(&self) -> Outcome<()> {
        match self.subnets().await?.first().filter(|_| self.site.existing.is_none()) {
            Some(subnet) => self.delete_networks(Some(&text(&subnet["vpcId"]))).await,
            None => Ok(()),
        }
    }

    async fn groups(&self, name: Option<&str>) -> Outcome<Vec<Group>> {
        let listed = self.owned("DescribeSecurityGroups", "securityGroupInfo", name).await?;
        let group = |it: &Value| {
            let id = text(&it["groupId"]);
            (id.clone(), Group { id, name: tag(it, NAME), rules: Vec::new() })
        };
        let mut groups: BTreeMap<_, _> = listed.iter().map(group).collect();
        // A filter accepts at most 200 values.
        for ids in groups.keys().cloned().collect::<Vec<_>>().chunks(200) {
            let ids: Vec<_> = ids.iter().map(String::as_str).collect();
            let (action, key) = ("DescribeSecurityGroupRules", "securityGroupRuleSet");
            let rules = self.api.list(action, key, &[("group-id", &ids)]).await?;
            for rule in rules.iter().filter(|it| it["isEgress"] != "true") {
                if let Some(group) = groups.get_mut(&text(&rule["groupId"])) {
                    group.rules.push((rule_of(rule), text(&rule["securityGroupRuleId"])));
                }
            }
        }
        Ok(groups.into_values().collect())
    }

    async fn create_group(&self, name: &str) -> Outcome<Group> {
        let OwnerTags { id, environment, .. } = &self.owner;
        // The digest makes the name unique. EC2 ignores case in group names, and other environments
        // may share an existing VPC.
        let digest = Digest::of_parts([id, name]);
        let group = json!({
            "GroupName": format!("{}-{:.8}", self.owner.name(name), digest.as_str()),
            "GroupDescription": format!("{name} of the ancor environment {environment}"),
            "VpcId": self.vpc().await?,
        });
        let created = self.create("CreateSecurityGroup", "security-group", name, group).await?;
        Ok(Group { id: text(&created["groupId"]), name: name.into(), rules: Vec::new() })
    }

    /// EC2 rejects the whole request if one rule exists already. Each rule is then sent separately.
    async fn add_rules(&self, group: &Group, rules: &[Rule]) -> Outcome<()> {
        let permission_of = |Rule { protocol, from, to, source }: &Rule| {
            let ranges = json!([{ "CidrIp": source }]);
            json!({ "IpProtocol": protocol, "FromPort": from, "ToPort": to, "IpRanges": ranges })
        };
        let authorize = async |rules: &[Rule]| {
            let permissions: Value = rules.iter().map(permission_of).collect();
            let parameters = json!({ "GroupId": group.id, "IpPermissions": permissions });
            self.api.call("AuthorizeSecurityGroupIngress", &parameters).await
        };
        match authorize(rules).await {
            Err(Fault::Conflict(_)) => {}
            outcome => return outcome.map(drop),
        }
        for rule in rules.chunks(1) {
            ignore_conflict(authorize(rule).await)?;
        }
        Ok(())
    }

    async fn remove_rules(&self, group: &Group, ids: &[&str]) -> Outcome<()> {
        let rules = json!({ "GroupId": group.id, "SecurityGroupRuleId": ids });
        self.delete("RevokeSecurityGroupIngress", rules).await
    }

    async fn remove_group(&self, group: &Group) -> Outcome<()> {
        self.delete("DeleteSecurityGroup", json!({ "GroupId": group.id })).await
    }

    async fn servers(&self, name: Option<&str>) -> Outcome<Vec<Server>> {
        let instances = self.owned("DescribeInstances", "reservationSet", name).await?;
        Ok(instances.iter().filter_map(server_of).collect())
    }

    async fn boot(&self, boot: &BootRequest<'_>) -> Outcome<()> {
        let (spec, image) = (boot.spec, self.find_images(boot.image).await?.swap_remove(0));
        let devices = items(&image["blockDeviceMapping"]);
        let root = devices.iter().find(|it| it["deviceName"] == image["rootDeviceName"]);
        let image_size = root.and_then(|it| parsed(&it["ebs"]["volumeSize"]));
        let size = boot.disk.gibibytes().max(image_size.unwrap_or(0));
        let subnet = self.subnet_for(spec).await?;
        let placement = match spec.anti_affinity {
            Some((role, strictness)) => Some(self.placement_group(role, strictness).await?),
            None => None,
        };
        let key = |profile: &str| if profile.starts_with("arn:") { "Arn" } else { "Name" };
        let profile = spec.profile.map(|it| json!({ key(it): it }));
        let instance = json!({
            "ClientToken": boot.token, "ImageId": boot.image, "InstanceType": boot.flavor.name,
            "MinCount": 1, "MaxCount": 1,
            "UserData": BASE64_STANDARD.encode(spec.user_data),
            "IamInstanceProfile": profile, "Placement": { "GroupName": placement },
            // The metadata holds the user data and credentials, so guard it from forged requests.
            "MetadataOptions": { "HttpTokens": "required", "HttpPutResponseHopLimit": 1 },
            "BlockDeviceMapping": [{
                "DeviceName": image["rootDeviceName"],
                "Ebs": {
                    "VolumeSize": size, "VolumeType": "gp3", "DeleteOnTermination": true,
                    "Encrypted": true, "KmsKeyId": self.own_options.kms_key,
                },
            }],
            "NetworkInterface": [{
                "DeviceIndex": 0, "SubnetId": subnet.id, "PrivateIpAddress": spec.address,
                "SecurityGroupId": spec.groups, "DeleteOnTermination": true,
                // An internet gateway forwards only traffic from a public address. The security
                // group still blocks inbound connections.
                "AssociatePublicIpAddress": subnet.is_public.then_some(true),
            }],
        });
        self.create("RunInstances", "instance", spec.name, instance).await.map(drop)
    }

    async fn termination_reason(&self, name: &str, token: &str) -> Outcome<Option<String>> {
        let all = self.owned("DescribeInstances", "reservationSet", Some(name)).await?;
        let mut terminated = all.iter().filter(|it| it["instanceState"]["name"] == "terminated");
        let gone = terminated.find(|it| it["clientToken"] == token);
        Ok(gone.and_then(|it| it["stateReason"]["message"].as_str()).map(String::from))
    }

    async fn set_groups(&self, server: &Server, groups: &BTreeSet<String>) -> Outcome<()> {
        let attribute = json!({ "InstanceId": server.id, "GroupId": groups });
        self.api.call("ModifyInstanceAttribute", &attribute).await.map(drop)
    }

    async fn start_server(&self, server: &Server) -> Outcome<()> {
        self.api.call("StartInstances", &json!({ "InstanceId": [server.id] })).await.map(drop)
    }

    async fn delete_server(&self, server: &Server) -> Outcome<()> {
        self.delete("TerminateInstances", json!({ "InstanceId": [server.id] })).await
    }

    async fn disks(&self, name: Option<&str>) -> Outcome<Vec<Disk>> {
        let all = self.owned("DescribeVolumes", "volumeSet", name).await?;
        Ok(all.iter().filter(|it| !is_deleted(it)).map(disk_of).collect())
    }

    async fn create_disk(&self, name: &str, size: Size, zone: Option<&str>) -> Outcome<Disk> {
        let fresh = format!("{:032x}", rand::random::<u128>());
        let token = self.volume_tokens.lock().await.entry(name.into()).or_insert(fresh).clone();
        let volume = json!({
            "ClientToken": token, "AvailabilityZone": zone, "Size": size.gibibytes(),
            "VolumeType": "gp3", "Encrypted": true, "KmsKeyId": self.own_options.kms_key,
        });
        let created = self.create("CreateVolume", "volume", name, volume).await?;
        Ok(Disk { name: name.into(), ..disk_of(&created) })
    }

    async fn grow_disk(&self, disk: &Disk, size: Size) -> Outcome<()> {
        let volume = json!({ "VolumeId": disk.id, "Size": size.gibibytes() });
        match self.api.call("ModifyVolume", &volume).await {
            // An earlier try is still in progress.
            Err(Fault::Refused(why)) if why.contains("IncorrectModificationState") => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn attach(&self, server: &Server, disk: &Disk, nth: usize) -> Outcome<()> {
        let device = format!("/dev/sd{}", device_letter(nth));
        let attachment = json!({ "InstanceId": server.id, "VolumeId": disk.id, "Device": device });
        self.api.call("AttachVolume", &attachment).await.map(drop)
    }

    /// On Nitro a disk's serial number is its id. On Xen it keeps the letter of its attachment.
    fn device_paths(&self, disk: &Disk, nth: usize) -> Vec<String> {
        let serial: String = disk.id.chars().filter(char::is_ascii_alphanumeric).collect();
        vec![format!("/dev/disk/by-id/*{serial}"), format!("/dev/xvd{}", device_letter(nth))]
    }

    async fn delete_disk(&self, disk: &Disk) -> Outcome<()> {
        self.volume_tokens.lock().await.remove(&disk.name);
        self.delete("DeleteVolume", json!({ "VolumeId": disk.id })).await
    }

    async fn addresses(&self) -> Outcome<Vec<Address>> {
        let all = self.owned("DescribeAddresses", "addressesSet", None).await?;
        Ok(all.iter().filter_map(|it| address_of(it, tag(it, NAME).parse().ok())).collect())
    }

    async fn allocate(&self, planned: Ipv4Addr) -> Outcome<Address> {
        let (name, domain) = (planned.to_string(), json!({ "Domain": "vpc" }));
        let created = self.create("AllocateAddress", "elastic-ip", &name, domain).await?;
        Ok(address_of(&created, Some(planned)).ok_or(Ec2Error::NoAddress)?)
    }

    async fn associate(&self, address: &Address, port: Option<&str>) -> Outcome<()> {
        match (port, &address.association) {
            (Some(instance), _) => {
                let association = json!({
                    "AllocationId": address.id, "InstanceId": instance, "AllowReassociation": true,
                });
                self.api.call("AssociateAddress", &association).await.map(drop)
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

    fn max_user_data(&self) -> usize {
        16 << 10
    }
}
