//! Lets another server resume a change that a server has accepted, and lets any server halt it.

use std::collections::HashMap;
use std::time::Duration;

use ancor_store::Lease;
use tokio::sync::watch;
use tracing::Instrument;

use super::run::progress;
use super::{Change, ChangeError, Request, StageOptions, stage};
use crate::executor::Controls;
use crate::state::environment::{self, RUN};
use crate::state::{Context, Notes, Run, notes, put_only, record, snapshot};
use crate::{Error, Result, random};

/// Stops a change that crashes every server that runs it from being taken over for ever.
const MAX_TAKEOVERS: u32 = 10;

/// How often a running change polls the store for a request to halt.
const HALT_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The cache of `find_orphans`: each environment's last stamp, and whether it had a run then.
#[derive(Default)]
pub struct Orphans(HashMap<String, (i64, bool)>);

impl Change<'_> {
    /// Stores the change as active before any slow work. If this process then dies, or halts the
    /// change through its `Controls`, another server finishes the change.
    pub async fn accept(&mut self, parallelism: Option<usize>, retries: usize) -> Result<()> {
        let run = Run { id: random::hex(1), parallelism, retries, takeovers: 0, error: None };
        if self.is_no_op() { Ok(()) } else { self.accept_as(run).await }
    }

    async fn accept_as(&mut self, run: Run) -> Result<()> {
        let lease = self.take_lease()?;
        self.accept_leased(&lease, run).await?;
        self.lease = Some(lease);
        Ok(())
    }

    pub(super) async fn accept_leased(&mut self, lease: &Lease, run: Run) -> Result<()> {
        self.context.check_store(&self.environment.name).await?;
        (self.environment.run, self.is_accepted) = (Some(run), true);
        let span = self.span();
        self.begin(lease).instrument(span).await
    }

    pub(super) async fn run_accepted(
        &mut self,
        lease: &Lease,
        controls: &Controls<'_>,
    ) -> Result<()> {
        let notes = self.context.notes(&self.environment.name);
        let Some(run) = self.environment.run.clone() else {
            return Box::pin(self.run_plans(lease, controls)).await;
        };
        let stored_controls =
            Controls { parallelism: run.parallelism, retries: run.retries, ..controls.clone() };
        let run_plans = async |own: &Controls| Box::pin(self.run_plans(lease, own)).await;
        let outcome = with_stored_halt(&notes, &run.id, &stored_controls, run_plans).await;

        let is_handed_over =
            *controls.halt.borrow() && !notes.is_halt_requested(&run.id).await.unwrap_or(false);
        let has_failed_step =
            matches!(&outcome, Err(Error::Unfinished { failures }) if !failures.is_empty());
        match &outcome {
            Ok(()) | Err(Error::Store(_) | Error::Unhealthy(_)) => outcome,
            Err(_) if is_handed_over && !has_failed_step => outcome,
            Err(error) => {
                record_failure(self.context, lease, run, error.in_one_line()).await.and(outcome)
            }
        }
    }
}

/// Runs `work` with controls that also halt when the store has a request to halt `run`.
pub(super) async fn with_stored_halt<T>(
    notes: &Notes<'_>,
    run: &str,
    controls: &Controls<'_>,
    work: impl AsyncFnOnce(&Controls<'_>) -> T,
) -> T {
    let (halt, halted) = watch::channel(*controls.halt.borrow());
    let asked_in_store = async {
        while !notes.is_halt_requested(run).await.unwrap_or(false) {
            tokio::time::sleep(HALT_POLL_INTERVAL).await;
        }
    };
    let mut asked_here = controls.halt.clone();
    let watching = async {
        tokio::select! {
            () = asked_in_store => {}
            Ok(_) = asked_here.wait_for(|halt| *halt) => {}
        }
        halt.send_replace(true);
        progress(controls, "halting the change after the steps that are running");
        std::future::pending().await
    };
    let own = Controls { halt: halted, ..*controls };
    tokio::select! {
        outcome = work(&own) => outcome,
        never = watching => never,
    }
}

/// Returns the environments with an accepted change that no process is running.
pub async fn find_orphans(context: &Context, known: &mut Orphans) -> Result<Vec<String>> {
    let (stamps, mut found) = (context.store.stamps().await?, Vec::new());
    known.0.retain(|name, _| stamps.contains_key(name));
    for (name, stamp) in environment::names_and_stamps(&stamps) {
        if known.0.get(name).is_none_or(|seen| seen.0 != stamp) {
            let has_run = match live_run(context, name).await {
                Err(Error::Unreadable(_)) => false,
                run => run?.is_some(),
            };
            known.0.insert(name.into(), (stamp, has_run));
        }
        if known.0[name].1 && !context.store.is_leased(name).await? {
            found.push(name.into());
        }
    }
    Ok(found)
}

/// Plans and accepts the rest of an orphaned change. Returns `None` if it is no longer orphaned.
pub async fn take_over<'c>(context: &'c Context, name: &str) -> Result<Option<Change<'c>>> {
    let Some(run) = live_run(context, name).await? else { return Ok(None) };
    let error = match stage::stage(context, name, Request::Resume, &StageOptions::default()).await {
        Ok(mut change) => match change.environment.live_run().cloned() {
            None => return Ok(None),
            Some(run) if run.takeovers < MAX_TAKEOVERS => {
                change.accept_as(Run { takeovers: run.takeovers + 1, ..run }).await?;
                return Ok(Some(change));
            }
            Some(_) => ChangeError::TooManyTakeovers { count: MAX_TAKEOVERS }.into(),
        },
        Err(Error::Locked { .. } | Error::NotFound { kind: "environment", .. }) => {
            return Ok(None);
        }
        Err(
            error @ (Error::Plan(_)
            | Error::NeedsWaiver { .. }
            | Error::Lower(_)
            | Error::Invalid(_)
            | Error::Unproved(_)),
        ) => error,
        // The error may be temporary, so leave the change for a later takeover.
        Err(error) => return Err(error),
    };
    let lease = context.store.lease(name).await?;
    if live_run(context, name).await?.is_some_and(|it| it.id == run.id) {
        let why = error.in_one_line();
        let why = format!("its server has stopped, and no other server could resume it: {why}");
        record_failure(context, &lease, run, why).await?;
    }
    Err(error)
}

/// Asks whichever server runs an environment's change to start no more steps.
pub async fn halt(context: &Context, name: &str) -> Result<()> {
    let snapshot = snapshot::load(context, name).await?;
    match snapshot.environment.live_run() {
        Some(run) => context.notes(name).set(notes::HALT, &run.id).await,
        None => Err(ChangeError::NothingToHalt { environment: name.into() }.into()),
    }
}

async fn live_run(context: &Context, name: &str) -> Result<Option<Run>> {
    let run = record::get::<Run>(context.store(), name, RUN, "").await?;
    Ok(run.filter(|run| run.error.is_none()))
}

async fn record_failure(context: &Context, lease: &Lease, run: Run, why: String) -> Result<()> {
    let ended = put_only(RUN, &Run { error: Some(why), ..run })?;
    Ok(context.store.write(lease, vec![ended]).await?)
}
