//! Computes the writes that move one environment, or the templates, to the new key.

use std::collections::HashMap;

use ancor_store::{Record, Write};

use super::substitution::Substitution;
use crate::Result;
use crate::config::Key;
use crate::state::catalogue::{self, Catalogue};
use crate::state::record::FILES;
use crate::state::{Context, Environment, environment, kinds, notes};

pub(super) struct Keys {
    pub old: Vec<Key>,
    pub new: Key,
}

/// The writes for one space, which must be applied as one batch.
#[derive(Default)]
pub(super) struct Resealed {
    pub batch: Vec<Write>,
    /// How many distinct sealed texts the batch replaces.
    pub secrets: usize,
    pub substitution: Substitution,
    /// A secret that none of the keys opens.
    pub unopened: Option<String>,
}

impl Keys {
    pub async fn reseal_environment(&self, context: &Context, name: &str) -> Result<Resealed> {
        kinds::refuse_unknown_kinds(context, name).await?;
        let records = read(context, name).await?;
        let notes = read(context, &notes::space(name)).await?;
        let environment = Environment::from_records(name, &records)?;
        let planned = environment.as_ref().map(planned_role_configs).unwrap_or_default();
        let texts = texts(&records).chain(texts(&notes)).chain(planned.iter().map(String::as_str));
        let substitution = Substitution::new(name, &Vec::from_iter(texts), &self.old, &self.new)?;
        let unopened = self.unopened(name, environment.iter().flat_map(|it| it.sealed_texts()));
        if substitution.sealed.is_empty() {
            return Ok(Resealed { unopened, ..Resealed::default() });
        }

        let (mut batch, mut rewritten) = rewrite(&records, &substitution);
        rewritten.retain(|it| environment::KINDS.contains(&it.kind.as_str()));
        // Loading the result proves that every instance still finds its role's configuration.
        if let Some(mut environment) = Environment::from_records(name, &rewritten)? {
            *environment.header.rekeys.get_or_insert(0) += 1;
            batch.push(environment.write_header()?);
        }
        Ok(Resealed { batch, secrets: substitution.sealed.len(), substitution, unopened })
    }

    /// A request records its environment's blueprint, so this needs the environments' `digests`.
    pub async fn reseal_catalogue(
        &self,
        context: &Context,
        digests: HashMap<String, String>,
    ) -> Result<Resealed> {
        kinds::refuse_unknown_catalogue_kinds(context).await?;
        let (owner, records) = (catalogue::SPACE, read(context, catalogue::SPACE).await?);
        let unopened = self.unopened(owner, Catalogue::from_records(&records)?.sealed_texts());
        let texts = Vec::from_iter(texts(&records));
        let mut substitution = Substitution::new(owner, &texts, &self.old, &self.new)?;
        substitution.digests.extend(digests);
        let (batch, secrets) = (rewrite(&records, &substitution).0, substitution.sealed.len());
        Ok(Resealed { batch, secrets, substitution, unopened })
    }

    fn unopened<'a>(&self, owner: &str, mut all: impl Iterator<Item = &'a str>) -> Option<String> {
        let keys = || self.old.iter().chain([&self.new]);
        all.find(|sealed| keys().all(|it| it.open(owner, sealed).is_err())).map(Into::into)
    }
}

impl Resealed {
    /// No lease protects an environment's notes, so they are read again just before the write.
    pub async fn rewrite_notes(&self, context: &Context, name: &str) -> Result<()> {
        let (batch, _) = rewrite(&read(context, &notes::space(name)).await?, &self.substitution);
        if batch.is_empty() { Ok(()) } else { context.notes(name).write(batch).await }
    }
}

/// Reads all records except the users' files, which are large and hold nothing that ancor sealed.
async fn read(context: &Context, space: &str) -> Result<Vec<Record>> {
    let kinds = context.store.kinds(space).await?;
    let kinds: Vec<_> = kinds.iter().map(String::as_str).filter(|it| *it != FILES).collect();
    Ok(if kinds.is_empty() { Vec::new() } else { context.store.read(space, &kinds).await? })
}

fn texts(records: &[Record]) -> impl Iterator<Item = &str> {
    records.iter().filter_map(|it| str::from_utf8(&it.value).ok())
}

/// The steps of a pending plan can name configurations that no record has yet, because a rename
/// derives them when the change begins.
fn planned_role_configs(environment: &Environment) -> Vec<String> {
    let Some(pending) = environment.fresh_pending() else { return Vec::new() };
    let mut model = environment.model.clone();
    model.adopt(&pending.revision.target);
    model.role_configs.values().filter_map(|it| serde_json::to_string(it).ok()).collect()
}

/// Returns the writes for the records that change, and all the records as they will be.
fn rewrite(records: &[Record], substitution: &Substitution) -> (Vec<Write>, Vec<Record>) {
    let (mut deletes, mut puts, mut all) = (Vec::new(), Vec::new(), Vec::new());
    for old in records {
        let value = match str::from_utf8(&old.value) {
            Ok(text) => substitution.apply(text).into(),
            Err(_) => old.value.clone(),
        };
        let new = Record { kind: old.kind.clone(), key: substitution.apply(&old.key), value };
        if let Some(kind) = kinds::listed(&old.kind).filter(|_| new.key != old.key) {
            deletes.push(Write::Delete { kind, key: old.key.clone() });
        }
        puts.extend((new != *old).then(|| Write::Put(new.clone())));
        all.push(new);
    }
    deletes.append(&mut puts);
    (deletes, all)
}
