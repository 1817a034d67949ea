//! Gives new data to ready members. Members that can reload get it all at once. The others are
//! withdrawn and restarted in waves.

use std::collections::BTreeMap;
use std::time::Duration;

use super::data::NewData;
use super::draft::{Attempt, Blocked, Draft};
use super::leave::Cause;
use super::member_state::Task;
use crate::constraint::Measure;
use crate::name::Digest;
use crate::plan::{Operation, StepId};
use crate::system::Phase;

/// Restarting a role of n members reconfigures its importers n + 1 times, so the plan for a chain
/// of such roles grows exponentially. These constants limit the recursion and its memory.
const MAX_CASCADE_DEPTH: usize = 12;
const MAX_CASCADE_STEPS: usize = 2_000_000;

/// Members of one kind that have the same configuration, and get new data in the same way.
struct Batch<'a> {
    members: &'a [usize],
    role_config: &'a Digest,
    is_confirmed: bool,
    restarts: bool,
}

impl Draft<'_> {
    /// Returns the members that lack their final data, or none if that data cannot be built yet.
    pub fn next_to_refresh(&self, role: usize) -> Vec<usize> {
        let wanted = self.input.roles[role].wanted.iter();
        let mut imports = wanted.flat_map(|(wanted, _)| wanted.role_config.imports.keys());
        let have_joined = imports.all(|name| self.has_joined(self.input.role_at[name]));
        if !have_joined || self.awaits_secrets(role) {
            return Vec::new();
        }
        self.due(role, Task::Refresh).iter().copied().collect()
    }

    /// Gives the current lists to members of one role, and returns their ready checks.
    pub fn update(&mut self, role: usize, members: &[usize]) -> Attempt<Vec<StepId>> {
        let mut batches: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &member in members {
            let state = self.state(member);
            let role_config = state.data.as_ref().ok_or(Blocked)?.role_config.clone();
            // Members that may already be broken sort first, so new data is tried on them.
            let batch = (!state.is_unconfirmed, self.input.members[member].kind, role_config);
            batches.entry(batch).or_default().push(member);
        }
        let mut checks = Vec::new();
        for ((is_confirmed, _, role_config), mut batch) in batches {
            let new_data = self.best_data(batch[0], &role_config)?;
            batch.retain(|&member| !self.has_data(member, &new_data));
            let parts: (Vec<_>, Vec<_>) =
                batch.iter().partition(|&&it| self.restarts_for(it, &new_data));
            // Reloads come first, because a restart can publish lists that are newer than this data.
            for (batch, restarts) in [(parts.1, false), (parts.0, true)] {
                let batch =
                    Batch { members: &batch, role_config: &role_config, is_confirmed, restarts };
                checks.extend(self.update_batch(role, batch, &new_data)?);
            }
        }
        Ok(checks)
    }

    fn update_batch(
        &mut self,
        role: usize,
        batch: Batch,
        new_data: &NewData,
    ) -> Attempt<Vec<StepId>> {
        let Batch { members: batch, role_config, is_confirmed, restarts } = batch;
        let Some(&first) = batch.first() else { return Ok(Vec::new()) };
        let mut checks = Vec::new();
        // New lists alone need no canaries, because they test nothing that changed in the spec.
        let is_requested =
            self.input.target.restarts.contains(&self.input.members[first].placement.id);
        let config_changes = self.config_changes(first, new_data)
            || (is_requested && self.state(first).awaits_restart)
            || self.state(first).awaits_rerun;
        let has_had_canaries = self.progress(role).canary_gate.is_some();
        let canaries = match (is_confirmed, self.input.sizes(role).canaries) {
            _ if has_had_canaries || !self.input.members[first].stays => 0,
            (false, 1..) => batch.len(),
            (_, canaries) if config_changes => canaries.min(batch.len()),
            _ => 0,
        };
        let apply = if restarts { Self::restart } else { Self::reload };
        let (canaries, rest) = batch.split_at(canaries);
        let accepted = self.secrets_accepted(role, role_config, &new_data.data.role_config);
        if !canaries.is_empty() {
            // An unconfirmed member may be a canary whose watch was interrupted.
            let is_canary_run = config_changes || self.input.has_old_config(role);
            let watch = if is_canary_run { self.input.canary_watch(role) } else { Duration::ZERO };
            let passed = apply(self, role, canaries, new_data, accepted, watch)?;
            let canary_gate = self.await_all(role, passed.clone());
            self.update_progress(role, |progress| progress.canary_gate = canary_gate);
            checks.extend(passed);
        }
        let canary_gate = self.progress(role).canary_gate.filter(|_| config_changes);
        let gate = self.await_all(role, canary_gate.into_iter().chain(accepted).collect());
        if !rest.is_empty() {
            checks.extend(apply(self, role, rest, new_data, gate, Duration::ZERO)?);
        }
        Ok(checks)
    }

    /// A staying member gets the target's configuration as soon as its imports can be satisfied. A
    /// leaving member keeps its current configuration.
    fn best_data(&mut self, member: usize, current: &Digest) -> Attempt<NewData> {
        let it = &self.input.members[member];
        let wanted = self.input.roles[it.role].wanted.as_ref().filter(|_| it.stays);
        let Some((_, wanted)) = wanted.filter(|wanted| wanted.1 != *current) else {
            return self.new_data(member, current);
        };
        let downtime_ok = std::mem::replace(&mut self.search.downtime_ok, false);
        let without_downtime = self.attempt(|draft| draft.new_data(member, wanted));
        let without_downtime =
            without_downtime.or_else(|_| self.attempt(|draft| draft.new_data(member, current)));
        self.search.downtime_ok = downtime_ok;
        without_downtime.or_else(|_| self.new_data(member, wanted))
    }

    fn reload(
        &mut self,
        role: usize,
        members: &[usize],
        new_data: &NewData,
        gate: Option<StepId>,
        watch: Duration,
    ) -> Attempt<Vec<StepId>> {
        let mut checks = Vec::new();
        for &member in members {
            self.set_changing(member, true);
            let was_unconfirmed = self.state(member).is_unconfirmed
                && self.input.roles[role].unconfirmed.binary_search(&member).is_ok();
            self.configure(member, new_data, gate)?;
            let check = self.add_operation(member, Operation::Ready { watch }, &[])?;
            if was_unconfirmed {
                self.edit_state(member, |state| state.awaited = Some(check));
            }
            checks.push(check);
            self.set_changing(member, false);
        }
        Ok(checks)
    }

    fn restart(
        &mut self,
        role: usize,
        mut members: &[usize],
        new_data: &NewData,
        gate: Option<StepId>,
        watch: Duration,
    ) -> Attempt<Vec<StepId>> {
        let is_nested = self.search.depth > 0;
        if self.search.depth > MAX_CASCADE_DEPTH
            || (is_nested && self.steps.len() > MAX_CASCADE_STEPS)
        {
            self.search.cascade = Some(self.input.roles[role].name.clone());
            return Err(Blocked);
        }
        let size = self.input.sizes(role).unavailable.max(1);
        // No member is stopped until the data that it needs to start again is available.
        let mut gate = self.await_all(role, new_data.after.iter().copied().chain(gate).collect());
        let mut checks = Vec::new();
        let covering = self.search.covering.take_if(|it| self.input.members[*it].role == role);
        covering.into_iter().for_each(|it| self.edit_state(it, |state| state.is_withdrawn = false));
        while !members.is_empty() {
            let wave = members.iter().copied().take(size).collect();
            let wave = self.within_bounds(wave, Measure::Ready, -1, true);
            members = &members[wave.len()..];
            let after: Vec<_> =
                self.withdraw_for_restart(role, &wave, gate)?.into_iter().chain(gate).collect();
            for &member in &wave {
                self.set_changing(member, true);
                self.add_operation(member, Operation::Drain, &after)?;
                self.add_operation(member, Operation::Stop, &[])?;
                self.configure(member, new_data, None)?;
                self.add_operation(member, Operation::Start, &[])?;
            }
            let first = checks.len();
            for &member in &wave {
                checks.push(self.add_operation(member, Operation::Ready { watch }, &[])?);
                self.set_changing(member, false);
                self.edit_state(member, |state| state.is_withdrawn = false);
            }
            self.update_progress(role, |progress| progress.restarting -= wave.len());
            gate = self.await_all(role, checks[first..].to_vec());
        }
        self.withdraw(role, covering.as_slice(), None);
        Ok(checks)
    }

    /// Withdraws `wave`, and returns the step by which the importers have confirmed their lists.
    pub fn withdraw_for_restart(
        &mut self,
        role: usize,
        wave: &[usize],
        gate: Option<StepId>,
    ) -> Attempt<Option<StepId>> {
        let it = &self.input.roles[role];
        let ready =
            [Task::Refresh, Task::Serve, Task::Drain].map(|task| self.due(role, task).len());
        let is_last = ready.iter().sum::<usize>() == wave.len();
        self.update_progress(role, |progress| {
            progress.restarting += wave.len();
            match it.staying.contains(&wave[0]) {
                true => progress.remaining_drained = true,
                false => progress.leaving_drained = true,
            }
        });
        // The last member stays listed, because most load balancers reject an empty list.
        if is_last {
            let has_no_uptime = it.min_ready == 0 && it.staying.len() == 1;
            if !has_no_uptime && !self.input.graph.imports_of(role).is_empty() {
                self.accept_downtime(role)?;
            }
            return Ok(self.importers_checked(role));
        }
        self.withdraw(role, wave, gate);
        self.search.depth += 1;
        let confirmed = self.remove_from_importers(role, wave, Cause::Restart);
        self.search.depth -= 1;
        confirmed
    }

    /// Returns a barrier after the importers' checks so far, which fail once the role is down.
    fn importers_checked(&mut self, role: usize) -> Option<StepId> {
        let (input, mut checks) = (self.input, Vec::new());
        for edge in input.graph.imports_of(role).iter().filter(|it| it.importer != role) {
            let states = input.roles[edge.importer].members().map(|it| self.state(it));
            checks.extend(states.filter(|it| it.phase == Phase::Ready).filter_map(|it| it.last));
        }
        self.await_all(role, checks)
    }

    fn set_changing(&mut self, member: usize, is_changing: bool) {
        self.edit_state(member, |state| {
            (state.is_changing, state.has_changed) = (is_changing, true)
        });
    }
}
