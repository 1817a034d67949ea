//! Turns a sequence of steps that stays within the bounds into a partial order that also does.
//!
//! For a single inequality, each step that consumes margin waits for the step that produced it, so
//! "at most k at a time" becomes k parallel chains. A clause with several inequalities is cut into
//! segments that each rely on one. In a small plan, the edges that no bound needs are then pruned.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use petgraph::algo::dinics;
use petgraph::graph::DiGraph;

use super::bounds::{Counter, NEVER, Sums, add, margin};
use super::error::Rule;
use crate::plan::{Step, StepId};

/// Edges are pruned only up to this many counted steps, because each takes one bit of a `u128`.
const MAX_PRUNED_STEPS: usize = 128;
/// The same limit for a clause that is not a plain inequality, whose states must be enumerated.
const MAX_ENUMERATED_STEPS: usize = 12;

/// Every step in the first list must run before every step in the second.
pub(super) type Barrier = (Vec<StepId>, Vec<StepId>);

type Edge = (StepId, StepId);

/// The index of one of a clause's sums, and how far that sum may fall.
type SumLimit = (usize, i64);

/// Adds edges to the steps from `first` on. Returns the barriers that `simplify` must insert.
pub(super) fn add_edges<'a>(
    steps: &mut [Step],
    first: StepId,
    counters: impl Iterator<Item = &'a Counter>,
) -> Vec<Barrier> {
    let counters: Vec<_> = counters.filter(|counter| is_at_risk(counter)).collect();
    let counted: BTreeSet<_> = counters.iter().flat_map(|it| &it.history).map(|it| it.0).collect();
    // If the only bounds are for availability, there is nothing to prune.
    let is_small = counted.len() <= MAX_PRUNED_STEPS
        && counters.iter().any(|it| !matches!(it.rule, Rule::Availability(_)));

    let (mut pruned, mut candidates, mut barriers) = (Vec::new(), BTreeSet::new(), Vec::new());
    for counter in counters {
        let is_pruned =
            is_small && (slack(counter).is_some() || counter.history.len() <= MAX_ENUMERATED_STEPS);
        let mut edges = Vec::new();
        let mut earlier: Vec<StepId> = Vec::new();
        for (range, limit) in segments(counter) {
            let events = &counter.history[range];
            if let Some((sum, slack)) = limit {
                edges.extend(margin_edges(events, sum, slack));
            }
            let these: Vec<_> = events.iter().map(|event| event.0).collect();
            if is_pruned || earlier.len() < 2 || these.len() < 2 {
                edges.extend(earlier.iter().flat_map(|&a| these.iter().map(move |&b| (a, b))));
            } else {
                barriers.push((earlier, these.clone()));
            }
            earlier = these;
        }
        if is_pruned {
            candidates.extend(edges);
            pruned.push(counter);
        } else {
            edges.into_iter().for_each(|(a, b)| steps[b].after.push(a));
        }
    }

    let bits = counted.into_iter().zip(0..).collect();
    for edge in candidates.clone() {
        candidates.remove(&edge);
        let before = ancestors(steps, first, &candidates, &bits);
        if !pruned.iter().all(|counter| holds(counter, &before, &bits)) {
            candidates.insert(edge);
        }
    }
    candidates.into_iter().for_each(|(a, b)| steps[b].after.push(a));
    barriers
}

/// Whether a clause could be broken if its steps ran in an arbitrary order.
fn is_at_risk(counter: &Counter) -> bool {
    let worst_change =
        counter.history.iter().fold([0; 4], |sum, (_, it)| add(sum, it.map(|it| it.min(0))));
    match slack(counter) {
        Some(slack) => slack + worst_change[0] < 0,
        None => worst_change != [0; 4] && margin(add(counter.start, worst_change)) < 0,
    }
}

/// Returns how far the sum of a plain inequality may fall, if it holds at the start. Availability
/// may fall only as far as in the sequence, so no more downtime is used than is needed.
fn slack(counter: &Counter) -> Option<i64> {
    if matches!(counter.rule, Rule::Availability(_)) {
        let sums = counter.history.iter().scan(0, |sum, (_, change)| {
            *sum += change[0];
            Some(-*sum)
        });
        return Some(sums.fold(0, i64::max));
    }
    Some(counter.start[0]).filter(|&start| start >= 0 && counter.start[1] == NEVER)
}

