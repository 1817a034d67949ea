//! Choosing the next move. The moves that an operator would expect come first, so that most plans
//! are found without a step back. The last resort is every single step of every member, which makes
//! the search complete for as long as its effort lasts.

use std::collections::BTreeMap;

use foldhash::HashSet;
use petgraph::unionfind::UnionFind;

use super::draft::{Attempt, Blocked, Draft, Mark};
use super::track::Task;
use crate::constraint::Measure;
use crate::system::Phase;

/// Roles that imports or bounds link. Each group is ordered on its own.
#[derive(Default)]
pub(super) struct Group {
    pub tallies: Vec<usize>,
    /// One round of the moves that the group may need, in the order to try them.
    agenda: Vec<(Task, usize)>,
    unfinished: usize,
}

/// What a move may do that it would rather not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Liberty {
    None,
    /// Reconfigure importers that are about to leave.
    Press,
    /// Go past `max_in_flight`, because no old member can leave yet.
    Surge,
    /// Drain a member before its replacement is ready.
    StopFirst,
    /// Start a member on lists that are still growing.
    Premature,
    /// Do anything safe to one member.
    Single,
}

/// The liberties to take, in order, each with whether it may cause downtime that is allowed.
const ROUNDS: [(Liberty, bool); 10] = [
    (Liberty::None, false),
    (Liberty::Press, false),
    (Liberty::Surge, false),
    (Liberty::StopFirst, false),
    (Liberty::Premature, false),
    (Liberty::None, true),
    (Liberty::Press, true),
    (Liberty::StopFirst, true),
    (Liberty::Single, false),
    (Liberty::Single, true),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Found,
    /// There is no order.
    Exhausted,
    GaveUp,
}

pub(super) fn groups(draft: &Draft) -> Vec<Group> {
    let (cast, graph) = (draft.cast, &draft.cast.graph);
    let mut links = UnionFind::new(cast.roles.len());
    for edge in (0..cast.roles.len()).flat_map(|role| graph.imports_of(role)) {
        links.union(edge.importer, edge.exporter);
    }
    for pair in draft.ledger.tallies.iter().flat_map(|tally| tally.roles.windows(2)) {
        links.union(pair[0], pair[1]);
    }
    // By its first role, which does not depend on the order of the unions.
    let mut first = BTreeMap::new();
    let leader: Vec<_> = (0..cast.roles.len())
        .map(|role| *first.entry(links.find_mut(role)).or_insert(role))
        .collect();

    let mut groups: BTreeMap<usize, Group> = BTreeMap::new();
    let mut add = |tasks: &[Task], roles: &[usize]| {
        for &task in tasks {
            for &role in roles {
                groups.entry(leader[role]).or_default().agenda.push((task, role));
            }
        }
    };
    graph.starting.exporters_first.iter().for_each(|cycle| add(&[Task::Start, Task::Check], cycle));
    let importers_first = graph.cycles_importers_first();
    for &role in importers_first.iter().flatten().rev() {
        add(&[Task::Refresh], &[role]);
    }
    for cycle in &importers_first {
        let stopping_together = cycle.chunk_by(|&a, &b| graph.stopping.joins(a, b));
        stopping_together.for_each(|roles| add(&[Task::Drain, Task::Stop], roles));
        add(&[Task::Destroy], cycle);
    }
    for (nth, tally) in draft.ledger.tallies.iter().enumerate().filter(|it| !it.1.roles.is_empty())
    {
        groups.entry(leader[tally.roles[0]]).or_default().tallies.push(nth);
    }
    for (role, it) in cast.roles.iter().enumerate() {
        let done = draft.due(role, Task::Serve).len() + draft.due(role, Task::Gone).len();
        groups.entry(leader[role]).or_default().unfinished += it.members().len() - done;
    }
    groups.into_values().filter(|group| group.unfinished > 0).collect()
}

/// A state on the way, and the next move to try from it.
struct Fork {
    mark: Mark,
    /// Where in the agenda the round goes on.
    cursor: usize,
    /// Counts through the agenda, once for each of `ROUNDS`.
    next: usize,
    /// Counts through the members, for single steps.
    choice: usize,
}

