//! Decides how many instances a role should have, from its metric and its schedule.

use std::time::Duration;

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::RoleName;
use ancor_compiler::policy::Tracking;
use ancor_compiler::requirement::MAX_INSTANCES;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{DecisionKind, RoundContext, SupervisorIntent, since};

/// Scaling up needs this many high samples, because one may come from a service that is starting.
const HIGH_ROUNDS: usize = 3;
/// High samples need not be consecutive, or load that dips along with the checks would never count.
const RECENT_ROUNDS: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ScalingState {
    count: u32,
    pub changed_at: Option<Timestamp>,
    /// The count that each recent sample asked for, or 0 if it was not high.
    highs: Vec<u32>,
    /// How long the load has been low, and the most instances that it needed in that time.
    low: Duration,
    peak: u32,
    /// While a schedule raises the count: the count that was set before, if any, and the new one.
    raised: Option<(Option<u32>, u32)>,
    /// The count that was last asked for, and why.
    #[serde(rename = "wish")]
    requested: Option<(u32, String)>,
}

impl ScalingState {
    pub fn forget_samples(&mut self) {
        (self.highs, self.low, self.peak) = Default::default();
    }

    pub fn is_rising(&self) -> bool {
        self.highs.last().is_some_and(|it| *it > 0)
    }

    fn record_sample(&mut self, asked: u32) {
        self.highs.push(asked);
        self.highs.drain(..self.highs.len().saturating_sub(RECENT_ROUNDS));
    }

    /// Returns the highest count that enough of the recent samples asked for.
    fn agreed(&self) -> Option<u32> {
        let mut highs = self.highs.clone();
        highs.sort_unstable();
        highs.into_iter().nth_back(HIGH_ROUNDS - 1).filter(|it| *it > 0)
    }
}

impl RoundContext<'_> {
    pub(super) fn scale(&mut self) -> Option<SupervisorIntent> {
        let (mut before, mut intent) = (std::mem::take(&mut self.state.scaling), None);
        let mut blocked = Vec::new();
        for (name, role) in &self.target.blueprint.roles {
            if role.policy.tracking.is_none() && role.policy.schedule.is_empty() {
                continue;
            }
            let (count, backoff_key) = (self.target.count_of(name) as u32, format!("scale {name}"));
            let mut scaling =
                before.remove(name).unwrap_or(ScalingState { count, ..ScalingState::default() });
            let requested = scaling.requested.take();
            if scaling.count != count {
                if let Some((_, why)) = requested.filter(|it| it.0 == count) {
                    self.report(DecisionKind::Scaled, name.as_str(), why);
                }
                self.state.backoffs.remove(&backoff_key);
                (scaling.count, scaling.changed_at) = (count, Some(self.input.now));
                scaling.forget_samples();
            }
            let keeps_data = role.build.options.stateful
                && role.build.volumes.is_empty()
                && !self.target.blueprint.is_replica(name);
            let mut desired = self.desired(name, role, &mut scaling);
            if desired.take_if(|it| keeps_data && it.0.unwrap_or(role.min) < count).is_some() {
                let reason = "it is not scaled down, because it is `stateful` and has no volume";
                blocked.push(self.decision(DecisionKind::Wait, name.as_str(), reason));
            }
            if let Some((desired, why)) = desired {
                let to = desired.unwrap_or(role.min);
                let why = format!("from {count} to {to}, since {why}");
                let decisions = vec![self.decision(DecisionKind::Scale, name.as_str(), &why)];
                let scale = Intent::Scale(name.clone(), desired);
                intent = intent.or(self.intent_if_due(&backoff_key, scale, decisions));
                scaling.requested = Some((to, why));
            }
            self.state.scaling.insert(name.clone(), scaling);
        }
        self.report_once("sizes", blocked);
        intent
    }

    /// Returns a new count and the reason for it. A count of `None` stands for the role's `min`.
    fn desired(
        &self,
        name: &RoleName,
        role: &RoleBlueprint,
        scaling: &mut ScalingState,
    ) -> Option<(Option<u32>, String)> {
        let (count, max) = (scaling.count, role.max.unwrap_or(MAX_INSTANCES));
        let open = role.policy.schedule.iter().filter(|it| it.is_open(self.input.now));
        let window = open.max_by_key(|it| it.min);
        let floor = window.map_or(0, |it| it.min).clamp(role.min, max);
        let scheduled = || format!("the schedule `{}` is active", window.map_or("", |it| &it.cron));
        if count < floor {
            let former = scaling.raised.map_or(self.target.scaled.get(name).copied(), |it| it.0);
            scaling.raised = Some((former, floor));
            return Some((Some(floor), scheduled()));
        }
        if let Some(tracking) = &role.policy.tracking {
            scaling.raised = None;
            let (desired, why) = self.count_for_metric(name, tracking, scaling)?;
            let desired = desired.clamp(floor.max(1).min(max), max);
            if desired == count {
                scaling.forget_samples();
            }
            return (desired != count).then_some((Some(desired), why));
        }
        let (former, raised) = scaling.raised.take()?;
        let former = former.map(|it| it.clamp(role.min, max));
        let is_held_up = floor > former.unwrap_or(role.min);
        if count == floor && is_held_up {
            scaling.raised = Some((former, floor));
        } else if count == raised && count > former.unwrap_or(role.min) {
            scaling.raised = Some((former, raised));
            let ended = (former, "its schedule has ended".into());
            return Some(if is_held_up { (Some(floor), scheduled()) } else { ended });
        }
        None
    }

    /// Divides the load by the role's full count, so an instance under repair adds no load. A
    /// missing sample counts as zero for scaling up, and prevents scaling down.
    fn count_for_metric(
        &self,
        name: &RoleName,
        tracking: &Tracking,
        scaling: &mut ScalingState,
    ) -> Option<(u32, String)> {
        let Tracking { metric, target, tolerance, cooldown, down_after } = tracking;
        let sample = |id| self.input.checks.get(id)?.metrics.get(metric).copied();
        let samples: Vec<_> =
            self.target.instances_of(name).iter().filter_map(|it| sample(&it.id)).collect();
        let (count, load) = (scaling.count, samples.iter().sum::<f64>());
        let (average, band) =
            (load / f64::from(count.max(1)), target * f64::from(*tolerance) / 100.0);
        let needed = (load / target).ceil() as u32;
        let has_cooled_down =
            scaling.changed_at.is_none_or(|it| since(it, self.input.now) >= *cooldown);
        let rounded = (average * 100.0).round() / 100.0;
        let why = || format!("`{metric}` averages {rounded}, and its target is {target}");

        if average > target + band {
            (scaling.low, scaling.peak) = Default::default();
            scaling.record_sample(needed);
            let agreed = scaling.agreed().filter(|_| has_cooled_down);
            return agreed.map(|it| (it.min(2 * count), why()));
        }
        scaling.record_sample(0);
        if samples.len() < count.max(1) as usize {
            return None;
        }
        if average >= target - band || needed >= count {
            (scaling.low, scaling.peak) = Default::default();
            return None;
        }
        let elapsed = self.state.at.map(|it| since(it, self.input.now)).unwrap_or_default();
        scaling.low += elapsed.min(2 * self.input.settings.interval);
        scaling.peak = scaling.peak.max(needed);
        (has_cooled_down && scaling.low >= *down_after)
            .then(|| (scaling.peak.max(count - (count / 4).max(1)), why()))
    }
}
