//! The history of finished changes, and the specs that a rollback can return to.

use std::collections::{BTreeSet, HashSet};

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::name::Digest;
use ancor_compiler::plan::{ChangeAction, Plan};
use ancor_compiler::requirement::Data;
use ancor_compiler::secret;
use ancor_compiler::target::Purpose;
use ancor_store::{Store, Write};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::record::get;
use super::{Environment, Revision, SpecSource, StateError, decode, put};
use crate::Result;

pub(crate) const ENTRY: &str = "history";
pub(crate) const SPEC: &str = "spec";

/// Specs have a separate limit, so that frequent scaling does not evict the spec for a rollback.
const KEPT_CHANGES: usize = 100;
const KEPT_SPECS: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    pub revision: u64,
    pub finished_at: Timestamp,
    pub purpose: Purpose,
    /// A digest of the blueprint and the parameter values, which covers the spec's files too.
    pub spec: Digest,
    pub files: BTreeSet<Digest>,
    pub added: usize,
    pub reconfigured: usize,
    pub removed: usize,
    /// The supervisor's reason, if the supervisor started the change.
    #[serde(default)]
    pub cause: Option<String>,
    /// Who started the change: a user, the name of a token, or `supervisor`. ancor 0.1.0 did not
    /// record this.
    #[serde(default)]
    pub actor: Option<String>,
}

/// A spec is stored once for all the entries that share it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Spec {
    pub blueprint: Blueprint,
    #[serde(rename = "recipe")]
    pub spec_source: Option<SpecSource>,
}

/// Returns the history, oldest first.
pub(crate) async fn entries(store: &dyn Store, environment: &str) -> Result<Vec<Entry>> {
    store.read(environment, &[ENTRY]).await?.iter().map(decode).collect()
}

/// Returns the parameter values of every spec in the history.
pub(crate) async fn values(store: &dyn Store, environment: &str) -> Result<Vec<Value>> {
    let records = store.read(environment, &[SPEC]).await?;
    let specs = records.iter().map(decode).collect::<Result<Vec<Spec>>>()?;
    let sources = specs.into_iter().filter_map(|it| it.spec_source);
    Ok(sources.flat_map(|it| it.values.into_values()).collect())
}

/// The value that each secret parameter had in the last change that gave it one.
pub(crate) async fn newest_secrets(store: &dyn Store, environment: &str) -> Result<Data> {
    let (mut newest, mut seen) = (Data::new(), HashSet::new());
    let entries = entries(store, environment).await?;
    for entry in entries.iter().rev().filter(|it| seen.insert(&it.spec)) {
        let spec = get::<Spec>(store, environment, SPEC, entry.spec.as_str()).await?;
        let values = spec.into_iter().filter_map(|it| it.spec_source).flat_map(|it| it.values);
        for (name, value) in values.filter(|it| secret::reference(&it.1).is_some()) {
            newest.entry(name).or_insert(value);
        }
    }
    Ok(newest)
}

pub(crate) fn counts(plan: &Plan) -> [usize; 3] {
    let count = |action| plan.changes.iter().filter(|change| change.action == action).count();
    [ChangeAction::Add, ChangeAction::Reconfigure, ChangeAction::Remove].map(count)
}

