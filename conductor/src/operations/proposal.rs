//! What each request asks the compiler for. Requests differ only in how they choose the target.

use std::collections::BTreeMap;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::suggest;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::{Digest, RoleName};
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::resolve;
use ancor_compiler::system::Instance;

use super::{Conductor, find_instance};
use crate::config::Site;
use crate::environment::{Environment, PENDING, Revision, SiteRef};
use crate::source::SpecFile;
use crate::store::{Lease, Write};
use crate::{Error, Result, history};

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
    ReplaceInstance {
        name: &'a str,
    },
    ReplaceAll {
        role: &'a str,
    },
    /// Run the spec of an earlier revision. Without one, undo the last change of spec.
    Rollback {
        revision: Option<u64>,
    },
    RemoveEnvironment,
}

/// What a request asks the compiler for.
pub(super) struct Proposal {
    pub site: Option<SiteRef>,
    pub blueprint: Blueprint,
    pub spec: Option<String>,
    /// Files that the store may not have yet.
    pub bundles: BTreeMap<Digest, Bundle>,
    pub intent: Intent,
    pub waivers: Waivers,
    /// The target and plan that the user has reviewed, if those must run as they are.
    pub reviewed: Option<(Revision, Plan)>,
}

impl Conductor {
    pub(super) async fn propose(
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
                match check_same_system(environment, &resolved.blueprint) {
                    Err(_) if replace_spec => {
                        environment.refuse_if_protected("given another system")?
                    }
                    checked => checked?,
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
            Request::ReplaceInstance { name } => {
                scalable(environment)?;
                let named = find_instance(&environment.model, name)?;
                // One that is leaving has its replacement already, which is then finished.
                let shares_index = |it: &Instance| {
                    (&it.placement.role, it.placement.index)
                        == (&named.placement.role, named.placement.index)
                };
                scaling(replacing(environment, |it| {
                    shares_index(it) && (it.leaving || !named.leaving)
                }))
            }
            Request::ReplaceAll { role } => {
                let roles = &scalable(environment)?.target.blueprint.roles;
                if !roles.contains_key(role) {
                    let help = suggest(role, roles.keys().map(RoleName::as_str));
                    return Err(Error::NotFound { kind: "role", name: role.into(), help });
                }
                scaling(replacing(environment, |it| it.placement.role.as_str() == role))
            }
            Request::Rollback { revision } => {
                let history::Spec { blueprint, text } =
                    history::to_restore(self.store(), environment, revision).await?;
                Ok(Proposal {
                    blueprint,
                    spec: text,
                    ..Proposal::from_revision(environment, None, Intent::Rollback)
                })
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

fn replacing(environment: &Environment, chosen: impl Fn(&Instance) -> bool) -> Intent {
    let instances = environment.model.instances.iter().filter(|(_, instance)| chosen(instance));
    Intent::Replace(instances.map(|(id, _)| id.clone()).collect())
}

/// The revision whose spec scaling and replacing use: the last that was fully committed.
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
            "a change to `{name}` is unfinished, and this would undo it. Finish it with \
             `ancor environment commit`, undo it with `ancor environment rollback`, or plan \
             another spec"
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
