//! The checks of a verified plan that need its sites or its files.

use std::collections::{BTreeMap, HashSet};

use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::Digest;
use ancor_compiler::plan::{ChangeAction, Plan};
use ancor_compiler::requirement::Method;
use ancor_compiler::system::InFlight;
use ancor_compiler::target::Target;
use ancor_compiler::{emit, secret};
use ancor_sites::layout::Layout;
use ancor_sites::provider::Providers;

use super::Proposal;
use super::connections::{self, Connections};
use crate::runtime::sites::layout_at;
use crate::state::Context;
use crate::state::environment::Environment;
use crate::state::snapshot;
use crate::{Error, Result};

/// Returns notes for the plan.
pub(super) async fn preflight(
    context: &Context,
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
    check_quota(context, environment, providers, target, plan).await?;
    try_templates(environment, target, plan, &proposal.bundles)?;
    try_user_data(environment, target, plan, providers)?;
    let unreachable = connections.unreachable.iter().map(|(site, why)| {
        format!("the site `{site}` does not answer, and this change has no step there: {why}")
    });
    let mut notes: Vec<_> = unreachable.collect();
    notes.extend(shared_hosts(context, &environment.name, plan).await?);
    if proposal.intent == Intent::Apply && proposal.checks.is_none() {
        notes.extend(outdated_roles(environment, providers, target).await);
    }
    Ok(notes)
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
            && let Some(files) = build.options.files.as_ref().and_then(|digest| bundles.get(digest))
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
    if !target.blueprint.roles.values().any(|it| it.build.method.is_immutable()) {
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

pub(super) async fn check_quota(
    context: &Context,
    environment: &Environment,
    providers: &Providers,
    target: &Target,
    plan: &Plan,
) -> Result<()> {
    let clouds: Vec<_> = providers
        .iter()
        .filter(|(site, _)| {
            connections::is_cloud(context, site) && target.networks.contains_key(*site)
        })
        .collect();
    if clouds.is_empty() {
        return Ok(());
    }
    // The model at its widest, in which an address that is yet to be allocated counts as any other.
    let mut model = environment.model.clone();
    model.adopt(target);
    for (role, firewall) in &target.firewalls {
        let known = model.firewalls.entry(role.clone()).or_default();
        *known = InFlight { value: known.value.union(firewall), settled: false };
    }
    model
        .floating_ips
        .iter_mut()
        .for_each(|(planned, floating_ips)| _ = floating_ips.address.get_or_insert(*planned));
    for (site, provider) in clouds {
        provider.check_quota(&Layout::of(&model, target, site), plan).await?;
    }
    Ok(())
}

/// A note for each role whose instances a target keeps, though their site would make them differently now.
pub(super) async fn outdated_roles(
    environment: &Environment,
    providers: &Providers,
    target: &Target,
) -> Vec<String> {
    let mut roles = BTreeMap::new();
    // A `local` site has no images, and laying out a large one takes time.
    let has_images = |site| {
        environment.latest().and_then(|it| it.providers.get(site)).is_some_and(|it| it != "local")
    };
    for (site, provider) in providers.iter().filter(|it| has_images(it.0)) {
        let found = provider.outdated(&layout_at(environment, site)).await.unwrap_or_default();
        let found: BTreeMap<_, _> = found.into_iter().map(|it| (it.subject, it.detail)).collect();
        let kept =
            target.instances.iter().filter(|it| environment.model.instances.contains_key(&it.id));
        roles.extend(
            kept.filter_map(|it| Some((&it.role, (&it.name, found.get(&it.name)?.clone())))),
        );
    }
    let note = |(role, (name, detail))| {
        format!(
            "{name} stays, though {detail}. To renew its role, run `ancor instance replace_all {role}`"
        )
    };
    roles.into_iter().map(note).collect()
}

/// A note for each external member that a plan adds, and that another environment has.
pub(super) async fn shared_hosts(
    context: &Context,
    environment: &str,
    plan: &Plan,
) -> Result<Vec<String>> {
    let added =
        plan.changes.iter().filter(|it| it.action == ChangeAction::Add && it.site.is_external());
    let (added, mut notes): (Vec<_>, _) = (added.map(|it| &it.instance).collect(), Vec::new());
    if added.is_empty() {
        return Ok(notes);
    }
    let others = snapshot::load_at(context, &context.store.stamps().await?, None).await?;
    for other in others.readable.iter().filter(|it| it.environment.name != environment) {
        notes.extend(added.iter().filter(|name| other.instance(name).is_some()).map(|name| {
            let other = &other.environment.name;
            format!(
                "{name} is also in `{other}`, so a lookup of it that names no environment will fail"
            )
        }));
    }
    Ok(notes)
}
