//! Runs changes in the background: those that this server accepts, and those of dead servers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ancor_conductor::Error;
use ancor_conductor::change::{self, Change, Orphans, StageOptions, StagedWithdrawal};
use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use axum::http::StatusCode;
use tokio::sync::{RwLock, RwLockReadGuard, mpsc, oneshot, watch};
use tracing::{error, info, warn};

use super::error::ServerError;
use super::failures::ErrorLog;
use super::state::Server;
use crate::api::{ApiResult, Caller, ChangeRequest, Planned, Problem, Update, spawn_offloaded};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long to wait before trying again to take over the same change.
const RETRY_DELAY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Runs {
    is_stopping: watch::Sender<bool>,
    /// Each running change holds a read lock, so that shutdown can wait with the write lock.
    running: RwLock<()>,
}

pub(super) struct Accepted {
    pub planned: Planned,
    /// A dry run sends no updates.
    pub updates: mpsc::UnboundedReceiver<Update>,
}

impl Runs {
    pub fn is_stopping(&self) -> bool {
        *self.is_stopping.borrow()
    }

    pub async fn stopping(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|it| *it).await;
    }

    /// The `halt` of a change's controls.
    pub fn halt_on_shutdown(&self) -> watch::Receiver<bool> {
        self.is_stopping.subscribe()
    }

    /// Returns a guard that delays shutdown, or `None` if shutdown has already begun.
    pub fn enter(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.running.try_read().ok().filter(|_| !self.is_stopping())
    }

    /// Halts every change, and waits for the steps that are running.
    pub async fn shut_down(&self) {
        self.is_stopping.send_replace(true);
        drop(self.running.write().await);
    }
}

pub(super) fn stopping() -> Problem {
    let detail = "this server is stopping. Ask another, or try again";
    Problem::new(StatusCode::SERVICE_UNAVAILABLE, "stopping", detail)
}

/// Plans a change and returns once it is stored. The change then runs in the background.
pub(super) async fn start(
    server: &Arc<Server>,
    caller: &Caller,
    environment: String,
    request: ChangeRequest,
) -> ApiResult<Accepted> {
    let (actor, only_environment) =
        (Some(caller.grant.name.clone()), caller.grant.environment.clone());
    let ((reply, replied), (sender, updates)) = (oneshot::channel(), mpsc::unbounded_channel());
    spawn_offloaded(server, async move |server| {
        let ChangeRequest { waivers, dry_run, no_refresh, fingerprint, .. } = request;
        let Some(_running) = server.runs.enter() else {
            return drop(reply.send(Err(stopping())));
        };
        let accept = async {
            let options = StageOptions {
                waivers,
                dry_run,
                no_refresh,
                actor,
                only_environment,
                ..StageOptions::default()
            };
            let mut change = request.action.stage(&server.context, &environment, &options).await?;
            let planned = Planned::of(&change, request.with_file)?;
            if fingerprint.is_some() && fingerprint != planned.fingerprint {
                return Err(ServerError::PlanChanged.into());
            }
            if !dry_run {
                let retries = request.retries.unwrap_or(Controls::DEFAULT_RETRIES);
                change.accept(request.parallelism.map(usize::from), retries).await?;
            }
            Ok::<_, Error>((change, planned))
        };
        match accept.await {
            Err(error) => drop(reply.send(Err(error.into()))),
            Ok((change, planned)) => {
                let _ = reply.send(Ok(planned));
                if !dry_run {
                    run(server, &environment, change, &|update| drop(sender.send(update))).await;
                }
            }
        }
    });
    let planned = replied.await.map_err(|_| Problem::internal("planning panicked"))??;
    Ok(Accepted { planned, updates })
}

pub(super) async fn run(
    server: &Server,
    environment: &str,
    change: Change<'_>,
    send: &(dyn Fn(Update) + Sync),
) {
    let observer = &|event: Event| {
        if let Event::Preparing(text) = event {
            info!(environment, "{text}");
        }
        send(Update::of(event));
    };
    // The parallelism and retries were stored when the change was accepted.
    let halt = server.runs.halt_on_shutdown();
    let result = change.run(&Controls { observer, halt, ..Controls::quiet() }).await;
    let (outcome, summary) = match &result {
        Ok(()) => ("done", "is done".into()),
        Err(error) if matches!(error, Error::Store(_)) || server.runs.is_stopping() => {
            ("left", format!("is left to the next server: {}", error.in_one_line()))
        }
        Err(error @ Error::Unhealthy(_)) => ("failed", format!("has failed: {error}")),
        Err(error) => ("failed", format!("is unfinished: {}", error.in_one_line())),
    };
    info!(environment, outcome, "the change {summary}");
    server.metrics.count_change(outcome);
    if outcome != "left" {
        send(
            result.map_or_else(|error| Update::Error { problem: error.into() }, |()| Update::Done),
        );
    }
}

pub(super) async fn withdraw(server: &Server, environment: &str, withdrawal: StagedWithdrawal<'_>) {
    let observer = &|event: Event| {
        if let Event::Preparing(text) = event {
            info!(environment, "{text}");
        }
    };
    let controls = Controls { observer, halt: server.runs.halt_on_shutdown(), ..Controls::quiet() };
    if let Err(error) = withdrawal.run(&controls).await {
        warn!(environment, "the withdrawal is unfinished: {}", error.in_one_line());
    }
}

/// Takes over every change whose server has died, until this server stops.
pub(super) async fn adopt_orphans(server: Arc<Server>) {
    let (mut orphans, mut tried) = (Orphans::default(), HashMap::new());
    let mut log = ErrorLog::default();
    while !server.runs.is_stopping() {
        let found = change::find_orphans(&server.context, &mut orphans).await;
        let found = log.check("cannot look for changes to take over", found).unwrap_or_default();
        tried.retain(|name, at: &mut Instant| found.contains(name) && at.elapsed() < RETRY_DELAY);
        for name in found {
            if let Entry::Vacant(entry) = tried.entry(name.clone()) {
                entry.insert(Instant::now());
                spawn_offloaded(&server, async move |server| adopt(server, &name).await);
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn adopt(server: &Server, environment: &str) {
    let Some(_running) = server.runs.enter() else { return };
    match change::take_over(&server.context, environment).await {
        Ok(Some(change)) => {
            info!(environment, "taking over the change");
            server.metrics.count_takeover();
            run(server, environment, change, &drop).await;
        }
        Ok(None) => {}
        Err(error) => {
            let (code, message) = (error.code(), error.in_one_line());
            error!(environment, code, "cannot take over the change: {message}");
        }
    }
}
