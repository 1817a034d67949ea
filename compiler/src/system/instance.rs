//! An instance: its phase, and the data that it may be using.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Config, MonitoredMembers, Outputs, RestoreProgress};
use crate::name::{Digest, InstanceId};
use crate::target::{Placement, Target};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub placement: Placement,
    pub phase: Phase,
    /// Whether the latest target omits this instance.
    pub leaving: bool,
    /// Whether it has ever been ready.
    pub has_served: bool,
    pub exposure: Option<Exposure>,
    /// The error of the last failed step. The instance may still be serving.
    pub error: Option<String>,
    /// The data that a lookup, such as Hiera's, returns for this instance.
    pub published: Option<Config>,
    /// The data with which the instance last passed a ready check. Cleared when it stops.
    pub applied: Option<Config>,
    /// Data sent since that check. The instance may be using any of these, or `applied`.
    pub unconfirmed: Vec<Config>,
    /// The outputs that the last ready check read.
    #[serde(default, skip_serializing_if = "Outputs::is_empty")]
    pub outputs: Outputs,
    /// Whether imported outputs have changed since the last configure step began.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outdated: bool,
    /// Whether this master may have stopped taking writes. If so, it is never a master again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_demoted: bool,
    /// The instance that this replica is promoted to. Set as soon as the promotion begins.
    #[serde(rename = "heir", default, skip_serializing_if = "Option::is_none")]
    pub promoted_to: Option<InstanceId>,
    /// Whether it has released its volumes and, if it is stable, its name and address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_detached: bool,
    #[serde(rename = "sight", default, skip_serializing_if = "MonitoredMembers::is_empty")]
    pub monitored: MonitoredMembers,
    /// The digest of the monitored members that were last sent to this observer.
    #[serde(rename = "told", default, skip_serializing_if = "Option::is_none")]
    pub last_sent: Option<super::InFlight<Digest>>,
    /// Why the instance was found to have failed. Cleared when it is ready again. While this is
    /// set, a step that fails on the instance does not block the change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// Whether a withdrawal has begun to restart this instance since the last plan began. That
    /// withdrawal or the next must return the instance to service and to its importers' lists.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restarts_for_withdrawal: bool,
    /// Whether the latest target restarts this instance, and the instance has not stopped yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_restart: bool,
    /// Whether the latest target configures this instance again, and that has not begun yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_rerun: bool,
    /// Set while the latest target has a backup that this instance has still to load.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<RestoreProgress>,
    /// Whether this replica's master has been restored, so that its own data is no copy any more.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_diverged: bool,
}

/// The phases in lifecycle order. A restart goes from `Stopped` back to `Configuring`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Planned,
    Creating,
    Created,
    Configuring,
    Started,
    Ready,
    Draining,
    Stopping,
    Stopped,
    Destroying,
}

/// A summary of an instance's phase, in the original ANCOR's terms. Instance data includes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Undefined,
    Setup,
    Configure,
    Deploy,
    Undeploy,
    Error,
}

/// A public address that is assigned to an instance.
pub type Exposure = super::InFlight<Ipv4Addr>;

impl Instance {
    pub fn planned(placement: Placement) -> Self {
        Self {
            placement,
            phase: Phase::Planned,
            leaving: false,
            has_served: false,
            exposure: None,
            error: None,
            published: None,
            applied: None,
            unconfirmed: Vec::new(),
            outputs: Outputs::default(),
            is_outdated: false,
            is_demoted: false,
            promoted_to: None,
            is_detached: false,
            monitored: MonitoredMembers::default(),
            last_sent: None,
            failure: None,
            restarts_for_withdrawal: false,
            awaits_restart: false,
            awaits_rerun: false,
            restore: None,
            has_diverged: false,
        }
    }

    pub fn configs_in_use(&self) -> impl Iterator<Item = &Config> {
        self.applied.iter().chain(&self.unconfirmed)
    }

    /// Whether this instance may still be running as a master that accepts writes.
    pub fn may_take_writes(&self) -> bool {
        self.has_served && (Phase::Configuring..=Phase::Stopping).contains(&self.phase)
    }

    /// Whether this stable instance is gone, and its name now belongs to its replacement.
    pub fn is_superseded(&self) -> bool {
        self.is_detached && self.placement.is_stable
    }

    /// Whether the instance should be serving, and so should pass a health check.
    pub fn is_in_service(&self) -> bool {
        self.phase == Phase::Ready && self.promoted_to.is_none() && !self.is_demoted
    }

    /// Whether a withdrawal began to restart this instance and did not finish.
    pub fn is_left_down_by_withdrawal(&self) -> bool {
        self.restarts_for_withdrawal && self.phase != Phase::Ready && self.failure.is_none()
    }

    /// Whether `instances(...)` in a constraint counts this instance. A withdrawn instance is
    /// skipped, because lowering has already added it to each constraint as a constant.
    pub(crate) fn is_counted_in(&self, target: &Target) -> bool {
        self.phase > Phase::Planned && target.withdrawn.iter().all(|it| it.id != self.placement.id)
    }

    pub fn is_being_promoted(&self) -> bool {
        self.placement.promoted_from.is_some() && !self.has_served && self.phase > Phase::Planned
    }

    /// If two instances share a name, the name refers to the one with the higher precedence.
    pub fn precedence(&self) -> impl Ord + use<> {
        (!self.is_superseded(), self.published.is_some(), !self.leaving)
    }

    pub fn stage(&self) -> Stage {
        match self.phase {
            _ if self.error.is_some() => Stage::Error,
            Phase::Planned => Stage::Undefined,
            Phase::Creating | Phase::Created => Stage::Setup,
            Phase::Configuring | Phase::Started => Stage::Configure,
            Phase::Ready => Stage::Deploy,
            _ if self.leaving => Stage::Undeploy,
            _ => Stage::Configure,
        }
    }

    pub fn planned_stage(&self) -> Stage {
        if self.leaving { Stage::Undeploy } else { Stage::Deploy }
    }
}
