//! The changes that this server runs in the background: those that it accepts, and those that a
//! dead server has left.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ancor_conductor::change::{self, Change, Orphans, StageOptions, StagedWithdrawal};
use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use ancor_conductor::{Error, Result};
use axum::http::StatusCode;
use tokio::sync::{RwLock, RwLockReadGuard, mpsc, oneshot, watch};
use tracing::{error, info, warn};

use super::state::Server;
use super::supervise::Complaint;
use crate::api::{Answer, ChangeRequest, Planned, Problem, Update, spawn_apart};

const ORPHAN_CHECKS: Duration = Duration::from_millis(500);
/// Before this server tries an orphan again that it could not take.
const SECOND_TRY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Runs {
    is_stopping: watch::Sender<bool>,
    /// Each run holds it for reading.
    running: RwLock<()>,
}

pub(super) struct Accepted {
    pub planned: Planned,
    /// Empty for a dry run.
    pub updates: mpsc::UnboundedReceiver<Update>,
}

impl Runs {
    pub fn is_stopping(&self) -> bool {
        *self.is_stopping.borrow()
    }

    pub async fn stopping(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|it| *it).await;
    }

    /// Keeps the server from ending, unless it has begun to.
    pub fn enter(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.running.try_read().ok().filter(|_| !self.is_stopping())
    }

    /// Returns once the steps that are running have ended.
    pub async fn wind_down(&self) {
        self.is_stopping.send_replace(true);
        drop(self.running.write().await);
    }
}

pub(super) fn stopping() -> Problem {
    Problem::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "stopping",
        "this server is stopping. Ask another, or try again",
    )
}

/// Returns once the change is durable, and lets it run on.
pub(super) async fn start(
    server: &Arc<Server>,
    environment: String,
    request: ChangeRequest,
) -> Answer<Accepted> {
    let ((answer, answered), (sender, updates)) = (oneshot::channel(), mpsc::unbounded_channel());
    spawn_apart(server, async move |server| {
        let ChangeRequest {
            action,
            waivers,
            dry_run,
            with_file,
            no_refresh,
            fingerprint,
            parallelism,
            retries,
        } = request;
        let Some(_running) = server.runs.enter() else {
            return drop(answer.send(Err(stopping())));
        };
        let accept = async {
            let mut change = action
                .stage(
                    &server.context,
                    &environment,
                    &StageOptions { waivers, dry_run, no_refresh, ..StageOptions::default() },
                )
                .await?;
            let planned = Planned::of(&change, with_file)?;
            if fingerprint.is_some() && fingerprint != planned.fingerprint {
                return Err(Error::Refused(
                    "the plan is no longer the one that was reviewed. Review it again".into(),
                ));
            }
            if !dry_run {
                let retries = retries.unwrap_or(ChangeRequest::RETRIES);
                change.accept(parallelism.map(usize::from), retries).await?;
            }
            Ok::<_, Error>((change, planned))
        };
        match accept.await {
            Err(error) => drop(answer.send(Err(error.into()))),
            Ok((change, planned)) => {
                let _ = answer.send(Ok(planned));
                if !dry_run {
                    run(server, &environment, change, &|update| drop(sender.send(update))).await;
                }
            }
        }
    });
    Ok(Accepted {
        planned: answered.await.map_err(|_| Problem::internal("planning panicked"))??,
        updates,
    })
}

pub(super) async fn run(
    server: &Server,
    environment: &str,
    change: Change<'_>,
    tell: &(dyn Fn(Update) + Sync),
) {
    let observer = &|event: Event| {
        if let Event::Preparing(text) = event {
            info!(environment, "{text}");
        }
        tell(Update::of(event));
    };
    // An accepted change has its own pace.
    let controls = Controls {
        parallelism: None,
        retries: 0,
        observer,
        halt: server.runs.is_stopping.subscribe(),
        controller: None,
    };
    let (outcome, said, last) = match change.run(&controls).await {
        Ok(()) => ("done", "is done".into(), Some(Update::Done)),
        Err(error) if matches!(error, Error::Store(_)) || server.runs.is_stopping() => {
            ("left", format!("is left to the next server: {}", error.in_one_line()), None)
        }
        Err(error @ Error::Unhealthy(_)) => (
            "failed",
            format!("has failed: {error}"),
            Some(Update::Error { problem: error.into() }),
        ),
        Err(error) => (
            "failed",
            format!("is unfinished: {}", error.in_one_line()),
            Some(Update::Error { problem: error.into() }),
        ),
    };
    info!(environment, outcome, "the change {said}");
    server.metrics.count_change(outcome);
    last.map(tell);
}

pub(super) async fn withdraw(server: &Server, environment: &str, withdrawal: StagedWithdrawal<'_>) {
    let observer = &|event: Event| {
        if let Event::Preparing(text) = event {
            info!(environment, "{text}");
        }
    };
    let controls =
        Controls { observer, halt: server.runs.is_stopping.subscribe(), ..Controls::quiet() };
    if let Err(error) = withdrawal.run(&controls).await {
        warn!(environment, "the withdrawal is unfinished: {}", error.in_one_line());
    }
}

/// Finishes every change whose server has died, for as long as this one lives.
pub(super) async fn adopt_orphans(server: Arc<Server>) {
    let (mut orphans, mut tried) = (Orphans::default(), HashMap::new());
    let mut complaint = Complaint::default();
    while !server.runs.is_stopping() {
        let found = change::find_orphans(&server.context, &mut orphans).await;
        let found =
            complaint.about("cannot look for changes to take over", found).unwrap_or_default();
        tried.retain(|name, at: &mut Instant| found.contains(name) && at.elapsed() < SECOND_TRY);
        for name in found {
            if let std::collections::hash_map::Entry::Vacant(entry) = tried.entry(name.clone()) {
                entry.insert(Instant::now());
                spawn_apart(&server, async move |server| {
                    if let Err(error) = adopt(server, &name).await {
                        error!(
                            environment = name,
                            code = error.code(),
                            "cannot take over the change: {}",
                            error.in_one_line()
                        );
                    }
                });
            }
        }
        tokio::time::sleep(ORPHAN_CHECKS).await;
    }
}

async fn adopt(server: &Server, environment: &str) -> Result<()> {
    let Some(_running) = server.runs.enter() else { return Ok(()) };
    if let Some(change) = change::take_over(&server.context, environment).await? {
        info!(environment, "taking over the change");
        server.metrics.count_takeover();
        run(server, environment, change, &drop).await;
    }
    Ok(())
}
