//! One instance: where it is in its life, and which data it may be using.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Outputs, Sight};
use crate::name::{Digest, InstanceId, RoleName};
use crate::target::Placement;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub placement: Placement,
    pub phase: Phase,
    /// Whether the latest target leaves it out.
    pub leaving: bool,
    /// Whether it has ever been ready.
    pub has_served: bool,
    pub exposure: Option<Exposure>,
    /// Why its last step failed. That alone does not stop it from serving.
    pub error: Option<String>,
    /// What a lookup of its data returns.
    pub published: Option<Config>,
    /// The data with which it last passed a ready check, until it stops.
    pub applied: Option<Config>,
    /// Data given to it since. It may be using any of these, or `applied`.
    pub unconfirmed: Vec<Config>,
    /// What it had written for its importers at its last ready check.
    #[serde(default, skip_serializing_if = "Outputs::is_empty")]
    pub outputs: Outputs,
    /// Whether outputs that it imports have changed since its last configure began.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outdated: bool,
    /// Whether it may have stopped taking writes. It is then never a master again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_demoted: bool,
    /// The instance that its machine is, or may be, since its promotion.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heir: Option<InstanceId>,
    /// Whether it has given up its volumes. A stable one has then given up its name and address too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_detached: bool,
    #[serde(default, skip_serializing_if = "Sight::is_empty")]
    pub sight: Sight,
    /// The digest of what it was last told of that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub told: Option<super::Settling<Digest>>,
    /// Why it was found to have failed, until it is ready again. It then holds up no step by failing it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// Whether a withdrawal has set out to restart it since the last plan began. That withdrawal, or the
    /// next, must bring it back into service and into its importers' lists.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restarts_for_withdrawal: bool,
}

/// In the order of an instance's life. A restart goes from `Stopped` back to `Configuring`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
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

/// The original ANCOR's coarser account of the phase, which an instance's data carries.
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

/// Determines an instance's data, without copying any member list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// Counts this instance's configures, from 1.
    pub generation: u64,
    pub wiring: Digest,
    /// For each import, a generation of the imported role's view.
    pub views: BTreeMap<RoleName, u64>,
    /// The imports that are part of a strong cycle.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub cyclic: BTreeSet<RoleName>,
}

/// A public address that leads to an instance, or may if not `settled`.
pub type Exposure = super::Settling<Ipv4Addr>;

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
            heir: None,
            is_detached: false,
            sight: Sight::default(),
            told: None,
            failure: None,
            restarts_for_withdrawal: false,
        }
    }

    pub fn configs_in_use(&self) -> impl Iterator<Item = &Config> {
        self.applied.iter().chain(&self.unconfirmed)
    }

    /// Whether its service may be running with data that it has taken as a master.
    pub fn may_take_writes(&self) -> bool {
        self.has_served && (Phase::Configuring..=Phase::Stopping).contains(&self.phase)
    }

    /// Whether nothing is left of it, and what answers to its name is another.
    pub fn is_superseded(&self) -> bool {
        self.is_detached && self.placement.is_stable
    }

    /// Whether the model has it as serving, in a way that a check of it can confirm.
    pub fn is_in_service(&self) -> bool {
        self.phase == Phase::Ready && self.heir.is_none() && !self.is_demoted
    }

    /// Whether a withdrawal has taken it down for a restart that has not ended.
    pub fn is_left_down_by_withdrawal(&self) -> bool {
        self.restarts_for_withdrawal && self.phase != Phase::Ready && self.failure.is_none()
    }

    pub fn is_being_promoted(&self) -> bool {
        self.placement.origin.is_some() && !self.has_served && self.phase > Phase::Planned
    }

    /// Of two instances with one name, the greater answers to it.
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
