//! The state of an environment, and how it is loaded from and written to the store's records.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ancor_compiler::arml::{self, Values};
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::{Baseline, Seed};
use ancor_compiler::name::{Digest, SiteName};
use ancor_compiler::plan::{Plan, StepId, Waivers};
use ancor_compiler::requirement::Data;
use ancor_compiler::secret;
use ancor_compiler::system::{Instance, Key, Observed, SystemModel};
use ancor_compiler::target::{Purpose, Target};
use ancor_store::{Record, Store, VersionStamps, Write};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::credentials::Issued;
use super::record::load_files;
use super::{ProtectedAction, StateError, decode, put, put_only};
use crate::config::SEALED;
use crate::source::confidential::is_name;
use crate::{Error, Result, random};

const HEADER: &str = "header";
pub(crate) const COMMITTED: &str = "committed";
pub(crate) const ACTIVE: &str = "active";
pub(crate) const PENDING: &str = "pending";
pub(crate) const RUN: &str = "run";
pub(crate) const TASK: &str = "task";

const NETWORK: &str = "network";
pub(crate) const INSTANCE: &str = "instance";
const DELTA: &str = "delta";
const FIREWALL: &str = "firewall";
const VOLUME: &str = "volume";
pub(crate) const SECRET: &str = "secret";
pub(crate) const ISSUED: &str = "issued";
const FLOATING_IP: &str = "outer";
const HOST_KEY: &str = "host_key";
const MIGRATED: &str = "migrated";
const BUILD: &str = "build";
const ROLE_CONFIG: &str = "wiring";

/// The kinds of record that make up an [`Environment`].
pub(crate) const KINDS: &[&str] = &[
    HEADER,
    COMMITTED,
    ACTIVE,
    PENDING,
    RUN,
    NETWORK,
    INSTANCE,
    DELTA,
    FIREWALL,
    BUILD,
    ROLE_CONFIG,
    VOLUME,
    SECRET,
    ISSUED,
    FLOATING_IP,
    HOST_KEY,
    MIGRATED,
];

#[derive(Clone, Debug)]
pub struct Environment {
    pub name: String,
    pub header: Header,
    pub model: SystemModel,
    /// The last change that finished.
    pub committed: Option<Revision>,
    /// The unfinished change, which is running, has failed or was interrupted.
    pub active: Option<Revision>,
    /// The change that has been planned but not committed.
    pub pending: Option<Pending>,
    /// Set if a server has accepted the `active` change.
    pub run: Option<Run>,
    /// Encrypted secrets, by reference. One that no role uses is kept, since a volume may need it.
    pub secrets: Arc<BTreeMap<String, String>>,
    /// The ages of the secrets and certificates in use.
    pub issued: Arc<BTreeMap<String, Issued>>,
}

/// The options and progress that another server needs to take over a change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub id: String,
    pub parallelism: Option<usize>,
    pub retries: usize,
    /// How many times a server has died while it ran the change.
    pub takeovers: u32,
    /// Why the run ended unfinished. No server takes over a run that has an error.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    /// Every resource at a site is tagged with this id.
    pub id: String,
    pub seed: Seed,
    /// The `ANCOR_HOME` of the first change, where a `local` site keeps its instances.
    pub home: Option<PathBuf>,
    /// How many changes have begun.
    pub revision: u64,
    /// The last revision that changed the spec or the system. A plan from before then is stale.
    pub changed_at: u64,
    /// Whether each [`ProtectedAction`] is refused.
    pub protected: bool,
    /// Set when a removal leaves volumes behind, and cleared when the next change finishes.
    #[serde(rename = "remains", default, skip_serializing_if = "Option::is_none")]
    pub tombstone: Option<Tombstone>,
    /// How many rekeys have moved the environment's secrets. Each makes plan files stale.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rekeys: Option<u64>,
}

