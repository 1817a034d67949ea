//! From a request to a verified plan.

use std::collections::{BTreeMap, HashSet};

use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::{Intent, SiteFacts, lower};
use ancor_compiler::name::Digest;
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::requirement::Method;
use ancor_compiler::target::Purpose;
use ancor_compiler::{emit, planner, verify::verify};

use super::proposal::Proposal;
use super::{Change, Conductor, Request, check_name};
use crate::environment::{Environment, Revision};
use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub struct Staging {
    pub waivers: Waivers,
    /// Plan without taking the environment. The change can be shown, but not saved or run.
    pub dry_run: bool,
}

impl Conductor {
    /// Plans a request and verifies the plan. Unless it is a dry run, the change holds the
    /// environment until it is dropped.
    pub async fn stage(
        &self,
        name: &str,
        request: Request<'_>,
        staging: &Staging,
    ) -> Result<Change<'_>> {
        check_name(name)?;
        let lease = if staging.dry_run { None } else { Some(self.store.lease(name).await?) };
        let environment = match (self.environment(name).await, &request) {
            (Err(Error::NotFound { .. }), Request::Spec { .. }) => Environment::new(name)?,
            (loaded, _) => loaded?,
        };
        let proposal = self.propose(&environment, request, lease.as_ref()).await?;
        let Proposal { site, blueprint, spec, bundles, intent, waivers, reviewed } = proposal;
        let waivers = waivers.union(&staging.waivers);

        let provider = match &site {
            Some(site) => Some(self.provider(&environment, site).await?),
            None => None,
        };
        let runs_pending = reviewed.is_some();
        let (revision, mut plan) = match reviewed {
            Some(reviewed) => reviewed,
            None => {
                // An environment that has never had a site can only be removed.
                let facts = match &provider {
                    Some(provider) => provider.facts().await?,
                    None => SiteFacts::stateless(),
                };
                let target = lower(&blueprint, environment.origin(), &facts, &intent)?;
                let plan = planner::plan(&environment.model, &target, &waivers)?;
                (Revision { target, spec, waivers: Waivers::default() }, plan)
            }
        };
        if revision.target.purpose == Purpose::Teardown {
            environment.refuse_if_protected("removed")?;
        }
        plan.waivers = waivers.clone();
        let revision = Revision { waivers, ..revision };
        verify(&environment.model, &revision.target, &plan)?;

        if let Some(provider) = &provider {
            provider.check(&revision.target).await?;
        }
        try_templates(&environment, &revision, &plan, &bundles)?;
        let supersedes_pending = runs_pending || intent == Intent::Apply;
        let outdates_pending = !supersedes_pending && revision.target.purpose != Purpose::Teardown;
        if environment.pending.is_some() && outdates_pending && !plan.steps.is_empty() {
            plan.notes.push(
                "this is not the stored plan, which it leaves stale; plan that spec again".into(),
            );
        }
        Ok(Change {
            conductor: self,
            lease,
            environment,
            site,
            provider,
            revision,
            plan,
            bundles,
            supersedes_pending,
        })
    }
}

/// Renders each role's new templates once, so that a mistake in one stops the plan and not a step.
fn try_templates(
    environment: &Environment,
    revision: &Revision,
    plan: &Plan,
    bundles: &BTreeMap<Digest, Bundle>,
) -> Result<()> {
    if !bundles.values().flat_map(Bundle::iter).any(|(path, _)| path.ends_with(".hbs")) {
        return Ok(());
    }
    let model = environment.model.after(&revision.target, plan);
    let mut tried = HashSet::new();
    for instance in model.instances.values().filter(|it| tried.insert(&it.placement.role)) {
        let build = model.build_of(instance);
        if let Method::Script { files: Some(folder) } = &build.method
            && let Some(files) =
                build.handling.files.as_ref().and_then(|digest| bundles.get(digest))
            && let Some(data) = emit::instance_data(&model, &environment.name, instance)
        {
            let role = &instance.placement.role;
            let wrong =
                |error| Error::Refused(format!("for the role `{role}`, in `{folder}`, {error}"));
            emit::render_templates(files, &data).map_err(wrong)?;
        }
    }
    Ok(())
}
