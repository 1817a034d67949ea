//! A step controller that forces a given order of steps and faults.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ancor_compiler::plan::StepId;
use async_trait::async_trait;

use crate::executor::{Move, Position, Status, StepController};
use crate::state::trace::{Entry, Label, Outcome, Trace};

/// Runs steps one at a time. A step that takes much longer than usual may be waiting for a later
/// step, as a ready check can. That step is then left running while the next one starts.
pub struct Script(Mutex<Progress>);

#[derive(Default)]
struct Progress {
    directives: VecDeque<Directive>,
    /// Whether to continue after the last directive, and to stop at a failure before any fault.
    explores: bool,
    plan: usize,
    /// The step that started last, and the time until which no other step may start.
    alone_until: Option<(StepId, Instant)>,
    has_injected: bool,
    has_left: bool,
    departures: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Directive {
    pub step: Label,
    /// The outcome is forced only if it is a fault.
    pub outcome: Outcome,
    /// The number of the plan that has the step, or 0 for any plan.
    pub plan: usize,
    pub macrostep: usize,
    pub grace: Duration,
}

impl Directive {
    /// `seconds` is how long the step took in an earlier run.
    pub fn new(step: Label, outcome: Outcome, seconds: Option<f64>) -> Self {
        let limit = seconds.map(|it| Duration::try_from_secs_f64((3.0 * it + 3.0).min(86_400.0)));
        let grace = limit.and_then(Result::ok).unwrap_or(Duration::from_secs(60));
        Self { step, outcome, plan: 0, macrostep: 0, grace }
    }
}

impl Script {
    /// Follows a trace, and leaves the change unfinished if the trace ends early.
    pub fn of(trace: &Trace) -> Self {
        let directive = |it: &Entry| {
            let seconds = trace.head.provider.as_ref().map(|_| it.ended - it.began);
            let directive = Directive::new(it.step.clone(), it.outcome, seconds);
            Directive { plan: it.plan, macrostep: it.macrostep, ..directive }
        };
        Self::new(trace.steps.iter().map(directive).collect(), false)
    }

    pub(super) fn new(directives: Vec<Directive>, explores: bool) -> Self {
        Self(Progress { directives: directives.into(), explores, ..Progress::default() }.into())
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the macrostep and the step of the next directive.
    pub fn upcoming(&self) -> Option<(usize, Label)> {
        self.progress().directives.front().map(|it| (it.macrostep, it.step.clone()))
    }

    /// Describes each place where the script could not keep to its order.
    pub fn departures(&self) -> Vec<String> {
        self.progress().departures.clone()
    }

    pub(super) fn has_injected(&self) -> bool {
        self.progress().has_injected
    }

    /// Must be called before the first move of each plan.
    pub fn begin_plan(&self) {
        let mut progress = self.progress();
        progress.alone_until = None;
        progress.plan += 1;
    }

    /// Drops the directive for a step that the user has started manually.
    pub fn skip_step(&self, step: &Label) {
        self.progress().remove_first(|it| it.step.matches(step));
    }

    pub fn next(&self, position: &Position) -> Move {
        self.progress().next(position)
    }
}

#[async_trait]
impl StepController for Script {
    async fn choose(&self, position: &Position<'_>) -> Move {
        if position.is_first {
            self.begin_plan();
        }
        self.next(position)
    }

