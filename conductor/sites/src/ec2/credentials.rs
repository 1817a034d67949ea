//! Finds AWS credentials in the environment or in a profile, as AWS's own tools do. ancor never
//! asks the instance metadata service.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::Mutex;

use super::error::{Ec2Error, ProcessError};
use crate::cloud::Outcome;
use crate::error::{Error, Result};
use crate::host::variable;

/// Credentials are renewed this long before they expire. `credential_process` may take as long.
const MARGIN: Duration = Duration::from_secs(300);

pub(super) struct Profile {
    name: String,
    values: BTreeMap<String, String>,
    /// True if the site names no profile. Keys in the environment then take precedence.
    is_implied: bool,
    known: Mutex<Option<Credentials>>,
}

impl Profile {
    pub fn find(named: Option<&str>) -> Result<Self> {
        let chosen = named.map(String::from).or_else(|| variable("AWS_PROFILE"));
        let name = chosen.clone().unwrap_or("default".into());
        let mut values = None;
        for (named, file, headings) in [
            ("AWS_CONFIG_FILE", "config", [format!("profile {name}"), name.clone()]),
            ("AWS_SHARED_CREDENTIALS_FILE", "credentials", [name.clone(), name.clone()]),
        ] {
            let default = || Some(std::env::home_dir()?.join(".aws").join(file));
            let path = variable(named).map(PathBuf::from).or_else(default);
            let Some(path) = path.filter(|it| it.exists()) else { continue };
            let text = std::fs::read_to_string(&path).map_err(Error::io("read", &path))?;
            if let Some(found) = section(&text, &headings) {
                values.get_or_insert_with(BTreeMap::new).extend(found);
            }
        }
        if chosen.is_some() && values.is_none() {
            return Err(Ec2Error::NoProfile { profile: name }.into());
        }
        let values = values.unwrap_or_default();
        Ok(Self { name, values, is_implied: named.is_none(), known: Mutex::default() })
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.values.get(key).cloned()
    }

    pub async fn credentials(&self) -> Outcome<Credentials> {
        let mut known = self.known.lock().await;
        let is_fresh =
            |it: &Credentials| it.expiry().is_none_or(|end| SystemTime::now() + MARGIN < end);
        match known.clone().filter(is_fresh) {
            Some(credentials) => Ok(credentials),
            None => Ok(known.insert(self.load().await?).clone()),
        }
    }

    pub async fn forget(&self) {
        self.known.lock().await.take();
    }

    async fn load(&self) -> Result<Credentials, Ec2Error> {
        let keys = |get: &dyn Fn(&str) -> Option<String>| {
            let (id, secret) = (get("aws_access_key_id")?, get("aws_secret_access_key")?);
            Some(Credentials::new(id, secret, get("aws_session_token"), None, "ancor"))
        };
        let profile = self.name.clone();
        if let Some(given) = keys(&|key| variable(&key.to_uppercase())).filter(|_| self.is_implied)
        {
            return Ok(given);
        }
        // Do not fall back to the keys in such a profile, which may belong to another account.
        if ["role_arn", "sso_session", "sso_start_url"].iter().any(|it| self.get(it).is_some()) {
            return Err(Ec2Error::UnsupportedProfile { profile });
        }
        if let Some(stored) = keys(&|key| self.get(key)) {
            return Ok(stored);
        }
        let line = self.get("credential_process").ok_or(Ec2Error::NoCredentials)?;
        from_process(&line).await.map_err(|cause| Ec2Error::CredentialProcess { profile, cause })
    }
}

async fn from_process(line: &str) -> Result<Credentials, ProcessError> {
    let mut process = tokio::process::Command::new("sh");
    let run = process.args(["-c", line]).stdin(Stdio::null()).kill_on_drop(true).output();
    let ended = tokio::time::timeout(MARGIN, run).await.map_err(|_| ProcessError::TimedOut)?;
    let ended = ended.map_err(ProcessError::Spawn)?;
    if !ended.status.success() {
        let stderr = String::from_utf8_lossy(&ended.stderr).trim().into();
        return Err(ProcessError::Failed { status: ended.status, stderr });
    }
    let printed = serde_json::from_slice::<Value>(&ended.stdout).unwrap_or_default();
    let [id, secret, token, end] = ["AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration"]
        .map(|key| printed[key].as_str().map(String::from));
    let keys = id.zip(secret).filter(|_| printed["Version"] == 1);
    let (id, secret) = keys.ok_or(ProcessError::InvalidOutput)?;
    let end = end.and_then(|it| it.parse::<Timestamp>().ok());
    let expiry = end.map(|it| SystemTime::UNIX_EPOCH + it.as_duration().unsigned_abs());
    Ok(Credentials::new(id, secret, token, expiry, "ancor"))
}

/// Returns the keys of an INI file's sections with the given headings, without nested keys.
fn section(text: &str, headings: &[String]) -> Option<BTreeMap<String, String>> {
    let (mut found, mut is_inside, mut is_nesting) = (None, false, false);
    let lines = text.trim_start_matches('\u{feff}').lines();
    for line in lines.filter(|it| !it.trim_start().starts_with(['#', ';'])) {
        let is_nested = is_nesting && line.starts_with([' ', '\t']);
        if let Some((heading, _)) = line.trim().strip_prefix('[').and_then(|it| it.split_once(']'))
        {
            is_inside = headings.contains(&Vec::from_iter(heading.split_whitespace()).join(" "));
            is_nesting = false;
            found = found.or(is_inside.then(BTreeMap::new));
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside && !is_nested)
        {
            is_nesting = value.trim().is_empty();
            found.get_or_insert_default().insert(key.trim().to_lowercase(), value.trim().into());
        }
    }
    found
}
