//! Leaving: withdraw, each importer confirms or stops, drain, stop, destroy.

use std::collections::BTreeSet;

use super::draft::{Attempt, Blocked, Draft};
use super::search::Liberty;
use super::track::Task;
use crate::constraint::Measure;
use crate::plan::{Action, Operation, StepId};
use crate::system::{Config, Phase};

/// Why importers must stop naming some members. It decides who is excused within a cycle.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    Restart,
    /// As for a drain, but early.
    Failover,
    Drain,
    Stop,
    Destroy,
}

/// Whether a member has used some data.
pub(super) enum Use {
    Never,
    Until(StepId),
    Still,
}

impl Draft<'_> {
    /// The members that are to drain next: as a rule, those whose replacements are ready.
    pub fn next_to_drain(&mut self, role: usize, liberty: Liberty) -> Vec<usize> {
        let cast = self.cast;
        let is_covered = |&it: &usize| cast.members[it].partner.is_none_or(|it| self.is_ready(it));
        let is_free = |&it: &usize| cast.members[it].successor.is_none_or(|it| self.is_ready(it));
        let due = self.due(role, Task::Drain).iter().copied().filter(is_free);
        let wave = match liberty {
            // Importers that are leaving too need not be reconfigured first.
            Liberty::None if self.has_joined(role) && self.has_leaving_importers(role) => {
                Vec::new()
            }
            _ if cast.roles[role].takes_turns => due.take(1).filter(is_covered).collect(),
            Liberty::StopFirst => due.take(cast.quotas(role).in_flight.max(1)).collect(),
            _ => due.take_while(is_covered).collect(),
        };
        self.admitted(wave, Measure::Ready, -1, false)
    }

    fn has_leaving_importers(&self, role: usize) -> bool {
        let graph = &self.cast.graph;
        graph.imports_of(role).iter().any(|edge| {
            !graph.any.joins(role, edge.importer)
                && !self.due(edge.importer, Task::Drain).is_empty()
        })
    }

    /// Members that stay, but that a reconfigure which was never confirmed may have broken. Their
    /// role drops no other until they have passed a check.
    pub fn doubted(&self, role: usize) -> Vec<usize> {
        let doubted = self.cast.roles[role].doubted.iter().copied();
        doubted.filter(|&it| self.track(it).is_in_doubt && self.is_ready(it)).collect()
    }

    pub fn drain(&mut self, role: usize, members: &[usize]) -> Attempt {
        let checks = self.update(role, &self.doubted(role))?;
        let checked = self.await_all(role, checks);
        self.advance(role, |progress| progress.leaver_has_drained = true);
        self.withdraw(role, members, checked);
        let confirmed = self.release(role, members, Occasion::Drain)?;
        let after: Vec<_> = confirmed.into_iter().chain(checked).collect();
        members.iter().try_for_each(|&it| self.operate(it, Operation::Drain, &after).map(drop))
    }

    /// Makes a leaver's importers drop it, while it still stands in for those of its own role that
    /// must restart to do so.
    pub fn stand_by(&mut self, role: usize, member: usize) -> Attempt {
        self.withdraw(role, &[member], None);
        self.terms.standing_by = Some(member);
        let released = self.release(role, &[member], Occasion::Drain);
        self.terms.standing_by = None;
        released.map(drop)
    }

    pub fn stop(&mut self, role: usize, members: &[usize]) -> Attempt {
        let confirmed = self.release(role, members, Occasion::Stop)?;
        members.iter().try_for_each(|&it| self.halt(it, self.if_named(it, confirmed).as_slice()))
    }

    /// A member that no list has named waits for no importer, so failed replacements do not pile up.
    fn if_named(&self, member: usize, confirmed: Option<StepId>) -> Option<StepId> {
        confirmed.filter(|_| !self.track(member).listed.is_empty())
    }

    /// Stops a member that is not ready, after finishing a drain that an earlier plan began.
    pub fn halt(&mut self, member: usize, after: &[StepId]) -> Attempt {
        if self.track(member).phase == Phase::Draining && self.track(member).drained.is_none() {
            self.operate(member, Operation::Drain, after)?;
        }
        self.operate(member, Operation::Stop, after).map(drop)
    }

    pub fn destroy(&mut self, role: usize, members: &[usize]) -> Attempt {
        let confirmed = self.release(role, members, Occasion::Destroy)?;
        for &member in members {
            // Releasing a promoted replica sets the firewall of its new role.
            let heir = self.cast.members[member].heir.map(|it| self.cast.members[it].role);
            let mut after = Vec::from_iter(self.if_named(member, confirmed));
            after.extend(self.opened[role]);
            after.extend(heir.and_then(|it| self.opened[it]));
            let step = self.operate(member, Operation::Destroy, &after)?;
            if self.cast.members[member].partner.is_some() {
                self.free_lane(role, step);
            }
        }
        Ok(())
    }

    /// Keeps members out of later lists, the first of which waits for `gate`.
    pub fn withdraw(&mut self, role: usize, members: &[usize], gate: Option<StepId>) {
        for &member in members {
            let awaited = self.track(member).awaited.into_iter().chain(gate).collect();
            let awaited = self.await_all(role, awaited);
            self.change(member, |track| (track.is_withdrawn, track.awaited) = (true, awaited));
        }
    }

    /// Makes every importer that is not excused stop naming `members`, and returns a step by which
    /// they all have.
    pub fn release(
        &mut self,
        role: usize,
        members: &[usize],
        occasion: Occasion,
    ) -> Attempt<Option<StepId>> {
        let (cast, name) = (self.cast, self.cast.roles[role].name);
        let listed = members.iter().flat_map(|&it| &self.track(it).listed);
        let next = self.progress(role).roster.list.generation + 1;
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
        // Outside its cycle, nobody has named a member since it drained, unless it had to be detached.
        let has_drained = members
            .iter()
            .all(|&it| self.track(it).drained.is_some() && self.track(it).vacated.is_none());

        let mut after = Vec::new();
        let imports = cast.graph.imports_of(role);
        for edges in imports.chunk_by(|a, b| a.importer == b.importer) {
            let importer = edges[0].importer;
            let is_cyclic = cast.graph.any.joins(role, importer);
            let is_weak = edges.iter().all(|edge| edge.weak);
            let drains_together = !is_weak && cast.graph.stopping.joins(role, importer);
            if has_drained && !is_cyclic {
                continue;
            }
            let (mut stale, mut watched) = (Vec::new(), Vec::new());
            for user in cast.roles[importer].members() {
                let (it, track) = (&cast.members[user], self.track(user));
                let (is_ready, drained) = (track.phase == Phase::Ready, track.drained);
                let is_leaving_too = !it.stays && is_cyclic && (is_weak || drains_together);
                let used = self.use_of(user, &names);
                if occasion == Occasion::Stop && is_leaving_too && !matches!(used, Use::Never) {
                    // In a cycle, all drain before any stops.
                    if is_weak || !is_ready {
                        after.extend(drained.filter(|_| drains_together));
                        continue;
                    }
                }
                let is_excused = match occasion {
                    // Restarting an importer in the same cycle would restart this role again.
                    Occasion::Restart => {
                        is_cyclic
                            && (it.build.restarts_on_change()
                                || !is_ready
                                || track.is_changing
                                || group.contains(&user))
                    }
                    Occasion::Drain | Occasion::Failover => {
                        let goes_now = !is_ready || (is_last_wave && self.has_joined(importer));
                        group.contains(&user) || (is_leaving_too && goes_now)
                    }
                    Occasion::Stop => group.contains(&user),
                    Occasion::Destroy => false,
                };
                let can_wait = has_drained && !self.terms.is_pressed;
                match used {
                    Use::Never => {}
                    Use::Until(step) => after.push(step),
                    Use::Still if is_excused => {}
                    // It can take no other data, so it goes on naming a member that is down.
                    Use::Still
                        if it.build.method.is_baked()
                            && matches!(occasion, Occasion::Restart | Occasion::Failover) =>
                    {
                        self.concede(role)?
                    }
                    Use::Still if can_wait && !it.stays => return Err(Blocked),
                    Use::Still => {
                        match is_ready {
                            true => stale.push(user),
                            false => self.halt(user, &[])?,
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

    /// When a member last uses data of some sort. It uses data from its configure until later data
    /// passes a check, or it stops.
    pub fn use_of(&self, member: usize, is_of_sort: &dyn Fn(&Config) -> bool) -> Use {
        let (mut end, mut check) = (self.track(member).promotion, None);
        let found = |end: Option<StepId>| end.map_or(Use::Still, Use::Until);
        for step in self.steps_of(member) {
            let Action::Instance { operation, .. } = &self.steps[step].action else { continue };
            match operation {
                Operation::Stop => (end, check) = (Some(step), None),
                Operation::Resign => end = end.or(Some(step)),
                Operation::Ready { .. } => check = Some(step),
                Operation::Configure { config } if is_of_sort(config) => return found(end),
                Operation::Configure { .. } => end = check.take().or(end),
                _ => {}
            }
        }
        let mut at_start =
            self.cast.members[member].before.into_iter().flat_map(|it| it.configs_in_use());
        if at_start.any(is_of_sort) { found(end) } else { Use::Never }
    }
}
