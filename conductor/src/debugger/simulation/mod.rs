//! Explores a change without instances: every order, every fault, and the recovery that follows.
//!
//! `interleavings` runs one plan on the simulated `sites`, and `invariants` checks each state.
//! `operator` then decides what a user would run next, which may give another plan.

mod interleavings;
mod invariants;
mod operator;
mod sites;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use ancor_compiler::bundle::Bundle;
use ancor_compiler::name::{Digest, RoleName};
use ancor_compiler::plan::Plan;
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Target;

use super::conflicts::Hooks;
use super::{Exploration, Finding, Outage, combinations};
use crate::Result;
use crate::state::trace::{Entry, Head, Trace, TracedIntent};
use crate::stateless::{StatelessChange, StatelessSpec};
use interleavings::SearchSpace;
use operator::{Ending, Next, Operator};

/// Further findings would mostly repeat the same problems.
const MAX_FINDINGS: usize = 20;

pub struct Simulation<'a> {
    /// The most faults in one run.
    pub faults: usize,
    pub time: Duration,
    /// Whether to skip equivalent orders.
    pub reduces: bool,
    pub planted: PlantedDefects<'a>,
}

/// Deliberate defects, with which tests show that a simulation can find them.
#[derive(Default)]
pub struct PlantedDefects<'a> {
    /// Edits the first plan after it has been verified.
    pub plan: Option<&'a dyn Fn(&mut Plan)>,
    /// Edits the model that a conductor finds after a crash.
    pub recovery: Option<&'a dyn Fn(&mut SystemModel)>,
}

struct Search<'a> {
    simulation: &'a Simulation<'a>,
    began: Instant,
    head: Head,
    bundles: BTreeMap<Digest, Bundle>,
    found: Exploration,
    /// For each command-line flag, the single faults after which recovery needs that flag.
    needed_flags: BTreeMap<&'static str, BTreeSet<String>>,
}

/// The combined result of all runs that continue from one state.
#[derive(Default)]
struct Recovery {
    is_lost: bool,
    flags: BTreeSet<&'static str>,
}

impl Simulation<'_> {
    /// Explores the first deployment of `spec`, or the change from `spec` to `to`.
    pub fn explore(&self, spec: &StatelessSpec, to: Option<&StatelessSpec>) -> Result<Exploration> {
        self.explore_change(spec.stateless_change(to)?, TracedIntent::Spec)
    }

    /// Explores the rotation of every generated secret of a deployed `spec`, and of its authority.
    pub fn explore_rotation(&self, spec: &StatelessSpec) -> Result<Exploration> {
        let (change, rotation) = spec.stateless_rotation()?;
        self.explore_change(change, TracedIntent::RotateSecrets(rotation))
    }

    fn explore_change(&self, change: StatelessChange, intent: TracedIntent) -> Result<Exploration> {
        let StatelessChange { environment, revision, mut plan, mut bundles } = change;
        self.planted.plan.iter().for_each(|edit| edit(&mut plan));
        let head = Head::new(&environment, &revision, intent, &mut bundles);
        let steps = plan.steps.iter().filter(|it| it.action.has_effect()).count();
        let (found, needed_flags) =
            (Exploration { steps, ..Exploration::default() }, BTreeMap::new());
        let mut search =
            Search { simulation: self, began: Instant::now(), head, bundles, found, needed_flags };
        let mut operator = Operator::new(environment);
        operator.begin(revision);
        // Try fewer faults first: such a finding is easier to read, and would recur with more.
        for faults in 0..=self.faults {
            let states = search.found.states.take().unwrap_or(0);
            let runs = std::mem::take(&mut search.found.runs);
            search.plan(&operator, &plan, &[], faults)?;
            search.found.faults = faults;
            if search.is_over() || !search.found.findings.is_empty() {
                search.found.runs = search.found.runs.max(runs);
                search.found.states = search.found.states.max(Some(states));
                break;
            }
        }
        Ok(search.conclude())
    }
}

