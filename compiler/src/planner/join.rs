//! Joining: create, configure, start, ready. A member that an earlier plan left part way joins from
//! where it is. Replacements join in waves, each of which waits for the one before.

use std::collections::BTreeMap;
use std::time::Duration;

use super::cast::{Cast, Quotas};
use super::draft::{Attempt, Blocked, Draft};
use super::search::Liberty;
use super::track::Task;
use crate::constraint::Measure;
use crate::plan::{Operation, Reason, StepId};
use crate::system::Phase;

/// How far a role's rollout has come.
#[derive(Clone, Default)]
pub(super) struct Pace {
    /// How many more must be ready before the rest may start.
    canaries: usize,
    /// How many more replacements `max_in_flight` lets be created while none of the old is destroyed.
    /// Below zero, each takes the lane that one of those destroys has freed.
    room: isize,
    /// After this step, the latest wave is ready.
    gate: Option<StepId>,
    pub has_surged: bool,
}

impl Pace {
    pub fn new(cast: &Cast, role: usize) -> Self {
        let Quotas { canaries, in_flight, .. } = cast.quotas(role);
        let stayers = cast.members[cast.roles[role].staying.clone()].iter();
        let flying = stayers.filter(|it| it.partner.is_some() && it.before.is_some()).count();
        Self { canaries, room: in_flight as isize - flying as isize, gate: None, has_surged: false }
    }
}

