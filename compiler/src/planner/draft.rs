//! A plan in the making: its steps so far, and where they leave each member. Every change to it can
//! be undone, which is what lets the search backtrack.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::cast::{Cast, Key};
use super::join::Pace;
use super::ledger::{Event, Ledger};
use super::lists::{EarlyLists, Roster};
use super::refusal::{Rule, Terms};
use super::track::{Task, Track};
use crate::constraint::Measure;
use crate::plan::{Action, Operation, Reason, Step, StepId};
use crate::system::Phase;
use crate::target::Purpose;

pub(super) struct Draft<'a> {
    pub cast: &'a Cast<'a>,
    pub steps: Vec<Step>,
    /// For a member's step, its step before that.
    pub earlier: Vec<Option<StepId>>,
    pub ledger: Ledger,
    tracks: Vec<Track>,
    progress: Vec<Progress>,
    /// For each role, its members by what they have yet to do.
    tasks: Vec<[BTreeSet<usize>; 8]>,
    /// For each role, its members in the order that their tracks changed.
    pub touched: Vec<Vec<usize>>,
    /// For each role, the steps that have destroyed a replaced member.
    freed: Vec<Vec<StepId>>,
    journal: Vec<Undo>,
    barriers: HashMap<Vec<StepId>, StepId>,
    /// Stands for every member's phase and data.
    pub fingerprint: Key,
    pub unfinished: usize,

    /// For each role, the key of the data that its members have in the end.
    pub final_data: Vec<Key>,
    pub early: EarlyLists,
    /// For each role, the step after which its firewall admits the importers of both models.
    pub opened: Vec<Option<StepId>>,
    /// The steps that create networks.
    pub networks: Vec<StepId>,
    pub terms: Terms,
}

/// Where the steps so far leave one role.
#[derive(Clone, Default)]
pub(super) struct Progress {
    pub roster: Roster,
    pub pace: Pace,
    /// How many members are withdrawn for a restart.
    pub restarting: usize,
    pub stayer_has_drained: bool,
    pub leaver_has_drained: bool,
    /// After this step, the first members to get the target's wiring have passed their checks.
    pub trial: Option<StepId>,
    /// How many replacements have been checked.
    pub replacements_checked: usize,
    pub has_downtime: bool,
    /// The step that runs its `before_rollout`.
    pub migration: Option<StepId>,
}

