//! Guarantee 1: data in use names only members that are ready and export the imported channels.
//! This file also proves the part of guarantee 3 that an address outlives the data that names it.
//!
//! Every use of a list must lie entirely before or after each outage of a member in it. Outages
//! that are bounded by the same shared steps are proved together, which avoids doing work for each
//! pair of importer and member.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use foldhash::HashSet;

use super::imports::{Imports, List, Needs, ReadyAtStart, User};
use super::order::{Order, Stretch};
use super::timeline::{Life, RoleLine, Timeline};
use super::{Guarantee, Violation, availability};
use crate::name::RoleName;
use crate::plan::StepId;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Down {
    AtStart,
    /// Includes handing volumes over to a replacement.
    Restarting,
    Leaving,
    Destroyed,
}

/// Groups similar outages. Each begins after all of `after`, and ends before all of `before`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Outline {
    down: Down,
    listed: Vec<(u64, u64)>,
    after: Vec<StepId>,
    before: Vec<StepId>,
}

pub(super) fn check<'a>(
    timeline: &'a Timeline<'a>,
    order: &Order,
    imports: &'a Imports<'a>,
    name: &RoleName,
    role: &RoleLine,
) -> Result<(), Violation> {
    let users = imports.users_of(name);
    let members: Vec<_> = role.lives.iter().map(|&life| &timeline.lives[life]).collect();
    if users.is_empty() {
        return Ok(());
    }
    check_needs(timeline, users, &members)?;

    let is_alone = members.iter().filter(|it| it.stays).count() == 1;
    let ready_at_start = ReadyAtStart::new(timeline, role);
    // Importers may keep listing a role's only member while it restarts, if that costs no uptime.
    let restart_waived = timeline.plan.waivers.allow_downtime(name)
        || (is_alone && availability::floor(timeline, name, role) == 0);
    let mut judge = Judge { imports, role: name, ready_at_start, restart_waived };
    for (outline, outages) in outlines(timeline, order, &members) {
        let reaches = |a: StepId, b: StepId| a == b || order.before(a, b);
        let ends_first = |end| outline.after.iter().any(|&step| reaches(end, step));
        let starts_later = |start| outline.before.iter().any(|&step| reaches(step, start));
        for user in users {
            if judge.is_safe(user, &outline, &ends_first, &starts_later) {
                continue;
            }
            // The group omits each member's own edges, which may still prove the order.
            for &(member, outage) in outages.iter().filter(|it| !std::ptr::eq(it.0, user.life)) {
                let ends_first = |end| outage.from.is_some_and(|from| order.before(end, from));
                let starts_later = |start| outage.until.is_some_and(|it| order.before(it, start));
                let guarantee = match outline.down {
                    Down::Destroyed => Guarantee::LeastAccess,
                    _ => Guarantee::NoDanglingUse,
                };
                let (importer, member) = (&user.life.placement.name, &member.placement.name);
                guarantee
                    .require(judge.is_safe(user, &outline, &ends_first, &starts_later), || {
                        format!("{importer} can name {member} while that is down")
                    })?;
            }
        }
    }
    Ok(())
}

fn outlines<'a>(
    timeline: &Timeline,
    order: &Order,
    members: &[&'a Life<'a>],
) -> BTreeMap<Outline, Vec<(&'a Life<'a>, Stretch)>> {
    let mut outlines: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let ids: HashSet<_> = members.iter().map(|member| &member.placement.id).collect();
    for &member in members {
        let outages = member.outages.iter().map(|&outage| match outage {
            Stretch { from: None, .. } => (Down::AtStart, outage),
            Stretch { until: None, .. } if member.detach.is_none() => (Down::Leaving, outage),
            _ => (Down::Restarting, outage),
        });
        let gone =
            member.destroy.map(|it| (Down::Destroyed, Stretch { from: Some(it), until: None }));
        // Edges to other members of the role differ for each member, and seldom matter here.
        let shared = |steps: &[StepId]| -> Vec<StepId> {
            let is_shared = |&step: &StepId| {
                timeline.plan.steps[step].action.instance().is_none_or(|id| !ids.contains(id))
            };
            steps.iter().copied().filter(is_shared).collect()
        };
        // A leaving instance's destroy step also waits for whatever its drain waits for.
        let drain = member.outages.last().and_then(|outage| outage.from);
        let after = |down, from: Option<StepId>| {
            let steps = from.into_iter().chain(drain.filter(|_| down == Down::Destroyed));
            steps.flat_map(|step| shared(order.predecessors(step))).collect()
        };
        for (down, outage) in outages.chain(gone) {
            let outline = Outline {
                down,
                listed: member.listed.iter().map(|it| (it.start, it.end)).collect(),
                after: after(down, outage.from),
                before: outage.until.map(|it| shared(order.successors(it))).unwrap_or_default(),
            };
            outlines.entry(outline).or_default().push((member, outage));
        }
    }
    outlines
}

