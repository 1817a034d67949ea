//! Reads one site of `ancor.yaml`: the keys that all providers share, and those of `docker`.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::name::SiteName;
use ancor_compiler::requirement::MAX_INSTANCES;
use ancor_compiler::yaml::{Entry, Fields, Reader};
use ipnet::Ipv4Net;

use super::values::{address, string, strings};
use super::{CloudKind, CloudSite, PoolSite, PuppetMaster, cloud, master, ssh};

#[derive(Clone, Debug)]
pub struct Site {
    pub name: SiteName,
    /// The range from which networks are allocated, or addresses if the network is `existing`.
    pub cidr: Option<Ipv4Net>,
    /// A network to use in place of a new one for each environment.
    pub existing: Option<String>,
    /// The maximum number of instances, over all the environments of this `ANCOR_HOME`.
    pub capacity: Option<u32>,
    /// The sites whose private addresses its instances can connect to.
    pub reaches: BTreeSet<SiteName>,
    /// The source address that other sites see on connections from this site.
    pub nat: Option<Ipv4Addr>,
    pub module_path: Vec<PathBuf>,
    pub puppet: Option<PuppetMaster>,
    pub kind: SiteKind,
}

#[derive(Clone, Debug)]
pub enum SiteKind {
    Local,
    Docker(DockerSite),
    Static(PoolSite),
    Cloud(Box<CloudSite>),
}

#[derive(Clone, Debug)]
pub struct DockerSite {
    pub internet: bool,
    /// An image to use unchanged. Without one, ancor builds an image.
    pub image: Option<String>,
    /// The image to build on. With `None`, ancor builds with mmdebstrap and contacts no registry.
    pub base_image: Option<String>,
    /// Whether to build with mmdebstrap if `base_image` is Debian 12 and cannot be pulled.
    pub mmdebstrap_fallback: bool,
    /// Whether new containers boot systemd.
    pub boots_systemd: bool,
}

const LOOPBACK: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8);
/// These private ranges overlap neither each other nor the defaults of Docker and Kubernetes.
const DOCKER_POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 208, 0, 0), 12);
const CLOUD_POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 64, 0, 0), 11);

const COMMON_KEYS: &[&str] = &["provider", "capacity", "reaches"];
const PUPPET_KEYS: &[&str] = &["module_path", "puppet"];
const CLOUD_KEYS: &[&str] = &[
    "cidr",
    "network",
    "ssh",
    "images",
    "flavors",
    "zones",
    "tags",
    "extra_rules",
    "anti_affinity",
];
const DOCKER_KEYS: &[&str] =
    &["cidr", "nat", "network", "internet", "image", "base_image", "mmdebstrap_fallback", "init"];
const OPENSTACK_KEYS: &[&str] = &["cloud", "region", "external_network", "dns", "volume_type"];
const EC2_KEYS: &[&str] =
    &["region", "profile", "endpoint", "instance_profile", "private_subnets", "kms_key"];
/// The keys that each provider accepts in addition to `COMMON_KEYS`.
const PROVIDERS: [(&str, &[&[&str]]); 5] = [
    ("local", &[&["cidr", "nat"]]),
    ("docker", &[PUPPET_KEYS, DOCKER_KEYS]),
    ("static", &[PUPPET_KEYS, &["nat", "ssh", "hosts", "share_hosts"]]),
    ("openstack", &[PUPPET_KEYS, CLOUD_KEYS, OPENSTACK_KEYS]),
    ("ec2", &[PUPPET_KEYS, CLOUD_KEYS, EC2_KEYS]),
];

impl Site {
    pub fn local(name: &str) -> Self {
        Self {
            name: name.into(),
            cidr: None,
            existing: None,
            capacity: None,
            reaches: BTreeSet::new(),
            nat: None,
            module_path: Vec::new(),
            puppet: None,
            kind: SiteKind::Local,
        }
    }

    pub fn docker(name: &str) -> Self {
        let base_image = Some("debian:12-slim".into());
        let docker = DockerSite {
            internet: true,
            image: None,
            base_image,
            mmdebstrap_fallback: true,
            boots_systemd: false,
        };
        Self { kind: SiteKind::Docker(docker), ..Self::local(name) }
    }

    pub fn provider(&self) -> &'static str {
        match &self.kind {
            SiteKind::Local => "local",
            SiteKind::Docker(_) => "docker",
            SiteKind::Static(_) => "static",
            SiteKind::Cloud(cloud) => match cloud.kind {
                CloudKind::OpenStack(_) => "openstack",
                CloudKind::Ec2(_) => "ec2",
            },
        }
    }

    /// Returns the range from which new networks are allocated.
    pub fn pool(&self) -> Ipv4Net {
        self.cidr.unwrap_or(match self.kind {
            SiteKind::Local => LOOPBACK,
            SiteKind::Docker(_) => DOCKER_POOL,
            SiteKind::Static(_) => Ipv4Net::default(),
            SiteKind::Cloud(_) => CLOUD_POOL,
        })
    }

    pub fn runs_puppet(&self) -> bool {
        !matches!(self.kind, SiteKind::Local)
    }

    pub fn is_cloud(&self) -> bool {
        matches!(self.kind, SiteKind::Cloud(_))
    }

    /// Whether its instances are all Debian 12, whatever `os` asks for.
    pub fn has_only_debian(&self) -> bool {
        matches!(&self.kind, SiteKind::Docker(docker) if docker.image.is_none())
    }
}

