//! Performs a plan's backup and restore steps. The steps of one role's instances form one backup, which
//! the last of them completes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ancor_compiler::backup::Archive;
use ancor_compiler::name::{InstanceId, RoleName};
use ancor_compiler::system::Phase;
use ancor_compiler::target::Target;
use ancor_store::Store;
use jiff::Timestamp;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::Mutex;

use super::{BackupError, complete, describe, save_hook_output};
use crate::Result;
use crate::runtime::configurer::Lifecycle;
use crate::runtime::repository::{Backup, BackupReason, Repository};
use crate::state::{Environment, Notes, Redactor};

pub(crate) struct StepBackups {
    pub repository: Repository,
    store: Arc<dyn Store>,
    /// An export of the store from before the change.
    state: String,
    roles: Mutex<BTreeMap<RoleName, Progress>>,
}

enum Progress {
    Collecting(Collection),
    Complete(Backup),
    Failed(String),
}

struct Collection {
    backup: Backup,
    has_begun: bool,
    awaited: BTreeSet<InstanceId>,
    /// The keys of the shared volumes that a step has taken on.
    shared: BTreeSet<String>,
}

impl StepBackups {
    pub fn new(repository: Repository, store: Arc<dyn Store>, state: String) -> Self {
        Self { repository, store, state, roles: Mutex::default() }
    }

    /// Prepares for the backup steps of a plan. The model must have adopted its target.
    pub async fn expect(&self, environment: &Environment, target: &Target, reason: BackupReason) {
        let mut awaited: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for it in target.backups.iter().filter_map(|id| environment.model.instances.get(id)) {
            awaited.entry(&it.placement.role).or_default().insert(it.placement.id.clone());
        }
        let mut roles = self.roles.lock().await;
        for (role, awaited) in awaited {
            let backup = Backup::begin(environment, role, reason);
            let collection =
                Collection { backup, has_begun: false, awaited, shared: BTreeSet::new() };
            roles.insert(role.clone(), Progress::Collecting(collection));
        }
    }

    pub async fn back_up(
        &self,
        lifecycle: &Lifecycle,
        environment: &str,
        redactor: &Redactor,
    ) -> Result<()> {
        let role = &lifecycle.instance.placement.role;
        let Err(error) = self.add(lifecycle).await else { return Ok(()) };
        let error = redactor.error(error);
        self.roles.lock().await.insert(role.clone(), Progress::Failed(describe(&error)));
        Notes::new(&*self.store, environment).record_backup_failure(role, describe(&error)).await?;
        Err(error)
    }

    async fn add(&self, lifecycle: &Lifecycle) -> Result<()> {
        let placement = &lifecycle.instance.placement;
        let (mut own, keys) = match self.roles.lock().await.get_mut(&placement.role) {
            Some(Progress::Collecting(Collection { backup, has_begun, shared, .. })) => {
                if !std::mem::replace(has_begun, true) {
                    backup.created_at = Timestamp::now();
                }
                let volumes = placement.volumes.iter();
                let keys =
                    volumes.filter(|(key, it)| !it.is_shared || shared.insert(key.to_string()));
                (
                    Backup { archives: Vec::new(), size: 0, ..backup.clone() },
                    Vec::from_iter(keys.map(|it| it.0)),
                )
            }
            // Another instance's part has failed, so this one would be of no use.
            _ => return Ok(()),
        };
        if lifecycle.instance.phase == Phase::Ready {
            let saved = save_hook_output(&self.repository, lifecycle, &own).await?;
            own.add(placement.index, None, saved);
        } else {
            for key in keys {
                let pack = async |output: &mut ChildStdin| lifecycle.pack_volume(key, output).await;
                let saved = self.repository.add_archive(&own, pack).await?;
                own.add(placement.index, Some(key), saved);
            }
        }
        let mut roles = self.roles.lock().await;
        let Some(Progress::Collecting(Collection { backup, awaited, .. })) =
            roles.get_mut(&placement.role)
        else {
            return Ok(());
        };
        backup.archives.append(&mut own.archives);
        backup.size += own.size;
        awaited.remove(&placement.id);
        if awaited.is_empty() {
            let backup =
                complete(&*self.store, &self.repository, backup.clone(), &self.state).await?;
            roles.insert(placement.role.clone(), Progress::Complete(backup));
        }
        Ok(())
    }

    /// Returns the outcome for each role that the change has meant to back up.
    pub async fn outcomes(&self) -> Vec<Result<Backup>> {
        let outcome = |(role, progress): (&RoleName, &Progress)| {
            let why = match progress {
                Progress::Complete(backup) => return Ok(backup.clone()),
                Progress::Failed(why) => why.clone(),
                Progress::Collecting(_) => BackupError::Incomplete.to_string(),
            };
            Err(BackupError::Failed { role: role.clone(), why }.into())
        };
        self.roles.lock().await.iter().map(outcome).collect()
    }

    /// A hook runs only once restic has confirmed the whole archive.
    pub async fn restore(&self, lifecycle: &Lifecycle, archives: &[Archive]) -> Result<()> {
        for archive in archives {
            if let Some(key) = &archive.volume {
                let unpack =
                    async |input: &mut ChildStdout| lifecycle.unpack_volume(key, input).await;
                self.repository.read_archive(archive, unpack).await?;
                continue;
            }
            let folder = lifecycle.hook_folder();
            let loaded = async {
                self.repository
                    .read_archive(archive, async |input| folder.unpack(input).await)
                    .await?;
                folder.run_restore_hook().await
            };
            let loaded = loaded.await;
            folder.remove().await;
            loaded?;
        }
        Ok(())
    }
}