    fn has_left(&self) -> bool {
        self.progress().has_left
    }
}

impl Progress {
    fn next(&mut self, position: &Position) -> Move {
        let has_real_failure = position.failures.iter().any(|it| !it.is_injected);
        if self.explores && !self.has_injected && has_real_failure {
            self.has_left = true;
            return Move::Leave;
        }
        if let Some((id, until)) = self.alone_until.filter(|it| it.1 > Instant::now())
            && position.status(id) == Status::Running
        {
            return Move::Wait(Some(until.saturating_duration_since(Instant::now())));
        }
        let is_idle = position.running().next().is_none();
        loop {
            // While a step runs, a later directive may overtake one that has to wait.
            let lookahead = if is_idle { 1 } else { usize::MAX };
            let due = self.directives.iter().take_while(|it| it.plan <= self.plan).take(lookahead);
            if let Some((at, chosen)) =
                due.enumerate().find_map(|(at, it)| Some((at, forced_move(it, position, at == 0)?)))
            {
                return self.take(at, chosen, position);
            }
            let due = self.directives.front().filter(|it| it.plan <= self.plan && is_idle);
            let Some(directive) = due.cloned() else { return self.fallback(position, is_idle) };
            let awaited = waiting(&directive, position).and_then(|id| first_awaited(position, id));
            if let Some(id) = awaited {
                let label = &position.labels[id];
                self.departures.push(format!("{label} has to come before {}", directive.step));
                self.remove_first(|it| it.step.matches(label) && it.plan == directive.plan);
                self.alone_until = Some((id, Instant::now() + directive.grace));
                return Move::Start(vec![id]);
            }
            // A step that a failure blocks will appear again in the next plan.
            if self.explores && waiting(&directive, position).is_some() {
                return self.fallback(position, is_idle);
            }
            self.departures.push(format!("{} could not run", directive.step));
            self.directives.pop_front();
        }
    }

    fn remove_first(&mut self, matches: impl Fn(&Directive) -> bool) {
        if let Some(at) = self.directives.iter().position(matches) {
            self.directives.remove(at);
        }
    }

    fn take(&mut self, at: usize, mut chosen: Move, position: &Position) -> Move {
        let Some(Directive { outcome, plan, grace, .. }) = self.directives.remove(at) else {
            return chosen;
        };
        self.has_injected |= outcome.is_fault();
        match &mut chosen {
            Move::Start(steps) => self.alone_until = Some((steps[0], Instant::now() + grace)),
            Move::Crash { steps, .. } if !self.explores => {
                // The trace of a crash lists every step that the crash interrupted.
                let is_same = |it: &&Directive| it.plan == plan && it.outcome == outcome;
                while let Some(also) = self.directives.front().filter(is_same) {
                    steps.extend(startable(also, position).filter(|id| !steps.contains(id)));
                    self.directives.pop_front();
                }
            }
            _ => {}
        }
        chosen
    }

    /// Chooses a move when no directive can be followed now.
    fn fallback(&mut self, position: &Position, is_idle: bool) -> Move {
        let enabled: Vec<_> = position.schedule.enabled().collect();
        if self.explores && !enabled.is_empty() && (is_idle || self.directives.is_empty()) {
            Move::Start(enabled)
        } else if self.explores || !is_idle {
            Move::Wait(None)
        } else {
            self.has_left = self.directives.is_empty() && !position.schedule.is_done();
            Move::Leave
        }
    }
}

/// Returns the first waiting step that matches a directive.
fn waiting(directive: &Directive, position: &Position) -> Option<StepId> {
    let mut matching =
        (0..position.labels.len()).filter(|&id| position.labels[id].matches(&directive.step));
    matching.find(|&id| matches!(position.status(id), Status::Waiting(_)))
}

fn startable(directive: &Directive, position: &Position) -> Option<StepId> {
    waiting(directive, position).filter(|&id| position.status(id) == Status::Waiting(0))
}

/// Returns the move for a directive, if it is possible now. A fault is never injected early.
fn forced_move(directive: &Directive, position: &Position, is_next: bool) -> Option<Move> {
    let step = || startable(directive, position);
    Some(match directive.outcome {
        Outcome::Done | Outcome::Failed => Move::Start(vec![step()?]),
        _ if !is_next => return None,
        Outcome::Injected => Move::Fail(step()?),
        Outcome::Killed => {
            Move::Kill(position.instance(&directive.step.subject).ok()?.placement.id.clone())
        }
        lost => Move::Crash { steps: vec![step()?], take_effect: lost == Outcome::Lost },
    })
}

/// Returns a prerequisite of `id` that can run now, or `None` if a failure blocks `id`.
fn first_awaited(position: &Position, mut id: StepId) -> Option<StepId> {
    while position.status(id) != Status::Waiting(0) {
        let awaited = position.awaited_by(id);
        let is_blocked = awaited.iter().any(|&it| position.status(it) == Status::Failed);
        id = *awaited.first().filter(|_| !is_blocked)?;
    }
    Some(id)
}
