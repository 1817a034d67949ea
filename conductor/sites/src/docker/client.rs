//! Finds the engine that the `docker` command uses, and connects to it.

use std::path::PathBuf;

use ancor_compiler::name::SiteName;
use aws_lc_rs::digest::{SHA256, digest};
use bollard::{API_DEFAULT_VERSION, Docker};
use serde_json::Value;

use super::error::DockerError;
use crate::docker_settings::{config_folder, read_json};
use crate::error::{Error, Result};
use crate::host::variable;

pub(super) const SOCKET: &str = "/var/run/docker.sock";
const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
/// The time limit for a request to the engine, in seconds.
const TIMEOUT: u64 = 120;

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
            (None, None) => {
                let config: Value = read_json(&config_folder().join("config.json"))?;
                config["currentContext"].as_str().unwrap_or_default().into()
            }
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

    /// The engine's socket on the engine's own machine. Docker Desktop forwards its socket from a
    /// virtual machine, which has it at the usual path.
    pub fn socket(&self) -> &str {
        let is_forwarded = |path: &&str| path.contains("/.docker/");
        self.host.strip_prefix("unix://").filter(|it| !is_forwarded(it)).unwrap_or(SOCKET)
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
