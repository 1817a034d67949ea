//! How backups are laid out as restic's snapshots.
//!
//! Each archive is a snapshot. A backup exists only once a further snapshot, its record, names all its
//! archives in its tags, so an archive that was cut short belongs to no backup. The record's content
//! is an export of the store. A record without a role is a backup of the store alone.

use ancor_compiler::backup::{Archive, Contents};
use ancor_compiler::name::RoleName;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::restic::Snapshot;

pub(super) const RECORD_TAG: &str = "ancor-record";
pub(super) const ARCHIVE_TAG: &str = "ancor-archive";
pub(super) const STATE_FILE: &str = "state.jsonl";
pub(super) const ARCHIVE_FILE: &str = "data.tar";
/// Restic shows this much of a snapshot's id too.
const ID_LENGTH: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Backup {
    pub id: String,
    pub environment: String,
    pub role: RoleName,
    /// When the backup began. It has every write that was acknowledged before then.
    pub created_at: Timestamp,
    /// The bytes of data, before restic compresses and deduplicates them.
    pub size: u64,
    pub reason: BackupReason,
    /// Tells the environment from an earlier one of the same name.
    #[serde(skip)]
    pub(crate) environment_id: String,
    #[serde(skip)]
    pub(crate) archives: Vec<Archive>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BackupReason {
    Manual,
    Schedule,
    /// The backup was taken before a migration, a `before` job or a loss of data.
    Change,
    /// The backup has what a restore has overwritten.
    Restore,
    Purge,
}

/// The snapshots that ancor has made in a repository. Each list is sorted from old to new.
#[derive(Default)]
pub struct Inventory {
    pub backups: Vec<Backup>,
    /// The time and the id of every record, with a role or without.
    pub(super) records: Vec<(Timestamp, String)>,
    /// The id of each archive, and that of its environment.
    pub(super) archives: Vec<(String, String)>,
    /// Whether a record has tags that this ancor cannot read, and so may need any archive.
    pub(super) has_unknown_record: bool,
}

impl Backup {
    pub(crate) fn contents(&self) -> Contents {
        let (id, role, archives) = (self.id.clone(), self.role.clone(), self.archives.clone());
        Contents { id, role, archives, is_partial: self.reason == BackupReason::Purge }
    }

    pub(super) fn tags(&self) -> Vec<String> {
        let reason = serde_json::json!(self.reason);
        let mut tags = origin_tags(&self.environment, &self.environment_id, &self.role);
        tags.extend([
            format!("size={}", self.size),
            format!("reason={}", reason.as_str().unwrap_or_default()),
        ]);
        tags.extend(self.archives.iter().map(|Archive { index, volume, snapshot }| {
            format!("archive={index}:{}:{snapshot}", volume.as_deref().unwrap_or_default())
        }));
        tags
    }

    fn read(snapshot: &Snapshot, created_at: Timestamp) -> Option<Self> {
        let archive = |text: &str| {
            let [index, volume, snapshot] = Vec::from_iter(text.split(':'))[..] else {
                return None;
            };
            let volume = Some(volume.to_owned()).filter(|it| !it.is_empty());
            Some(Archive { index: index.parse().ok()?, volume, snapshot: snapshot.into() })
        };
        Some(Self {
            id: short(&snapshot.id),
            environment: parsed(snapshot, "environment")?,
            environment_id: parsed(snapshot, "environment-id")?,
            role: parsed(snapshot, "role")?,
            created_at,
            size: values(snapshot, "size").next()?.parse().ok()?,
            reason: parsed(snapshot, "reason")?,
            archives: values(snapshot, "archive").map(archive).collect::<Option<_>>()?,
        })
    }
}

impl Inventory {
    pub(super) fn of(snapshots: &[Snapshot]) -> Self {
        let mut inventory = Self::default();
        for snapshot in snapshots {
            let has = |tag| snapshot.tags.iter().any(|it| it == tag);
            if has(ARCHIVE_TAG) {
                inventory
                    .archives
                    .extend(parsed(snapshot, "environment-id").map(|it| (short(&snapshot.id), it)));
            } else if has(RECORD_TAG) && inventory.add_record(snapshot).is_none() {
                inventory.has_unknown_record = true;
            }
        }
        inventory.backups.sort_by_key(|it| it.created_at);
        inventory.records.sort();
        inventory
    }

    fn add_record(&mut self, snapshot: &Snapshot) -> Option<()> {
        let time = parsed(snapshot, "time")?;
        if values(snapshot, "role").next().is_some() {
            self.backups.push(Backup::read(snapshot, time)?);
        }
        self.records.push((time, short(&snapshot.id)));
        Some(())
    }

    /// The id of the snapshot with the latest export of the store.
    pub(crate) fn latest_record(&self) -> Option<&str> {
        self.records.last().map(|it| it.1.as_str())
    }

    pub(crate) fn has_record(&self, id: &str) -> bool {
        self.records.iter().any(|it| it.1 == id)
    }
}

pub(super) fn origin_tags(environment: &str, environment_id: &str, role: &RoleName) -> Vec<String> {
    vec![
        format!("environment={environment}"),
        format!("environment-id={environment_id}"),
        format!("role={role}"),
    ]
}

pub(super) fn short(id: &str) -> String {
    id.chars().take(ID_LENGTH).collect()
}

fn values<'a>(snapshot: &'a Snapshot, name: &'a str) -> impl Iterator<Item = &'a str> {
    snapshot.tags.iter().filter_map(move |it| it.strip_prefix(name)?.strip_prefix('='))
}

fn parsed<T: DeserializeOwned>(snapshot: &Snapshot, name: &str) -> Option<T> {
    serde_json::from_value(values(snapshot, name).next()?.into()).ok()
}
