//! The counts that bounds are about, followed along the draft's one sequence of steps.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::cast::Cast;
use super::refusal::Rule;
use crate::constraint::{Clause, Constraint, Measure, Sum, Term};
use crate::name::SiteName;
use crate::plan::StepId;

pub(super) struct Ledger {
    pub tallies: Vec<Tally>,
    /// For a role and a site, the tallies that one more instance there adds to.
    effects: Vec<BTreeMap<SiteName, Vec<Effect>>>,
    /// The tallies in the order that they were added to.
    log: Vec<usize>,
}

/// One clause of a rule.
pub(super) struct Tally {
    pub rule: Rule,
    pub start: Sums,
    now: Sums,
    pub history: Vec<(StepId, Sums)>,
    /// The roles that it counts.
    pub roles: Vec<usize>,
    counts_restarts: bool,
}

/// A number for each sum of a clause. The longest clause comes from `if A == B then C != D`.
pub(super) type Sums = [i64; 4];

/// The value of a sum that a clause does not have.
pub(super) const NEVER: i64 = i64::MIN / 2;

struct Effect {
    tally: usize,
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

/// How far a clause is from failing: it holds at zero and above.
pub(super) fn margin(sums: Sums) -> i64 {
    sums.into_iter().max().unwrap_or(NEVER)
}

pub(super) fn add(sums: Sums, change: Sums) -> Sums {
    std::array::from_fn(|nth| sums[nth] + change[nth])
}

impl Tally {
    /// A clause that holds must go on holding. One that does not gets no further than it began.
    pub fn allows(&self, before: Sums, after: Sums) -> bool {
        margin(after) >= if margin(before) >= 0 { 0 } else { margin(self.start).min(0) }
    }
}

impl Ledger {
    pub fn new(cast: &Cast, constraints: &[Constraint]) -> Self {
        let sites = |role: &super::cast::Role| {
            role.kinds.iter().map(|kind| (kind.site.clone(), Vec::new())).collect()
        };
        let effects = cast.roles.iter().map(sites).collect();
        let mut ledger = Self { tallies: Vec::new(), effects, log: Vec::new() };
        for constraint in constraints {
            for clause in &constraint.clauses {
                ledger.open(cast, Rule::Constraint(constraint.text.clone()), clause, true);
            }
        }
        let count = |weight, measure, role, site, constant| {
            let terms = vec![Term { weight, measure, role, site }];
            vec![Sum { constant, terms, ..Sum::default() }]
        };
        for (site, &capacity) in &cast.target.limits.capacity {
            let there = || cast.members.iter().filter(|it| it.placement.site == *site);
            let most = there().filter(|it| it.before.is_some()).count().max(capacity as usize);
            if there().count() > most {
                let clause = count(-1, Measure::Instances, None, Some(site.clone()), most as i64);
                ledger.open(cast, Rule::Capacity(site.clone(), capacity), &clause, true);
            }
        }
        for role in cast.roles.iter().filter(|role| role.floor > 0) {
            // A restart may take one more, but never the last.
            for (least, counts_restarts) in [(role.floor, false), ((role.floor - 1).max(1), true)] {
                let clause =
                    count(1, Measure::Ready, Some(role.name.clone()), None, -(least as i64));
                ledger.open(cast, Rule::Availability(role.name.clone()), &clause, counts_restarts);
            }
        }

        for (member, it) in cast.members.iter().enumerate() {
            for measure in [Measure::Instances, Measure::Ready] {
                if it.counts_at_start(measure) {
                    ledger.record(cast, 0, Event { member, measure, sign: 1, is_restart: false });
                }
            }
        }
        ledger.log.clear();
        for tally in &mut ledger.tallies {
            (tally.start, tally.history) = (tally.now, Vec::new());
        }
        ledger
    }

    fn open(&mut self, cast: &Cast, rule: Rule, clause: &Clause, counts_restarts: bool) {
        let mut weights: HashMap<_, Sums> = HashMap::default();
        for (nth, sum) in clause.iter().enumerate() {
            for term in &sum.terms {
                let roles = match &term.role {
                    Some(name) => cast.role_at.get(name).map_or(0..0, |&role| role..role + 1),
                    None => 0..cast.roles.len(),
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
        let (tally, mut roles) = (self.tallies.len(), Vec::new());
        for ((role, site, measure), weights) in weights.into_iter().filter(|it| it.1 != [0; 4]) {
            self.effects[role].entry(site).or_default().push(Effect { tally, measure, weights });
            roles.push(role);
        }
        let now = std::array::from_fn(|nth| clause.get(nth).map_or(NEVER, |sum| sum.constant));
        let history = Vec::new();
        self.tallies.push(Tally { rule, start: now, now, history, roles, counts_restarts });
    }

    /// A rule that the target itself does not meet.
    pub fn broken_by_target(&self, cast: &Cast) -> Option<Rule> {
        let mut end: Vec<_> = self.tallies.iter().map(|tally| tally.start).collect();
        for member in &cast.members {
            for effect in &self.effects[member.role][&member.placement.site] {
                let had = member.counts_at_start(effect.measure);
                let change = i64::from(member.stays) - i64::from(had);
                end[effect.tally] = add(end[effect.tally], effect.weights.map(|it| it * change));
            }
        }
        let broken = self.tallies.iter().zip(end).find(|(_, end)| margin(*end) < 0);
        broken.map(|(tally, _)| tally.rule.clone())
    }

    /// Counts an event, and returns the tallies that do not allow it.
    pub fn record(&mut self, cast: &Cast, step: StepId, event: Event) -> Vec<usize> {
        let member = &cast.members[event.member];
        let mut objections = Vec::new();
        for effect in &self.effects[member.role][&member.placement.site] {
            let tally = &mut self.tallies[effect.tally];
            if effect.measure != event.measure || (event.is_restart && !tally.counts_restarts) {
                continue;
            }
            let (before, change) = (tally.now, effect.weights.map(|it| it * event.sign));
            tally.now = add(before, change);
            tally.history.push((step, change));
            self.log.push(effect.tally);
            if margin(tally.now) < margin(before) && !tally.allows(before, tally.now) {
                objections.push(effect.tally);
            }
        }
        objections
    }

    pub fn mark(&self) -> usize {
        self.log.len()
    }

    pub fn undo(&mut self, mark: usize) {
        for tally in self.log.drain(mark..).rev() {
            let tally = &mut self.tallies[tally];
            if let Some((_, change)) = tally.history.pop() {
                tally.now = add(tally.now, change.map(|it| -it));
            }
        }
    }
}
