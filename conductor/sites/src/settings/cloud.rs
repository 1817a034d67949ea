//! Reads the settings of `openstack` and `ec2` sites.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::path::Path;

use ancor_compiler::requirement::Protocol;
use ancor_compiler::yaml::{Entry, Fields, Reader};
use ipnet::Ipv4Net;

use super::values::{address, list, string, strings};
use super::{Ssh, ssh};

#[derive(Clone, Debug)]
pub struct CloudSite {
    pub kind: CloudKind,
    pub region: Option<String>,
    /// Maps an `os` to an image's name or id. An `os` that is not listed is used as the name or id.
    pub images: BTreeMap<String, String>,
    /// The flavors to choose from. An empty list allows all of them.
    pub flavors: Vec<String>,
    pub zones: Vec<String>,
    pub tags: BTreeMap<String, String>,
    pub ssh: Ssh,
    pub extra_rules: Vec<ExtraRule>,
    /// How strictly the instances of each role are kept on different hypervisors.
    pub anti_affinity: ByRole<Strictness>,
}

/// A setting for some roles. The key `*` stands for every other role.
#[derive(Clone, Debug)]
pub struct ByRole<T>(BTreeMap<String, T>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strictness {
    /// The cloud keeps the instances apart where it can.
    Soft,
    /// The cloud refuses an instance that it cannot keep apart.
    Hard,
}

/// Ports that are open to addresses outside the spec, such as a monitoring server.
#[derive(Clone, Debug)]
pub struct ExtraRule {
    pub protocol: Protocol,
    pub ports: RangeInclusive<u16>,
    pub from: Vec<Ipv4Net>,
    /// An empty list means every role.
    pub roles: Vec<String>,
}

impl<T> ByRole<T> {
    /// Returns the setting of the first of `roles` that has one, or else the setting for `*`.
    pub fn of(&self, roles: &[&str]) -> Option<&T> {
        roles.iter().chain(&["*"]).find_map(|role| self.0.get(*role))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Reads a mapping from roles to values, or a single value that applies to every role.
    fn read<'a>(
        reader: &mut Reader<'a>,
        entry: Option<&Entry<'a>>,
        value: impl Fn(&mut Reader<'a>, &Entry<'a>) -> Option<T>,
    ) -> Self {
        let entries = match entry {
            Some(entry) if entry.node.is_map() => reader.all_entries(entry).unwrap_or_default(),
            _ => Vec::from_iter(entry.map(|it| Entry { key: "*", ..*it })),
        };
        let key = entry.map_or("", |it| it.key);
        let read = |it: &Entry<'a>| Some((it.key.into(), value(reader, &Entry { key, ..*it })?));
        Self(entries.iter().filter_map(read).collect())
    }
}

#[derive(Clone, Debug)]
pub enum CloudKind {
    OpenStack(OpenStackSite),
    Ec2(Ec2Site),
}

#[derive(Clone, Debug)]
pub struct OpenStackSite {
    /// An entry of `clouds.yaml`.
    pub cloud: Option<String>,
    pub external_network: Option<String>,
    pub dns: Vec<Ipv4Addr>,
    /// Cinder's type for new volumes, such as an encrypted one.
    pub volume_type: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Ec2Site {
    pub profile: Option<String>,
    pub endpoint: Option<String>,
    /// The subnets to use in an existing VPC. An empty list allows all of them.
    pub subnets: Vec<String>,
    /// The name or ARN of the IAM instance profile that a role's instances get.
    pub instance_profile: ByRole<String>,
    /// Whether, in ancor's own VPC, roles that are not public use a NAT gateway.
    pub private_subnets: bool,
    /// The key that encrypts disks, in place of the account's default key.
    pub kms_key: Option<String>,
}

pub(super) fn read<'a>(
    reader: &mut Reader<'a>,
    fields: &Fields<'a>,
    folder: &Path,
    is_ec2: bool,
    subnets: Vec<String>,
) -> CloudSite {
    let kind = if is_ec2 {
        let [profile, endpoint, kms_key] =
            ["profile", "endpoint", "kms_key"].map(|key| reader.string(fields, key));
        let instance_profile = ByRole::read(reader, fields.get("instance_profile"), string);
        let private = fields.get("private_subnets").filter(|it| reader.boolean(it) == Some(true));
        if let Some(private) = private.filter(|_| fields.get("network").is_some()) {
            let message = "ancor creates no subnet in an existing VPC";
            let help = "remove `private_subnets`, and list yours under `network: { subnets: }`";
            reader.error("unknown-key", private.key_span, message.into()).with_help(help);
        }
        let private_subnets = private.is_some();
        let site =
            Ec2Site { profile, endpoint, subnets, instance_profile, private_subnets, kms_key };
        CloudKind::Ec2(site)
    } else {
        let [cloud, external_network, volume_type] =
            ["cloud", "external_network", "volume_type"].map(|key| reader.string(fields, key));
        let dns = list(reader, fields.get("dns"), address);
        CloudKind::OpenStack(OpenStackSite { cloud, external_network, dns, volume_type })
    };
    let images = fields.get("images").and_then(|it| reader.entries(it)).unwrap_or_default();
    let mut tags = BTreeMap::new();
    for entry in fields.get("tags").and_then(|it| reader.all_entries(it)).unwrap_or_default() {
        let Some(value) = reader.text(&entry) else { continue };
        let (key, both) = (entry.key, format!("{}={value}", entry.key));
        let help = match is_ec2 {
            _ if key.is_empty() || key.starts_with("ancor") => {
                Some("keys that start with `ancor` are ancor's own")
            }
            true if key == "Name" || key.starts_with("aws:") => {
                Some("`Name` and keys that start with `aws:` are reserved")
            }
            true => (key.chars().count() > 127 || value.chars().count() > 256)
                .then_some("EC2 allows 127 characters in a key, and 256 in a value"),
            false => (both.chars().count() > 60 || both.contains(['/', ','])).then_some(
                "OpenStack stores a tag as KEY=VALUE, of at most 60 characters with no `/` or `,`",
            ),
        };
        if let Some(help) = help {
            let message = format!("`{key}` cannot be used as a tag");
            reader.error("bad-tag", entry.key_span, message).with_help(help);
        }
        tags.insert(key.into(), value.into());
    }
    let levels = [("soft", Strictness::Soft), ("hard", Strictness::Hard)];
    CloudSite {
        extra_rules: list(reader, fields.get("extra_rules"), read_rule),
        anti_affinity: ByRole::read(reader, fields.get("anti_affinity"), |reader, it| {
            reader.word(it, "unknown-affinity", &levels)
        }),
        kind,
        region: reader.string(fields, "region"),
        images: images.iter().filter_map(|it| Some((it.key.into(), string(reader, it)?))).collect(),
        flavors: strings(reader, fields, "flavors"),
        zones: strings(reader, fields, "zones"),
        tags,
        ssh: ssh::read(reader, fields, folder, true),
    }
}

fn read_rule<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<ExtraRule> {
    let fields = reader.fields(entry, "a rule", &["protocol", "ports", "from", "roles"]);
    let protocols = [("tcp", Protocol::Tcp), ("udp", Protocol::Udp)];
    let protocol = fields.get("protocol").map(|it| reader.word(it, "unknown-protocol", &protocols));
    let ports =
        reader.required(entry, &fields, "ports", "9100").and_then(|it| read_ports(reader, it));
    let from = reader.required(entry, &fields, "from", "[10.0.0.0/8]")?;
    let from = list(reader, Some(from), read_range);
    let roles = strings(reader, &fields, "roles");
    if let Some(empty) = fields.get("roles").or(fields.blank("roles")).filter(|_| roles.is_empty())
    {
        reader.error("missing-key", empty.key_span, "`roles` lists no role".into()).with_help(
            "list some, or remove the rule. Without `roles`, the rule applies to every role",
        );
    }
    let protocol = protocol.unwrap_or(Some(Protocol::Tcp))?;
    Some(ExtraRule { protocol, ports: ports?, from, roles })
}

fn read_ports<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<RangeInclusive<u16>> {
    let text = reader.text(entry)?;
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = first.trim().parse().ok().zip(last.trim().parse().ok());
    let ports = ports.filter(|&(first, last)| 0 < first && first <= last);
    if ports.is_none() {
        let help = "write one port like `9100`, or a range like `9100-9110`";
        reader.error("bad-port", entry.span(), format!("`ports` cannot be {text}")).with_help(help);
    }
    ports.map(|(first, last)| first..=last)
}

fn read_range<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<Ipv4Net> {
    let text = reader.text(entry)?.trim();
    let range = text.parse().ok().or(text.parse::<Ipv4Addr>().ok().map(Ipv4Net::from));
    let range = range.filter(|it| *it == it.trunc());
    if range.is_none() {
        reader.error("bad-address", entry.span(), format!("`from` cannot be {text}")).with_help(
            "write one address like `10.0.0.5`, or a range from its start like `10.0.0.0/8`",
        );
    }
    range
}
