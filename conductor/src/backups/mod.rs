//! The operations on backups that are not changes. A restore, and a backup that stops instances, are
//! requests of `change`.

mod verify;

use ancor_compiler::name::RoleName;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::change::{ChangeError, check_backup_role};
use crate::runtime::backups::{Online, back_up_store, has_hook};
use crate::runtime::repository::{self, Access, Repository};
pub use crate::runtime::repository::{Backup, BackupReason, list};
use crate::state::state_file::StateFile;
use crate::state::{
    Context, Environment, ProtectedAction, backup, catalogue, drained_hosts, key_record, kinds,
    token,
};
use crate::{Error, Result, notify};
pub use verify::verify;

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = CreatedBackups)]
pub struct Created {
    pub backups: Vec<Backup>,
    /// The roles that have no `backup` hook. The change `backup` copies their volumes.
    pub remaining: Vec<RoleName>,
    /// Why the other backups have failed.
    pub failures: Vec<String>,
    pub notes: Vec<String>,
}

/// Says what [`create`] would do.
pub async fn preview(context: &Context, name: &str, role: Option<&str>) -> Result<Created> {
    repository::config(context)?;
    let environment = context.environment(name).await?;
    let (online, remaining) = choose_roles(&environment, role)?;
    let notes =
        online.iter().map(|it| format!("{it} would be backed up by its hook, while it serves."));
    Ok(Created { remaining, notes: notes.collect(), ..Created::default() })
}

/// Backs up a role that has a `backup` hook, or else every such role. If there is none, this backs up
/// the store alone.
pub async fn create(
    context: &Context,
    name: &str,
    role: Option<&str>,
    reason: BackupReason,
) -> Result<Created> {
    repository::config(context)?;
    kinds::refuse_unknown_kinds(context, name).await?;
    let (online, remaining) = choose_roles(&context.environment(name).await?, role)?;
    let mut created = Created { remaining, ..Created::default() };
    if online.is_empty() && !created.remaining.is_empty() {
        return Ok(created);
    }
    let notes = std::sync::Mutex::new(Vec::new());
    let keep_note =
        |text: &str| notes.lock().into_iter().for_each(|mut it| it.push(text.to_owned()));
    let repository = match Repository::open(context, Access::Write, &keep_note).await {
        Ok(repository) => repository,
        Err(error) => {
            for role in &online {
                record_failure(context, name, role, error.in_one_line()).await?;
            }
            return Err(error);
        }
    };
    created.notes = notes.into_inner().unwrap_or_default();
    if online.is_empty() {
        let id = repository.back_up_store(&backup::export(context).await?.to_text()).await?;
        created
            .notes
            .push(format!("No role of {name} has data to back up. Backed up the store as {id}."));
    }
    for role in online {
        // Waiting for the repository, or for another role's backup, may have taken hours.
        let environment = &context.environment(name).await?;
        match (Online { context, environment, repository: &repository, reason }).take(&role).await {
            Ok(backup) => {
                let policy = environment
                    .revisions()
                    .find_map(|it| it.target.blueprint.roles.get(&role)?.backup.as_ref());
                if let Err(error) = repository.prune(&backup, policy.and_then(|it| it.keep)).await {
                    notify::failure(context, name, "pruning backups", error.to_string()).await?;
                    created.notes.push(format!("warning: {error}"));
                }
                created.backups.push(backup);
            }
            Err(error) => {
                notify::failure(context, name, "a backup", error.to_string()).await?;
                created.failures.push(error.to_string());
            }
        }
    }
    Ok(created)
}

/// Returns the roles that have a `backup` hook, and those that have only volumes.
fn choose_roles(
    environment: &Environment,
    role: Option<&str>,
) -> Result<(Vec<RoleName>, Vec<RoleName>)> {
    let nothing = || ChangeError::NothingDeployed { environment: environment.name.clone() };
    let target = &environment.revisions().next().ok_or_else(nothing)?.target;
    let has_data = |it: &&RoleName| target.blueprint.can_back_up(it) && target.count_of(it) > 0;
    let roles = match role {
        Some(role) => vec![check_backup_role(&target.blueprint, role)?],
        None => target.blueprint.roles.keys().filter(has_data).cloned().collect(),
    };
    Ok(roles.into_iter().partition(|it| has_hook(environment, it)))
}

/// Records and notifies that a role's backup could not begin.
pub(crate) async fn record_failure(
    context: &Context,
    name: &str,
    role: &RoleName,
    why: String,
) -> Result<()> {
    context.notes(name).record_backup_failure(role, why.clone()).await?;
    notify::failure(context, name, "a backup", format!("`{role}` was not backed up: {why}")).await
}

/// Backs the store up if it has an environment, and has changed since `seen`, which this updates.
pub async fn back_up_store_if_changed(
    context: &Context,
    seen: &mut Vec<(String, i64)>,
) -> Result<()> {
    let stamps = context.store.stamps().await?;
    // The other spaces change with every round of the supervisor, or are not exported.
    let shared = [token::SPACE, catalogue::SPACE, drained_hosts::SPACE];
    let counts = |space: &str| !space.starts_with('@') || shared.contains(&space);
    let now =
        Vec::from_iter(stamps.iter().filter(|it| counts(it.0)).map(|it| (it.0.clone(), *it.1)));
    if context.config.backups.is_none()
        || now == *seen
        || now.iter().all(|it| it.0.starts_with('@'))
    {
        return Ok(());
    }
    back_up_store(context).await?;
    *seen = now;
    Ok(())
}

/// Reads the store as a backup has it, by default the latest.
pub async fn read_store(context: &Context, id: Option<&str>) -> Result<StateFile> {
    let inventory = repository::inventory(context).await?;
    match id.or(inventory.latest_record()).filter(|it| inventory.has_record(it)) {
        Some(id) => {
            let file = repository::read_state(context, id).await?;
            key_record::check_key_of_backup(context, &file).map(|()| file)
        }
        None => Err(Error::not_found(
            "backup",
            id.unwrap_or("of the store"),
            "`ancor backup list` shows the ids",
        )),
    }
}

/// `only` is the environment whose backups the caller may see, if there is such a limit.
pub async fn find(context: &Context, id: &str, only: Option<&str>) -> Result<Backup> {
    repository::inventory(context).await?.limited_to(only).find(id).cloned()
}

pub async fn delete(context: &Context, id: &str) -> Result<Backup> {
    let owner = find(context, id, None).await?.environment;
    match context.environment(&owner).await {
        Err(Error::NotFound { .. }) => {}
        environment => environment?.refuse_if_protected(ProtectedAction::DeleteBackup)?,
    }
    let repository = Repository::open(context, Access::Write, &|_| {}).await?;
    let backup = repository.find(id)?;
    repository.delete(backup.clone()).await?;
    let notes = context.notes(&backup.environment);
    if notes
        .last_backups()
        .await?
        .get(&backup.role)
        .is_some_and(|it| it.id.as_ref() == Some(&backup.id))
    {
        let is_its = |it: &Backup| {
            (&it.environment_id, &it.role) == (&backup.environment_id, &backup.role)
                && ![BackupReason::Purge, BackupReason::Restore].contains(&it.reason)
        };
        let last = list(context, None).await?.into_iter().rfind(is_its).map(|it| it.as_last());
        notes.set_last_backup(&backup.role, &last.unwrap_or_default()).await?;
    }
    Ok(backup)
}
