//! Replaces the instances that have outlived their role's rotation period.

use ancor_compiler::lower::Intent;
use ancor_compiler::yaml::duration;

use super::scale::ScalingState;
use super::{DecisionKind, RoundContext, SupervisorIntent, since};

impl RoundContext<'_> {
    /// Rotates one role at a time, starting with the role that has the oldest overdue instance.
    pub(super) fn rotate(&mut self) -> Option<SupervisorIntent> {
        let (before, now) = (std::mem::take(&mut self.state.first_seen), self.input.now);
        let mut overdue = Vec::new();
        for (name, role) in &self.target.blueprint.roles {
            let Some(rotation) = role.policy.rotation else { continue };
            let members = self.target.instances_of(name);
            let first_seen =
                members.iter().map(|it| (before.get(&it.id).copied().unwrap_or(now), it));
            self.state.first_seen.extend(first_seen.clone().map(|(at, it)| (it.id.clone(), at)));
            let due = first_seen.filter(|(at, it)| since(*at, now) >= rotation.lifetime_of(&it.id));
            let due: Vec<_> = due.collect();
            if let Some(oldest) = due.iter().map(|(at, it)| (*at, &it.id)).min()
                && members.len() == self.target.count_of(name)
            {
                overdue.push((oldest, due));
            }
        }
        let is_alive = |id: &str| self.model.instances.contains_key(id);
        self.state.backoffs.retain(|key, _| key.strip_prefix("rotate ").is_none_or(is_alive));
        if !self.is_all_healthy() || self.state.scaling.values().any(ScalingState::is_rising) {
            return None;
        }
        overdue.sort_by_key(|it| it.0);
        overdue.into_iter().find_map(|((_, oldest), due)| {
            let decisions = due.iter().map(|(at, it)| {
                let age = duration::text(since(*at, now));
                self.decision(DecisionKind::Rotate, &it.name, format!("it is {age} old"))
            });
            let intent = Intent::Rotate(due.iter().map(|it| it.1.id.clone()).collect());
            self.intent_if_due(&format!("rotate {oldest}"), intent, decisions.collect())
        })
    }
}
