//! What each request asks the compiler for. Requests differ only in how they choose the target.

use std::collections::BTreeMap;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::{Diagnostic, suggest};
use ancor_compiler::lower::Intent;
use ancor_compiler::name::{Digest, RoleName, SiteName};
use ancor_compiler::plan::Waivers;
use ancor_compiler::system::Instance;

use super::{Conductor, Edit, find_instance};
use crate::environment::{Environment, PENDING, Pending, Recipe, Revision};
use crate::plan_file::PlanFile;
use crate::store::{Lease, Write};
use crate::{Error, Result, history};

const STALE: &str = "is stale: the environment has changed since it was made. Run \
                     `ancor environment plan SPEC` again";

pub enum Request<'a> {
    /// Run a spec. Makes the environment if need be.
    Spec(Edit<'a>),
    /// Run exactly this plan.
    Planned(Box<PlanFile>),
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
    pub site: Option<SiteName>,
    pub blueprint: Blueprint,
    pub recipe: Option<Recipe>,
    /// Files that the store may not have yet.
    pub bundles: BTreeMap<Digest, Bundle>,
    pub intent: Intent,
    pub waivers: Waivers,
    /// The target and plan that the user has reviewed, if those must run as they are.
    pub reviewed: Option<Pending>,
    pub warnings: Vec<Diagnostic>,
    pub notes: Vec<String>,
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
            Request::Spec(edit) => self.propose_edit(environment, edit).await,
            Request::Planned(file) => {
                let PlanFile { environment: name, header, pending, bundles, .. } = *file;
                if name != environment.name {
                    let why = format!("this plan is for the environment `{name}`. Add -e {name}");
                    return Err(Error::Refused(why));
                }
                if (&header.id, pending.base)
                    != (&environment.header.id, environment.header.changed_at)
                {
                    return Err(Error::Refused(format!("this plan {STALE}")));
                }
                Ok(Proposal { bundles, ..Proposal::from_plan(environment, pending) })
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
                let history::Spec { blueprint, recipe } =
                    history::to_restore(self.store(), environment, revision).await?;
                Ok(Proposal {
                    blueprint,
                    recipe,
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
            return Ok(Proposal::from_plan(environment, pending.clone()));
        }
        // With an unfinished change, that is what the user has been told to commit.
        if environment.pending.is_some() && environment.active.is_none() {
            if let Some(lease) = lease {
                self.store.write(lease, vec![Write::DeleteKind(PENDING)]).await?;
            }
            return Err(Error::Refused(format!("the pending plan {STALE}")));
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
}

impl Proposal {
    fn from_plan(environment: &Environment, pending: Pending) -> Self {
        let proposal = Self::from_revision(environment, Some(&pending.revision), Intent::Resume);
        Self {
            site: pending.revision.site.clone(),
            waivers: pending.plan.waivers.clone(),
            reviewed: Some(pending),
            ..proposal
        }
    }

    pub fn from_revision(
        environment: &Environment,
        revision: Option<&Revision>,
        intent: Intent,
    ) -> Self {
        Self {
            site: environment.latest().and_then(|latest| latest.site.clone()),
            blueprint: revision.map(|it| it.target.blueprint.clone()).unwrap_or_default(),
            recipe: revision.and_then(|it| it.recipe.clone()),
            bundles: BTreeMap::new(),
            intent,
            waivers: Waivers::default(),
            reviewed: None,
            warnings: Vec::new(),
            notes: Vec::new(),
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
