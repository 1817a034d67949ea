//! Finds the login for a registry where `docker login` or `podman login` has stored it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;

use ancor_compiler::requirement::ImageReference;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::docker_settings::{config_folder, read_json};
use crate::error::Result;
use crate::host::variable;

/// The name under which `docker login` stores the login for Docker Hub.
const HUB: &str = "https://index.docker.io/v1/";

#[derive(Default)]
pub(crate) struct Login {
    /// The registry, as Docker's files name it.
    pub server: String,
    pub username: Option<String>,
    pub password: Option<String>,
    pub identity_token: Option<String>,
}

/// The logins in Docker's `config.json` or Podman's `auth.json`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Logins {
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

impl Login {
    pub async fn for_image(image: &str) -> Result<Option<Self>> {
        let Some(ImageReference { registry, .. }) = ImageReference::parse(image) else {
            return Ok(None);
        };
        let server = if registry == ImageReference::DOCKER_HUB { HUB } else { &registry };
        let of_podman = variable("REGISTRY_AUTH_FILE").map(PathBuf::from).or_else(|| {
            Some(PathBuf::from(variable("XDG_RUNTIME_DIR")?).join("containers/auth.json"))
        });
        for file in [config_folder().join("config.json")].into_iter().chain(of_podman) {
            let logins: Logins = read_json(&file)?;
            let helper = logins.cred_helpers.get(server).unwrap_or(&logins.creds_store);
            let is_it = |name: &str| [host_of(server), &registry].contains(&host_of(name));
            let found = match helper.as_str() {
                "" => logins.auths.iter().find(|it| is_it(it.0)).and_then(|it| decode(it.1)),
                helper => ask_helper(helper, server).await,
            };
            if let Some(found) = found {
                return Ok(Some(Self { server: server.into(), ..found }));
            }
        }
        Ok(None)
    }

    /// Returns a file with only this login, which both Docker and Podman read.
    pub fn to_file(&self) -> String {
        let [username, password] =
            [&self.username, &self.password].map(|it| it.as_deref().unwrap_or(""));
        let auth = BASE64_STANDARD.encode(format!("{username}:{password}"));
        let token = self.identity_token.as_deref().unwrap_or_default();
        json!({ "auths": { &self.server: { "auth": auth, "identitytoken": token } } }).to_string()
    }
}

fn host_of(registry: &str) -> &str {
    let rest = registry.split_once("://").map_or(registry, |it| it.1);
    rest.split('/').next().unwrap_or(rest)
}

fn decode(login: &StoredLogin) -> Option<Login> {
    let pair = String::from_utf8(BASE64_STANDARD.decode(&login.auth).ok()?).ok()?;
    let (username, password) = pair.split_once(':').map(|(a, b)| (a.into(), b.into())).unzip();
    let identity_token = login.identitytoken.clone().filter(|it| !it.is_empty());
    Some(Login { username, password, identity_token, ..Default::default() })
}

/// A helper fails if it has no login for the registry. The pull is then tried without one.
async fn ask_helper(helper: &str, registry: &str) -> Option<Login> {
    let mut command = tokio::process::Command::new(format!("docker-credential-{helper}"));
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.kill_on_drop(true).spawn().ok()?;
    child.stdin.take()?.write_all(registry.as_bytes()).await.ok()?;
    let answer: Value =
        serde_json::from_slice(&child.wait_with_output().await.ok()?.stdout).ok()?;
    let secret = Some(answer["Secret"].as_str()?.into());
    Some(match answer["Username"].as_str()? {
        "<token>" => Login { identity_token: secret, ..Default::default() },
        name => {
            let username = Some(name.into());
            Login { username, password: secret, ..Default::default() }
        }
    })
}
