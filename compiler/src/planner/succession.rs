//! Members whose data comes from another: by its volumes or its host, which it must first give up, or by
//! promotion, which makes a replica the master where it runs.

use foldhash::HashMap;

use super::cast::{Cast, Member};
use super::draft::{Attempt, Blocked, Draft};
use super::leave::Occasion;
use crate::constraint::Measure;
use crate::name::Digest;
use crate::plan::{Operation, StepId};
use crate::system::Phase;

impl Cast<'_> {
    pub(super) fn link_successions(&mut self) {
        for role in 0..self.roles.len() {
            let mut holders: HashMap<_, Vec<_>> = HashMap::default();
            for leaver in self.roles[role].leaving.clone() {
                for holding in self.members[leaver].placement.holdings() {
                    holders.entry(holding).or_default().push(leaver);
                }
            }
            for member in self.roles[role].staying.clone() {
                let holdings = self.members[member].placement.holdings();
                let held = holdings.filter_map(|it| holders.get(&it)).flatten();
                let mut held: Vec<_> = held.copied().collect();
                held.sort_unstable();
                held.dedup();
                held.retain(|_| self.members[member].before.is_none());
                self.members[member].holders = held;
            }
            for member in self.roles[role].members() {
                let origin = self.members[member].placement.origin.as_ref();
                let Some(&origin) = origin.and_then(|id| self.member_at.get(id)) else { continue };
                (self.members[member].origin, self.members[origin].heir) =
                    (Some(origin), Some(member));
                if self.members[member].stays {
                    for waiting in self.old_masters(role).into_iter().chain([origin]) {
                        self.members[waiting].successor = Some(member);
                    }
                }
            }
        }
    }

    fn old_masters(&self, role: usize) -> Vec<usize> {
        let leavers = self.roles[role].leaving.clone();
        let takes_writes = |it: &Member| it.before.is_some_and(|it| it.may_take_writes());
        leavers.filter(|&it| takes_writes(&self.members[it])).collect()
    }

    /// Whether a failover is to stop a master that is taking writes now.
    pub fn pauses_writes(&self, role: usize) -> bool {
        self.members[self.roles[role].leaving.clone()].iter().any(|it| {
            it.successor.is_some_and(|it| self.members[it].role == role)
                && it.before.is_some_and(|it| it.phase == Phase::Ready && !it.is_demoted)
        })
    }
}

