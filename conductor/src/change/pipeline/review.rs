//! Running a plan that was made earlier: no more than it showed, or nothing.

use std::collections::{BTreeMap, HashMap};

use ancor_compiler::lower::{Baseline, Intent};
use ancor_compiler::plan::{Action, Change, Operation, Plan, Step, Waivers};
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::{Purpose, Target};
use ancor_compiler::verify::{Guarantee, Violation};

use super::{Draft, LiveState, Proposal, diagnosis};
use crate::state::environment::{Environment, Pending};
use crate::state::health::Verdict;
use crate::{Error, Result};

pub(crate) struct Reviewed {
    pub pending: Pending,
    /// The environment's revision then, from which the names and addresses of new instances derive.
    pub revision: u64,
    /// Whether another spec has been committed since.
    pub is_overtaken: bool,
}

pub(crate) fn stale(plan: &str, why: &str) -> Error {
    Error::Refused(
        format!("{plan} is stale: {why}. Run `ancor environment plan SPEC` again").into(),
    )
}

/// A reviewed plan fails its proof when another environment has taken the room that it needs.
pub(super) fn explain(violation: Violation, proposal: &Proposal) -> Error {
    match violation.guarantee {
        Guarantee::Capacity if proposal.reviewed.is_some() => {
            stale("the plan", &format!("{} now", violation.detail))
        }
        _ => violation.into(),
    }
}

pub(super) fn honour(
    environment: &Environment,
    live: &LiveState,
    proposal: &Proposal,
    reviewed: &Reviewed,
    waivers: &Waivers,
) -> Result<Draft> {
    let Pending { base, revision, plan, .. } = &reviewed.pending;
    let (model, target) = (&environment.model, &revision.target);
    for (site, kind) in &live.providers {
        if revision.providers.get(site).is_some_and(|it| it != kind) {
            return Err(stale("the plan", &format!("the site `{site}` has another provider now")));
        }
    }
    let (is_current, news) = (*base == environment.header.changed_at, news(model, live, target));
    if is_current && news.is_none() {
        return Ok(Draft {
            target: bring_up_to_date(environment, live, target.clone()),
            plan: Plan { waivers: waivers.clone(), ..plan.clone() },
            observed: diagnosis::observe(model, live),
        });
    }

    let baseline = Baseline { revision: reviewed.revision, ..environment.baseline() };
    let intent = if target.purpose == Purpose::Teardown { Intent::Teardown } else { Intent::Apply };
    let again = Proposal::from_revision(environment, Some(revision), intent);
    let again = Draft::new(
        baseline,
        live,
        &Proposal { repairs: proposal.repairs.clone(), ..again },
        waivers,
    );
    let is_as_shown = |it: &Draft| {
        are_same((target, plan), (&it.target, &it.plan))
            || is_current && it.target.purpose == target.purpose && shows(plan, &it.plan)
    };
    let is_begun =
        environment.active.as_ref().is_some_and(|it| it.target.blueprint == target.blueprint);
    let why = match again {
        Ok(again) if is_as_shown(&again) && !reviewed.is_overtaken => return Ok(again),
        Ok(again) if is_as_shown(&again) => {
            "another spec has been committed since it was made, and it would undo that one"
        }
        _ if is_current => news.as_deref().unwrap_or_default(),
        _ if is_begun => {
            return Err(Error::Refused(
                "this plan is stale: its spec is partly deployed. `ancor environment commit` goes on from there".into(),
            ));
        }
        Ok(again) if again.plan.steps.is_empty() => "what it would do has been done",
        _ => "the environment has changed since it was made, and its steps would differ now",
    };
    Err(stale("this plan", why))
}

/// The first way in which the instances' health is not what a target has assumed.
fn news(model: &SystemModel, live: &LiveState, target: &Target) -> Option<String> {
    live.checks.iter().find_map(|(id, check)| {
        let name = &model.instances.get(id).filter(|it| it.is_in_service())?.placement.name;
        match (check.verdict == Verdict::Healthy, target.faults.failed.contains_key(id)) {
            (true, true) => Some(format!("{name} had failed when it was made, and is healthy now")),
            (false, false) => Some(format!("{name} fails its check now ({})", check.detail)),
            _ => None,
        }
    })
}

/// Whether one plan has shown all that another does to instances, and all the harm of that.
pub(crate) fn shows(shown: &Plan, other: &Plan) -> bool {
    let restarts = shown.changes.iter().map(|it| ((&it.instance, it.action as u8), it.restart));
    let restarts: HashMap<_, _> = restarts.collect();
    let is_shown = |it: &Change| {
        restarts
            .get(&(&it.instance, it.action as u8))
            .is_some_and(|restarts| *restarts || !it.restart)
    };
    other.changes.iter().all(is_shown)
        && other.downtime.is_subset(&shown.downtime)
        && other.data_loss.iter().all(|it| shown.data_loss.contains(it))
}

/// A target with what can have changed since without any change to the system.
fn bring_up_to_date(environment: &Environment, live: &LiveState, mut target: Target) -> Target {
    target.limits.capacity.clear();
    for (site, facts) in &live.sites {
        facts.capacity.into_iter().for_each(|room| target.set_capacity(site, room));
    }
    // Scaling a role to the count that it has changes no instance, but is to be remembered.
    let scaled = environment.latest().map(|it| it.target.scaled.clone()).unwrap_or_default();
    for (name, role) in target
        .blueprint
        .roles
        .iter()
        .filter(|(name, _)| target.renames.values().all(|it| it != *name))
    {
        match (scaled.get(name), target.count_of(name) as u32) {
            (Some(&count), planned) if count == planned => {
                _ = target.scaled.insert(name.clone(), count)
            }
            (None, planned) if planned == role.min => _ = target.scaled.remove(name),
            _ => {}
        }
    }
    target
}

/// Whether whoever reviewed one plan has reviewed the other. Generations only count what has
/// happened to an instance or a list, and a firewall follows from the instances that there are.
fn are_same((old_target, old): (&Target, &Plan), (new_target, new): (&Target, &Plan)) -> bool {
    let is_same = |(a, b): (&Step, &Step)| {
        let does_the_same = match (&a.action, &b.action) {
            (Action::Firewall { role: a, .. }, Action::Firewall { role: b, .. }) => a == b,
            (
                Action::Publish { role, delta, .. },
                Action::Publish { role: other, delta: change, .. },
            ) => (role, delta) == (other, change),
            (
                Action::Instance { id, operation: Operation::Configure { config } },
                Action::Instance { id: other, operation: Operation::Configure { config: given } },
            ) => (id, &config.role_config) == (other, &given.role_config),
            (a, b) => a == b,
        };
        does_the_same && (a.reason, &a.after) == (b.reason, &b.after)
    };
    let placements: BTreeMap<_, _> = old_target.instances.iter().map(|it| (&it.id, it)).collect();
    old.steps.len() == new.steps.len()
        && old.steps.iter().zip(&new.steps).all(is_same)
        && (&old.changes, &old.data, &old.downtime, &old.data_loss)
            == (&new.changes, &new.data, &new.downtime, &new.data_loss)
        && new_target.instances.iter().all(|it| placements.get(&it.id).is_none_or(|old| *old == it))
}