/// Cuts a clause's history into segments that run one after another. Within a segment, any order is
/// safe that respects the segment's `SumLimit`, if it has one.
fn segments(counter: &Counter) -> Vec<(Range<usize>, Option<SumLimit>)> {
    let history = &counter.history;
    if let Some(slack) = slack(counter) {
        return vec![(0..history.len(), Some((0, slack)))];
    }
    let (mut segments, mut sums, mut at) = (Vec::new(), counter.start, 0);
    while at < history.len() {
        let lasts = |sum: usize| {
            let values = history[at..].iter().scan(sums[sum], |value, (_, change)| {
                *value += change[sum];
                Some(*value)
            });
            values.take_while(|&value| value >= 0).count()
        };
        let best = (0..4).filter(|&sum| sums[sum] >= 0).map(|sum| (lasts(sum), sum)).max();
        let (length, limit) = match best {
            Some((length, sum)) if length > 0 => (length, Some((sum, sums[sum]))),
            Some(_) => (1, None),
            // While the clause is broken, only steps that lower no sum can run in parallel.
            None => {
                let is_harmless = |event: &&(_, Sums)| event.1.iter().all(|&it| it >= 0);
                (history[at..].iter().take_while(is_harmless).count().max(1), None)
            }
        };
        sums = history[at..at + length].iter().fold(sums, |sums, event| add(sums, event.1));
        segments.push((at..at + length, limit));
        at += length;
    }
    segments
}

fn margin_edges(events: &[(StepId, Sums)], sum: usize, slack: i64) -> Vec<Edge> {
    let (mut produced, mut edges) = (VecDeque::from([(None, slack)]), Vec::new());
    for &(step, change) in events {
        let mut needed = -change[sum];
        if needed < 0 {
            produced.push_back((Some(step), -needed));
        }
        while let Some((producer, left)) = produced.front_mut().filter(|_| needed > 0) {
            let taken = needed.min(*left);
            (needed, *left) = (needed - taken, *left - taken);
            edges.extend(producer.map(|producer| (producer, step)));
            if *left == 0 {
                produced.pop_front();
            }
        }
    }
    edges
}

/// Returns, for each counted step, a bit set of the counted steps that must run before it.
fn ancestors(
    steps: &[Step],
    first: StepId,
    extra: &BTreeSet<Edge>,
    bits: &BTreeMap<StepId, u32>,
) -> BTreeMap<StepId, u128> {
    let mut upto = vec![0; steps.len() - first];
    let mut before = BTreeMap::new();
    for (id, step) in steps.iter().enumerate().skip(first) {
        let earlier = step.after.iter().filter_map(|it| it.checked_sub(first));
        upto[id - first] |= earlier.fold(0, |mask, it| mask | upto[it]);
        if let Some(bit) = bits.get(&id) {
            before.insert(id, upto[id - first]);
            upto[id - first] |= 1 << bit;
            for (_, later) in extra.range((id, 0)..(id + 1, 0)) {
                upto[later - first] |= upto[id - first];
            }
        }
    }
    before
}

fn holds(counter: &Counter, before: &BTreeMap<StepId, u128>, bits: &BTreeMap<StepId, u32>) -> bool {
    let history = &counter.history;
    let precedes = |a: usize, b: usize| before[&history[b].0] >> bits[&history[a].0] & 1 == 1;
    let Some(slack) = slack(counter) else { return holds_in_every_state(counter, &precedes) };

    // The bound holds if the slack and the margin produced earlier cover all consumed margin.
    let mut network = DiGraph::<(), u64>::new();
    let nodes: Vec<_> = (0..history.len() + 2).map(|_| network.add_node(())).collect();
    let (source, sink, mut used) = (nodes[history.len()], nodes[history.len() + 1], 0);
    for (nth, (_, change)) in history.iter().enumerate() {
        let amount = change[0].unsigned_abs();
        if change[0] > 0 {
            network.add_edge(nodes[nth], sink, amount);
            continue;
        }
        used += amount;
        network.add_edge(source, nodes[nth], amount);
        for producer in (0..nth).filter(|&it| history[it].1[0] > 0 && precedes(it, nth)) {
            network.add_edge(nodes[nth], nodes[producer], amount);
        }
    }
    used - dinics(&network, source, sink).0 <= slack.unsigned_abs()
}

fn holds_in_every_state(counter: &Counter, precedes: &dyn Fn(usize, usize) -> bool) -> bool {
    let events = counter.history.len();
    let needs = |event| (0..event).filter(|&it| precedes(it, event)).map(|it| 1 << it).sum();
    let needs: Vec<usize> = (0..events).map(needs).collect();
    let (mut seen, mut states) = (vec![false; 1 << events], vec![(0, counter.start)]);
    while let Some((done, sums)) = states.pop() {
        for event in (0..events).filter(|&it| done >> it & 1 == 0 && needs[it] & !done == 0) {
            let (next, after) = (done | 1 << event, add(sums, counter.history[event].1));
            if !counter.allows(sums, after) {
                return false;
            }
            if !std::mem::replace(&mut seen[next], true) {
                states.push((next, after));
            }
        }
    }
    true
}
