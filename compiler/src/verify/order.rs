//! The plan's partial order, and questions about it.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};

use super::{Guarantee, Violation};
use crate::plan::{Plan, StepId};

pub(super) struct Order<'a> {
    plan: &'a Plan,
    successors: Vec<Vec<StepId>>,
    /// Pairs along the long paths that have been found, at which later searches can stop.
    known: RefCell<HashSet<(StepId, StepId)>>,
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
        Ok(Self { plan, successors, known: RefCell::default() })
    }

    pub fn steps(&self) -> usize {
        self.successors.len()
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
        let mut known = self.known.borrow_mut();
        let is_edge = self.predecessors(b).len() < 8 && self.predecessors(b).contains(&a);
        if is_edge || known.contains(&(a, b)) {
            return true;
        }
        // What a step seen from one end would prove if it led to the other.
        let pair = |side: usize, step| if side == 0 { (step, b) } else { (a, step) };
        let mut came_from = [HashMap::from([(a, None)]), HashMap::from([(b, None)])];
        let mut queues = [VecDeque::from([a]), VecDeque::from([b])];
        let mut work = [0, 0];
        while let (Some(&ahead), Some(&behind)) = (queues[0].front(), queues[1].front()) {
            let edges = [self.successors(ahead), self.predecessors(behind)];
            let side = usize::from(work[1] + edges[1].len() < work[0] + edges[0].len());
            work[side] += edges[side].len();
            let step = queues[side].pop_front();
            for &next in edges[side] {
                if came_from[1 - side].contains_key(&next) || known.contains(&pair(side, next)) {
                    if work[0] + work[1] > 32 {
                        let trail = |side: usize, from| {
                            let came_from = &came_from[side];
                            std::iter::successors(from, |it| *came_from.get(it)?)
                        };
                        let path = trail(side, step).chain(trail(1 - side, Some(next)));
                        let inner = path.filter(|&it| a < it && it < b);
                        known.extend(inner.flat_map(|it| [(a, it), (it, b)]).chain([(a, b)]));
                    }
                    return true;
                }
                if a < next && next < b && !came_from[side].contains_key(&next) {
                    came_from[side].insert(next, step);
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
