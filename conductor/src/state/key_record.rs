//! The record of which key a store has, which exists once the store has been rekeyed.
//!
//! An environment with secrets needs no such record, because it is only ever sealed with the key
//! that opens those secrets. The record keeps an old key from sealing the first secret of another.

use ancor_compiler::name::Digest;
use ancor_compiler::secret;
use ancor_store::{Lease, Record};
use serde::{Deserialize, Serialize};

use super::catalogue::{self, Catalogue};
use super::state_file::StateFile;
use super::{Context, Environment, Revision, StateError, Vault};
use super::{decode, keys, put_only, record, snapshot};
use crate::Result;
use crate::config::{Key, SEALED};

/// A rekey holds the lease on this space from its start to its end.
pub(super) const SPACE: &str = "@keys";
pub(super) const KIND: &str = "key";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyRecord {
    /// The key that the latest rekey has moved the store to, or is moving it to.
    pub fingerprint: Digest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unfinished: Option<UnfinishedRekey>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct UnfinishedRekey {
    /// The file of the new key, as the user named it.
    pub file: String,
    /// The old keys, sealed with the new key, so that the new key alone can finish the rekey.
    pub old_keys: Vec<String>,
}

impl KeyRecord {
    pub async fn load(context: &Context) -> Result<Option<Self>> {
        record::get(context.store(), SPACE, KIND, "").await
    }

    pub async fn write(&self, context: &Context, lease: &Lease) -> Result<()> {
        Ok(context.store.write(lease, vec![put_only(KIND, self)?]).await?)
    }

    /// Returns the key for the first secret of an environment or of the templates.
    pub fn key(&self, context: &Context) -> Result<Key> {
        if let Some(UnfinishedRekey { file, .. }) = &self.unfinished {
            return Err(StateError::RekeyUnfinished { file: file.clone() }.into());
        }
        match keys::all(context).into_iter().find(|it| it.fingerprint() == self.fingerprint) {
            Some(key) => Ok(key),
            None => {
                let origin = keys::origin(context);
                Err(StateError::KeyReplaced { origin }.into())
            }
        }
    }
}

/// A rekey cannot see an environment that is not stored yet, so a change that was planned before
/// the rekey could store it with the old key. Hold the returned lease during the first write.
pub(crate) async fn hold_for_first_write(
    context: &Context,
    vault: &Vault,
    revision: &Revision,
) -> Result<Option<Lease>> {
    let name = &vault.environment;
    let is_sealed = vault.key.is_some() || sealed_texts(revision).next().is_some();
    if !is_sealed || context.store.stamps().await?.contains_key(name) {
        return Ok(None);
    }
    let lease = context.wait_for_lease(SPACE).await?;
    if let Some(record) = KeyRecord::load(context).await? {
        let key = record.key(context)?;
        if vault.key.as_ref().is_some_and(|it| it.fingerprint() != record.fingerprint)
            || sealed_texts(revision).any(|it| key.open(name, it).is_err())
        {
            return Err(StateError::RekeyedSincePlanning.into());
        }
    }
    Ok(Some(lease))
}

/// The secrets that a revision holds itself, unlike those of its channels.
pub(crate) fn sealed_texts(revision: &Revision) -> impl Iterator<Item = &str> {
    let values = revision.spec_source.iter().flat_map(|it| it.values.values());
    let roles = revision.target.blueprint.roles.values();
    let given = roles.flat_map(|it| it.role_config.secret_parameters());
    let references = values.flat_map(secret::references).chain(given);
    references.filter(|it| it.starts_with(SEALED))
}

/// Refuses a backup that would bring another key into a rekeyed store. Returns the backup's record
/// if the store must take it, which it does if it has neither a record nor a secret.
pub(super) async fn to_import(context: &Context, file: &StateFile) -> Result<Option<KeyRecord>> {
    let theirs = file.0.get(SPACE).into_iter().flatten().find(|it| it.kind == KIND);
    let theirs: Option<KeyRecord> = theirs.map(decode).transpose()?;
    match (KeyRecord::load(context).await?, theirs) {
        (ours, theirs) if ours == theirs => {}
        (Some(ours), _) => {
            for (space, records) in &file.0 {
                let Some(sealed) = sample(space, records)? else { continue };
                if ours.key(context)?.open(space, &sealed).is_err() {
                    return Err(StateError::ImportOfOtherKey { owner: space.clone() }.into());
                }
            }
        }
        (None, Some(theirs)) if !has_secrets(context).await? => return Ok(Some(theirs)),
        (None, Some(KeyRecord { unfinished: Some(_), .. })) => {
            return Err(StateError::ImportDuringRekey.into());
        }
        (None, _) => {}
    }
    Ok(None)
}

/// Refuses a copy of the store from before a rekey, which the repository keeps along with newer ones.
pub(crate) fn check_key_of_backup(context: &Context, file: &StateFile) -> Result<()> {
    let keys = keys::all(context);
    for (space, records) in &file.0 {
        if sample(space, records)?
            .is_some_and(|sealed| keys.iter().all(|it| it.open(space, &sealed).is_err()))
        {
            let (owner, origin) = (space.clone(), keys::origin(context));
            return Err(StateError::BackupOfOtherKey { owner, origin }.into());
        }
    }
    Ok(())
}

fn sample(space: &str, records: &[Record]) -> Result<Option<String>> {
    Ok(match space {
        catalogue::SPACE => Catalogue::from_records(records)?.sealed_texts().next().map(Into::into),
        _ if space.starts_with('@') => None,
        _ => Environment::from_records(space, records)?
            .and_then(|it| it.sealed_texts().next().map(Into::into)),
    })
}

async fn has_secrets(context: &Context) -> Result<bool> {
    let environments = snapshot::load_all(context).await?.readable;
    Ok(environments.iter().any(|it| it.has_secrets())
        || context.catalogue().await?.sealed_texts().next().is_some())
}
