//! Guarantee 1: data in use names only members that are ready and export the imported channels.
//! This file also proves the part of guarantee 3 that an address outlives the data that names it.
//!
//! Every use of a list must lie entirely before or after each outage of a member in it. Outages
//! that are bounded by the same shared steps are proved together, which avoids doing work for each
//! pair of importer and member.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use foldhash::HashSet;

use super::imports::{Importer, Imports, List, Needs, ReadyAtStart};
use super::order::Interval;
use super::timeline::{Lifecycle, Timeline};
use super::{Guarantee, Violation, availability};
use crate::name::RoleName;
use crate::plan::StepId;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum OutageKind {
    AtStart,
    /// Includes handing volumes over to a replacement.
    Restarting,
    Leaving,
    Destroyed,
}

/// Groups similar outages. Each begins after all of `after`, and ends before all of `before`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OutageGroup {
    kind: OutageKind,
    listed: Vec<(u64, u64)>,
    after: Vec<StepId>,
    before: Vec<StepId>,
}

pub(super) fn check<'a>(
    timeline: &'a Timeline<'a>,
    imports: &'a Imports<'a>,
    name: &RoleName,
) -> Result<(), Violation> {
    let (order, importers) = (timeline.order, imports.importers_of(name));
    let members: Vec<_> = timeline.lives_of(name).collect();
    if importers.is_empty() {
        return Ok(());
    }
    check_needs(timeline, importers, &members)?;

    let is_alone = members.iter().filter(|it| it.stays).count() == 1;
    let ready_at_start = ReadyAtStart::new(timeline, name);
    // Importers may keep listing a role's only member while it restarts, if that costs no uptime.
    let restart_waived = timeline.plan.waivers.allow_downtime(name)
        || (is_alone && availability::floor(timeline, name) == 0);
    let mut check = OutageCheck { imports, role: name, ready_at_start, restart_waived };
    for (group, outages) in group_outages(timeline, &members) {
        let reaches = |a: StepId, b: StepId| a == b || order.before(a, b);
        let ends_first = |end| group.after.iter().any(|&step| reaches(end, step));
        let starts_later = |start| group.before.iter().any(|&step| reaches(step, start));
        for user in importers {
            if check.is_safe(user, &group, &ends_first, &starts_later) {
                continue;
            }
            // The group omits each member's own edges, which may still prove the order.
            for &(member, outage) in outages.iter().filter(|it| !std::ptr::eq(it.0, user.life)) {
                let ends_first = |end| outage.from.is_some_and(|from| order.before(end, from));
                let starts_later = |start| outage.until.is_some_and(|it| order.before(it, start));
                let guarantee = match group.kind {
                    OutageKind::Destroyed => Guarantee::LeastAccess,
                    _ => Guarantee::NoDanglingUse,
                };
                let (importer, member) = (&user.life.placement.name, &member.placement.name);
                guarantee
                    .require(check.is_safe(user, &group, &ends_first, &starts_later), || {
                        format!("{importer} can list {member} while that member is down")
                    })?;
            }
        }
    }
    Ok(())
}

fn group_outages<'a>(
    timeline: &Timeline,
    members: &[&'a Lifecycle<'a>],
) -> BTreeMap<OutageGroup, Vec<(&'a Lifecycle<'a>, Interval)>> {
    let order = timeline.order;
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let ids: HashSet<_> = members.iter().map(|member| &member.placement.id).collect();
    for &member in members {
        let outages = member.outages.iter().map(|&outage| match outage {
            Interval { from: None, .. } => (OutageKind::AtStart, outage),
            Interval { until: None, .. } if member.detach.is_none() => {
                (OutageKind::Leaving, outage)
            }
            _ => (OutageKind::Restarting, outage),
        });
        let gone = member
            .destroy
            .map(|it| (OutageKind::Destroyed, Interval { from: Some(it), until: None }));
        // Edges to other members of the role differ for each member, and seldom matter here.
        let shared = |steps: &[StepId]| -> Vec<StepId> {
            let is_shared = |&step: &StepId| {
                timeline.plan.steps[step].action.instance().is_none_or(|id| !ids.contains(id))
            };
            steps.iter().copied().filter(is_shared).collect()
        };
        // A leaving instance's destroy step also waits for whatever its drain waits for.
        let drain = member.outages.last().and_then(|outage| outage.from);
        let after = |kind, from: Option<StepId>| {
            let steps = from.into_iter().chain(drain.filter(|_| kind == OutageKind::Destroyed));
            steps.flat_map(|step| shared(order.predecessors(step))).collect()
        };
        for (kind, outage) in outages.chain(gone) {
            let group = OutageGroup {
                kind,
                listed: member.listed.iter().map(|it| (it.start, it.end)).collect(),
                after: after(kind, outage.from),
                before: outage.until.map(|it| shared(order.successors(it))).unwrap_or_default(),
            };
            groups.entry(group).or_default().push((member, outage));
        }
    }
    groups
}

struct OutageCheck<'a, 'o> {
    imports: &'a Imports<'a>,
    role: &'o RoleName,
    ready_at_start: ReadyAtStart<'a>,
    restart_waived: bool,
}

impl<'a> OutageCheck<'a, '_> {
    /// Whether an importer never lists a member during this outage, or is allowed to.
    fn is_safe(
        &mut self,
        user: &'a Importer<'a>,
        group: &OutageGroup,
        ends_first: &dyn Fn(StepId) -> bool,
        starts_later: &dyn Fn(StepId) -> bool,
    ) -> bool {
        let is_cyclic = self.imports.is_cyclic(user, self.role);
        match group.kind {
            OutageKind::Restarting if is_cyclic || self.restart_waived => return true,
            OutageKind::Leaving if is_cyclic && !user.life.stays => return true,
            _ => {}
        }
        for &(from, until) in &group.listed {
            let lists = lists_in(&user.lists, from..until);
            // An instance's uses start and end in order, so if the last has ended, all have.
            if lists.last().is_none_or(|last| last.interval.until.is_some_and(ends_first)) {
                continue;
            }
            for list in lists {
                if list.interval.from.is_some_and(starts_later) {
                    return true;
                }
                let excused = group.kind == OutageKind::AtStart
                    && self.may_be_early(user, list, is_cyclic, starts_later);
                if !excused && !list.interval.until.is_some_and(ends_first) {
                    return false;
                }
            }
        }
        true
    }

    /// Whether a list may name a member that has not yet become ready.
    fn may_be_early(
        &mut self,
        user: &Importer<'a>,
        list: &List<'a>,
        is_cyclic: bool,
        starts_later: &dyn Fn(StepId) -> bool,
    ) -> bool {
        let was_so_at_start = list.interval.from.is_none();
        let role_starts_cold = self.ready_at_start.count_for(user, list.link) == 0;
        let importer_is_later = || list.ready_after.is_some_and(starts_later);
        was_so_at_start
            || (list.link.weak || is_cyclic) && (role_starts_cold || importer_is_later())
    }
}

fn lists_in<'l, 'a>(lists: &'l [List<'a>], generations: Range<u64>) -> &'l [List<'a>] {
    let start = lists.partition_point(|list| list.generation < generations.start);
    let end = lists.partition_point(|list| list.generation < generations.end);
    &lists[start..end]
}

/// Checks that no list in the plan names a member that its importer cannot use.
fn check_needs(
    timeline: &Timeline,
    importers: &[Importer],
    members: &[&Lifecycle],
) -> Result<(), Violation> {
    let mut given: BTreeMap<_, BTreeSet<u64>> = BTreeMap::new();
    for user in importers {
        for list in user.lists.iter().filter(|list| list.interval.from.is_some()) {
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
