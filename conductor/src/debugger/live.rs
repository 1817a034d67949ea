//! Explores a change with its real hooks. Each run gets a new scratch environment.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ancor_compiler::plan::{StepId, Waivers};
use ancor_compiler::system::Instance;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::conflicts::{Conflicts, Hooks};
use super::error::DebuggerError;
use super::scratch::{Lab, NAME, Problem, Scratch};
use super::script::{Directive, Script};
use super::{Exploration, Finding, combinations, orders};
use crate::change::{Edit, Request, Trigger};
use crate::config::Config;
use crate::event::Event;
use crate::executor::{Controls, StepController};
use crate::source::{ParameterValues, SpecFile};
use crate::state::trace::{Label, Outcome, Trace};
use crate::stateless::{StatelessChange, StatelessSpec};
use crate::{Error, Result, query};

/// The most runs that are spent on shortening a failing run.
const MAX_SHORTENINGS: usize = 8;
const MAX_FAULT_SETS: usize = 100_000;

pub struct Live<'a> {
    pub spec: &'a SpecFile,
    /// The spec to change to, once the first is deployed.
    pub to: Option<&'a SpecFile>,
    pub values: ParameterValues,
    pub site: Option<&'a str>,
    pub allows_external: bool,
    /// The most faults in one run.
    pub faults: usize,
    /// The most runs, not counting the first, which forces no order.
    pub runs: usize,
    pub jobs: NonZeroUsize,
    /// No run starts after this time.
    pub time: Duration,
}

struct Search<'a> {
    live: &'a Live<'a>,
    lab: &'a Lab,
    config: Config,
    conflicts: Conflicts,
    began: Instant,
    progress: &'a dyn Fn(String),
    controls: &'a Controls<'a>,
    waivers: Waivers,
    /// The parameter values that apply to the first spec.
    values: ParameterValues,
}

struct Run {
    trace: Trace,
    problem: Option<Problem>,
}

/// A fault, and the step that it replaces or precedes. A fault without a step comes last.
type Fault = (Option<StepId>, Directive);

impl Live<'_> {
    /// The observer receives one `Preparing` event for each run. A halt returns the results so far.
    pub async fn explore(&self, lab: &Lab, controls: &Controls<'_>) -> Result<Exploration> {
        let began = Instant::now();
        let to = self.to.unwrap_or(self.spec);
        let [first, second] =
            StatelessSpec::pair(self.spec, to, self.values.clone(), &lab.library)?;
        let mut change = first.stateless_change(self.to.map(|_| &second))?;
        change.environment.model.adopt(&change.revision.target);
        let StatelessChange { environment, revision, plan, .. } = &change;
        let conflicts = Conflicts::new(&environment.model, &revision.target, plan, Hooks::Real)?;
        let steps = plan.steps.iter().filter(|it| it.action.has_effect()).count();
        let mut found =
            Exploration { is_live: true, steps, faults: self.faults, ..Exploration::default() };
        if steps == 0 {
            return Ok(Exploration { is_exhaustive: true, possible_runs: Some(0), ..found });
        }
        let mut values = self.values.clone();
        values.retain(|name, _| first.spec().values().contains_key(name));
        // Only the first run has an image to build.
        let is_first = AtomicBool::new(true);
        let quiet = &|event: Event| {
            if let Event::Preparing(_) = event
                && is_first.load(Ordering::Relaxed)
            {
                (controls.observer)(event);
            }
        };
        let progress = |text: String| {
            is_first.store(false, Ordering::Relaxed);
            (controls.observer)(Event::Preparing(&text));
        };
        let specs = [first.spec(), second.spec()];
        let search = Search {
            live: self,
            lab,
            conflicts,
            began,
            progress: &progress,
            config: lab.scratch_config(&specs, self.site, self.allows_external)?,
            controls: &Controls { observer: quiet, controller: None, ..controls.clone() },
            waivers: revision.waivers.clone(),
            values,
        };
        lab.remove_abandoned(controls).await;
        match search.explore(&change, &mut found).await {
            Err(Error::Refused(_)) if *controls.halt.borrow() => {
                found.notes.push("the exploration was interrupted".into())
            }
            outcome => outcome?,
        }
        Ok(Exploration { seconds: began.elapsed().as_secs_f64(), ..found })
    }
}

