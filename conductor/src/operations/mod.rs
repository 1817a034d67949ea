//! What a front end can ask for. The command line and the server are such front ends, and hold no
//! logic that another would have to repeat.

mod access;
mod change;
mod channel_secrets;
mod checks;
mod clouds;
mod doctor;
mod edit;
mod final_check;
mod fulfilment;
mod handover;
mod inventory;
mod kinds;
mod lookup;
mod mending;
mod outline;
mod pipeline;
mod proposal;
mod query;
mod report;
mod requests;
mod restore;
mod retry;
mod rollback;
mod rows;
mod running;
mod secrets;
mod sessions;
mod show_plan;
mod sites;
mod snapshot;
mod stage;
mod state;
mod stateless;
mod supervision;
mod templates;
mod tokens;
mod traces;
mod unchanged_files;
mod values;
mod volumes;
mod watch;
mod withdrawal;

use std::path::{Path, PathBuf};
use std::time::Duration;

use ancor_compiler::diagnostic::{Source, suggest};
use ancor_compiler::system::{Instance, SystemModel};
use ancor_sites::connector::{Connector, Declared};
use ancor_sites::files;
use ancor_store::{Lease, MongoStore, SqliteStore, Stamps, Store};

use crate::catalogue::Catalogue;
use crate::config::{Config, StoreKind};
use crate::environment::{self, Environment, check_name};
use crate::source::Library;
use crate::{Error, Result, history};
pub use change::Change;
pub use checks::StatusRow;
pub(crate) use checks::can_be_judged;
pub use doctor::Finding;
pub use edit::Edit;
pub use handover::Orphans;
pub use lookup::{Asker, Classification, Node, value_at};
pub(crate) use mending::MOST_ROUNDS;
pub use outline::Import;
pub(crate) use pipeline::{LiveState, prepare_with_any_waiver, roles_down};
pub use proposal::Request;
pub(crate) use proposal::{Proposal, Wish, scalable};
pub(crate) use query::endpoints;
pub use query::{Outlook, Subject};
pub use report::{PlanReport, StepReport};
pub(crate) use retry::Retries;
pub use rows::{
    Endpoint, EnvironmentDetail, EnvironmentRow, GoalRow, InstanceFacts, InstanceRow, RoleRow,
    VolumeRow,
};
pub use show_plan::StoredPlan;
pub use stage::Staging;
pub(crate) use stateless::Rehearsal;
pub use stateless::{Stateless, write_compiled};
pub use supervision::{Instruction, Supervision};
pub use watch::{Round, Watch, Work};
pub use withdrawal::StagedWithdrawal;

/// One `ANCOR_HOME`.
pub struct Conductor {
    home: PathBuf,
    config: Config,
    library: Library,
    store: Box<dyn Store>,
    connector: Box<dyn Connector>,
    snapshots: snapshot::Snapshots,
    tokens: snapshot::Cached<tokens::Tokens>,
    catalogue: snapshot::Cached<Catalogue>,
    examples: Vec<Source>,
    /// Set once the store has been checked, which comes before the first change.
    is_sound: tokio::sync::OnceCell<()>,
}

impl Conductor {
    /// Creates the home and the store if need be.
    pub async fn open(
        home: &Path,
        config: Config,
        library: Library,
        providers: Declared,
    ) -> Result<Self> {
        let home = std::path::absolute(home).map_err(Error::io("find", home))?;
        // Instances' data is in here, and that often holds passwords.
        files::create_private(&home)?;
        let store: Box<dyn Store> = match &config.store {
            StoreKind::Sqlite => Box::new(SqliteStore::open(&home)?),
            StoreKind::MongoDb { url } => Box::new(MongoStore::open(url, config.lease).await?),
        };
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
        let (snapshots, tokens, catalogue, examples, is_sound) = Default::default();
        Self {
            home,
            config,
            library,
            store,
            connector,
            snapshots,
            tokens,
            catalogue,
            examples,
            is_sound,
        }
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn library(&self) -> &Library {
        &self.library
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub async fn add_environment(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let lease = self.store.lease(name).await?;
        if Environment::load(self.store(), name).await?.is_some() {
            return Err(Error::Refused(format!("the environment `{name}` exists already").into()));
        }
        Ok(self.store.write(&lease, vec![Environment::new(name)?.write_header()?]).await?)
    }

    pub async fn protect(&self, name: &str, protected: bool) -> Result<()> {
        check_name(name)?;
        let lease = self.store.lease(name).await?;
        let mut environment = self.environment(name).await?;
        environment.header.protected = protected;
        Ok(self.store.write(&lease, vec![environment.write_header()?]).await?)
    }

    /// The changes that have run to their end, oldest first.
    pub async fn history(&self, name: &str) -> Result<Vec<history::Entry>> {
        self.snapshot(name).await?;
        history::entries(self.store(), name).await
    }

    pub async fn environment(&self, name: &str) -> Result<Environment> {
        match Environment::load(self.store(), name).await? {
            Some(environment) => Ok(environment),
            None => Err(no_environment(name, &self.store.stamps().await?)),
        }
    }

    pub async fn environment_names(&self) -> Result<Vec<String>> {
        Ok(environment::among(&self.store.stamps().await?).map(|(name, _)| name.into()).collect())
    }

    /// A plan from a model with records missing could make what exists already.
    async fn check_store(&self, environment: &str) -> Result<()> {
        self.is_sound.get_or_try_init(|| self.store.check()).await?;
        Ok(self.store.check_values(environment).await?)
    }

    /// For a space that nobody holds for long, unless by dying with it.
    async fn lease_briefly(&self, space: &str) -> Result<Lease> {
        let deadline = tokio::time::Instant::now() + self.config.lease + Duration::from_secs(5);
        loop {
            match self.store.lease(space).await.map_err(Error::from) {
                Err(Error::Locked { holder, .. }) if tokio::time::Instant::now() > deadline => {
                    let what = space.trim_start_matches('@');
                    return Err(Error::Store(
                        format!("the {what} are being changed by {holder}. Try again").into(),
                    ));
                }
                Err(Error::Locked { .. }) => tokio::time::sleep(Duration::from_millis(50)).await,
                lease => return lease,
            }
        }
    }
}

fn no_environment(name: &str, stamps: &Stamps) -> Error {
    let help = match environment::among(stamps).map(|(name, _)| name).collect::<Vec<_>>() {
        known if known.is_empty() => {
            "`ancor up SPEC` or `ancor environment plan SPEC` makes one".into()
        }
        known => suggest(name, known),
    };
    Error::NotFound { kind: "environment", name: name.into(), help }
}

pub(crate) fn find_instance<'a>(model: &'a SystemModel, name: &str) -> Result<&'a Instance> {
    model.instance_named(name).ok_or_else(|| Error::NotFound {
        kind: "instance",
        name: name.into(),
        help: suggest(name, model.instances.values().map(|it| it.placement.name.as_str())),
    })
}
