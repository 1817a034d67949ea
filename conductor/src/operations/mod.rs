//! What a front end can ask for. The command line is one such front end, and holds no logic that
//! another would have to repeat.

mod access;
mod change;
mod doctor;
mod edit;
mod proposal;
mod query;
mod report;
mod retry;
mod sites;
mod stage;
mod stateless;

use std::path::{Path, PathBuf};

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::system::{Instance, SystemModel};

pub use change::Change;
pub use doctor::Finding;
pub use edit::Edit;
pub use proposal::Request;
pub use query::{Endpoint, EnvironmentRow, GoalRow, InstanceRow, Outlook, RoleRow, Subject};
pub use report::{PlanReport, StepReport};
pub use stage::Staging;
pub use stateless::{Stateless, write_compiled};

use crate::config::Config;
use crate::environment::Environment;
use crate::provider::{Connector, Declared};
use crate::source::Library;
use crate::store::{SqliteStore, Store};
use crate::{Error, Result, history};

/// One `ANCOR_HOME`.
pub struct Conductor {
    home: PathBuf,
    config: Config,
    library: Library,
    store: Box<dyn Store>,
    connector: Box<dyn Connector>,
}

impl Conductor {
    /// Creates the home if need be. Without `config`, reads its `ancor.yaml` if it has one.
    pub fn open(
        home: &Path,
        config: Option<&Path>,
        library: Library,
        providers: Declared,
    ) -> Result<Self> {
        let home = std::path::absolute(home).map_err(Error::io("find", home))?;
        let default = Some(home.join("ancor.yaml")).filter(|path| path.exists());
        let config = config.or(default.as_deref()).map_or(Ok(Config::default()), Config::load)?;
        let store = Box::new(SqliteStore::open(&home)?);
        Ok(Self::new(home, config, library, store, Box::new(providers)))
    }

    /// From its parts, which a simulation can replace.
    pub fn new(
        home: PathBuf,
        config: Config,
        library: Library,
        store: Box<dyn Store>,
        connector: Box<dyn Connector>,
    ) -> Self {
        Self { home, config, library, store, connector }
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub async fn add_environment(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let lease = self.store.lease(name).await?;
        if Environment::load(self.store(), name).await?.is_some() {
            return Err(Error::Refused(format!("the environment `{name}` exists already")));
        }
        self.store.write(&lease, vec![Environment::new(name)?.write_header()?]).await
    }

    pub async fn protect(&self, name: &str, protected: bool) -> Result<()> {
        check_name(name)?;
        let lease = self.store.lease(name).await?;
        let mut environment = self.environment(name).await?;
        environment.header.protected = protected;
        self.store.write(&lease, vec![environment.write_header()?]).await
    }

    /// The changes that have run to their end, oldest first.
    pub async fn history(&self, name: &str) -> Result<Vec<history::Entry>> {
        self.environment(name).await?;
        history::entries(self.store(), name).await
    }

    pub async fn environment(&self, name: &str) -> Result<Environment> {
        if let Some(environment) = Environment::load(self.store(), name).await? {
            return Ok(environment);
        }
        let help = match self.store.environments().await?.as_slice() {
            [] => "`ancor up SPEC` or `ancor environment plan SPEC` makes one".into(),
            known => suggest(name, known.iter().map(String::as_str)),
        };
        Err(Error::NotFound { kind: "environment", name: name.into(), help })
    }
}

/// An environment's name becomes part of file, network and container names.
fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if name.len() <= 63
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_plain)
    {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "`{name}` cannot be an environment's name. Use at most 63 ASCII letters, digits, `_` and \
         `-`, starting with a letter or digit"
    )))
}

fn find_instance<'a>(model: &'a SystemModel, name: &str) -> Result<&'a Instance> {
    model.instance_named(name).ok_or_else(|| Error::NotFound {
        kind: "instance",
        name: name.into(),
        help: suggest(name, model.instances.values().map(|it| it.placement.name.as_str())),
    })
}