impl Draft<'_> {
    /// Members of a cycle that name each other before they are ready cannot wait for a canary.
    fn is_paced(&self, role: usize) -> bool {
        let it = &self.cast.roles[role];
        it.rolls && !it.takes_turns && !self.early.start_together.contains(&role)
    }

    /// Whether creating a member counts against `max_in_flight`.
    fn takes_lane(&self, member: usize) -> bool {
        let it = &self.cast.members[member];
        self.is_paced(it.role) && it.partner.is_some() && self.track(member).phase == Phase::Planned
    }

    /// The members that are to start next.
    pub fn next_to_start(&mut self, role: usize, liberty: Liberty) -> Vec<usize> {
        let cast = self.cast;
        let Some((wanted, _)) = &cast.roles[role].wanted else { return Vec::new() };
        let is_baked = wanted.build.method.is_baked();
        // Starting on a list that is still growing would cost a restart.
        let is_unsettled = |(name, link): (_, &crate::blueprint::Link)| {
            let exporter = cast.role_at[name];
            (!link.weak || is_baked)
                && !cast.graph.starting.joins(role, exporter)
                && !self.has_joined(exporter)
        };
        let waits = liberty != Liberty::Premature;
        if (is_baked || waits && wanted.build.restarts_on_change())
            && wanted.wiring.imports.iter().any(is_unsettled)
        {
            return Vec::new();
        }

        if cast.roles[role].takes_turns {
            return self.admitted(self.next_in_turn(role), Measure::Instances, 1, false);
        }
        let (pace, in_flight) = (&self.progress(role).pace, cast.quotas(role).in_flight);
        let is_paced = self.is_paced(role);
        let most = if is_paced && pace.canaries > 0 { pace.canaries } else { usize::MAX };
        let mut lanes = pace.room + self.freed(role).len() as isize;
        let mut wave = Vec::new();
        for &member in self.due(role, Task::Start).iter().take(most) {
            let is_replacement = cast.members[member].partner.is_some();
            let takes_lane = self.takes_lane(member);
            lanes -= isize::from(takes_lane);
            if (is_paced && is_replacement && wave.len() == in_flight)
                || (takes_lane && lanes < 0 && liberty != Liberty::Surge)
                || (!is_replacement && self.terms.grows_last && liberty != Liberty::Premature)
            {
                break;
            }
            wave.push(member);
        }
        self.limit_handovers(role, &mut wave);
        self.admitted(wave, Measure::Instances, 1, false)
    }

    pub fn create(&mut self, member: usize, gate: Option<StepId>) -> Attempt {
        let it = &self.cast.members[member];
        let mut after = self.network_of(&it.placement.site);
        after.extend(self.opened[it.role].into_iter().chain(gate));
        if self.takes_lane(member) {
            let room = self.progress(it.role).pace.room - 1;
            let lane = (room < 0).then(|| self.freed(it.role).get((-room - 1) as usize).copied());
            after.extend(lane.flatten());
            self.advance(it.role, |progress| {
                progress.pace.room = room;
                progress.pace.has_surged |= lane == Some(None);
            });
        }
        for &holder in &it.holders {
            after.push(self.track(holder).vacated.ok_or(Blocked)?);
        }
        match it.origin {
            Some(origin) => self.promote(member, origin, after),
            None => self.operate(member, Operation::Create, &after).map(drop),
        }
    }

    pub fn start(&mut self, role: usize, members: &[usize]) -> Attempt {
        let (_, wiring) = self.cast.roles[role].wanted.as_ref().ok_or(Blocked)?;
        if self.is_paced(role) && !self.due(role, Task::Check).is_empty() {
            return Err(Blocked);
        }
        let cast = self.cast;
        let is_new = |member: usize| !cast.members[member].has_served();
        let owes = cast.model.owes_migration(cast.target, cast.roles[role].name)
            && self.progress(role).migration.is_none();
        let runner = members.iter().copied().find(|&it| owes && is_new(it));
        let awaited = match members.iter().any(|&it| is_new(it)) {
            true => self.awaited_migrations(role),
            false => Some(Vec::new()),
        };
        // Of two roles that wait for each other's migration, the first runs its own and starts later.
        let members = match &awaited {
            Some(_) => members,
            None => &[runner.ok_or(Blocked)?],
        };
        let gate = self.progress(role).pace.gate;
        // Nothing goes down for a member that cannot start yet.
        let can_start =
            self.await_all(role, awaited.iter().flatten().copied().chain(gate).collect());
        self.vacate(role, members, wiring, can_start)?;
        let mut cohorts: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &member in members {
            if cast.roles[role].takes_turns && cast.members[member].reason == Reason::Join {
                self.change(member, |track| track.is_late = true);
            }
            let cohort = (self.cast.members[member].kind, self.track(member).is_late);
            cohorts.entry(cohort).or_default().push(member);
            match self.track(member).phase {
                Phase::Planned | Phase::Creating => self.create(member, gate)?,
                Phase::Started | Phase::Draining | Phase::Stopping => self.halt(member, &[])?,
                _ => {}
            }
        }
        for cohort in cohorts.into_values() {
            let mut inputs = self.inputs(cohort[0], wiring)?;
            // A configure may start the service.
            inputs.after.extend(self.progress(role).migration);
            inputs.after.extend(awaited.iter().flatten());
            for member in cohort {
                if !(self.has_just_migrated(member) && self.has_data(member, &inputs)) {
                    self.configure(member, &inputs, gate)?;
                }
                if owes && is_new(member) && self.progress(role).migration.is_none() {
                    let step = self.operate(member, Operation::Migrate, &[])?;
                    self.advance(role, |progress| progress.migration = Some(step));
                    inputs.after.push(step);
                }
                if let Some(awaited) = &awaited {
                    self.operate(member, Operation::Start, awaited)?;
                }
            }
        }
        Ok(())
    }

    /// The migrations of other roles that a role's new members wait for, once all are in the draft.
    fn awaited_migrations(&self, role: usize) -> Option<Vec<StepId>> {
        let others = self.cast.awaited_migrations.get(self.cast.roles[role].name);
        let migration = |role| self.progress(self.cast.role_at[role]).migration;
        others.into_iter().flatten().map(migration).collect()
    }

    fn has_just_migrated(&self, member: usize) -> bool {
        let migration = self.progress(self.cast.members[member].role).migration;
        migration.is_some() && self.track(member).last == migration
    }

    pub fn check(&mut self, role: usize, members: &[usize]) -> Attempt {
        let cast = self.cast;
        let are_late = members.iter().all(|&member| self.track(member).is_late);
        let together = if are_late { None } else { self.all_started(role)? };
        // A failed member that comes back with new data, or its replacement, is the canary of that data.
        let has_failed = |&member: &usize| {
            let mut both = cast.members[member].partner.into_iter().chain([member]);
            both.any(|it| cast.members[it].has_failed())
        };
        let is_trial = self.progress(role).trial.is_none()
            && cast.quotas(role).canaries > 0
            && members.iter().any(has_failed)
            && cast.has_old_wiring(role);
        let mut ready = Vec::new();
        for &member in members {
            let is_promoted = cast.members[member].origin.is_some();
            let watch = match is_trial && has_failed(&member) {
                _ if is_promoted => Duration::ZERO,
                true => cast.canary_watch(role),
                false => self.replacement_watch(role),
            };
            ready.push(self.operate(member, Operation::Ready { watch }, together.as_slice())?);
            if self.track(member).is_swapping {
                self.change(member, |track| track.is_swapping = false);
                self.advance(role, |progress| progress.restarting -= 1);
            }
            self.move_public_address(member)?;
            if is_promoted {
                self.repoint(member)?;
            }
        }
        if is_trial {
            let trial = self.await_all(role, ready.clone());
            self.advance(role, |progress| progress.trial = trial);
        }
        if self.is_paced(role) && !self.has_joined(role) {
            ready.extend(self.progress(role).pace.gate);
            let gate = self.await_all(role, ready);
            self.advance(role, |progress| {
                let pace = &mut progress.pace;
                (pace.gate, pace.canaries) = (gate, pace.canaries.saturating_sub(members.len()));
            });
        }
        Ok(())
    }

    /// How long the next member to join must stay healthy.
    fn replacement_watch(&mut self, role: usize) -> Duration {
        let it = &self.cast.roles[role];
        let Some((wanted, _)) = it.wanted.as_ref().filter(|_| it.rolls) else {
            return Duration::ZERO;
        };
        let is_canary = self.progress(role).replacements_checked < self.cast.quotas(role).canaries;
        if !is_canary {
            return wanted.rollout.watch.unwrap_or_default();
        }
        self.advance(role, |progress| progress.replacements_checked += 1);
        self.cast.canary_watch(role)
    }

    /// Where a cycle starts cold, a ready check may need all the others to be running. If pressed,
    /// it waits only for those that it names.
    fn all_started(&mut self, role: usize) -> Attempt<Option<StepId>> {
        if !self.early.start_together.contains(&role) {
            return Ok(None);
        }
        let (cast, mut started) = (self.cast, Vec::new());
        let cycle = cast.graph.starting.around(role);
        let is_awaited = |&&mate: &&usize| match self.terms.is_pressed {
            true => self.early.names_cold.contains(&(role, mate)),
            false => self.early.start_together.contains(&mate),
        };
        for &mate in cycle.iter().filter(is_awaited) {
            if !self.due(mate, Task::Start).is_empty() {
                return Err(Blocked);
            }
            started
                .extend(cast.roles[mate].staying.clone().filter_map(|it| self.track(it).started));
        }
        Ok(self.await_all(cycle[0], started))
    }
}
