//! Reads the settings of the `docker` command: which engine it uses, and its registry logins.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use ancor_compiler::name::SiteName;
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use bollard::auth::DockerCredentials;
use bollard::{API_DEFAULT_VERSION, Docker};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use super::error::DockerError;
use crate::error::{Error, Result};
use crate::host::variable;

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
/// The name under which `docker login` stores the login for Docker Hub.
const HUB: &str = "https://index.docker.io/v1/";
/// The time limit for a request to the engine, in seconds.
const TIMEOUT: u64 = 120;

/// The parts of Docker's `config.json` that ancor uses.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    current_context: String,
    auths: BTreeMap<String, StoredLogin>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredLogin {
    /// `USER:PASSWORD` in base64.
    auth: String,
    identitytoken: Option<String>,
}

/// The engine that the `docker` command would talk to.
pub(super) struct Endpoint {
    host: String,
    /// The folder with `ca.pem`, `cert.pem` and `key.pem`, if the engine is reached over TLS.
    certificates: Option<PathBuf>,
}

impl Endpoint {
    pub fn find() -> Result<Self> {
        let context = match (variable("DOCKER_HOST"), variable("DOCKER_CONTEXT")) {
            (Some(_), _) => String::new(),
            (None, Some(context)) => context,
            (None, None) => config()?.current_context,
        };
        if !matches!(context.as_str(), "" | "default") {
            return Self::of_context(&context);
        }
        let is_verified = variable("DOCKER_TLS_VERIFY").is_some();
        if variable("DOCKER_TLS").is_some() && !is_verified {
            return Err(DockerError::UnverifiedHost.into());
        }
        let certificates = variable("DOCKER_CERT_PATH").map_or_else(config_folder, PathBuf::from);
        let host = variable("DOCKER_HOST").unwrap_or(DEFAULT_HOST.into());
        Ok(Self { host, certificates: is_verified.then_some(certificates) })
    }

    fn of_context(name: &str) -> Result<Self> {
        let hash = digest(&SHA256, name.as_bytes());
        let id: String = hash.as_ref().iter().map(|it| format!("{it:02x}")).collect();
        let contexts = config_folder().join("contexts");
        let meta: Value = read_json(&contexts.join("meta").join(&id).join("meta.json"))?;
        let endpoint = &meta["Endpoints"]["docker"];
        let host = endpoint["Host"].as_str().ok_or(DockerError::UnknownContext(name.into()))?;
        if endpoint["SkipTLSVerify"] == true {
            return Err(DockerError::UnverifiedContext(name.into()).into());
        }
        let certificates =
            Some(contexts.join("tls").join(id).join("docker")).filter(|it| it.is_dir());
        Ok(Self { host: host.into(), certificates })
    }

    pub async fn connect(&self, site: &SiteName) -> Result<Docker> {
        let host = &self.host;
        let engine = match (host.split_once("://").map(|it| it.0), &self.certificates) {
            (Some("tcp" | "https"), Some(folder)) => {
                let [key, cert, ca] = ["key.pem", "cert.pem", "ca.pem"].map(|it| folder.join(it));
                for path in [&key, &cert, &ca] {
                    std::fs::File::open(path).map_err(Error::io("read Docker's TLS file", path))?;
                }
                Docker::connect_with_ssl(host, &key, &cert, &ca, TIMEOUT, API_DEFAULT_VERSION)
            }
            (Some("tcp" | "http"), None) => {
                Docker::connect_with_http(host, TIMEOUT, API_DEFAULT_VERSION)
            }
            (Some("unix"), _) => Docker::connect_with_unix(host, TIMEOUT, API_DEFAULT_VERSION),
            _ => return Err(DockerError::UnsupportedHost(host.clone()).into()),
        };
        async { engine?.negotiate_version().await }.await.map_err(|cause| {
            DockerError::NoEngine { site: site.clone(), host: host.clone(), cause }.into()
        })
    }
}

/// Returns the login that `docker login` has stored for an image's registry.
pub(super) async fn credentials_for(image: &str) -> Result<Option<DockerCredentials>> {
    let is_host = |it: &&str| it.contains(['.', ':']) || *it == "localhost";
    let registry = match image.split_once('/').map(|it| it.0).filter(is_host) {
        None | Some("docker.io" | "index.docker.io") => HUB,
        Some(host) => host,
    };
    let config = config()?;
    let helper = config.cred_helpers.get(registry).unwrap_or(&config.creds_store);
    let stored = config.auths.iter().find(|it| host_of(it.0) == host_of(registry));
    let found = match helper.as_str() {
        "" => stored.and_then(|it| decode(it.1)),
        helper => ask_helper(helper, registry).await,
    };
    Ok(found.map(|it| DockerCredentials { serveraddress: Some(registry.into()), ..it }))
}

fn host_of(registry: &str) -> &str {
    let rest = registry.split_once("://").map_or(registry, |it| it.1);
    rest.split('/').next().unwrap_or(rest)
}

fn decode(login: &StoredLogin) -> Option<DockerCredentials> {
    let pair = String::from_utf8(BASE64_STANDARD.decode(&login.auth).ok()?).ok()?;
    let (username, password) = pair.split_once(':').map(|(a, b)| (a.into(), b.into())).unzip();
    let identitytoken = login.identitytoken.clone();
    Some(DockerCredentials { username, password, identitytoken, ..Default::default() })
}

/// A helper fails if it has no login for the registry. The pull is then tried without one.
async fn ask_helper(helper: &str, registry: &str) -> Option<DockerCredentials> {
    let mut command = tokio::process::Command::new(format!("docker-credential-{helper}"));
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.kill_on_drop(true).spawn().ok()?;
    child.stdin.take()?.write_all(registry.as_bytes()).await.ok()?;
    let answer: Value =
        serde_json::from_slice(&child.wait_with_output().await.ok()?.stdout).ok()?;
    let secret = Some(answer["Secret"].as_str()?.into());
    Some(match answer["Username"].as_str()? {
        "<token>" => DockerCredentials { identitytoken: secret, ..Default::default() },
        name => {
            let username = Some(name.into());
            DockerCredentials { username, password: secret, ..Default::default() }
        }
    })
}

fn config_folder() -> PathBuf {
    let usual = || std::env::home_dir().unwrap_or_default().join(".docker");
    variable("DOCKER_CONFIG").map_or_else(usual, PathBuf::from)
}

fn config() -> Result<Config> {
    read_json(&config_folder().join("config.json"))
}

/// Like the `docker` command, this treats a missing, empty or unreadable file as no settings.
fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).unwrap_or_default();
    if bytes.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(&bytes)
        .map_err(|error| DockerError::InvalidJson { path: path.into(), line: error.line() }.into())
}
