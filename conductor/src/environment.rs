//! An environment's state, and its records in the store.

use std::collections::BTreeMap;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::{Origin, Seed};
use ancor_compiler::name::{Digest, SiteName};
use ancor_compiler::plan::{Plan, StepId, Waivers};
use ancor_compiler::requirement::Data;
use ancor_compiler::system::{Key, SystemModel};
use ancor_compiler::target::Target;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::store::{Record, Store, Write};
use crate::{Error, Result, files};

const HEADER: &str = "header";
pub(crate) const COMMITTED: &str = "committed";
pub(crate) const ACTIVE: &str = "active";
pub(crate) const PENDING: &str = "pending";
pub(crate) const TASK: &str = "task";
pub(crate) const FILES: &str = "files";
const NETWORK: &str = "network";
const INSTANCE: &str = "instance";
const DELTA: &str = "delta";
const FIREWALL: &str = "firewall";
const BUILD: &str = "build";
const WIRING: &str = "wiring";

#[derive(Clone, Debug)]
pub struct Environment {
    pub name: String,
    pub header: Header,
    pub model: SystemModel,
    /// The last change that ran to its end.
    pub committed: Option<Revision>,
    /// A change that has begun and not ended: it is running, has failed, or was interrupted.
    pub active: Option<Revision>,
    /// A change that has been planned and not begun.
    pub pending: Option<Pending>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    /// Every resource at a site carries it.
    pub id: String,
    pub seed: Seed,

