//! The plan under construction: its steps so far, and the resulting state of each member and role.
//! Every change to a draft can be undone, which lets the search backtrack.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::bounds::{Bounds, Event};
use super::error::Rule;
use super::input::{Key, PlannerInput};
use super::join::RolloutState;
use super::lists::{EarlyLists, LatestList};
use super::member_state::{MemberState, Task};
use super::solve::SearchState;
use crate::constraint::Measure;
use crate::name::SiteName;
use crate::plan::{Action, Operation, Reason, Step, StepId};
use crate::system::Phase;
use crate::target::Purpose;

pub(super) struct Draft<'a> {
    pub input: &'a PlannerInput<'a>,
    pub steps: Vec<Step>,
    /// For each step of a member, the same member's previous step.
    pub previous: Vec<Option<StepId>>,
    pub bounds: Bounds,
    states: Vec<MemberState>,
    progress: Vec<RoleProgress>,
    /// For each role, its members grouped by their next `Task`.
    tasks: Vec<[BTreeSet<usize>; 8]>,
    /// For each role, a log of the members whose state has changed.
    pub changed: Vec<Vec<usize>>,
    /// For each role, the steps that have destroyed a replaced member.
    freed: Vec<Vec<StepId>>,
    undo_log: Vec<Undo>,
    barriers: HashMap<Vec<StepId>, StepId>,
    /// A hash of every member's phase and data, by which the search recognizes a repeated state.
    pub fingerprint: Key,
    pub unfinished: usize,

    /// For each role, the key of its members' final data.
    pub final_data: Vec<Key>,
    pub early: EarlyLists,
    /// For each role, the step after which its firewall admits both the old and the new importers.
    pub widened: Vec<Option<StepId>>,
    /// For each site whose network the plan creates, the step that creates it.
    pub networks: HashMap<&'a SiteName, StepId>,
    pub search: SearchState,
}

#[derive(Clone, Default)]
pub(super) struct RoleProgress {
    pub latest: LatestList,
    pub rollout: RolloutState,
    /// How many members are withdrawn for a restart.
    pub restarting: usize,
    pub remaining_drained: bool,
    pub leaving_drained: bool,
    /// The step by which the canaries of the target's configuration have passed their checks.
    pub canary_gate: Option<StepId>,
    pub replacements_checked: usize,
    pub has_downtime: bool,
    /// The step that runs the role's `before_rollout` hook.
    pub migration: Option<StepId>,
    /// The step of each `before` job that runs in this role.
    pub jobs: BTreeMap<String, StepId>,
}

impl RoleProgress {
    pub fn last_job_or_migration(&self) -> Option<StepId> {
        self.jobs.values().copied().chain(self.migration).max()
    }
}

