//! What each request asks the compiler for. Requests differ only in how they choose the target.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::{Diagnostic, suggest};
use ancor_compiler::lower::Intent;
use ancor_compiler::name::{Digest, InstanceId, RoleName, SiteName};
use ancor_compiler::plan::Waivers;
use ancor_compiler::system::{Faults, Instance};
use ancor_store::{Lease, Write};

use super::pipeline::{Repairs, Reviewed, roles_down, stale};
use super::{Conductor, Edit, Staging, find_instance};
use crate::environment::{Environment, PENDING, Recipe, Revision};
use crate::health::Checks;
use crate::plan_file::PlanFile;
use crate::supervisor::Order;
use crate::{Error, Result};

#[derive(Clone)]
pub enum Request<'a> {
    /// Run a spec. Makes the environment if need be.
    Spec(Edit<'a>),
    /// Run exactly this plan.
    Planned(Box<PlanFile>),
    /// Run the pending plan, or else go on with an unfinished change.
    Commit,
    /// Go on with an unfinished change, whatever is pending.
    Resume,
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
        /// Also go back to the secrets of that time.
        restore_secrets: bool,
    },
    RemoveEnvironment,
    /// Check every instance, and repair those that fail.
    Repair,
}

/// What the supervisor orders goes the same way as a request.
pub(crate) enum Wish<'a> {
    Asked(Request<'a>),
    Ordered(&'a Order),
    Proposed(Box<Proposal>),
}

/// What a request asks the compiler for.
pub(crate) struct Proposal {
    pub site: Option<SiteName>,
    pub blueprint: Blueprint,
    pub recipe: Option<Recipe>,
    /// Files that the store may not have yet.
    pub bundles: BTreeMap<Digest, Bundle>,
    pub intent: Intent,
    pub waivers: Waivers,
    /// The target and plan that the user has reviewed, if those must run as they are.
    pub(super) reviewed: Option<Reviewed>,
    pub warnings: Vec<Diagnostic>,
    pub notes: Vec<String>,
    pub cause: Option<String>,
    /// Checks that have just been made. If there are any, even none at all, planning makes no more.
    pub checks: Option<Checks>,
    /// Instances that the change has seen fail a check.
    pub suspects: BTreeSet<InstanceId>,
    /// Absent where the supervisor has decided what to do about failed instances.
    pub repairs: Option<Repairs>,
    /// Whether a rollback may put secrets back into use that have been replaced.
    pub restore_secrets: bool,
}

impl Conductor {
    pub(super) async fn propose(
        &self,
        environment: &Environment,
        request: Request<'_>,
        staging: &Staging,
        lease: Option<&Lease>,
    ) -> Result<Proposal> {
        let scaling =
            |intent| Ok(Proposal::from_revision(environment, Some(scalable(environment)?), intent));
        match request {
            Request::Spec(edit) => self.propose_edit(environment, edit, staging).await,
            Request::Planned(file) => {
                let PlanFile { environment: name, header, basis, pending, bundles, .. } = *file;
                if name != environment.name {
                    let why = format!("this plan is for the environment `{name}`. Add -e {name}");
                    return Err(Error::Refused(why.into()));
                }
                if header.id != environment.header.id {
                    return Err(stale(
                        "this plan",
                        "it was made for another environment of this name",
                    ));
                }
                let deployed = environment.latest().map(|it| it.target.blueprint.id());
                let is_overtaken =
                    deployed != basis && deployed != Some(pending.revision.target.blueprint.id());
                let reviewed = Reviewed { pending, revision: header.revision, is_overtaken };
                Ok(Proposal { bundles, ..Proposal::from_plan(environment, reviewed) })
            }
            Request::Resume => Proposal::resuming(environment),
            Request::Commit => self.propose_commit(environment, lease).await,
            Request::Scale { role, count } => scaling(Intent::Scale(role.into(), count)),
            Request::AddInstance { role } => {
                let role = RoleName::from(role);
                // Repeating an add that failed finishes it, and does not add a second.
                let revisions = environment.committed.iter().chain(&environment.active);
                let count = revisions.map(|it| it.target.count_of(&role)).min().unwrap_or(0);
                scaling(Intent::Scale(role, Some(count as u32 + 1)))
            }
            Request::RemoveInstance { name } => {
                scalable(environment)?;
                scaling(Intent::Remove(
                    find_instance(&environment.model, name)?.placement.id.clone(),
                ))
            }
            Request::ReplaceInstance { name } => {
                if let (Err(refusal), None) = (scalable(environment), &environment.active) {
                    return Err(refusal);
                }
                let named = find_instance(&environment.model, name)?;
                if scalable(environment).is_err() {
                    let intent = Intent::Retry([named.placement.id.clone()].into());
                    return Ok(Proposal { intent, ..Proposal::interrupting(environment)? });
                }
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
            Request::Rollback { revision, restore_secrets } => {
                self.propose_rollback(environment, revision, restore_secrets).await
            }
            Request::Repair => scaling(Intent::Repair(Faults::default())),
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
            let (pending, revision) = (pending.clone(), environment.header.revision);
            return Ok(Proposal::from_plan(
                environment,
                Reviewed { pending, revision, is_overtaken: false },
            ));
        }
        // With an unfinished change of the user's own, that is what they have been told to commit.
        if environment.pending.is_some()
            && environment.active.as_ref().is_none_or(|it| it.cause.is_some())
        {
            if let Some(lease) = lease {
                self.store.write(lease, vec![Write::DeleteKind(PENDING)]).await?;
            }
            return Err(stale("the pending plan", "the environment has changed since it was made"));
        }
        Proposal::resuming(environment)
    }
}

impl Proposal {
    pub fn resuming(environment: &Environment) -> Result<Self> {
        let Some(latest) = environment.latest() else {
            return Err(Error::Refused(
                "nothing is planned. Run `ancor environment plan SPEC`".into(),
            ));
        };
        let waivers = environment.active.as_ref().map(|it| it.waivers.clone()).unwrap_or_default();
        let cause = environment.active.as_ref().and_then(|it| it.cause.clone());
        Ok(Self {
            waivers,
            cause,
            ..Self::from_revision(environment, Some(latest), Intent::Resume)
        })
    }

    /// For a repair or a replacement in the middle of a change, which then goes on.
    pub fn interrupting(environment: &Environment) -> Result<Self> {
        Ok(Self {
            notes: vec!["this also goes on with the change that is unfinished".into()],
            repairs: Some(Repairs { are_demanded: true, ..Repairs::default() }),
            ..Self::resuming(environment)?
        })
    }

    pub fn ordered(environment: &Environment, order: &Order) -> Result<Self> {
        if order.revision != environment.header.revision {
            let (environment, holder) = (environment.name.clone(), "someone else".into());
            return Err(Error::Locked { environment, holder });
        }
        let (intent, mut waivers) = (order.intent.clone(), Waivers::default());
        let revision = (intent != Intent::Teardown).then(|| scalable(environment)).transpose()?;
        if let (Intent::Repair(faults), Some(revision)) = (&intent, revision) {
            waivers.downtime = roles_down(&environment.model, &revision.target.blueprint, faults);
            // A failover that was cut short has its new master, and importers that are yet to hear of it.
            let unfinished = environment.active.iter().filter(|it| it.cause.is_some());
            waivers.downtime.extend(unfinished.flat_map(|it| it.waivers.downtime.clone()));
        }
        let cause = Some(order.cause());
        let (checks, repairs) = (Some(order.checks.clone()), None);
        Ok(Self {
            waivers,
            cause,
            checks,
            repairs,
            ..Self::from_revision(environment, revision, intent)
        })
    }

    fn from_plan(environment: &Environment, reviewed: Reviewed) -> Self {
        let pending = &reviewed.pending;
        let proposal = Self::from_revision(environment, Some(&pending.revision), Intent::Resume);
        Self {
            site: pending.revision.site.clone().or(proposal.site.clone()),
            waivers: pending.plan.waivers.clone(),
            reviewed: Some(reviewed),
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
            cause: None,
            checks: None,
            suspects: BTreeSet::new(),
            repairs: Some(Repairs::default()),
            restore_secrets: false,
        }
    }
}

fn replacing(environment: &Environment, chosen: impl Fn(&Instance) -> bool) -> Intent {
    let instances = environment.model.instances.iter().filter(|(_, instance)| chosen(instance));
    Intent::Replace(instances.map(|(id, _)| id.clone()).collect())
}

/// The revision whose spec scaling and replacing use: the last that was fully committed.
pub(crate) fn scalable(environment: &Environment) -> Result<&Revision> {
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
        ).into())),
        (None, None) => Err(Error::Refused(format!(
            "nothing is deployed in `{name}` yet. Plan a spec and run `ancor environment commit`"
        ).into())),
    }
}
