//! Withdraws failed instances that a change does not repair, so that they cannot block it.

use foldhash::HashSet;

use super::{Baseline, Intent};
use crate::constraint::{Measure, Sum};
use crate::system::{Faults, SystemModel};
use crate::target::{Placement, Target};

/// The faults of a repair, or those that remain when it is resumed, plus any that checks found.
pub(super) fn faults(baseline: Baseline, intent: &Intent) -> Faults {
    let mut faults = match (intent, baseline.previous) {
        (Intent::Repair(faults), _) => faults.clone(),
        (Intent::Resume | Intent::Retry(_), Some(previous)) => {
            let mut failed = previous.faults.failed.clone();
            failed.retain(|id, it| it.remedy.is_some() && baseline.model.has_failed(id));
            Faults { failed, ..Faults::default() }
        }
        _ => Faults::default(),
    };
    faults.failed.extend(baseline.observed.failed.clone());
    faults
}

/// Withdraws the failed instances that have no remedy, unless that would empty a member list or
/// change an immutable importer's data.
pub(super) fn withdraw(model: &SystemModel, target: &mut Target) {
    let is_unrepaired = |it: &Placement| {
        model.has_failed(&it.id)
            && target.faults.remedy(&it.id).is_none()
            && !target.is_restored(&it.role)
    };
    let mut withdrawn = HashSet::default();
    for members in target.instances.chunk_by(|a, b| a.role == b.role) {
        let unrepaired: Vec<_> =
            members.iter().filter(|it| is_unrepaired(it)).map(|it| it.id.clone()).collect();
        let roles = target.blueprint.roles.values().take_while(|_| !unrepaired.is_empty());
        let mut importers =
            roles.filter(|it| it.role_config.imports.contains_key(&members[0].role));
        if importers.all(|it| unrepaired.len() < members.len() && !it.build.method.is_immutable()) {
            withdrawn.extend(unrepaired);
        }
    }
    if withdrawn.is_empty() {
        return;
    }
    target.withdrawn = target.instances.extract_if(.., |it| withdrawn.contains(&it.id)).collect();
    for (site, capacity) in target.limits.capacity.clone() {
        target.set_capacity(&site, capacity);
    }
    relax_constraints(target);
}

/// Reapplies the firewall of each role with a failed instance that will rejoin. The instance may
/// have missed an update, or lost its rules in a reboot.
pub(super) fn reapply_firewalls(model: &SystemModel, target: &mut Target) {
    let failed = target.instances.iter().filter(|it| model.has_failed(&it.id));
    target.faults.firewalls.extend(failed.map(|it| it.role.clone()));
}

/// Withdrawn instances still count as instances, so they are added as constants. A clause that is
/// false only because they are not ready is relaxed: it must only not get worse.
fn relax_constraints(target: &mut Target) {
    let counted = |sum: &Sum, placements: &[Placement], measure: Measure| -> i64 {
        let terms = sum.terms.iter().filter(|term| term.measure == measure);
        let counts = terms.map(|term| {
            term.weight * placements.iter().filter(|it| term.counts(it)).count() as i64
        });
        counts.sum()
    };
    let Target { instances, withdrawn, limits, .. } = target;
    for clause in limits.constraints.iter_mut().flat_map(|it| &mut it.clauses) {
        clause
            .iter_mut()
            .for_each(|sum| sum.constant += counted(sum, withdrawn, Measure::Instances));
        let value = |sum: &Sum| {
            sum.constant
                + counted(sum, instances, Measure::Instances)
                + counted(sum, instances, Measure::Ready)
        };
        let would_hold =
            clause.iter().any(|sum| value(sum) + counted(sum, withdrawn, Measure::Ready) >= 0);
        let shortfall = -clause.iter().map(value).max().unwrap_or(0).min(0);
        clause.iter_mut().filter(|_| would_hold).for_each(|sum| sum.constant += shortfall);
    }
}
