//! From a request to a verified plan. Requests differ only in how they choose the target.

use std::collections::{BTreeMap, HashSet};

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::{Intent, SiteFacts, lower};
use ancor_compiler::name::{Digest, RoleName};
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::requirement::Method;
use ancor_compiler::target::Purpose;
use ancor_compiler::{emit, planner, resolve, verify::verify};

use super::{Change, Conductor, check_name, find_instance};
use crate::config::Site;
use crate::environment::{Environment, PENDING, Revision, SiteRef};
use crate::source::SpecFile;
use crate::store::{Lease, Write};
use crate::{Error, Result};

pub enum Request<'a> {
    /// Run this spec. Makes the environment if need be.
    Spec {
        file: &'a SpecFile,
        site: Option<&'a str>,
        replace_spec: bool,
    },
    /// Run the pending plan, or else go on with an unfinished change.
    Commit,
    /// `None` lets the count follow `min` again.
    Scale {
        role: &'a str,
        count: Option<u32>,
    },
    AddInstance {
        role: &'a str,
    },
    RemoveInstance {
        name: &'a str,
    },
    RemoveEnvironment,
}

#[derive(Clone, Debug, Default)]
pub struct Staging {
    pub waivers: Waivers,
    /// Plan without taking the environment. The change can be shown, but not saved or run.
    pub dry_run: bool,
}

/// What a request asks the compiler for.
struct Proposal {
    site: Option<SiteRef>,
    blueprint: Blueprint,
    spec: Option<String>,
    /// Files that the store may not have yet.
    bundles: BTreeMap<Digest, Bundle>,
    intent: Intent,
    waivers: Waivers,
    /// The target and plan that the user has reviewed, if those must run as they are.
    reviewed: Option<(Revision, Plan)>,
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

    async fn propose(
        &self,
        environment: &Environment,
        request: Request<'_>,
        lease: Option<&Lease>,
    ) -> Result<Proposal> {
        let scaling =
            |intent| Ok(Proposal::from_revision(environment, Some(scalable(environment)?), intent));
        match request {
            Request::Spec { file, site, replace_spec } => {
                let site = self.choose_site(environment, file, site)?;
                let resolved = file.resolve(site.abilities(), &site.module_path, &self.library)?;
                if !replace_spec {
                    check_same_system(environment, &resolved.blueprint)?;
                }
                Ok(Proposal {
                    site: Some(SiteRef {
                        name: site.name.clone(),
                        provider: site.provider().into(),
                    }),
                    blueprint: resolved.blueprint,
                    spec: Some(file.spec.source().text().into()),
                    bundles: resolved.bundles,
                    ..Proposal::from_revision(environment, None, Intent::Apply)
                })
            }
            Request::Commit => self.propose_commit(environment, lease).await,
            Request::Scale { role, count } => scaling(Intent::Scale(role.into(), count)),
            Request::AddInstance { role } => {
                let role = RoleName::from(role);
                // Repeating an add that failed finishes it, and does not add a second.
                let revisions = environment.committed.iter().chain(&environment.active);
                let count =
                    revisions.map(|it| it.target.instances_of(&role).len()).min().unwrap_or(0);
                scaling(Intent::Scale(role, Some(count as u32 + 1)))
            }
            Request::RemoveInstance { name } => {
                scalable(environment)?;
                scaling(Intent::Remove(
                    find_instance(&environment.model, name)?.placement.id.clone(),
                ))
            }
            Request::RemoveEnvironment => {
                Ok(Proposal::from_revision(environment, None, Intent::Teardown))
            }
        }
    }

