//! The results of checking the real instances, in the form that lowering needs.

use std::collections::{BTreeMap, BTreeSet};

use super::Failure;
use crate::name::{InstanceId, RoleName};

/// An input to one plan, which is never stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    /// The instances that failed their check. They leave first when a role shrinks.
    pub unhealthy: BTreeSet<InstanceId>,
    /// The unhealthy instances that did not answer at all.
    pub unreachable: BTreeSet<InstanceId>,
    /// The instances that the plan must treat as failed, besides any that the intent names.
    pub failed: BTreeMap<InstanceId, Failure>,
    /// The replication position of each replica that could take over from a failed master.
    pub positions: BTreeMap<InstanceId, i128>,
    /// The roles whose certificates are due for renewal.
    pub expiring: BTreeSet<RoleName>,
    /// Whether there is a repository for backups.
    pub takes_backups: bool,
}

impl Observed {
    pub const NOTHING: &'static Self = &Self {
        unhealthy: BTreeSet::new(),
        unreachable: BTreeSet::new(),
        failed: BTreeMap::new(),
        positions: BTreeMap::new(),
        expiring: BTreeSet::new(),
        takes_backups: false,
    };
}
