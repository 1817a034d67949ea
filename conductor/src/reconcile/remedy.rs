//! What to try next for one failed instance.

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::policy::Remedy;
use ancor_compiler::system::{Instance, Phase};
use ancor_sites::layout::DriftKind;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::state::Backoff;
use super::{Mode, RoundContext};
use crate::error::HALTED;
use crate::state::health::Verdict;

/// The failures of one role and index. It outlasts a repair, so that a repair that does not hold is
/// followed by a harsher one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Incident {
    pub last: Option<(Remedy, Backoff)>,
    pub has_tried_failover: bool,
    pub is_given_up: bool,
    /// Since when it has been well again.
    pub closed_at: Option<Timestamp>,
    /// Checks passed in a row, if one has not passed since the last try.
    pub passes: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum NextStep {
    Try(Remedy),
    FailOver,
    /// It has come back by itself, and has only to join again. That does not count as a try.
    Rejoin(Remedy),
    BackOff(Remedy),
    GiveUp(&'static str),
}

impl Incident {
    pub fn record_attempt(&mut self, what: NextStep, now: Timestamp) {
        self.passes = None;
        self.has_tried_failover |= what == NextStep::FailOver;
        if let NextStep::Try(remedy) = what {
            let repeats = self.last.filter(|it| it.0 >= remedy).map_or(0, |it| it.1.repeats + 1);
            self.last = Some((remedy, Backoff { repeats, at: now }));
        }
    }

    pub fn reset_attempts(&mut self) {
        (self.last, self.has_tried_failover, self.is_given_up) = (None, false, false);
    }
}

/// The key of its case.
pub(crate) fn slot_of(instance: &Instance) -> String {
    format!("{} {}", instance.placement.role, instance.placement.index)
}

pub(super) fn is_ready(instance: &Instance) -> bool {
    instance.phase == Phase::Ready && instance.failure.is_none()
}

impl RoundContext<'_> {
    pub(super) fn next_remedy(
        &self,
        role: &RoleBlueprint,
        instance: &Instance,
        incident: &Incident,
    ) -> NextStep {
        let policy = &role.policy.repair;
        if self.input.mode == Mode::Unattended && self.may_come_back(instance) {
            return NextStep::BackOff(Remedy::Replace);
        }
        // A user has halted the last try, which says nothing about its remedy.
        let run = self.input.environment.run.as_ref();
        let was_halted = run.is_some_and(|it| it.error.as_deref() == Some(HALTED));
        if let Some((last, _)) = incident.last.filter(|it| was_halted && it.0 < Remedy::Replace)
            && !is_ready(instance)
            && instance.error.is_none()
        {
            return NextStep::Rejoin(last);
        }
        if self.restarts_first(role, instance, incident) {
            return NextStep::Try(Remedy::Restart);
        }
        if policy.actions.contains(&Remedy::Replace)
            && !incident.has_tried_failover
            && self.can_fail_over(role)
            && !self.has_dead_replica(role)
        {
            return NextStep::FailOver;
        }
        let remedies = match self.remedies(role, instance) {
            Ok(remedies) => remedies,
            Err(why) => return NextStep::GiveUp(why),
        };
        let (mildest, harshest) = (remedies[0], remedies[remedies.len() - 1]);
        let Some((last, backoff_key)) = incident.last else { return NextStep::Try(mildest) };
        let retries = if self.input.mode == Mode::Unattended { policy.retries } else { 0 };
        match remedies.into_iter().find(|it| *it > last) {
            _ if mildest < Remedy::Replace && incident.passes >= Some(policy.after) => {
                NextStep::Rejoin(mildest)
            }
            Some(harsher) => NextStep::Try(harsher),
            None if backoff_key.repeats >= retries => {
                NextStep::GiveUp("every repair has been tried")
            }
            None if backoff_key.has_elapsed(self.input) => NextStep::Try(harshest),
            None => NextStep::BackOff(harshest),
        }
    }

    /// Whether it does not answer while its cloud reports a passing state, such as a reboot.
    pub(super) fn may_come_back(&self, instance: &Instance) -> bool {
        let mut drift = self.input.drift.into_iter().flatten();
        self.verdict(instance) == Some(Verdict::Unreachable)
            && drift
                .any(|it| it.kind == DriftKind::Transient && it.subject == instance.placement.name)
    }

    /// A master that has crashed has writes that its replicas may lack, and a restart keeps those. It
    /// is failed over only if it does not come back, or keeps crashing.
    fn restarts_first(
        &self,
        role: &RoleBlueprint,
        instance: &Instance,
        incident: &Incident,
    ) -> bool {
        // A service that Puppet or Ansible has started shows its crash only by failing its check.
        let has_crashed = matches!(
            self.verdict(instance),
            Some(Verdict::Exited | Verdict::Stopped | Verdict::Failing)
        );
        let has_tries_left = incident.last.is_none_or(|(remedy, backoff_key)| {
            let has_come_back =
                is_ready(instance) && backoff_key.repeats < role.policy.repair.retries;
            remedy < Remedy::Restart || remedy == Remedy::Restart && has_come_back
        });
        role.failover.is_some()
            && has_crashed
            && has_tries_left
            && self.remedies(role, instance).is_ok_and(|it| it.contains(&Remedy::Restart))
    }

    /// The role's actions that can help and lose nothing, of which there is at least one.
    fn remedies(
        &self,
        role: &RoleBlueprint,
        instance: &Instance,
    ) -> Result<Vec<Remedy>, &'static str> {
        let (actions, placement) = (&role.policy.repair.actions, &instance.placement);
        if actions.is_empty() {
            return Err("its role has `repair: never`");
        }
        let is_lost = |id: &str| {
            self.input
                .drift
                .into_iter()
                .flatten()
                .any(|it| it.kind == DriftKind::Missing && it.subject == id)
        };
        let obstacle = match placement.volumes.is_empty() {
            _ if !actions.contains(&Remedy::Replace) => {
                Some("its role's `actions` do not have `replace`")
            }
            _ if self.can_fail_over(role) => None,
            _ if self.target.blueprint.is_replica(&placement.role)
                || !instance.has_served && placement.promoted_from.is_none() =>
            {
                None
            }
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

    /// It may be the one that is furthest ahead.
    fn has_dead_replica(&self, role: &RoleBlueprint) -> bool {
        let replicas = self
            .model
            .instances
            .values()
            .filter(|it| Some(&it.placement.role) == role.failover.as_ref());
        replicas
            .filter(|it| !self.is_given_up(it))
            .any(|it| matches!(self.verdict(it), Some(Verdict::Exited | Verdict::Stopped)))
    }

    pub(super) fn is_given_up(&self, instance: &Instance) -> bool {
        self.state.incidents.get(&slot_of(instance)).is_some_and(|it| it.is_given_up)
    }

    /// A replica's ready check may fail only because its master is gone.
    pub(super) fn can_fail_over(&self, role: &RoleBlueprint) -> bool {
        let Some(replicas) = &role.failover else { return false };
        self.model.instances.values().any(|it| {
            let answers = matches!(self.verdict(it), Some(Verdict::Healthy | Verdict::Failing));
            it.placement.role == *replicas && is_ready(it) && answers
        })
    }
}
