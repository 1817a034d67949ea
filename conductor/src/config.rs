//! `ancor.yaml`: where things run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::name::SiteName;
use ancor_compiler::requirement::MAX_INSTANCES;
use ancor_compiler::yaml::{self, Entry, Fields, Reader};
use ipnet::Ipv4Net;

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct Config {
    pub default_site: Option<SiteName>,
    /// Always has `local` and `docker`.
    pub sites: BTreeMap<SiteName, Site>,
}

#[derive(Clone, Debug)]
pub struct Site {
    pub name: SiteName,
    /// Where its environments' networks are taken from.
    pub cidr: Ipv4Net,
    /// The most instances that it may have, in all the environments of this home.
    pub capacity: Option<u32>,
    pub module_path: Vec<PathBuf>,
    pub kind: SiteKind,
}

#[derive(Clone, Debug)]
pub enum SiteKind {
    Local,
    Docker(DockerSite),
}

#[derive(Clone, Debug)]
pub struct DockerSite {
    pub internet: bool,
    /// Used as it is. Without one, an image is built.
    pub image: Option<String>,
    /// What to build on. `None` builds with mmdebstrap, and asks no registry.
    pub base_image: Option<String>,
}

const LOOPBACK: Ipv4Net = Ipv4Net::new_assert(std::net::Ipv4Addr::new(127, 0, 0, 0), 8);
/// Private, and clear of the ranges that Docker and Kubernetes use by default.
const DOCKER_POOL: Ipv4Net = Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 208, 0, 0), 12);

impl Default for Config {
    fn default() -> Self {
        let sites = [Site::local("local"), Site::docker("docker")];
        Self { default_site: None, sites: sites.map(|site| (site.name.clone(), site)).into() }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let source = crate::source::read_source(path)?;
        let document = yaml::parse(&source)?;
        let mut reader = Reader::new(&source);
        let root = Reader::root("ancor.yaml", &document);
        let fields = reader.fields(&root, "ancor.yaml", &["default_site", "sites"]);

        let mut config = Config::default();
        let folder = path.parent().unwrap_or(Path::new("."));
        for entry in fields.get("sites").and_then(|it| reader.entries(it)).unwrap_or_default() {
            // A broken site still counts as declared, so that `default_site` is not blamed too.
            let site = read_site(&mut reader, &entry, folder).unwrap_or(Site::local(entry.key));
            config.sites.insert(site.name.clone(), site);
        }
        if let Some(entry) = fields.get("default_site")
            && let Some(name) = reader.text(entry)
        {
            if let Err(error) = config.site(name) {
                reader.error("unknown-site", entry.span(), error.to_string());
            }
            config.default_site = Some(name.into());
        }
        if reader.has_errors() { Err(Error::Invalid(reader.finish())) } else { Ok(config) }
    }

    pub fn site(&self, name: &str) -> Result<&Site> {
        self.sites.get(name).ok_or_else(|| Error::NotFound {
            kind: "site",
            name: name.into(),
            help: suggest(name, self.sites.keys().map(SiteName::as_str)),
        })
    }
}

impl Site {
    fn local(name: &str) -> Self {
        Self {
            name: name.into(),
            cidr: LOOPBACK,
            capacity: None,
            module_path: Vec::new(),
            kind: SiteKind::Local,
        }
    }

    fn docker(name: &str) -> Self {
        let base_image = Some("debian:12-slim".into());
        let kind = SiteKind::Docker(DockerSite { internet: true, image: None, base_image });
        Self { cidr: DOCKER_POOL, kind, ..Self::local(name) }
    }

    pub fn provider(&self) -> &'static str {
        match self.kind {
            SiteKind::Local => "local",
            SiteKind::Docker(_) => "docker",
        }
    }

    pub fn runs_puppet(&self) -> bool {
        !matches!(self.kind, SiteKind::Local)
    }
}

fn read_site<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>, folder: &Path) -> Option<Site> {
    const DOCKER_ONLY: [&str; 4] = ["internet", "image", "base_image", "module_path"];
    let fields = reader.fields(
        entry,
        "a site",
        &[&["provider", "cidr", "capacity"], &DOCKER_ONLY[..]].concat(),
    );
    let provider = reader.required(entry, &fields, "provider", "docker")?;
    let is_local =
        reader.word(provider, "unknown-provider", &[("local", true), ("docker", false)])?;
    let mut site = if is_local { Site::local(entry.key) } else { Site::docker(entry.key) };

    match &mut site.kind {
        SiteKind::Docker(docker) => read_docker(reader, &fields, docker),
        SiteKind::Local => {
            for unfit in DOCKER_ONLY.iter().filter_map(|key| fields.get(key)) {
                let message = format!("a `local` site has no `{}`", unfit.key);
                reader
                    .error("unknown-key", unfit.key_span, message)
                    .with_help("it is for `docker`");
            }
        }
    }
    site.capacity =
        fields.get("capacity").and_then(|it| reader.integer(it, "bad-count", 0..=MAX_INSTANCES));
    for item in fields.get("module_path").map(|it| reader.items(it)).unwrap_or_default() {
        site.module_path.extend(reader.text(&item).map(|path| folder.join(path)));
    }
    if let Some(entry) = fields.get("cidr") {
        let cidr = reader.text(entry)?.parse::<Ipv4Net>().ok().filter(|cidr| {
            (8..=28).contains(&cidr.prefix_len()) && LOOPBACK.contains(cidr) == is_local
        });
        if cidr.is_none() {
            let example = if is_local { "within 127.0.0.0/8" } else { "such as 10.77.0.0/16" };
            reader
                .error("bad-cidr", entry.span(), "this `cidr` cannot be used".into())
                .with_help(format!("give an IPv4 range from /8 to /28, {example}"));
        }
        site.cidr = cidr?.trunc();
    }
    Some(site)
}

fn read_docker<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>, docker: &mut DockerSite) {
    docker.internet = fields.get("internet").and_then(|it| reader.boolean(it)).unwrap_or(true);
    docker.image = reader.string(fields, "image");
    if let Some(base) = reader.string(fields, "base_image") {
        docker.base_image = (base != "mmdebstrap").then_some(base);
    }
}
