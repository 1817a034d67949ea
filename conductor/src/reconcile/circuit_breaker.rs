//! Suspends automatic actions when many instances look down at once. The fault is then more likely
//! in the supervisor's own connection than in the instances.

use std::collections::BTreeMap;

use ancor_compiler::name::InstanceId;
use ancor_compiler::yaml::duration;
use serde::{Deserialize, Serialize};

use super::{DecisionKind, RoundContext, since};
use crate::state::Health;

const AGREEING_ROUNDS: u32 = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CircuitBreaker {
    pub reason: String,
    /// Every instance that has been down in some round since the last mass recovery.
    down: BTreeMap<InstanceId, Health>,
    agreeing: u32,
}

impl RoundContext<'_> {
    pub(super) fn update_circuit_breaker(&mut self) {
        let (input, settings) = (self.input, self.input.settings);
        let in_service =
            |id: &InstanceId| self.model.instances.get(id).is_some_and(|it| it.failure.is_none());
        let health = input.checks.iter().map(|(id, it)| (id.clone(), it.verdict.health()));
        let mut down: BTreeMap<_, _> =
            health.filter(|(id, it)| *it != Health::Healthy && in_service(id)).collect();
        self.state.accepted.retain(|id| down.contains_key(id));
        down.retain(|id, _| !self.state.accepted.contains(id));

        let all =
            self.model.instances.values().filter(|it| !it.placement.site.is_external()).count();
        let are_many = |count: usize| {
            count >= settings.brake_count && count * 100 > all * settings.brake_percent
        };
        let elapsed = self.state.at.map(|it| since(it, input.began));
        let away = elapsed.filter(|it| *it > settings.stale_after());
        if away.is_some() {
            self.state.forget_checks();
        }
        let Some(mut breaker) = self.state.circuit_breaker.take() else {
            let reason = match away {
                Some(time) => format!("no supervisor has run for {}", duration::text(time)),
                None if are_many(down.len()) => {
                    format!("{} of {all} instances look down", down.len())
                }
                None => return,
            };
            let alert = format!(
                "{reason}. Automatic actions are suspended until the checks are consistent"
            );
            self.report(DecisionKind::CircuitBreaker, &input.environment.name, alert);
            self.state.circuit_breaker = Some(CircuitBreaker { reason, down, agreeing: 0 });
            return;
        };

        // Many unreachable instances never count as agreement, however long that lasts.
        let unknown = down.values().filter(|it| **it == Health::Unknown).count();
        // `breaker.down` accumulates, so that a few flapping instances do not restart the count.
        let has_spread = down.keys().any(|id| !breaker.down.contains_key(id));
        let recovered = breaker.down.keys().filter(|id| !down.contains_key(*id)).count();
        let agrees =
            !are_many(down.len()) || !(has_spread || are_many(recovered) || are_many(unknown));
        breaker.agreeing = if agrees && away.is_none() { breaker.agreeing + 1 } else { 0 };
        if breaker.agreeing < AGREEING_ROUNDS {
            if are_many(recovered) {
                breaker.down.clear();
            }
            breaker.down.extend(down);
            self.state.circuit_breaker = Some(breaker);
            return;
        }
        let count = down.len();
        let reason = format!("{AGREEING_ROUNDS} rounds of checks agree, with {count} down");
        self.report(DecisionKind::Release, &input.environment.name, reason);
        self.state.streaks.values_mut().for_each(|it| it.unknown = 0);
        self.state.accepted.extend(down.into_keys());
    }
}
