//! From a request to a verified plan.

use std::collections::{BTreeMap, HashSet};

use ancor_compiler::arml::{self, Values};
use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::{Intent, lower};
use ancor_compiler::name::{Digest, SiteName};
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::planner::PlanError;
use ancor_compiler::requirement::Method;
use ancor_compiler::system::Phase;
use ancor_compiler::target::{Placement, Purpose, Target};
use ancor_compiler::verify::{Guarantee, verify};
use ancor_compiler::{emit, planner, secret};

use super::edit::is_same_system;
use super::proposal::{Proposal, Wish};
use super::review::stale;
use super::sites::check_presence;
use super::{Change, Conductor, Request, failover};
use crate::environment::{Environment, Recipe, Revision, check_name};
use crate::provider::Providers;
use crate::store::Lease;
use crate::trace::Aim;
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
        self.stage_wish(name, Wish::Asked(request), staging).await
    }

    pub(crate) async fn stage_wish(
        &self,
        name: &str,
        wish: Wish<'_>,
        staging: &Staging,
    ) -> Result<Change<'_>> {
        check_name(name)?;
        let lease = if staging.dry_run { None } else { Some(self.store.lease(name).await?) };
        let change = match wish {
            Wish::Asked(Request::Repair) => {
                self.stage_repair(name, staging, lease.as_ref()).await?
            }
            wish => self.stage_under(name, wish, staging, lease.as_ref()).await?,
        };
        Ok(Change { lease, ..change })
    }

    /// The caller keeps the lease.
    pub(super) async fn stage_under(
        &self,
        name: &str,
        wish: Wish<'_>,
        staging: &Staging,
        lease: Option<&Lease>,
    ) -> Result<Change<'_>> {
        self.refuse_unknown_kinds(name).await?;
        let mut environment = match (self.environment(name).await, &wish) {
            (Err(Error::NotFound { .. }), Wish::Asked(Request::Spec(_))) => Environment::new(name)?,
            (Err(Error::NotFound { .. }), Wish::Asked(Request::Planned(file)))
                if file.header.revision == 0 =>
            {
                Environment::empty(name, file.header.clone())
            }
            // An environment in which nothing has begun is as good as none.
            (Ok(mut unused), Wish::Asked(Request::Planned(file)))
                if (unused.header.revision, file.header.revision) == (0, 0) =>
            {
                (unused.header.id, unused.header.seed) =
                    (file.header.id.clone(), file.header.seed.clone());
                unused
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
            cause,
        } = match wish {
            Wish::Asked(request) => self.propose(&environment, request, lease).await?,
            Wish::Ordered(order) => Proposal::ordered(&environment, order)?,
            Wish::Proposed(proposal) => *proposal,
        };
        let waivers = waivers.union(&staging.waivers);
        if !staging.dry_run {
            self.provide_for_ssh(&mut environment, &blueprint).await?;
        }
        let providers = self.providers(&environment, blueprint.sites()).await?;
        for (site, provider) in providers.iter().filter(|_| !waivers.force) {
            check_presence(&environment, site, &**provider).await?;
        }
        if !waivers.force {
            self.refuse_if_elsewhere(&environment, &providers).await?;
        }
        if !blueprint.roles.is_empty() {
            self.refuse_namesakes(&environment, &providers).await?;
        }
        let vault =
            self.vault_for(&environment, &blueprint, staging.dry_run, waivers.force).await?;
        let kind =
            |site: &SiteName| Some((site.clone(), self.config.sites.get(site)?.provider().into()));
        let kinds = providers.keys().filter_map(kind).collect();

        let is_reviewed = reviewed.is_some();
        let (target, mut plan) = match reviewed {
            Some(reviewed) => self.honour(&environment, reviewed, &providers, &kinds).await?,
            None => {
                let facts = match self.facts(name, &providers).await {
                    // A removal places nothing, and the network that a site names may be gone.
                    Err(_) if waivers.force && blueprint.roles.is_empty() => Default::default(),
                    facts => facts?,
                };
                if matches!(intent, Intent::Scale(..)) {
                    self.mark_ailing(&mut environment).await?;
                }
                if failover::has_failed_master(&environment.model, &blueprint, &intent) {
                    failover::ask_positions(&mut environment.model, &blueprint, &providers).await;
                }
                let mut target = lower(&blueprint, environment.origin(), &facts, &intent)?;
                let promotes = |it: &Placement| {
                    it.origin.is_some()
                        && environment
                            .model
                            .instances
                            .get(&it.id)
                            .is_none_or(|it| it.phase == Phase::Planned)
                };
                if !waivers.force {
                    failover::refuse_to_abandon(&environment.model, &target)?;
                } else if target.instances.iter().any(promotes) {
                    failover::ask_positions(&mut environment.model, &blueprint, &providers).await;
                    target = lower(&blueprint, environment.origin(), &facts, &intent)?;
                }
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
                Guarantee::Capacity if is_reviewed => {
                    stale("the plan", &format!("{} now", violation.detail))
                }
                _ => violation.into(),
            }
        })?;

        for provider in providers.values() {
            provider.check(&target).await?;
        }
        self.check_room(&environment, &providers, &target, &plan).await?;
        // The supervisor has just checked them all.
        if cause.is_none() {
            plan.notes.extend(self.check_quorums(&environment, &providers, &plan).await?);
        }
        let revision = Revision { target, recipe, site, providers: kinds, waivers, cause };
        try_templates(&environment, &revision, &plan, &bundles)?;
        try_user_data(&environment, &revision.target, &plan, &providers)?;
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
        if staging.dry_run && environment.active.is_some() && self.store.is_leased(name).await? {
            plan.notes.push(
                "a change is running, and this plan starts from its middle. Plan again once it has ended".into(),
            );
        }
        plan.notes.extend(self.shared_hosts(name, &plan).await?);
        Ok(Change {
            aim: Aim::of(&environment, &intent, &revision.target),
            conductor: self,
            lease: None,
            environment,
            providers,
            vault,
            revision,
            plan,
            bundles,
            warnings,
            supersedes_pending,
            is_accepted: false,
            mending: None,
        })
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
            // Outputs are not known until their instances have run.
            let is_known = |file: &File| !file.bytes.windows(7).any(|it| it == b"outputs");
            let known: Bundle = files
                .iter()
                .filter(|it| it.0.ends_with(".hbs") && is_known(it.1))
                .map(|(path, it)| (path, it.clone()))
                .collect();
            emit::render_templates(&known, &secret::concealed(data)).map_err(wrong)?;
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
            && !template.contains("outputs")
            && let Some(data) = emit::instance_data(&model, &environment.name, instance)
        {
            let rendered =
                emit::render_user_data(template, &secret::concealed(data)).map_err(Error::from);
            let checked = rendered.and_then(|text| {
                providers[&instance.placement.site].check_user_data(&instance.placement, &text)
            });
            checked.map_err(|error| {
                Error::Refused(format!("for the role `{}`, {error}", instance.placement.role))
            })?;
        }
    }
    Ok(())
}
