//! Runs the supervisor. Of the servers that share a store, only the holder of a lease does so.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use ancor_conductor::state::kinds::LEADERSHIP;
use ancor_conductor::supervisor::{StagedWork, Supervisor};
use ancor_conductor::{Error, notify};
use ancor_store::Lease;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, sleep};
use tracing::{error, info, warn};

use super::failures::ErrorLog;
use super::state::Server;
use super::{runs, schedule};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn lead(server: &Arc<Server>) {
    let mut log = ErrorLog::default();
    while !server.runs.is_stopping() {
        let lease = server.context.store().lease(LEADERSHIP).await.map_err(Error::from);
        server.failures.record("becoming the supervisor", &lease);
        match lease {
            Ok(lease) => {
                info!("this server is the supervisor");
                let lease = Arc::new(lease);
                let work = async {
                    tokio::join!(
                        spawn_supervisors(server, &lease),
                        deliver(server),
                        back_up_store(server)
                    );
                    Ok::<_, Error>(())
                };
                if lease.deadline.clone().during(work).await.is_err() {
                    warn!("this server is no longer the supervisor");
                }
            }
            Err(Error::Locked { .. }) => {}
            Err(error) => log.check("cannot supervise", Err::<(), _>(error)).unwrap_or(()),
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Gives each environment a thread, so that one environment's checks or plans delay no other.
async fn spawn_supervisors(server: &Arc<Server>, lease: &Arc<Lease>) {
    let mut threads = HashMap::<String, JoinHandle<()>>::new();
    let mut log = ErrorLog::default();
    while !server.runs.is_stopping() {
        for (name, thread) in threads.extract_if(|_, thread| thread.is_finished()) {
            // The environment's next thread clears this failure after its first round.
            if thread.join().is_err() {
                let why = "it has panicked, which is a bug in ancor";
                server.failures.set(&supervising(&name), Some(why.into()));
            }
        }
        let names = server.context.environment_names().await;
        let mut names = log.check("cannot supervise", names).unwrap_or_default();
        names.retain(|it| !threads.contains_key(it));
        for name in names {
            let (server, lease, environment) = (server.clone(), lease.clone(), name.clone());
            let runtime = tokio::runtime::Handle::current();
            let work = move || runtime.block_on(supervise(&server, &lease, &environment));
            match std::thread::Builder::new().stack_size(crate::api::STACK_SIZE).spawn(work) {
                Ok(thread) => drop(threads.insert(name, thread)),
                Err(error) => error!(environment = name, "cannot start supervising: {error}"),
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Runs the supervisor's rounds and the changes that they start. Rounds continue during a change,
/// and a change continues after the rounds stop.
async fn supervise(server: &Server, lease: &Lease, name: &str) {
    let Some(_running) = server.runs.enter() else { return };
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let tasks = schedule::run_due_tasks(server, name, sender.clone());
    let rounds = async move {
        let mut supervisor = Supervisor::new(&server.context, name, &Timestamp::now);
        let mut log = ErrorLog::default();
        let mut ticks = tokio::time::interval(server.context.config.supervisor.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let round = supervisor.round().await;
            server.failures.record(&supervising(name), &round);
            if let Err(Error::NotFound { kind: "environment", .. }) = round {
                return Ok::<_, Error>(());
            }
            let Some(round) = log.check(&format!("cannot supervise {name}"), round) else {
                continue;
            };
            for decision in &round.decisions {
                info!(environment = name, "{decision}");
                server.metrics.count_decision(decision.kind);
            }
            if let Some(work) = round.work {
                let _ = sender.send(work);
            }
        }
    };
    let watching = async {
        let both = async {
            tokio::select! { outcome = rounds => outcome, () = tasks => Ok(()) }
        };
        let rounds = lease.deadline.clone().during(both);
        tokio::select! { _ = rounds => {}, () = server.runs.stopping() => {} }
    };
    let running = async {
        while let Some(work) = receiver.recv().await {
            match work {
                // Do not retry here, because the supervisor retries with a backoff.
                StagedWork::Change(mut change) => match change.accept(None, 0).await {
                    Ok(()) => runs::run(server, name, *change, &drop).await,
                    Err(error) => {
                        let (code, message) = (error.code(), error.in_one_line());
                        error!(environment = name, code, "cannot start the change: {message}");
                    }
                },
                StagedWork::Withdrawal(staged) => runs::withdraw(server, name, *staged).await,
            }
        }
    };
    tokio::join!(watching, running);
    server.failures.set(&supervising(name), None);
}

fn supervising(environment: &str) -> String {
    format!("supervising {environment}")
}

async fn back_up_store(server: &Server) {
    tokio::select! { () = schedule::back_up_store(server) => {}, () = server.runs.stopping() => {} }
}

async fn deliver(server: &Server) {
    let mut log = ErrorLog::default();
    while !server.runs.is_stopping() {
        let outcome = notify::deliver(&server.context, Timestamp::now()).await;
        let failures = log.check("cannot notify", outcome);
        failures.into_iter().flatten().for_each(|failure| warn!("{failure}"));
        sleep(POLL_INTERVAL).await;
    }
}
