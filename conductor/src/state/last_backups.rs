//! Records how each role's backups have gone, so that reporting them needs no access to the repository.

use std::collections::BTreeMap;

use ancor_compiler::name::RoleName;
use ancor_store::Write;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Notes, decode, put, record};
use crate::Result;

/// A record's key is the role.
pub(crate) const KIND: &str = "backup";
/// A record's key sorts by time.
pub(crate) const RENAMES: &str = "backup_renames";
/// A record's key is a role that a change has set out to copy, until that backup has succeeded or failed.
pub(crate) const AWAITED: &str = "backup_awaited";
/// Holds the id of the backup that a change has taken first, until a change finishes. The key is the role.
pub(crate) const TAKEN_FIRST: &str = "backup_taken_first";

/// The roles that one change has renamed. Their earlier backups have the old names in the repository.
#[derive(Serialize, Deserialize)]
pub(crate) struct Renames {
    pub environment_id: String,
    pub at: Timestamp,
    pub new_names: BTreeMap<RoleName, RoleName>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LastBackup {
    /// The id of the last good backup.
    pub id: Option<String>,
    /// When that backup began.
    pub created_at: Option<Timestamp>,
    /// Why the latest attempt failed, if it did.
    pub error: Option<String>,
}

impl Notes<'_> {
    pub async fn last_backups(&self) -> Result<BTreeMap<RoleName, LastBackup>> {
        let records = self.read(KIND).await?;
        records.iter().map(|it| Ok((it.key.as_str().into(), decode(it)?))).collect()
    }

    pub(crate) async fn renames(&self) -> Result<Vec<Renames>> {
        self.read(RENAMES).await?.iter().map(decode).collect()
    }

    pub(crate) async fn record_renames(&self, renames: &Renames) -> Result<()> {
        let (last, names) = (self.last_backups().await?, &renames.new_names);
        let key = format!("{:020}", renames.at.as_millisecond());
        let mut batch = vec![put(RENAMES, key, Some(renames))?];
        let mut moved = BTreeMap::from_iter(names.keys().map(|old| (old, None)));
        moved.extend(names.iter().map(|(old, new)| (new, last.get(old))));
        for (role, last) in moved {
            batch.push(put(KIND, role.to_string(), last)?);
        }
        self.write(batch).await
    }

    pub async fn set_last_backup(&self, role: &RoleName, last: &LastBackup) -> Result<()> {
        let settled = Write::Delete { kind: AWAITED, key: role.to_string() };
        self.write(vec![put(KIND, role.to_string(), Some(last))?, settled]).await
    }

    pub(crate) async fn await_backup(&self, role: &RoleName) -> Result<()> {
        self.write(vec![put(AWAITED, role.to_string(), Some(&Timestamp::now()))?]).await
    }

    pub(crate) async fn awaited_backups(&self) -> Result<Vec<RoleName>> {
        Ok(self
            .store
            .keys(&self.space, AWAITED)
            .await?
            .iter()
            .map(|it| it.as_str().into())
            .collect())
    }

    pub(crate) async fn set_taken_first(&self, role: &RoleName, id: &str) -> Result<()> {
        self.write(vec![put(TAKEN_FIRST, role.to_string(), Some(&id))?]).await
    }

    pub(crate) async fn was_taken_first(&self, role: &RoleName) -> Result<bool> {
        Ok(self.store.get(&self.space, TAKEN_FIRST, role.as_str()).await?.is_some())
    }

    pub async fn record_backup_failure(&self, role: &RoleName, error: String) -> Result<()> {
        let last = record::get(self.store, &self.space, KIND, role.as_str()).await?;
        self.set_last_backup(role, &LastBackup { error: Some(error), ..last.unwrap_or_default() })
            .await
    }
}
