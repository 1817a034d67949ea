//! Drift that no check shows: rules, public addresses and the jump host.

use ancor_compiler::lower::Intent;
use ancor_compiler::name::RoleName;
use ancor_compiler::system::Faults;
use ancor_sites::NAME as JUMP_HOST;
use ancor_sites::layout::DriftKind;

use super::{ChangeStatus, DecisionKind, RoundContext, SupervisorIntent};

const BACKOFF_KEY: &str = "drift";

impl RoundContext<'_> {
    pub(super) fn correct_drift(&mut self) -> Option<SupervisorIntent> {
        let found = self.input.drift.filter(|_| self.input.status == ChangeStatus::Idle)?;
        let (mut faults, mut restored, mut unrestored) =
            (Faults::default(), Vec::new(), Vec::new());
        let is_repaired = |role: &RoleName| {
            self.target
                .blueprint
                .roles
                .get(role)
                .is_some_and(|it| !it.policy.repair.actions.is_empty())
        };
        for drift in found {
            let instance = self.model.instance_named(&drift.subject);
            let role =
                instance.map_or(drift.subject.as_str().into(), |it| it.placement.role.clone());
            let is_restored = match (drift.kind, instance) {
                (DriftKind::Stray, _) => false,
                _ if drift.subject == JUMP_HOST => true,
                // Its check has this, or it gets all anew when it joins again.
                (
                    DriftKind::Missing
                    | DriftKind::Stopped
                    | DriftKind::Unreachable
                    | DriftKind::Transient,
                    Some(_),
                ) => {
                    continue;
                }
                (_, Some(it)) if it.failure.is_some() => continue,
                (DriftKind::Rules, _) if is_repaired(&role) => {
                    faults.firewalls.insert(role);
                    true
                }
                (DriftKind::Detached, Some(it)) if is_repaired(&role) => {
                    faults.addresses.insert(it.placement.id.clone());
                    true
                }
                _ => false,
            };
            match is_restored {
                true => restored.push(self.decision(
                    DecisionKind::Restore,
                    &drift.subject,
                    &drift.detail,
                )),
                false => {
                    let kind = if drift.kind == DriftKind::Stray {
                        DecisionKind::Wait
                    } else {
                        DecisionKind::Failed
                    };
                    unrestored.push(self.decision(kind, &drift.subject, &drift.detail));
                }
            }
        }
        self.report_once("drift", unrestored);
        if !restored.is_empty() {
            return self.intent_unless_backing_off(
                BACKOFF_KEY.into(),
                Intent::Repair(faults),
                restored,
            );
        }
        if self.state.backoffs.remove(BACKOFF_KEY).is_some() {
            self.report(
                DecisionKind::Repaired,
                &self.input.environment.name,
                "its rules and addresses are as planned again",
            );
        }
        None
    }
}
