//! The state that the supervisor keeps between rounds. It is stored, so that another server can
//! take over. The keys of its maps are stored too, and must not change.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ancor_compiler::name::{Digest, InstanceId, RoleName};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::circuit_breaker::CircuitBreaker;
use super::lifetime::ExpiryWarning;
use super::remedy::Incident;
use super::scale::ScalingState;
use super::{Decision, DecisionKind, RoundInput, SupervisorIntent};
use crate::state::Health;

const MAX_BACKOFF: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SupervisorState {
    pub rounds: u64,
    /// When the last round ended.
    pub at: Option<Timestamp>,
    /// The last committed blueprint, and whether it has been reported as ready.
    pub(super) blueprint: Option<Digest>,
    pub(super) is_announced: bool,
    /// Has an entry only for an instance whose last check did not pass.
    pub(super) streaks: BTreeMap<InstanceId, Streak>,
    /// Keyed by role and index, so that a replacement inherits the incident.
    #[serde(rename = "cases")]
    pub(super) incidents: BTreeMap<String, Incident>,
    #[serde(rename = "brake")]
    pub(super) circuit_breaker: Option<CircuitBreaker>,
    /// Instances that were down when the circuit breaker was released. They do not trip it again.
    pub(super) accepted: BTreeSet<InstanceId>,
    #[serde(rename = "gauges")]
    pub(super) scaling: BTreeMap<RoleName, ScalingState>,
    /// Covers only the roles that are rotated.
    #[serde(rename = "born")]
    pub(super) first_seen: BTreeMap<InstanceId, Timestamp>,
    pub(super) warning: Option<ExpiryWarning>,
    #[serde(rename = "paces")]
    pub(super) backoffs: BTreeMap<String, Backoff>,
    /// For each topic, the conditions that have been reported and still hold.
    #[serde(rename = "said")]
    reported: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Streak {
    /// The number of failed checks since the last one that passed.
    pub failed: u32,
    /// The number of consecutive checks that got no answer.
    pub unknown: u32,
}

/// An exponential backoff. `at` is the time of the last attempt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Backoff {
    pub repeats: u32,
    pub at: Timestamp,
}

impl SupervisorState {
    pub fn circuit_breaker_reason(&self) -> Option<&str> {
        self.circuit_breaker.as_ref().map(|it| it.reason.as_str())
    }

    /// Counts an intent as attempted, even if it was refused, and returns the decisions to log.
    pub fn record_intent(
        &mut self,
        intent: SupervisorIntent,
        refusal: Option<String>,
        now: Timestamp,
    ) -> Vec<Decision> {
        self.at = Some(now);
        for (key, step) in intent.attempts {
            self.incidents.entry(key).or_default().record_attempt(step, now);
        }
        if let Some(backoff_key) = intent.backoff_key {
            let repeats = self.backoffs.get(&backoff_key).map_or(0, |it| it.repeats + 1);
            self.backoffs.insert(backoff_key, Backoff { repeats, at: now });
        }
        let mut decisions = intent.decisions;
        let subject = decisions.first().map(|it| it.subject.clone()).unwrap_or_default();
        let Some(reason) = refusal else {
            self.reported.remove("refused");
            return decisions;
        };
        decisions.retain(|it| it.kind != DecisionKind::Remove);
        if self.reported.entry("refused".into()).or_default().insert(subject.clone()) {
            decisions.push(Decision { at: now, kind: DecisionKind::Refused, subject, reason });
        }
        decisions
    }

    /// Returns the decisions that were not in the last call for this topic. The stored key contains
    /// the Rust name of the decision's kind.
    pub(super) fn keep_new(
        &mut self,
        topic: &str,
        decisions: impl IntoIterator<Item = Decision>,
    ) -> Vec<Decision> {
        let (before, mut now) = (self.reported.remove(topic).unwrap_or_default(), BTreeSet::new());
        let is_new = |it: &Decision| {
            let key = format!("{:?} {}", it.kind, it.subject);
            now.insert(key.clone()) && !before.contains(&key)
        };
        let new = decisions.into_iter().filter(is_new).collect();
        self.reported.extend((!now.is_empty()).then(|| (topic.into(), now)));
        new
    }

    /// Moves every future time back to `now`. Such a time comes from a clock that was fast, here or
    /// on another server, and would stall every delay that is measured from it.
    pub(super) fn clamp_future_times(&mut self, now: Timestamp) {
        let attempts = self.incidents.values_mut().flat_map(|incident| {
            incident.last.iter_mut().map(|it| &mut it.1.at).chain(&mut incident.closed_at)
        });
        let times = attempts
            .chain(self.backoffs.values_mut().map(|it| &mut it.at))
            .chain(self.scaling.values_mut().flat_map(|it| &mut it.changed_at))
            .chain(self.first_seen.values_mut());
        times.for_each(|it| *it = now.min(*it));
    }

    pub(super) fn forget_checks(&mut self) {
        self.streaks.clear();
        self.scaling.values_mut().for_each(ScalingState::forget_samples);
    }

    pub(super) fn update_streaks(&mut self, input: &RoundInput) {
        let before = std::mem::take(&mut self.streaks);
        for (id, check) in input.checks {
            let Streak { failed, unknown } = before.get(id).copied().unwrap_or_default();
            let streak = match check.verdict.health() {
                Health::Healthy => continue,
                Health::Failed => Streak { failed: failed.saturating_add(1), unknown: 0 },
                Health::Unknown => Streak { failed, unknown: unknown.saturating_add(1) },
            };
            self.streaks.insert(id.clone(), streak);
        }
    }
}

impl Backoff {
    pub fn has_elapsed(&self, input: &RoundInput) -> bool {
        let pause = (3 * input.settings.interval * 2u32.pow(self.repeats.min(16))).min(MAX_BACKOFF);
        since(self.at, input.now) >= pause
    }
}

/// Returns zero if the clock has been set back.
pub(super) fn since(earlier: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(earlier).try_into().unwrap_or_default()
}
