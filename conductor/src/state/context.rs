//! The [`Context`] that every operation takes: the configuration, the open store and the caches.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ancor_compiler::diagnostic::Source;
use ancor_sites::connector::{ConfiguredProviders, Connector};
use ancor_sites::files;
use ancor_store::{Lease, MongoStore, SqliteStore, Store};

use super::catalogue::{Catalogue, REQUEST, SPACE, TEMPLATE, TemplateRecord};
use super::snapshot::{Cached, Snapshots, no_environment};
use super::token::Tokens;
use super::{Environment, Notes, StateError, environment, notes};
use crate::config::{Config, StoreKind};
use crate::source::Library;
use crate::{Error, Result};

pub struct Context {
    pub home: PathBuf,
    pub config: Config,
    pub library: Library,
    pub store: Arc<dyn Store>,
    pub(crate) connector: Box<dyn Connector>,
    pub(super) cache: Cache,
    examples: Vec<Source>,
}

#[derive(Default)]
pub(super) struct Cache {
    pub snapshots: Snapshots,
    pub tokens: Cached<Tokens>,
    catalogue: Cached<Catalogue>,
    store_checked: tokio::sync::OnceCell<()>,
}

/// Waits for a lease for as long as another process holds it. `on_wait` gets the holder, once.
pub(crate) async fn await_lease(
    store: &dyn Store,
    space: &str,
    on_wait: impl FnOnce(&str),
) -> Result<Lease> {
    let mut on_wait = Some(on_wait);
    loop {
        match store.lease(space).await.map_err(Error::from) {
            Err(Error::Locked { holder, .. }) => {
                on_wait.take().into_iter().for_each(|it| it(&holder))
            }
            lease => return lease,
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

impl Context {
    /// Creates the home folder and the store if they do not exist.
    pub async fn open(
        home: &Path,
        config: Config,
        library: Library,
        providers: ConfiguredProviders,
    ) -> Result<Self> {
        let home = std::path::absolute(home).map_err(Error::io("find", home))?;
        // The folder holds instances' data, which often includes passwords.
        files::create_private(&home)?;
        let store: Box<dyn Store> = match &config.store {
            StoreKind::Sqlite => Box::new(SqliteStore::open(&home)?),
            StoreKind::MongoDb { url } => Box::new(MongoStore::open(url, config.lease).await?),
        };
        Ok(Self::new(home, config, library, store, Box::new(providers)))
    }

    /// Takes the store and the connector as arguments, so that a simulation can replace them.
    pub fn new(
        home: PathBuf,
        config: Config,
        library: Library,
        store: Box<dyn Store>,
        connector: Box<dyn Connector>,
    ) -> Self {
        let store = store.into();
        Self { home, config, library, store, connector, cache: Cache::default(), examples: vec![] }
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub(crate) fn notes(&self, environment: &str) -> Notes<'_> {
        Notes { store: self.store(), space: notes::space(environment) }
    }

    pub async fn environment(&self, name: &str) -> Result<Environment> {
        match Environment::load(self.store(), name).await? {
            Some(environment) => Ok(environment),
            None => Err(no_environment(name, &self.store.stamps().await?)),
        }
    }

    pub async fn environment_names(&self) -> Result<Vec<String>> {
        let stamps = self.store.stamps().await?;
        Ok(environment::names_and_stamps(&stamps).map(|(name, _)| name.into()).collect())
    }

    /// Checks the store before a change, because missing records could cause duplicate resources.
    pub(crate) async fn check_store(&self, environment: &str) -> Result<()> {
        self.cache.store_checked.get_or_try_init(|| self.store.check()).await?;
        Ok(self.store.check_values(environment).await?)
    }

    /// Waits for a lease that is only held briefly, unless its holder has died and it must expire.
    pub(crate) async fn wait_for_lease(&self, space: &str) -> Result<Lease> {
        let deadline = tokio::time::Instant::now() + self.config.lease + Duration::from_secs(5);
        loop {
            match self.store.lease(space).await.map_err(Error::from) {
                Err(Error::Locked { holder, .. }) if tokio::time::Instant::now() > deadline => {
                    return Err(StateError::SpaceBusy { space: space.into(), holder }.into());
                }
                Err(Error::Locked { .. }) => tokio::time::sleep(Duration::from_millis(50)).await,
                lease => return lease,
            }
        }
    }

    /// Offers the specs as templates, unless an operator has published or withdrawn the same name.
    pub fn with_examples(self, examples: Vec<Source>) -> Self {
        Self { examples, ..self }
    }

    pub(crate) async fn catalogue(&self) -> Result<Arc<Catalogue>> {
        let stamp = self.store.stamps().await?.get(SPACE).copied().unwrap_or(0);
        let read = async {
            let mut catalogue =
                Catalogue::from_records(&self.store.read(SPACE, &[TEMPLATE, REQUEST]).await?)?;
            for example in &self.examples {
                let stored = TemplateRecord::of_example(example)?;
                catalogue.templates.entry(stored.template.name.clone()).or_insert(stored);
            }
            Ok(catalogue)
        };
        self.cache.catalogue.at(stamp, read).await
    }
}
