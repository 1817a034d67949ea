//! Runs a verified plan. [`Core`] is the pure part, which schedules the steps and applies them to
//! the model. The `Executor` around it checks the steps' gates, journals them and performs them.

mod controller;
mod core;
mod data;
mod effect;
mod error;
mod gate;
mod interruption;
mod journal;
mod outcome;
mod outputs;
mod report;
mod schedule;
mod verified;
mod withdrawal;
mod work;

use std::collections::HashMap;
use std::time::Duration;

use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Action, Operation, StepId};
use ancor_compiler::planner::Scope;
use ancor_sites::provider::DEFAULT_PARALLELISM;
use ancor_store::{Lease, Store};
use futures_util::TryFutureExt;
use tokio::sync::watch;
use tokio::task::{self, AbortHandle, JoinSet};
use tokio::time::Instant;
use tracing::{Instrument, debug};

use crate::event::{Event, Observer, StepFailure};
use crate::runtime::configurer::hook_output;
use crate::state::environment::Environment;
use crate::state::trace::{self, Label, Log};
use crate::{Error, Result};
pub use controller::{Move, Position, StepController};
pub(crate) use core::{Core, Found};
pub(crate) use effect::Effects;
pub(crate) use error::INJECTED;
use error::StepError;
use gate::{CheckResults, Decision, GateChecker};
pub(crate) use interruption::MAX_WITHDRAWAL_DELAY;
use journal::Journal;
pub(crate) use journal::tasks;
pub(crate) use outcome::Outcome;
use report::awaits_report;
pub use schedule::{OutOfTurn, Schedule, Status};
pub(crate) use verified::VerifiedPlan;
pub(crate) use withdrawal::{Withdrawal, confirm_failures, poll_during};

/// How often a run checks for withdrawal requests from the supervisor, and for a halt.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const RECHECK_DELAY: Duration = Duration::from_millis(200);

/// The means by which a front end observes and controls a run.
#[derive(Clone)]
pub struct Controls<'a> {
    /// The most steps to run at once. The default is the lowest limit of any site.
    pub parallelism: Option<usize>,
    /// How many times to plan again when instances fail to come up.
    pub retries: usize,
    pub observer: Observer<'a>,
    /// No more steps start once this is true.
    pub halt: watch::Receiver<bool>,
    /// Chooses the order of steps. Without a controller, each step starts as soon as it can.
    pub controller: Option<&'a dyn StepController>,
}

impl Controls<'_> {
    pub const DEFAULT_RETRIES: usize = 2;

    pub fn quiet() -> Self {
        let halt = watch::channel(false).1;
        Self { parallelism: None, retries: 0, observer: &|_| {}, halt, controller: None }
    }

    pub fn is_halted(&self) -> bool {
        *self.halt.borrow() || self.controller.is_some_and(StepController::has_left)
    }
}

/// Runs the steps in an order that the plan allows. The model must have adopted the plan's target.
///
/// A step's intent is stored before its effect begins, and its outcome is stored before any step
/// that depends on it begins. Steps that end together share one write.
pub(crate) async fn execute(
    store: &dyn Store,
    lease: &Lease,
    environment: &mut Environment,
    plan: &VerifiedPlan,
    effects: &Effects,
    controls: &Controls<'_>,
) -> Result<Outcome> {
    let mut executor = Executor::new(store, lease, environment, plan, effects, controls);
    let steps = plan.steps.iter().filter(|it| it.action.has_effect()).count();
    (controls.observer)(Event::Began { steps });
    executor.run().await?;
    Ok(executor.outcome)
}

struct Executor<'a> {
    store: &'a dyn Store,
    lease: &'a Lease,
    plan: &'a VerifiedPlan,
    effects: &'a Effects,
    controls: &'a Controls<'a>,
    journal: Journal<'a>,
    gate_checker: GateChecker<'a>,
    running: JoinSet<Result<TaskOutput>>,
    tasks: HashMap<task::Id, Task>,
    /// Steps whose effects wait until the journal has stored that they began.
    starting: Vec<StepId>,
    outcome: Outcome,
    /// Withdraws the instances in `outcome.unhealthy`.
    withdrawal: Withdrawal<'a>,
    lists_may_be_stale: bool,
    /// The limits of the withdrawal that this plan belongs to. `None` for the plan of a change.
    withdrawal_scope: Option<Scope>,
    next_poll: Instant,
    /// The first step of a rotation's last phase, until that phase has been reached.
    last_phase: Option<StepId>,
}

