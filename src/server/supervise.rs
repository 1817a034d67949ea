//! Runs the supervisor. Of the servers that share a store, one at a time does.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use ancor_conductor::state::kinds::LEADERSHIP;
use ancor_conductor::supervisor::{StagedWork, Supervisor};
use ancor_conductor::{Error, Result, notify};
use ancor_store::Lease;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, sleep};
use tracing::{error, info, warn};

use super::runs;
use super::state::Server;

const LOOKS: Duration = Duration::from_secs(1);

pub(super) async fn lead(server: Arc<Server>) {
    let mut complaint = Complaint::default();
    while !server.runs.is_stopping() {
        let lease = server.context.store().lease(LEADERSHIP).await.map_err(Error::from);
        server.troubles.note("becoming the supervisor", &lease);
        match lease {
            Ok(lease) => {
                info!("this server is the supervisor");
                let lease = Arc::new(lease);
                let work = async {
                    tokio::join!(assign(&server, &lease), deliver(&server));
                    Ok::<_, Error>(())
                };
                if lease.deadline.clone().during(work).await.is_err() {
                    warn!("this server is no longer the supervisor");
                }
            }
            Err(Error::Locked { .. }) => {}
            Err(error) => complaint.about("cannot supervise", Err::<(), _>(error)).unwrap_or(()),
        }
        sleep(LOOKS).await;
    }
}

/// Gives each environment a thread, so that none waits for another's checks or plans.
async fn assign(server: &Arc<Server>, lease: &Arc<Lease>) {
    let (mut threads, mut complaint) =
        (HashMap::<String, JoinHandle<()>>::new(), Complaint::default());
    while !server.runs.is_stopping() {
        for (name, thread) in threads.extract_if(|_, thread| thread.is_finished()) {
            // The next thread clears this with its first whole round.
            let why =
                thread.join().err().map(|_| "it has panicked, which is a bug in ancor".into());
            why.into_iter().for_each(|why| server.troubles.set(&supervising(&name), Some(why)));
        }
        let names = complaint.about("cannot supervise", server.context.environment_names().await);
        for name in
            names.into_iter().flatten().filter(|it| !threads.contains_key(it)).collect::<Vec<_>>()
        {
            let (server, lease, environment) = (server.clone(), lease.clone(), name.clone());
            let runtime = tokio::runtime::Handle::current();
            let work = move || runtime.block_on(watch(&server, &lease, &environment));
            match std::thread::Builder::new().stack_size(crate::STACK).spawn(work) {
                Ok(thread) => drop(threads.insert(name, thread)),
                Err(error) => error!(environment = name, "cannot start supervising: {error}"),
            }
        }
        sleep(LOOKS).await;
    }
}

/// Rounds go on while a change that one has ordered runs, and that change outlives them.
async fn watch(server: &Server, lease: &Lease, name: &str) {
    let Some(_running) = server.runs.enter() else { return };
    let (orders, mut ordered) = mpsc::unbounded_channel();
    let rounds = async move {
        let (mut watch, mut complaint) =
            (Supervisor::new(&server.context, name, &Timestamp::now), Complaint::default());
        let mut ticks = tokio::time::interval(server.context.config.supervisor.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let round = watch.round().await;
            server.troubles.note(&supervising(name), &round);
            let round = match round {
                Err(Error::NotFound { kind: "environment", .. }) => return Ok::<_, Error>(()),
                round => {
                    complaint.about(&format!("cannot supervise {name}"), round).unwrap_or_default()
                }
            };
            for decision in &round.decisions {
                info!(environment = name, "{decision}");
                server.metrics.count_decision(decision.kind);
            }
            if let Some(work) = round.work {
                let _ = orders.send(work);
            }
        }
    };
    let watching = async {
        tokio::select! { _ = lease.deadline.clone().during(rounds) => {}, () = server.runs.stopping() => {} }
    };
    let running = async {
        while let Some(work) = ordered.recv().await {
            match work {
                // The supervisor has retries of its own, which back off.
                StagedWork::Change(mut change) => match change.accept(None, 0).await {
                    Ok(()) => runs::run(server, name, *change, &drop).await,
                    Err(error) => {
                        error!(
                            environment = name,
                            code = error.code(),
                            "cannot start the change: {}",
                            error.in_one_line()
                        )
                    }
                },
                StagedWork::Withdrawal(withdrawal) => {
                    runs::withdraw(server, name, *withdrawal).await
                }
            }
        }
    };
    tokio::join!(watching, running);
    server.troubles.set(&supervising(name), None);
}

fn supervising(environment: &str) -> String {
    format!("supervising {environment}")
}

async fn deliver(server: &Server) {
    let mut complaint = Complaint::default();
    while !server.runs.is_stopping() {
        let failures = complaint
            .about("cannot notify", notify::deliver(&server.context, Timestamp::now()).await);
        failures.into_iter().flatten().for_each(|failure| warn!("{failure}"));
        sleep(LOOKS).await;
    }
}

/// Logs an error once for as long as it lasts.
#[derive(Default)]
pub(super) struct Complaint(Option<String>);

impl Complaint {
    pub fn about<T>(&mut self, what: &str, outcome: Result<T>) -> Option<T> {
        let now = outcome.as_ref().err().map(Error::in_one_line);
        if let Some(error) = now.as_ref().filter(|_| now != self.0) {
            error!("{what}: {error}");
        }
        self.0 = now;
        outcome.ok()
    }
}
