//! Tracks the state of one member as steps are added to the draft.

use std::ops::Range;

use super::data::Data;
use super::input::{Key, Member};
use crate::plan::{Operation, StepId};
use crate::system::{Exposure, Phase};

#[derive(Clone, Default)]
pub(super) struct MemberState {
    /// A destroyed member goes back to `Planned`.
    pub phase: Phase,
    /// The member's latest step. A member's steps always run in sequence.
    pub last: Option<StepId>,
    pub started: Option<StepId>,
    /// Whether the member starts with lists of the members ready by then, instead of early lists.
    pub is_late: bool,
    pub drained: Option<StepId>,
    pub backup: Option<StepId>,
    /// The step of this member that its role's next list must wait for.
    pub awaited: Option<StepId>,
    /// The generations of the role's member list that include this member.
    pub listed: Vec<Range<u64>>,
    pub is_withdrawn: bool,
    /// Whether the member is being reloaded or restarted with new data.
    pub is_changing: bool,
    pub has_changed: bool,
    /// Whether the member must restart, whatever data it gets.
    pub awaits_restart: bool,
    /// Whether the member must be configured, whatever data it gets.
    pub awaits_rerun: bool,
    /// The latest data that the member was given. It is cleared when the member stops.
    pub data: Option<Data>,
    /// Whether the member may still be using earlier data, or may be broken by the latest data.
    pub is_unconfirmed: bool,
    pub generation: u64,
    pub exposure: Option<Exposure>,
    /// Whether the member is on either side of a handover of volumes from a ready member.
    pub in_handover: bool,
    pub volumes_freed: Option<StepId>,
    /// Whether this replica's machine now belongs to a new master. `promotion` is that step.
    pub is_promoted: bool,
    pub promotion: Option<StepId>,
}

/// What a member has to do next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Task {
    Start,
    Check,
    /// The member is ready, but does not have its final data.
    Refresh,
    Serve,
    Drain,
    Stop,
    Destroy,
    Gone,
}

impl Task {
    pub fn is_open(self) -> bool {
        !matches!(self, Task::Serve | Task::Gone)
    }
}

impl MemberState {
    pub fn at_start(member: &Member) -> Self {
        let Some(before) = member.before else { return Self::default() };
        Self {
            phase: before.phase,
            is_unconfirmed: !before.unconfirmed.is_empty(),
            generation: before.published.as_ref().map_or(0, |config| config.generation),
            exposure: before.exposure.clone(),
            is_promoted: before.promoted_to.is_some(),
            awaits_restart: member.must_restart,
            awaits_rerun: member.must_rerun,
            ..Self::default()
        }
    }

    pub fn follow(&mut self, step: StepId, operation: &Operation) {
        self.last = Some(step);
        self.awaits_rerun &= !matches!(operation, Operation::Configure { .. });
        match operation {
            Operation::Create | Operation::Promote => self.phase = Phase::Created,
            Operation::CatchUp
            | Operation::Demote
            | Operation::Fence
            | Operation::Migrate
            | Operation::Job { .. }
            | Operation::Restore { .. }
            | Operation::Observe => {}
            Operation::Backup => self.backup = Some(step),
            Operation::Configure { .. } if self.phase == Phase::Ready => {}
            Operation::Configure { .. } => self.phase = Phase::Configuring,
            Operation::Start => (self.phase, self.started) = (Phase::Started, Some(step)),
            Operation::Ready { .. } => {
                if self.phase != Phase::Ready {
                    (self.awaited, self.drained) = (Some(step), None);
                }
                (self.phase, self.is_unconfirmed) = (Phase::Ready, false);
            }
            Operation::Expose { address } => {
                self.exposure = Some(Exposure { value: *address, settled: true });
            }
            Operation::Unexpose { .. } => self.exposure = None,
            Operation::Drain => (self.phase, self.drained) = (Phase::Draining, Some(step)),
            Operation::Stop => {
                self.is_late |= self.started.is_some();
                self.awaits_restart = false;
                (self.phase, self.data, self.is_unconfirmed) = (Phase::Stopped, None, false);
            }
            Operation::Resign => {
                (self.phase, self.drained, self.data) = (Phase::Stopped, Some(step), None)
            }
            Operation::Detach => (self.phase, self.volumes_freed) = (Phase::Destroying, Some(step)),
            Operation::Destroy | Operation::Release => {
                (self.phase, self.exposure) = (Phase::Planned, None);
                self.volumes_freed = self.volumes_freed.or(Some(step));
            }
        }
    }

    /// Whether the member must be configured even with the data that it has.
    pub fn needs_configure(&self) -> bool {
        self.is_unconfirmed || self.awaits_restart || self.awaits_rerun
    }

    pub fn task(&self, member: &Member, final_data: Key) -> Task {
        let is_final = self.data.as_ref().is_some_and(|data| data.key == final_data);
        match (member.stays, self.phase) {
            (true, Phase::Ready) if is_final && !self.needs_configure() => Task::Serve,
            (true, Phase::Ready) => Task::Refresh,
            (true, Phase::Started) if self.last.is_some() => Task::Check,
            (true, _) => Task::Start,
            (false, Phase::Planned | Phase::Created)
                if member.is_temporary() && !self.is_promoted =>
            {
                Task::Start
            }
            (false, Phase::Started) if member.is_temporary() => Task::Check,
            (false, Phase::Ready) => Task::Drain,
            (false, Phase::Configuring | Phase::Started | Phase::Draining | Phase::Stopping) => {
                Task::Stop
            }
            (false, Phase::Planned) => Task::Gone,
            (false, _) if member.is_suspended => Task::Gone,
            (false, _) => Task::Destroy,
        }
    }

    pub fn list(&mut self, generation: u64, is_added: bool) {
        match self.listed.last_mut() {
            Some(listed) if !is_added => listed.end = generation,
            _ => self.listed.push(generation..u64::MAX),
        }
    }

    pub fn is_listed(&self, generation: u64) -> bool {
        self.listed.iter().rev().any(|listed| listed.contains(&generation))
    }
}
