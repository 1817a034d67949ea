//! Finds credentials in `clouds.yaml` or in `OS_` variables, as OpenStack's own clients do.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::yaml::{self, Entry, Reader};
use serde_json::{Value, json};

use super::OpenStackError;
use crate::error::{Error, Result};
use crate::host::variable;

/// The settings of one cloud. The keys under `auth` are merged with the entry's other keys.
pub(super) struct Settings {
    values: BTreeMap<String, String>,
    /// Where the settings came from, for error messages.
    pub origin: String,
}

impl Settings {
    pub fn find(cloud: Option<&str>) -> Result<Self> {
        let Some(cloud) = cloud.map(String::from).or_else(|| variable("OS_CLOUD")) else {
            let setting = |(name, value): (OsString, OsString)| {
                let key = name.to_str()?.strip_prefix("OS_")?.to_lowercase();
                Some((key, value.into_string().ok()?))
            };
            let origin = "the OS_ variables, since the site names no `cloud`".into();
            return Ok(Self { values: std::env::vars_os().filter_map(setting).collect(), origin });
        };
        let default = || Some(std::env::home_dir()?.join(".config"));
        let config = variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(default);
        let config = config.map(|it| it.join("openstack"));
        let folders = [Some(".".into()), config, Some("/etc/openstack".into())];
        let locate = |name: &str, named: &str| {
            let files = |it: &PathBuf| ["yaml", "yml"].map(|end| it.join(format!("{name}.{end}")));
            let usual = folders.iter().flatten().flat_map(files);
            variable(named).map(PathBuf::from).into_iter().chain(usual).find(|path| path.is_file())
        };
        let Some(path) = locate("clouds", "OS_CLIENT_CONFIG_FILE") else {
            return Err(OpenStackError::NoCloudsFile { cloud }.into());
        };
        let mut clouds = read(&path)?;
        let Some(mut values) = clouds.remove(&cloud) else {
            let suggestion = suggest(&cloud, clouds.keys().map(String::as_str));
            return Err(OpenStackError::UnknownCloud { path, cloud, suggestion }.into());
        };
        if let Some(secure) = locate("secure", "OS_CLIENT_SECURE_FILE") {
            values.extend(read(&secure)?.remove(&cloud).unwrap_or_default());
        }
        // The file that a dashboard offers has no password.
        if let Some(password) = variable("OS_PASSWORD") {
            values.entry("password".into()).or_insert(password);
        }
        Ok(Self { values, origin: format!("the cloud `{cloud}` in {}", path.display()) })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str).filter(|it| !it.is_empty())
    }

    pub fn require(&self, key: &'static str) -> Result<&str> {
        let missing = || OpenStackError::MissingSetting { key, origin: self.origin.clone() };
        Ok(self.get(key).ok_or_else(missing)?)
    }

    pub fn token_request(&self) -> Result<Value> {
        let domain = |of: &str| {
            let keys = [(format!("{of}_domain_id"), "id"), (format!("{of}_domain_name"), "name")];
            let shared = [("domain_id", "id"), ("domain_name", "name"), ("default_domain", "id")]
                .map(|it| (it.0.into(), it.1));
            let mut keys = keys.into_iter().chain(shared);
            let found = keys.find_map(|(key, field)| Some(json!({ field: self.get(&key)? })));
            found.unwrap_or(json!({ "id": "default" }))
        };
        let user = || -> Result<Value> {
            Ok(match self.get("user_id") {
                Some(id) => json!({ "id": id }),
                None => json!({ "name": self.require("username")?, "domain": domain("user") }),
            })
        };
        let kind = self.get("auth_type").unwrap_or_default();
        if kind.contains("applicationcredential")
            || self.get("application_credential_secret").is_some()
        {
            let secret = self.require("application_credential_secret")?;
            let has_id = self.get("application_credential_id").is_some();
            let credential = match self.get("application_credential_name") {
                Some(name) if !has_id => json!({ "name": name, "secret": secret, "user": user()? }),
                _ => json!({ "id": self.require("application_credential_id")?, "secret": secret }),
            };
            let method = "application_credential";
            return Ok(
                json!({ "auth": { "identity": { "methods": [method], method: credential } } }),
            );
        }
        if !["", "password", "v3password"].contains(&kind) {
            return Err(OpenStackError::UnsupportedAuthType { kind: kind.into() }.into());
        }
        let mut user = user()?;
        user["password"] = self.require("password")?.into();
        let project =
            match (self.get("project_id").or(self.get("tenant_id")), self.get("tenant_name")) {
                (Some(id), _) => json!({ "id": id }),
                (None, Some(name)) => json!({ "name": name, "domain": domain("project") }),
                _ => json!({ "name": self.require("project_name")?, "domain": domain("project") }),
            };
        let identity = json!({ "methods": ["password"], "password": { "user": user } });
        Ok(json!({ "auth": { "identity": identity, "scope": { "project": project } } }))
    }
}

/// Reads the settings of each cloud in a file. No error quotes the file, which contains passwords.
fn read(path: &Path) -> Result<BTreeMap<String, BTreeMap<String, String>>> {
    let bytes =
        std::fs::read(path).map_err(|cause| Error::Site(Error::io("read", path)(cause).into()))?;
    let source = yaml::decode(&path.to_string_lossy(), &bytes)
        .map_err(|error| OpenStackError::Undecodable { path: path.into(), cause: error.into() })?;
    let document = yaml::parse(&source)
        .map_err(|error| OpenStackError::NotYaml { path: path.into(), line: error.position().0 })?;
    let mut reader = Reader::new(&source);
    let top = reader.entries(&Reader::root("clouds.yaml", &document)).unwrap_or_default();
    let clouds = top.iter().find(|it| it.key == "clouds");
    let listed = clouds.and_then(|it| reader.all_entries(it)).unwrap_or_default();
    Ok(listed.iter().map(|cloud| (cloud.key.into(), values(&mut reader, cloud))).collect())
}

fn values<'a>(reader: &mut Reader<'a>, cloud: &Entry<'a>) -> BTreeMap<String, String> {
    let mut entries = reader.entries(cloud).unwrap_or_default();
    let auth = entries.iter().find(|it| it.key == "auth").and_then(|it| reader.entries(it));
    entries.extend(auth.unwrap_or_default());
    let setting = |it: &Entry<'a>| Some((it.key.replace('-', "_"), reader.text(it)?.into()));
    let mut values: BTreeMap<String, String> = entries.iter().filter_map(setting).collect();
    // The default region is the first of `regions`, which is a name or a mapping with a `name`.
    let regions = entries.iter().find(|it| it.key == "regions").map(|it| reader.items(it));
    if let Some(first) = regions.into_iter().flatten().next()
        && !values.contains_key("region_name")
    {
        let named =
            reader.entries(&first).and_then(|it| it.into_iter().find(|it| it.key == "name"));
        let region = reader.text(&named.unwrap_or(first));
        values.extend(region.map(|it| ("region_name".into(), it.into())));
    }
    values
}
