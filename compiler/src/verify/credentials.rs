//! Guarantee 8: every secret or certificate that an instance may be using is accepted by every
//! member that its data names.
//!
//! If an importer's configuration and an exporter's disagree, each use of the one must lie entirely
//! before or after each use of the other. One barrier usually separates all of them, which avoids
//! doing work for each pair of importer and member.

use std::collections::BTreeMap;

use super::imports::{Imports, List};
use super::order::Interval;
use super::timeline::{Lifecycle, Timeline};
use super::{Guarantee, Violation};
use crate::name::{Digest, RoleName};
use crate::plan::{Action, StepId};

pub(super) fn check<'a>(
    timeline: &'a Timeline<'a>,
    imports: &'a Imports<'a>,
) -> Result<(), Violation> {
    let swaps = timeline.model.secret_swaps(timeline.target);
    for &role in &swaps {
        Guarantee::NoRefusedCredential
            .require(timeline.plan.waivers.allow_downtime(role), || {
                format!("`{role}` and its importers can have different secrets")
            })?;
    }
    if !timeline.role_configs.values().any(|it| it.has_credentials()) {
        return Ok(());
    }
    let mut exporters = timeline.roles.keys().filter(|it| !swaps.contains(*it));
    exporters.try_for_each(|name| check_exporter(timeline, imports, name))
}

fn check_exporter<'a>(
    timeline: &'a Timeline<'a>,
    imports: &'a Imports<'a>,
    name: &RoleName,
) -> Result<(), Violation> {
    // A failed instance serves nobody with the data that it had.
    let counts = |life: &Lifecycle, interval: Interval| {
        interval.from.is_some() || !timeline.model.has_failed(&life.placement.id)
    };
    let mut offered: BTreeMap<&Digest, Vec<(&Lifecycle, Interval)>> = BTreeMap::new();
    for life in timeline.lives_of(name) {
        for used in life.uses.iter().filter(|it| counts(life, it.interval)) {
            offered.entry(&used.config.role_config).or_default().push((life, used.interval));
        }
    }
    let mut presented: BTreeMap<&Digest, Vec<(&Lifecycle, &List)>> = BTreeMap::new();
    for user in imports.importers_of(name) {
        for list in user.lists.iter().filter(|it| counts(user.life, it.interval)) {
            presented.entry(list.role_config).or_default().push((user.life, list));
        }
    }
    for (importer_config, users) in &presented {
        for (exporter_config, members) in &offered {
            let [own, theirs] =
                [importer_config, exporter_config].map(|it| timeline.role_configs[*it]);
            let Some(refusal) = own.refusal(name, theirs) else { continue };
            let uses = Vec::from_iter(users.iter().map(|it| it.1.interval));
            let offers = Vec::from_iter(members.iter().map(|it| it.1));
            if all_precede(timeline, &uses, &offers) || all_precede(timeline, &offers, &uses) {
                continue;
            }
            for (user, list) in users {
                for (member, offer) in members.iter().filter(|it| it.0.is_listed(list.generation)) {
                    let was_so_at_start = list.interval.from.is_none() && offer.from.is_none();
                    let is_safe = was_so_at_start || timeline.order.disjoint(list.interval, *offer);
                    Guarantee::NoRefusedCredential.require(is_safe, || {
                        let (user, member) = (&user.placement.name, &member.placement.name);
                        format!("{user} and {member} can disagree about {refusal}")
                    })?;
                }
            }
        }
    }
    Ok(())
}

/// Whether one step comes after all of `earlier` and before all of `later`.
fn all_precede(timeline: &Timeline, earlier: &[Interval], later: &[Interval]) -> bool {
    let ends: Option<Vec<StepId>> = earlier.iter().map(|it| it.until).collect();
    let starts: Option<Vec<StepId>> = later.iter().map(|it| it.from).collect();
    let Some((ends, starts)) = ends.zip(starts) else { return false };
    let Some((&last, &first)) = ends.iter().max().zip(starts.iter().min()) else { return true };
    let reaches = |a: StepId, b: StepId| a == b || timeline.order.before(a, b);
    let is_barrier =
        |&step: &StepId| timeline.plan.steps[step].action == Action::Await { role: None };
    let mut candidates = (last..first).filter(is_barrier).chain([last, first]);
    last < first
        && candidates.any(|step| {
            ends.iter().all(|&it| reaches(it, step)) && starts.iter().all(|&it| reaches(step, it))
        })
}
