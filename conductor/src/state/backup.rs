//! Exports all state from a store, and imports it into a store.

use ancor_store::{Record, Write};

use super::environment::RUN;
use super::key_record::{self, KeyRecord};
use super::kinds::OUTBOX;
use super::state_file::StateFile;
use super::token::{self, Stored};
use super::{
    Context, Run, StateError, catalogue, decode, drained_hosts, notes, put_only, sessions,
    used_repository,
};
use crate::Result;
use crate::config::Key;

/// Reads each environment as one consistent snapshot, even while a change is running.
pub async fn export(context: &Context) -> Result<StateFile> {
    // An incomplete backup could overwrite a complete one, so check the store first.
    context.store.check().await?;
    let (mut file, key) = (StateFile::default(), KeyRecord::load(context).await?);
    let is_exported =
        |it: &&String| ![OUTBOX, sessions::SPACE, used_repository::SPACE].contains(&it.as_str());
    for space in context.store.stamps().await?.keys().filter(is_exported) {
        let records = context.store.read(space, &[]).await?;
        file.0.extend((!records.is_empty()).then(|| (space.clone(), records)));
    }
    // The environments may have two keys now, and the file's record would not say so.
    if KeyRecord::load(context).await? != key {
        return Err(StateError::RekeyedDuringExport.into());
    }
    Ok(file)
}

/// Adds the file's environments, templates, requests, drained hosts and tokens to the store. Each
/// environment is imported atomically, and an interrupted import can be repeated.
pub async fn import(context: &Context, file: StateFile, replace: bool) -> Result<()> {
    let key_lease = context.wait_for_lease(key_record::SPACE).await?;
    let key = key_record::to_import(context, &file).await?;
    let mut spaces = file.0;
    spaces.values_mut().flatten().filter(|it| it.kind == RUN).try_for_each(mark_run_ended)?;
    if spaces.contains_key(token::SPACE) {
        // A revoked token overwrites the stored record, so this ancor must be able to read it.
        token::list(context).await?;
    }
    let (tokens, mut leases) = (spaces.remove(token::SPACE), Vec::new());
    for (name, records) in spaces.iter().filter(|(space, _)| !space.starts_with('@')) {
        let lease = context.store.lease(name).await?;
        let present = context.store.read(name, &[]).await?;
        if !replace && !present.is_empty() && present != *records {
            return Err(StateError::ImportConflict { name: name.clone() }.into());
        }
        leases.push(lease);
    }
    if let Some(key) = key {
        key.write(context, &key_lease).await?;
    }
    let replace_with = |records: Option<Vec<Record>>| {
        let puts = records.into_iter().flatten().map(Write::Put);
        [Write::DeleteAll].into_iter().chain(puts).collect()
    };
    for lease in leases {
        let notes = notes::space(&lease.space);
        context.store.write(&lease, replace_with(spaces.remove(&lease.space))).await?;
        context.store.write_unleased(&notes, replace_with(spaces.remove(&notes))).await?;
    }

    if let Some(mut records) = spaces.remove(catalogue::SPACE) {
        let lease = context.wait_for_lease(catalogue::SPACE).await?;
        let present = context.store.read(catalogue::SPACE, &[]).await?;
        records.retain(|it| {
            replace || !present.iter().any(|own| (&own.kind, &own.key) == (&it.kind, &it.key))
        });
        context.store.write(&lease, records.into_iter().map(Write::Put).collect()).await?;
    }

    if let Some(records) = spaces.remove(drained_hosts::SPACE) {
        let puts = records.into_iter().map(Write::Put).collect();
        context.store.write_unleased(drained_hosts::SPACE, puts).await?;
    }

    let Some(tokens) = tokens else { return Ok(()) };
    let lease = context.wait_for_lease(token::SPACE).await?;
    let (known, mut batch) = (context.store.keys(token::SPACE, token::KIND).await?, Vec::new());
    for record in tokens {
        // A token stays revoked if the file or the store has revoked it.
        if !known.contains(&record.key) || decode::<Stored>(&record)?.token.revoked_at.is_some() {
            batch.push(Write::Put(record));
        }
    }
    Ok(context.store.write(&lease, batch).await?)
}

/// The instances have changed since the backup, so no server may resume this run automatically.
fn mark_run_ended(record: &mut Record) -> Result<()> {
    let run: Run = decode(record)?;
    if run.error.is_none() {
        let error = Some("it was running when the state was exported".into());
        record.value = serde_json::json!(Run { error, ..run }).to_string().into();
    }
    Ok(())
}

/// Turns an export from the last moment of a rekey into one from just after it.
pub(crate) fn as_rekeyed(mut file: StateFile, new: &Key) -> Result<StateFile> {
    let finished = KeyRecord { fingerprint: new.fingerprint(), unfinished: None };
    if let Write::Put(record) = put_only(key_record::KIND, &finished)? {
        file.0.insert(key_record::SPACE.into(), vec![record]);
    }
    Ok(file)
}
