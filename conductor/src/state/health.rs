//! The results of health checks, and a bounded history of those results.

use std::collections::{BTreeMap, HashMap};

use ancor_compiler::name::InstanceId;
use ancor_compiler::system::Instance;
use ancor_store::Write;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Notes, decode, put, put_only};
use crate::Result;

pub(crate) const SPANS: &str = "checks";
pub(crate) const CHECKED: &str = "checked";
pub(crate) const RESTARTS: &str = "restarts";
pub(crate) const SAMPLES: &str = "samples";

const KEPT_SPANS: usize = 20;

pub type Checks = BTreeMap<InstanceId, Check>;

#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub verdict: Verdict,
    pub detail: String,
    pub metrics: BTreeMap<String, f64>,
    /// `None` if the check did not reach the instance.
    pub exits: Option<Exits>,
}

/// What the agent knows about the times that the service has exited by itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Exits {
    pub restarts: u32,
    /// Whether the service has exited since a change last configured or started it.
    pub has_crashed: bool,
    /// Why it last exited, as in `was ended by SIGKILL`. Empty if it never has.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Healthy,
    /// The `ready` check fails.
    Failing,
    /// The process that `run` started has exited, or is in a crash loop.
    Exited,
    /// The instance's machine has stopped, and can be started.
    Stopped,
    /// The instance's machine is gone, or has lost a volume.
    Gone,
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Healthy,
    Failed,
    Unknown,
}

/// A series of consecutive checks that had the same verdict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Span {
    pub from: Timestamp,
    pub health: Health,
    pub verdict: Verdict,
    /// The detail of the first check in the series.
    pub detail: String,
}

/// A role's metrics at one time, each averaged over the instances that reported it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sample {
    pub at: Timestamp,
    pub count: usize,
    pub healthy: usize,
    pub metrics: BTreeMap<String, f64>,
}

impl Check {
    pub fn new(verdict: Verdict, detail: impl ToString) -> Self {
        Self { verdict, detail: detail.to_string(), metrics: BTreeMap::new(), exits: None }
    }
}

impl Verdict {
    pub fn health(self) -> Health {
        match self {
            Self::Healthy => Health::Healthy,
            Self::Unreachable => Health::Unknown,
            _ => Health::Failed,
        }
    }

    /// Whether the instance is down in a way that healthy imports would not fix.
    pub fn is_dead(self) -> bool {
        matches!(self, Self::Exited | Self::Stopped | Self::Gone)
    }
}

impl Health {
    /// An instance that is recorded as failed stays failed until it has joined again.
    pub fn of(instance: &Instance, checked: Option<Health>) -> Self {
        if instance.failure.is_some() { Self::Failed } else { checked.unwrap_or(Self::Unknown) }
    }
}

impl Notes<'_> {
    /// Returns the spans of each instance, oldest first.
    pub async fn spans(&self) -> Result<HashMap<InstanceId, Vec<Span>>> {
        self.by_instance(SPANS).await
    }

    /// Returns the number of restarts of each instance that has had any.
    pub async fn restarts(&self) -> Result<HashMap<InstanceId, u32>> {
        self.by_instance(RESTARTS).await
    }

    /// An instance's records are written only when its verdict or its number of restarts changes.
    pub async fn write_checks(&self, checks: &Checks, now: Timestamp) -> Result<Vec<Write>> {
        let mut known = self.spans().await?;
        let (mut batch, counts) = (vec![put_only(CHECKED, &now)?], self.restarts().await?);
        for (id, &Check { verdict, ref detail, ref exits, .. }) in checks {
            if let Some(it) =
                exits.as_ref().filter(|it| it.restarts != *counts.get(id).unwrap_or(&0))
            {
                batch.push(put(RESTARTS, id.to_string(), Some(&it.restarts))?);
            }
            let spans = known.entry(id.clone()).or_default();
            if spans.last().is_none_or(|last| last.verdict != verdict) {
                let (health, detail) = (verdict.health(), detail.clone());
                spans.push(Span { from: now, health, verdict, detail });
                let newest = &spans[spans.len().saturating_sub(KEPT_SPANS)..];
                batch.push(put(SPANS, id.to_string(), Some(&newest))?);
            }
        }
        Ok(batch)
    }

    /// Returns a role's samples, oldest first.
    pub async fn role_samples(&self, role: &str) -> Result<Vec<Sample>> {
        let mut found = Vec::new();
        for record in self.read(SAMPLES).await? {
            found.extend(decode::<BTreeMap<String, Sample>>(&record)?.remove(role));
        }
        found.sort_by_key(|it| it.at);
        Ok(found)
    }
}

impl Sample {
    pub(crate) fn of(checks: &[&Check], count: usize, at: Timestamp) -> Self {
        let mut sums: BTreeMap<&String, (f64, f64)> = BTreeMap::new();
        for (key, value) in checks.iter().flat_map(|it| &it.metrics) {
            let sum = sums.entry(key).or_default();
            *sum = (sum.0 + value, sum.1 + 1.0);
        }
        let metrics =
            sums.into_iter().map(|(key, (sum, count))| (key.clone(), sum / count)).collect();
        let healthy = checks.iter().filter(|it| it.verdict == Verdict::Healthy).count();
        Self { at, count, healthy, metrics }
    }
}