/// Brings a group to the target, or leaves the draft as it was. `effort` bounds the steps undone.
pub(super) fn search(draft: &mut Draft, group: &Group, effort: usize) -> Outcome {
    let (start, goal) = (draft.mark(), draft.unfinished - group.unfinished);
    let slots = group.agenda.len();
    let mut seen = HashSet::from_iter([draft.fingerprint]);
    let mut path = vec![Fork { mark: start, cursor: 0, next: 0, choice: 0 }];
    // Effort counts from the first dead end, so that a long plan is not a reason to give up.
    let mut limit = usize::MAX;
    while let Some(fork) = path.last_mut().filter(|_| draft.unfinished > goal) {
        if draft.terms.effort > limit || draft.terms.cascade.is_some() {
            draft.undo(start);
            return Outcome::GaveUp;
        }
        let Some(&(liberty, concedes)) = ROUNDS.get(fork.next / slots) else {
            path.pop();
            limit = limit.min(draft.terms.effort + effort);
            draft.terms.effort += slots;
            draft.undo(path.last().map_or(start, |fork| fork.mark));
            continue;
        };
        if concedes && !draft.terms.allows_downtime() {
            fork.next += slots;
            continue;
        }
        let slot = (fork.cursor + fork.next) % slots;
        let (task, role) = group.agenda[slot];
        (draft.terms.concedes, draft.terms.is_pressed) = (concedes, liberty != Liberty::None);
        let made = match liberty {
            Liberty::Single => draft.single(task, role, fork.choice),
            _ => draft.wave(task, role, liberty),
        };
        match (liberty, &made) {
            (Liberty::Single, Some(_)) => fork.choice += 1,
            _ => (fork.next, fork.choice) = (fork.next + 1, 0),
        }
        match made {
            Some(Ok(())) if seen.insert(draft.fingerprint) => {
                path.push(Fork { mark: draft.mark(), cursor: slot + 1, next: 0, choice: 0 });
            }
            Some(_) => draft.undo(fork.mark),
            None => {}
        }
    }
    if path.is_empty() { Outcome::Exhausted } else { Outcome::Found }
}

impl Draft<'_> {
    /// Moves as many members as may go together. `None` if there is no such move.
    fn wave(&mut self, task: Task, role: usize, liberty: Liberty) -> Option<Attempt> {
        use Liberty::*;
        self.due(role, task).first()?;
        let all = || self.due(role, task).iter().copied().collect();
        let members = match (task, liberty) {
            (Task::Start, None | Surge | Premature) => self.next_to_start(role, liberty),
            (Task::Check, None) => self.admitted(all(), Measure::Ready, 1, false),
            (Task::Refresh, None) => self.next_to_refresh(role),
            (Task::Drain, None | Press | StopFirst) => self.next_to_drain(role, liberty),
            (Task::Stop, None | Press) => all(),
            (Task::Destroy, None | Press) => self.admitted(all(), Measure::Instances, -1, false),
            _ => Vec::new(),
        };
        (!members.is_empty()).then(|| self.make(task, role, &members))
    }

    /// Moves the `choice`th of the members that differ in any way that matters.
    fn single(&mut self, task: Task, role: usize, choice: usize) -> Option<Attempt> {
        let mut sorts = HashSet::default();
        let is_new_sort = |&member: &usize| {
            let track = self.track(member);
            let data = track.data.as_ref().map(|data| data.key);
            let kind = self.cast.members[member].kind;
            sorts.insert((kind, track.phase as u8, data, track.listed.clone()))
        };
        let mut members = self.due(role, task).iter().copied().filter(is_new_sort);
        let ways = match task {
            Task::Start => 3,
            Task::Drain => 2,
            _ => 1,
        };
        let member = members.nth(choice / ways)?;
        self.terms.effort += self.due(role, task).len() / 16;
        Some(match (task, choice % ways) {
            (_, 0) => self.make(task, role, &[member]),
            (Task::Drain, _) => {
                self.stand_by(role, member).and_then(|()| self.drain(role, &[member]))
            }
            (_, 1) => {
                self.change(member, |track| track.is_late = true);
                self.start(role, &[member])
            }
            // For a bound that counts instances, creating is a move of its own.
            _ if self.track(member).phase == Phase::Planned => self.create(member, None),
            _ => Err(Blocked),
        })
    }

    fn make(&mut self, task: Task, role: usize, members: &[usize]) -> Attempt {
        match task {
            Task::Start => self.start(role, members),
            Task::Check => self.check(role, members),
            Task::Refresh => self.update(role, members).map(drop),
            Task::Drain => self.drain(role, members),
            Task::Stop => self.stop(role, members),
            Task::Destroy => self.destroy(role, members),
            Task::Serve | Task::Gone => Err(Blocked),
        }
    }
}