impl Draft<'_> {
    pub fn serving_holder(&self, member: usize) -> Option<usize> {
        self.cast.members[member].holders.iter().copied().find(|&it| self.is_ready(it))
    }

    /// Cuts a wave of joiners short where too many that serve would have to stop for them.
    pub fn limit_handovers(&mut self, role: usize, wave: &mut Vec<usize>) {
        let holders = wave.iter().filter_map(|&member| self.serving_holder(member));
        let holders = holders.take(self.cast.quotas(role).unavailable.max(1)).collect();
        let admitted = self.admitted(holders, Measure::Ready, -1, true);
        let is_excess =
            |&member: &usize| self.serving_holder(member).is_some_and(|it| !admitted.contains(&it));
        wave.truncate(wave.iter().position(is_excess).unwrap_or(wave.len()));
    }

    /// Takes their volumes from the members that have them. To importers it is a restart, after
    /// which the member has another name.
    pub fn vacate(
        &mut self,
        role: usize,
        joiners: &[usize],
        wiring: &Digest,
        gate: Option<StepId>,
    ) -> Attempt {
        let cast = self.cast;
        let mut holders: Vec<_> =
            joiners.iter().flat_map(|&it| cast.members[it].holders.clone()).collect();
        holders.retain(|&it| self.track(it).vacated.is_none());
        if holders.is_empty() {
            return Ok(());
        }
        let swapping = joiners.iter().filter_map(|&it| Some((it, self.serving_holder(it)?)));
        let (swapping, serving): (Vec<_>, Vec<_>) = swapping.unzip();
        if let Some(&first) = swapping.first() {
            let mut after = self.update(role, &self.doubted(role))?;
            after.extend(self.prerequisites(first, wiring)?.into_iter().chain(gate));
            let gate = self.await_all(role, after);
            let after: Vec<_> =
                self.withdraw_for_restart(role, &serving, gate)?.into_iter().chain(gate).collect();
            for &member in swapping.iter().chain(&serving) {
                self.change(member, |track| track.is_swapping = true);
            }
            serving
                .iter()
                .try_for_each(|&it| self.operate(it, Operation::Drain, &after).map(drop))?;
        }
        let stays_named = cast.graph.imports_of(role).iter().any(|it| {
            cast.graph.any.joins(role, it.importer)
                || cast.roles[it.importer].kinds.iter().any(|it| it.build.method.is_baked())
        });
        for holder in holders {
            if (Phase::Configuring..=Phase::Stopping).contains(&self.track(holder).phase) {
                self.halt(holder, &[])?;
            }
            // One that importers may still name keeps its address.
            let track = self.track(holder);
            if track.listed.is_empty()
                || (serving.contains(&holder) && track.is_withdrawn && !stays_named)
            {
                self.destroy(role, &[holder])?;
            } else {
                self.operate(holder, Operation::Detach, self.opened[role].clone().as_slice())?;
            }
        }
        Ok(())
    }

    /// What a joiner's start waits for. Nothing goes down for it before it can come up.
    fn prerequisites(&mut self, member: usize, wiring: &Digest) -> Attempt<Vec<StepId>> {
        let it = &self.cast.members[member];
        let mut after = self.inputs(member, wiring)?.after;
        after.extend(self.admissions(member, wiring));
        after.extend(self.network_of(&it.placement.site).into_iter().chain(self.opened[it.role]));
        Ok(after)
    }

    /// In place of creating a member: its origin catches up, the old master is demoted, and the origin
    /// takes over.
    pub fn promote(&mut self, member: usize, origin: usize, mut after: Vec<StepId>) -> Attempt {
        let (cast, role) = (self.cast, self.cast.members[member].role);
        let (_, wiring) = cast.roles[role].wanted.as_ref().ok_or(Blocked)?;
        if !self.is_ready(origin) {
            return Err(Blocked);
        }
        after.extend(self.prerequisites(member, wiring)?);
        after.extend(self.opened[cast.members[origin].role]);
        let old = cast.old_masters(role);
        if self.track(member).phase == Phase::Planned && !old.is_empty() {
            after.extend(old.iter().filter_map(|&it| self.track(it).last));
            // Only once a failed master can write no more is it certain which replica is furthest.
            let (failed, sound): (Vec<_>, Vec<_>) =
                old.into_iter().partition(|&it| cast.members[it].has_failed());
            // A failed master that is ahead of its replica is worth more restarted.
            if failed.iter().any(|&it| cast.members[it].before.is_some_and(|it| !it.is_demoted)) {
                after.push(self.operate(origin, Operation::CatchUp, &after)?);
            }
            for old in failed {
                after.push(self.operate(old, Operation::Fence, &after)?);
            }
            let caught_up = self.operate(origin, Operation::CatchUp, &after)?;
            for old in sound {
                after.push(self.operate(old, Operation::Demote, &[caught_up])?);
            }
        }
        after.extend(self.track(origin).last);
        let step = self.operate(member, Operation::Promote, &after)?;
        self.change(origin, |track| {
            (track.is_promoted, track.promotion, track.data) = (true, Some(step), None)
        });
        Ok(())
    }

    /// Gives importers the new master at once, since their writes wait for that.
    pub fn repoint(&mut self, member: usize) -> Attempt {
        let role = self.cast.members[member].role;
        let old = self.cast.old_masters(role);
        self.withdraw(role, &old, None);
        self.release(role, &old, Occasion::Failover).map(drop)
    }

    /// The operation as it is for a member that a promotion concerns, and the steps that it waits for.
    pub fn in_succession(
        &self,
        member: usize,
        operation: Operation,
    ) -> Attempt<(Operation, Vec<StepId>)> {
        use Operation::{Destroy, Detach, Drain, Stop};
        let it = &self.cast.members[member];
        let leaves = matches!(operation, Drain | Stop | Detach | Destroy);
        let successor = it.successor.filter(|_| leaves).map(|it| self.track(it));
        // Its machine serves the importers of its origin too, until that is released.
        let takes_machine_down = leaves && (!it.stays || operation == Drain);
        let origin = it.origin.filter(|_| takes_machine_down).map(|it| self.track(it));
        if successor.is_some_and(|it| it.phase != Phase::Ready)
            || origin.is_some_and(|it| it.phase != Phase::Planned)
        {
            return Err(Blocked);
        }
        let operation = match operation {
            _ if !self.track(member).is_promoted => operation,
            Drain => Operation::Resign,
            Destroy => Operation::Release,
            Operation::Conceal { .. } => operation,
            _ => return Err(Blocked),
        };
        Ok((operation, successor.into_iter().chain(origin).filter_map(|it| it.last).collect()))
    }
}