enum Undo {
    MemberState(usize, Box<MemberState>),
    RoleProgress(usize, Box<RoleProgress>),
    Freed(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Checkpoint {
    steps: usize,
    undo_log: usize,
    bounds: usize,
}

/// The move is not possible in this state. The caller must undo the steps that it has added.
pub(super) struct Blocked;

pub(super) type Attempt<T = ()> = Result<T, Blocked>;

impl<'a> Draft<'a> {
    pub fn new(input: &'a PlannerInput<'a>, bounds: Bounds) -> Self {
        let roles = input.roles.len();
        let mut states: Vec<_> = input.members.iter().map(MemberState::at_start).collect();
        let latest_lists = super::lists::read_views(input, &mut states);
        let progress = |(role, latest)| RoleProgress {
            latest,
            rollout: RolloutState::new(input, role),
            has_downtime: input.pauses_writes(role) || input.swaps_secret(role),
            ..RoleProgress::default()
        };
        let mut draft = Self {
            input,
            steps: Vec::new(),
            previous: Vec::new(),
            bounds,
            states,
            progress: latest_lists.into_iter().enumerate().map(progress).collect(),
            tasks: vec![Default::default(); roles],
            changed: vec![Vec::new(); roles],
            freed: vec![Vec::new(); roles],
            undo_log: Vec::new(),
            barriers: HashMap::default(),
            fingerprint: 0,
            unfinished: 0,
            final_data: super::data::final_data(input),
            early: EarlyLists::default(),
            widened: vec![None; roles],
            networks: HashMap::default(),
            search: SearchState::default(),
        };
        for member in 0..input.members.len() {
            let task = draft.task(member);
            draft.tasks[input.members[member].role][task as usize].insert(member);
            draft.unfinished += usize::from(task.is_open());
        }
        draft
    }

    pub fn state(&self, member: usize) -> &MemberState {
        &self.states[member]
    }

    pub fn is_ready(&self, member: usize) -> bool {
        self.states[member].phase == Phase::Ready
    }

    /// Returns a member's steps, latest first.
    pub fn steps_of(&self, member: usize) -> impl Iterator<Item = StepId> {
        std::iter::successors(self.states[member].last, |&step| self.previous[step])
    }

    pub fn progress(&self, role: usize) -> &RoleProgress {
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
        let it = &self.input.members[member];
        self.states[member].task(it, self.final_data[it.role])
    }

    pub fn edit_state(&mut self, member: usize, change: impl FnOnce(&mut MemberState)) {
        let mut state = self.states[member].clone();
        change(&mut state);
        let old = self.replace(member, state);
        self.undo_log.push(Undo::MemberState(member, Box::new(old)));
        self.changed[self.input.members[member].role].push(member);
    }

    fn replace(&mut self, member: usize, state: MemberState) -> MemberState {
        let it = &self.input.members[member];
        // The multiplier is odd, so the wrapping multiplication loses no information.
        let fingerprint = |state: &MemberState| {
            let data = state.data.as_ref().map_or(0, |data| data.key);
            let flags = [state.awaits_rerun, state.awaits_restart, state.is_unconfirmed];
            let status =
                flags.into_iter().fold(state.phase as Key, |sum, it| sum * 2 + Key::from(it));
            (data.rotate_left(64) ^ status).wrapping_mul(it.key | 1)
        };
        let was = self.task(member);
        let old = std::mem::replace(&mut self.states[member], state);
        let is = self.task(member);
        let change = fingerprint(&self.states[member]).wrapping_sub(fingerprint(&old));
        self.fingerprint = self.fingerprint.wrapping_add(change);
        if was != is {
            self.tasks[it.role][was as usize].remove(&member);
            self.tasks[it.role][is as usize].insert(member);
            self.unfinished =
                self.unfinished + usize::from(is.is_open()) - usize::from(was.is_open());
        }
        old
    }

    pub fn update_progress(&mut self, role: usize, change: impl FnOnce(&mut RoleProgress)) {
        self.undo_log.push(Undo::RoleProgress(role, Box::new(self.progress[role].clone())));
        change(&mut self.progress[role]);
    }

    pub fn free_slot(&mut self, role: usize, step: StepId) {
        self.freed[role].push(step);
        self.undo_log.push(Undo::Freed(role));
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            steps: self.steps.len(),
            undo_log: self.undo_log.len(),
            bounds: self.bounds.checkpoint(),
        }
    }

    pub fn undo(&mut self, checkpoint: Checkpoint) {
        self.search.effort += 1 + self.steps.len() - checkpoint.steps;
        self.steps.truncate(checkpoint.steps);
        self.previous.truncate(checkpoint.steps);
        self.bounds.undo(checkpoint.bounds);
        for undo in self.undo_log.split_off(checkpoint.undo_log).into_iter().rev() {
            match undo {
                Undo::MemberState(member, state) => {
                    self.replace(member, *state);
                    self.changed[self.input.members[member].role].pop();
                }
                Undo::RoleProgress(role, progress) => self.progress[role] = *progress,
                Undo::Freed(role) => drop(self.freed[role].pop()),
            }
        }
    }

    /// Frees the undo log. Earlier checkpoints can no longer be restored.
    pub fn clear_undo_log(&mut self) {
        self.undo_log.clear();
    }

    /// Runs `attempt`, and undoes its changes if it is blocked.
    pub fn attempt<T>(&mut self, attempt: impl FnOnce(&mut Self) -> Attempt<T>) -> Attempt<T> {
        let checkpoint = self.checkpoint();
        attempt(self).inspect_err(|_| self.undo(checkpoint))
    }

    /// Adds a step that belongs to no member.
    pub fn step(&mut self, action: Action, after: impl IntoIterator<Item = StepId>) -> StepId {
        let reason = match self.input.target.purpose {
            Purpose::Teardown => Reason::Teardown,
            _ if self.input.model.instances.is_empty() => Reason::Bootstrap,
            _ => Reason::Change,
        };
        let mut after: Vec<_> = after.into_iter().collect();
        after.sort_unstable();
        after.dedup();
        self.steps.push(Step { action, reason, after });
        self.previous.push(None);
        self.steps.len() - 1
    }

    /// Returns one step that waits for all of `after`, which keeps the number of edges linear.
    pub fn barrier(&mut self, action: Action, mut after: Vec<StepId>) -> Option<StepId> {
        after.sort_unstable();
        after.dedup();
        if after.len() < 2 {
            return after.pop();
        }
        // A cached barrier may have been undone, and its id reused by another step.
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
        self.barrier(Action::Await { role: Some(self.input.roles[role].name.clone()) }, steps)
    }

    /// Adds a member's next step, unless a bound forbids it.
    pub fn add_operation(
        &mut self,
        member: usize,
        operation: Operation,
        after: &[StepId],
    ) -> Attempt<StepId> {
        let (it, step) = (&self.input.members[member], self.steps.len());
        let MemberState { phase, last, is_changing, in_handover, .. } = self.states[member];
        let (operation, mut others) = self.adapt_to_promotion(member, operation)?;
        others.extend(self.wait_for_turn(member, &operation)?);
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
            let is_restart = is_changing || in_handover;
            self.count(step, Event { member, measure, sign, is_restart })?;
        }
        self.edit_state(member, |state| state.follow(step, &operation));
        let backs_up = operation == Operation::Stop && self.awaits_backup(member);
        let action = Action::Instance { id: it.placement.id.clone(), operation };
        self.step(action, after.iter().copied().chain(last).chain(others));
        self.steps[step].reason = if is_changing { Reason::Change } else { it.reason };
        self.previous[step] = last;
        if backs_up {
            self.add_operation(member, Operation::Backup, &[])?;
        }
        Ok(step)
    }

