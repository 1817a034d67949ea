//! The checks of a verified plan that need its sites or its files.

use std::collections::{BTreeMap, HashSet};

use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::Digest;
use ancor_compiler::plan::Plan;
use ancor_compiler::requirement::Method;
use ancor_compiler::target::Target;
use ancor_compiler::{emit, secret};
use ancor_sites::provider::Providers;

use super::super::clouds::outdated_roles;
use super::super::sites::Connections;
use super::super::{Conductor, Proposal};
use crate::environment::Environment;
use crate::{Error, Result};

impl Conductor {
    /// Returns notes for the plan.
    pub(super) async fn preflight(
        &self,
        environment: &Environment,
        connections: &Connections,
        proposal: &Proposal,
        target: &Target,
        plan: &Plan,
    ) -> Result<Vec<String>> {
        let providers = &connections.providers;
        for provider in providers.values() {
            provider.check(target).await?;
        }
        self.check_room(environment, providers, target, plan).await?;
        try_templates(environment, target, plan, &proposal.bundles)?;
        try_user_data(environment, target, plan, providers)?;
        let unreachable = connections.unreachable.iter().map(|(site, why)| {
            format!("the site `{site}` does not answer, and this change has no step there: {why}")
        });
        let mut notes: Vec<_> = unreachable.collect();
        notes.extend(self.shared_hosts(&environment.name, plan).await?);
        if proposal.intent == Intent::Apply && proposal.checks.is_none() {
            notes.extend(outdated_roles(environment, providers, target).await);
        }
        Ok(notes)
    }
}

/// Renders each role's new templates once, so that a mistake in one stops the plan and not a step.
fn try_templates(
    environment: &Environment,
    target: &Target,
    plan: &Plan,
    bundles: &BTreeMap<Digest, Bundle>,
) -> Result<()> {
    // The kept role library is among the bundles too, and has templates that no role may use.
    let used: HashSet<_> = target.blueprint.files().collect();
    if !used
        .into_iter()
        .filter_map(|digest| bundles.get(digest))
        .flat_map(Bundle::iter)
        .any(|(path, _)| path.ends_with(".hbs"))
    {
        return Ok(());
    }
    let model = environment.model.after(target, plan);
    let mut tried = HashSet::new();
    for instance in model.instances.values().filter(|it| tried.insert(&it.placement.role)) {
        let build = model.build_of(instance);
        if let Method::Script { files: Some(folder), templates } = &build.method
            && let Some(files) =
                build.handling.files.as_ref().and_then(|digest| bundles.get(digest))
            && let Some(data) = emit::instance_data(&model, &environment.name, instance)
        {
            let role = &instance.placement.role;
            let wrong = |error| {
                let help = emit::NOT_A_TEMPLATE;
                Error::Refused(
                    format!("for the role `{role}`, in `{folder}`, {error}. {help}").into(),
                )
            };
            let templates = templates.as_ref();
            emit::Folder { files, templates }
                .check_with(&secret::concealed(data))
                .map_err(wrong)?;
        }
    }
    Ok(())
}

/// The same for `user_data`, which must also not be too large.
fn try_user_data(
    environment: &Environment,
    target: &Target,
    plan: &Plan,
    providers: &Providers,
) -> Result<()> {
    if !target.blueprint.roles.values().any(|it| it.build.method.is_baked()) {
        return Ok(());
    }
    let (model, mut tried) = (environment.model.after(target, plan), HashSet::new());
    for instance in
        model.instances.values().filter(|it| tried.insert((&it.placement.role, &it.placement.site)))
    {
        if let Method::UserData { template } = &model.build_of(instance).method
            && let Some(provider) = providers.get(&instance.placement.site)
            && let Some(data) = emit::instance_data(&model, &environment.name, instance)
        {
            let rendered =
                emit::render_without_outputs("user_data", template, &secret::concealed(data))
                    .map_err(Error::from);
            let checked =
                rendered.and_then(|text| Ok(provider.check_user_data(&instance.placement, &text)?));
            checked.map_err(|error| {
                Error::Refused(
                    format!("for the role `{}`, {error}", instance.placement.role).into(),
                )
            })?;
        }
    }
    Ok(())
}
