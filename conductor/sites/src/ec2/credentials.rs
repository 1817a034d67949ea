//! Credentials, from the environment or a profile, as AWS's own tools find them. The instance
//! metadata service is never asked.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::cloud::{Fault, Outcome};
use crate::error::{Error, Result};

/// They are renewed this long before they end.
const MARGIN: Duration = Duration::from_secs(300);

pub(super) struct Profile {
    name: String,
    values: BTreeMap<String, String>,
    /// Whether keys in the environment win over it, as they do unless the site names it.
    is_implied: bool,
    known: Mutex<Option<Credentials>>,
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|it| !it.is_empty())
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
            let path = variable(named)
                .map(PathBuf::from)
                .or_else(|| Some(std::env::home_dir()?.join(".aws").join(file)));
            let Some(path) = path.filter(|it| it.exists()) else { continue };
            let text = std::fs::read_to_string(&path).map_err(Error::io("read", &path))?;
            if let Some(found) = section(&text, &headings) {
                values.get_or_insert_with(BTreeMap::new).extend(found);
            }
        }
        if chosen.is_some() && values.is_none() {
            return Err(Error::Site(
                format!("there is no AWS profile `{name}` in ~/.aws/config or ~/.aws/credentials")
                    .into(),
            ));
        }
        Ok(Self {
            name,
            values: values.unwrap_or_default(),
            is_implied: named.is_none(),
            known: Mutex::default(),
        })
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.values.get(key).cloned()
    }

    pub async fn credentials(&self) -> Outcome<Credentials> {
        let mut known = self.known.lock().await;
        match known
            .clone()
            .filter(|it| it.expiry().is_none_or(|end| SystemTime::now() + MARGIN < end))
        {
            Some(credentials) => Ok(credentials),
            None => Ok(known.insert(self.load().await.map_err(Fault::Refused)?).clone()),
        }
    }

    pub async fn forget(&self) {
        self.known.lock().await.take();
    }

    async fn load(&self) -> Result<Credentials, String> {
        let keys = |get: &dyn Fn(&str) -> Option<String>| {
            Some(Credentials::new(
                get("aws_access_key_id")?,
                get("aws_secret_access_key")?,
                get("aws_session_token"),
                None,
                "ancor",
            ))
        };
        let name = &self.name;
        if let Some(given) = keys(&|key| variable(&key.to_uppercase())).filter(|_| self.is_implied)
        {
            return Ok(given);
        }
        // Keys beside a role are not the role's, and may be another account's.
        if ["role_arn", "sso_session", "sso_start_url"]
            .iter()
            .any(|key| self.values.contains_key(*key))
        {
            return Err(format!(
                "the AWS profile `{name}` needs a role or a sign-on. Make another with `credential_process = aws configure \
                 export-credentials --profile {name}`, and name that"
            ));
        }
        match (keys(&|key| self.get(key)), self.get("credential_process")) {
            (Some(stored), _) => Ok(stored),
            (None, Some(line)) => from_process(&line).await.map_err(|why| format!("the `credential_process` of the AWS profile `{name}` {why}")),
            (None, None) => Err("there are no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the site a `profile`".into()),
        }
    }
}

/// No message quotes what it prints on its output.
async fn from_process(line: &str) -> Result<Credentials, String> {
    let mut process = tokio::process::Command::new("sh");
    let run = process.args(["-c", line]).stdin(Stdio::null()).kill_on_drop(true).output();
    let ended = tokio::time::timeout(MARGIN, run).await.map_err(|_| "did not end")?;
    let ended = ended.map_err(|error| format!("could not run: {error}"))?;
    if !ended.status.success() {
        return Err(format!(
            "failed ({}): {}",
            ended.status,
            String::from_utf8_lossy(&ended.stderr).trim()
        ));
    }
    let printed = serde_json::from_slice::<Value>(&ended.stdout).unwrap_or_default();
    let [id, secret, token, end] = ["AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration"]
        .map(|key| printed[key].as_str().map(String::from));
    let (id, secret) = id
        .zip(secret)
        .filter(|_| printed["Version"] == 1)
        .ok_or("must print JSON with Version 1, AccessKeyId and SecretAccessKey")?;
    Ok(Credentials::new(
        id,
        secret,
        token,
        end.and_then(|it| it.parse::<Timestamp>().ok())
            .map(|it| SystemTime::UNIX_EPOCH + it.as_duration().unsigned_abs()),
        "ancor",
    ))
}

/// The keys under any of some headings, but for those nested under another.
fn section(text: &str, headings: &[String]) -> Option<BTreeMap<String, String>> {
    let (mut found, mut is_inside, mut is_nesting) = (None, false, false);
    for line in text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter(|it| !it.trim_start().starts_with(['#', ';']))
    {
        if let Some((heading, _)) = line.trim().strip_prefix('[').and_then(|it| it.split_once(']'))
        {
            (is_inside, is_nesting) = (
                headings.contains(&heading.split_whitespace().collect::<Vec<_>>().join(" ")),
                false,
            );
            found = found.or(is_inside.then(BTreeMap::new));
        } else if let Some((key, value)) = line
            .split_once('=')
            .filter(|_| is_inside && !(is_nesting && line.starts_with([' ', '\t'])))
        {
            is_nesting = value.trim().is_empty();
            found.get_or_insert_default().insert(key.trim().to_lowercase(), value.trim().into());
        }
    }
    found
}