    fn count(&mut self, step: StepId, event: Event) -> Attempt {
        for counter in self.bounds.record(self.input, step, event) {
            match self.bounds.counters[counter].rule.clone() {
                Rule::Availability(_) => {
                    self.accept_downtime(self.input.members[event.member].role)?
                }
                rule => self.search.try_waive(rule)?,
            }
        }
        Ok(())
    }

    /// Records downtime for a role, or blocks the move if that downtime is not allowed.
    pub fn accept_downtime(&mut self, role: usize) -> Attempt {
        self.search.try_waive(Rule::Availability(self.input.roles[role].name.clone()))?;
        self.update_progress(role, |progress| progress.has_downtime = true);
        Ok(())
    }

    /// Returns the longest prefix of `members` that can change a count within the bounds. The first
    /// member is always included, so that a blocked move records which bound it breaks.
    pub fn within_bounds(
        &mut self,
        members: Vec<usize>,
        measure: Measure,
        sign: i64,
        is_restart: bool,
    ) -> Vec<usize> {
        let checkpoint = self.bounds.checkpoint();
        let mut admitted = Vec::new();
        for member in members {
            let exists = self.states[member].phase != Phase::Planned;
            let is_counted = !(measure == Measure::Instances && sign > 0 && exists);
            let event = Event { member, measure, sign, is_restart };
            let fits = !is_counted || self.bounds.record(self.input, 0, event).is_empty();
            if fits || admitted.is_empty() {
                admitted.push(member);
            }
            if !fits {
                break;
            }
        }
        self.bounds.undo(checkpoint);
        admitted
    }
}
