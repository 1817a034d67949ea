//! What the commands share: the configuration, and the store or server that they act on.

use std::path::PathBuf;

use ancor_conductor::config::{Config, Key, KeySource, StoreKind};
use ancor_conductor::runtime::revival::revive_local_instances;
use ancor_conductor::state::Context;
use ancor_conductor::{Error, Result};
use ancor_sites::connector::ConfiguredProviders;
use ancor_store::SqliteStore;

use super::backend::{Backend, Client};
use super::error::CliError;
use super::options::Global;
use super::{bundled, output};
use crate::api::{
    Caller, DEFAULT_ENVIRONMENT, Operation, Path, Query, Reply, Slug, ValueOf, Within,
};
use crate::text::counted;

/// The exit status of the process.
pub(super) type Status = i32;

/// The context of a command that acts on a store or a server.
pub(super) struct Cli {
    pub backend: Backend,
    pub environment: String,
    pub json: bool,
}

impl Cli {
    pub async fn open(global: &Global) -> Result<Self> {
        let backend = match global.server() {
            Some(url) => Backend::Remote(Client::new(&url, global)?),
            None => {
                let context = Box::pin(context(global)).await?;
                Box::pin(revive(&context)).await;
                Backend::Local(Caller::unrestricted(context.into(), &user_name()))
            }
        };
        Ok(Self { backend, environment: global.environment().into(), json: global.json })
    }

    pub async fn call<O: Operation>(&self, input: O::Input) -> Result<ValueOf<O>> {
        self.backend.call::<O>(input).await
    }

    /// Returns the environment as a path parameter.
    pub fn slug(&self) -> Path<Slug> {
        Slug::path(&self.environment)
    }

    /// Returns the environment as a query parameter.
    pub fn within(&self) -> Query<Within> {
        Query(Within { environment: Some(self.environment.clone()) })
    }

    /// Calls an operation that lists something. Before the first plan, the default environment is
    /// simply empty. Any other name that does not exist is more likely a typing mistake.
    pub async fn list<O: Operation<Reply: Reply<Value: Default>>>(
        &self,
        input: O::Input,
    ) -> Result<ValueOf<O>> {
        let is_default = self.environment == DEFAULT_ENVIRONMENT;
        match self.call::<O>(input).await {
            Err(Error::NotFound { kind: "environment", .. }) if is_default => {
                Ok(Default::default())
            }
            listed => listed,
        }
    }
}

/// Starts the `local` instances that are down because this machine has rebooted.
pub(super) async fn revive(context: &Context) {
    let count = revive_local_instances(context).await;
    if count > 0 {
        output::eprint(format_args!(
            "note: started {} that had stopped with this machine",
            counted(count, "local instance")
        ));
    }
}

/// Cron and containers often set no `USER`, so the name then comes from the user database.
fn user_name() -> String {
    let from_database = || {
        let output = std::process::Command::new("id").arg("-un").output().ok()?;
        Some(String::from_utf8_lossy(&output.stdout).trim().into())
    };
    let name = std::env::var("USER").ok().filter(|it| !it.is_empty()).or_else(from_database);
    name.unwrap_or("an operator".into())
}

/// Fails if there is no store. A Puppet master runs `enc` as its own user, and an empty store in
/// that user's home would remove the classes of every node.
pub(super) fn require_state(global: &Global) -> Result<()> {
    if global.server().is_some() {
        return Ok(());
    }
    match settings(global)? {
        (home, Config { store: StoreKind::Sqlite, .. }) if !SqliteStore::exists(&home) => {
            Err(CliError::NoState(home).into())
        }
        _ => Ok(()),
    }
}

/// Returns ancor's home folder and the configuration, with environment variables applied.
pub(super) fn settings(global: &Global) -> Result<(PathBuf, Config)> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let default_home = || Some(std::env::home_dir()?.join(".ancor"));
    let home = variable("ANCOR_HOME").map(PathBuf::from).or_else(default_home);
    let home = home.ok_or(CliError::NoHome)?;
    let mut config = Config::find(&home, global.config.as_deref())?;
    if let Some(store) = variable("ANCOR_STORE") {
        let parsed = store.to_string_lossy().parse();
        config.store = parsed.map_err(|help| CliError::InvalidStore { help })?;
    }
    if let Some(key) = variable("ANCOR_SECRET_KEY") {
        config.key = KeySource::Given(Key::new(key.as_encoded_bytes(), "ANCOR_SECRET_KEY")?);
    }
    Ok((home, config))
}

pub(super) async fn context(global: &Global) -> Result<Context> {
    let (home, config) = settings(global)?;
    let providers = ConfiguredProviders { relay: relay_command() };
    let context = Context::open(&home, config, bundled::library(), providers).await?;
    Ok(context.with_examples(bundled::examples()))
}

pub(super) fn relay_command() -> Vec<std::ffi::OsString> {
    std::env::current_exe().map(|it| vec![it.into(), "relay".into()]).unwrap_or_default()
}

/// Prints a result as JSON or as text, and returns the exit status for success.
pub(super) fn done(as_json: bool, json: impl serde::Serialize, text: String) -> Result<Status> {
    match as_json {
        true => output::json(&json),
        false => output::print(text),
    }
    Ok(0)
}