    /// How many changes have begun.
    pub revision: u64,
    /// The last of them that changed the spec or the system. A plan made before it is stale.
    pub changed_at: u64,
    /// Whether removing it, or replacing its system with another, is refused.
    pub protected: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Revision {
    pub target: Target,
    /// What the target's blueprint was made from.
    pub recipe: Option<Recipe>,
    /// The environment's own site, for roles that name none. The first change fixes it.
    pub site: Option<SiteName>,
    /// For each site that the change knows, the kind of provider that it had.
    pub providers: BTreeMap<SiteName, String>,
    pub waivers: Waivers,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// The spec's file name and ARML.
    pub name: String,
    pub text: String,
    /// What its parameters were given.
    pub values: Data,
    /// The role library, if the spec draws on it. Later specs get the same one until asked otherwise.
    pub library: Option<Digest>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pending {
    /// The header's `changed_at` when it was planned. At any other it is stale.
    pub base: u64,
    pub revision: Revision,
    pub plan: Plan,
    pub planned_at: Timestamp,
}

/// The journal's entry for one step of the latest change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    pub id: StepId,
    #[serde(rename = "type")]
    pub kind: String,
    /// The step's `instance`, `role` or `site`, and its `reason`.
    pub arguments: BTreeMap<String, String>,
    pub state: TaskState,
    pub error: Option<String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskState {
    Pending,
    InProgress,
    /// It has not run, and will not until the change is resumed.
    Suspended,
    Completed,
    Error,
}

impl Revision {
    /// The bundles that it needs kept.
    pub fn files(&self) -> impl Iterator<Item = &Digest> {
        self.target.blueprint.files().chain(self.recipe.iter().flat_map(|recipe| &recipe.library))
    }
}

impl Task {
    /// The name of the instance, role or site that the step acts on.
    pub fn subject(&self) -> &str {
        let named = ["instance", "role", "site"].iter().find_map(|key| self.arguments.get(*key));
        named.map_or("", String::as_str)
    }
}

impl Environment {
    /// An environment that is not yet in the store.
    pub fn new(name: &str) -> Result<Self> {
        let random = || {
            let number = getrandom::u64().map_err(|it| Error::Site(format!("no randomness: {it}")));
            number.map(|number| format!("{number:016x}"))
        };
        let seed = Seed(random()? + &random()?);
        Ok(Self::empty(
            name,
            Header { id: random()?, seed, revision: 0, changed_at: 0, protected: false },
        ))
    }

    pub(crate) fn empty(name: &str, header: Header) -> Self {
        let (name, model) = (name.into(), SystemModel::default());
        Self { name, header, model, committed: None, active: None, pending: None }
    }

    pub async fn load(store: &dyn Store, name: &str) -> Result<Option<Self>> {
        let kinds =
            [HEADER, COMMITTED, ACTIVE, PENDING, NETWORK, INSTANCE, DELTA, FIREWALL, BUILD, WIRING];
        let records = store.read(name, &kinds).await?;
        let Some(header) = records.iter().find(|it| it.kind == HEADER) else { return Ok(None) };
        let mut this = Self::empty(name, decode(header)?);
        for record in &records {
            this.absorb(record)?;
        }
        let model = &this.model;
        for instance in model.instances.values() {
            let mut configs = instance.configs_in_use().chain(&instance.published);
            if !model.builds.contains_key(&instance.placement.build)
                || configs.any(|config| !model.wirings.contains_key(&config.wiring))
            {
                let name = &instance.placement.name;
                return Err(Error::Store(format!("the definition of {name} is missing")));
            }
        }
        Ok(Some(this))
    }

    fn absorb(&mut self, record: &Record) -> Result<()> {
        let (model, key) = (&mut self.model, record.key.as_str());
        match record.kind.as_str() {
            COMMITTED => self.committed = Some(decode(record)?),
            ACTIVE => self.active = Some(decode(record)?),
            PENDING => self.pending = Some(decode(record)?),
            NETWORK => _ = model.networks.insert(key.into(), decode(record)?),
            INSTANCE => _ = model.instances.insert(key.into(), decode(record)?),
            FIREWALL => _ = model.firewalls.insert(key.into(), decode(record)?),
            BUILD => _ = model.builds.insert(key.into(), decode(record)?),
            WIRING => _ = model.wirings.insert(key.into(), decode(record)?),
            DELTA => {
                let (role, generation, delta) = decode(record)?;
                model.views.entry(role).or_default().0.insert(generation, delta);
            }
            _ => {}
        }
        Ok(())
    }

    /// The last change that began.
    pub fn latest(&self) -> Option<&Revision> {
        self.active.as_ref().or(self.committed.as_ref())
    }

    /// The pending change, unless another has begun since it was planned.
    pub fn fresh_pending(&self) -> Option<&Pending> {
        self.pending.as_ref().filter(|pending| pending.base == self.header.changed_at)
    }

    /// Whether a change leaves both the system and the blueprint alone, so that other plans stay valid.
    pub(crate) fn is_left_as_it_is(&self, revision: &Revision, plan: &Plan) -> bool {
        let is_same = |it: &Revision| it.target.blueprint == revision.target.blueprint;
        plan.steps.is_empty()
            && self.active.is_none()
            && self.committed.as_ref().is_some_and(is_same)
    }

    /// `fate` completes "it cannot be ...".
    pub(crate) fn refuse_if_protected(&self, fate: &str) -> Result<()> {
        if !self.header.protected {
            return Ok(());
        }
        let name = &self.name;
        Err(Error::Refused(format!(
            "the environment `{name}` is protected, so it cannot be {fate}. To allow that, run \
             `ancor environment protect {name} --off`"
        )))
    }

    pub fn origin(&self) -> Origin<'_> {
        Origin {
            model: &self.model,
            previous: self.latest().map(|latest| &latest.target),
            committed: self.committed.as_ref().map(|committed| &committed.target),
            seed: &self.header.seed,
            revision: self.header.revision,
        }
    }

    pub(crate) fn write_header(&self) -> Result<Write> {
        put(HEADER, String::new(), Some(&self.header))
    }

    /// The write that brings one record of the model up to date.
    pub(crate) fn write_record(&self, key: &Key) -> Result<Write> {
        let model = &self.model;
        match key {
            Key::Network(site) => put(NETWORK, site.to_string(), model.networks.get(site)),
            Key::Instance(id) => put(INSTANCE, id.to_string(), model.instances.get(id)),
            Key::Firewall(role) => put(FIREWALL, role.to_string(), model.firewalls.get(role)),
            Key::Build(id) => put(BUILD, id.to_string(), model.builds.get(id)),
            Key::Wiring(id) => put(WIRING, id.to_string(), model.wirings.get(id)),
            Key::Delta(role, generation) => {
                let delta = model.views.get(role).and_then(|view| view.0.get(generation));
                let value = delta.map(|delta| (role, generation, delta));
                put(DELTA, format!("{role}/{generation}"), value.as_ref())
            }
        }
    }

    pub async fn load_files(&self, store: &dyn Store, digest: &Digest) -> Result<Bundle> {
        let bytes = store.get(&self.name, FILES, digest.as_str()).await?;
        let bundle = bytes.and_then(|bytes| files::from_tar(&bytes).ok());
        let whole = bundle.filter(|bundle| bundle.digest() == *digest);
        whole.ok_or_else(|| Error::Store(format!("the files {digest} are missing or damaged")))
    }
}

/// Writes a value as JSON, or deletes the record if there is none.
pub(crate) fn put(
    kind: &'static str,
    key: String,
    value: Option<&impl Serialize>,
) -> Result<Write> {
    let Some(value) = value else { return Ok(Write::Delete { kind, key }) };
    let value = serde_json::to_vec(value).map_err(|error| Error::Store(error.to_string()))?;
    Ok(Write::Put { kind, key, value })
}

pub(crate) fn decode<T: DeserializeOwned>(record: &Record) -> Result<T> {
    let Record { kind, key, value } = record;
    let damaged = |error| Error::Store(format!("the record {kind} {key} is damaged: {error}"));
    serde_json::from_slice(value).map_err(damaged)
}
