//! The moves that remove a member. The member is withdrawn from member lists, each importer
//! confirms its new list or stops, and then the member is drained, stopped and destroyed.

use std::collections::BTreeSet;

use super::draft::{Attempt, Blocked, Draft};
use super::member_state::Task;
use super::search::Relaxation;
use crate::constraint::Measure;
use crate::plan::{Action, Operation, StepId};
use crate::system::{Config, Phase};

/// Why members leave importers' lists. This decides which importers in a cycle are exempt.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    Restart,
    /// Like `Drain`, but directly after a promotion.
    Failover,
    Drain,
    Stop,
    Destroy,
}

/// Whether a member has used some data, and until which step.
pub(super) enum Use {
    Never,
    Until(StepId),
    Still,
}

impl Draft<'_> {
    /// Returns the members to drain next. Normally these are the ones whose replacements are ready.
    pub fn next_to_drain(&mut self, role: usize, relaxation: Relaxation) -> Vec<usize> {
        let input = self.input;
        let is_covered = |&it: &usize| input.members[it].partner.is_none_or(|it| self.is_ready(it));
        let is_free = |&it: &usize| input.members[it].successor.is_none_or(|it| self.is_ready(it));
        let due = self.due(role, Task::Drain).iter().copied().filter(is_free);
        let wave = match relaxation {
            // Importers that are leaving too need not be reconfigured first.
            Relaxation::None if self.has_joined(role) && self.has_leaving_importers(role) => {
                Vec::new()
            }
            _ if input.roles[role].one_at_a_time => due.take(1).filter(is_covered).collect(),
            Relaxation::StopFirst => due.take(input.sizes(role).in_flight.max(1)).collect(),
            _ => due.take_while(is_covered).collect(),
        };
        self.within_bounds(wave, Measure::Ready, -1, false)
    }

    fn has_leaving_importers(&self, role: usize) -> bool {
        let graph = &self.input.graph;
        graph.imports_of(role).iter().any(|edge| {
            !graph.any.joins(role, edge.importer)
                && !self.due(edge.importer, Task::Drain).is_empty()
        })
    }

    /// Returns the staying members that an unconfirmed reconfigure may have broken. Their role must
    /// not remove any other member until they have passed a check.
    pub fn unconfirmed(&self, role: usize) -> Vec<usize> {
        let unconfirmed = self.input.roles[role].unconfirmed.iter().copied();
        unconfirmed.filter(|&it| self.state(it).is_unconfirmed && self.is_ready(it)).collect()
    }

    pub fn drain(&mut self, role: usize, members: &[usize]) -> Attempt {
        let checks = self.update(role, &self.unconfirmed(role))?;
        let checked = self.await_all(role, checks);
        self.update_progress(role, |progress| progress.leaving_drained = true);
        self.withdraw(role, members, checked);
        let confirmed = self.remove_from_importers(role, members, Cause::Drain)?;
        let after: Vec<_> = confirmed.into_iter().chain(checked).collect();
        members
            .iter()
            .try_for_each(|&it| self.add_operation(it, Operation::Drain, &after).map(drop))
    }

    /// Removes a leaving member from its importers' lists. If members of its own role must restart
    /// for that, it is listed again in the meantime to cover for them.
    pub fn withdraw_and_cover(&mut self, role: usize, member: usize) -> Attempt {
        self.withdraw(role, &[member], None);
        self.search.covering = Some(member);
        let released = self.remove_from_importers(role, &[member], Cause::Drain);
        self.search.covering = None;
        released.map(drop)
    }

    pub fn stop(&mut self, role: usize, members: &[usize]) -> Attempt {
        let confirmed = self.remove_from_importers(role, members, Cause::Stop)?;
        members
            .iter()
            .try_for_each(|&it| self.stop_member(it, self.if_named(it, confirmed).as_slice()))
    }

    /// A member that was never listed waits for no importer, so failed replacements do not pile up.
    fn if_named(&self, member: usize, confirmed: Option<StepId>) -> Option<StepId> {
        confirmed.filter(|_| !self.state(member).listed.is_empty())
    }

    /// Stops a member that is not ready, after finishing a drain that an earlier plan began.
    pub fn stop_member(&mut self, member: usize, after: &[StepId]) -> Attempt {
        if self.state(member).phase == Phase::Draining && self.state(member).drained.is_none() {
            self.add_operation(member, Operation::Drain, after)?;
        }
        self.add_operation(member, Operation::Stop, after).map(drop)
    }

    pub fn destroy(&mut self, role: usize, members: &[usize]) -> Attempt {
        let confirmed = self.remove_from_importers(role, members, Cause::Destroy)?;
        for &member in members {
            // Releasing a promoted replica sets the firewall of its new role.
            let new_role =
                self.input.members[member].promoted_to.map(|it| self.input.members[it].role);
            let mut after = Vec::from_iter(self.if_named(member, confirmed));
            after.extend(self.widened[role]);
            after.extend(new_role.and_then(|it| self.widened[it]));
            let step = self.add_operation(member, Operation::Destroy, &after)?;
            if self.input.members[member].partner.is_some() {
                self.free_slot(role, step);
            }
        }
        Ok(())
    }

    /// Leaves `members` out of all later lists. The next list waits for `gate`.
    pub fn withdraw(&mut self, role: usize, members: &[usize], gate: Option<StepId>) {
        for &member in members {
            let awaited = self.state(member).awaited.into_iter().chain(gate).collect();
            let awaited = self.await_all(role, awaited);
            self.edit_state(member, |state| (state.is_withdrawn, state.awaited) = (true, awaited));
        }
    }

    /// Reconfigures or stops each importer that lists any of `members`, unless it is exempt.
    /// Returns the step by which all of them have stopped using those members.
    pub fn remove_from_importers(
        &mut self,
        role: usize,
        members: &[usize],
        cause: Cause,
    ) -> Attempt<Option<StepId>> {
        let (input, name) = (self.input, self.input.roles[role].name);
        let listed = members.iter().flat_map(|&it| &self.state(it).listed);
        let next = self.progress(role).latest.list.generation + 1;
        let listed: BTreeSet<_> = listed.map(|it| (it.start, it.end.min(next))).collect();
        if listed.is_empty() {
            return Ok(None);
        }
        let names = |config: &Config| {
            let is_listed = |it| listed.iter().any(|&(start, end)| (start..end).contains(it));
            config.views.get(name).is_some_and(is_listed)
        };
        let group: BTreeSet<_> = members.iter().copied().collect();
        let is_last_wave =
            self.has_joined(role) && self.due(role, Task::Drain).len() <= members.len();
        // Importers outside the cycle dropped a member before it drained, unless it was detached.
        let has_drained = members
            .iter()
            .all(|&it| self.state(it).drained.is_some() && self.state(it).volumes_freed.is_none());

        let mut after = Vec::new();
        let imports = input.graph.imports_of(role);
        for edges in imports.chunk_by(|a, b| a.importer == b.importer) {
            let importer = edges[0].importer;
            let is_cyclic = input.graph.any.joins(role, importer);
            let is_weak = edges.iter().all(|edge| edge.weak);
            let drains_together = !is_weak && input.graph.stopping.joins(role, importer);
            if has_drained && !is_cyclic {
                continue;
            }
            let (mut stale, mut watched) = (Vec::new(), Vec::new());
            for user in input.roles[importer].members() {
                let (it, state) = (&input.members[user], self.state(user));
                let (is_ready, drained) = (state.phase == Phase::Ready, state.drained);
                let is_leaving_too = !it.stays && is_cyclic && (is_weak || drains_together);
                let used = self.use_of(user, &names);
                if cause == Cause::Stop && is_leaving_too && !matches!(used, Use::Never) {
                    // In a cycle, every member drains before any member stops.
                    if is_weak || !is_ready {
                        after.extend(drained.filter(|_| drains_together));
                        continue;
                    }
                }
                let is_exempt = match cause {
                    // Restarting an importer in the same cycle would restart this role again.
                    Cause::Restart => {
                        is_cyclic
                            && (self.may_restart_for(user, role)
                                || !is_ready
                                || state.is_changing
                                || group.contains(&user))
                    }
                    Cause::Drain | Cause::Failover => {
                        let goes_now = !is_ready || (is_last_wave && self.has_joined(importer));
                        group.contains(&user) || (is_leaving_too && goes_now)
                    }
                    Cause::Stop => group.contains(&user),
                    Cause::Destroy => false,
                };
                let can_wait = has_drained && !self.search.is_relaxed;
                match used {
                    Use::Never => {}
                    Use::Until(step) => after.push(step),
                    Use::Still if is_exempt => {}
                    // An immutable importer keeps listing the member while it is down.
                    Use::Still
                        if it.build.method.is_immutable()
                            && matches!(cause, Cause::Restart | Cause::Failover) =>
                    {
                        self.accept_downtime(role)?
                    }
                    Use::Still if can_wait && !it.stays => return Err(Blocked),
                    Use::Still => {
                        match is_ready {
                            true => stale.push(user),
                            false => self.stop_member(user, &[])?,
                        }
                        watched.push(user);
                    }
                }
            }
            self.update(importer, &stale)?;
            for user in watched {
                let Use::Until(step) = self.use_of(user, &names) else { return Err(Blocked) };
                after.push(step);
            }
        }
        Ok(self.barrier(Action::Confirm { role: name.clone() }, after))
    }

    /// Finds when a member last uses data that `matches`. A member uses data from its configure
    /// step until later data passes a check, or until the member stops.
    pub fn use_of(&self, member: usize, matches: &dyn Fn(&Config) -> bool) -> Use {
        let (mut end, mut check) = (self.state(member).promotion, None);
        let found = |end: Option<StepId>| end.map_or(Use::Still, Use::Until);
        for step in self.steps_of(member) {
            let Action::Instance { operation, .. } = &self.steps[step].action else { continue };
            match operation {
                Operation::Stop => (end, check) = (Some(step), None),
                Operation::Resign => end = end.or(Some(step)),
                Operation::Ready { .. } => check = Some(step),
                Operation::Configure { config } if matches(config) => return found(end),
                Operation::Configure { .. } => end = check.take().or(end),
                _ => {}
            }
        }
        let mut at_start =
            self.input.members[member].before.into_iter().flat_map(|it| it.configs_in_use());
        if at_start.any(matches) { found(end) } else { Use::Never }
    }
}
