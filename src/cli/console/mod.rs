//! The debugger's console, in which a user or a script chooses the steps of a change to run.

mod answers;
mod error;
mod input;
mod order;

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ancor_compiler::plan::StepId;
use ancor_conductor::Result;
use ancor_conductor::debugger::Script;
use ancor_conductor::executor::{Move, Position, Status, StepController};
use async_trait::async_trait;
use tokio::sync::{Mutex, watch};

use super::output;
use answers::Answers;
use error::ConsoleError;
use input::Input;
use order::{Breakpoint, Order};

/// How long to wait for a ready check that may depend on a weak import. The check then "sleeps": it
/// keeps running, but the macrostep ends without it.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Console<'a> {
    session: Mutex<Session<'a>>,
    has_left: AtomicBool,
}

struct Session<'a> {
    input: Input,
    answers: Answers,
    /// The trace that `step` and `continue` follow, until it ends.
    guide: Option<&'a Script>,
    pace: Pace,
    macrostep: usize,
    /// The steps of the current macrostep, and the time at which it began.
    current: (Vec<StepId>, Instant),
    /// A deleted breakpoint leaves a gap, so that the others keep their numbers.
    breakpoints: Vec<Option<Breakpoint>>,
    /// The steps of this plan at which the console has already stopped.
    passed: HashSet<StepId>,
    failures_shown: usize,
    /// The error that ended a script early.
    error: Option<ConsoleError>,
}

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    /// The console has stopped, and is waiting for a command.
    Asking,
    /// The console runs to the end of the macrostep with this number.
    Until(usize),
    Continuing,
}

impl<'a> Console<'a> {
    pub fn new(script: Option<&Path>, json: bool, halt: watch::Receiver<bool>) -> Result<Self> {
        let session = Session {
            input: Input::new(script, halt)?,
            answers: Answers { json },
            guide: None,
            pace: Pace::Until(0),
            macrostep: 0,
            current: (Vec::new(), Instant::now()),
            breakpoints: Vec::new(),
            passed: HashSet::new(),
            failures_shown: 0,
            error: None,
        };
        Ok(Self { session: session.into(), has_left: false.into() })
    }

    pub fn following(mut self, guide: &'a Script, until: usize) -> Self {
        let session = self.session.get_mut();
        (session.guide, session.pace) = (Some(guide), Pace::Until(until));
        self
    }

    /// Returns the error that ended a script early, if there was one.
    pub async fn finish(&self) -> Result<()> {
        self.session.lock().await.error.take().map_or(Ok(()), |it| Err(it.into()))
    }
}

#[async_trait]
impl StepController for Console<'_> {
    async fn choose(&self, position: &Position<'_>) -> Move {
        let mut session = self.session.lock().await;
        if position.is_first {
            session.guide.iter().for_each(|it| it.begin_plan());
            (session.current.0, session.passed, session.failures_shown) = Default::default();
        }
        let error = loop {
            if let Some(chosen) = session.go_on(position) {
                return chosen;
            }
            let order = match session.input.next().await {
                Ok(Some(line)) => Order::parse(&line, position),
                Ok(None) => break None,
                Err(error) => break Some(ConsoleError::UnreadableInput(error.into())),
            };
            let outcome = match order {
                Ok(Order::Quit) => break None,
                Ok(order) => session.obey(order, position).await,
                Err(error) => Err(error),
            };
            match (outcome.map_err(Box::new), session.input.place()) {
                (Ok(Some(chosen)), _) => return chosen,
                (Ok(None), _) => {}
                (Err(error), None) => output::error(&error),
                (Err(cause), Some(place)) => break Some(ConsoleError::InScript { place, cause }),
            }
        };
        session.error = session.error.take().or(error);
        self.has_left.store(true, Ordering::Relaxed);
        Move::Leave
    }

    fn has_left(&self) -> bool {
        self.has_left.load(Ordering::Relaxed)
    }
}

