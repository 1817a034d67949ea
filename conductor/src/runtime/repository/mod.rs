//! The restic repository that holds backups. `record` describes its layout.

mod error;
mod password;
mod record;
mod restic;
mod retention;

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ancor_compiler::backup::Archive;
use ancor_store::Lease;
use jiff::Timestamp;
use tokio::process::{ChildStdin, ChildStdout};

use crate::config::{BackupConfig, Key};
use crate::state::state_file::StateFile;
use crate::state::used_repository::{self, SPACE};
use crate::state::{Context, await_lease, keys, secrets};
use crate::{Error, Result};
pub(crate) use error::RepositoryError;
pub use password::Passwords;
use record::{ARCHIVE_FILE, ARCHIVE_TAG, RECORD_TAG, STATE_FILE, origin_tags, short};
pub use record::{Backup, BackupReason, Inventory};
use restic::{Failure, Obstacle, Restic, Saved, Snapshot};

/// A repository that this process has opened for itself.
pub(crate) struct Repository {
    restic: Restic,
    inventory: Mutex<Inventory>,
    lease: Lease,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    /// Creates the repository, and the store's key, if they have never existed.
    Write,
}

pub(crate) fn config(context: &Context) -> Result<&BackupConfig> {
    Ok(context.config.backups.as_ref().ok_or(RepositoryError::NotConfigured)?)
}

/// Lists the repository without waiting for a backup that is running.
pub async fn inventory(context: &Context) -> Result<Inventory> {
    let missing = RepositoryError::Missing(config(context)?.location());
    let restic = Restic::of(context, Access::Read).await?;
    Ok(restic.inventory_if_created(context, Access::Read).await?.ok_or(missing)?)
}

/// Lists the backups, or only those of one environment. A repository that has not been created yet is empty.
pub async fn list(context: &Context, only: Option<&str>) -> Result<Vec<Backup>> {
    let config = config(context)?;
    // The store may have no key yet, without which restic cannot be asked.
    let folder = std::path::Path::new(&config.repository);
    if folder.is_absolute() && !folder.join("config").exists() {
        return refuse_if_vanished(context).await.map(|()| Vec::new());
    }
    let restic = Restic::of(context, Access::Read).await?;
    let inventory = restic.inventory_if_created(context, Access::Read).await?;
    Ok(inventory.unwrap_or_default().limited_to(only).backups)
}

/// Call this when there is no repository. If the store has used one there, its disk may not be mounted,
/// and a new one would put the backups on the wrong disk and hide the earlier ones.
async fn refuse_if_vanished(context: &Context) -> Result<()> {
    let location = config(context)?.location();
    match used_repository::is_at(context, &location).await? {
        true => Err(RepositoryError::Vanished(location).into()),
        false => Ok(()),
    }
}

/// Reads the export of the store that a record holds.
pub(crate) async fn read_state(context: &Context, record: &str) -> Result<StateFile> {
    let (restic, arguments) =
        (Restic::of(context, Access::Read).await?, ["dump", "--no-lock", record, STATE_FILE]);
    StateFile::from_bytes(&restic.run("read the store's backup", &arguments, &[]).await?)
}

impl Inventory {
    /// Gives each backup the name that its role has now.
    async fn with_current_names(mut self, context: &Context) -> Result<Self> {
        for name in BTreeSet::from_iter(self.backups.iter().map(|it| it.environment.clone())) {
            for renames in context.notes(&name).renames().await? {
                let earlier = self.backups.iter_mut().filter(|it| {
                    it.environment_id == renames.environment_id && it.created_at <= renames.at
                });
                earlier.for_each(|it| {
                    it.role = renames.new_names.get(&it.role).unwrap_or(&it.role).clone()
                });
            }
        }
        Ok(self)
    }

    /// Hides the backups of every other environment, if there is such a limit.
    pub fn limited_to(mut self, only: Option<&str>) -> Self {
        self.backups.retain(|it| only.is_none_or(|only| only == it.environment));
        self
    }

