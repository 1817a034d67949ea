//! The moves that bring a member up: create, configure, start and ready check. A member that an
//! earlier plan left unfinished continues from its phase. Replacements join in successive waves.

use std::collections::BTreeMap;
use std::time::Duration;

use super::draft::{Attempt, Blocked, Draft};
use super::input::{PlannerInput, RolloutSizes};
use super::jobs::Awaited;
use super::member_state::Task;
use super::search::Relaxation;
use crate::constraint::Measure;
use crate::plan::{Operation, Reason, StepId};
use crate::system::Phase;

#[derive(Clone, Default)]
pub(super) struct RolloutState {
    /// How many more canaries must be ready before the other members may start.
    canaries: usize,
    /// How many more replacements `max_in_flight` allows before any old member is destroyed. Once
    /// this is negative, each replacement waits for the destroy step that frees its slot.
    free_slots: isize,
    /// The step by which the latest wave is ready.
    gate: Option<StepId>,
    pub has_surged: bool,
}

impl RolloutState {
    pub fn new(input: &PlannerInput, role: usize) -> Self {
        let RolloutSizes { canaries, in_flight, .. } = input.sizes(role);
        let remaining = input.members[input.roles[role].staying.clone()].iter();
        let existing = remaining.filter(|it| it.partner.is_some() && it.before.is_some()).count();
        let free_slots = in_flight as isize - existing as isize;
        Self { canaries, free_slots, ..Self::default() }
    }
}

