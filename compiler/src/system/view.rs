//! A view is the member list that a role's importers see, stored as one delta per generation.

use std::collections::{BTreeMap, BTreeSet};

use super::Delta;
use crate::name::InstanceId;

/// The delta that produced each generation. Generation 0 is the empty list.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View(pub BTreeMap<u64, Delta>);

impl View {
    pub fn generation(&self) -> u64 {
        self.0.keys().next_back().copied().unwrap_or(0)
    }

    pub fn members_at(&self, generation: u64) -> BTreeSet<InstanceId> {
        let mut members = BTreeSet::new();
        for (_, delta) in self.0.range(..=generation) {
            for id in delta.add.iter().chain(&delta.remove) {
                if !members.remove(id) {
                    members.insert(id.clone());
                }
            }
        }
        members
    }

    /// Merges the generations up to `oldest` into one, and returns the generations that changed.
    pub(super) fn merge_up_to(&mut self, oldest: u64) -> Vec<u64> {
        let merged: Vec<u64> = self.0.range(..=oldest).map(|(&generation, _)| generation).collect();
        if merged.len() < 2 {
            return Vec::new();
        }
        let add = self.members_at(oldest).into_iter().collect();
        self.0 = self.0.split_off(&oldest);
        self.0.insert(oldest, Delta { add, remove: Vec::new() });
        merged
    }
}