    pub fn find(&self, id: &str) -> Result<&Backup> {
        let found = self.backups.iter().find(|it| it.id.eq_ignore_ascii_case(id.trim()));
        found.ok_or_else(|| Error::not_found("backup", id, "`ancor backup list` shows the ids"))
    }
}

impl Restic {
    async fn of(context: &Context, access: Access) -> Result<Self> {
        let config = config(context)?.clone();
        if let Some(file) = &config.password_file {
            return Ok(Self {
                origin: format!("the password in {}", file.display()),
                password: None,
                config,
            });
        }
        let key = secrets::store_key(context, "the backups", access == Access::Write).await?;
        Ok(Self {
            origin: format!("the key in {}", keys::origin(context)),
            ..Self::with_key(config, &key)
        })
    }

    fn with_key(config: BackupConfig, key: &Key) -> Self {
        Self {
            config,
            password: Some(key.repository_password()),
            origin: format!("the key in {key:?}"),
        }
    }

    async fn inventory_if_created(
        &self,
        context: &Context,
        access: Access,
    ) -> Result<Option<Inventory>> {
        let action = "list the backups";
        let options: &[_] = if access == Access::Read { &["--no-lock"] } else { &[] };
        match self.run_locking(action, &[&["snapshots", "--json"], options].concat()).await {
            Err(Failure { obstacle: Obstacle::NoRepository, .. }) => {
                refuse_if_vanished(context).await.map(|()| None)
            }
            printed => {
                let snapshots: Option<Vec<Snapshot>> = self.parse(action, &printed?)?;
                let inventory = Inventory::of(&snapshots.unwrap_or_default());
                inventory.with_current_names(context).await.map(Some)
            }
        }
    }

    /// Stores a record, and returns its id.
    async fn add_record(
        &self,
        mut tags: Vec<String>,
        time: Timestamp,
        state: &str,
    ) -> Result<String> {
        tags.extend([RECORD_TAG.into(), format!("time={time}")]);
        let (action, options) = ("store the backup", tag_options(&tags));
        let printed =
            self.run(action, &backup_arguments(STATE_FILE, &options), state.as_bytes()).await?;
        Ok(short(&self.parse::<Saved>(action, &printed)?.snapshot_id))
    }
}

impl Repository {
    /// Waits until no other process uses the repository. `progress` is told of that, and of a new one.
    pub async fn open(
        context: &Context,
        access: Access,
        progress: &(dyn Fn(&str) + Sync),
    ) -> Result<Self> {
        let restic = Restic::of(context, access).await?;
        let waiting =
            |holder: &str| progress(&format!("Waiting for the backup or restore of {holder}."));
        let lease = await_lease(context.store(), SPACE, waiting).await?;
        let location = restic.config.location();
        let inventory = match restic.inventory_if_created(context, access).await? {
            Some(inventory) => inventory,
            None if access == Access::Read => return Err(RepositoryError::Missing(location).into()),
            None => {
                restic.run("create the repository", &["init"], &[]).await?;
                let origin = &restic.origin;
                progress(&format!(
                    "Created the repository at {location}. Only {origin} opens it, so keep a copy of that elsewhere."
                ));
                Inventory::default()
            }
        };
        if !used_repository::is_at(context, &location).await? {
            used_repository::set(context, &lease, &location).await?;
        }
        Ok(Self { restic, inventory: inventory.into(), lease })
    }