struct Judge<'a, 'o> {
    imports: &'a Imports<'a>,
    role: &'o RoleName,
    ready_at_start: ReadyAtStart<'a>,
    restart_waived: bool,
}

impl<'a> Judge<'a, '_> {
    /// Whether an importer never lists a member during this outage, or is allowed to.
    fn is_safe(
        &mut self,
        user: &'a User<'a>,
        outline: &Outline,
        ends_first: &dyn Fn(StepId) -> bool,
        starts_later: &dyn Fn(StepId) -> bool,
    ) -> bool {
        let is_cyclic = self.imports.is_cyclic(user, self.role);
        match outline.down {
            Down::Restarting if is_cyclic || self.restart_waived => return true,
            Down::Leaving if is_cyclic && !user.life.stays => return true,
            _ => {}
        }
        for &(from, until) in &outline.listed {
            let lists = naming(&user.lists, from..until);
            // An instance's uses start and end in order, so if the last has ended, all have.
            if lists.last().is_none_or(|last| last.stretch.until.is_some_and(ends_first)) {
                continue;
            }
            for list in lists {
                if list.stretch.from.is_some_and(starts_later) {
                    return true;
                }
                let excused = outline.down == Down::AtStart
                    && self.may_be_early(user, list, is_cyclic, starts_later);
                if !excused && !list.stretch.until.is_some_and(ends_first) {
                    return false;
                }
            }
        }
        true
    }

    /// Whether a list may name a member that has not yet become ready.
    fn may_be_early(
        &mut self,
        user: &User<'a>,
        list: &List<'a>,
        is_cyclic: bool,
        starts_later: &dyn Fn(StepId) -> bool,
    ) -> bool {
        let was_so_at_start = list.stretch.from.is_none();
        let role_starts_cold = self.ready_at_start.offering(user, list.link) == 0;
        let importer_is_later = || list.ready_after.is_some_and(starts_later);
        was_so_at_start
            || (list.link.weak || is_cyclic) && (role_starts_cold || importer_is_later())
    }
}

fn naming<'l, 'a>(lists: &'l [List<'a>], generations: Range<u64>) -> &'l [List<'a>] {
    let start = lists.partition_point(|list| list.generation < generations.start);
    let end = lists.partition_point(|list| list.generation < generations.end);
    &lists[start..end]
}

/// Checks that no list in the plan names a member that its importer cannot use.
fn check_needs(timeline: &Timeline, users: &[User], members: &[&Life]) -> Result<(), Violation> {
    let mut given: BTreeMap<_, BTreeSet<u64>> = BTreeMap::new();
    for user in users {
        for list in user.lists.iter().filter(|list| list.stretch.from.is_some()) {
            given.entry(Needs::of(user, list.link)).or_default().insert(list.generation);
        }
    }
    for (needs, generations) in given {
        for member in members.iter().filter(|member| !needs.are_met(timeline, member)) {
            let is_named = |listed: &Range<u64>| generations.range(listed.clone()).next().is_some();
            Guarantee::NoDanglingUse.require(!member.listed.iter().any(is_named), || {
                format!("{} is listed for an importer that cannot use it", member.placement.name)
            })?;
        }
    }
    Ok(())
}
