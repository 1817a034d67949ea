//! From a request to a verified plan.

use std::collections::{BTreeMap, HashSet};

use ancor_compiler::arml::{self, Values};
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::{Intent, lower};
use ancor_compiler::name::{Digest, SiteName};
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::planner::PlanError;
use ancor_compiler::requirement::Method;
use ancor_compiler::target::{Purpose, Target};
use ancor_compiler::verify::{Guarantee, verify};
use ancor_compiler::{emit, planner};

use super::edit::is_same_system;
use super::proposal::Proposal;
use super::{Change, Conductor, Request, check_name};
use crate::environment::{Environment, Pending, Recipe, Revision};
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
            (Err(Error::NotFound { .. }), Request::Spec(_)) => Environment::new(name)?,
            (Err(Error::NotFound { .. }), Request::Planned(file)) if file.header.revision == 0 => {
                Environment::empty(name, file.header.clone())
            }
            (loaded, _) => loaded?,
        };

        let Proposal {
            site,
            blueprint,
            recipe,
            bundles,
            intent,
            waivers,
            reviewed,
            warnings,
            notes,
        } = self.propose(&environment, request, lease.as_ref()).await?;
        let waivers = waivers.union(&staging.waivers);
        let providers = self.providers(&environment, blueprint.sites()).await?;
        let kind =
            |site: &SiteName| Some((site.clone(), self.config.sites.get(site)?.provider().into()));
        let kinds = providers.keys().filter_map(kind).collect();

        let is_reviewed = reviewed.is_some();
        let (target, mut plan) = match reviewed {
            Some(pending) => self.bring_up_to_date(&environment, pending, &kinds).await?,
            None => {
                let facts = self.facts(name, &providers).await?;
                let target = lower(&blueprint, environment.origin(), &facts, &intent)?;
                let plan = planner::plan(&environment.model, &target, &waivers);
                (target, plan.map_err(|error| located(error, recipe.as_ref()))?)
            }
        };
        if target.purpose == Purpose::Teardown {
            environment.refuse_if_protected("removed")?;
        } else if !is_same_system(&environment, &target.blueprint) {
            environment.refuse_if_protected("given another system")?;
        }
        plan.waivers = waivers.clone();
        plan.notes.extend(notes);
        verify(&environment.model, &target, &plan).map_err(|violation| {
            match violation.guarantee {
                Guarantee::Capacity if is_reviewed => Error::Refused(format!(
                    "the plan is stale: {} now. Run `ancor environment plan SPEC` again",
                    violation.detail
                )),
                _ => violation.into(),
            }
        })?;

        for provider in providers.values() {
            provider.check(&target).await?;
        }
        let revision = Revision { target, recipe, site, providers: kinds, waivers };
        try_templates(&environment, &revision, &plan, &bundles)?;
        let is_stored = environment.fresh_pending().is_some_and(|it| {
            it.revision.target.instances == revision.target.instances && it.plan.steps == plan.steps
        });
        let supersedes_pending = (is_reviewed && is_stored)
            || (intent == Intent::Apply && !environment.is_left_as_it_is(&revision, &plan));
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
            providers,
            revision,
            plan,
            bundles,
            warnings,
            supersedes_pending,
        })
    }

    /// A reviewed plan with what can have changed since without making it stale. Its steps stay.
    async fn bring_up_to_date(
        &self,
        environment: &Environment,
        Pending { revision, plan, .. }: Pending,
        kinds: &BTreeMap<SiteName, String>,
    ) -> Result<(Target, Plan)> {
        let mut target = revision.target;
        target.limits.capacity.clear();
        for (site, kind) in kinds {
            if revision.providers.get(site) != Some(kind) {
                return Err(Error::Refused(format!(
                    "the plan is stale: the site `{site}` has another provider now. Run \
                     `ancor environment plan SPEC` again"
                )));
            }
            let room = self.room(&environment.name, site).await?;
            target.limits.capacity.extend(room.map(|room| (site.clone(), room)));
        }
        // Scaling a role to the count that it has changes no instance, but is to be remembered.
        let scaled = environment.latest().map(|it| it.target.scaled.clone()).unwrap_or_default();
        for (name, role) in target
            .blueprint
            .roles
            .iter()
            .filter(|(name, _)| target.renames.values().all(|it| it != *name))
        {
            match (scaled.get(name), target.instances_of(name).len() as u32) {
                (Some(&count), planned) if count == planned => {
                    _ = target.scaled.insert(name.clone(), count)
                }
                (None, planned) if planned == role.min => _ = target.scaled.remove(name),
                _ => {}
            }
        }
        Ok((target, plan))
    }
}

/// A refusal at the places in the spec that it is about.
fn located(error: PlanError, recipe: Option<&Recipe>) -> Error {
    let spec = recipe.and_then(|Recipe { name, text, values, .. }| {
        let values = Values { kept: values.clone(), ..Values::default() };
        arml::check(&Source::new(name, text.as_str()), &values).spec
    });
    Error::at_spec(error, spec.as_ref())
}

/// Renders each role's new templates once, so that a mistake in one stops the plan and not a step.
fn try_templates(
    environment: &Environment,
    revision: &Revision,
    plan: &Plan,
    bundles: &BTreeMap<Digest, Bundle>,
) -> Result<()> {
    // The kept role library is among the bundles too, and has templates that no role may use.
    let used: HashSet<_> = revision.target.blueprint.files().collect();
    if !used
        .into_iter()
        .filter_map(|digest| bundles.get(digest))
        .flat_map(Bundle::iter)
        .any(|(path, _)| path.ends_with(".hbs"))
    {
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