impl Search<'_> {
    async fn explore(&self, change: &StatelessChange, found: &mut Exploration) -> Result<()> {
        let (Self { live, conflicts, began, progress, .. }, plan) = (self, &change.plan);
        let labels = Label::all(&change.environment.model, plan);
        // The first run builds the image for the others, and measures how long each step takes.
        let mut last = self.run(None).await?;
        progress(format!("at its own pace: {}", verdict(&last)));
        let usual = steps_of(&last.trace, &labels);
        let directives = labels.iter().zip(0..).map(|(label, id)| {
            let entry = usual.iter().position(|&it| it == id).map(|at| &last.trace.steps[at]);
            Directive::new(label.clone(), Outcome::Done, entry.map(|it| it.ended - it.began))
        });
        let directives: Vec<_> = directives.collect();

        if last.problem.is_none() {
            let orders = orders::choose(plan, conflicts, &usual, live.runs);
            let faults = faults(change, &directives);
            let sets = (1..=live.faults.min(faults.len()))
                .flat_map(|size| combinations(faults.len(), size));
            let sets: Vec<_> = sets.take(MAX_FAULT_SETS).collect();
            let counted = orders.count.filter(|_| sets.len() < MAX_FAULT_SETS);
            found.possible_runs = counted.map(|it| it as u64 * (1 + sets.len() as u64));
            let mut scripts =
                pairings(orders.chosen.len(), sets.len()).take(live.runs).map(|(order, set)| {
                    let injected = set.into_iter().flat_map(|it| &sets[it]).map(|&it| &faults[it]);
                    with_faults(&orders.chosen[order], &directives, injected.collect())
                });
            let (mut running, mut error) = (FuturesUnordered::new(), None);
            loop {
                let continues =
                    last.problem.is_none() && error.is_none() && began.elapsed() < live.time;
                while let Some(directives) =
                    (continues && running.len() < live.jobs.get()).then(|| scripts.next()).flatten()
                {
                    running.push(self.run(Some(Script::new(directives, true))));
                }
                // Await every run, even after an error, because each must remove its environment.
                match running.next().await {
                    None => break,
                    Some(Err(failed)) => error = error.or(Some(failed)),
                    Some(Ok(run)) => {
                        found.runs += 1;
                        progress(format!("run {}: {}", found.runs, verdict(&run)));
                        let length = |it: &Run| {
                            it.problem.as_ref().map_or(usize::MAX, |_| it.trace.steps.len())
                        };
                        last = std::cmp::min_by_key(last, run, length);
                    }
                }
            }
            if let Some(error) = error.filter(|_| last.problem.is_none()) {
                return Err(error);
            }
            found.is_exhaustive = last.problem.is_none() && found.possible_runs == Some(found.runs);
        }
        let report = |found: &mut Exploration, run: &Run| {
            if let Some(Problem { summary, output }) = &run.problem {
                found.add(Finding::new(summary.clone(), output.clone(), run.trace.clone()));
            }
        };
        report(found, &last);
        if let Some(shorter) = self.shorten(&last, &directives).await? {
            found.findings.clear();
            report(found, &shorter);
        }
        Ok(())
    }

    /// Looks for a shorter run in which the same step fails. The first attempt keeps only the steps
    /// that the plan requires before that step. Later attempts omit one instance at a time.
    async fn shorten(&self, run: &Run, directives: &[Directive]) -> Result<Option<Run>> {
        let (Self { conflicts, progress, .. }, entries) = (self, &run.trace.steps);
        let is_real = |&at: &usize| entries[at].outcome == Outcome::Failed && entries[at].plan == 1;
        let first = entries.iter().position(|it| it.outcome != Outcome::Done);
        let Some(at) = first.filter(is_real) else { return Ok(None) };
        let labels: Vec<_> = directives.iter().map(|it| it.step.clone()).collect();
        let Some(mut order) = steps_of(&run.trace, &labels).get(..=at).map(<[_]>::to_vec) else {
            return Ok(None);
        };
        let failed = order[at];
        let is_optional = |id: StepId| id != failed && !conflicts.precedes(id, failed);
        let optional = order.iter().filter(|&&id| is_optional(id));
        let subjects: BTreeSet<_> = optional.map(|&id| Some(&labels[id].subject)).collect();
        let mut shortest = None;
        for subject in [None].into_iter().chain(subjects).take(MAX_SHORTENINGS) {
            let is_cut =
                |id: StepId| is_optional(id) && subject.is_none_or(|it| *it == labels[id].subject);
            let cut: Vec<_> = order.iter().copied().filter(|&id| is_cut(id)).collect();
            let mut rest = order.clone();
            rest.retain(|&id| cut.iter().all(|&it| it != id && !conflicts.precedes(it, id)));
            if cut.is_empty() && (subject.is_some() || entries.len() == order.len()) {
                continue;
            }
            let alone = |&id: &StepId| Directive { plan: 1, ..directives[id].clone() };
            let again =
                self.run(Some(Script::new(rest.iter().map(alone).collect(), false))).await?;
            let mut failures = again.trace.steps.iter().filter(|it| it.outcome == Outcome::Failed);
            let fails = failures.any(|it| it.step.matches(&labels[failed]));
            progress(format!("with {} of those steps: {}", rest.len(), verdict(&again)));
            if fails {
                (order, shortest) = (rest, Some(again));
            }
        }
        Ok(shortest)
    }

    async fn run(&self, script: Option<Script>) -> Result<Run> {
        let Self { live, lab, .. } = self;
        let work = async |scratch: &Scratch| {
            let (file, values) = (live.to.unwrap_or(live.spec), live.values.clone());
            if live.to.is_some() {
                scratch.deploy(live.spec, &self.values).await?;
            }
            let revision = scratch.next_revision().await;
            let request = Request::Spec(Edit { values, replace_spec: true, ..Edit::of(file) });
            let controller = script.as_ref().map(|it| it as &dyn StepController);
            let retries = if controller.is_some() { Controls::DEFAULT_RETRIES } else { 0 };
            let controls = Controls { controller, retries, ..self.controls.clone() };
            let mut is_done =
                scratch.run(Trigger::Requested(request), &self.waivers, &controls).await?;
            // After a crash, the remaining faults are injected into the commit that resumes.
            for _ in 1..live.faults {
                let continues = |it: &Script| it.has_injected() && it.upcoming().is_some();
                if !is_done && script.as_ref().is_some_and(continues) {
                    let commit = Trigger::Requested(Request::Commit);
                    is_done = scratch.run(commit, &self.waivers, &controls).await.unwrap_or(false);
                }
            }
            let trace = query::show_trace(&scratch.context, NAME, Some(revision)).await?;
            let mut failed = trace.steps.iter().filter(|it| it.outcome == Outcome::Failed);
            if let Some(entry) = failed.find(|it| it.step.kind == "create_network" && !is_done) {
                return Err(DebuggerError::ScratchNotCreated(entry.clone().into()).into());
            }
            Ok(Run { problem: scratch.find_problem(&trace, is_done).await?, trace })
        };
        lab.with_scratch(&self.config, self.controls, work).await
    }
}