/// A running effect of a step, or the running checks of its gates.
struct Task {
    step: StepId,
    is_effect: bool,
    began: Instant,
    handle: AbortHandle,
}

type Joined = Result<(task::Id, Result<TaskOutput>), task::JoinError>;

enum TaskOutput {
    Effect(Found),
    Checks(CheckResults),
}

impl<'a> Executor<'a> {
    fn new(
        store: &'a dyn Store,
        lease: &'a Lease,
        environment: &'a mut Environment,
        plan: &'a VerifiedPlan,
        effects: &'a Effects,
        controls: &'a Controls<'a>,
    ) -> Self {
        let log = Log::new(environment, plan, effects.images.clone());
        let usual = || effects.providers.values().map(|it| it.parallelism()).min();
        let parallelism = controls.parallelism.or_else(usual).unwrap_or(DEFAULT_PARALLELISM);
        let gate_checker = GateChecker::new(effects, &plan.observed().unhealthy);
        // Each host waits for its own next Puppet run, so all of them must wait at the same time.
        let mut core = Core::new(plan, parallelism);
        core.schedule.exempt(|step| awaits_report(plan, &environment.model, step));
        Self {
            store,
            lease,
            plan,
            effects,
            controls,
            journal: Journal::new(environment, core, log),
            gate_checker,
            running: JoinSet::new(),
            tasks: HashMap::new(),
            starting: Vec::new(),
            outcome: Outcome::default(),
            withdrawal: Withdrawal::new(store, lease, effects, controls),
            lists_may_be_stale: false,
            withdrawal_scope: None,
            last_phase: plan.last_phase,
            next_poll: Instant::now() + POLL_INTERVAL,
        }
    }

    async fn run(&mut self) -> Result<()> {
        let mut is_first = true;
        loop {
            self.start_enabled_steps().await?;
            if self.update_lists().await? {
                self.take_finished(None)?;
                continue;
            }
            let schedule = &self.journal.core.schedule;
            let chosen = match self.controls.controller.filter(|_| !schedule.is_halted()) {
                None => Move::Wait(None),
                // A controller sees a step before or after its checks, never during them.
                Some(_) if self.tasks.values().any(|it| !it.is_effect) => Move::Wait(None),
                Some(controller) => self.ask(controller, std::mem::take(&mut is_first)).await?,
            };
            match chosen {
                Move::Wait(_) if self.running.is_empty() => {
                    self.outcome.is_done = self.journal.core.schedule.is_done();
                    return Ok(());
                }
                Move::Wait(time_limit) => self.wait(time_limit).await?,
                Move::Leave => self.journal.core.schedule.halt(),
                Move::Start(steps) => steps.into_iter().try_for_each(|id| self.admit(id, None))?,
                Move::Fail(id) => {
                    self.begin(id)?;
                    self.end(id, Err(StepError::Injected.into()), Duration::ZERO)?;
                }
                Move::Kill(id) => self.kill(&id).await?,
                Move::Crash { steps, take_effect } => {
                    steps.iter().try_for_each(|&id| self.begin(id))?;
                    self.launch(if take_effect { steps } else { Vec::new() }).await?;
                    while self.running.join_next().await.is_some() {}
                    self.outcome = Outcome::default();
                    return Ok(());
                }
            }
        }
    }

    async fn start_enabled_steps(&mut self) -> Result<()> {
        if self.is_halted() {
            self.journal.core.schedule.halt();
        }
        self.skip_obsolete_steps();
        while let Some(id) = self.journal.core.schedule.next() {
            if self.stops_for_outputs(id) {
                break;
            } else if !self.plan.steps[id].action.has_effect() {
                self.journal.begin(id)?;
                self.journal.end(id, Ok(Found::Nothing))?;
                self.skip_obsolete_steps();
            } else if self.controls.controller.is_none() {
                self.admit(id, None)?;
            } else {
                break;
            }
        }
        self.gate_checker.end_round();
        let starting = std::mem::take(&mut self.starting);
        self.launch(starting).await
    }

    /// Halts at the first step of a rotation's last phase, if an importer has outdated outputs.
    fn stops_for_outputs(&mut self, step: StepId) -> bool {
        if self.last_phase.take_if(|first| step >= *first).is_some() {
            let mut instances = self.journal.environment.model.instances.values();
            self.outcome.awaits_outputs = instances.any(|it| it.is_outdated && it.is_in_service());
        }
        if self.outcome.awaits_outputs {
            self.journal.core.schedule.halt();
        }
        self.outcome.awaits_outputs
    }

