//! What the supervisor does while a change is running, or a user's change is unfinished: it only takes
//! failed members out of their importers' lists.

use std::collections::BTreeSet;

use ancor_compiler::lower::Intent;
use ancor_compiler::planner::{self, Scope};
use ancor_compiler::system::{Failure, Faults, Instance};

use super::{ChangeStatus, DecisionKind, RoundContext, SupervisorIntent};
use crate::state::health::Verdict;

const BACKOFF_KEY: &str = "relist";

impl RoundContext<'_> {
    pub(super) fn withdrawal(&mut self) -> Option<SupervisorIntent> {
        let awaits_user = self.input.status == ChangeStatus::AwaitingUser;
        let intent =
            self.withdraw_failed().or_else(|| awaits_user.then(|| self.finish_withdrawal())?)?;
        if awaits_user {
            // The withdrawal makes the next revision. That the change is then still unfinished is no news.
            let revisions = [intent.revision, intent.revision + 1];
            let reported = revisions
                .map(|it| self.decision(DecisionKind::Failed, format!("revision {it}"), ""));
            self.state.keep_new("unfinished", reported);
        }
        Some(intent)
    }

    fn withdraw_failed(&mut self) -> Option<SupervisorIntent> {
        let answering = self.health_summary(&self.indexes()).answering;
        let (mut faults, mut decisions) = (Faults::default(), Vec::new());
        // A member that is to leave is in the lists too, for as long as the change takes to get to it.
        for (name, mut members) in self.model.by_role() {
            let role = self.target.blueprint.roles.get(name);
            let Some(role) = role.filter(|it| !it.policy.repair.actions.is_empty()) else {
                continue;
            };
            members.retain(|it| it.is_in_service());
            let has_peer = |verdict| members.iter().any(|it| self.verdict(it) == verdict);
            // A member whose new data is being watched has no check. It is still better than a dead one.
            let (has_healthy, has_unchecked) = (has_peer(Some(Verdict::Healthy)), has_peer(None));
            let failed = members.iter().filter_map(|it| {
                let verdict = self.verdict(it)?;
                let is_confirmed =
                    verdict != Verdict::Unreachable || answering.contains(&it.placement.site);
                let can_go = is_confirmed && (has_healthy || has_unchecked && verdict.is_dead());
                Some((*it, self.failure_of(it, role).filter(|_| can_go)?))
            });
            let failed: Vec<_> = failed.collect();
            let failure = |(it, why): &(&Instance, String)| {
                (it.placement.id.clone(), Failure { why: why.clone(), remedy: None })
            };
            let own = Faults { failed: failed.iter().map(failure).collect(), ..Faults::default() };
            if !own.is_empty() && planner::can_withdraw(self.model, self.target, &own) {
                let withdrawal = |(it, why): &(&Instance, _)| {
                    self.decision(DecisionKind::Withdraw, &it.placement.name, why)
                };
                decisions.extend(failed.iter().map(withdrawal));
                faults.failed.extend(own.failed);
            }
        }
        // A running change is asked in every round, until it has done it.
        let decisions = self.state.keep_new("withdrawing", decisions);
        (!faults.is_empty()).then(|| self.new_intent(Intent::Repair(faults), decisions))
    }

    /// Goes on with a withdrawal that was interrupted, or that has failed on an importer.
    fn finish_withdrawal(&mut self) -> Option<SupervisorIntent> {
        let plan = planner::plan_list_update(self.model, self.target, &Scope::unrestricted());
        let touched: BTreeSet<_> =
            plan.steps.iter().filter_map(|it| it.action.instance()).collect();
        let failed = touched.into_iter().map(|id| &self.model.instances[id]).filter_map(|it| {
            let why = format!(
                "it has not taken its corrected list: {}",
                it.error.as_ref().filter(|_| it.is_in_service())?
            );
            Some(self.decision(DecisionKind::Failed, &it.placement.name, why))
        });
        let failed: Vec<_> =
            failed.filter(|_| self.state.backoffs.contains_key(BACKOFF_KEY)).collect();
        self.report_once(BACKOFF_KEY, failed);
        if plan.steps.is_empty() {
            self.state.backoffs.remove(BACKOFF_KEY);
            return None;
        }
        self.intent_unless_backing_off(
            BACKOFF_KEY.into(),
            Intent::Repair(Faults::default()),
            Vec::new(),
        )
    }
}
