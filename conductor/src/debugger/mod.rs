//! Runs a change in unusual orders and with faults, to find races and failures of recovery.
//!
//! A [`Simulation`] drives the executor's core without any instances. [`Live`] and [`Replay`] run
//! real hooks in a scratch environment, in an order that a [`Script`] forces. None of them opens
//! the user's store.

mod conflicts;
mod error;
mod live;
mod orders;
mod replay;
mod scratch;
mod script;
mod simulation;

use std::collections::BTreeSet;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::policy::Remedy;
use ancor_compiler::system::Instance;
use ancor_compiler::target::Placement;
use serde::Serialize;

use crate::state::trace::Trace;
pub use live::Live;
pub use replay::{Replay, Replayed};
pub use scratch::Lab;
pub use script::Script;
pub use simulation::{PlantedDefects, Simulation};

#[derive(Debug, Default, Serialize)]
pub struct Exploration {
    pub is_live: bool,
    /// How many steps of the first plan have an effect.
    pub steps: usize,
    /// The most faults in one run.
    pub faults: usize,
    /// A run lasts from the first step until a finding, or until commit and repair have finished.
    pub runs: u64,
    /// How many states a simulation has checked.
    pub states: Option<u64>,
    /// How many live runs would cover every case, if that is known.
    pub possible_runs: Option<u64>,
    pub is_exhaustive: bool,
    pub seconds: f64,
    /// Sorted with the shortest first.
    pub findings: Vec<Finding>,
    pub outages: BTreeSet<Outage>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub summary: String,
    /// The last lines that a failed step printed.
    pub output: String,
    /// The shortest known sequence of steps that leads to the finding.
    pub steps: Vec<String>,
    #[serde(skip)]
    pub trace: Trace,
}

/// A single failure after which a goal is down.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Outage {
    pub goal: String,
    pub cause: String,
    /// Whether the goal stays down after commit and repair.
    pub is_lasting: bool,
}

impl Finding {
    fn new(summary: String, output: String, trace: Trace) -> Self {
        let steps = trace.steps.iter().map(ToString::to_string).collect();
        Self { steps, output, trace: Trace::with_finding(trace, &summary), summary }
    }
}

impl Exploration {
    /// If two findings have the same summary, only the shorter is kept.
    fn add(&mut self, finding: Finding) {
        self.findings.push(finding);
        self.findings.sort_by_key(|it| it.steps.len());
        let mut seen = BTreeSet::new();
        self.findings.retain(|it| seen.insert(it.summary.clone()));
    }
}

/// Whether repair may replace the instance. If it may not, leaving the instance dead is correct.
fn is_replaceable(blueprint: &Blueprint, instance: &Instance) -> bool {
    let own = &instance.placement;
    blueprint.roles.get(&own.role).is_none_or(|role| {
        let has_only_copy = role.build.options.stateful
            && own.volumes.is_empty()
            && !blueprint.is_replica(&own.role);
        !has_only_copy && role.policy.repair.actions.contains(&Remedy::Replace)
    })
}

/// Whether two instances need the same volume or address, and so cannot exist at the same time.
fn share_a_resource(a: &Placement, b: &Placement) -> bool {
    a.exclusive_resources().any(|it| b.exclusive_resources().any(|held| held == it))
}

/// Returns every choice of `size` indices below `count`, each in ascending order.
fn combinations(count: usize, size: usize) -> impl Iterator<Item = Vec<usize>> {
    std::iter::successors((size <= count).then(|| Vec::from_iter(0..size)), move |last| {
        let at = (0..size).rev().find(|&at| last[at] < count - size + at)?;
        Some(last[..at].iter().copied().chain(last[at] + 1..).take(size).collect())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn combinations_are_each_given_once() {
        let all = |count, size| super::combinations(count, size).collect::<Vec<_>>();
        assert_eq!(all(3, 2), [[0, 1], [0, 2], [1, 2]]);
        assert_eq!((all(3, 0).len(), all(6, 3).len(), all(1, 2).len()), (1, 20, 0));
    }
}
