//! Runs the jobs and backups that have a schedule. Only the server that is the supervisor does so.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ancor_conductor::supervisor::{ScheduledTask, StagedWork, due_tasks};
use ancor_conductor::{Error, backups};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::sync::Mutex;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::time::sleep;

use super::failures::ErrorLog;
use super::state::Server;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often the store is backed up at most.
const STORE_INTERVAL: Duration = Duration::from_secs(300);

/// Never returns. Dropping this ends no job, since the next supervisor follows each run again.
pub(super) async fn run_due_tasks<'a>(
    server: &'a Server,
    name: &'a str,
    changes: UnboundedSender<StagedWork<'a>>,
) {
    // The store is polled apart from the tasks, because a task may hold a lock that the poll needs.
    let (sender, mut due) = mpsc::unbounded_channel();
    let unfinished = Mutex::new(BTreeSet::new());
    let watch = async {
        let mut log = ErrorLog::default();
        loop {
            let now = Timestamp::now();
            // A task that ends during the poll may still be listed, and must not start again.
            let running = unfinished.lock().await.clone();
            let tasks = match due_tasks(&server.context, name, now).await {
                Err(Error::NotFound { .. }) => None,
                tasks => log.check(&format!("cannot read the schedules of {name}"), tasks),
            };
            for task in tasks.into_iter().flatten().filter(|it| !running.contains(it)) {
                unfinished.lock().await.insert(task.clone());
                let _ = sender.send((task, now));
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    let run = async {
        let mut running = FuturesUnordered::new();
        let mut logs = BTreeMap::<ScheduledTask, ErrorLog>::new();
        loop {
            tokio::select! {
                Some((task, now)) = due.recv() => {
                    running.push(Box::pin(async move { (task.run(&server.context, name, now).await, task) }));
                }
                Some((outcome, task)) = running.next() => {
                    unfinished.lock().await.remove(&task);
                    let what = format!("{task} of {name} has failed");
                    if let Some(Some(change)) = logs.entry(task).or_default().check(&what, outcome) {
                        let _ = changes.send(change);
                    }
                }
            }
        }
    };
    tokio::join!(watch, run);
}

/// Never returns.
pub(super) async fn back_up_store(server: &Server) {
    let (mut log, mut seen) = (ErrorLog::default(), Vec::new());
    loop {
        let outcome = Box::pin(backups::back_up_store_if_changed(&server.context, &mut seen)).await;
        log.check("cannot back up the store", outcome);
        sleep(STORE_INTERVAL).await;
    }
}
