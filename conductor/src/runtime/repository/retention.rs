//! Decides which snapshots are no longer needed, once a backup has succeeded.

use std::collections::BTreeSet;

use super::record::{Backup, BackupReason, Inventory};

/// How many backups of the store alone are kept. Every backup of a role has the store too.
const KEPT_STORE_BACKUPS: usize = 30;

impl Inventory {
    /// The backups that `newest` makes one too many.
    ///
    /// Backups before changes are counted apart from the others, so that a run of failed releases cannot
    /// push out the nightly ones. A new environment never pushes out those of an earlier one with its
    /// name, which may be all that is left of it. The backup of a purged volume is always kept.
    pub(super) fn beyond(&self, newest: &Backup, keep: u32) -> Vec<&Backup> {
        let group = |it: &Backup| match it.reason {
            BackupReason::Manual | BackupReason::Schedule => Some(true),
            BackupReason::Change | BackupReason::Restore => Some(false),
            BackupReason::Purge => None,
        };
        let older = self.backups.iter().rev().filter(|it| {
            (&it.environment_id, &it.role) == (&newest.environment_id, &newest.role)
                && it.id != newest.id
                && group(it).is_some_and(|it| Some(it) == group(newest))
        });
        older.skip(keep.saturating_sub(1) as usize).collect()
    }

    /// The environment's archives that no backup names, because their backup was cut short. Only this
    /// store writes them, and it takes one backup at a time.
    pub(super) fn orphans(&self, environment_id: &str) -> Vec<String> {
        let named: BTreeSet<_> =
            self.backups.iter().flat_map(|it| &it.archives).map(|it| &it.snapshot).collect();
        let own =
            self.archives.iter().filter(|it| it.1 == environment_id && !self.has_unknown_record);
        own.filter(|it| !named.contains(&it.0)).map(|it| it.0.clone()).collect()
    }

    pub(super) fn old_store_backups(&self) -> Vec<String> {
        let of_roles: BTreeSet<_> = self.backups.iter().map(|it| &it.id).collect();
        let alone = self.records.iter().rev().map(|it| &it.1).filter(|it| !of_roles.contains(it));
        alone.skip(KEPT_STORE_BACKUPS).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn keep_counts_only_backups_of_the_same_environment_role_and_kind() {
        use BackupReason::*;
        let all = [
            ("lost", "db", Schedule),
            ("own", "db", Purge),
            ("own", "db", Schedule),
            ("own", "queue", Schedule),
            ("own", "db", Manual),
            ("own", "db", Restore),
            ("own", "db", Change),
            ("own", "db", Schedule),
        ];
        let backups = all.iter().zip(0..).map(|(&(environment, role, reason), nth)| Backup {
            id: format!("{nth}"),
            environment: "production".into(),
            environment_id: environment.into(),
            role: role.into(),
            created_at: Timestamp::from_second(nth).unwrap(),
            size: 0,
            reason,
            archives: Vec::new(),
        });
        let inventory = Inventory { backups: backups.collect(), ..Inventory::default() };
        let beyond = |newest: usize, keep| {
            Vec::from_iter(
                inventory.beyond(&inventory.backups[newest], keep).iter().map(|it| it.id.as_str()),
            )
        };
        assert_eq!(beyond(7, 1), ["4", "2"]);
        assert_eq!(beyond(7, 2), ["2"]);
        assert_eq!(beyond(6, 1), ["5"]);
        assert!(beyond(7, 3).is_empty() && beyond(1, 1).is_empty());
    }
}
