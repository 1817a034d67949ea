//! The depth-first search for a sequence of moves. It tries the moves that an operator would expect
//! first, so most plans need no backtracking. As a last resort it tries every single step of every
//! member, so it finds an order if one exists, unless it reaches its effort limit.

use std::collections::BTreeMap;

use foldhash::HashSet;
use petgraph::unionfind::UnionFind;

use super::draft::{Attempt, Blocked, Checkpoint, Draft};
use super::member_state::Task;
use crate::constraint::Measure;
use crate::system::Phase;

/// Roles that are linked by imports, jobs or bounds. Each group is searched separately.
#[derive(Default)]
pub(super) struct Group {
    pub counters: Vec<usize>,
    /// The possible moves, each a task and a role, in the order to try them.
    moves: Vec<(Task, usize)>,
    unfinished: usize,
}

/// Something undesirable but safe, which a move may do when the normal moves are blocked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Relaxation {
    None,
    /// Reconfigure importers that are about to leave.
    UpdateLeaving,
    /// Exceed `max_in_flight`, because no old member can leave yet.
    Surge,
    /// Drain a member before its replacement is ready.
    StopFirst,
    /// Start a member on lists that are still growing.
    StartEarly,
    /// Make any safe move on a single member.
    Single,
}

/// The relaxations in the order to try them, each with whether it may cause waived downtime.
const ROUNDS: [(Relaxation, bool); 10] = [
    (Relaxation::None, false),
    (Relaxation::UpdateLeaving, false),
    (Relaxation::Surge, false),
    (Relaxation::StopFirst, false),
    (Relaxation::StartEarly, false),
    (Relaxation::None, true),
    (Relaxation::UpdateLeaving, true),
    (Relaxation::StopFirst, true),
    (Relaxation::Single, false),
    (Relaxation::Single, true),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Found,
    /// Every state was tried, so no order exists.
    Exhausted,
    GaveUp,
}

