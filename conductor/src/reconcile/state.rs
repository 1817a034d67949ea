//! What the supervisor carries from one round to the next, and to the next server.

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
use crate::state::health::Health;

const MAX_BACKOFF: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SupervisorState {
    pub rounds: u64,
    /// When the last round ended.
    pub at: Option<Timestamp>,
    /// The last that was seen committed, and whether it has been called ready.
    pub(super) blueprint: Option<Digest>,
    pub(super) is_announced: bool,
    /// Of the instances whose last check did not pass.
    pub(super) streaks: BTreeMap<InstanceId, Streak>,
    /// By role and index, which a replacement inherits.
    #[serde(rename = "cases")]
    pub(super) incidents: BTreeMap<String, Incident>,
    #[serde(rename = "brake")]
    pub(super) circuit_breaker: Option<CircuitBreaker>,
    /// Those that were down when the brake was released, and do not set it again.
    pub(super) accepted: BTreeSet<InstanceId>,
    #[serde(rename = "gauges")]
    pub(super) scaling: BTreeMap<RoleName, ScalingState>,
    /// When each instance of a rotated role was first seen.
    #[serde(rename = "born")]
    pub(super) first_seen: BTreeMap<InstanceId, Timestamp>,
    pub(super) warning: Option<ExpiryWarning>,
    #[serde(rename = "paces")]
    pub(super) backoffs: BTreeMap<String, Backoff>,
    /// By topic, what has been said and still holds.
    #[serde(rename = "said")]
    reported: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Streak {
    /// Checks that have failed since one passed.
    pub failed: u32,
    /// Checks in a row with no answer.
    pub unknown: u32,
}

/// Tries of one thing, with pauses that double.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Backoff {
    pub repeats: u32,
    pub at: Timestamp,
}

impl SupervisorState {
    /// Why the brake is on.
    pub fn circuit_breaker_reason(&self) -> Option<&str> {
        self.circuit_breaker.as_ref().map(|it| it.reason.as_str())
    }

    /// Takes an order as given, and returns the decisions to record. One that has been refused counts
    /// as a try too.
    pub fn give(
        &mut self,
        intent: SupervisorIntent,
        refusal: Option<String>,
        now: Timestamp,
    ) -> Vec<Decision> {
        self.at = Some(now);
        for (index, what) in intent.attempts {
            self.incidents.entry(index).or_default().record_attempt(what, now);
        }
        if let Some(backoff_key) = intent.backoff_key {
            let repeats = self.backoffs.get(&backoff_key).map_or(0, |it| it.repeats + 1);
            self.backoffs.insert(backoff_key, Backoff { repeats, at: now });
        }
        let mut decisions = intent.decisions;
        let subject = decisions.first().map(|it| it.subject.clone()).unwrap_or_default();
        let refused = refusal.map(|reason| Decision {
            at: now,
            kind: DecisionKind::Refused,
            subject,
            reason,
        });
        if let Some(refused) = refused {
            decisions.retain(|it| it.kind != DecisionKind::Remove);
            let mut reported = self.reported.remove("refused").unwrap_or_default();
            decisions.extend(reported.insert(refused.subject.clone()).then_some(refused));
            self.reported.insert("refused".into(), reported);
        } else {
            self.reported.remove("refused");
        }
        decisions
    }

    /// Those of a topic's decisions that were not among its last.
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
        let keep_new = decisions.into_iter().filter(is_new).collect();
        self.reported.extend((!now.is_empty()).then(|| (topic.into(), now)));
        keep_new
    }

    /// Takes every time in the future for now. Such a time was noted by a clock that has since been set
    /// back, or by another server's that is fast, and nothing that waits from it would start to count.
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

    /// Forgets what the checks so far have added up to.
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

/// Nothing, if the clock has been set back.
pub(super) fn since(earlier: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(earlier).try_into().unwrap_or_default()
}