/// Adds a change to `entries`, drops the oldest entries, and returns the matching writes.
pub(crate) fn append(
    entries: &mut Vec<Entry>,
    number: u64,
    revision: &Revision,
    [added, reconfigured, removed]: [usize; 3],
) -> Result<Vec<Write>> {
    let entry = Entry {
        revision: number,
        finished_at: Timestamp::now(),
        purpose: revision.target.purpose,
        spec: spec_digest(revision),
        files: revision.files().cloned().collect(),
        added,
        reconfigured,
        removed,
        cause: revision.cause.clone(),
        actor: revision.actor.clone(),
    };
    let key = |entry: &Entry| format!("{:020}", entry.revision);
    let mut batch = vec![put(ENTRY, key(&entry), Some(&entry))?];
    // A spec's latest entry is kept longest, so the stored spec must match that entry's files.
    if entries.last().is_none_or(|last| (&last.spec, &last.files) != (&entry.spec, &entry.files)) {
        let blueprint = revision.target.blueprint.without_versions();
        let spec = Spec { blueprint, spec_source: revision.spec_source.clone() };
        batch.push(put(SPEC, entry.spec.to_string(), Some(&spec))?);
    }
    entries.push(entry);

    let (mut seen, mut kept) = (HashSet::new(), Vec::new());
    for (age, entry) in entries.drain(..).rev().enumerate() {
        let is_latest_of_spec = seen.insert(entry.spec.clone());
        if age < KEPT_CHANGES || (is_latest_of_spec && seen.len() <= KEPT_SPECS) {
            kept.push(entry);
            continue;
        }
        batch.push(Write::Delete { kind: ENTRY, key: key(&entry) });
        if is_latest_of_spec {
            batch.push(Write::Delete { kind: SPEC, key: entry.spec.to_string() });
        }
    }
    entries.extend(kept.into_iter().rev());
    Ok(batch)
}

fn spec_digest(revision: &Revision) -> Digest {
    digest_of(&revision.target.blueprint, revision.spec_source.as_ref())
}

pub(super) fn digest_of(blueprint: &Blueprint, spec_source: Option<&SpecSource>) -> Digest {
    let values = serde_json::json!(spec_source.map(|it| &it.values));
    Digest::of_parts([blueprint.spec_id().as_str(), &values.to_string()])
}

/// Fails if [`append`] could overwrite a stored spec that this ancor cannot read completely.
pub(crate) async fn check_overwritten_spec(
    store: &dyn Store,
    environment: &str,
    revision: &Revision,
) -> Result<()> {
    get::<Spec>(store, environment, SPEC, spec_digest(revision).as_str()).await.map(drop)
}

pub(crate) async fn spec_to_restore(
    store: &dyn Store,
    environment: &Environment,
    revision: Option<u64>,
) -> Result<Spec> {
    let entries = entries(store, &environment.name).await?;
    let Some(current) = entries.last() else {
        return Err(StateError::NeverDeployed { environment: environment.name.clone() }.into());
    };
    let entry = match (revision, environment.active.as_ref().map(|it| it.target.purpose)) {
        (Some(revision), _) => {
            let found = entries.iter().find(|entry| entry.revision == revision);
            found.ok_or(StateError::NoSuchRevision { revision })?
        }
        (None, Some(Purpose::Scale)) => return Err(StateError::RollbackOfScaling.into()),
        (None, Some(_)) => current,
        (None, None) => {
            entries.iter().rfind(|it| it.spec != current.spec).ok_or(StateError::NoEarlierSpec)?
        }
    };
    let spec = get(store, &environment.name, SPEC, entry.spec.as_str()).await?;
    Ok(spec.ok_or(StateError::MissingSpec { revision: entry.revision })?)
}

#[cfg(test)]
mod tests {
    use ancor_compiler::blueprint::GoalBlueprint;
    use ancor_compiler::target::Target;

    use super::*;

    #[test]
    fn old_changes_are_dropped_but_the_latest_of_each_recent_spec_stays() {
        let (mut entries, mut deleted_specs) = (Vec::new(), 0);
        for number in 1..=200 {
            let mut target = Target::teardown();
            let goal = GoalBlueprint { label: Default::default(), roles: Vec::new() };
            target.blueprint.goals.insert(number.min(30).to_string(), goal);
            let revision = Revision {
                target,
                spec_source: None,
                site: None,
                providers: Default::default(),
                waivers: Default::default(),
                cause: None,
                actor: None,
            };
            let batch = append(&mut entries, number, &revision, [0; 3]).unwrap();
            deleted_specs +=
                batch.iter().filter(|it| matches!(it, Write::Delete { kind: SPEC, .. })).count();
        }
        assert!(entries.iter().map(|entry| entry.revision).eq((11..=29).chain(101..=200)));
        assert_eq!(deleted_specs, 10);
    }
}
