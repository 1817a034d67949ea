//! Proves that a backup works, by restoring it into an environment that exists only for that.

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::lower::Intent;
use ancor_compiler::plan::Waivers;

use super::Backup;
use crate::change::{self, Deployment, Request, StageOptions, Trigger};
use crate::event::StepFailure;
use crate::executor::Controls;
use crate::runtime::repository;
use crate::state::{Context, Environment, Vault, await_lease, secrets};
use crate::{Error, Result};

#[derive(Debug, thiserror::Error)]
enum VerifyError {
    #[error("the backup {id} cannot be restored: {why}")]
    Failed { id: String, why: String },
    #[error(
        "the environment `{name}` could not be removed: {why}. The next verification tries again"
    )]
    NotRemoved { name: String, why: String },
}

/// Deploys the backup's role with the roles that it needs, at their own sites and with no public
/// address. The spec is the one that a real restore would use.
pub async fn verify(context: &Context, backup: &Backup, controls: &Controls<'_>) -> Result<()> {
    let name = format!("verify-{}", backup.id);
    let _lease = await_lease(context.store(), &format!("@{name}"), |_| {}).await?;
    remove(context, &name).await?;
    let outcome = Box::pin(restore(context, &name, backup, controls)).await.map_err(|error| {
        let why = match &error {
            Error::Unfinished { failures } if !failures.is_empty() => describe(&failures[0]),
            error => error.in_one_line(),
        };
        Error::Site(VerifyError::Failed { id: backup.id.clone(), why }.into())
    });
    let removed = remove(context, &name).await;
    outcome.and(removed)
}

fn describe(failure: &StepFailure) -> String {
    let output = failure.output.lines().map(|it| format!("\n  {it}"));
    [failure.to_string()].into_iter().chain(output).collect()
}

async fn restore(
    context: &Context,
    name: &str,
    backup: &Backup,
    controls: &Controls<'_>,
) -> Result<()> {
    // The export of the store is a part of the backup too.
    repository::read_state(context, &backup.id).await?;
    let live = match Environment::load(context.store(), &backup.environment).await? {
        Some(environment) => Deployment::in_store(context, &environment).await?,
        None => None,
    };
    let mut deployment = match live
        .filter(|it| it.revision.target.blueprint.roles.contains_key(&backup.role))
    {
        Some(live) => live,
        None => {
            Deployment::in_backups(context, &repository::inventory(context).await?, backup).await?
        }
    };
    keep_only_what_is_needed(deployment.blueprint_mut(), backup);
    change::add_environment(context, name).await?;
    let environment = context.environment(name).await?;
    reseal(context, &mut deployment, &environment).await?;
    let mut proposal = deployment.into_proposal(&environment);
    let mut contents = backup.contents();
    // The one instance stands for whichever index a purged volume had.
    contents.is_partial = false;
    (proposal.intent, proposal.spec_source) = (Intent::Restore(vec![contents]), None);
    let trigger = Trigger::Proposed(proposal.into());
    let change = change::stage_trigger(context, name, trigger, &StageOptions::default()).await?;
    change.run(&Controls { retries: 0, ..controls.clone() }).await
}

fn keep_only_what_is_needed(blueprint: &mut Blueprint, backup: &Backup) {
    let needed =
        Vec::from_iter(blueprint.with_imports([&backup.role], |it| !it.weak).into_iter().cloned());
    (blueprint.jobs, blueprint.constraints) = Default::default();
    for (name, role) in &mut blueprint.roles {
        (role.is_public, role.guarded, role.policy) = Default::default();
        (role.backup, role.rotate_every, role.renamed_from) = Default::default();
        // Lowering adds an instance for each further one that the backup has.
        role.min = needed.contains(name).into();
        if role.is_external() {
            role.hosts.retain(|_| needed.contains(name));
            role.min = role.hosts.len() as u32;
        }
    }
}

/// A secret that is sealed for one environment cannot be opened in another.
async fn reseal(
    context: &Context,
    deployment: &mut Deployment,
    environment: &Environment,
) -> Result<()> {
    let roles = deployment.revision.target.blueprint.roles.values();
    let parameters =
        Vec::from_iter(roles.flat_map(|it| it.role_config.secret_parameters()).map(String::from));
    if parameters.is_empty() && deployment.secrets.is_empty() {
        return Ok(());
    }
    let new = secrets::vault_to_seal(context, environment).await?;
    let old = Vault { environment: deployment.environment.clone(), ..new.clone() };
    let mut text = serde_json::json!(deployment.blueprint_mut()).to_string();
    for sealed in parameters {
        text = text.replace(&sealed, &new.seal(&old.open(&sealed)?)?);
    }
    *deployment.blueprint_mut() =
        serde_json::from_str(&text).map_err(|it| Error::Store(it.into()))?;
    for sealed in deployment.secrets.values_mut() {
        *sealed = new.seal(&old.open(sealed)?)?;
    }
    Ok(())
}

async fn remove(context: &Context, name: &str) -> Result<()> {
    let removing = async {
        if Environment::load(context.store(), name).await?.is_none() {
            return Ok(());
        }
        let options = StageOptions {
            waivers: Waivers { force: true, ..Waivers::default() },
            ..StageOptions::default()
        };
        change::stage(context, name, Request::RemoveEnvironment, &options)
            .await?
            .run(&Controls::quiet())
            .await?;
        for id in Environment::load(context.store(), name)
            .await?
            .iter()
            .flat_map(|it| it.model.volumes.keys())
        {
            change::purge_volume(context, name, id.as_str(), false).await?;
        }
        Ok::<_, Error>(())
    };
    let removed = Box::pin(removing).await;
    removed.map_err(|it| {
        Error::Site(VerifyError::NotRemoved { name: name.into(), why: it.in_one_line() }.into())
    })
}