fn verdict(run: &Run) -> String {
    let faults =
        run.trace.steps.iter().filter(|it| it.outcome.is_fault()).map(|it| format!("{it}; "));
    faults.collect::<String>() + run.problem.as_ref().map_or("ok", |it| &it.summary)
}

/// Maps a trace's entries to steps of the first plan, until an entry matches no step.
fn steps_of(trace: &Trace, labels: &[Label]) -> Vec<StepId> {
    let mut steps = Vec::new();
    for entry in trace.steps.iter().take_while(|it| it.plan == 1) {
        match (0..labels.len()).find(|id| labels[*id].matches(&entry.step) && !steps.contains(id)) {
            Some(id) => steps.push(id),
            None => break,
        }
    }
    steps
}

/// Lists every fault that can be injected. Instances that repair may not replace are never killed.
fn faults(change: &StatelessChange, directives: &[Directive]) -> Vec<Fault> {
    let (model, target) = (&change.environment.model, &change.revision.target);
    let is_ours = |it: &Instance| !it.placement.site.is_external();
    let kill = |it: &Instance| {
        (is_ours(it) && super::is_replaceable(&target.blueprint, it))
            .then(|| Directive::new(Label::of_kill(it), Outcome::Killed, None))
    };
    let mut faults = Vec::new();
    for (id, step) in change.plan.steps.iter().enumerate() {
        let instance = step.action.instance().map(|it| &model.instances[it]);
        if step.action.has_effect() && instance.is_none_or(is_ours) {
            let fault = |outcome| (Some(id), Directive { outcome, ..directives[id].clone() });
            faults.extend([Outcome::Injected, Outcome::Lost].map(fault));
            let is_there = !["create", "promote", "destroy"].contains(&step.action.kind());
            faults.extend(instance.filter(|_| is_there).and_then(kill).map(|it| (Some(id), it)));
        }
    }
    let staying = model.by_role().into_values().flatten().filter(|it| !it.leaving);
    faults.extend(staying.filter_map(kill).map(|it| (None, it)));
    faults
}

fn with_faults(order: &[StepId], directives: &[Directive], faults: Vec<&Fault>) -> Vec<Directive> {
    let at = |step| faults.iter().filter(move |it| it.0 == step).map(|it| it.1.clone());
    let mut script = Vec::new();
    for &id in order {
        script.extend(at(Some(id)).filter(|it| it.outcome == Outcome::Killed));
        let fault = at(Some(id)).find(|it| it.outcome != Outcome::Killed);
        script.push(fault.unwrap_or(directives[id].clone()));
    }
    script.into_iter().chain(at(None)).collect()
}

/// Pairs each order with no faults and with each set of faults, alternating between the two kinds.
/// Consecutive pairs use distant sets, so that a few runs already cover varied faults.
fn pairings(orders: usize, sets: usize) -> impl Iterator<Item = (usize, Option<usize>)> {
    let shares_a_factor =
        |stride: usize| (2..=stride).any(|it| stride.is_multiple_of(it) && sets.is_multiple_of(it));
    let stride = (sets * 5 / 8..).find(|&it| !shares_a_factor(it)).unwrap_or(1).max(1);
    let mut plain = (0..orders).map(|order| (order, None));
    let mut faulty = (0..orders * sets)
        .map(move |nth| ((nth / sets + nth % sets) % orders, Some(nth * stride % sets)));
    (0..).map_while(move |nth| match nth % 2 {
        0 => plain.next().or_else(|| faulty.next()),
        _ => faulty.next().or_else(|| plain.next()),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    #[test]
    fn every_order_is_paired_with_every_set_of_faults_once() {
        for (orders, sets) in [(1, 0), (5, 0), (1, 1), (4, 6), (7, 24), (30, 2)] {
            let all: Vec<_> = super::pairings(orders, sets).collect();
            assert_eq!(all.len(), orders * (1 + sets));
            assert_eq!(HashSet::<&_>::from_iter(&all).len(), all.len());
        }
    }
}
