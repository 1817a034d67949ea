//! Seals all the secrets of a store with another key.
//!
//! A rekey takes every lease and computes every write before it changes anything. It then records
//! that it has begun, and moves each environment in one batch, so no environment ever has two keys.
//! Running it again after a crash moves whatever an old key still opens.

mod error;
mod key_files;
mod space;
mod substitution;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use ancor_store::Lease;
use async_trait::async_trait;
use serde::Serialize;

use super::key_record::{self, KeyRecord, UnfinishedRekey};
use super::{Context, catalogue, keys, kinds};
use crate::config::{Key, KeySource};
use crate::{Error, Result};
use error::RekeyError;
use key_files::NewKey;
use space::{Keys, Resealed};

#[derive(Debug, Serialize)]
pub struct Rekeyed {
    /// The environments that this run has moved to the new key.
    pub environments: Vec<String>,
    /// How many encrypted values this run has replaced, including former values and the templates'.
    pub secrets: usize,
    /// The file from which this machine reads its key, unless that is in `ANCOR_SECRET_KEY`.
    pub key_file: Option<PathBuf>,
    /// Whether the file or the variable has the new key. If not, the user must put it there.
    pub is_installed: bool,
    /// Where the key that was in `ANCOR_HOME` is now.
    pub old_key_file: Option<PathBuf>,
}

/// The lease and the writes of each environment, by name.
type Environments = BTreeMap<String, (Lease, Resealed)>;

/// Something outside the store that the key opens.
#[async_trait]
pub trait KeyUser: Sync {
    /// Makes it accept the new key too. Runs before the store changes.
    async fn accept(&self, old: &[Key], new: &Key) -> Result<()>;

    /// Makes it refuse the old keys. Runs once every secret has the new key.
    async fn revoke(&self, old: &[Key], new: &Key) -> Result<()>;
}

pub async fn rekey(
    context: &Context,
    new_key_file: &Path,
    user: Option<&dyn KeyUser>,
) -> Result<Rekeyed> {
    let is_home = matches!(context.config.key, KeySource::Home);
    let home_file = is_home.then(|| keys::home_file(context));
    let new = NewKey::read(new_key_file, is_home)?;
    let fingerprint = new.key.fingerprint();
    let is_installed =
        || keys::configured(context, "").is_ok_and(|it| it.fingerprint() == fingerprint);

    let lease = context.wait_for_lease(key_record::SPACE).await?;
    context.store.check().await?;
    kinds::refuse_unknown_key_kinds(context).await?;
    let record = KeyRecord::load(context).await?;
    let keys = Keys { old: old_keys(context, record.as_ref(), &new.key), new: new.key.clone() };
    let rekey = Rekey { context, keys, earlier: record.as_ref() };
    let mut environments = Environments::new();
    rekey.add_environments(&mut environments).await?;
    // A request's change waits for this lease while it holds its environment's, so take it last.
    let catalogue_lease = context.wait_for_lease(catalogue::SPACE).await?;
    let catalogue = rekey.reseal_catalogue(&environments).await?;
    let is_recorded = |it: &KeyRecord| it.fingerprint == fingerprint && it.unfinished.is_none();
    if is_installed()
        && record.as_ref().is_none_or(is_recorded)
        && environments.values().map(|it| &it.1).chain([&catalogue]).all(|it| it.secrets == 0)
    {
        return Err(RekeyError::SameKey(new_key_file.into()).into());
    }

    if let Some(user) = user {
        user.accept(&rekey.keys.old, &new.key).await?;
    }

    // The path of a pipe would be useless in a later message, but its key is copied to this file.
    let copy = home_file.as_deref().filter(|_| !new_key_file.is_file()).map(keys::next_file);
    let file = copy.unwrap_or(std::path::absolute(new_key_file).unwrap_or(new_key_file.into()));
    let file = file.display().to_string();
    let old_keys = rekey.keys.old.iter().map(|it| new.key.seal_key(it)).collect::<Result<_>>()?;
    let unfinished = Some(UnfinishedRekey { file: file.clone(), old_keys });
    KeyRecord { fingerprint: fingerprint.clone(), unfinished }.write(context, &lease).await?;
    let finish = async {
        home_file.iter().try_for_each(|it| new.put_beside(it))?;
        // From here on, no other environment can get its first secret. One may have done so since
        // the first listing.
        rekey.add_environments(&mut environments).await?;
        let (environments, secrets) = rekey.write(environments, catalogue_lease).await?;
        context.store.erase_deleted().await?;
        if let Some(user) = user {
            user.revoke(&rekey.keys.old, &new.key).await?;
        }
        let old_key_file = home_file.as_ref().map(|it| new.replace(it)).transpose()?.flatten();
        let finished = KeyRecord { fingerprint: fingerprint.clone(), unfinished: None };
        finished.write(context, &lease).await?;
        let key_file = match &context.config.key {
            KeySource::File(path) => Some(path.clone()),
            _ => home_file.clone(),
        };
        let is_installed = is_installed();
        Ok::<_, Error>(Rekeyed { environments, secrets, key_file, is_installed, old_key_file })
    };
    finish.await.map_err(|cause| RekeyError::Interrupted { cause: cause.into(), file }.into())
}

