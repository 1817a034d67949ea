//! Giving new data to members that serve: at once where they reload, and otherwise by a leave and a
//! join in place, a few at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use super::draft::{Attempt, Blocked, Draft};
use super::inputs::Inputs;
use super::leave::Occasion;
use super::track::Task;
use crate::constraint::Measure;
use crate::name::Digest;
use crate::plan::{Operation, StepId};
use crate::system::Phase;

/// A role of n members that restarts reconfigures its importers n + 1 times, so a chain of such
/// roles grows exponentially. These bound the recursion and the memory that it can take.
const DEEPEST_CASCADE: usize = 12;
const MOST_CASCADE_STEPS: usize = 2_000_000;

impl Draft<'_> {
    /// The members that lack their final data, if it can be made by now.
    pub fn next_to_refresh(&self, role: usize) -> Vec<usize> {
        let wanted = self.cast.roles[role].wanted.iter();
        let mut imports = wanted.flat_map(|(wanted, _)| wanted.wiring.imports.keys());
        let have_joined = imports.all(|name| self.has_joined(self.cast.role_at[name]));
        if !have_joined || self.awaits_secrets(role) {
            return Vec::new();
        }
        self.due(role, Task::Refresh).iter().copied().collect()
    }

    /// Gives members of one role the current lists, and returns the checks that confirm them.
    pub fn update(&mut self, role: usize, members: &[usize]) -> Attempt<Vec<StepId>> {
        let mut cohorts: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &member in members {
            let track = self.track(member);
            let wiring = track.data.as_ref().ok_or(Blocked)?.wiring.clone();
            // What may be broken already is the one to try new data on.
            let cohort = (!track.is_in_doubt, self.cast.members[member].kind, wiring);
            cohorts.entry(cohort).or_default().push(member);
        }
        let mut checks = Vec::new();
        for ((is_sound, _, wiring), mut cohort) in cohorts {
            let inputs = self.best_inputs(cohort[0], &wiring)?;
            cohort.retain(|&member| !self.has_data(member, &inputs));
            let Some(&first) = cohort.first() else { continue };
            // New lists alone are no trial of anything that the spec has changed.
            let is_rewired = self.is_rewired(first, &inputs);
            let canaries = match (is_sound, self.cast.quotas(role).canaries) {
                _ if self.progress(role).trial.is_some() || !self.cast.members[first].stays => 0,
                (false, 1..) => cohort.len(),
                (_, canaries) if is_rewired => canaries.min(cohort.len()),
                _ => 0,
            };
            let restarts = self.cast.members[first].build.restarts_on_change();
            let give = if restarts { Self::restart } else { Self::reload };
            let (canaries, rest) = cohort.split_at(canaries);
            let accepted = self.secrets_accepted(role, &wiring, &inputs.data.wiring);
            if !canaries.is_empty() {
                // A member that is in doubt may be a canary whose watch was cut short.
                let is_trial = is_rewired || self.cast.has_old_wiring(role);
                let watch = if is_trial { self.cast.canary_watch(role) } else { Duration::ZERO };
                let passed = give(self, role, canaries, &inputs, accepted, watch)?;
                let trial = self.await_all(role, passed.clone());
                self.advance(role, |progress| progress.trial = trial);
                checks.extend(passed);
            }
            let trial = self.progress(role).trial.filter(|_| is_rewired);
            let gate = self.await_all(role, trial.into_iter().chain(accepted).collect());
            if !rest.is_empty() {
                checks.extend(give(self, role, rest, &inputs, gate, Duration::ZERO)?);
            }
        }
        Ok(checks)
    }

    /// A member that stays takes the target's wiring as soon as that can be filled. One that leaves
    /// keeps the wiring that it has.
    fn best_inputs(&mut self, member: usize, current: &Digest) -> Attempt<Inputs> {
        let it = &self.cast.members[member];
        let wanted = self.cast.roles[it.role].wanted.as_ref().filter(|_| it.stays);
        let Some((_, wanted)) = wanted.filter(|wanted| wanted.1 != *current) else {
            return self.inputs(member, current);
        };
        let concedes = std::mem::replace(&mut self.terms.concedes, false);
        let whole = self.attempt(|draft| draft.inputs(member, wanted));
        let whole = whole.or_else(|_| self.attempt(|draft| draft.inputs(member, current)));
        self.terms.concedes = concedes;
        whole.or_else(|_| self.inputs(member, wanted))
    }

    fn reload(
        &mut self,
        role: usize,
        members: &[usize],
        inputs: &Inputs,
        gate: Option<StepId>,
        watch: Duration,
    ) -> Attempt<Vec<StepId>> {
        let mut checks = Vec::new();
        for &member in members {
            self.set_changing(member, true);
            let was_doubted = self.track(member).is_in_doubt
                && self.cast.roles[role].doubted.binary_search(&member).is_ok();
            self.configure(member, inputs, gate)?;
            let check = self.operate(member, Operation::Ready { watch }, &[])?;
            if was_doubted {
                self.change(member, |track| track.awaited = Some(check));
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
        inputs: &Inputs,
        gate: Option<StepId>,
        watch: Duration,
    ) -> Attempt<Vec<StepId>> {
        let is_nested = self.terms.depth > 0;
        if self.terms.depth > DEEPEST_CASCADE
            || (is_nested && self.steps.len() > MOST_CASCADE_STEPS)
        {
            self.terms.cascade = Some(self.cast.roles[role].name.clone());
            return Err(Blocked);
        }
        let size = self.cast.quotas(role).unavailable.max(1);
        // Nothing goes down before it can come back.
        let mut gate = self.await_all(role, inputs.after.iter().copied().chain(gate).collect());
        let mut checks = Vec::new();
        let stand_in = self.terms.standing_by.take_if(|it| self.cast.members[*it].role == role);
        stand_in.into_iter().for_each(|it| self.change(it, |track| track.is_withdrawn = false));
        while !members.is_empty() {
            let wave = members.iter().copied().take(size).collect();
            let wave = self.admitted(wave, Measure::Ready, -1, true);
            members = &members[wave.len()..];
            let after: Vec<_> =
                self.withdraw_for_restart(role, &wave, gate)?.into_iter().chain(gate).collect();
            for &member in &wave {
                self.set_changing(member, true);
                self.operate(member, Operation::Drain, &after)?;
                self.operate(member, Operation::Stop, &[])?;
                self.configure(member, inputs, None)?;
                self.operate(member, Operation::Start, &[])?;
            }
            let first = checks.len();
            for &member in &wave {
                checks.push(self.operate(member, Operation::Ready { watch }, &[])?);
                self.set_changing(member, false);
                self.change(member, |track| track.is_withdrawn = false);
            }
            self.advance(role, |progress| progress.restarting -= wave.len());
            gate = self.await_all(role, checks[first..].to_vec());
        }
        self.withdraw(role, stand_in.as_slice(), None);
        Ok(checks)
    }

    /// Returns the step by which the importers have confirmed.
    pub fn withdraw_for_restart(
        &mut self,
        role: usize,
        wave: &[usize],
        gate: Option<StepId>,
    ) -> Attempt<Option<StepId>> {
        let it = &self.cast.roles[role];
        let ready =
            [Task::Refresh, Task::Serve, Task::Drain].map(|task| self.due(role, task).len());
        let is_last = ready.iter().sum::<usize>() == wave.len();
        self.advance(role, |progress| {
            progress.restarting += wave.len();
            match it.staying.contains(&wave[0]) {
                true => progress.stayer_has_drained = true,
                false => progress.leaver_has_drained = true,
            }
        });
        // The last member stays listed: most balancers reject an empty list.
        if is_last {
            let has_no_uptime = it.floor == 0 && it.staying.len() == 1;
            if !has_no_uptime && !self.cast.graph.imports_of(role).is_empty() {
                self.concede(role)?;
            }
            return Ok(self.importers_checked(role));
        }
        self.withdraw(role, wave, gate);
        self.terms.depth += 1;
        let confirmed = self.release(role, wave, Occasion::Restart);
        self.terms.depth -= 1;
        confirmed
    }

    /// The step by which the importers' checks so far have passed. One that ran later would find the role down.
    fn importers_checked(&mut self, role: usize) -> Option<StepId> {
        let (cast, mut checks) = (self.cast, Vec::new());
        for edge in cast.graph.imports_of(role).iter().filter(|it| it.importer != role) {
            let tracks = cast.roles[edge.importer].members().map(|it| self.track(it));
            checks.extend(tracks.filter(|it| it.phase == Phase::Ready).filter_map(|it| it.last));
        }
        self.await_all(role, checks)
    }

    fn set_changing(&mut self, member: usize, is_changing: bool) {
        self.change(member, |track| (track.is_changing, track.has_changed) = (is_changing, true));
    }
}
