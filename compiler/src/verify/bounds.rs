//! Guarantees 4 and 6: each site's capacity, and the spec's constraints.
//!
//! One inequality needs one maximum flow. A clause of several is NP-hard, so its states are split
//! into cases until one inequality holds throughout each. Past a budget, it is "not proved".

use std::collections::BTreeSet;

use super::closure::{Count, States};
use super::timeline::{Lifecycle, Timeline};
use super::{Guarantee, Violation};
use crate::constraint::{Measure, Sum, Term};
use crate::plan::StepId;
use crate::target::Purpose;

/// The budget of cases per clause, besides those allowed per step. It always suffices for 12 steps.
const MAX_CASES: usize = 10_000;
const MAX_DEPTH: usize = 32;

pub(super) fn check_capacity(timeline: &Timeline, states: &mut States) -> Result<(), Violation> {
    for (site, &capacity) in &timeline.target.limits.capacity {
        let term =
            Term { weight: -1, measure: Measure::Instances, role: None, site: Some(site.clone()) };
        let sum = Sum { constant: capacity.into(), terms: vec![term], ..Sum::default() };
        let mut remaining = count(timeline, &sum);
        remaining.start = remaining.start.max(0);
        let detail = || format!("`{site}` has room for {capacity}");
        Guarantee::Capacity.require(states.never_negative(&remaining), detail)?;
    }
    Ok(())
}

pub(super) fn check_constraints(timeline: &Timeline, states: &mut States) -> Result<(), Violation> {
    if timeline.plan.sets_constraints_aside && timeline.target.purpose == Purpose::Teardown {
        return Ok(());
    }
    for constraint in &timeline.target.limits.constraints {
        for clause in &constraint.clauses {
            let counts: Vec<_> = clause.iter().map(|sum| count(timeline, sum)).collect();
            let detail = format!("`{}`", constraint.text);
            check_clause(states, &counts).map_err(|guarantee| Violation { guarantee, detail })?;
        }
    }
    Ok(())
}

fn check_clause(states: &mut States, counts: &[Count]) -> Result<(), Guarantee> {
    if !counts.iter().any(|count| count.start + count.changes.values().sum::<i64>() >= 0) {
        return Err(Guarantee::Constraints);
    }
    // A clause that is false at the start must not get further from its bound.
    let shortfall = counts.iter().map(|count| -count.start).min().unwrap_or(0).max(0);
    let relaxed = |count: &Count| Count { start: count.start + shortfall, ..count.clone() };
    prove_any(states, &counts.iter().map(relaxed).collect::<Vec<_>>())?;

    // Once true, it must stay true: a step that takes a sum below zero must leave the clause true.
    for count in counts.iter().filter(|_| shortfall > 0) {
        for (&step, &change) in count.changes.iter().filter(|(_, change)| **change < 0) {
            let changes = count.changes.iter().map(|(&step, &change)| (step, -change)).collect();
            let was_negative = Count { start: change - count.start - 1, changes };
            let mark = states.mark();
            states.assume_latest(step);
            let proved = prove_any(states, &[counts, &[was_negative]].concat());
            states.backtrack(mark);
            proved?;
        }
    }
    Ok(())
}

/// Proves that in every state, at least one count is zero or more.
fn prove_any(states: &mut States, counts: &[Count]) -> Result<(), Guarantee> {
    let steps: BTreeSet<_> =
        counts.iter().flat_map(|count| count.changes.keys()).copied().collect();
    let mut split_by =
        |steps: Vec<StepId>| split(states, counts, &steps, &mut (MAX_CASES + 2 * steps.len()), 0);
    // Each case costs a pass over the counts, so first split by the count with the fewest steps.
    // That is usually enough when it counts a single load balancer or database.
    let fewest = counts.iter().map(|it| &it.changes).min_by_key(|it| it.len());
    match fewest.filter(|it| 2 * it.len() < steps.len()) {
        Some(few) if split_by(few.keys().copied().collect()).is_ok() => Ok(()),
        _ => split_by(Vec::from_iter(steps)),
    }
}

/// Splits the states by the last of `steps` that has run in them.
fn split(
    states: &mut States,
    counts: &[Count],
    steps: &[StepId],
    budget: &mut usize,
    depth: usize,
) -> Result<(), Guarantee> {
    let (mark, mut left) = (states.mark(), steps.len());
    let outcome = loop {
        if counts.iter().any(|count| states.never_negative(count)) {
            break Ok(());
        }
        // If only one count can reach zero, the state in which it is negative breaks the clause.
        let candidates = counts.iter().filter(|count| !states.always_negative(count)).count();
        let last = steps[..left].iter().rposition(|&step| states.is_undecided(step));
        let Some(last) = last.filter(|_| candidates > 1) else { break Err(Guarantee::Constraints) };
        if *budget == 0 || depth == MAX_DEPTH {
            break Err(Guarantee::NotProved);
        }
        (*budget, left) = (*budget - 1, last);
        let case = states.mark();
        states.assume(steps[last], true);
        let outcome = split(states, counts, &steps[..last], budget, depth + 1);
        states.backtrack(case);
        if outcome.is_err() {
            break outcome;
        }
        states.assume(steps[last], false);
    };
    states.backtrack(mark);
    outcome
}

pub(super) fn count(timeline: &Timeline, sum: &Sum) -> Count {
    let mut count = Count { start: sum.constant, ..Count::default() };
    for term in &sum.terms {
        let add = |life: &Lifecycle| {
            if term.site.as_ref().is_some_and(|site| *site != life.placement.site) {
                return;
            }
            let mut change = |step: Option<StepId>, sign: i64| {
                step.into_iter()
                    .for_each(|it| *count.changes.entry(it).or_default() += sign * term.weight);
            };
            let at_start = match term.measure {
                Measure::Instances => {
                    change(life.create.filter(|_| !life.exists_at_start), 1);
                    change(life.destroy, -1);
                    life.exists_at_start
                }
                Measure::Ready => {
                    for outage in &life.outages {
                        change(outage.from, -1);
                        change(outage.until, 1);
                    }
                    life.ready_at_start
                }
            };
            count.start += term.weight * i64::from(at_start);
        };
        match &term.role {
            None => timeline.lives.iter().for_each(add),
            Some(name) => timeline.lives_of(name).for_each(add),
        }
    }
    count.changes.retain(|_, change| *change != 0);
    count
}
