//! What the supervisor does while a change is running, or a user's change is unfinished: it only takes
//! failed members out of their importers' lists.

use ancor_compiler::lower::Intent;
use ancor_compiler::planner;
use ancor_compiler::system::{Failure, Faults};

use super::remedy::is_sound;
use super::{DecisionKind, Desk, Order, Standing};
use crate::health::Verdict;

const PACE: &str = "relist";

impl Desk<'_> {
    pub(super) fn withdrawal(&mut self) -> Option<Order> {
        let slots = self.slots();
        let census = self.census(&slots);
        let (mut faults, mut decisions) = (Faults::default(), Vec::new());
        for slot in slots.iter().filter(|it| is_sound(it.holder) && !self.serves(it.holder)) {
            let placement = &slot.holder.placement;
            let importers = self.target.blueprint.roles.values();
            let mut importers =
                importers.filter(|it| it.wiring.imports.contains_key(&placement.role));
            let is_believed = self.verdict(slot.holder) != Some(Verdict::Unreachable)
                || census.answering.contains(&placement.site);
            let can_be_withdrawn = is_believed
                && census.serving.contains(&placement.role)
                && !slot.role.policy.repair.actions.is_empty()
                && importers
                    .any(|it| !it.build.restarts_on_change() && !it.build.method.is_baked());
            if let Some(why) = self.failure_of(slot).filter(|_| can_be_withdrawn) {
                decisions.push(self.decision(DecisionKind::Withdraw, &placement.name, &why));
                faults.failed.insert(placement.id.clone(), Failure { why, remedy: None });
            }
        }
        // A running change is asked in every round, until it has done it.
        let decisions = self.memory.news("withdrawing", decisions);
        if !faults.is_empty() {
            return Some(self.order_of(Intent::Repair(faults), decisions));
        }
        // An importer may have failed to take its corrected list.
        let is_held = self.scene.standing == Standing::Held;
        if is_held && !planner::relist(self.model, &self.target.limits).steps.is_empty() {
            return self.paced(PACE.into(), Intent::Repair(faults), decisions);
        }
        self.memory.paces.remove(PACE);
        None
    }
}
