//! The members of a stable role join, leave and restart one at a time, and only while no other is away.
//! Those that are down already come back together, since none may be ready without the others.

use super::draft::{Attempt, Blocked, Draft};
use super::track::{Task, Track};
use crate::plan::{Operation, StepId};
use crate::system::Phase;

impl Draft<'_> {
    /// Whether a member that stays is down, or the one whose place it is to take.
    fn is_away(&self, member: usize) -> bool {
        let holders = &self.cast.members[member].holders;
        match self.track(member).phase {
            Phase::Ready => false,
            Phase::Planned => !holders.is_empty() && self.serving_holder(member).is_none(),
            _ => true,
        }
    }

    /// Growth comes before replacement, which takes a member down.
    pub fn next_in_turn(&self, role: usize) -> Vec<usize> {
        let due = || self.due(role, Task::Start).iter().copied();
        let away: Vec<_> = due().filter(|&it| self.is_away(it)).collect();
        if !away.is_empty() {
            return away;
        }
        Vec::from_iter(due().min_by_key(|&it| self.cast.members[it].partner.is_some()))
    }

    /// The steps that an operation waits for, if it takes a turn.
    pub fn turn(&self, member: usize, operation: &Operation) -> Attempt<Vec<StepId>> {
        let (it, track) = (&self.cast.members[member], self.track(member));
        let role = &self.cast.roles[it.role];
        let takes_one = match (operation, track.phase) {
            (Operation::Create, Phase::Planned) => it.holders.is_empty(),
            (Operation::Drain, Phase::Ready) => true,
            _ => false,
        };
        let mut after = Vec::new();
        if !(role.takes_turns && takes_one) {
            return Ok(after);
        }
        for at in role.members().filter(|&at| at != member) {
            let (other, Track { phase, last, .. }) = (&self.cast.members[at], self.track(at));
            let is_in_the_way = if other.stays {
                let is_yet_to_grow = *phase == Phase::Planned && other.partner.is_none();
                self.is_away(at) || (track.is_swapping && is_yet_to_grow)
            } else {
                (Phase::Draining..Phase::Stopped).contains(phase)
                    && other.phase_at_start() == Phase::Ready
            };
            if is_in_the_way {
                return Err(Blocked);
            }
            after.extend(last);
        }
        Ok(after)
    }
}
