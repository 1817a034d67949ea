//! Runs a plan: the thin shell around [`Schedule`] that journals and performs its steps.

mod effect;
mod journal;
mod schedule;

use std::collections::HashMap;
use std::time::Instant;

use ancor_compiler::plan::Plan;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use effect::Effects;
pub(crate) use journal::tasks;
pub use schedule::{NotRunning, Schedule, Status};

use crate::environment::Environment;
use crate::event::{Event, Observer, StepFailure};
use crate::store::{Lease, Store};
use crate::{Error, Result};
use journal::Journal;

/// How a front end watches and steers a run.
pub struct Controls<'a> {
    pub parallelism: usize,
    /// How many times to plan again when instances fail to come up.
    pub retries: usize,
    pub observer: Observer<'a>,
    /// Once true, no more steps start.
    pub halt: watch::Receiver<bool>,
}

/// Runs the steps in an order that the plan allows. It proves nothing about that order: the caller
/// has verified the plan, and the environment's model has adopted its target.
///
/// A step's intent is durable before its effect begins, and its outcome before anything that
/// depends on it begins. Steps that end together share one write.
pub async fn execute(
    store: &dyn Store,
    lease: &Lease,
    environment: &mut Environment,
    plan: &Plan,
    effects: &Effects,
    controls: &Controls<'_>,
) -> Result<()> {
    let observer = controls.observer;
    let out_of_turn = |error: NotRunning| Error::Site(error.to_string());
    let mut schedule = Schedule::new(plan, controls.parallelism);
    let mut journal = Journal::new(environment, plan);
    let mut running = JoinSet::new();
    let mut steps_running = HashMap::new();
    let mut failures = Vec::new();
    observer(Event::Began { steps: plan.steps.iter().filter(|it| it.action.has_effect()).count() });

    loop {
        if *controls.halt.borrow() {
            schedule.halt();
        }
        let mut starting = Vec::new();
        while let Some(id) = schedule.start_next() {
            journal.begin(id);
            if plan.steps[id].action.has_effect() {
                starting.push(id);
            } else {
                journal.finish(id);
                schedule.finish(id, true).map_err(out_of_turn)?;
            }
        }
        store.write(lease, journal.take_batch()?).await?;
        for id in starting {
            observer(Event::Started(&journal.label(id)));
            let task = running.spawn(effects.of(&plan.steps[id], journal.environment));
            steps_running.insert(task.id(), (id, Instant::now()));
        }

        let Some(first) = running.join_next_with_id().await else { break };
        let others = std::iter::from_fn(|| running.try_join_next_with_id());
        for joined in std::iter::once(first).chain(others) {
            let (task, outcome) =
                joined.unwrap_or_else(|it| (it.id(), Err(Error::Site(it.to_string()))));
            let Some((id, began)) = steps_running.remove(&task) else { continue };
            schedule.finish(id, outcome.is_ok()).map_err(out_of_turn)?;
            let step = journal.label(id);
            let Err(error) = outcome else {
                journal.finish(id);
                observer(Event::Succeeded(&step, began.elapsed()));
                continue;
            };
            let message = error.to_string();
            journal.fail(id, &message);
            let output =
                if let Error::Hook { output, .. } = error { output } else { String::new() };
            let failure = StepFailure { step, message, output };
            observer(Event::Failed(&failure));
            failures.push(failure);
        }
    }

    let is_done = schedule.status().iter().all(|status| *status == Status::Succeeded);
    if is_done { Ok(()) } else { Err(Error::Unfinished { failures }) }
}
