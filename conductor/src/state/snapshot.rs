//! Environments as they were last read. Every use checks the store's stamp, so none is ever stale,
//! and an environment that has not changed is not read again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::name::InstanceId;
use ancor_compiler::system::{Instance, SystemModel};
use ancor_store::Stamps;

use super::context::Context;
use super::environment::{self, Environment};
use crate::{Error, Result};

/// Something made from one space of the store.
#[derive(Default)]
pub(super) struct Cached<T>(tokio::sync::Mutex<Option<(i64, Arc<T>)>>);

#[derive(Default)]
pub(super) struct Snapshots(Mutex<HashMap<String, Arc<Slot>>>);

/// Empty if the environment was removed between reading its stamp and its records.
type Slot = Cached<Option<Arc<Snapshot>>>;

pub(crate) struct Snapshot {
    pub environment: Environment,
    planned: OnceLock<Option<SystemModel>>,
    has_secrets: OnceLock<bool>,
    /// By name and by id.
    instances: OnceLock<HashMap<String, InstanceId>>,
    answers: Mutex<Answers>,
}

/// One environment that cannot be read keeps nobody from reading the others.
#[derive(Default)]
pub(crate) struct LoadedEnvironments {
    pub readable: Vec<Arc<Snapshot>>,
    /// The name of each, and why.
    pub unreadable: Vec<(String, String)>,
    first_error: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl LoadedEnvironments {
    /// For an answer that could be wrong if it left any environment out.
    pub fn refuse_unreadable(&self) -> Result<()> {
        self.first_error.clone().map_or(Ok(()), |cause| Err(Error::Unreadable(cause.into())))
    }
}

/// Lookups that have been answered: by instance, and by whether secrets were revealed.
#[derive(Default)]
struct Answers {
    cached: HashMap<(InstanceId, bool), Arc<[u8]>>,
    bytes: usize,
}

/// Answers grow with importers times members. Those past this are written each time.
const MAX_ANSWER_BYTES: usize = 64 << 20;

impl<T> Cached<T> {
    /// Those who ask while it is being read wait for that one reading.
    pub async fn at(&self, stamp: i64, read: impl Future<Output = Result<T>>) -> Result<Arc<T>> {
        let mut cached = self.0.lock().await;
        match &*cached {
            Some((at, value)) if *at == stamp => Ok(value.clone()),
            _ => Ok(cached.insert((stamp, Arc::new(read.await?))).1.clone()),
        }
    }
}

impl Snapshot {
    /// The model with the pending plan's instances too.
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

    /// As it is, or else as it is planned.
    pub fn instance(&self, name_or_id: &str) -> Option<&Instance> {
        let actual = &self.environment.model.instances;
        let with_id = |id: &InstanceId| actual.get(id).or_else(|| self.planned().instances.get(id));
        let index = || {
            let ids = actual.keys().chain(self.planned().instances.keys());
            let mut all: Vec<_> = ids.filter_map(with_id).collect();
            all.sort_by_key(|it| it.precedence());
            let placements = all.into_iter().map(|it| &it.placement);
            placements
                .flat_map(|it| [it.name.clone(), it.id.to_string()].map(|key| (key, it.id.clone())))
                .collect()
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

/// Of the one environment that is named, if it exists, or else of all.
pub(crate) async fn load_at(
    context: &Context,
    stamps: &Stamps,
    only: Option<&str>,
) -> Result<LoadedEnvironments> {
    let wanted: Vec<_> = {
        let mut cached = context.cache.snapshots.0.lock().unwrap_or_else(PoisonError::into_inner);
        cached.retain(|name, _| stamps.contains_key(name));
        environment::among(stamps)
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
            Err(Error::Unreadable(cause)) => {
                loaded.unreadable.push((name.into(), cause.to_string()));
                loaded.first_error.get_or_insert(cause.into());
            }
            snapshot => loaded.readable.extend(snapshot?.as_ref().clone()),
        }
    }
    Ok(loaded)
}

/// The name of the environment that has this name or this id.
pub async fn resolve_name(context: &Context, name_or_id: &str) -> Result<Option<String>> {
    let stamps = context.store.stamps().await?;
    if environment::among(&stamps).any(|(name, _)| name == name_or_id) {
        return Ok(Some(name_or_id.into()));
    }
    let all = load_at(context, &stamps, None).await?;
    let loaded = all.readable.iter().find(|it| it.environment.header.id == name_or_id);
    Ok(loaded.map(|it| it.environment.name.clone()))
}

pub(crate) fn no_environment(name: &str, stamps: &Stamps) -> Error {
    let known: Vec<_> = environment::among(stamps).map(|(name, _)| name).collect();
    let create = "`ancor up SPEC` or `ancor environment plan SPEC` makes one";
    let help = if known.is_empty() { create.into() } else { suggest(name, known) };
    Error::NotFound { kind: "environment", name: name.into(), help }
}
