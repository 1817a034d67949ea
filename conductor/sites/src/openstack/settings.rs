//! Credentials, from `clouds.yaml` or from `OS_` variables, as OpenStack's own clients find them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::yaml::{self, Entry, Reader};
use serde_json::{Value, json};

use crate::error::{Error, Result};

/// Those under an entry's `auth` are among its other keys here.
pub(super) struct Settings {
    values: BTreeMap<String, String>,
    /// Where they are from, for messages.
    pub origin: String,
}

impl Settings {
    pub fn find(cloud: Option<&str>) -> Result<Self> {
        let variable = |name: &str| std::env::var(name).ok().filter(|it| !it.is_empty());
        let Some(cloud) = cloud.map(String::from).or_else(|| variable("OS_CLOUD")) else {
            let own = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
                Some((
                    name.to_str()?.strip_prefix("OS_")?.to_lowercase(),
                    value.into_string().ok()?,
                ))
            };
            let values = std::env::vars_os().filter_map(own).collect();
            return Ok(Self {
                values,
                origin: "the OS_ variables, since the site names no `cloud`".into(),
            });
        };
        let config = variable("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".config")));
        let folders = [
            Some(".".into()),
            config.map(|it| it.join("openstack")),
            Some("/etc/openstack".into()),
        ];
        let locate = |name: &str, named: &str| {
            let usual = folders
                .iter()
                .flatten()
                .flat_map(|it| ["yaml", "yml"].map(|end| it.join(format!("{name}.{end}"))));
            variable(named).map(PathBuf::from).into_iter().chain(usual).find(|path| path.is_file())
        };
        let path = locate("clouds", "OS_CLIENT_CONFIG_FILE").ok_or_else(|| {
            Error::Site(format!("there is no clouds.yaml for the cloud `{cloud}`. Put it in ~/.config/openstack, or set OS_CLIENT_CONFIG_FILE").into())
        })?;
        let mut clouds = read(&path)?;
        let mut values = clouds.remove(&cloud).ok_or_else(|| {
            let help = suggest(&cloud, clouds.keys().map(String::as_str));
            Error::Site(format!("{} has no cloud `{cloud}`; {help}", path.display()).into())
        })?;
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

    pub fn require(&self, key: &str) -> Result<&str> {
        self.get(key).ok_or_else(|| {
            Error::Site(format!("OpenStack needs `{key}`, which is not in {}", self.origin).into())
        })
    }

    /// The body that asks Keystone for a token.
    pub fn token_request(&self) -> Result<Value> {
        let domain = |of: &str| {
            let keys = [(format!("{of}_domain_id"), "id"), (format!("{of}_domain_name"), "name")];
            let shared = [("domain_id", "id"), ("domain_name", "name"), ("default_domain", "id")]
                .map(|it| (it.0.into(), it.1));
            let found = keys
                .into_iter()
                .chain(shared)
                .find_map(|(key, field)| Some(json!({ field: self.get(&key)? })));
            found.unwrap_or(json!({ "id": "default" }))
        };
        let user = || match self.get("user_id") {
            Some(id) => Ok(json!({ "id": id })),
            None => self
                .require("username")
                .map(|name| json!({ "name": name, "domain": domain("user") })),
        };
        let kind = self.get("auth_type").unwrap_or_default();
        if kind.contains("applicationcredential")
            || self.get("application_credential_secret").is_some()
        {
            let secret = self.require("application_credential_secret")?;
            let credential = match self
                .get("application_credential_name")
                .filter(|_| self.get("application_credential_id").is_none())
            {
                Some(name) => json!({ "name": name, "secret": secret, "user": user()? }),
                None => {
                    json!({ "id": self.require("application_credential_id")?, "secret": secret })
                }
            };
            return Ok(
                json!({ "auth": { "identity": { "methods": ["application_credential"], "application_credential": credential } } }),
            );
        }
        if !["", "password", "v3password"].contains(&kind) {
            return Err(Error::Site(format!(
                "ancor cannot use the `auth_type` {kind}. Make an application credential, and use that"
            ).into()));
        }
        let mut user = user()?;
        user["password"] = self.require("password")?.into();
        let project = match self.get("project_id").or(self.get("tenant_id")) {
            Some(id) => json!({ "id": id }),
            None => {
                json!({ "name": self.get("tenant_name").map_or_else(|| self.require("project_name"), Ok)?, "domain": domain("project") })
            }
        };
        Ok(
            json!({ "auth": { "identity": { "methods": ["password"], "password": { "user": user } }, "scope": { "project": project } } }),
        )
    }
}

/// Each cloud's values, as they are written. No message quotes the file, which has passwords.
fn read(path: &std::path::Path) -> Result<BTreeMap<String, BTreeMap<String, String>>> {
    let bytes =
        std::fs::read(path).map_err(|cause| Error::Site(Error::io("read", path)(cause).into()))?;
    let source = yaml::decode(&path.to_string_lossy(), &bytes)
        .map_err(|error| Error::Site(format!("{}: {error}", path.display()).into()))?;
    let document = yaml::parse(&source).map_err(|error| {
        Error::Site(
            format!("{} is not YAML, at line {}", path.display(), error.position().0).into(),
        )
    })?;
    let mut reader = Reader::new(&source);
    let top = reader.entries(&Reader::root("clouds.yaml", &document)).unwrap_or_default();
    let listed = top
        .iter()
        .find(|it| it.key == "clouds")
        .and_then(|it| reader.all_entries(it))
        .unwrap_or_default();
    Ok(listed.iter().map(|cloud| (cloud.key.into(), values(&mut reader, cloud))).collect())
}

fn values<'a>(reader: &mut Reader<'a>, cloud: &Entry<'a>) -> BTreeMap<String, String> {
    let mut entries = reader.entries(cloud).unwrap_or_default();
    let auth = entries.iter().find(|it| it.key == "auth").and_then(|it| reader.entries(it));
    entries.extend(auth.unwrap_or_default());
    let mut values: BTreeMap<String, String> = entries
        .iter()
        .filter_map(|it| Some((it.key.replace('-', "_"), reader.text(it)?.into())))
        .collect();
    // Without `region_name`, the first of `regions` is the default. It is a name, or a mapping with one.
    let regions = entries.iter().find(|it| it.key == "regions").map(|it| reader.items(it));
    if let Some(first) = regions.into_iter().flatten().next()
        && !values.contains_key("region_name")
    {
        let named =
            reader.entries(&first).and_then(|it| it.into_iter().find(|it| it.key == "name"));
        values.extend(
            reader.text(&named.unwrap_or(first)).map(|it| ("region_name".into(), it.into())),
        );
    }
    values
}
