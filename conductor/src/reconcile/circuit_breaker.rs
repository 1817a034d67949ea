//! When much looks down at once, the likelier fault is in the looking.

use std::collections::BTreeMap;

use ancor_compiler::name::InstanceId;
use ancor_compiler::yaml::duration;
use serde::{Deserialize, Serialize};

use super::state::since;
use super::{DecisionKind, RoundContext};
use crate::state::health::Health;

const AGREEING_ROUNDS: u32 = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CircuitBreaker {
    pub reason: String,
    /// Those that have been down in any round since many last came back.
    down: BTreeMap<InstanceId, Health>,
    agreeing: u32,
}

impl RoundContext<'_> {
    pub(super) fn update_circuit_breaker(&mut self) {
        let (input, settings) = (self.input, self.input.settings);
        let in_service = |id| self.model.instances.get(id).is_some_and(|it| it.failure.is_none());
        let health = input
            .checks
            .iter()
            .filter(|it| in_service(it.0))
            .map(|(id, it)| (id.clone(), it.verdict.health()));
        let mut down: BTreeMap<_, _> = health.filter(|it| it.1 != Health::Healthy).collect();
        self.state.accepted.retain(|id| down.contains_key(id));
        down.retain(|id, _| !self.state.accepted.contains(id));

        let all =
            self.model.instances.values().filter(|it| !it.placement.site.is_external()).count();
        let are_many = |count: usize| {
            count >= settings.brake_count && count * 100 > all * settings.brake_percent
        };
        let away =
            self.state.at.map(|it| since(it, input.began)).filter(|it| *it > settings.absence());
        if away.is_some() {
            self.state.forget_checks();
        }
        let Some(mut circuit_breaker) = self.state.circuit_breaker.take() else {
            let reason = match away {
                Some(time) => format!("the supervisor has been away for {}", duration::text(time)),
                None if are_many(down.len()) => {
                    format!("{} of {all} instances look down", down.len())
                }
                None => return,
            };
            let alert =
                format!("{reason}. Nothing is withdrawn or destroyed until fresh checks agree");
            self.report(DecisionKind::CircuitBreaker, &input.environment.name, alert);
            self.state.circuit_breaker = Some(CircuitBreaker { reason, down, agreeing: 0 });
            return;
        };

        // Silence agrees with nothing, however long it lasts.
        let unknown = down.values().filter(|it| **it == Health::Unknown).count();
        // A few whose checks come and go do not unsettle what is known of the rest.
        let has_spread = down.keys().any(|id| !circuit_breaker.down.contains_key(id));
        let recovered = circuit_breaker.down.keys().filter(|id| !down.contains_key(*id)).count();
        let agrees =
            !are_many(down.len()) || !(has_spread || are_many(recovered) || are_many(unknown));
        circuit_breaker.agreeing =
            if agrees && away.is_none() { circuit_breaker.agreeing + 1 } else { 0 };
        if circuit_breaker.agreeing < AGREEING_ROUNDS {
            if are_many(recovered) {
                circuit_breaker.down.clear();
            }
            circuit_breaker.down.extend(down);
            self.state.circuit_breaker = Some(circuit_breaker);
            return;
        }
        let reason = format!("{AGREEING_ROUNDS} rounds of checks agree, with {} down", down.len());
        self.report(DecisionKind::Release, &input.environment.name, reason);
        self.state.streaks.values_mut().for_each(|it| it.unknown = 0);
        self.state.accepted.extend(down.into_keys());
    }
}