impl Session<'_> {
    /// Returns the next move, or `None` if the user must choose it.
    fn go_on(&mut self, position: &Position) -> Option<Move> {
        if self.pace == Pace::Asking {
            return None;
        }
        let upcoming = self.guide.and_then(Script::upcoming);
        let is_idle = position.running().next().is_none();
        match (self.awaiting(position), self.guide) {
            (Some(wait), _) => return Some(wait),
            (None, Some(guide)) if !is_idle => return Some(guide.next(position)),
            (None, None) if position.schedule.is_done() => return Some(Move::Wait(None)),
            _ => {}
        }
        let enabled = position.schedule.enabled();
        let next: Vec<_> = match &upcoming {
            Some((_, step)) => enabled.filter(|&id| position.labels[id].matches(step)).collect(),
            None => enabled.take(position.schedule.parallelism()).collect(),
        };
        let number = upcoming.as_ref().map_or(self.macrostep + 1, |it| it.0);
        if let Some(why) = self.reason_to_stop(position, &next, number, upcoming.is_none()) {
            self.passed.extend(next);
            self.answers.stopped(position, self.macrostep, &why, self.failures_shown);
            (self.pace, self.failures_shown) = (Pace::Asking, position.failures.len());
            return None;
        }
        Some(match self.guide {
            Some(guide) => {
                self.macrostep = number;
                guide.next(position)
            }
            None if next.is_empty() && is_idle => Move::Wait(None),
            None => self.start(next, position),
        })
    }

    fn reason_to_stop(
        &mut self,
        position: &Position,
        next: &[StepId],
        number: usize,
        is_unguided: bool,
    ) -> Option<String> {
        let unpassed =
            || next.iter().filter(|id| !self.passed.contains(id)).map(|&id| &position.labels[id]);
        let hit = self.breakpoints.iter().zip(1..).find_map(|(it, number)| {
            let step = unpassed().find(|step| it.as_ref().is_some_and(|it| it.matches(step)))?;
            Some(format!("breakpoint {number} at {step}"))
        });
        if is_unguided && self.guide.take().is_some() {
            Some("the trace ends here".into())
        } else if self.guide.is_none() && position.failures.len() > self.failures_shown {
            Some("a step has failed".into())
        } else {
            hit.or(matches!(self.pace, Pace::Until(last) if number > last).then(String::new))
        }
    }

    /// Returns how to wait for the current macrostep, or `None` if it is over.
    fn awaiting(&self, position: &Position) -> Option<Move> {
        let (steps, began) = &self.current;
        let running: Vec<_> =
            steps.iter().filter(|&&id| position.status(id) == Status::Running).collect();
        let may_sleep = |&&id: &&StepId| {
            let model = &position.environment.model;
            let instance =
                position.plan.steps[id].action.instance().and_then(|it| model.instances.get(it));
            let role_config =
                instance.and_then(|it| model.role_configs.get(&it.published.as_ref()?.role_config));
            position.labels[id].kind == "ready"
                && role_config.is_some_and(|it| it.imports.values().any(|it| it.weak))
        };
        match PATIENCE.checked_sub(began.elapsed()) {
            _ if running.is_empty() => None,
            _ if !running.iter().all(may_sleep) || position.schedule.enabled().next().is_none() => {
                Some(Move::Wait(None))
            }
            left => left.map(|it| Move::Wait(Some(it))),
        }
    }

    /// Begins a macrostep. If `steps` is empty, the macrostep consists of the sleeping steps.
    fn start(&mut self, steps: Vec<StepId>, position: &Position) -> Move {
        let awaited = if steps.is_empty() { position.running().collect() } else { steps.clone() };
        (self.macrostep, self.current) = (self.macrostep + 1, (awaited, Instant::now()));
        Move::Start(steps)
    }

    async fn obey(&mut self, order: Order, position: &Position<'_>) -> Result<Option<Move>> {
        let answers = self.answers;
        match order {
            Order::Nothing | Order::Quit => {}
            Order::Step(count) => self.pace = Pace::Until(self.macrostep.saturating_add(count)),
            Order::Continue => self.pace = Pace::Continuing,
            Order::Run(steps) => {
                self.take_over(&steps, position);
                let chosen = self.start(steps, position);
                self.pace = Pace::Until(self.macrostep);
                return Ok(Some(chosen));
            }
            Order::Fail(id) => {
                self.take_over(&[id], position);
                return Ok(Some(self.strike(Move::Fail(id))));
            }
            Order::Kill(id) => return Ok(Some(self.strike(Move::Kill(id)))),
            Order::Break(breakpoint) => {
                self.breakpoints.push(Some(breakpoint));
                answers.breakpoints(&self.breakpoints);
            }
            Order::Delete(number) => {
                let deleted =
                    number.checked_sub(1).and_then(|at| self.breakpoints.get_mut(at)?.take());
                deleted.ok_or(ConsoleError::NoBreakpoint(number))?;
                answers.breakpoints(&self.breakpoints);
            }
            Order::Breakpoints => answers.breakpoints(&self.breakpoints),
            Order::Ask(question) => answers.answer(question, position).await?,
        }
        Ok(None)
    }

    fn take_over(&mut self, steps: &[StepId], position: &Position) {
        for (guide, &id) in self.guide.into_iter().cycle().zip(steps) {
            guide.skip_step(&position.labels[id]);
        }
    }

    fn strike(&mut self, fault: Move) -> Move {
        self.macrostep += usize::from(self.guide.is_none());
        self.pace = Pace::Until(0);
        fault
    }
}