enum Undo {
    Track(usize, Box<Track>),
    Progress(usize, Box<Progress>),
    Freed(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Mark {
    steps: usize,
    journal: usize,
    ledger: usize,
}

/// A move cannot be made here. What it has done so far is for the caller to undo.
pub(super) struct Blocked;

pub(super) type Attempt<T = ()> = Result<T, Blocked>;

impl<'a> Draft<'a> {
    pub fn new(cast: &'a Cast<'a>, ledger: Ledger) -> Self {
        let roles = cast.roles.len();
        let mut tracks: Vec<_> = cast.members.iter().map(Track::at_start).collect();
        let rosters = super::lists::read_views(cast, &mut tracks);
        let progress = |(role, roster)| Progress {
            roster,
            pace: Pace::new(cast, role),
            has_downtime: cast.pauses_writes(role) || cast.swaps_secret(role),
            ..Progress::default()
        };
        let mut draft = Self {
            cast,
            steps: Vec::new(),
            earlier: Vec::new(),
            ledger,
            tracks,
            progress: rosters.into_iter().enumerate().map(progress).collect(),
            tasks: vec![Default::default(); roles],
            touched: vec![Vec::new(); roles],
            freed: vec![Vec::new(); roles],
            journal: Vec::new(),
            barriers: HashMap::default(),
            fingerprint: 0,
            unfinished: 0,
            final_data: super::inputs::final_data(cast),
            early: EarlyLists::default(),
            opened: vec![None; roles],
            networks: Vec::new(),
            terms: Terms::default(),
        };
        for member in 0..cast.members.len() {
            let task = draft.task(member);
            draft.tasks[cast.members[member].role][task as usize].insert(member);
            draft.unfinished += usize::from(task.is_open());
        }
        draft
    }

    pub fn track(&self, member: usize) -> &Track {
        &self.tracks[member]
    }

    pub fn is_ready(&self, member: usize) -> bool {
        self.tracks[member].phase == Phase::Ready
    }

    /// Returns a member's steps, latest first.
    pub fn steps_of(&self, member: usize) -> impl Iterator<Item = StepId> {
        std::iter::successors(self.tracks[member].last, |&step| self.earlier[step])
    }

    pub fn progress(&self, role: usize) -> &Progress {
        &self.progress[role]
    }

    pub fn freed(&self, role: usize) -> &[StepId] {
        &self.freed[role]
    }

    pub fn due(&self, role: usize, task: Task) -> &BTreeSet<usize> {
        &self.tasks[role][task as usize]
    }

    /// Whether all of a role's members in the target are ready.
    pub fn has_joined(&self, role: usize) -> bool {
        self.due(role, Task::Start).is_empty() && self.due(role, Task::Check).is_empty()
    }

    fn task(&self, member: usize) -> Task {
        let it = &self.cast.members[member];
        self.tracks[member].task(it, self.final_data[it.role])
    }

    pub fn change(&mut self, member: usize, change: impl FnOnce(&mut Track)) {
        let mut track = self.tracks[member].clone();
        change(&mut track);
        let old = self.replace(member, track);
        self.journal.push(Undo::Track(member, Box::new(old)));
        self.touched[self.cast.members[member].role].push(member);
    }

    fn replace(&mut self, member: usize, track: Track) -> Track {
        let it = &self.cast.members[member];
        // Odd, so that multiplying by it loses nothing.
        let print = |track: &Track| {
            let data = track.data.as_ref().map_or(0, |data| data.key);
            let state = track.phase as Key * 2 + Key::from(track.is_in_doubt);
            (data.rotate_left(64) ^ state).wrapping_mul(it.key | 1)
        };
        let was = self.task(member);
        let old = std::mem::replace(&mut self.tracks[member], track);
        let is = self.task(member);
        self.fingerprint =
            self.fingerprint.wrapping_sub(print(&old)).wrapping_add(print(&self.tracks[member]));
        if was != is {
            self.tasks[it.role][was as usize].remove(&member);
            self.tasks[it.role][is as usize].insert(member);
            self.unfinished =
                self.unfinished + usize::from(is.is_open()) - usize::from(was.is_open());
        }
        old
    }

    pub fn advance(&mut self, role: usize, change: impl FnOnce(&mut Progress)) {
        self.journal.push(Undo::Progress(role, Box::new(self.progress[role].clone())));
        change(&mut self.progress[role]);
    }

    pub fn free_lane(&mut self, role: usize, step: StepId) {
        self.freed[role].push(step);
        self.journal.push(Undo::Freed(role));
    }

    pub fn mark(&self) -> Mark {
        Mark { steps: self.steps.len(), journal: self.journal.len(), ledger: self.ledger.mark() }
    }

    pub fn undo(&mut self, mark: Mark) {
        self.terms.effort += 1 + self.steps.len() - mark.steps;
        self.steps.truncate(mark.steps);
        self.earlier.truncate(mark.steps);
        self.ledger.undo(mark.ledger);
        for undo in self.journal.split_off(mark.journal).into_iter().rev() {
            match undo {
                Undo::Track(member, track) => {
                    self.replace(member, *track);
                    self.touched[self.cast.members[member].role].pop();
                }
                Undo::Progress(role, progress) => self.progress[role] = *progress,
                Undo::Freed(role) => drop(self.freed[role].pop()),
            }
        }
    }

    /// Gives up the means
    pub fn settle(&mut self) {
        self.journal.clear();
    }

    /// Makes an attempt, and undoes it if it is blocked.
    pub fn attempt<T>(&mut self, attempt: impl FnOnce(&mut Self) -> Attempt<T>) -> Attempt<T> {
        let mark = self.mark();
        attempt(self).inspect_err(|_| self.undo(mark))
    }

    /// Adds a step that belongs to no member.
    pub fn step(&mut self, action: Action, after: impl IntoIterator<Item = StepId>) -> StepId {
        let reason = match self.cast.target.purpose {
            Purpose::Teardown => Reason::Teardown,
            _ if self.cast.model.instances.is_empty() => Reason::Bootstrap,
            _ => Reason::Change,
        };
        let mut after: Vec<_> = after.into_iter().collect();
        after.sort_unstable();
        after.dedup();
        self.steps.push(Step { action, reason, after });
        self.earlier.push(None);
        self.steps.len() - 1
    }

    /// One step that stands for all of `after`, so that many can wait for many in linear edges.
    pub fn barrier(&mut self, action: Action, mut after: Vec<StepId>) -> Option<StepId> {
        after.sort_unstable();
        after.dedup();
        if after.len() < 2 {
            return after.pop();
        }
        // One that has been undone may have left its number to another step.
        let stands = |it: &Step| it.after == after && it.action.is_barrier();
        let known = self.barriers.get(&after).copied();
        if known.is_some_and(|it| self.steps.get(it).is_some_and(stands)) {
            return known;
        }
        let step = self.step(action, after.clone());
        self.barriers.insert(after, step);
        Some(step)
    }

    pub fn await_all(&mut self, role: usize, steps: Vec<StepId>) -> Option<StepId> {
        self.barrier(Action::Await { role: Some(self.cast.roles[role].name.clone()) }, steps)
    }

    /// Adds a member's next step, unless a bound forbids it.
    pub fn operate(
        &mut self,
        member: usize,
        operation: Operation,
        after: &[StepId],
    ) -> Attempt<StepId> {
        let (it, step) = (&self.cast.members[member], self.steps.len());
        let Track { phase, last, is_changing, is_swapping, .. } = self.tracks[member];
        let (operation, mut others) = self.in_succession(member, operation)?;
        others.extend(self.turn(member, &operation)?);
        let count = match (&operation, phase) {
            (Operation::Create | Operation::Promote, Phase::Planned) => {
                Some((Measure::Instances, 1))
            }
            (Operation::Ready { .. }, Phase::Started) => Some((Measure::Ready, 1)),
            (Operation::Drain | Operation::Resign, Phase::Ready) => Some((Measure::Ready, -1)),
            (Operation::Destroy | Operation::Release, _) => Some((Measure::Instances, -1)),
            _ => None,
        };
        if let Some((measure, sign)) = count {
            let is_restart = is_changing || is_swapping;
            self.count(step, Event { member, measure, sign, is_restart })?;
        }
        self.change(member, |track| track.follow(step, &operation));
        let action = Action::Instance { id: it.placement.id.clone(), operation };
        self.step(action, after.iter().copied().chain(last).chain(others));
        self.steps[step].reason = if is_changing { Reason::Change } else { it.reason };
        self.earlier[step] = last;
        Ok(step)
    }

    fn count(&mut self, step: StepId, event: Event) -> Attempt {
        for tally in self.ledger.record(self.cast, step, event) {
            match self.ledger.tallies[tally].rule.clone() {
                Rule::Availability(_) => self.concede(self.cast.members[event.member].role)?,
                rule => self.terms.set_aside(rule)?,
            }
        }
        Ok(())
    }

    /// Accepts downtime of a role, if that is allowed.
    pub fn concede(&mut self, role: usize) -> Attempt {
        self.terms.set_aside(Rule::Availability(self.cast.roles[role].name.clone()))?;
        self.advance(role, |progress| progress.has_downtime = true);
        Ok(())
    }

    /// The first of `members` that the bounds let change a count one after another. It is one at
    /// least, so that a move fails on the bound that it breaks.
    pub fn admitted(
        &mut self,
        members: Vec<usize>,
        measure: Measure,
        sign: i64,
        is_restart: bool,
    ) -> Vec<usize> {
        let mark = self.ledger.mark();
        let mut admitted = Vec::new();
        for member in members {
            let exists = self.tracks[member].phase != Phase::Planned;
            let is_counted = !(measure == Measure::Instances && sign > 0 && exists);
            let event = Event { member, measure, sign, is_restart };
            let fits = !is_counted || self.ledger.record(self.cast, 0, event).is_empty();
            if fits || admitted.is_empty() {
                admitted.push(member);
            }
            if !fits {
                break;
            }
        }
        self.ledger.undo(mark);
        admitted
    }
}
