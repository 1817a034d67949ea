//! The last pass over a plan, which drops implied edges and unnecessary barriers.

use std::collections::{BTreeMap, VecDeque};

use super::parallel::Barrier;
use crate::plan::{Action, Step, StepId};

/// Up to this many steps, every implied edge is found. In larger plans, the search from each step
/// follows only about `NEARBY` edges, which keeps the pass linear.
const MAX_EXACT_STEPS: usize = 1_000;
const NEARBY: usize = 48;

pub(super) fn simplify(steps: Vec<Step>, barriers: Vec<Barrier>) -> Vec<Step> {
    let mut steps = with_barriers(steps, barriers);
    drop_implied(&mut steps);
    let count = steps.len();
    let mut steps = without_idle_barriers(steps);
    if steps.len() < count {
        drop_implied(&mut steps);
    }
    steps
}

/// Puts each barrier just before the first step that waits for it.
fn with_barriers(steps: Vec<Step>, barriers: Vec<Barrier>) -> Vec<Step> {
    if barriers.is_empty() {
        return steps;
    }
    let mut due: BTreeMap<_, Vec<_>> = BTreeMap::new();
    barriers.into_iter().for_each(|barrier| due.entry(barrier.1[0]).or_default().push(barrier));
    let mut gates: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let (mut placed, mut renumbered) = (Vec::new(), Vec::<StepId>::new());
    for (id, mut step) in steps.into_iter().enumerate() {
        for (earlier, later) in due.remove(&id).unwrap_or_default() {
            later.into_iter().for_each(|it| gates.entry(it).or_default().push(placed.len()));
            let after = earlier.into_iter().map(|it| renumbered[it]).collect();
            placed.push(Step { action: Action::Await { role: None }, reason: step.reason, after });
        }
        step.after.iter_mut().for_each(|it| *it = renumbered[*it]);
        step.after.extend(gates.remove(&id).unwrap_or_default());
        renumbered.push(placed.len());
        placed.push(step);
    }
    placed
}

fn drop_implied(steps: &mut [Step]) {
    let reach = if steps.len() <= MAX_EXACT_STEPS { usize::MAX } else { NEARBY };
    // For each step, the latest step that was found to depend on it indirectly.
    let mut found_for = vec![usize::MAX; steps.len()];
    for id in 0..steps.len() {
        let mut after = std::mem::take(&mut steps[id].after);
        after.sort_unstable();
        after.dedup();
        if after.len() > 1 {
            let mut queue: VecDeque<_> = after.iter().rev().copied().collect();
            let mut left = reach.saturating_add(4 * after.len());
            while let Some(step) = queue.pop_front().filter(|_| left > 0) {
                let earlier = steps[step].after.iter().rev().take_while(|&&it| it >= after[0]);
                for &earlier in earlier.take(left) {
                    left -= 1;
                    if std::mem::replace(&mut found_for[earlier], id) != id {
                        queue.push_back(earlier);
                    }
                }
            }
            after.retain(|&earlier| found_for[earlier] != id);
        }
        steps[id].after = after;
    }
}

/// A barrier is kept only if it waits for at least two steps and at least two steps wait for it.
fn without_idle_barriers(steps: Vec<Step>) -> Vec<Step> {
    let is_barrier = |step: &Step| step.action.is_barrier();
    let mut waiters = vec![0; steps.len()];
    for (id, step) in steps.iter().enumerate().rev() {
        let weight = if is_barrier(step) && step.after.len() < 2 { waiters[id] } else { 1 };
        let weight = if is_barrier(step) { weight.min(waiters[id]) } else { weight };
        step.after.iter().for_each(|&earlier| waiters[earlier] += weight);
    }
    let (mut kept, mut stands_for) = (Vec::with_capacity(steps.len()), Vec::<Vec<StepId>>::new());
    for (id, mut step) in steps.into_iter().enumerate() {
        step.after = step.after.iter().flat_map(|&it| &stands_for[it]).copied().collect();
        if is_barrier(&step) && (waiters[id] < 2 || step.after.len() < 2) {
            stands_for.push(step.after);
        } else {
            stands_for.push(vec![kept.len()]);
            kept.push(step);
        }
    }
    kept
}
