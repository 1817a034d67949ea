//! Faults that were found between changes. A repair's target carries them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::name::{InstanceId, RoleName};
use crate::policy::Remedy;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Faults {
    pub failed: BTreeMap<InstanceId, Failure>,
    /// The roles whose firewall rules have drifted.
    pub firewalls: BTreeSet<RoleName>,
    /// The instances whose public address no longer leads to them.
    pub addresses: BTreeSet<InstanceId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub why: String,
    /// Without a remedy, the instance is only withdrawn.
    pub remedy: Option<Remedy>,
}

impl Faults {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn remedy(&self, id: &InstanceId) -> Option<Remedy> {
        self.failed.get(id)?.remedy
    }
}