    fn inventory(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn find(&self, id: &str) -> Result<Backup> {
        self.inventory().find(id).cloned()
    }

    /// Stores what `write` writes, for a backup that is not complete yet. Returns the snapshot and its size.
    pub async fn add_archive(
        &self,
        of: &Backup,
        write: impl AsyncFnOnce(&mut ChildStdin) -> Result<()>,
    ) -> Result<(String, u64)> {
        let mut tags = origin_tags(&of.environment, &of.environment_id, &of.role);
        tags.push(ARCHIVE_TAG.into());
        let (action, options) = ("store the data", tag_options(&tags));
        let printed =
            self.restic.feed(action, &backup_arguments(ARCHIVE_FILE, &options), write).await?;
        let Saved { snapshot_id, total_bytes_processed } = self.restic.parse(action, &printed)?;
        Ok((short(&snapshot_id), total_bytes_processed))
    }

    /// Makes the archives a backup, and gives it its id. `state` is an export of the store.
    pub async fn complete(&self, mut backup: Backup, state: &str) -> Result<Backup> {
        // Another holder of the lease would have taken the archives for orphans.
        self.lease.deadline.check()?;
        backup.archives.sort_by_key(|it| (it.index, it.volume.clone()));
        backup.id = self.restic.add_record(backup.tags(), backup.created_at, state).await?;
        self.inventory().backups.push(backup.clone());
        Ok(backup)
    }

    pub async fn back_up_store(&self, state: &str) -> Result<String> {
        let time = Timestamp::now();
        let id = self.restic.add_record(Vec::new(), time, state).await?;
        self.inventory().records.push((time, id.clone()));
        let old = self.inventory().old_store_backups();
        self.forget(Vec::new(), old).await.map(|()| id)
    }

    pub async fn read_archive(
        &self,
        archive: &Archive,
        read: impl AsyncFnOnce(&mut ChildStdout) -> Result<()>,
    ) -> Result<()> {
        let arguments = ["dump", "--no-lock", &archive.snapshot, ARCHIVE_FILE];
        self.restic.drain("read the backup", &arguments, read).await
    }

    /// Reads an archive to its end. Restic authenticates every byte that it returns.
    pub async fn check(&self, archive: &Archive) -> Result<()> {
        let discard = async |output: &mut ChildStdout| {
            let mut output = tokio::io::BufReader::with_capacity(1 << 16, output);
            let read = tokio::io::copy_buf(&mut output, &mut tokio::io::sink()).await;
            read.map(drop).map_err(Error::io("read the output of", "restic"))
        };
        self.read_archive(archive, discard).await
    }

    /// Deletes the backups that `newest` makes too many, and the archives that no backup names.
    pub async fn prune(&self, newest: &Backup, keep: Option<u32>) -> Result<()> {
        let (old, orphans) = {
            let inventory = self.inventory();
            let old = keep.into_iter().flat_map(|keep| inventory.beyond(newest, keep));
            (old.cloned().collect(), inventory.orphans(&newest.environment_id))
        };
        self.forget(old, orphans).await
    }

    pub async fn delete(&self, backup: Backup) -> Result<()> {
        self.forget(vec![backup], Vec::new()).await
    }

    /// Records go first, so that no crash leaves a backup without its archives.
    async fn forget(&self, backups: Vec<Backup>, others: Vec<String>) -> Result<()> {
        let action = "delete old backups";
        let records = Vec::from_iter(backups.iter().map(|it| it.id.as_str()));
        let archives = backups.iter().flat_map(|it| &it.archives).map(|it| &it.snapshot);
        let rest = Vec::from_iter(archives.chain(&others).map(String::as_str));
        for (command, ids) in [(&["forget"][..], &records), (&["forget", "--prune"], &rest)] {
            if !ids.is_empty() {
                self.restic.run_locking(action, &[command, ids].concat()).await?;
            }
        }
        let mut inventory = self.inventory();
        inventory.backups.retain(|it| !records.contains(&it.id.as_str()));
        inventory
            .records
            .retain(|it| !records.contains(&it.1.as_str()) && !rest.contains(&it.1.as_str()));
        inventory.archives.retain(|it| !rest.contains(&it.0.as_str()));
        Ok(())
    }
}

fn tag_options(tags: &[String]) -> Vec<String> {
    tags.iter().map(|it| format!("--tag={it}")).collect()
}

/// With `--force`, restic looks for no earlier snapshot, which could tell it nothing about a stream.
fn backup_arguments<'a>(file: &'a str, options: &'a [String]) -> Vec<&'a str> {
    let fixed =
        ["backup", "--json", "--force", "--host=ancor", "--stdin", "--stdin-filename", file];
    fixed.into_iter().chain(options.iter().map(String::as_str)).collect()
}
