//! Runs the search for a group of roles, and works out which rules conflict if it finds no order.

use std::collections::BTreeSet;

use super::bounds::{Counter, Event};
use super::draft::{Attempt, Blocked, Draft};
use super::error::{PlanError, Rule};
use super::input::Role;
use super::member_state::Task;
use super::search::{Group, Outcome, search};
use crate::conflict;
use crate::constraint::Measure;
use crate::name::RoleName;
use crate::plan::Waivers;
use crate::system::Phase;

/// How many steps a search may undo. This decides any change of a few instances within a second.
const EFFORT: usize = 400_000;

/// The options of the running search, and what it has recorded so far.
#[derive(Default)]
pub(super) struct SearchState {
    enforced: Enforced,
    /// The rules that have blocked a move.
    blockers: BTreeSet<Rule>,
    /// Whether the current move may cause downtime that the user has waived.
    pub downtime_ok: bool,
    /// Whether the current move may reconfigure or stop importers that are also leaving.
    pub is_relaxed: bool,
    /// Whether to replace before growing, since growth could use the capacity for replacements.
    pub grows_last: bool,
    /// A withdrawn member that is listed again while other members of its role restart.
    pub covering: Option<usize>,
    /// How many restarts the current move is nested in.
    pub depth: usize,
    pub cascade: Option<RoleName>,
    pub effort: usize,
}

enum Enforced {
    AllBut(Waivers),
    Only(Vec<Rule>),
}

impl Default for Enforced {
    fn default() -> Self {
        Enforced::AllBut(Waivers::default())
    }
}

impl SearchState {
    pub fn allows_downtime(&self) -> bool {
        let Enforced::AllBut(waivers) = &self.enforced else { return true };
        waivers.any_downtime || !waivers.downtime.is_empty()
    }

    /// Lets the current move break `rule`, or blocks the move if the search enforces that rule.
    pub fn try_waive(&mut self, rule: Rule) -> Attempt {
        let is_enforced = match (&self.enforced, &rule) {
            (Enforced::AllBut(waivers), Rule::Availability(role)) => !waivers.allow_downtime(role),
            (Enforced::AllBut(_), _) => true,
            (Enforced::Only(rules), _) => rules.contains(&rule),
        };
        if is_enforced {
            self.blockers.insert(rule);
        } else if self.downtime_ok || !matches!(rule, Rule::Availability(_)) {
            return Ok(());
        }
        Err(Blocked)
    }
}

/// Adds a group's steps to the draft. Downtime is a last resort, even if the user has waived it.
pub(super) fn order_or_explain(
    draft: &mut Draft,
    group: &Group,
    waivers: &Waivers,
) -> Result<(), PlanError> {
    if let Some(rules) = find_dead_end(draft, group, waivers) {
        return Err(PlanError::Conflict(rules));
    }
    let start = draft.checkpoint();
    let mut outcome = try_enforcing(draft, group, Enforced::default(), EFFORT)?;
    let is_waived =
        |rule: &Rule| matches!(rule, Rule::Availability(it) if waivers.allow_downtime(it));
    if outcome != Outcome::Found && draft.search.blockers.iter().any(is_waived) {
        outcome = try_enforcing(draft, group, Enforced::AllBut(waivers.clone()), EFFORT)?;
    }
    if outcome == Outcome::Found {
        draft.clear_undo_log();
        return Ok(());
    }

    let mut rules: Vec<_> = draft.search.blockers.iter().cloned().collect();
    if outcome == Outcome::Exhausted {
        rules = conflict::smallest(&rules, |rules| {
            let outcome = try_enforcing(draft, group, Enforced::Only(rules.to_vec()), EFFORT / 4);
            draft.undo(start);
            outcome == Ok(Outcome::Exhausted)
        });
    }
    let any_downtime = Enforced::AllBut(Waivers { any_downtime: true, ..Waivers::default() });
    if rules.iter().all(|rule| matches!(rule, Rule::Availability(_)))
        && try_enforcing(draft, group, any_downtime, EFFORT)? == Outcome::Found
    {
        let roles = draft.input.roles.iter().enumerate();
        let down = roles.filter(|(role, it)| {
            draft.progress(*role).has_downtime && !waivers.allow_downtime(it.name)
        });
        let hands_over = |role: &Role| {
            draft.input.members[role.members()].iter().any(|it| !it.holders.is_empty())
        };
        let (swapped, restarted): (Vec<_>, Vec<_>) =
            down.map(|(_, it)| it).partition(|it| hands_over(it));
        let names = |roles: Vec<&Role>| roles.into_iter().map(|it| it.name.clone()).collect();
        return Err(match swapped.is_empty() {
            true => PlanError::Downtime(names(restarted)),
            false => PlanError::Handover(names(swapped)),
        });
    }
    match outcome {
        Outcome::Exhausted => Err(PlanError::Conflict(rules)),
        _ => Err(PlanError::NoOrder(rules)),
    }
}

