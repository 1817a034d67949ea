//! Guarantee 5. No step deletes a volume, so it remains to prove that no volume has two holders, no
//! failover leaves two masters or loses a write, and other data is lost only on request.

use foldhash::HashMap;

use super::Guarantee::{Availability, Data, NoDanglingUse};
use super::Violation;
use super::order::Interval;
use super::timeline::{Lifecycle, Timeline};
use crate::system::{Instance, Phase};
use crate::target::{ExclusiveResource, Purpose};

pub(super) fn check(timeline: &Timeline) -> Result<(), Violation> {
    check_volumes(timeline)?;
    check_shared_machines(timeline)?;
    for name in timeline.roles.keys() {
        let lives = || timeline.lives_of(name);
        let new_master = lives().find(|it| it.stays && it.placement.promoted_from.is_some());
        for life in lives().filter(|life| life.destroy.is_some() && !life.is_promoted) {
            let Some(before) = timeline.model.instances.get(&life.placement.id) else { continue };
            let is_replicated = match new_master {
                Some(new) => check_failover(timeline, life, before, new)?,
                None => false,
            };
            Data.require(is_replicated || may_destroy(timeline, life, before), || {
                format!("{} is stateful", life.placement.name)
            })?;
        }
    }
    Ok(())
}

/// Only a teardown or a waiver may destroy the only copy of some data.
fn may_destroy(timeline: &Timeline, life: &Lifecycle, before: &Instance) -> bool {
    let (target, name) = (timeline.target, &life.placement.role);
    let role = target.blueprint.roles.get(name);
    let is_stateful =
        life.build.options.stateful || role.is_some_and(|it| it.build.options.stateful);
    let has_data = is_stateful && before.has_served && before.phase != Phase::Destroying;
    !has_data
        || !life.placement.volumes.is_empty()
        || target.purpose == Purpose::Teardown
        || timeline.plan.waivers.data_loss
        || target.blueprint.is_replica(name)
}

/// Checks a failover's order, and returns whether `new` has every write that `old` accepted.
fn check_failover(
    timeline: &Timeline,
    old: &Lifecycle,
    before: &Instance,
    new: &Lifecycle,
) -> Result<bool, Violation> {
    let Some(promotion) = new.create.filter(|_| before.may_take_writes()) else {
        return Ok(before.is_demoted || old.demote.is_some());
    };
    let (name, role) = (&old.placement.name, &old.placement.role);
    // A promotion begins only after a demotion has succeeded.
    let is_demoted = old.demote.map_or(new.exists_at_start && before.is_demoted, |it| {
        timeline.order.before(it, promotion)
    });
    Data.require(is_demoted, || format!("{name} can take writes after its replica's promotion"))?;
    let mut ends =
        old.outages.iter().filter(|it| it.until.is_none()).filter_map(|it| it.from).chain(old.stop);
    Data.require(ends.all(|it| timeline.order.before(promotion, it)), || {
        format!("{name} can stop before its replica has caught up")
    })?;
    let pauses = old.ready_at_start && !before.is_demoted;
    Availability.require(!pauses || timeline.plan.waivers.allow_downtime(role), || {
        format!("the writes to `{role}` pause")
    })?;
    Ok(true)
}

/// Importers use a promoted replica's machine until the replica is released, so it must stay up.
fn check_shared_machines(timeline: &Timeline) -> Result<(), Violation> {
    for replica in timeline.lives.iter().filter(|life| life.is_promoted) {
        let masters = timeline
            .lives
            .iter()
            .filter(|it| it.placement.promoted_from.as_ref() == Some(&replica.placement.id));
        let mut ends = masters.flat_map(|it| {
            it.outages.iter().filter_map(|it| it.from).chain(it.detach).chain(it.destroy)
        });
        let is_later =
            |end| replica.destroy.is_some_and(|release| timeline.order.before(release, end));
        NoDanglingUse.require(ends.all(is_later), || {
            format!("{} can go down while it is named as a replica", replica.placement.name)
        })?;
    }
    Ok(())
}

fn check_volumes(timeline: &Timeline) -> Result<(), Violation> {
    let mut holders: HashMap<_, Vec<&Lifecycle>> = HashMap::default();
    for life in timeline.lives.iter().filter(|life| !life.is_promoted) {
        for resource in life.placement.exclusive_resources() {
            let others = holders.entry(resource).or_default();
            let is_sole = others.iter().all(|other| {
                // `b` already exists, so it was created after `a` had released the resource.
                let has_released = |a: &Lifecycle, b: &Lifecycle| {
                    let before = timeline.model.instances.get(&a.placement.id);
                    b.exists_at_start && before.is_some_and(|it| it.phase == Phase::Destroying)
                };
                has_released(life, other)
                    || has_released(other, life)
                    || timeline.order.disjoint(held(life), held(other))
            });
            Data.require(is_sole, || match resource {
                ExclusiveResource::Volume(id) => format!("the volume {id} can be attached twice"),
                ExclusiveResource::Host(address) => {
                    format!("the host {address} can have two instances")
                }
                ExclusiveResource::Room(_) => {
                    format!("{} can be there while its replacement is", life.placement.name)
                }
            })?;
            others.push(life);
        }
    }
    Ok(())
}

pub(super) fn held(life: &Lifecycle) -> Interval {
    let is_new = !life.exists_at_start && life.placement.promoted_from.is_none();
    Interval { from: life.create.filter(|_| is_new), until: life.detach.or(life.destroy) }
}
