//! Answers whether one step always comes before another in the plan's partial order.

use std::cell::RefCell;

use foldhash::HashSet;

use super::{Guarantee, Violation};
use crate::plan::{Plan, StepId};

pub(super) struct Order<'a> {
    plan: &'a Plan,
    successors: Vec<Vec<StepId>>,
    /// Ordered pairs from the long paths found so far. A later search can stop at one of these.
    known: RefCell<HashSet<(StepId, StepId)>>,
    ends: RefCell<[Search; 2]>,
}

/// One direction of a bidirectional search. Later searches reuse its allocations.
#[derive(Clone)]
struct Search {
    /// For each visited step, the step that led to it. The first step points to itself.
    came_from: Vec<Option<StepId>>,
    seen: Vec<StepId>,
    expanded: usize,
}

impl Search {
    fn begin(&mut self, step: StepId) {
        self.seen.drain(..).for_each(|it| self.came_from[it] = None);
        self.expanded = 0;
        self.see(step, step);
    }

    fn see(&mut self, step: StepId, from: StepId) {
        if self.came_from[step].is_none() {
            self.came_from[step] = Some(from);
            self.seen.push(step);
        }
    }

    fn front(&self) -> Option<StepId> {
        self.seen.get(self.expanded).copied()
    }

    fn trail(&self, from: StepId) -> impl Iterator<Item = StepId> {
        std::iter::successors(Some(from), |&it| self.came_from[it].filter(|&next| next != it))
    }
}

/// The time from the start of one step to the end of another. Without `from`, it began before the
/// plan. Without `until`, it never ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Interval {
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
        let end = Search { came_from: vec![None; plan.steps.len()], seen: Vec::new(), expanded: 0 };
        Ok(Self { plan, successors, known: RefCell::default(), ends: [end.clone(), end].into() })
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
    /// Searches from both ends and always expands the side with fewer edges, so that the searches
    /// meet at a barrier instead of following all its edges.
    pub fn before(&self, a: StepId, b: StepId) -> bool {
        if a >= b {
            return false;
        }
        let mut known = self.known.borrow_mut();
        let is_edge = self.predecessors(b).len() < 8 && self.predecessors(b).contains(&a);
        if is_edge || known.contains(&(a, b)) {
            return true;
        }
        // The pair that would connect a step visited from one side to the other side.
        let pair = |side: usize, step| if side == 0 { (step, b) } else { (a, step) };
        let mut ends = self.ends.borrow_mut();
        ends[0].begin(a);
        ends[1].begin(b);
        let mut work = [0, 0];
        while let (Some(ahead), Some(behind)) = (ends[0].front(), ends[1].front()) {
            let edges = [self.successors(ahead), self.predecessors(behind)];
            let side = usize::from(work[1] + edges[1].len() < work[0] + edges[0].len());
            work[side] += edges[side].len();
            ends[side].expanded += 1;
            let step = [ahead, behind][side];
            for &next in edges[side] {
                if ends[1 - side].came_from[next].is_some() || known.contains(&pair(side, next)) {
                    if work[0] + work[1] > 32 {
                        let path = ends[side].trail(step).chain(ends[1 - side].trail(next));
                        let inner = path.filter(|&it| a < it && it < b);
                        known.extend(inner.flat_map(|it| [(a, it), (it, b)]).chain([(a, b)]));
                    }
                    return true;
                }
                if a < next && next < b {
                    ends[side].see(next, step);
                }
            }
        }
        false
    }

    /// Whether `a` is over before `b` begins, in every order.
    pub fn precedes(&self, a: Interval, b: Interval) -> bool {
        a.until.zip(b.from).is_some_and(|(end, start)| self.before(end, start))
    }

    /// Whether the two intervals overlap in no order.
    pub fn disjoint(&self, a: Interval, b: Interval) -> bool {
        self.precedes(a, b) || self.precedes(b, a)
    }
}