/// The data that a removed environment needs in order to use its volumes again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tombstone {
    pub site: Option<SiteName>,
    /// The values of the secret parameters.
    pub values: Data,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Revision {
    pub target: Target,
    #[serde(rename = "recipe")]
    pub spec_source: Option<SpecSource>,
    /// The environment's own site, for roles that name none. The first change fixes it.
    pub site: Option<SiteName>,
    /// The kind of provider that each site had at the time of the change.
    pub providers: BTreeMap<SiteName, String>,
    pub waivers: Waivers,
    /// The supervisor's reason, if the supervisor started the change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The user, or the name of the token, that started the change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpecSource {
    pub name: String,
    pub text: String,
    pub values: Data,
    /// The role library, if the spec uses it. Later specs keep it until a user upgrades it.
    pub library: Option<Digest>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pending {
    /// The header's `changed_at` at planning time. The plan is stale once the two differ.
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
    pub started_at: Option<Timestamp>,
    pub updated_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TaskState {
    Pending,
    InProgress,
    /// The step has not run, and will not run until the change is resumed.
    Suspended,
    Completed,
    Error,
}

impl Header {
    pub(crate) fn new(id: String, seed: Seed) -> Self {
        let (home, tombstone, rekeys) = Default::default();
        Self { id, seed, home, revision: 0, changed_at: 0, protected: false, tombstone, rekeys }
    }
}

impl Revision {
    /// The bundles that the store must keep for this revision.
    pub fn files(&self) -> impl Iterator<Item = &Digest> {
        let library = self.spec_source.iter().flat_map(|source| &source.library);
        self.target.blueprint.files().chain(library)
    }

    /// Whether the supervisor started the change and may finish it. A removal is left to a user.
    pub(crate) fn is_supervisors(&self) -> bool {
        self.cause.is_some() && self.target.purpose != Purpose::Teardown
    }
}

impl SpecSource {
    pub(crate) fn check(&self) -> arml::Checked {
        let values = Values { kept: self.values.clone(), ..Values::default() };
        arml::check(&Source::new(&self.name, self.text.as_str()), &values)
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
    pub fn new(name: &str) -> Result<Self> {
        Ok(Self::empty(name, Header::new(random::hex(1), Seed(random::hex(2)))))
    }

    pub(crate) fn empty(name: &str, header: Header) -> Self {
        let (model, committed, active, pending, run, secrets, issued) = Default::default();
        Self { name: name.into(), header, model, committed, active, pending, run, secrets, issued }
    }

    pub async fn load(store: &dyn Store, name: &str) -> Result<Option<Self>> {
        Self::from_records(name, &store.read(name, KINDS).await?)
    }

    pub(crate) fn from_records(name: &str, records: &[Record]) -> Result<Option<Self>> {
        let Some(header) = records.iter().find(|it| it.kind == HEADER) else { return Ok(None) };
        let mut this = Self::empty(name, decode(header)?);
        for record in records {
            this.apply_record(record)?;
        }
        let model = &this.model;
        for instance in model.instances.values() {
            let mut configs = instance.configs_in_use().chain(&instance.published);
            if !model.builds.contains_key(&instance.placement.build)
                || configs.any(|config| !model.role_configs.contains_key(&config.role_config))
            {
                let instance = instance.placement.name.clone();
                return Err(StateError::MissingDefinition { instance }.into());
            }
        }
        Ok(Some(this))
    }

    fn apply_record(&mut self, record: &Record) -> Result<()> {
        let (model, key) = (&mut self.model, record.key.as_str());
        match record.kind.as_str() {
            COMMITTED => self.committed = Some(decode(record)?),
            ACTIVE => self.active = Some(decode(record)?),
            PENDING => self.pending = Some(decode(record)?),
            RUN => self.run = Some(decode(record)?),
            NETWORK => _ = model.networks.insert(key.into(), decode(record)?),
            INSTANCE => _ = model.instances.insert(key.into(), decode(record)?),
            FIREWALL => _ = model.firewalls.insert(key.into(), decode(record)?),
            BUILD => _ = model.builds.insert(key.into(), decode(record)?),
            ROLE_CONFIG => _ = model.role_configs.insert(key.into(), decode(record)?),
            VOLUME => _ = model.volumes.insert(key.into(), decode(record)?),
            SECRET => _ = Arc::make_mut(&mut self.secrets).insert(key.into(), decode(record)?),
            ISSUED => _ = Arc::make_mut(&mut self.issued).insert(key.into(), decode(record)?),
            HOST_KEY => _ = model.host_keys.insert(key.into(), decode(record)?),
            MIGRATED => _ = model.migrated.insert(key.into(), decode(record)?),
            FLOATING_IP => model.floating_ips.extend([decode::<(_, _)>(record)?]),
            DELTA => {
                let (role, generation, delta) = decode(record)?;
                model.views.entry(role).or_default().0.insert(generation, delta);
            }
            _ => {}
        }
        Ok(())
    }

    pub fn latest(&self) -> Option<&Revision> {
        self.active.as_ref().or(self.committed.as_ref())
    }

    /// The committed revision, followed by the unfinished one.
    pub(crate) fn revisions(&self) -> impl Iterator<Item = &Revision> {
        self.committed.iter().chain(&self.active)
    }

    /// The run of a change that a server is running, or is due to take over.
    pub(crate) fn live_run(&self) -> Option<&Run> {
        self.run.as_ref().filter(|it| it.error.is_none())
    }

    /// Whether only the environment's volumes and their secrets are left.
    pub fn is_removed(&self) -> bool {
        self.header.tombstone.is_some() && self.latest().is_none()
    }

    /// Every encrypted text in the environment, except for those in its history.
    pub(crate) fn sealed_texts(&self) -> impl Iterator<Item = &str> {
        let revisions = self.revisions().chain(self.pending.iter().map(|it| &it.revision));
        let values = revisions.filter_map(|it| Some(&it.spec_source.as_ref()?.values));
        let data = values.chain(self.header.tombstone.iter().map(|it| &it.values));
        let given = self.model.role_configs.values().flat_map(|it| it.secret_parameters());
        let references = data.flat_map(Data::values).flat_map(secret::references).chain(given);
        let inline = references.filter(|it| it.starts_with(SEALED));
        self.secrets.values().map(String::as_str).chain(inline)
    }

    /// The writes that delete every record except those that retained volumes need.
    pub(crate) fn write_tombstone(&self) -> Result<Vec<Write>> {
        let mut batch = vec![Write::DeleteAll];
        if self.model.volumes.is_empty() {
            return Ok(batch);
        }
        batch.push(self.write_header()?);
        for id in self.model.volumes.keys() {
            batch.push(self.write_record(&Key::Volume(id.clone()))?);
        }
        // No volume needs an authority, or the values of a rotation besides the newest.
        for (reference, sealed) in self.secrets.iter().filter(|it| !it.0.contains('#')) {
            batch.push(put(SECRET, reference.clone(), Some(sealed))?);
        }
        for (key, issued) in self.issued.iter().filter(|it| it.1.expires_at.is_none()) {
            batch.push(put(ISSUED, key.clone(), Some(issued))?);
        }
        Ok(batch)
    }

    /// The pending change, unless another has begun since it was planned.
    pub fn fresh_pending(&self) -> Option<&Pending> {
        self.pending.as_ref().filter(|pending| pending.base == self.header.changed_at)
    }

    /// Whether a change alters neither the system nor the blueprint, so other plans stay valid.
    pub(crate) fn is_unchanged_by(&self, revision: &Revision, plan: &Plan) -> bool {
        let is_same = |it: &Revision| it.target.blueprint == revision.target.blueprint;
        plan.steps.is_empty()
            && revision.target.faults.is_empty()
            && self.active.is_none()
            && self.committed.as_ref().is_some_and(is_same)
    }

    pub(crate) fn refuse_if_protected(&self, action: ProtectedAction) -> Result<()> {
        if self.header.protected {
            return Err(StateError::Protected { name: self.name.clone(), action }.into());
        }
        Ok(())
    }

    pub fn baseline(&self) -> Baseline<'_> {
        Baseline {
            model: &self.model,
            observed: Observed::NOTHING,
            previous: self.latest().map(|latest| &latest.target),
            committed: self.committed.as_ref().map(|committed| &committed.target),
            seed: &self.header.seed,
            revision: self.header.revision,
        }
    }

    /// Begins a new revision, which makes stored plans stale, and returns the header's write.
    pub(crate) fn outdate_plans(&mut self) -> Result<Write> {
        self.header.revision += 1;
        self.header.changed_at = self.header.revision;
        self.write_header()
    }

    pub(crate) fn write_header(&self) -> Result<Write> {
        put_only(HEADER, &self.header)
    }

    pub(crate) fn write_record(&self, key: &Key) -> Result<Write> {
        let model = &self.model;
        match key {
            Key::Network(site) => put(NETWORK, site.to_string(), model.networks.get(site)),
            Key::Instance(id) => put(INSTANCE, id.to_string(), model.instances.get(id)),
            Key::Firewall(role) => put(FIREWALL, role.to_string(), model.firewalls.get(role)),
            Key::Volume(id) => put(VOLUME, id.to_string(), model.volumes.get(id)),
            Key::HostKey(id) => put(HOST_KEY, id.to_string(), model.host_keys.get(id)),
            Key::Migrated(role) => put(MIGRATED, role.to_string(), model.migrated.get(role)),
            Key::FloatingIp(planned) => {
                let pair = model.floating_ips.get_key_value(planned);
                put(FLOATING_IP, planned.to_string(), pair.as_ref())
            }
            Key::Build(id) => put(BUILD, id.to_string(), model.builds.get(id)),
            Key::RoleConfig(id) => put(ROLE_CONFIG, id.to_string(), model.role_configs.get(id)),
            Key::Delta(role, generation) => {
                let delta = model.views.get(role).and_then(|view| view.0.get(generation));
                let value = delta.map(|delta| (role, generation, delta));
                put(DELTA, format!("{role}/{generation}"), value.as_ref())
            }
        }
    }

    pub async fn load_files(&self, store: &dyn Store, digest: &Digest) -> Result<Bundle> {
        load_files(store, &self.name, digest).await
    }
}

/// An environment's name becomes part of file, network and container names.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if name.len() <= 63 && starts_well && is_name(name) {
        return Ok(());
    }
    Err(StateError::InvalidName { name: name.into() }.into())
}

/// The name and stamp of each environment. Spaces that start with `@` are not environments.
pub(crate) fn names_and_stamps(stamps: &VersionStamps) -> impl Iterator<Item = (&str, i64)> {
    let environments = stamps.iter().filter(|(space, _)| !space.starts_with('@'));
    environments.map(|(name, stamp)| (name.as_str(), *stamp))
}

pub(crate) fn find_instance<'a>(model: &'a SystemModel, name: &str) -> Result<&'a Instance> {
    let known = model.instances.values().map(|it| it.placement.name.as_str());
    model.instance_named(name).ok_or_else(|| Error::unknown("instance", name, known))
}
