//! Guarantee 2: a role's ready count, and each member list that an importer gets, stay at or above
//! the role's floor. A restart, or a handover of a volume or host, lowers it by one but never to 0.

use foldhash::HashSet;

use super::closure::States;
use super::imports::{Imports, ReadyAtStart};
use super::timeline::Timeline;
use super::{Guarantee::Availability, Violation, bounds};
use crate::constraint::{Measure, Sum, Term};
use crate::name::RoleName;

pub(super) fn check<'a>(
    timeline: &'a Timeline<'a>,
    states: &mut States,
    imports: &'a Imports<'a>,
    name: &RoleName,
) -> Result<(), Violation> {
    if timeline.plan.waivers.allow_downtime(name) {
        return Ok(());
    }
    let mut outages = timeline.lives_of(name).flat_map(|life| &life.outages);
    let restarts = outages.any(|outage| outage.from.is_some() && outage.until.is_some());
    let mut resources = timeline.lives_of(name).flat_map(|it| it.placement.exclusive_resources());
    let mut held = HashSet::default();
    let hands_over = resources.any(|it| !held.insert(it));
    let (restarts, floor) = (restarts || hands_over, floor(timeline, name));
    let least = floor.saturating_sub(restarts.into()).max(floor.min(1));

    let term = Term { weight: 1, measure: Measure::Ready, role: Some(name.clone()), site: None };
    let sum = Sum { constant: -(least as i64), terms: vec![term], ..Sum::default() };
    let margin = bounds::count(timeline, &sum);
    let detail = || format!("`{name}` can fall below {least} ready");
    Availability.require(states.never_negative(&margin), detail)?;

    let mut ready = ReadyAtStart::new(timeline, name);
    for user in imports.importers_of(name) {
        for list in user.lists.iter().filter(|list| list.interval.from.is_some()) {
            let unlisted_self =
                user.life.placement.role == *name && !user.life.is_listed(list.generation);
            let size = timeline.roles[name].generations.get(&list.generation).map_or(0, |it| it.0);
            let size = size + usize::from(unlisted_self);
            // A weak or cyclic import does not delay start-up, so it may start with fewer members.
            let does_not_wait =
                !list.was_ready && (list.link.weak || imports.is_cyclic(user, name));
            let least =
                if does_not_wait { least.min(ready.count_for(user, list.link)) } else { least };
            let least = least.max((!list.link.weak).into());
            let importer = &user.life.placement.name;
            let detail =
                || format!("{importer} gets {size} members of `{name}`, fewer than {least}");
            Availability.require(size >= least, detail)?;
        }
    }
    Ok(())
}

/// The floor is min(ready at the start, min(last committed count, target count) -
/// `max_unavailable`), except that `max_unavailable` never takes the last instance.
pub(super) fn floor(timeline: &Timeline, name: &RoleName) -> usize {
    let target = timeline.target;
    let ready = timeline.lives_of(name).filter(|life| life.ready_at_start).count();
    let wanted = target.instances_of(name).len();
    let count = wanted.min(target.limits.committed.get(name).copied().unwrap_or(0) as usize);
    let rollout = target.blueprint.roles.get(name).map(|role| role.rollout).unwrap_or_default();
    let unavailable = rollout.max_unavailable.of(wanted).min(count.saturating_sub(1));
    ready.min(count - unavailable)
}
