//! Checks the orders that `identity: stable`, `before_rollout` and `observe` promise.

use foldhash::HashMap;

use super::Guarantee::{Availability, Data, WellFormed};
use super::Violation;
use super::order::Interval;
use super::timeline::{Lifecycle, Timeline};
use crate::name::RoleName;
use crate::plan::{Plan, StepId};

/// In a running stable role, a member may join or go down only after every other member has come
/// back or stopped permanently.
pub(super) fn check_one_at_a_time(timeline: &Timeline, name: &RoleName) -> Result<(), Violation> {
    let lives = || timeline.lives_of(name);
    let is_stable = timeline.target.blueprint.roles.get(name).is_some_and(|it| it.is_stable);
    if !is_stable || !lives().any(|it| it.ready_at_start) || !lives().any(|it| it.stays) {
        return Ok(());
    }
    let mut holders = HashMap::default();
    for leaving in lives().filter(|it| !it.stays) {
        for resource in leaving.placement.exclusive_resources() {
            let known = holders.entry(resource).or_insert(leaving);
            *known = if known.ready_at_start { known } else { leaving };
        }
    }
    // An absence that began before the plan has no `from`, so it sorts first.
    let (mut absences, mut followed) = (Vec::new(), Vec::new());
    for life in lives().filter(|it| it.stays) {
        let mut outages = life.outages.iter().copied();
        if !life.exists_at_start {
            let holder = life.placement.exclusive_resources().find_map(|it| holders.get(&it));
            let from = holder.map_or(life.create, |it| it.outages.last().and_then(|it| it.from));
            followed.extend(holder.map(|it| &it.placement.id));
            absences.extend(outages.next().map(|it| Interval { from, until: it.until }));
        }
        absences.extend(outages);
    }
    for life in lives().filter(|it| !it.stays) {
        let own = life.outages.iter().filter(|it| it.from.is_some());
        let own = own.filter(|it| it.until.is_some() || !followed.contains(&&life.placement.id));
        absences.extend(own.map(|it| Interval { from: it.from, until: it.until.or(life.stop) }));
    }
    absences.sort_by_key(|it| it.from);
    let mut open: Vec<Option<StepId>> = Vec::new();
    for Interval { from, until } in absences {
        if let Some(from) = from {
            let waits =
                open.drain(..).all(|end| end.is_some_and(|end| timeline.order.before(end, from)));
            Availability
                .require(waits, || format!("two members of `{name}` can be down at once"))?;
        }
        open.push(until);
    }
    Ok(())
}

/// A migration runs exactly once if it is due, and before any other new instance is configured.
pub(super) fn check_migration(timeline: &Timeline, name: &RoleName) -> Result<(), Violation> {
    let new = || new_members(timeline, name);
    let is_owed = new().next().is_some() && timeline.model.needs_migration(timeline.target, name);
    let steps: Vec<_> = timeline.lives_of(name).filter_map(|it| it.migration).collect();
    let is_first = steps.iter().all(|&step| {
        let uses = new().filter(|it| it.migration.is_none()).flat_map(|it| &it.uses);
        uses.filter_map(|it| it.interval.from).all(|it| timeline.order.before(step, it))
    });
    Data.require(steps.len() == usize::from(is_owed) && is_first, || {
        format!("the `before_rollout` of `{name}` does not run exactly once and first")
    })
}

/// No new instance starts before the other roles' migrations that it waits for.
pub(super) fn check_awaited_migrations(timeline: &Timeline) -> Result<(), Violation> {
    for (name, others) in timeline.model.awaited_migrations(timeline.target) {
        let firsts: Vec<_> = new_members(timeline, name).filter_map(Lifecycle::first_use).collect();
        for other in others {
            let mut migrations = timeline.lives_of(other).filter_map(|it| it.migration);
            let is_first =
                migrations.all(|step| firsts.iter().all(|&it| timeline.order.before(step, it)));
            Data.require(is_first, || {
                format!("`{name}` can start before the `before_rollout` of `{other}` has run")
            })?;
        }
    }
    Ok(())
}

pub(super) fn new_members<'a>(
    of: &'a Timeline,
    role: &RoleName,
) -> impl Iterator<Item = &'a Lifecycle<'a>> {
    of.lives_of(role).filter(|it| it.stays && !of.model.has_served(&it.placement.id))
}

pub(super) fn check_observers(plan: &Plan) -> Result<(), Violation> {
    let observes = |step: StepId| plan.steps[step].action.kind() == "observe";
    plan.steps.iter().enumerate().filter(|it| !observes(it.0)).try_for_each(|(id, step)| {
        let waits = step.after.iter().any(|&it| observes(it));
        WellFormed.require(!waits, || format!("step {id} waits for an observer"))
    })
}
