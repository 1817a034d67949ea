//! Plans for members that take over another member's data. Either the old member first gives up its
//! volumes or its host, or a replica is promoted to master on the machine where it runs.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::draft::{Attempt, Blocked, Draft};
use super::input::{Member, PlannerInput};
use super::leave::Cause;
use crate::constraint::Measure;
use crate::name::Digest;
use crate::plan::{Operation, StepId};
use crate::system::Phase;

impl PlannerInput<'_> {
    pub(super) fn link_handovers(&mut self) {
        for role in 0..self.roles.len() {
            let mut holders: HashMap<_, Vec<_>> = HashMap::default();
            for old in self.roles[role].leaving.clone() {
                for resource in self.members[old].placement.exclusive_resources() {
                    holders.entry(resource).or_default().push(old);
                }
            }
            let staying = self.members[self.roles[role].staying.clone()].iter_mut();
            for member in staying.filter(|it| it.before.is_none()) {
                let resources = member.placement.exclusive_resources();
                let held = resources.filter_map(|it| holders.get(&it)).flatten().copied();
                member.holders = Vec::from_iter(BTreeSet::from_iter(held));
            }
            for member in self.roles[role].members() {
                let replica = self.members[member].placement.promoted_from.as_ref();
                let Some(&replica) = replica.and_then(|id| self.member_at.get(id)) else {
                    continue;
                };
                (self.members[member].promoted_from, self.members[replica].promoted_to) =
                    (Some(replica), Some(member));
                if self.members[member].stays {
                    for waiting in self.old_masters(role).into_iter().chain([replica]) {
                        self.members[waiting].successor = Some(member);
                    }
                }
            }
        }
    }

    fn old_masters(&self, role: usize) -> Vec<usize> {
        let departing = self.roles[role].leaving.clone();
        let takes_writes = |it: &Member| it.before.is_some_and(|it| it.may_take_writes());
        departing.filter(|&it| takes_writes(&self.members[it])).collect()
    }

    /// Whether a failover will stop a master that currently accepts writes.
    pub fn pauses_writes(&self, role: usize) -> bool {
        self.members[self.roles[role].leaving.clone()].iter().any(|it| {
            it.successor.is_some_and(|it| self.members[it].role == role)
                && it.before.is_some_and(|it| it.phase == Phase::Ready && !it.is_demoted)
        })
    }
}