    async fn propose_commit(
        &self,
        environment: &Environment,
        lease: Option<&Lease>,
    ) -> Result<Proposal> {
        if let Some(pending) = environment.fresh_pending() {
            return Ok(Proposal {
                site: Some(pending.site.clone()),
                waivers: pending.plan.waivers.clone(),
                reviewed: Some((pending.revision.clone(), pending.plan.clone())),
                ..Proposal::from_revision(environment, None, Intent::Resume)
            });
        }
        // With an unfinished change, that is what the user has been told to commit.
        if environment.pending.is_some() && environment.active.is_none() {
            if let Some(lease) = lease {
                self.store.write(lease, vec![Write::DeleteKind(PENDING)]).await?;
            }
            let stale = "the pending plan is stale: the environment has changed since it was made. \
                         Run `ancor environment plan SPEC` again";
            return Err(Error::Refused(stale.into()));
        }
        let Some(latest) = environment.latest() else {
            return Err(Error::Refused(
                "nothing is planned. Run `ancor environment plan SPEC`".into(),
            ));
        };
        let waivers = environment.active.as_ref().map(|it| it.waivers.clone()).unwrap_or_default();
        Ok(Proposal {
            waivers,
            ..Proposal::from_revision(environment, Some(latest), Intent::Resume)
        })
    }

    fn choose_site(
        &self,
        environment: &Environment,
        file: &SpecFile,
        asked: Option<&str>,
    ) -> Result<&Site> {
        let fixed = environment.header.site.as_ref().map(|site| site.name.as_str());
        if let (Some(fixed), Some(asked)) = (fixed, asked)
            && fixed != asked
        {
            return Err(Error::Refused(format!(
                "the environment `{}` is on the site `{fixed}`, and stays there. For `{asked}`, \
                 name another environment with -e",
                environment.name
            )));
        }
        let default = self.config.default_site.as_ref().map(|site| site.as_str());
        if let Some(name) = fixed.or(asked).or(default) {
            return self.config.site(name);
        }
        let local = self.config.site("local")?;
        let fits =
            file.spec.roles().iter().all(|role| resolve::choose(role, local.abilities()).is_some());
        if fits { Ok(local) } else { self.config.site("docker") }
    }
}

impl Proposal {
    fn from_revision(
        environment: &Environment,
        revision: Option<&Revision>,
        intent: Intent,
    ) -> Self {
        Self {
            site: environment.header.site.clone(),
            blueprint: revision.map(|it| it.target.blueprint.clone()).unwrap_or_default(),
            spec: revision.and_then(|it| it.spec.clone()),
            bundles: BTreeMap::new(),
            intent,
            waivers: Waivers::default(),
            reviewed: None,
        }
    }
}

/// The revision whose spec scaling uses: the last that was fully committed.
fn scalable(environment: &Environment) -> Result<&Revision> {
    let name = &environment.name;
    match (&environment.committed, &environment.active) {
        (Some(committed), None) => Ok(committed),
        (Some(committed), Some(active))
            if active.target.blueprint == committed.target.blueprint =>
        {
            Ok(committed)
        }
        (_, Some(_)) => Err(Error::Refused(format!(
            "a change to `{name}` is unfinished, and scaling now would undo it. Finish it with \
             `ancor environment commit`, or plan another spec"
        ))),
        (None, None) => Err(Error::Refused(format!(
            "nothing is deployed in `{name}` yet. Plan a spec and run `ancor environment commit`"
        ))),
    }
}

/// Guards against running one system's spec over another's environment.
fn check_same_system(environment: &Environment, new: &Blueprint) -> Result<()> {
    let revisions = environment.committed.iter().chain(&environment.active);
    let known = revisions.map(|it| &it.target.blueprint).filter(|old| !old.roles.is_empty());
    // Where a spec has no goals, its roles are all that says what system it is.
    let is_same = |old: &Blueprint| match old.goals.is_empty() || new.goals.is_empty() {
        true => old.roles.keys().any(|role| new.roles.contains_key(role)),
        false => old.goals.keys().any(|goal| new.goals.contains_key(goal)),
    };
    if known.map(is_same).max().unwrap_or(true) {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "this spec shares no goal with the one in `{}`, so it would replace that system. Name \
         another environment with -e, or add --replace-spec",
        environment.name
    )))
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