impl Draft<'_> {
    /// Roles in a cycle that starts cold must all start together, so they cannot wait for a canary.
    fn rolls_in_waves(&self, role: usize) -> bool {
        let it = &self.input.roles[role];
        it.is_rolling && !it.one_at_a_time && !self.early.start_together.contains(&role)
    }

    /// Whether creating a member counts against `max_in_flight`.
    fn takes_slot(&self, member: usize) -> bool {
        let it = &self.input.members[member];
        self.rolls_in_waves(it.role)
            && it.partner.is_some()
            && self.state(member).phase == Phase::Planned
    }

    pub fn next_to_start(&mut self, role: usize, relaxation: Relaxation) -> Vec<usize> {
        let input = self.input;
        let Some((wanted, _)) = &input.roles[role].wanted else { return Vec::new() };
        let is_immutable = wanted.build.method.is_immutable();
        // Starting on a list that is still growing would cost a restart.
        let is_growing = |(name, link): (_, &crate::blueprint::Link)| {
            let exporter = input.role_at[name];
            (!link.weak || is_immutable)
                && !input.graph.starting.joins(role, exporter)
                && !self.has_joined(exporter)
        };
        let waits = relaxation != Relaxation::StartEarly;
        if (is_immutable || waits && wanted.restarts_for_lists())
            && wanted.role_config.imports.iter().any(is_growing)
        {
            return Vec::new();
        }

        if input.roles[role].one_at_a_time {
            let members = self.next_stable_members(role);
            return self.within_bounds(members, Measure::Instances, 1, false);
        }
        let (rollout, in_flight) = (&self.progress(role).rollout, input.sizes(role).in_flight);
        let rolls_in_waves = self.rolls_in_waves(role);
        let most =
            if rolls_in_waves && rollout.canaries > 0 { rollout.canaries } else { usize::MAX };
        let mut slots = rollout.free_slots + self.freed(role).len() as isize;
        let mut wave = Vec::new();
        for &member in self.due(role, Task::Start).iter().take(most) {
            let is_replacement = input.members[member].partner.is_some();
            let takes_slot = self.takes_slot(member);
            slots -= isize::from(takes_slot);
            if (rolls_in_waves && is_replacement && wave.len() == in_flight)
                || (takes_slot && slots < 0 && relaxation != Relaxation::Surge)
                || (!is_replacement && self.search.grows_last && waits)
            {
                break;
            }
            wave.push(member);
        }
        self.limit_handovers(role, &mut wave);
        self.within_bounds(wave, Measure::Instances, 1, false)
    }

    pub fn create(&mut self, member: usize, gate: Option<StepId>) -> Attempt {
        let it = &self.input.members[member];
        let mut after = Vec::from_iter(self.networks.get(&it.placement.site).copied());
        after.extend(self.widened[it.role].into_iter().chain(gate));
        if self.takes_slot(member) {
            let free_slots = self.progress(it.role).rollout.free_slots - 1;
            let slot = (free_slots < 0)
                .then(|| self.freed(it.role).get((-free_slots - 1) as usize).copied());
            after.extend(slot.flatten());
            self.update_progress(it.role, |progress| {
                progress.rollout.free_slots = free_slots;
                progress.rollout.has_surged |= slot == Some(None);
            });
        }
        for &holder in &it.holders {
            after.push(self.state(holder).volumes_freed.ok_or(Blocked)?);
        }
        match it.promoted_from {
            Some(replica) => self.promote(member, replica, after),
            None => self.add_operation(member, Operation::Create, &after).map(drop),
        }
    }

    pub fn start(&mut self, role: usize, members: &[usize]) -> Attempt {
        let (_, role_config) = self.input.roles[role].wanted.as_ref().ok_or(Blocked)?;
        if self.rolls_in_waves(role) && !self.due(role, Task::Check).is_empty() {
            return Err(Blocked);
        }
        let input = self.input;
        let is_new = |member: usize| !input.members[member].has_served();
        let needs_migration = input.model.needs_migration(input.target, input.roles[role].name)
            && self.progress(role).migration.is_none();
        let has_new = members.iter().any(|&it| is_new(it));
        let runs_first = has_new && (needs_migration || self.has_unplanned_jobs(role));
        let runner = members.iter().copied().find(|&it| runs_first && is_new(it));
        let Awaited { first: mut awaited_first, start: awaited } = match has_new {
            true => self.awaited_jobs(role)?,
            false => Awaited { first: Vec::new(), start: Some(Vec::new()) },
        };
        let migrations = if has_new { self.awaited_migrations(role) } else { Some(Vec::new()) };
        let awaited = awaited.zip(migrations).map(|(jobs, migrations)| [jobs, migrations].concat());
        // If two roles wait for each other's migration or job, the first runs its own and starts later.
        let members = match &awaited {
            Some(_) => members,
            None => &[runner.ok_or(Blocked)?],
        };
        let gate = self.progress(role).rollout.gate;
        // No old member may be stopped until its replacement is able to start.
        let can_start =
            self.await_all(role, awaited.iter().flatten().copied().chain(gate).collect());
        self.free_volumes(role, members, role_config, can_start)?;
        if runs_first {
            awaited_first.extend(self.awaited_backups(Some(role))?);
        }
        let mut batches: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &member in members {
            if input.roles[role].one_at_a_time && input.members[member].reason == Reason::Join {
                self.edit_state(member, |state| state.is_late = true);
            }
            let batch = (self.input.members[member].kind, self.state(member).is_late);
            batches.entry(batch).or_default().push(member);
            match self.state(member).phase {
                Phase::Planned | Phase::Creating => self.create(member, gate)?,
                Phase::Started | Phase::Draining | Phase::Stopping => {
                    self.stop_member(member, &[])?
                }
                Phase::Configuring if self.awaits_backup(member) => {
                    self.stop_member(member, &[])?
                }
                _ => {}
            }
        }
        for batch in batches.into_values() {
            let mut new_data = self.new_data(batch[0], role_config)?;
            // Configuring may start the service, so it must wait for the migrations too.
            new_data.after.extend(self.progress(role).last_job_or_migration());
            new_data.after.extend(awaited.iter().flatten().chain(&awaited_first));
            for member in batch {
                if !(self.has_just_migrated(member) && self.has_data(member, &new_data)) {
                    self.configure(member, &new_data, gate)?;
                }
                if needs_migration && is_new(member) && self.progress(role).migration.is_none() {
                    let step = self.add_operation(member, Operation::Migrate, &[])?;
                    self.update_progress(role, |progress| progress.migration = Some(step));
                    new_data.after.push(step);
                }
                if is_new(member) {
                    new_data.after.extend(self.run_jobs(member, &[])?);
                }
                if let Some(awaited) = &awaited {
                    self.add_operation(member, Operation::Start, awaited)?;
                }
            }
        }
        Ok(())
    }

    /// Returns other roles' migrations that new members wait for, or `None` until all are planned.
    fn awaited_migrations(&self, role: usize) -> Option<Vec<StepId>> {
        let others = self.input.awaited_migrations.get(self.input.roles[role].name);
        let migration = |role| self.progress(self.input.role_at[role]).migration;
        others.into_iter().flatten().map(migration).collect()
    }

    fn has_just_migrated(&self, member: usize) -> bool {
        let migration = self.progress(self.input.members[member].role).last_job_or_migration();
        migration.is_some() && self.state(member).last == migration
    }

    pub fn check(&mut self, role: usize, members: &[usize]) -> Attempt {
        let input = self.input;
        let are_late = members.iter().all(|&member| self.state(member).is_late);
        let together = if are_late { None } else { self.all_started(role)? };
        // A failed member that returns with new data, or its replacement, is that data's canary.
        let has_failed = |&member: &usize| {
            let mut both = input.members[member].partner.into_iter().chain([member]);
            both.any(|it| input.members[it].has_failed())
        };
        let is_canary_run = self.progress(role).canary_gate.is_none()
            && input.sizes(role).canaries > 0
            && members.iter().any(has_failed)
            && input.has_old_config(role);
        let mut ready = Vec::new();
        for &member in members {
            let is_promoted = input.members[member].promoted_from.is_some();
            let watch = match is_canary_run && has_failed(&member) {
                _ if is_promoted => Duration::ZERO,
                true => input.canary_watch(role),
                false => self.replacement_watch(role),
            };
            let check = Operation::Ready { watch };
            ready.push(self.add_operation(member, check, together.as_slice())?);
            if self.state(member).in_handover {
                self.edit_state(member, |state| state.in_handover = false);
                self.update_progress(role, |progress| progress.restarting -= 1);
            }
            self.move_public_address(member)?;
            if is_promoted {
                self.switch_importers(member)?;
            }
        }
        if is_canary_run {
            let canary_gate = self.await_all(role, ready.clone());
            self.update_progress(role, |progress| progress.canary_gate = canary_gate);
        }
        if self.rolls_in_waves(role) && !self.has_joined(role) {
            ready.extend(self.progress(role).rollout.gate);
            let gate = self.await_all(role, ready);
            self.update_progress(role, |progress| {
                let rollout = &mut progress.rollout;
                (rollout.gate, rollout.canaries) =
                    (gate, rollout.canaries.saturating_sub(members.len()));
            });
        }
        Ok(())
    }

    /// How long the next member to join must stay healthy.
    fn replacement_watch(&mut self, role: usize) -> Duration {
        let it = &self.input.roles[role];
        let Some((wanted, _)) = it.wanted.as_ref().filter(|_| it.is_rolling) else {
            return Duration::ZERO;
        };
        let is_canary = self.progress(role).replacements_checked < self.input.sizes(role).canaries;
        if !is_canary {
            return wanted.rollout.watch.unwrap_or_default();
        }
        self.update_progress(role, |progress| progress.replacements_checked += 1);
        self.input.canary_watch(role)
    }

    /// When a cycle starts cold, a ready check may need all of the cycle's members to be running.
    /// Returns the step by which they are. A relaxed move waits only for the roles that it imports.
    fn all_started(&mut self, role: usize) -> Attempt<Option<StepId>> {
        if !self.early.start_together.contains(&role) {
            return Ok(None);
        }
        let (input, mut started) = (self.input, Vec::new());
        let cycle = input.graph.starting.around(role);
        let is_awaited = |&&peer: &&usize| match self.search.is_relaxed {
            true => self.early.names_cold.contains(&(role, peer)),
            false => self.early.start_together.contains(&peer),
        };
        for &peer in cycle.iter().filter(is_awaited) {
            if !self.due(peer, Task::Start).is_empty() {
                return Err(Blocked);
            }
            started
                .extend(input.roles[peer].staying.clone().filter_map(|it| self.state(it).started));
        }
        Ok(self.await_all(cycle[0], started))
    }
}
