//! One instance: where it is in its life, and which data it may be using.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::name::{Digest, RoleName};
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
        }
    }

    pub fn configs_in_use(&self) -> impl Iterator<Item = &Config> {
        self.applied.iter().chain(&self.unconfirmed)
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
