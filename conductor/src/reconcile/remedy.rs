//! Chooses the next remedy for a failed instance, from the mildest to the harshest.

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::policy::Remedy;
use ancor_compiler::system::{Instance, Phase};
use ancor_sites::layout::DriftKind;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::role_index::RoleIndex;
use super::{Backoff, Mode, RoundContext};
use crate::error::HALTED;
use crate::state::Verdict;

/// The failures of one role and index. An incident outlasts its repair, so that a harsher remedy
/// follows if the instance soon fails again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Incident {
    pub last: Option<(Remedy, Backoff)>,
    pub has_tried_failover: bool,
    pub is_given_up: bool,
    /// When the instance became healthy again.
    pub closed_at: Option<Timestamp>,
    /// Consecutive passed checks. `None` until a check has not passed since the last attempt.
    pub passes: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Next {
    Try(Remedy),
    FailOver,
    /// The instance has recovered and only needs to rejoin, which does not count as an attempt.
    Rejoin(Remedy),
    BackOff(Remedy),
    GiveUp(&'static str),
}

impl Incident {
    pub fn record_attempt(&mut self, step: Next, now: Timestamp) {
        self.passes = None;
        self.has_tried_failover |= step == Next::FailOver;
        if let Next::Try(remedy) = step {
            let repeats = self.last.filter(|it| it.0 >= remedy).map_or(0, |it| it.1.repeats + 1);
            self.last = Some((remedy, Backoff { repeats, at: now }));
        }
    }

    pub fn reset_attempts(&mut self) {
        (self.last, self.has_tried_failover, self.is_given_up) = (None, false, false);
    }
}

/// Returns the key of an instance's incident.
pub(crate) fn role_index_key(instance: &Instance) -> String {
    format!("{} {}", instance.placement.role, instance.placement.index)
}

pub(super) fn is_ready(instance: &Instance) -> bool {
    instance.phase == Phase::Ready && instance.failure.is_none()
}

impl RoundContext<'_> {
    pub(super) fn next_remedy(&self, index: &RoleIndex, incident: &Incident) -> Next {
        let RoleIndex { role, current: instance, .. } = *index;
        let policy = &role.policy.repair;
        if self.input.mode == Mode::Automatic && self.may_come_back(instance) {
            return Next::BackOff(Remedy::Replace);
        }
        // A user halted the last attempt, so the remedy itself has not been shown to fail.
        let run = self.input.environment.run.as_ref();
        let was_halted = run.is_some_and(|it| it.error.as_deref() == Some(HALTED));
        if let Some((last, _)) = incident.last.filter(|it| was_halted && it.0 < Remedy::Replace)
            && !is_ready(instance)
            && instance.error.is_none()
        {
            return Next::Rejoin(last);
        }
        if self.restarts_first(index, incident) {
            return Next::Try(Remedy::Restart);
        }
        if policy.actions.contains(&Remedy::Replace)
            && !incident.has_tried_failover
            && self.can_fail_over(role)
            && !self.has_dead_replica(role)
        {
            return Next::FailOver;
        }
        let remedies = match self.remedies(index) {
            Ok(remedies) => remedies,
            Err(why) => return Next::GiveUp(why),
        };
        let (mildest, harshest) = (remedies[0], remedies[remedies.len() - 1]);
        let Some((last, backoff)) = incident.last else { return Next::Try(mildest) };
        let retries = if self.input.mode == Mode::Automatic { policy.retries } else { 0 };
        match remedies.into_iter().find(|it| *it > last) {
            _ if mildest < Remedy::Replace && incident.passes >= Some(policy.after) => {
                Next::Rejoin(mildest)
            }
            Some(harsher) => Next::Try(harsher),
            None if backoff.repeats >= retries => Next::GiveUp("every repair has been tried"),
            None if backoff.has_elapsed(self.input) => Next::Try(harshest),
            None => Next::BackOff(harshest),
        }
    }

    /// Whether an unreachable instance is in a transient state at its cloud, such as a reboot.
    pub(super) fn may_come_back(&self, instance: &Instance) -> bool {
        self.verdict(instance) == Some(Verdict::Unreachable)
            && self.has_drift(DriftKind::Transient, &instance.placement.name)
    }

    fn has_drift(&self, kind: DriftKind, subject: &str) -> bool {
        self.input.drift.into_iter().flatten().any(|it| it.kind == kind && it.subject == subject)
    }

    /// A crashed master may have writes that its replicas lack, and a restart keeps them. So the
    /// master is failed over only if it does not come back, or keeps crashing.
    fn restarts_first(&self, index: &RoleIndex, incident: &Incident) -> bool {
        let RoleIndex { role, current: instance, .. } = *index;
        // If Puppet or Ansible started the service, a failing check is the only sign of a crash.
        use Verdict::{Exited, Failing, Stopped};
        let has_crashed = matches!(self.verdict(instance), Some(Exited | Stopped | Failing));
        let has_tries_left = incident.last.is_none_or(|(remedy, backoff)| {
            let has_come_back = is_ready(instance) && backoff.repeats < role.policy.repair.retries;
            remedy < Remedy::Restart || remedy == Remedy::Restart && has_come_back
        });
        role.failover.is_some()
            && has_crashed
            && has_tries_left
            && self.remedies(index).is_ok_and(|it| it.contains(&Remedy::Restart))
    }

    /// Returns the role's repair actions that can help and lose no data, or else why there is none.
    fn remedies(&self, index: &RoleIndex) -> Result<Vec<Remedy>, &'static str> {
        let RoleIndex { role, current: instance, .. } = *index;
        let (actions, placement) = (&role.policy.repair.actions, &instance.placement);
        if actions.is_empty() {
            return Err("its role has `repair: never`");
        }
        let is_lost = |id: &str| self.has_drift(DriftKind::Missing, id);
        let obstacle = match placement.volumes.is_empty() {
            _ if !actions.contains(&Remedy::Replace) => {
                Some("its role's `actions` do not include `replace`")
            }
            _ if self.can_fail_over(role) => None,
            _ if self.target.blueprint.is_replica(&placement.role) => None,
            _ if !instance.has_served && placement.promoted_from.is_none() => None,
            true if role.build.options.stateful => Some("a replacement would lose its data"),
            _ if placement.volumes.values().any(|it| is_lost(it.id.as_str())) => {
                Some("its volume is gone, and a replacement would start empty")
            }
            _ => None,
        };
        let needs_replacement =
            matches!(self.verdict(instance), Some(Verdict::Gone | Verdict::Unreachable))
                || role.build.method.is_immutable()
                || instance.is_demoted
                || instance.is_being_promoted()
                || !(Phase::Created..Phase::Destroying).contains(&instance.phase);
        let helps = |it: &Remedy| {
            if *it == Remedy::Replace { obstacle.is_none() } else { !needs_replacement }
        };
        let mut remedies: Vec<_> = actions.iter().copied().filter(helps).collect();
        if role.build.restarts_on_change() && remedies.contains(&Remedy::Restart) {
            remedies.retain(|it| *it != Remedy::Reconfigure);
        }
        if remedies.is_empty() { Err(obstacle.unwrap_or_default()) } else { Ok(remedies) }
    }

    /// Failover waits for a dead replica, because that replica may have the most recent data.
    fn has_dead_replica(&self, role: &RoleBlueprint) -> bool {
        self.model.instances.values().any(|it| {
            let is_dead = matches!(self.verdict(it), Some(Verdict::Exited | Verdict::Stopped));
            Some(&it.placement.role) == role.failover.as_ref() && is_dead && !self.is_given_up(it)
        })
    }

    pub(super) fn is_given_up(&self, instance: &Instance) -> bool {
        self.state.incidents.get(&role_index_key(instance)).is_some_and(|it| it.is_given_up)
    }

    /// A replica with a failing check qualifies, because the lost master may be the only cause.
    pub(super) fn can_fail_over(&self, role: &RoleBlueprint) -> bool {
        let Some(replicas) = &role.failover else { return false };
        self.model.instances.values().any(|it| {
            let answers = matches!(self.verdict(it), Some(Verdict::Healthy | Verdict::Failing));
            it.placement.role == *replicas && is_ready(it) && answers
        })
    }
}
