//! Withdraws failed members from their importers' lists. The supervisor makes no other repair while
//! a change is running or a user's change is unfinished.

use std::collections::BTreeSet;

use ancor_compiler::lower::Intent;
use ancor_compiler::planner::{self, Scope};
use ancor_compiler::system::{Failure, Faults};

use super::{ChangeStatus, DecisionKind, RoundContext, SupervisorIntent};
use crate::state::Verdict;

const BACKOFF_KEY: &str = "relist";

impl RoundContext<'_> {
    pub(super) fn withdrawal(&mut self) -> Option<SupervisorIntent> {
        let awaits_user = self.input.status == ChangeStatus::AwaitingUser;
        let intent =
            self.withdraw_failed().or_else(|| awaits_user.then(|| self.finish_withdrawal())?)?;
        if awaits_user {
            // The withdrawal creates the next revision. Mark both revisions as reported, so that
            // the same unfinished change is not reported again.
            let revisions = [intent.revision, intent.revision + 1];
            let reported = revisions
                .map(|it| self.decision(DecisionKind::Failed, &format!("revision {it}"), ""));
            self.state.keep_new("unfinished", reported);
        }
        Some(intent)
    }

    fn withdraw_failed(&mut self) -> Option<SupervisorIntent> {
        let answering = self.health_summary(&self.indexes()).answering;
        let (mut faults, mut decisions) = (Faults::default(), Vec::new());
        // Leaving members are included, because they stay listed until the change reaches them.
        for (name, mut members) in self.model.by_role() {
            let role = self.target.blueprint.roles.get(name);
            let Some(role) = role.filter(|it| !it.policy.repair.actions.is_empty()) else {
                continue;
            };
            members.retain(|it| it.is_in_service());
            let has_peer = |verdict| members.iter().any(|it| self.verdict(it) == verdict);
            // A member whose new data is being watched has no check, but is better than a dead one.
            let (has_healthy, has_unchecked) = (has_peer(Some(Verdict::Healthy)), has_peer(None));
            let (mut own, mut logged) = (Faults::default(), Vec::new());
            for it in &members {
                let Some(verdict) = self.verdict(it) else { continue };
                let is_confirmed =
                    verdict != Verdict::Unreachable || answering.contains(&it.placement.site);
                let has_substitute = has_healthy || has_unchecked && verdict.is_dead();
                if is_confirmed
                    && has_substitute
                    && let Some(why) = self.failure_of(it, role)
                {
                    logged.push(self.decision(DecisionKind::Withdraw, &it.placement.name, &why));
                    own.failed.insert(it.placement.id.clone(), Failure { why, remedy: None });
                }
            }
            if !own.is_empty() && planner::can_withdraw(self.model, self.target, &own) {
                decisions.extend(logged);
                faults.failed.extend(own.failed);
            }
        }
        // The request is repeated in every round until the change acts on it, but is logged once.
        let decisions = self.state.keep_new("withdrawing", decisions);
        (!faults.is_empty()).then(|| self.new_intent(Intent::Repair(faults), decisions))
    }

    /// Resumes a withdrawal that was interrupted, or that failed on an importer.
    fn finish_withdrawal(&mut self) -> Option<SupervisorIntent> {
        let plan = planner::plan_list_update(self.model, self.target, &Scope::unrestricted());
        let touched: BTreeSet<_> =
            plan.steps.iter().filter_map(|it| it.action.instance()).collect();
        let failed = touched.into_iter().map(|id| &self.model.instances[id]).filter_map(|it| {
            let error = it.error.as_ref().filter(|_| it.is_in_service())?;
            let why = format!("it failed to apply its updated member list: {error}");
            Some(self.decision(DecisionKind::Failed, &it.placement.name, why))
        });
        let failed: Vec<_> =
            failed.filter(|_| self.state.backoffs.contains_key(BACKOFF_KEY)).collect();
        self.report_once(BACKOFF_KEY, failed);
        if plan.steps.is_empty() {
            self.state.backoffs.remove(BACKOFF_KEY);
            return None;
        }
        self.intent_if_due(BACKOFF_KEY, Intent::Repair(Faults::default()), Vec::new())
    }
}
