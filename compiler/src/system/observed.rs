//! What checks have found out about the real instances, in the form that lowering needs.

use std::collections::{BTreeMap, BTreeSet};

use super::Failure;
use crate::name::InstanceId;

/// An input to one plan. It is never stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    /// The instances that did not pass their check. They are the first to leave a role that shrinks.
    pub unhealthy: BTreeSet<InstanceId>,
    /// Those of them that did not answer at all.
    pub unreachable: BTreeSet<InstanceId>,
    /// Those that the plan must treat as failed, in addition to any that its intent names.
    pub failed: BTreeMap<InstanceId, Failure>,
    /// How far each replica has replicated, for those that can take the place of a failed master.
    pub positions: BTreeMap<InstanceId, i128>,
}

impl Observed {
    /// For a plan that is made from the model alone.
    pub const NOTHING: &'static Self = &Self {
        unhealthy: BTreeSet::new(),
        unreachable: BTreeSet::new(),
        failed: BTreeMap::new(),
        positions: BTreeMap::new(),
    };
}
