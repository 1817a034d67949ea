//! Members of a stable role join, leave and restart one at a time, and only while no other member
//! is down. Members that are already down return together, since each may need the others.

use super::draft::{Attempt, Blocked, Draft};
use super::member_state::{MemberState, Task};
use crate::plan::{Operation, StepId};
use crate::system::Phase;

impl Draft<'_> {
    /// Whether a staying member is down, or the member that it is going to replace is down.
    fn is_down(&self, member: usize) -> bool {
        let holders = &self.input.members[member].holders;
        match self.state(member).phase {
            Phase::Ready => false,
            Phase::Planned => !holders.is_empty() && self.serving_holder(member).is_none(),
            _ => true,
        }
    }

    /// New members join before replacements, because a replacement takes a member down.
    pub fn next_stable_members(&self, role: usize) -> Vec<usize> {
        let due = || self.due(role, Task::Start).iter().copied();
        let down: Vec<_> = due().filter(|&it| self.is_down(it)).collect();
        if !down.is_empty() {
            return down;
        }
        Vec::from_iter(due().min_by_key(|&it| self.input.members[it].partner.is_some()))
    }

    /// Returns the other members' steps that `operation` must wait for. Blocks while one is down.
    pub fn wait_for_turn(&self, member: usize, operation: &Operation) -> Attempt<Vec<StepId>> {
        let (it, state) = (&self.input.members[member], self.state(member));
        let role = &self.input.roles[it.role];
        let needs_turn = match (operation, state.phase) {
            (Operation::Create, Phase::Planned) => it.holders.is_empty(),
            (Operation::Drain, Phase::Ready) => true,
            _ => false,
        };
        let mut after = Vec::new();
        if !(role.one_at_a_time && needs_turn) {
            return Ok(after);
        }
        for at in role.members().filter(|&at| at != member) {
            let (other, MemberState { phase, last, .. }) =
                (&self.input.members[at], self.state(at));
            let blocks = if other.stays {
                let is_yet_to_grow = *phase == Phase::Planned && other.partner.is_none();
                self.is_down(at) || (state.in_handover && is_yet_to_grow)
            } else {
                (Phase::Draining..Phase::Stopped).contains(phase)
                    && other.phase_at_start() == Phase::Ready
            };
            if blocks {
                return Err(Blocked);
            }
            after.extend(last);
        }
        Ok(after)
    }
}
