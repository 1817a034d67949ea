//! Backups: what a spec asks for, and what a change needs to know to restore one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::name::{InstanceId, RoleName};
use crate::policy::Schedule;

/// A role's `backup` key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BackupPolicy {
    pub schedule: Option<Schedule>,
    /// How many backups are kept. `None` keeps all of them.
    pub keep: Option<u32>,
    /// Whether a scheduled backup may stop the role's only instance.
    pub allows_downtime: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupHooks {
    pub backup: String,
    pub restore: String,
    /// Whether every member has all of the data, so that the hooks run on only one.
    pub is_replicated: bool,
}

/// One archive of a backup: what one instance's hook wrote, or one of its volumes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Archive {
    /// The index of the instance that the data came from.
    pub index: u32,
    /// The key of the volume. `None` for the output of a hook.
    pub volume: Option<String>,
    /// Where the repository has the archive.
    pub snapshot: String,
}

/// A backup that a user wants to restore.
#[derive(Clone, Debug, PartialEq)]
pub struct Contents {
    pub id: String,
    pub role: RoleName,
    pub archives: Vec<Archive>,
    /// True for a purged volume, which holds the data of only one of the role's indexes.
    pub is_partial: bool,
}

/// A backup that a target loads into a role.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restore {
    pub backup: String,
    pub role: RoleName,
    /// The archives that each instance has still to load.
    pub archives: BTreeMap<InstanceId, Vec<Archive>>,
}

impl Restore {
    /// Whether the `restore` hook loads the data. Otherwise the volumes' files are replaced.
    pub fn uses_hook(&self) -> bool {
        self.archives.values().flatten().any(|it| it.volume.is_none())
    }
}