/// Reads one site. `names` lists all sites, and relative paths are resolved against `folder`.
pub fn read<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    folder: &Path,
    names: &[&str],
) -> Option<Site> {
    let keys_of = |groups: &[&[&'static str]]| [COMMON_KEYS, &groups.concat()].concat();
    let all: BTreeSet<_> = PROVIDERS.iter().flat_map(|it| keys_of(it.1)).collect();
    let fields = reader.fields(entry, "a site", &Vec::from_iter(all.iter().copied()));
    let provider = reader.required(entry, &fields, "provider", "docker")?;
    let (provider, own) =
        reader.word(provider, "unknown-provider", &PROVIDERS.map(|it| (it.0, it)))?;
    let other_keys = all.iter().filter(|key| !keys_of(own).contains(key));
    for unsupported in other_keys.filter_map(|key| fields.get(key)) {
        let others =
            PROVIDERS.iter().filter(|it| keys_of(it.1).contains(&unsupported.key)).map(|it| it.0);
        let article = if provider.starts_with(['e', 'o']) { "an" } else { "a" };
        let message = format!("{article} `{provider}` site has no `{}`", unsupported.key);
        let help = format!("this key is for `{}` sites", others.collect::<Vec<_>>().join("`, `"));
        reader.error("unknown-key", unsupported.key_span, message).with_help(help);
    }

    let mut site = Site::local(entry.key);
    let (is_ec2, mut subnets) = (provider == "ec2", Vec::new());
    if let Some(entry) = fields.get("network") {
        let keys: &[_] = if is_ec2 { &["existing", "subnets"] } else { &["existing"] };
        let fields = reader.fields(entry, "`network`", keys);
        let existing = reader.required(entry, &fields, "existing", "NAME");
        site.existing = existing.and_then(|it| string(reader, it));
        subnets = strings(reader, &fields, "subnets");
    }
    site.kind = match provider {
        "local" => SiteKind::Local,
        "docker" => SiteKind::Docker(read_docker(reader, &fields)),
        "static" => SiteKind::Static(ssh::read_pool(reader, entry, &fields, folder)),
        _ => SiteKind::Cloud(Box::new(cloud::read(reader, &fields, folder, is_ec2, subnets))),
    };
    if let Some(ssh) = fields.get("ssh").filter(|_| site.existing.is_none())
        && matches!(&site.kind, SiteKind::Cloud(cloud) if cloud.ssh.jump.is_some())
    {
        let message = "your `jump` host has no route to a network that ancor has yet to create";
        reader.error("missing-key", ssh.key_span, message.into()).with_help(
            "name the jump host's network under `network: { existing: }`, or remove `jump` so \
             that ancor creates a jump host",
        );
    }
    site.capacity =
        fields.get("capacity").and_then(|it| reader.integer(it, "bad-count", 0..=MAX_INSTANCES));
    site.module_path =
        strings(reader, &fields, "module_path").iter().map(|path| folder.join(path)).collect();
    site.puppet = fields.get("puppet").and_then(|it| master::read(reader, it, folder));
    read_routes(reader, &fields, names, &mut site);
    if let Some(entry) = fields.get("cidr") {
        let (is_local, longest) =
            (provider == "local", if site.is_cloud() && site.existing.is_none() { 24 } else { 28 });
        let cidr = reader.text(entry)?.parse::<Ipv4Net>().ok();
        let cidr = cidr.filter(|cidr| {
            (8..=longest).contains(&cidr.prefix_len()) && LOOPBACK.contains(cidr) == is_local
        });
        if cidr.is_none() {
            let example = if is_local { "within 127.0.0.0/8" } else { "such as 10.77.0.0/16" };
            reader
                .error("bad-cidr", entry.span(), "this `cidr` cannot be used".into())
                .with_help(format!("give an IPv4 range from /8 to /{longest}, {example}"));
        }
        site.cidr = Some(cidr?.trunc());
    }
    Some(site)
}

fn read_routes<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>, names: &[&str], site: &mut Site) {
    site.nat = fields.get("nat").and_then(|it| address(reader, it));
    let Some(reaches) = fields.get("reaches") else { return };
    for item in reader.items(reaches) {
        let Some(name) = reader.text(&item) else { continue };
        if !names.contains(&name) {
            reader
                .error("unknown-site", item.span(), format!("there is no site `{name}`"))
                .with_help(suggest(name, names.iter().copied()));
        }
        site.reaches.insert(name.into());
    }
    let is_behind_nat =
        matches!(site.kind, SiteKind::Local | SiteKind::Docker(_)) && site.existing.is_none();
    if is_behind_nat && fields.get("nat").is_none() && !site.reaches.is_empty() {
        let message = "other sites see this machine's address, and not its instances' addresses";
        let help = "add `nat:` with that address, so that their firewalls can admit it";
        reader.error("missing-key", reaches.key_span, message.into()).with_help(help);
    }
}

fn read_docker<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> DockerSite {
    let base = reader.string(fields, "base_image").unwrap_or("debian:12-slim".into());
    let init = fields.get("init");
    let boots_systemd =
        init.and_then(|it| reader.word(it, "unknown-init", &[("systemd", true), ("none", false)]));
    let mut is_on = |key| fields.get(key).and_then(|it| reader.boolean(it)).unwrap_or(true);
    DockerSite {
        internet: is_on("internet"),
        mmdebstrap_fallback: is_on("mmdebstrap_fallback"),
        boots_systemd: boots_systemd.unwrap_or(false),
        image: reader.string(fields, "image"),
        base_image: (base != "mmdebstrap").then_some(base),
    }
}
