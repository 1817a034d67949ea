//! Asks the instances that Puppet or Ansible configures what a run would change now.

use std::collections::HashMap;

use ancor_compiler::emit;
use ancor_compiler::name::RoleName;
use ancor_compiler::system::Instance;
use futures_util::{StreamExt, stream};

use super::configurer::{DryRun, Lifecycle};
use super::error::ConnectError;
use super::sites;
use crate::state::{Context, Environment, secrets};
use crate::{Error, Result};

const MAX_CONCURRENT: usize = 16;

/// Makes a no-op run on each serving instance of `role`, or of every role. Secrets are hidden in
/// the outcomes.
pub(crate) async fn run_all<'a>(
    context: &Context,
    environment: &'a Environment,
    role: Option<&str>,
) -> Result<Vec<(&'a Instance, Result<DryRun>)>> {
    if let Some((name, revision)) = role.zip(environment.latest()) {
        let roles = &revision.target.blueprint.roles;
        let unknown = || Error::unknown("role", name, roles.keys().map(RoleName::as_str));
        if !roles.get(name).ok_or_else(unknown)?.build.method.manages_machine() {
            return Err(ConnectError::NothingToConverge { role: name.into() }.into());
        }
    }
    let model = &environment.model;
    let is_chosen = |it: &&Instance| {
        role.is_none_or(|name| it.placement.role.as_str() == name)
            && model.build_of(it).method.manages_machine()
            && it.is_in_service()
    };
    let providers = sites::connect_providers(context, environment, Default::default()).await?;
    let redactor = &secrets::build_redactor(context, environment).await?;
    // During an unfinished change, a member may not be due for the newest code.
    let (mut bundles, vault) = (HashMap::new(), &secrets::open_vault(context, environment)?);
    let builds = model.instances.values().filter(is_chosen).map(|it| model.build_of(it));
    for digest in
        builds.filter_map(|it| it.options.files.as_ref()).filter(|_| environment.active.is_none())
    {
        if !bundles.contains_key(digest) {
            bundles.insert(digest, environment.load_files(context.store(), digest).await?);
        }
    }
    let runs = model.instances.values().filter(is_chosen).filter_map(|instance| {
        let lifecycle =
            Lifecycle::new(&**providers.get(&instance.placement.site)?, model, instance);
        let files = lifecycle.build.options.files.as_ref().and_then(|it| bundles.get(it));
        let data = emit::instance_data(model, &environment.name, instance)?;
        Some(async move {
            let hide = |found: DryRun| {
                DryRun(found.0.into_iter().map(|it| (redactor.text(&it.0), it.1)).collect())
            };
            (
                instance,
                lifecycle
                    .dry_run(files, &data, vault)
                    .await
                    .map(hide)
                    .map_err(|error| redactor.error(error)),
            )
        })
    });
    Ok(stream::iter(Vec::from_iter(runs)).buffered(MAX_CONCURRENT).collect().await)
}
