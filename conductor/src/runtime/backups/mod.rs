//! Moves data between instances and the repository.

mod online;
mod steps;

use ancor_compiler::backup::Archive;
use ancor_compiler::name::{RoleName, VolumeId};
use ancor_store::Store;
use jiff::Timestamp;
use tokio::process::ChildStdin;

use super::configurer::Lifecycle;
use super::repository::{Access, Backup, BackupReason, Repository};
use super::sites;
use crate::error::Cause;
use crate::state::backup::export;
use crate::state::last_backups::LastBackup;
use crate::state::{Context, Environment, Notes};
use crate::{Error, Result};
pub(crate) use online::{Online, has_hook};
pub(crate) use steps::StepBackups;

#[derive(Debug, thiserror::Error)]
pub(crate) enum BackupError {
    #[error("`{role}` was not backed up: {why}")]
    Failed { role: RoleName, why: String },
    #[error("{instance}: {cause}")]
    OnInstance { instance: String, cause: Cause },
    #[error("{0} is not in service. Run `ancor environment repair` first")]
    NotInService(String),
    #[error("it has no instance")]
    NoInstance,
    #[error("a restore is unfinished. Run `ancor environment commit` first")]
    RestoreUnfinished,
    #[error("the change ended before all of its instances had been copied")]
    Incomplete,
    #[error("the replica has not caught up with its master")]
    ReplicaBehind,
}

impl From<BackupError> for Error {
    fn from(error: BackupError) -> Self {
        match error {
            BackupError::Failed { .. } | BackupError::OnInstance { .. } => Self::Site(error.into()),
            _ => Self::Refused(error.into()),
        }
    }
}

impl Backup {
    /// Begins a backup that has no archive yet.
    pub(crate) fn begin(environment: &Environment, role: &RoleName, reason: BackupReason) -> Self {
        Self {
            id: String::new(),
            environment: environment.name.clone(),
            environment_id: environment.header.id.clone(),
            role: role.clone(),
            created_at: Timestamp::now(),
            size: 0,
            reason,
            archives: Vec::new(),
        }
    }

    pub(crate) fn as_last(&self) -> LastBackup {
        LastBackup { id: Some(self.id.clone()), created_at: Some(self.created_at), error: None }
    }

    pub(crate) fn add(
        &mut self,
        index: u32,
        volume: Option<&str>,
        (snapshot, size): (String, u64),
    ) {
        self.archives.push(Archive { index, volume: volume.map(Into::into), snapshot });
        self.size += size;
    }
}

/// Backs up volumes of one role that no instance has. `ids` must not be empty.
pub(crate) async fn back_up_volumes(
    context: &Context,
    environment: &Environment,
    repository: &Repository,
    ids: &[VolumeId],
    reason: BackupReason,
) -> Result<Backup> {
    let volumes = &environment.model.volumes;
    // The volume of a replica can be restored into its master.
    let role = &volumes[&ids[0]].role;
    let master = environment.latest().and_then(|it| it.target.blueprint.master_of(role));
    let mut backup = Backup::begin(environment, master.unwrap_or(role), reason);
    for id in ids {
        let volume = &volumes[id];
        let provider = sites::connect_provider(context, environment, &volume.site).await?;
        let read = async |output: &mut ChildStdin| {
            Ok(provider.read_volume(id, volume.host, output).await?)
        };
        let saved = repository.add_archive(&backup, read).await?;
        // A shared volume has the index 0, and goes with one of the instances.
        let last = ids.iter().map(|id| volumes[id].index).max().filter(|_| volume.is_shared);
        backup.add(last.unwrap_or(volume.index), Some(&volume.key), saved);
    }
    repository.complete(backup, &export(context).await?.to_text()).await
}

/// Runs an instance's `backup` hook, and stores what the hook has written.
async fn save_hook_output(
    repository: &Repository,
    lifecycle: &Lifecycle,
    of: &Backup,
) -> Result<(String, u64)> {
    let folder = lifecycle.hook_folder();
    let saved = async {
        folder.run_backup_hook().await?;
        repository.add_archive(of, async |output| folder.pack(output).await).await
    };
    let saved = saved.await;
    folder.remove().await;
    saved
}

/// Makes a backup's archives a backup, and records it as its role's last good one, unless it has data
/// that the user is discarding.
async fn complete(
    store: &dyn Store,
    repository: &Repository,
    backup: Backup,
    state: &str,
) -> Result<Backup> {
    let backup = repository.complete(backup, state).await?;
    if backup.reason != BackupReason::Restore {
        Notes::new(store, &backup.environment)
            .set_last_backup(&backup.role, &backup.as_last())
            .await?;
    }
    Ok(backup)
}

/// Describes an error on one line, with the last lines that a failed hook has printed.
pub(crate) fn describe(error: &Error) -> String {
    match error {
        Error::Hook { what, output } if !output.is_empty() => {
            let lines = Vec::from_iter(output.lines());
            format!("{what}: {}", lines[lines.len().saturating_sub(3)..].join("; "))
        }
        error => error.in_one_line(),
    }
}

pub(crate) async fn back_up_store(context: &Context) -> Result<()> {
    let repository = Repository::open(context, Access::Write, &|_| {}).await?;
    repository.back_up_store(&export(context).await?.to_text()).await.map(drop)
}