    /// A withdrawal's plan is never halted, since that could leave an importer down.
    fn is_halted(&self) -> bool {
        self.withdrawal_scope.is_none() && self.controls.is_halted()
    }

    /// Begins a step, or first the checks of its gates. The checks use the step's parallelism slot.
    fn admit(&mut self, id: StepId, pause: Option<Duration>) -> Result<()> {
        let (gates, model) = (self.plan.gates().of(id), &self.journal.environment.model);
        let Some(checks) = self.gate_checker.check(gates, model, &self.outcome.unhealthy) else {
            self.starting.push(id);
            return self.begin(id);
        };
        self.journal.core.schedule.start(id)?;
        self.spawn(id, false, async move {
            if let Some(pause) = pause {
                tokio::time::sleep(pause).await;
            }
            Ok(TaskOutput::Checks(checks.await))
        });
        Ok(())
    }

    fn pass_or_block(&mut self, id: StepId, results: &CheckResults) -> Result<()> {
        self.journal.core.schedule.undo_start(id);
        let (gates, model) = (self.plan.gates().of(id), &self.journal.environment.model);
        let (unhealthy, is_busy) = (&self.outcome.unhealthy, |it: &InstanceId| self.is_busy(it));
        let failed = match self.gate_checker.decide(gates, model, results, unhealthy, is_busy) {
            Decision::Block(failed) => failed,
            _ if self.is_halted() || self.is_given_up(id) => return Ok(()),
            Decision::CheckAgain => {
                debug!(parent: &self.journal.span(id), "a gate delays the step to check again");
                return self.admit(id, Some(RECHECK_DELAY));
            }
            Decision::Pass => {
                self.starting.push(id);
                return self.begin(id);
            }
        };
        let label = self.journal.label(id);
        let when = format!("so the {} step of {} has not begun", label.kind, label.subject);
        for (failed, check) in failed {
            let instance = &model.instances[&failed];
            let member = instance.placement.name.as_str();
            debug!(parent: &self.journal.span(id), member, "a gate blocks the step");
            if self.outcome.has_no_failure() || !self.outcome.unhealthy.contains_key(&failed) {
                let failure = self.outcome.add_unhealthy(instance, &check, id, &when);
                (self.controls.observer)(Event::Failed(failure));
            }
        }
        self.journal.core.schedule.skip(id);
        self.lists_may_be_stale = true;
        if let Action::Instance { id, operation: Operation::Stop } = &self.plan.steps[id].action {
            self.journal.amend(|model| Vec::from_iter(model.undo_drain(id)));
        }
        Ok(())
    }

    fn is_busy(&self, instance: &InstanceId) -> bool {
        let mut steps = self.running_effects().chain(self.starting.iter().copied());
        steps.any(|id| self.plan.instance_of(id) == Some(instance))
    }

    fn running_effects(&self) -> impl Iterator<Item = StepId> {
        self.tasks.values().filter(|it| it.is_effect).map(|it| it.step)
    }

    fn begin(&mut self, id: StepId) -> Result<()> {
        self.journal.begin(id)?;
        self.journal.log.began(id);
        Ok(())
    }

    /// Writes the journal, and only then starts the effects of the steps.
    async fn launch(&mut self, steps: Vec<StepId>) -> Result<()> {
        let batch = self.journal.take_batch()?;
        if !batch.is_empty() {
            self.store.write(self.lease, batch).await?;
        }
        for id in steps {
            (self.controls.observer)(Event::Started(&self.journal.label(id)));
            self.spawn_effect(id);
        }
        Ok(())
    }

    fn spawn_effect(&mut self, id: StepId) {
        debug!(parent: &self.journal.span(id), "step started");
        let effect = self.effects.of(&self.plan.steps[id], self.journal.environment);
        self.spawn(id, true, async { effect.await.map(TaskOutput::Effect) });
    }

    fn spawn(
        &mut self,
        step: StepId,
        is_effect: bool,
        work: impl Future<Output = Result<TaskOutput>> + Send + 'static,
    ) {
        let work = self.lease.deadline.clone().during(work).instrument(self.journal.span(step));
        let handle = self.running.spawn(work);
        self.tasks.insert(handle.id(), Task { step, is_effect, began: Instant::now(), handle });
    }

