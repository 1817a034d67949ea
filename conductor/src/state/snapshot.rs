//! A cache of environments. Every use checks the store's stamp, so a snapshot is never stale.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::name::InstanceId;
use ancor_compiler::system::{Instance, SystemModel};
use ancor_compiler::target::Placement;
use ancor_store::VersionStamps;

use super::{Context, Environment, environment};
use crate::{Error, Result};

/// A value that was computed from one space of the store, with that space's stamp.
#[derive(Default)]
pub(super) struct Cached<T>(tokio::sync::Mutex<Option<(i64, Arc<T>)>>);

pub(super) type Snapshots = Mutex<HashMap<String, Arc<Slot>>>;

/// Holds `None` if the environment was removed between reading its stamp and its records.
type Slot = Cached<Option<Arc<Snapshot>>>;

pub(crate) struct Snapshot {
    pub environment: Environment,
    planned: OnceLock<Option<SystemModel>>,
    has_secrets: OnceLock<bool>,
    /// Maps each instance's name and id to its id.
    instances: OnceLock<HashMap<String, InstanceId>>,
    answers: Mutex<Answers>,
}

/// Unreadable environments are listed separately, so that the others can still be used.
#[derive(Default)]
pub(crate) struct LoadedEnvironments {
    pub readable: Vec<Arc<Snapshot>>,
    /// The name and the error of each unreadable environment.
    pub unreadable: Vec<(String, Arc<dyn std::error::Error + Send + Sync>)>,
}

impl LoadedEnvironments {
    /// Fails if any environment is unreadable. Call this if omitting one could give a wrong answer.
    pub fn refuse_unreadable(&self) -> Result<()> {
        self.unreadable.first().map_or(Ok(()), |it| Err(Error::Unreadable(it.1.clone().into())))
    }
}

/// Cached answers to lookups, by instance and by whether secrets were revealed.
#[derive(Default)]
struct Answers {
    cached: HashMap<(InstanceId, bool), Arc<[u8]>>,
    bytes: usize,
}

/// Answers grow with importers times members, so those beyond this limit are not cached.
const MAX_ANSWER_BYTES: usize = 64 << 20;

impl<T> Cached<T> {
    /// Runs `read` if the stamp has changed. Concurrent callers wait for the same read.
    pub async fn at(&self, stamp: i64, read: impl Future<Output = Result<T>>) -> Result<Arc<T>> {
        let mut cached = self.0.lock().await;
        match &*cached {
            Some((at, value)) if *at == stamp => Ok(value.clone()),
            _ => Ok(cached.insert((stamp, Arc::new(read.await?))).1.clone()),
        }
    }
}

impl Snapshot {
    /// The model, including the instances of the pending plan.
    pub fn planned(&self) -> &SystemModel {
        let adopt = || {
            let pending = self.environment.fresh_pending()?;
            let mut model = self.environment.model.clone();
            model.adopt(&pending.revision.target);
            Some(model)
        };
        self.planned.get_or_init(adopt).as_ref().unwrap_or(&self.environment.model)
    }

    pub fn has_secrets(&self) -> bool {
        *self.has_secrets.get_or_init(|| self.environment.sealed_texts().next().is_some())
    }

    pub fn answer(
        &self,
        key: (InstanceId, bool),
        write: impl FnOnce() -> Result<Arc<[u8]>>,
    ) -> Result<Arc<[u8]>> {
        let answers = || self.answers.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cached) = answers().cached.get(&key) {
            return Ok(cached.clone());
        }
        let (answer, mut answers) = (write()?, answers());
        if answers.bytes + answer.len() <= MAX_ANSWER_BYTES {
            answers.bytes += answer.len();
            answers.cached.insert(key, answer.clone());
        }
        Ok(answer)
    }

    /// Finds an existing instance, or else one that the pending plan would create.
    pub fn instance(&self, name_or_id: &str) -> Option<&Instance> {
        let actual = &self.environment.model.instances;
        let with_id = |id: &InstanceId| actual.get(id).or_else(|| self.planned().instances.get(id));
        let index = || {
            let ids = actual.keys().chain(self.planned().instances.keys());
            let mut all: Vec<_> = ids.filter_map(with_id).collect();
            all.sort_by_key(|it| it.precedence());
            let keys = |it: &Placement| [it.name.clone(), it.id.to_string()];
            let placements = all.into_iter().map(|it| &it.placement);
            placements.flat_map(|it| keys(it).map(|key| (key, it.id.clone()))).collect()
        };
        with_id(self.instances.get_or_init(index).get(name_or_id)?)
    }
}

pub(crate) async fn load(context: &Context, name: &str) -> Result<Arc<Snapshot>> {
    let stamps = context.store.stamps().await?;
    let mut loaded = load_at(context, &stamps, Some(name)).await?;
    loaded.refuse_unreadable()?;
    loaded.readable.pop().ok_or_else(|| no_environment(name, &stamps))
}

pub(crate) async fn load_all(context: &Context) -> Result<LoadedEnvironments> {
    load_at(context, &context.store.stamps().await?, None).await
}

/// Loads all environments, or just the one that `only` names.
pub(crate) async fn load_at(
    context: &Context,
    stamps: &VersionStamps,
    only: Option<&str>,
) -> Result<LoadedEnvironments> {
    let wanted: Vec<_> = {
        let mut cached = context.cache.snapshots.lock().unwrap_or_else(PoisonError::into_inner);
        cached.retain(|name, _| stamps.contains_key(name));
        environment::names_and_stamps(stamps)
            .filter(|(name, _)| only.is_none_or(|it| it == *name))
            .map(|(name, stamp)| (name, stamp, cached.entry(name.into()).or_default().clone()))
            .collect()
    };
    let mut loaded = LoadedEnvironments::default();
    for (name, stamp, slot) in wanted {
        let read = async {
            let (planned, has_secrets, instances, answers) = Default::default();
            let environment = Environment::load(context.store(), name).await?;
            Ok(environment.map(|environment| {
                Arc::new(Snapshot { environment, planned, has_secrets, instances, answers })
            }))
        };
        match slot.at(stamp, read).await {
            Err(Error::Unreadable(cause)) => loaded.unreadable.push((name.into(), cause.into())),
            snapshot => loaded.readable.extend(snapshot?.as_ref().clone()),
        }
    }
    Ok(loaded)
}

pub async fn resolve_name(context: &Context, name_or_id: &str) -> Result<Option<String>> {
    let stamps = context.store.stamps().await?;
    if environment::names_and_stamps(&stamps).any(|(name, _)| name == name_or_id) {
        return Ok(Some(name_or_id.into()));
    }
    let all = load_at(context, &stamps, None).await?;
    let found = all.readable.iter().find(|it| it.environment.header.id == name_or_id);
    Ok(found.map(|it| it.environment.name.clone()))
}

pub(crate) fn no_environment(name: &str, stamps: &VersionStamps) -> Error {
    let known: Vec<_> = environment::names_and_stamps(stamps).map(|(name, _)| name).collect();
    let create = "`ancor up SPEC` or `ancor environment plan SPEC` makes one";
    let help = if known.is_empty() { create.into() } else { suggest(name, known) };
    Error::not_found("environment", name, help)
}
