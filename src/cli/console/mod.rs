//! The debugger's console, in which a user or a script chooses the steps of a change to run.

mod command;
mod error;
mod input;
mod printer;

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
use command::{Breakpoint, Command};
use error::ConsoleError;
use input::Input;
use printer::Printer;

/// How long to wait for a ready check that may depend on a weak import. The check then "sleeps": it
/// keeps running, but the macrostep ends without it.
const SLEEP_AFTER: Duration = Duration::from_secs(3);

pub struct Console<'a> {
    session: Mutex<Session<'a>>,
    has_left: AtomicBool,
}

struct Session<'a> {
    input: Input,
    printer: Printer,
    /// The trace that `step` and `continue` follow, until it ends.
    trace: Option<&'a Script>,
    mode: Mode,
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
enum Mode {
    /// The console has stopped, and is waiting for a command.
    Prompting,
    /// The console runs to the end of the macrostep with this number.
    Until(usize),
    Continuing,
}

impl<'a> Console<'a> {
    pub fn new(script: Option<&Path>, json: bool, halt: watch::Receiver<bool>) -> Result<Self> {
        let session = Session {
            input: Input::new(script, halt)?,
            printer: Printer { json },
            trace: None,
            mode: Mode::Until(0),
            macrostep: 0,
            current: (Vec::new(), Instant::now()),
            breakpoints: Vec::new(),
            passed: HashSet::new(),
            failures_shown: 0,
            error: None,
        };
        Ok(Self { session: session.into(), has_left: false.into() })
    }

    pub fn following(mut self, trace: &'a Script, until: usize) -> Self {
        let session = self.session.get_mut();
        (session.trace, session.mode) = (Some(trace), Mode::Until(until));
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
            session.trace.iter().for_each(|it| it.begin_plan());
            (session.current.0, session.passed, session.failures_shown) = Default::default();
        }
        let error = loop {
            if let Some(chosen) = session.next_move(position) {
                return chosen;
            }
            let command = match session.input.next().await {
                Ok(Some(line)) => Command::parse(&line, position),
                Ok(None) => break None,
                Err(error) => break Some(ConsoleError::UnreadableInput(error.into())),
            };
            let outcome = match command {
                Ok(Command::Quit) => break None,
                Ok(command) => session.execute(command, position).await,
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
    fn next_move(&mut self, position: &Position) -> Option<Move> {
        if self.mode == Mode::Prompting {
            return None;
        }
        let upcoming = self.trace.and_then(Script::upcoming);
        let is_idle = position.running().next().is_none();
        match (self.wait_for_macrostep(position), self.trace) {
            (Some(wait), _) => return Some(wait),
            (None, Some(trace)) if !is_idle => return Some(trace.next(position)),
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
            self.printer.stopped(position, self.macrostep, &why, self.failures_shown);
            (self.mode, self.failures_shown) = (Mode::Prompting, position.failures.len());
            return None;
        }
        Some(match self.trace {
            Some(trace) => {
                self.macrostep = number;
                trace.next(position)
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
        is_past_trace: bool,
    ) -> Option<String> {
        let unpassed =
            || next.iter().filter(|id| !self.passed.contains(id)).map(|&id| &position.labels[id]);
        let hit = self.breakpoints.iter().zip(1..).find_map(|(it, number)| {
            let step = unpassed().find(|step| it.as_ref().is_some_and(|it| it.matches(step)))?;
            Some(format!("breakpoint {number} at {step}"))
        });
        if is_past_trace && self.trace.take().is_some() {
            Some("the trace ends here".into())
        } else if self.trace.is_none() && position.failures.len() > self.failures_shown {
            Some("a step has failed".into())
        } else {
            hit.or(matches!(self.mode, Mode::Until(last) if number > last).then(String::new))
        }
    }

    /// Returns how to wait for the current macrostep, or `None` if it is over.
    fn wait_for_macrostep(&self, position: &Position) -> Option<Move> {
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
        match SLEEP_AFTER.checked_sub(began.elapsed()) {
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

    async fn execute(&mut self, command: Command, position: &Position<'_>) -> Result<Option<Move>> {
        let printer = self.printer;
        match command {
            Command::Nothing | Command::Quit => {}
            Command::Step(count) => self.mode = Mode::Until(self.macrostep.saturating_add(count)),
            Command::Continue => self.mode = Mode::Continuing,
            Command::Run(steps) => {
                self.skip_in_trace(&steps, position);
                let chosen = self.start(steps, position);
                self.mode = Mode::Until(self.macrostep);
                return Ok(Some(chosen));
            }
            Command::Fail(id) => {
                self.skip_in_trace(&[id], position);
                return Ok(Some(self.inject_fault(Move::Fail(id))));
            }
            Command::Kill(id) => return Ok(Some(self.inject_fault(Move::Kill(id)))),
            Command::Break(breakpoint) => {
                self.breakpoints.push(Some(breakpoint));
                printer.breakpoints(&self.breakpoints);
            }
            Command::Delete(number) => {
                let deleted =
                    number.checked_sub(1).and_then(|at| self.breakpoints.get_mut(at)?.take());
                deleted.ok_or(ConsoleError::NoBreakpoint(number))?;
                printer.breakpoints(&self.breakpoints);
            }
            Command::Breakpoints => printer.breakpoints(&self.breakpoints),
            Command::Inspect(query) => printer.inspect(query, position).await?,
        }
        Ok(None)
    }

    fn skip_in_trace(&mut self, steps: &[StepId], position: &Position) {
        for (trace, &id) in self.trace.into_iter().cycle().zip(steps) {
            trace.skip_step(&position.labels[id]);
        }
    }

    fn inject_fault(&mut self, fault: Move) -> Move {
        self.macrostep += usize::from(self.trace.is_none());
        self.mode = Mode::Until(0);
        fault
    }
}