    /// Waits until a task ends, the time limit passes, or the supervisor asks for a withdrawal.
    async fn wait(&mut self, time_limit: Option<Duration>) -> Result<()> {
        let until = time_limit.map(|it| Instant::now() + it);
        let first = loop {
            if self.next_poll <= Instant::now() {
                self.poll().await;
                if self.lists_may_be_stale {
                    break None;
                }
            }
            let wake = until.map_or(self.next_poll, |it| it.min(self.next_poll));
            match tokio::time::timeout_at(wake, self.running.join_next_with_id()).await {
                Ok(joined) => break joined,
                Err(_) if until == Some(wake) => break None,
                Err(_) => {}
            }
        };
        self.take_finished(first)
    }

    fn take_finished(&mut self, first: Option<Joined>) -> Result<()> {
        self.lease.deadline.check()?;
        let mut next = first.or_else(|| self.running.try_join_next_with_id());
        while let Some(joined) = next {
            let (id, output) = joined.unwrap_or_else(|it| (it.id(), Err(Error::Site(it.into()))));
            // An aborted task has been removed already, and its output is ignored.
            if let Some(Task { step, is_effect, began, .. }) = self.tasks.remove(&id) {
                match output {
                    Ok(TaskOutput::Checks(results)) => self.pass_or_block(step, &results)?,
                    Ok(TaskOutput::Effect(found)) => self.end(step, Ok(found), began.elapsed())?,
                    Err(error) if is_effect => self.end(step, Err(error), began.elapsed())?,
                    Err(error) => return Err(error),
                }
            }
            next = self.running.try_join_next_with_id();
        }
        Ok(())
    }

    async fn poll(&mut self) {
        self.check_withdrawal_requests().await;
        self.give_up_if_slow_to_withdraw();
        // A ready check changes nothing, so it is safe to abort. The instance stays started.
        // An external member's check can take an hour, so nothing waits for that either.
        let (is_halted, model) = (self.controls.is_halted(), &self.journal.environment.model);
        let is_abandoned = is_halted || self.outcome.is_obsolete || !self.outcome.has_no_failure();
        let is_aborted = |step| {
            is_halted && self.effects.aborts_ready_checks && self.plan.is_ready_check(step)
                || is_abandoned && awaits_report(self.plan, model, step)
        };
        let checks = self.tasks.extract_if(|_, it| is_aborted(it.step));
        checks.for_each(|(_, task)| task.handle.abort());
        self.next_poll = Instant::now() + POLL_INTERVAL;
    }

    fn end(&mut self, id: StepId, outcome: Result<Found>, took: Duration) -> Result<()> {
        let (step, observer) = (self.journal.label(id), self.controls.observer);
        let _span = self.journal.span(id).entered();
        let error = match outcome {
            Ok(found) => {
                debug!(seconds = took.as_secs_f64(), "step succeeded");
                self.journal.log.ended(id, trace::Outcome::Done, None);
                observer(Event::Succeeded(&step, took));
                let Found::Log(log) = found else { return self.journal.end(id, Ok(found)) };
                self.outcome.add_log(log);
                return self.journal.end(id, Ok(Found::Nothing));
            }
            Err(error) => self.effects.redactor.error(error),
        };
        let message = error.to_string();
        let is_injected = matches!(&error, Error::Refused(cause)
            if matches!(cause.downcast_ref(), Some(StepError::Injected)));
        let outcome = if is_injected { trace::Outcome::Injected } else { trace::Outcome::Failed };
        self.journal.log.ended(id, outcome, Some(&message));
        self.journal.end(id, Err(&message))?;
        if self.journal.core.may_fail(id) {
            // The message is not logged, because it may quote the output of the `ready` hook.
            debug!("step failed, and the plan continues");
            observer(Event::Succeeded(&step, took));
            let outcome = match step.kind.as_str() {
                "backup" => "was not backed up",
                _ => "was not notified of this change; the next change will retry",
            };
            observer(Event::Preparing(&format!("warning: {} {outcome}: {message}", step.subject)));
            return Ok(());
        }
        debug!(error = self.effects.redactor.text(&message), "step failed");
        let failure = StepFailure { step, message, output: hook_output(&error), is_injected };
        observer(Event::Failed(&failure));
        self.outcome.failures.push(failure);
        Ok(())
    }

    async fn kill(&mut self, id: &InstanceId) -> Result<()> {
        let model = &self.journal.environment.model;
        let Some(instance) = model.instances.get(id) else { return Ok(()) };
        let provider = self.effects.provider(&instance.placement.site)?;
        let destroy = provider.destroy_instance(&instance.placement).err_into::<Error>();
        self.lease.deadline.clone().during(destroy).await?;
        self.journal.log.killed(Label::of_kill(instance));
        Ok(())
    }
}
