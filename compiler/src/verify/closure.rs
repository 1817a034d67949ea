//! Finds the lowest value that a count takes over a set of a plan's states.
//!
//! A state is a set of steps that includes all their predecessors, so the lowest value is a minimum
//! closure. By max-flow min-cut, it is the starting value minus the falls (decreases) that cannot
//! be paired with an earlier rise (increase).

use std::collections::BTreeMap;

use foldhash::HashMap;
use petgraph::algo::dinics;
use petgraph::graph::DiGraph;

use super::order::Order;
use crate::plan::StepId;

/// A starting value, and the amount by which each step changes it.
#[derive(Clone, Default)]
pub(super) struct Count {
    pub start: i64,
    pub changes: BTreeMap<StepId, i64>,
}

/// A set of states, narrowed by assuming that certain steps have or have not run.
pub(super) struct States<'a> {
    order: &'a Order<'a>,
    has_run: Vec<Option<bool>>,
    assumed: Vec<StepId>,
}

impl<'a> States<'a> {
    pub fn new(order: &'a Order<'a>) -> Self {
        Self { order, has_run: vec![None; order.steps()], assumed: Vec::new() }
    }

    pub fn is_undecided(&self, step: StepId) -> bool {
        self.has_run[step].is_none()
    }

    /// Assumes that a step and its predecessors have run, or that it and its successors have not.
    pub fn assume(&mut self, step: StepId, has_run: bool) {
        let mut queue = vec![step];
        while let Some(step) = queue.pop() {
            if self.has_run[step].replace(has_run).is_none() {
                self.assumed.push(step);
                let order = self.order;
                queue.extend(if has_run {
                    order.predecessors(step)
                } else {
                    order.successors(step)
                });
            }
        }
    }

    /// Assumes that a step has run and that none of its successors has.
    pub fn assume_latest(&mut self, step: StepId) {
        self.assume(step, true);
        self.order.successors(step).iter().for_each(|&later| self.assume(later, false));
    }

    pub fn mark(&self) -> usize {
        self.assumed.len()
    }

    /// Undoes the assumptions that were made since `mark`.
    pub fn backtrack(&mut self, mark: usize) {
        self.assumed.drain(mark..).for_each(|step| self.has_run[step] = None);
    }

    /// Whether the count is below zero in every state. It ignores the edges, so it can miss a case.
    pub fn always_negative(&self, count: &Count) -> bool {
        let counted = count
            .changes
            .iter()
            .filter(|(step, change)| self.has_run[**step].unwrap_or(**change > 0));
        count.start + counted.map(|(_, change)| change).sum::<i64>() < 0
    }

    pub fn never_negative(&self, count: &Count) -> bool {
        let (mut worst, mut rises, mut falls) = (count.start, BTreeMap::new(), Vec::new());
        for (&step, &change) in &count.changes {
            match self.has_run[step] {
                Some(true) => worst += change,
                Some(false) => {}
                None if change > 0 => drop(rises.insert(step, change)),
                None => {
                    worst += change;
                    falls.push((step, -change));
                }
            }
        }
        worst >= 0
            || worst + rises.values().sum::<i64>() >= 0
                && (worst + self.pair_greedily(rises.clone(), &falls) >= 0
                    || worst + self.pair_by_max_flow(&rises, &falls) >= 0)
    }

    /// Greedily pairs each fall with the nearest earlier rises. This takes about linear time and is
    /// enough for most plans, but it may pair fewer than the maximum flow would.
    fn pair_greedily(&self, mut rises: BTreeMap<StepId, i64>, falls: &[(StepId, i64)]) -> i64 {
        // For each step, how many of its predecessors have no rise left at or before them.
        let mut spent: HashMap<StepId, usize> = HashMap::default();
        let mut paired = 0;
        for &(fall, mut needed) in falls {
            // Try a direct predecessor first, to avoid a walk through the whole plan.
            let direct =
                self.order.predecessors(fall).iter().rev().find(|it| rises.contains_key(it));
            let mut path = Vec::from_iter([fall].into_iter().chain(direct.copied()));
            while let Some(&step) = path.last().filter(|_| needed > 0) {
                if let Some(left) = rises.get_mut(&step) {
                    let taken = needed.min(*left);
                    (needed, *left, paired) = (needed - taken, *left - taken, paired + taken);
                    if *left == 0 {
                        rises.remove(&step);
                    }
                    continue;
                }
                let may_lead_to_a_rise = rises.first_key_value().is_some_and(|(&it, _)| it < step);
                let tried = *spent.entry(step).or_default();
                match self.order.predecessors(step).iter().nth_back(tried) {
                    Some(&earlier) if may_lead_to_a_rise && self.is_undecided(step) => {
                        path.push(earlier)
                    }
                    _ => {
                        path.pop();
                        let Some(&later) = path.last() else { break };
                        let tried = spent.entry(later).or_default();
                        *tried += usize::from(
                            self.order.predecessors(later).iter().nth_back(*tried) == Some(&step),
                        );
                    }
                }
            }
        }
        paired
    }

    fn pair_by_max_flow(&self, rises: &BTreeMap<StepId, i64>, falls: &[(StepId, i64)]) -> i64 {
        let Some((&earliest, _)) = rises.first_key_value() else { return 0 };
        let mut network = DiGraph::<(), u64>::new();
        let (source, sink) = (network.add_node(()), network.add_node(()));
        let (mut nodes, mut queue, mut total) = (HashMap::default(), Vec::new(), 0);
        for &(fall, amount) in falls {
            let node = network.add_node(());
            nodes.insert(fall, node);
            network.add_edge(source, node, amount.unsigned_abs());
            queue.push(fall);
            total += amount.unsigned_abs();
        }
        // Only the ancestors of a fall, back to the first rise, can carry flow.
        while let Some(step) = queue.pop() {
            let earlier = self.order.predecessors(step).iter().copied();
            for earlier in earlier.filter(|&it| it >= earliest && self.is_undecided(it)) {
                let node = *nodes.entry(earlier).or_insert_with(|| {
                    queue.push(earlier);
                    network.add_node(())
                });
                network.add_edge(nodes[&step], node, total);
            }
        }
        for (node, amount) in rises.iter().filter_map(|(step, it)| Some((nodes.get(step)?, it))) {
            network.add_edge(*node, sink, amount.unsigned_abs());
        }
        dinics(&network, source, sink).0 as i64
    }
}
