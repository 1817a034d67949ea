//! Chooses inequivalent orders of a plan for live runs, with the most different first.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ancor_compiler::name::Digest;
use ancor_compiler::plan::{Plan, StepId};

use super::conflicts::{self, Conflicts, EventState};
use crate::executor::Schedule;

/// Counting the orders stops after this many states.
const MAX_STATES: usize = 20_000;
/// How many pseudo-random orders are sampled if there are too many to count.
const SAMPLES: usize = 200;

pub(super) struct Orders {
    /// Each order lists only the steps that have an effect.
    pub chosen: Vec<Vec<StepId>>,
    /// The total number of inequivalent orders, unless there are too many to count.
    pub count: Option<usize>,
}

/// Has one bit for each pair of racing steps, set if the step with the higher id runs first.
/// Equivalent orders have the same signature.
type Signature = Vec<u64>;

struct OrderBuilder<'a> {
    plan: &'a Plan,
    conflicts: &'a Conflicts,
    pairs: HashMap<(StepId, StepId), usize>,
}

/// `usual` is the order, possibly incomplete, in which the steps ran when none was forced.
pub(super) fn choose(plan: &Plan, conflicts: &Conflicts, usual: &[StepId], limit: usize) -> Orders {
    let pairs = conflicts.races.iter().enumerate();
    let pairs =
        pairs.flat_map(|(a, races)| races.iter().filter(move |&&b| a < b).map(move |&b| (a, b)));
    let builder = OrderBuilder { plan, conflicts, pairs: pairs.zip(0..).collect() };
    let (mut pool, is_complete) = builder.enumerate();
    let count = is_complete.then_some(pool.len());
    // Races show at the extremes, so run each instance as early and as late as possible.
    let instances: BTreeSet<_> = plan.steps.iter().filter_map(|it| it.action.instance()).collect();
    for instance in instances.into_iter().take(SAMPLES) {
        let own = |id: StepId| plan.steps[id].action.instance() == Some(instance);
        let last = (0..plan.steps.len()).rfind(|&id| own(id)).unwrap_or(0);
        let early = builder.by_rank(|id| id != last && !conflicts.precedes(id, last));
        for order in [early, builder.by_rank(own)] {
            pool.insert(builder.signature(&order), order);
        }
    }
    for draw in (0..SAMPLES).filter(|_| !is_complete) {
        let order = builder.by_rank(|id| Digest::of_parts([draw.to_le_bytes(), id.to_le_bytes()]));
        pool.entry(builder.signature(&order)).or_insert(order);
    }

    let usual = builder.by_rank(|id| usual.iter().position(|&it| it == id).unwrap_or(usize::MAX));
    let mut last = builder.signature(&usual);
    let (mut pool, mut chosen) =
        (Vec::from_iter(pool.into_iter().map(|it| (u32::MAX, it))), Vec::new());
    while chosen.len() < limit {
        for (nearest, (signature, _)) in &mut pool {
            let distance = signature.iter().zip(&last).map(|(a, b)| (a ^ b).count_ones()).sum();
            *nearest = (*nearest).min(distance);
        }
        let Some(farthest) = (0..pool.len()).max_by_key(|&at| pool[at].0) else { break };
        let (signature, mut order) = pool.swap_remove(farthest).1;
        order.retain(|&id| plan.steps[id].action.has_effect());
        chosen.push(order);
        last = signature;
    }
    Orders { chosen, count }
}

impl OrderBuilder<'_> {
    /// Returns one order for each signature, and whether the enumeration is complete.
    fn enumerate(&self) -> (BTreeMap<Signature, Vec<StepId>>, bool) {
        let (mut found, mut seen) = (BTreeMap::new(), HashSet::new());
        let mut open = vec![(Schedule::new(self.plan, usize::MAX), Vec::new())];
        // Allow a large plan fewer states, because each costs more.
        let limit = MAX_STATES * 100 / self.plan.steps.len().max(100);
        while let Some((schedule, order)) = open.pop() {
            let (enabled, signature) = (Vec::from_iter(schedule.enabled()), self.signature(&order));
            if enabled.is_empty() {
                found.entry(signature).or_insert(order);
            } else if seen.len() > limit {
                return (found, false);
            } else if seen.insert((schedule.status().to_vec(), signature)) {
                let event_state = |id| EventState::of_step(self.plan, schedule.status(), id);
                for id in conflicts::stubborn_set(&enabled, &self.conflicts.races, event_state) {
                    let mut next = schedule.clone();
                    take(&mut next, id);
                    open.push((next, [&order[..], &[id]].concat()));
                }
            }
        }
        (found, true)
    }

    /// Returns the order in which the enabled step with the lowest rank always runs next.
    fn by_rank<R: Ord>(&self, rank: impl Fn(StepId) -> R) -> Vec<StepId> {
        let steps = self.plan.steps.iter().enumerate();
        let ranks: Vec<_> = steps.map(|(id, it)| (it.action.has_effect(), rank(id))).collect();
        let (mut schedule, mut order) = (Schedule::new(self.plan, usize::MAX), Vec::new());
        while let Some(id) = schedule.enabled().min_by_key(|&id| &ranks[id]) {
            take(&mut schedule, id);
            order.push(id);
        }
        order
    }

    fn signature(&self, order: &[StepId]) -> Signature {
        let mut bits = vec![0; self.pairs.len().div_ceil(64)];
        let mut is_done = vec![false; self.plan.steps.len()];
        for &id in order {
            for &passed in self.conflicts.races[id].iter().filter(|&&it| it < id && !is_done[it]) {
                let bit = self.pairs[&(passed, id)];
                bits[bit / 64] |= 1 << (bit % 64);
            }
            is_done[id] = true;
        }
        bits
    }
}

fn take(schedule: &mut Schedule, enabled: StepId) {
    let _ = schedule.start(enabled).and_then(|()| schedule.finish(enabled, true));
}