pub(super) fn groups(draft: &Draft) -> Vec<Group> {
    let (input, graph) = (draft.input, &draft.input.graph);
    let mut links = UnionFind::new(input.roles.len());
    for edge in (0..input.roles.len()).flat_map(|role| graph.imports_of(role)) {
        links.union(edge.importer, edge.exporter);
    }
    for pair in draft.bounds.counters.iter().flat_map(|counter| counter.roles.windows(2)) {
        links.union(pair[0], pair[1]);
    }
    for (_, job) in &input.due_jobs {
        job.before
            .iter()
            .for_each(|it| _ = links.union(input.role_at[&job.role], input.role_at[it]));
    }
    // Every job and migration waits for every backup.
    if let Some(id) = input.target.backups.first() {
        let backed_up = input.members[input.member_at[id]].role;
        (0..input.roles.len()).for_each(|role| _ = links.union(backed_up, role));
    }
    // A group is identified by its first role, so the order of the unions does not matter.
    let mut first = BTreeMap::new();
    let group_of: Vec<_> = (0..input.roles.len())
        .map(|role| *first.entry(links.find_mut(role)).or_insert(role))
        .collect();

    let mut groups: BTreeMap<usize, Group> = BTreeMap::new();
    let mut add = |tasks: &[Task], roles: &[usize]| {
        for &task in tasks {
            for &role in roles {
                groups.entry(group_of[role]).or_default().moves.push((task, role));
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
    for (nth, counter) in
        draft.bounds.counters.iter().enumerate().filter(|it| !it.1.roles.is_empty())
    {
        groups.entry(group_of[counter.roles[0]]).or_default().counters.push(nth);
    }
    for (role, it) in input.roles.iter().enumerate() {
        let done = draft.due(role, Task::Serve).len() + draft.due(role, Task::Gone).len();
        groups.entry(group_of[role]).or_default().unfinished += it.members().len() - done;
    }
    groups.into_values().filter(|group| group.unfinished > 0).collect()
}

/// A state on the search's current path, and the next move to try from that state.
struct Frame {
    checkpoint: Checkpoint,
    /// The position in `Group::moves` at which each round begins.
    cursor: usize,
    /// Counts through the group's moves, once for each entry of `ROUNDS`.
    next: usize,
    /// Counts through the members, for `Relaxation::Single`.
    choice: usize,
}

/// Brings a group to the target, or leaves the draft unchanged. `effort` limits the steps undone.
pub(super) fn search(draft: &mut Draft, group: &Group, effort: usize) -> Outcome {
    let (start, goal) = (draft.checkpoint(), draft.unfinished - group.unfinished);
    let slots = group.moves.len();
    let mut seen = HashSet::from_iter([draft.fingerprint]);
    let mut path = vec![Frame { checkpoint: start, cursor: 0, next: 0, choice: 0 }];
    // Effort is counted from the first dead end, so the search never gives up on length alone.
    let mut limit = usize::MAX;
    while let Some(frame) = path.last_mut().filter(|_| draft.unfinished > goal) {
        if draft.search.effort > limit || draft.search.cascade.is_some() {
            draft.undo(start);
            return Outcome::GaveUp;
        }
        let Some(&(relaxation, downtime_ok)) = ROUNDS.get(frame.next / slots) else {
            path.pop();
            limit = limit.min(draft.search.effort + effort);
            draft.search.effort += slots;
            draft.undo(path.last().map_or(start, |frame| frame.checkpoint));
            continue;
        };
        if downtime_ok && !draft.search.allows_downtime() {
            frame.next += slots;
            continue;
        }
        let slot = (frame.cursor + frame.next) % slots;
        let (task, role) = group.moves[slot];
        (draft.search.downtime_ok, draft.search.is_relaxed) =
            (downtime_ok, relaxation != Relaxation::None);
        let made = match relaxation {
            Relaxation::Single => draft.single(task, role, frame.choice),
            _ => draft.wave(task, role, relaxation),
        };
        match (relaxation, &made) {
            (Relaxation::Single, Some(_)) => frame.choice += 1,
            _ => (frame.next, frame.choice) = (frame.next + 1, 0),
        }
        match made {
            Some(Ok(())) if seen.insert(draft.fingerprint) => {
                let checkpoint = draft.checkpoint();
                path.push(Frame { checkpoint, cursor: slot + 1, next: 0, choice: 0 });
            }
            Some(_) => draft.undo(frame.checkpoint),
            None => {}
        }
    }
    if path.is_empty() { Outcome::Exhausted } else { Outcome::Found }
}

impl Draft<'_> {
    /// Moves as many members together as is allowed. Returns `None` if there is no such move.
    fn wave(&mut self, task: Task, role: usize, relaxation: Relaxation) -> Option<Attempt> {
        use Relaxation::*;
        self.due(role, task).first()?;
        let all = || self.due(role, task).iter().copied().collect();
        let members = match (task, relaxation) {
            (Task::Start, None | Surge | StartEarly) => self.next_to_start(role, relaxation),
            (Task::Check, None) => self.within_bounds(all(), Measure::Ready, 1, false),
            (Task::Refresh, None) => self.next_to_refresh(role),
            (Task::Drain, None | UpdateLeaving | StopFirst) => self.next_to_drain(role, relaxation),
            (Task::Stop, None | UpdateLeaving) => all(),
            (Task::Destroy, None | UpdateLeaving) => {
                self.within_bounds(all(), Measure::Instances, -1, false)
            }
            _ => Vec::new(),
        };
        (!members.is_empty()).then(|| self.make_move(task, role, &members))
    }

    /// Moves one member, selected by `choice`. Of interchangeable members, only the first is tried.
    fn single(&mut self, task: Task, role: usize, choice: usize) -> Option<Attempt> {
        let mut seen = HashSet::default();
        let is_distinct = |&member: &usize| {
            let state = self.state(member);
            let data = state.data.as_ref().map(|data| data.key);
            let kind = self.input.members[member].kind;
            seen.insert((kind, state.phase as u8, data, state.listed.clone()))
        };
        let mut members = self.due(role, task).iter().copied().filter(is_distinct);
        let ways = match task {
            Task::Start => 3,
            Task::Drain => 2,
            _ => 1,
        };
        let member = members.nth(choice / ways)?;
        self.search.effort += self.due(role, task).len() / 16;
        Some(match (task, choice % ways) {
            (_, 0) => self.make_move(task, role, &[member]),
            (Task::Drain, _) => {
                self.withdraw_and_cover(role, member).and_then(|()| self.drain(role, &[member]))
            }
            (_, 1) => {
                self.edit_state(member, |state| state.is_late = true);
                self.start(role, &[member])
            }
            // Creating is a separate move, because a bound on instance counts may require that.
            _ if self.state(member).phase == Phase::Planned => self.create(member, None),
            _ => Err(Blocked),
        })
    }

    fn make_move(&mut self, task: Task, role: usize, members: &[usize]) -> Attempt {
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