impl Search<'_> {
    fn is_over(&self) -> bool {
        self.began.elapsed() > self.simulation.time || self.found.findings.len() >= MAX_FINDINGS
    }

    fn conclude(mut self) -> Exploration {
        let is_clean = self.found.findings.is_empty();
        self.found.is_exhaustive = is_clean && !self.is_over();
        if is_clean && self.is_over() {
            self.found.notes.push(match self.found.faults.checked_sub(1) {
                Some(fewer) => format!(
                    "the time ran out, after every run with up to {fewer} of the faults. Raise \
                     --time"
                ),
                None => "the time ran out. Raise --time".into(),
            });
        }
        for (flag, causes) in self.needed_flags {
            let causes = Vec::from_iter(causes).join(", or ");
            self.found.notes.push(format!("recovery may need {flag} if {causes}"));
        }
        let outages = self.found.outages.clone();
        self.found.outages.retain(|it| {
            it.is_lasting || !outages.contains(&Outage { is_lasting: true, ..it.clone() })
        });
        Exploration { seconds: self.began.elapsed().as_secs_f64(), ..self.found }
    }

    /// Runs a plan in every order, with at most `budget` faults during the plan and its recovery.
    fn plan(
        &mut self,
        operator: &Operator,
        plan: &Plan,
        history: &[Entry],
        budget: usize,
    ) -> Result<Recovery> {
        let (environment, mut recovery) = (&operator.environment, Recovery::default());
        let Some(target) = environment.active.as_ref().map(|it| &it.target) else {
            return Ok(recovery);
        };
        // Only the first plan's guarantees are checked in every order, as a test of the verifier.
        let hooks = if history.is_empty() { Hooks::Simulated } else { Hooks::Proved };
        let space = SearchSpace::new(&environment.model, &operator.sites, target, plan, hooks)?;
        let (possible, mut ends) =
            (if budget > 0 { space.faults() } else { Vec::new() }, HashSet::new());
        let (began, time) = (self.began, self.simulation.time);
        for chosen in
            (0..=budget.min(possible.len())).flat_map(|size| combinations(possible.len(), size))
        {
            if self.is_over() {
                break;
            }
            let faults: Vec<_> = chosen.iter().map(|&it| possible[it].clone()).collect();
            let mut orders = space.orders(&faults, self.simulation.reduces);
            while let Some((state, violation)) = orders.next(&|| began.elapsed() > time) {
                if let Some(violation) = violation {
                    let state = orders.shorten(state, &violation);
                    self.report(violation, orders.entries(&state, history))?;
                    break;
                }
                if !ends.insert(state.identity()) {
                    continue;
                }
                let (ending, injected, history_now) =
                    (state.ending(), state.injected.len(), orders.entries(&state, history));
                let is_single = history.iter().all(|it| !it.outcome.is_fault()) && injected == 1;
                let cause = is_single.then(|| space.cause(&state.injected[0]));
                let mut next = operator.clone();
                (next.environment.model, next.sites) = (state.model, state.sites);
                next.plans *= usize::from(injected == 0);
                let is_done = matches!(ending, Ending::Done);
                let down = cause.as_ref().map(|_| goals_down(operator, &next, target, is_done));
                let own = self.resume(next, plan, ending, &history_now, budget - injected)?;
                if let Some((cause, down)) = cause.zip(down) {
                    // With a larger budget, a later fault may be what is beyond repair.
                    let is_lasting = own.is_lost && budget == 1;
                    let outage = |goal| Outage { goal, cause: cause.clone(), is_lasting };
                    self.found.outages.extend(down.into_iter().map(outage));
                    for flag in own.flags.iter().filter(|_| budget == 1) {
                        self.needed_flags.entry(flag).or_default().insert(cause.clone());
                    }
                }
                recovery.is_lost |= own.is_lost;
                recovery.flags.extend(own.flags);
            }
            *self.found.states.get_or_insert(0) += orders.states;
        }
        Ok(recovery)
    }

    fn resume(
        &mut self,
        mut operator: Operator,
        plan: &Plan,
        ending: Ending,
        history: &[Entry],
        budget: usize,
    ) -> Result<Recovery> {
        if let (Ending::Crashed, Some(edit)) = (&ending, self.simulation.planted.recovery) {
            edit(&mut operator.environment.model);
        }
        let is_lost = match operator.resume(plan, ending) {
            Next::Plan(plan) => return self.plan(&operator, &plan, history, budget),
            Next::Violation(violation) => {
                return self.report(violation, history.into()).map(|()| Recovery::default());
            }
            Next::Converged => false,
            Next::Lost => true,
        };
        self.found.runs += 1;
        Ok(Recovery { is_lost, flags: if is_lost { BTreeSet::new() } else { operator.flags } })
    }

    fn report(&mut self, violation: String, steps: Vec<Entry>) -> Result<()> {
        self.found.runs += 1;
        let known = self.found.findings.iter().find(|it| it.summary == violation);
        if known.is_none_or(|it| it.steps.len() > steps.len()) {
            let trace =
                Trace::new(self.head.clone(), BTreeMap::new(), steps, |it| self.bundles.get(it))?;
            self.found.add(Finding::new(violation, String::new(), trace));
        }
        Ok(())
    }
}

/// Returns the goals with a role that is down, but was up before or should be up by now. If the
/// spec has no goals, each role counts as a goal.
fn goals_down(before: &Operator, after: &Operator, target: &Target, is_done: bool) -> Vec<String> {
    let [was_up, is_up] = [before, after].map(|it| it.sites.roles_up(&it.environment.model));
    let is_down = |role: &RoleName| {
        (was_up.contains(role) || is_done) && target.count_of(role) > 0 && !is_up.contains(role)
    };
    let blueprint = &target.blueprint;
    let roles = blueprint.roles.keys().filter(|it| blueprint.goals.is_empty() && is_down(it));
    let goals = blueprint.goals.iter().filter(|it| it.1.roles.iter().any(is_down));
    goals.map(|it| it.0.clone()).chain(roles.map(ToString::to_string)).collect()
}