impl Draft<'_> {
    pub fn serving_holder(&self, member: usize) -> Option<usize> {
        self.input.members[member].holders.iter().copied().find(|&it| self.is_ready(it))
    }

    /// Shortens a wave if too many ready members would have to stop to hand over their volumes.
    pub fn limit_handovers(&mut self, role: usize, wave: &mut Vec<usize>) {
        let holders = wave.iter().filter_map(|&member| self.serving_holder(member));
        let holders = holders.take(self.input.sizes(role).unavailable.max(1)).collect();
        let admitted = self.within_bounds(holders, Measure::Ready, -1, true);
        let is_excess =
            |&member: &usize| self.serving_holder(member).is_some_and(|it| !admitted.contains(&it));
        wave.truncate(wave.iter().position(is_excess).unwrap_or(wave.len()));
    }

    /// Stops the members that hold the volumes of `joining`, and frees those volumes. To importers
    /// this looks like a restart after which the member has another name.
    pub fn free_volumes(
        &mut self,
        role: usize,
        joining: &[usize],
        role_config: &Digest,
        gate: Option<StepId>,
    ) -> Attempt {
        let input = self.input;
        let mut holders: Vec<_> =
            joining.iter().flat_map(|&it| input.members[it].holders.clone()).collect();
        holders.retain(|&it| self.state(it).volumes_freed.is_none());
        if holders.is_empty() {
            return Ok(());
        }
        let taking_over = joining.iter().filter_map(|&it| Some((it, self.serving_holder(it)?)));
        let (taking_over, serving): (Vec<_>, Vec<_>) = taking_over.unzip();
        if let Some(&first) = taking_over.first() {
            let mut after = self.update(role, &self.unconfirmed(role))?;
            after.extend(self.prerequisites(first, role_config)?.into_iter().chain(gate));
            let gate = self.await_all(role, after);
            let after: Vec<_> =
                self.withdraw_for_restart(role, &serving, gate)?.into_iter().chain(gate).collect();
            for &member in taking_over.iter().chain(&serving) {
                self.edit_state(member, |state| state.in_handover = true);
            }
            serving
                .iter()
                .try_for_each(|&it| self.add_operation(it, Operation::Drain, &after).map(drop))?;
        }
        let stays_named = input.graph.imports_of(role).iter().any(|it| {
            input.graph.any.joins(role, it.importer)
                || input.roles[it.importer].kinds.iter().any(|it| it.build.method.is_immutable())
        });
        for holder in holders {
            if (Phase::Configuring..=Phase::Stopping).contains(&self.state(holder).phase) {
                self.stop_member(holder, &[])?;
            }
            // A member that importers may still list is only detached, so it keeps its address.
            let state = self.state(holder);
            if state.listed.is_empty()
                || (serving.contains(&holder) && state.is_withdrawn && !stays_named)
            {
                self.destroy(role, &[holder])?;
            } else {
                let widened = self.widened[role];
                self.add_operation(holder, Operation::Detach, widened.as_slice())?;
            }
        }
        Ok(())
    }

    /// Returns the steps that a member needs in order to start. No old member stops before them.
    fn prerequisites(&mut self, member: usize, role_config: &Digest) -> Attempt<Vec<StepId>> {
        let it = &self.input.members[member];
        let mut after = self.new_data(member, role_config)?.after;
        after.extend(self.firewall_steps(member, role_config));
        after.extend(self.networks.get(&it.placement.site));
        after.extend(self.widened[it.role]);
        Ok(after)
    }

    /// Promotes `replica` to become `member`, after it has caught up and the old master is demoted.
    pub fn promote(&mut self, member: usize, replica: usize, mut after: Vec<StepId>) -> Attempt {
        let (input, role) = (self.input, self.input.members[member].role);
        let (_, role_config) = input.roles[role].wanted.as_ref().ok_or(Blocked)?;
        if !self.is_ready(replica) {
            return Err(Blocked);
        }
        after.extend(self.prerequisites(member, role_config)?);
        after.extend(self.widened[input.members[replica].role]);
        let old = input.old_masters(role);
        if self.state(member).phase == Phase::Planned && !old.is_empty() {
            after.extend(old.iter().filter_map(|&it| self.state(it).last));
            // The most advanced replica is known for certain only once a failed master is fenced.
            let (failed, healthy): (Vec<_>, Vec<_>) =
                old.into_iter().partition(|&it| input.members[it].has_failed());
            // Check before fencing: if the failed master is ahead, it is better to restart it.
            if failed.iter().any(|&it| input.members[it].before.is_some_and(|it| !it.is_demoted)) {
                after.push(self.add_operation(replica, Operation::CatchUp, &after)?);
            }
            for old in failed {
                after.push(self.add_operation(old, Operation::Fence, &after)?);
            }
            let caught_up = self.add_operation(replica, Operation::CatchUp, &after)?;
            for old in healthy {
                after.push(self.add_operation(old, Operation::Demote, &[caught_up])?);
            }
        }
        after.extend(self.state(replica).last);
        let step = self.add_operation(member, Operation::Promote, &after)?;
        self.edit_state(replica, |state| {
            (state.is_promoted, state.promotion, state.data) = (true, Some(step), None)
        });
        Ok(())
    }

    /// Gives importers the new master immediately, because their writes are paused until then.
    pub fn switch_importers(&mut self, member: usize) -> Attempt {
        let role = self.input.members[member].role;
        let old = self.input.old_masters(role);
        self.withdraw(role, &old, None);
        self.remove_from_importers(role, &old, Cause::Failover).map(drop)
    }

    /// Adapts an operation to a member's part in a promotion. Also returns the steps to wait for.
    pub fn adapt_to_promotion(
        &self,
        member: usize,
        operation: Operation,
    ) -> Attempt<(Operation, Vec<StepId>)> {
        use Operation::{Destroy, Detach, Drain, Stop};
        let it = &self.input.members[member];
        let leaves = matches!(operation, Drain | Stop | Detach | Destroy);
        let successor = it.successor.filter(|_| leaves).map(|it| self.state(it));
        // A new master's machine also serves the replica's importers until the replica is released.
        let takes_machine_down = leaves && (!it.stays || operation == Drain);
        let replica = it.promoted_from.filter(|_| takes_machine_down).map(|it| self.state(it));
        if successor.is_some_and(|it| it.phase != Phase::Ready)
            || replica.is_some_and(|it| it.phase != Phase::Planned)
        {
            return Err(Blocked);
        }
        let operation = match operation {
            _ if !self.state(member).is_promoted => operation,
            Drain => Operation::Resign,
            Destroy => Operation::Release,
            Operation::Unexpose { .. } => operation,
            _ => return Err(Blocked),
        };
        Ok((operation, successor.into_iter().chain(replica).filter_map(|it| it.last).collect()))
    }
}