fn try_enforcing(
    draft: &mut Draft,
    group: &Group,
    enforced: Enforced,
    effort: usize,
) -> Result<Outcome, PlanError> {
    draft.search = SearchState { enforced, ..SearchState::default() };
    let mut outcome = search(draft, group, effort / 4);
    let has_met_a_count =
        draft.search.blockers.iter().any(|it| !matches!(it, Rule::Availability(_)));
    if outcome == Outcome::GaveUp && has_met_a_count {
        draft.search.grows_last = true;
        outcome = search(draft, group, effort);
    }
    draft.search.cascade.take().map_or(Ok(outcome), |role| Err(PlanError::Cascade(role)))
}

/// Detects the most common conflict without a search: rules that count only certain roles, and that
/// together forbid every first step of those roles. A search would have to try every state of all
/// the other roles to discover this.
fn find_dead_end(draft: &mut Draft, group: &Group, waivers: &Waivers) -> Option<Vec<Rule>> {
    let bounds = group.counters.iter().map(|&counter| &draft.bounds.counters[counter]);
    let bounds = bounds.filter(|counter| !matches!(counter.rule, Rule::Availability(_)));
    let role_sets: BTreeSet<BTreeSet<_>> =
        bounds.map(|counter| counter.roles.iter().copied().collect()).collect();
    role_sets.iter().find_map(|roles| dead_end_among(draft, roles, waivers))
}

fn dead_end_among(
    draft: &mut Draft,
    roles: &BTreeSet<usize>,
    waivers: &Waivers,
) -> Option<Vec<Rule>> {
    let is_enforced = |counter: &&Counter| match &counter.rule {
        Rule::Availability(role) if waivers.allow_downtime(role) => false,
        _ => counter.roles.iter().all(|role| roles.contains(role)),
    };
    let events: Vec<_> = roles.iter().flat_map(|&role| first_events(draft, role)).collect();
    let mut violated = BTreeSet::new();
    for event in events {
        let checkpoint = draft.bounds.checkpoint();
        let counters = draft.bounds.record(draft.input, 0, event);
        draft.bounds.undo(checkpoint);
        let enforced =
            counters.into_iter().map(|counter| &draft.bounds.counters[counter]).filter(is_enforced);
        let rules: BTreeSet<_> = enforced.map(|counter| counter.rule.clone()).collect();
        if rules.is_empty() {
            return None;
        }
        violated.insert(rules);
    }
    let rules = Vec::from_iter(violated.iter().flatten().cloned().collect::<BTreeSet<_>>());
    let forbid_all =
        |rules: &[Rule]| violated.iter().all(|it| rules.iter().any(|rule| it.contains(rule)));
    (!rules.is_empty()).then(|| conflict::smallest(&rules, forbid_all))
}

fn first_events(draft: &Draft, role: usize) -> impl Iterator<Item = Event> {
    [Task::Start, Task::Drain, Task::Stop, Task::Destroy].into_iter().flat_map(move |task| {
        draft.due(role, task).iter().map(move |&member| {
            let (measure, sign) = match task {
                Task::Start if draft.state(member).phase == Phase::Planned => {
                    (Measure::Instances, 1)
                }
                Task::Start => (Measure::Ready, 1),
                Task::Drain => (Measure::Ready, -1),
                _ => (Measure::Instances, -1),
            };
            // Handing volumes over to a replacement counts as a restart.
            let is_restart =
                task == Task::Drain && !draft.input.members[member].placement.volumes.is_empty();
            Event { member, measure, sign, is_restart }
        })
    })
}
