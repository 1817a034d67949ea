//! Reads `ancor.yaml`, which configures the sites, the store, the supervisor, notifications and
//! backups.

mod backups;
mod key;
mod notify;
mod supervisor;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ancor_compiler::name::SiteName;
use ancor_compiler::yaml::{self, Entry, Reader};
use ancor_sites::settings::Site;

use crate::source::confidential;
use crate::{Error, Result};
pub use backups::BackupConfig;
pub use key::Key;
pub(crate) use key::SEALED;
pub use notify::{Mail, Recipient, Route, Tls};
pub(crate) use notify::{Topic, is_loopback};
pub use supervisor::SupervisorConfig;

const KEYS: &[&str] = &[
    "default_site",
    "sites",
    "store",
    "lease",
    "secrets",
    "supervisor",
    "notify",
    "domains",
    "backups",
];

#[derive(Clone, Debug)]
pub struct Config {
    pub store: StoreKind,
    /// How long a lease in MongoDB outlasts a process that has died.
    pub lease: Duration,
    pub key: KeySource,
    /// How long an instance's certificate is valid.
    pub certificate_lifetime: Duration,
    pub default_site: Option<SiteName>,
    /// Always includes `local` and `docker`.
    pub sites: BTreeMap<SiteName, Site>,
    pub supervisor: SupervisorConfig,
    pub notify: Vec<Recipient>,
    /// The certname `NAME.DOMAIN` also identifies the instance `NAME`, for each of these domains.
    pub domains: Vec<String>,
    pub backups: Option<BackupConfig>,
}

#[derive(Clone, Debug)]
pub enum StoreKind {
    Sqlite,
    MongoDb { url: String },
}

#[derive(Clone, Debug)]
pub enum KeySource {
    /// A file in the home folder, which ancor creates along with the store's first secret.
    Home,
    File(PathBuf),
    Given(Key),
}

impl Default for Config {
    fn default() -> Self {
        let sites = [Site::local("local"), Site::docker("docker")];
        Self {
            store: StoreKind::Sqlite,
            lease: Duration::from_secs(30),
            key: KeySource::Home,
            certificate_lifetime: Duration::from_secs(30 * 86_400),
            default_site: None,
            sites: sites.map(|site| (site.name.clone(), site)).into(),
            supervisor: SupervisorConfig::default(),
            notify: Vec::new(),
            domains: Vec::new(),
            backups: None,
        }
    }
}

impl std::str::FromStr for StoreKind {
    /// The error does not quote the text, which may contain a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once("://") {
            Some(("mongodb" | "mongodb+srv", _)) => Ok(Self::MongoDb { url: text.into() }),
            _ if text == "sqlite" => Ok(Self::Sqlite),
            _ => Err("write `sqlite`, or a URL like mongodb://db1,db2,db3/ancor?replicaSet=rs0"),
        }
    }
}

impl Config {
    /// Loads the named file, or else `ancor.yaml` in the home folder, or else the defaults.
    pub fn find(home: &Path, named: Option<&Path>) -> Result<Self> {
        let default = Some(home.join("ancor.yaml")).filter(|path| path.exists());
        named.or(default.as_deref()).map_or(Ok(Config::default()), Config::load)
    }

    pub fn load(path: &Path) -> Result<Self> {
        Self::read(path).map_err(confidential::without_credentials)
    }

    fn read(path: &Path) -> Result<Self> {
        let source = crate::source::read_source(path)?;
        let document = yaml::parse(&source)?;
        let mut reader = Reader::new(&source);
        let root = Reader::root("ancor.yaml", &document);
        let fields = reader.fields(&root, "ancor.yaml", KEYS);

        let mut config = Config::default();
        let folder = path.parent().unwrap_or(Path::new("."));
        let entries = fields.get("sites").and_then(|it| reader.entries(it)).unwrap_or_default();
        let names: Vec<_> = entries.iter().map(|it| it.key).chain(["local", "docker"]).collect();
        for entry in &entries {
            if entry.key == SiteName::EXTERNAL {
                let message = "a site cannot be called `external`".into();
                let help = "ancor reserves that name for the members of external roles; rename it";
                reader.error("reserved-name", entry.key_span, message).with_help(help);
            }
            // A broken site still counts as declared, so that `default_site` is not blamed too.
            let site = ancor_sites::settings::read(&mut reader, entry, folder, &names)
                .unwrap_or(Site::local(entry.key));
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
        if let Some(entry) = fields.get("store") {
            match reader.text(entry).map(str::parse) {
                Some(Ok(store)) => config.store = store,
                Some(Err(help)) => {
                    let message = "this is not a store".into();
                    reader.error("unknown-store", entry.span(), message).with_help(help);
                }
                None => {}
            }
        }
        if let Some(entry) = fields.get("lease") {
            config.lease = reader.duration(entry, false).unwrap_or(config.lease);
            if !(2..=3600).contains(&config.lease.as_secs()) {
                let message = "a `lease` lasts from 2s to 1h".into();
                let help = "it should outlast an election in MongoDB; the default is 30s";
                reader.error("bad-duration", entry.span(), message).with_help(help);
            }
        }
        if let Some(entry) = fields.get("secrets") {
            let fields = reader.fields(entry, "`secrets`", &["key_file", "certificate_lifetime"]);
            if let Some(entry) = fields.get("certificate_lifetime") {
                let lifetime = reader.period(entry);
                config.certificate_lifetime = lifetime.unwrap_or(config.certificate_lifetime);
            }
            // A `key_file` that has lost its value must not fall back to another key.
            if fields.get("key_file").or(fields.blank("key_file")).is_some()
                || fields.get("certificate_lifetime").is_none()
            {
                let file = reader.required(entry, &fields, "key_file", "/etc/ancor/key");
                let path = file.and_then(|it| reader.text(it));
                config.key = KeySource::File(folder.join(path.unwrap_or_default()));
            }
        }
        if let Some(entry) = fields.get("supervisor") {
            config.supervisor = supervisor::read(&mut reader, entry);
        }
        for item in fields.get("notify").map(|it| reader.items(it)).unwrap_or_default() {
            config.notify.extend(notify::read(&mut reader, &item, folder));
        }
        for item in fields.get("domains").map(|it| reader.items(it)).unwrap_or_default() {
            config.domains.extend(read_domain(&mut reader, &item));
        }
        config.backups =
            fields.get("backups").and_then(|it| backups::read(&mut reader, it, folder));
        if reader.has_errors() { Err(Error::Invalid(reader.finish())) } else { Ok(config) }
    }

    pub fn site(&self, name: &str) -> Result<&Site> {
        let known = self.sites.keys().map(SiteName::as_str);
        self.sites.get(name).ok_or_else(|| Error::unknown("site", name, known))
    }

    pub(crate) fn is_cloud(&self, site: &SiteName) -> bool {
        self.sites.get(site).is_some_and(Site::is_cloud)
    }
}

fn read_domain<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<String> {
    // Puppet's certnames are in lower case.
    let domain = reader.text(entry)?.trim().trim_matches('.').to_ascii_lowercase();
    if !domain.split('.').all(confidential::is_name) {
        let help = "write each one out, like `[example.org, dc1.example.org]`";
        reader
            .error("bad-name", entry.span(), format!("`{domain}` cannot be a domain"))
            .with_help(help);
    }
    Some(domain)
}
