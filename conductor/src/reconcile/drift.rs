//! Corrects the drift that checks cannot see: firewall rules, public addresses and the jump host.

use ancor_compiler::lower::Intent;
use ancor_compiler::name::RoleName;
use ancor_compiler::system::Faults;
use ancor_sites::JUMP_HOST;
use ancor_sites::layout::DriftKind::{
    Detached, Missing, Rules, Stopped, Stray, Transient, Unreachable,
};

use super::{ChangeStatus, DecisionKind, RoundContext, SupervisorIntent};

const BACKOFF_KEY: &str = "drift";

impl RoundContext<'_> {
    pub(super) fn correct_drift(&mut self) -> Option<SupervisorIntent> {
        let found = self.input.drift.filter(|_| self.input.status == ChangeStatus::Idle)?;
        let (mut faults, mut restored, mut unrestored) =
            (Faults::default(), Vec::new(), Vec::new());
        let roles = &self.target.blueprint.roles;
        let is_repaired = |role: &RoleName| {
            roles.get(role).is_some_and(|it| !it.policy.repair.actions.is_empty())
        };
        for drift in found {
            let instance = self.model.instance_named(&drift.subject);
            let role =
                instance.map_or(drift.subject.as_str().into(), |it| it.placement.role.clone());
            let is_restored = match (drift.kind, instance) {
                (Stray, _) => false,
                _ if drift.subject == JUMP_HOST => true,
                // Checks cover these kinds, and a failed instance is set up again when it rejoins.
                (Missing | Stopped | Unreachable | Transient, Some(_)) => continue,
                (_, Some(it)) if it.failure.is_some() => continue,
                (Rules, _) if is_repaired(&role) => {
                    faults.firewalls.insert(role);
                    true
                }
                (Detached, Some(it)) if is_repaired(&role) => {
                    faults.addresses.insert(it.placement.id.clone());
                    true
                }
                _ => false,
            };
            let decision = |kind| self.decision(kind, &drift.subject, &drift.detail);
            match drift.kind {
                _ if is_restored => restored.push(decision(DecisionKind::Restore)),
                Stray => unrestored.push(decision(DecisionKind::Wait)),
                _ => unrestored.push(decision(DecisionKind::Failed)),
            }
        }
        self.report_once("drift", unrestored);
        if !restored.is_empty() {
            return self.intent_if_due(BACKOFF_KEY, Intent::Repair(faults), restored);
        }
        if self.state.backoffs.remove(BACKOFF_KEY).is_some() {
            let reason = "its firewall rules and addresses match the plan again";
            self.report(DecisionKind::Repaired, &self.input.environment.name, reason);
        }
        None
    }
}
