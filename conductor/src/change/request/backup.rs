//! Proposes to copy the volumes of roles while their instances are stopped.

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::RoleName;

use crate::change::ChangeError;
use crate::change::pipeline::{Proposal, base_revision};
use crate::runtime::backups::BackupError;
use crate::runtime::repository;
use crate::state::{Context, Environment};
use crate::{Error, Result};

pub(super) fn propose(
    context: &Context,
    environment: &Environment,
    roles: &[String],
) -> Result<Proposal> {
    repository::config(context)?;
    let target = &base_revision(environment)?.target;
    let check = |name: &String| {
        let role = check_role(&target.blueprint, name)?;
        match target.blueprint.roles[&role].build.volumes.is_empty() {
            true => Err(ChangeError::NothingToBackUp { role }.into()),
            false if target.count_of(&role) > 0 => Ok(role),
            false => {
                Err(BackupError::Failed { role, why: BackupError::NoInstance.to_string() }.into())
            }
        }
    };
    Proposal::modifying(
        environment,
        Intent::Backup(roles.iter().map(check).collect::<Result<_>>()?),
    )
}

/// The supervisor leaves repairs to its rounds, and an unfinished change to whoever began it.
pub(crate) fn propose_scheduled(
    context: &Context,
    environment: &Environment,
    role: &RoleName,
) -> Result<Proposal> {
    if environment.active.is_some() {
        return Err(ChangeError::UnfinishedChange { environment: environment.name.clone() }.into());
    }
    let cause = Some(format!("the backup of {role} is due"));
    Ok(Proposal { cause, repairs: None, ..propose(context, environment, &[role.to_string()])? })
}

/// Fails unless the role exists and has data of its own.
pub(crate) fn check_role(blueprint: &Blueprint, name: &str) -> Result<RoleName> {
    let role = RoleName::from(name);
    if !blueprint.roles.contains_key(name) {
        Err(Error::unknown("role", name, blueprint.roles.keys().map(RoleName::as_str)))
    } else if let Some(master) = blueprint.master_of(&role) {
        Err(ChangeError::BackupOfReplica { role, master: master.clone() }.into())
    } else if !blueprint.can_back_up(&role) {
        Err(ChangeError::NothingToBackUp { role }.into())
    } else {
        Ok(role)
    }
}
