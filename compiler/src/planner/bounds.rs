//! Checks each new step against the bounds on counts: constraints, capacity and availability.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::error::Rule;
use super::input::PlannerInput;
use crate::constraint::{Clause, Constraint, Measure, Sum, Term};
use crate::name::SiteName;
use crate::plan::StepId;

pub(super) struct Bounds {
    pub counters: Vec<Counter>,
    /// For each role and site, the counters that an instance there contributes to.
    effects: Vec<BTreeMap<SiteName, Vec<Effect>>>,
    /// The counters in the order that they were changed, for `undo`.
    log: Vec<usize>,
}

/// Tracks one clause of a rule. A clause holds if any of its sums is at least zero.
pub(super) struct Counter {
    pub rule: Rule,
    pub start: Sums,
    now: Sums,
    pub history: Vec<(StepId, Sums)>,
    pub roles: Vec<usize>,
    counts_restarts: bool,
}

/// A number for each sum of a clause. The longest clause comes from `if A == B then C != D`.
pub(super) type Sums = [i64; 4];

/// The value of a sum that a clause does not have.
pub(super) const NEVER: i64 = i64::MIN / 2;

struct Effect {
    counter: usize,
    measure: Measure,
    weights: Sums,
}

/// A step's change to one count.
#[derive(Clone, Copy)]
pub(super) struct Event {
    pub member: usize,
    pub measure: Measure,
    pub sign: i64,
    pub is_restart: bool,
}

/// Returns how far a clause is from failing. The clause holds if the margin is zero or more.
pub(super) fn margin(sums: Sums) -> i64 {
    sums.into_iter().max().unwrap_or(NEVER)
}

pub(super) fn add(sums: Sums, change: Sums) -> Sums {
    std::array::from_fn(|nth| sums[nth] + change[nth])
}

impl Counter {
    /// A clause that holds must keep holding. A broken clause must not get worse than at the start.
    pub fn allows(&self, before: Sums, after: Sums) -> bool {
        margin(after) >= if margin(before) >= 0 { 0 } else { margin(self.start).min(0) }
    }
}

impl Bounds {
    pub fn new(input: &PlannerInput, constraints: &[Constraint]) -> Self {
        let sites = |role: &super::input::Role| {
            role.kinds.iter().map(|kind| (kind.site.clone(), Vec::new())).collect()
        };
        let effects = input.roles.iter().map(sites).collect();
        let mut bounds = Self { counters: Vec::new(), effects, log: Vec::new() };
        for constraint in constraints {
            for clause in &constraint.clauses {
                bounds.add(input, Rule::Constraint(constraint.text.clone()), clause, true);
            }
        }
        let count = |weight, measure, role, site, constant| {
            let terms = vec![Term { weight, measure, role, site }];
            vec![Sum { constant, terms, ..Sum::default() }]
        };
        for (site, &capacity) in &input.target.limits.capacity {
            let there = || input.members.iter().filter(|it| it.placement.site == *site);
            let most = there().filter(|it| it.before.is_some()).count().max(capacity as usize);
            if there().count() > most {
                let clause = count(-1, Measure::Instances, None, Some(site.clone()), most as i64);
                bounds.add(input, Rule::Capacity(site.clone(), capacity), &clause, true);
            }
        }
        for role in input.roles.iter().filter(|role| role.min_ready > 0) {
            // A restart may take down one more member, but never the last.
            let in_restart = (role.min_ready - 1).max(1);
            for (least, counts_restarts) in [(role.min_ready, false), (in_restart, true)] {
                let clause =
                    count(1, Measure::Ready, Some(role.name.clone()), None, -(least as i64));
                let rule = Rule::Availability(role.name.clone());
                bounds.add(input, rule, &clause, counts_restarts);
            }
        }

        for (member, it) in input.members.iter().enumerate() {
            for measure in [Measure::Instances, Measure::Ready] {
                if it.counts_at_start(measure) {
                    bounds.record(input, 0, Event { member, measure, sign: 1, is_restart: false });
                }
            }
        }
        bounds.log.clear();
        for counter in &mut bounds.counters {
            (counter.start, counter.history) = (counter.now, Vec::new());
        }
        bounds
    }

    fn add(&mut self, input: &PlannerInput, rule: Rule, clause: &Clause, counts_restarts: bool) {
        let mut weights: HashMap<_, Sums> = HashMap::default();
        for (nth, sum) in clause.iter().enumerate() {
            for term in &sum.terms {
                let roles = match &term.role {
                    Some(name) => input.role_at.get(name).map_or(0..0, |&role| role..role + 1),
                    None => 0..input.roles.len(),
                };
                for role in roles {
                    let counts = |site: &&SiteName| term.site.as_ref().is_none_or(|it| it == *site);
                    for site in self.effects[role].keys().filter(counts) {
                        weights.entry((role, site.clone(), term.measure)).or_default()[nth] +=
                            term.weight;
                    }
                }
            }
        }
        let (counter, mut roles) = (self.counters.len(), Vec::new());
        for ((role, site, measure), weights) in weights.into_iter().filter(|it| it.1 != [0; 4]) {
            self.effects[role].entry(site).or_default().push(Effect { counter, measure, weights });
            roles.push(role);
        }
        let now = std::array::from_fn(|nth| clause.get(nth).map_or(NEVER, |sum| sum.constant));
        let history = Vec::new();
        self.counters.push(Counter { rule, start: now, now, history, roles, counts_restarts });
    }

    pub fn broken_by_target(&self, input: &PlannerInput) -> Option<Rule> {
        let mut end: Vec<_> = self.counters.iter().map(|counter| counter.start).collect();
        for member in &input.members {
            for effect in &self.effects[member.role][&member.placement.site] {
                let had = member.counts_at_start(effect.measure);
                let is_kept = member.is_suspended && effect.measure == Measure::Instances;
                let change = i64::from(member.stays || is_kept) - i64::from(had);
                end[effect.counter] =
                    add(end[effect.counter], effect.weights.map(|it| it * change));
            }
        }
        let broken = self.counters.iter().zip(end).find(|(_, end)| margin(*end) < 0);
        broken.map(|(counter, _)| counter.rule.clone())
    }

    /// Counts an event, and returns the counters that it violates.
    pub fn record(&mut self, input: &PlannerInput, step: StepId, event: Event) -> Vec<usize> {
        let member = &input.members[event.member];
        let mut violated = Vec::new();
        for effect in &self.effects[member.role][&member.placement.site] {
            let counter = &mut self.counters[effect.counter];
            if effect.measure != event.measure || (event.is_restart && !counter.counts_restarts) {
                continue;
            }
            let (before, change) = (counter.now, effect.weights.map(|it| it * event.sign));
            counter.now = add(before, change);
            counter.history.push((step, change));
            self.log.push(effect.counter);
            if margin(counter.now) < margin(before) && !counter.allows(before, counter.now) {
                violated.push(effect.counter);
            }
        }
        violated
    }

    pub fn checkpoint(&self) -> usize {
        self.log.len()
    }

    pub fn undo(&mut self, checkpoint: usize) {
        for counter in self.log.drain(checkpoint..).rev() {
            let counter = &mut self.counters[counter];
            if let Some((_, change)) = counter.history.pop() {
                counter.now = add(counter.now, change.map(|it| -it));
            }
        }
    }
}
