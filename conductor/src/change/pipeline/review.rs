//! Checks that a stored plan can still run. A commit does no more than the plan showed.

use std::collections::{BTreeMap, HashMap};

use ancor_compiler::lower::{Baseline, Intent, host_rooms};
use ancor_compiler::plan::{Action, Change, Operation, Plan, Step, Waivers};
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::{Purpose, Target};

use super::{Draft, LiveState, Proposal, diagnosis};
use crate::Result;
use crate::change::{ChangeError, StaleReason};
use crate::state::{Environment, Pending, Verdict};

pub(crate) struct Reviewed {
    pub pending: Pending,
    /// The revision at planning time, from which new instances' names and addresses are derived.
    pub revision: u64,
    /// True if another spec has been committed since the plan was made.
    pub is_superseded: bool,
}

/// Returns the stored plan if nothing has changed since it was made. Otherwise plans again, and
/// accepts the new plan only if it does no more than the stored plan showed.
pub(super) fn revalidate(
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
            return Err(StaleReason::ProviderChanged(site.clone()).into());
        }
    }
    let is_current = *base == environment.header.changed_at;
    let difference = health_change(model, live, target);
    if is_current && difference.is_none() {
        return Ok(Draft {
            target: bring_up_to_date(environment, live, target.clone()),
            plan: Plan { waivers: waivers.clone(), ..plan.clone() },
            observed: diagnosis::observe(model, live),
        });
    }

    let baseline = Baseline { revision: reviewed.revision, ..environment.baseline() };
    let intent = if target.purpose == Purpose::Teardown { Intent::Teardown } else { Intent::Apply };
    let again = Proposal::from_revision(environment, Some(revision), intent);
    let again = Proposal { repairs: proposal.repairs.clone(), ..again };
    let again = Draft::new(baseline, live, &again, waivers);
    let is_as_shown = |it: &Draft| {
        are_same((target, plan), (&it.target, &it.plan))
            || is_current && it.target.purpose == target.purpose && shows(plan, &it.plan)
    };
    let is_begun =
        environment.active.as_ref().is_some_and(|it| it.target.blueprint == target.blueprint);
    match (again, difference) {
        (Ok(mut again), _) if is_as_shown(&again) && !reviewed.is_superseded => {
            again.plan.catalogs = plan.catalogs.clone();
            Ok(again)
        }
        (Ok(again), _) if is_as_shown(&again) => Err(StaleReason::OtherSpecCommitted.into()),
        (_, Some(difference)) if is_current => Err(difference.into()),
        _ if is_begun => Err(ChangeError::PlanPartlyApplied.into()),
        (Ok(again), _) if again.plan.steps.is_empty() => {
            Err(ChangeError::PlanAlreadyApplied.into())
        }
        _ => Err(StaleReason::StepsDiffer.into()),
    }
}

/// Returns the first instance whose health differs from what the target assumed.
fn health_change(model: &SystemModel, live: &LiveState, target: &Target) -> Option<StaleReason> {
    live.checks.iter().find_map(|(id, check)| {
        let instance = model.instances.get(id).filter(|it| it.is_in_service())?;
        let (instance, detail) = (instance.placement.name.clone(), check.detail.clone());
        match (check.verdict == Verdict::Healthy, target.faults.failed.contains_key(id)) {
            (true, true) => Some(StaleReason::InstanceRecovered { instance }),
            (false, false) => Some(StaleReason::InstanceFailed { instance, detail }),
            _ => None,
        }
    })
}

/// Returns true if `shown` includes all the instance changes, downtime and data loss of `other`.
pub(crate) fn shows(shown: &Plan, other: &Plan) -> bool {
    let restarts = shown.changes.iter().map(|it| ((&it.instance, it.action as u8), it.restart));
    let restarts: HashMap<_, _> = restarts.collect();
    let is_shown = |it: &Change| {
        let shown = restarts.get(&(&it.instance, it.action as u8));
        shown.is_some_and(|restarts| *restarts || !it.restart)
    };
    other.changes.iter().all(is_shown)
        && other.downtime.is_subset(&shown.downtime)
        && other.data_loss.iter().all(|it| shown.data_loss.contains(it))
}

/// Updates a target's capacities and manual counts, which can change without making a plan stale.
fn bring_up_to_date(environment: &Environment, live: &LiveState, mut target: Target) -> Target {
    target.limits.hosts = host_rooms(&environment.model, &target, &live.sites);
    target.limits.capacity.clear();
    for (site, facts) in &live.sites {
        facts.capacity.into_iter().for_each(|capacity| target.set_capacity(site, capacity));
    }
    // Scaling a role to its current count changes no instance, but must be remembered.
    let scaled = environment.latest().map(|it| it.target.scaled.clone()).unwrap_or_default();
    let is_renamed = |name| target.renames.values().any(|it| it == name);
    for (name, role) in target.blueprint.roles.iter().filter(|it| !is_renamed(it.0)) {
        match (scaled.get(name), target.count_of(name) as u32) {
            (Some(&it), planned) if it == planned => _ = target.scaled.insert(name.clone(), it),
            (None, planned) if planned == role.min => _ = target.scaled.remove(name),
            _ => {}
        }
    }
    target
}

/// Returns true if two plans are the same to a reviewer. Generations are ignored because they are
/// only counters, and firewall rules because they follow from the instances.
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
    // A reason is free text, which another version of ancor may word differently.
    let without_reason = |it: &Change| Change { reason: String::new(), ..it.clone() };
    let placements: BTreeMap<_, _> = old_target.instances.iter().map(|it| (&it.id, it)).collect();
    old.steps.len() == new.steps.len()
        && old.steps.iter().zip(&new.steps).all(is_same)
        && old.changes.iter().map(without_reason).eq(new.changes.iter().map(without_reason))
        && (&old.data, &old.downtime, &old.data_loss) == (&new.data, &new.downtime, &new.data_loss)
        && new_target.instances.iter().all(|it| placements.get(&it.id).is_none_or(|old| *old == it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_wording_of_a_reason_may_differ() {
        let plan = |reason: &str, restart: bool| {
            let change = serde_json::json!({
                "action": "reconfigure", "instance": "app-1", "role": "app", "site": "local",
                "ip_address": "10.0.0.1", "reason": reason, "restart": restart,
            });
            Plan { changes: vec![serde_json::from_value(change).unwrap()], ..Plan::default() }
        };
        let (target, saved) = (Target::teardown(), plan("old words", false));
        assert!(are_same((&target, &saved), (&target, &plan("new words", false))));
        assert!(!are_same((&target, &saved), (&target, &plan("old words", true))));
    }
}
