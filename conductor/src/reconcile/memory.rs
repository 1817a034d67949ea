//! What the supervisor carries from one round to the next, and to the next server.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ancor_compiler::name::{Digest, InstanceId, RoleName};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::brake::CircuitBreaker;
use super::lifetime::Warning;
use super::remedy::Case;
use super::scale::Gauge;
use super::{Decision, DecisionKind, RoundInput, SupervisorIntent};
use crate::state::health::Health;

const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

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
    pub(super) cases: BTreeMap<String, Case>,
    pub(super) brake: Option<CircuitBreaker>,
    /// Those that were down when the brake was released, and do not set it again.
    pub(super) accepted: BTreeSet<InstanceId>,
    pub(super) gauges: BTreeMap<RoleName, Gauge>,
    /// When each instance of a rotated role was first seen.
    pub(super) born: BTreeMap<InstanceId, Timestamp>,
    pub(super) warning: Option<Warning>,
    pub(super) paces: BTreeMap<String, Pace>,
    /// By topic, what has been said and still holds.
    said: BTreeMap<String, BTreeSet<String>>,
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
pub(super) struct Pace {
    pub repeats: u32,
    pub at: Timestamp,
}

impl SupervisorState {
    /// Why the brake is on.
    pub fn brake(&self) -> Option<&str> {
        self.brake.as_ref().map(|it| it.reason.as_str())
    }

    /// Takes an order as given, and returns the decisions to record. One that has been refused counts
    /// as a try too.
    pub fn give(
        &mut self,
        order: SupervisorIntent,
        refusal: Option<String>,
        now: Timestamp,
    ) -> Vec<Decision> {
        self.at = Some(now);
        for (slot, what) in order.tries {
            self.cases.entry(slot).or_default().tried(what, now);
        }
        if let Some(pace) = order.pace {
            let repeats = self.paces.get(&pace).map_or(0, |it| it.repeats + 1);
            self.paces.insert(pace, Pace { repeats, at: now });
        }
        let mut decisions = order.decisions;
        let subject = decisions.first().map(|it| it.subject.clone()).unwrap_or_default();
        let refused = refusal.map(|reason| Decision {
            at: now,
            kind: DecisionKind::Refused,
            subject,
            reason,
        });
        if let Some(refused) = refused {
            decisions.retain(|it| it.kind != DecisionKind::Remove);
            let mut said = self.said.remove("refused").unwrap_or_default();
            decisions.extend(said.insert(refused.subject.clone()).then_some(refused));
            self.said.insert("refused".into(), said);
        } else {
            self.said.remove("refused");
        }
        decisions
    }

    /// Those of a topic's decisions that were not among its last.
    pub(super) fn news(
        &mut self,
        topic: &str,
        decisions: impl IntoIterator<Item = Decision>,
    ) -> Vec<Decision> {
        let (before, mut now) = (self.said.remove(topic).unwrap_or_default(), BTreeSet::new());
        let is_new = |it: &Decision| {
            let key = format!("{:?} {}", it.kind, it.subject);
            now.insert(key.clone()) && !before.contains(&key)
        };
        let news = decisions.into_iter().filter(is_new).collect();
        self.said.extend((!now.is_empty()).then(|| (topic.into(), now)));
        news
    }

    /// Takes every time in the future for now. Such a time was noted by a clock that has since been set
    /// back, or by another server's that is fast, and nothing that waits from it would start to count.
    pub(super) fn follow_clock(&mut self, now: Timestamp) {
        let tries = self.cases.values_mut().flat_map(|case| {
            case.last.iter_mut().map(|it| &mut it.1.at).chain(&mut case.closed_at)
        });
        let times = tries
            .chain(self.paces.values_mut().map(|it| &mut it.at))
            .chain(self.gauges.values_mut().flat_map(|it| &mut it.changed_at))
            .chain(self.born.values_mut());
        times.for_each(|it| *it = now.min(*it));
    }

    /// Forgets what the checks so far have added up to.
    pub(super) fn start_afresh(&mut self) {
        self.streaks.clear();
        self.gauges.values_mut().for_each(Gauge::rest);
    }

    pub(super) fn count(&mut self, input: &RoundInput) {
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

impl Pace {
    pub fn is_over(&self, input: &RoundInput) -> bool {
        let pause =
            (3 * input.settings.interval * 2u32.pow(self.repeats.min(16))).min(LONGEST_PAUSE);
        since(self.at, input.now) >= pause
    }
}

/// Nothing, if the clock has been set back.
pub(super) fn since(earlier: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(earlier).try_into().unwrap_or_default()
}
