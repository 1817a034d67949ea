//! What the supervisor does while a change is running, or a user's change is unfinished: it only takes
//! failed members out of their importers' lists.

use std::collections::BTreeSet;

use ancor_compiler::lower::Intent;
use ancor_compiler::name::RoleName;
use ancor_compiler::planner::{self, Scope};
use ancor_compiler::system::{Failure, Faults, Instance};

use super::{DecisionKind, Desk, Order, Standing};
use crate::health::Verdict;

const PACE: &str = "relist";

impl<'a> Desk<'a> {
    pub(super) fn withdrawal(&mut self) -> Option<Order> {
        let is_held = self.scene.standing == Standing::Held;
        let order =
            self.withdraw_failed().or_else(|| is_held.then(|| self.finish_withdrawal())?)?;
        if is_held {
            // The withdrawal makes the next revision. That the change is then still unfinished is no news.
            let next = format!("revision {}", order.revision + 1);
            self.memory.news("unfinished", [self.decision(DecisionKind::Failed, next, "")]);
        }
        Some(order)
    }

    fn withdraw_failed(&mut self) -> Option<Order> {
        let (answering, imported) =
            (self.census(&self.slots()).answering, self.correctable_lists());
        let (mut faults, mut decisions) = (Faults::default(), Vec::new());
        // A member that is to leave is in the lists too, for as long as the change takes to get to it.
        for (name, members) in self.model.by_role().into_iter().filter(|it| imported.contains(it.0))
        {
            let role = self.target.blueprint.roles.get(name);
            let Some(role) = role.filter(|it| !it.policy.repair.actions.is_empty()) else {
                continue;
            };
            // A member whose new data is being watched has no check.
            let in_service = members.into_iter().filter(|it| it.is_in_service());
            let (serving, doubted): (Vec<_>, Vec<_>) =
                in_service.partition(|it| self.verdict(it).is_none_or(|it| it == Verdict::Healthy));
            for it in doubted.into_iter().filter(|_| !serving.is_empty()) {
                let is_believed = self.verdict(it) != Some(Verdict::Unreachable)
                    || answering.contains(&it.placement.site);
                if let Some(why) = self.failure_of(it, role).filter(|_| is_believed) {
                    decisions.push(self.decision(DecisionKind::Withdraw, &it.placement.name, &why));
                    faults.failed.insert(it.placement.id.clone(), Failure { why, remedy: None });
                }
            }
        }
        // A running change is asked in every round, until it has done it.
        let decisions = self.memory.news("withdrawing", decisions);
        (!faults.is_empty()).then(|| self.order_of(Intent::Repair(faults), decisions))
    }

    /// Goes on with a withdrawal that was interrupted, or that has failed on an importer.
    fn finish_withdrawal(&mut self) -> Option<Order> {
        let scope = Scope { allows_restarts: true, ..Scope::default() };
        let plan = planner::relist(self.model, self.target, &scope);
        let touched: BTreeSet<_> =
            plan.steps.iter().filter_map(|it| it.action.instance()).collect();
        let failed = touched.into_iter().map(|id| &self.model.instances[id]).filter_map(|it| {
            let why = format!(
                "it has not taken its corrected list: {}",
                it.error.as_ref().filter(|_| it.is_in_service())?
            );
            Some(self.decision(DecisionKind::Failed, &it.placement.name, why))
        });
        let failed: Vec<_> = failed.filter(|_| self.memory.paces.contains_key(PACE)).collect();
        self.say_once(PACE, failed);
        if plan.steps.is_empty() {
            self.memory.paces.remove(PACE);
            return None;
        }
        self.paced(PACE.into(), Intent::Repair(Faults::default()), Vec::new())
    }

    /// The roles with an importer that can take another list: by a reload, or by a restart beside a peer.
    fn correctable_lists(&self) -> BTreeSet<&'a RoleName> {
        let (model, mut imported) = (self.model, BTreeSet::new());
        for mut members in model.by_role().into_values() {
            members.retain(|it| it.is_in_service());
            let takes_list = |it: &&&Instance| {
                let build = model.build_of(it);
                !build.method.is_baked() && (members.len() > 1 || !build.restarts_on_change())
            };
            let configs = members.iter().filter(takes_list).filter_map(|it| it.published.as_ref());
            imported.extend(configs.flat_map(|it| it.views.keys()));
        }
        imported
    }
}
