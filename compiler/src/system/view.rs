//! What a role's importers see: a member list with generations, stored as deltas.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::name::InstanceId;

/// The change that made each generation. Generation 0 is the empty list.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View(pub BTreeMap<u64, Delta>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delta {
    pub add: Vec<InstanceId>,
    pub remove: Vec<InstanceId>,
}

impl View {
    pub fn generation(&self) -> u64 {
        self.0.keys().next_back().copied().unwrap_or(0)
    }

    pub fn members_at(&self, generation: u64) -> BTreeSet<InstanceId> {
        self.changed_between(0, generation)
    }

    /// The members that are in one of two generations and not in the other.
    pub fn changed_between(&self, a: u64, b: u64) -> BTreeSet<InstanceId> {
        let mut changed = BTreeSet::new();
        for (_, delta) in self.0.range(a.min(b) + 1..a.max(b) + 1) {
            for id in delta.add.iter().chain(&delta.remove) {
                if !changed.remove(id) {
                    changed.insert(id.clone());
                }
            }
        }
        changed
    }

    /// Folds the generations up to `oldest` into one. Returns those that changed.
    pub(super) fn forget_before(&mut self, oldest: u64) -> Vec<u64> {
        let folded: Vec<u64> = self.0.range(..=oldest).map(|(&generation, _)| generation).collect();
        if folded.len() < 2 {
            return Vec::new();
        }
        let add = self.members_at(oldest).into_iter().collect();
        self.0 = self.0.split_off(&oldest);
        self.0.insert(oldest, Delta { add, remove: Vec::new() });
        folded
    }
}
