//! Finds where the sites and their instances differ from the stored model.

use ancor_compiler::system::Instance;
use ancor_compiler::target::Placement;
use ancor_sites::layout::{Drift, DriftKind};

use super::error::QueryError;
use crate::Result;
use crate::runtime::checker::TRIES;
use crate::runtime::configurer::hook_output;
use crate::runtime::dry_runs;
use crate::runtime::inspector::{self, is_checkable};
use crate::runtime::sites::{self, layout_at};
use crate::state::{Context, Environment, Verdict};

pub async fn find_drift(context: &Context, name: &str) -> Result<Vec<Drift>> {
    let environment = idle_environment(context, name).await?;
    let with_volumes = environment.model.volumes.values().map(|it| &it.site).collect();
    let mut found = Vec::new();
    let providers = sites::connect_providers(context, &environment, with_volumes).await?;
    for (site, provider) in &providers {
        let layout = layout_at(&environment, site);
        found.extend(provider.drift(&layout).await?);
        found.extend(provider.outdated(&layout).await?);
    }

    // Add the instances whose machine has no drift but whose service has failed.
    let model = &environment.model;
    let is_known = |it: &Instance| {
        let kinds =
            [DriftKind::Missing, DriftKind::Stopped, DriftKind::Unreachable, DriftKind::Transient];
        found.iter().any(|drift| drift.subject == it.placement.name && kinds.contains(&drift.kind))
    };
    let serving = model.instances.values().filter(|it| is_checkable(it, false) && !is_known(it));
    let serving: Vec<_> = serving.filter(|it| it.is_in_service() || it.failure.is_some()).collect();
    let checker = inspector::build_checker(context, &environment, &providers).await;
    let checks = checker.check_all(model, serving.iter().copied(), TRIES).await;
    found.extend(serving.into_iter().filter_map(|it| {
        let check = &checks[&it.placement.id];
        let (kind, detail) = match check.verdict {
            Verdict::Healthy => (DriftKind::Failed, it.failure.clone()?),
            Verdict::Unreachable => (DriftKind::Unreachable, check.detail.clone()),
            _ => (DriftKind::Failed, check.detail.clone()),
        };
        let (site, subject) = (it.placement.site.clone(), it.placement.name.clone());
        Some(Drift { site, kind, subject, detail })
    }));
    found.sort();
    Ok(found)
}

/// Lists what a Puppet or Ansible run would change on the instances of `role`, or of every role.
pub async fn find_resource_drift(
    context: &Context,
    name: &str,
    role: Option<&str>,
) -> Result<Vec<Drift>> {
    let (environment, mut found) = (idle_environment(context, name).await?, Vec::new());
    for (instance, outcome) in dry_runs::run_all(context, &environment, role).await? {
        let Placement { site, name, .. } = &instance.placement;
        let drift =
            |kind, detail| Drift { site: site.clone(), kind, subject: name.clone(), detail };
        match outcome {
            Ok(changes) => found.extend(changes.0.iter().map(|(resource, properties)| {
                drift(DriftKind::Resource, format!("{resource}: {}", properties.join(", ")))
            })),
            Err(error) => {
                let output = hook_output(&error);
                let cause =
                    output.lines().find(|it| it.starts_with("Error")).or(output.lines().last());
                let cause = cause.map_or(error.in_one_line(), String::from);
                found.push(drift(DriftKind::Failed, format!("a no-op run has failed: {cause}")));
            }
        }
    }
    found.sort();
    Ok(found)
}

/// A running change makes differences of its own.
async fn idle_environment(context: &Context, name: &str) -> Result<Environment> {
    let environment = context.environment(name).await?;
    if environment.active.is_some() && context.store.is_leased(name).await? {
        return Err(QueryError::Changing { name: name.into() }.into());
    }
    Ok(environment)
}