/// This machine's keys, and those that an unfinished rekey has stored, except for the new key.
fn old_keys(context: &Context, record: Option<&KeyRecord>, new: &Key) -> Vec<Key> {
    let own = [keys::all(context), vec![new.clone()]].concat();
    let stored = record.iter().flat_map(|it| &it.unfinished).flat_map(|it| &it.old_keys);
    let stored = stored.filter_map(|sealed| own.iter().find_map(|it| it.open_key(sealed)));
    let mut all: BTreeMap<_, _> =
        stored.chain(own.iter().cloned()).map(|it| (it.fingerprint(), it)).collect();
    all.remove(&new.fingerprint());
    all.into_values().collect()
}

struct Rekey<'a> {
    context: &'a Context,
    keys: Keys,
    /// The store's record before this run.
    earlier: Option<&'a KeyRecord>,
}

impl Rekey<'_> {
    /// Leases each environment that is not in `environments` yet, and computes its writes.
    async fn add_environments(&self, environments: &mut Environments) -> Result<()> {
        let mut names = self.context.environment_names().await?;
        names.retain(|it| !environments.contains_key(it));
        for name in names {
            let lease = self.context.store.lease(&name).await?;
            let resealed = self.keys.reseal_environment(self.context, &name).await?;
            self.refuse_unopened(&name, &resealed)?;
            environments.insert(name, (lease, resealed));
        }
        Ok(())
    }

    async fn reseal_catalogue(&self, environments: &Environments) -> Result<Resealed> {
        let digests: HashMap<_, _> =
            environments.values().flat_map(|it| it.1.substitution.digests.clone()).collect();
        let resealed = self.keys.reseal_catalogue(self.context, digests).await?;
        self.refuse_unopened(catalogue::SPACE, &resealed).map(|()| resealed)
    }

    fn refuse_unopened(&self, owner: &str, resealed: &Resealed) -> Result<()> {
        let Some(sealed) = &resealed.unopened else { return Ok(()) };
        let other = self.earlier.filter(|it| it.fingerprint != self.keys.new.fingerprint());
        if let Some(UnfinishedRekey { file, .. }) = other.and_then(|it| it.unfinished.clone()) {
            return Err(RekeyError::OtherRekeyUnfinished { owner: owner.into(), file }.into());
        }
        keys::that_opens(self.context, owner, sealed).map(drop)
    }

    /// Returns the environments that have changed, and the number of secrets.
    ///
    /// Only an environment's old records tell which of its digests change. The templates and the
    /// notes use those digests, so they are written first, and a crash cannot leave them behind.
    async fn write(
        &self,
        environments: Environments,
        catalogue_lease: Lease,
    ) -> Result<(Vec<String>, usize)> {
        let (store, mut moved) = (self.context.store(), Vec::new());
        let Resealed { batch, mut secrets, .. } = self.reseal_catalogue(&environments).await?;
        if !batch.is_empty() {
            store.write(&catalogue_lease, batch).await?;
        }
        for (name, (lease, resealed)) in environments.into_iter().filter(|it| it.1.1.secrets > 0) {
            resealed.rewrite_notes(self.context, &name).await?;
            store.write(&lease, resealed.batch).await?;
            tracing::debug!(environment = name, "sealed with the new key");
            secrets += resealed.secrets;
            moved.push(name);
        }
        Ok((moved, secrets))
    }
}
