//! Listing, taking, verifying and deleting backups. Restoring one is a change.

use ancor_conductor::Result;
use ancor_conductor::backups::{self, Backup, BackupReason, Created};
use ancor_conductor::executor::Controls;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::{Caller, Json, List, Operation, Path, Slug};

pub struct ListBackups;

impl Operation for ListBackups {
    const ROUTE: &str = "GET /v1/backups";
    const ABOUT: &str = "List the backups in the repository, from old to new";
    type Input = ();
    type Reply = List<Backup>;

    async fn run(caller: &Caller, (): Self::Input) -> Result<Vec<Backup>> {
        backups::list(&caller.context, caller.grant.environment.as_deref()).await
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BackupRequest {
    /// Default: every role that has data.
    pub role: Option<String>,
    /// Say what would be backed up, and do nothing.
    #[serde(default)]
    pub dry_run: bool,
}

pub struct CreateBackups;

impl Operation for CreateBackups {
    const ROUTE: &str = "POST /v1/environments/{slug}/backups";
    const ABOUT: &str = "Back up the roles that have a `backup` hook\n\nThe response comes when the backups have ended.";
    type Input = (Path<Slug>, Json<BackupRequest>);
    type Reply = Json<Created>;

    async fn run(
        caller: &Caller,
        (Path(Slug { slug }), Json(request)): Self::Input,
    ) -> Result<Created> {
        let (name, role) = (caller.existing(&slug).await?, request.role.as_deref());
        match request.dry_run {
            true => backups::preview(&caller.context, &name, role).await,
            false => backups::create(&caller.context, &name, role, BackupReason::Manual).await,
        }
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct BackupPath {
    /// A backup's id
    pub id: String,
}

pub struct VerifyBackup;

impl VerifyBackup {
    pub async fn run_with(caller: &Caller, id: &str, controls: &Controls<'_>) -> Result<Backup> {
        let backup =
            backups::find(&caller.context, id, caller.grant.environment.as_deref()).await?;
        backups::verify(&caller.context, &backup, controls).await.map(|()| backup)
    }
}

impl Operation for VerifyBackup {
    const ROUTE: &str = "POST /v1/backups/{id}/verify";
    const ABOUT: &str = "Restore a backup into a throwaway environment, and run its ready check";
    type Input = Path<BackupPath>;
    type Reply = Json<Backup>;

    async fn run(caller: &Caller, Path(BackupPath { id }): Self::Input) -> Result<Backup> {
        Self::run_with(caller, &id, &Controls::quiet()).await
    }
}

pub struct DeleteBackup;

impl Operation for DeleteBackup {
    const ROUTE: &str = "DELETE /v1/backups/{id}";
    const ABOUT: &str = "Delete a backup";
    type Input = Path<BackupPath>;
    type Reply = Json<Backup>;

    async fn run(caller: &Caller, Path(BackupPath { id }): Self::Input) -> Result<Backup> {
        backups::delete(&caller.context, &id).await
    }
}
