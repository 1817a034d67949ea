//! The plan's partial order, and questions about it.

use std::collections::{HashSet, VecDeque};

use super::{Guarantee, Violation};
use crate::plan::{Plan, StepId};

pub(super) struct Order<'a> {
    plan: &'a Plan,
    successors: Vec<Vec<StepId>>,
}

/// A stretch of a run: from the start of one step to the end of another. `None` is before the plan
/// for `from`, and never for `until`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stretch {
    pub from: Option<StepId>,
    pub until: Option<StepId>,
}

impl<'a> Order<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self, Violation> {
        let mut successors = vec![Vec::new(); plan.steps.len()];
        for (id, step) in plan.steps.iter().enumerate() {
            for &earlier in &step.after {
                let detail = || format!("step {id} waits for step {earlier}, which is not earlier");
                Guarantee::WellFormed.require(earlier < id, detail)?;
                successors[earlier].push(id);
            }
        }
        Ok(Self { plan, successors })
    }

    pub fn predecessors(&self, step: StepId) -> &[StepId] {
        &self.plan.steps[step].after
    }

    pub fn successors(&self, step: StepId) -> &[StepId] {
        &self.successors[step]
    }

    /// Whether `a` has ended before `b` starts, in every order.
    ///
    /// Searches from both ends, and always expands the step with fewer edges, so that a barrier
    /// between the two is met rather than crossed.
    pub fn before(&self, a: StepId, b: StepId) -> bool {
        if a >= b {
            return false;
        }
        let mut seen = [HashSet::from([a]), HashSet::from([b])];
        let mut queues = [VecDeque::from([a]), VecDeque::from([b])];
        let mut work = [0, 0];
        while let (Some(&ahead), Some(&behind)) = (queues[0].front(), queues[1].front()) {
            let edges = [self.successors(ahead), self.predecessors(behind)];
            let side = usize::from(work[1] + edges[1].len() < work[0] + edges[0].len());
            work[side] += edges[side].len();
            queues[side].pop_front();
            for &next in edges[side] {
                if seen[1 - side].contains(&next) {
                    return true;
                }
                if a < next && next < b && seen[side].insert(next) {
                    queues[side].push_back(next);
                }
            }
        }
        false
    }

    /// Whether the stretch `a` is over before `b` begins, in every order.
    pub fn precedes(&self, a: Stretch, b: Stretch) -> bool {
        a.until.zip(b.from).is_some_and(|(end, start)| self.before(end, start))
    }

    /// Whether no order lets the two stretches overlap.
    pub fn apart(&self, a: Stretch, b: Stretch) -> bool {
        self.precedes(a, b) || self.precedes(b, a)
    }
}
