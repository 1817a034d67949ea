//! Runs the jobs and backups that have a schedule. Only the server that is the supervisor does so.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ancor_conductor::supervisor::{ScheduledTask, StagedWork, due_tasks};
use ancor_conductor::{Error, backups};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{MissedTickBehavior, sleep};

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
    let (mut running, mut unfinished) = (FuturesUnordered::new(), BTreeSet::new());
    let mut logs = BTreeMap::<Option<ScheduledTask>, ErrorLog>::new();
    let mut ticks = tokio::time::interval(POLL_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                let now = Timestamp::now();
                let due = match due_tasks(&server.context, name, now).await {
                    Err(Error::NotFound { .. }) => continue,
                    due => logs.entry(None).or_default().check(&format!("cannot read the schedules of {name}"), due),
                };
                for task in due.into_iter().flatten().filter(|it| unfinished.insert(it.clone())) {
                    running.push(Box::pin(async move { (task.run(&server.context, name, now).await, task) }));
                }
            }
            Some((outcome, task)) = running.next() => {
                unfinished.remove(&task);
                let what = format!("{task} of {name} has failed");
                if let Some(Some(change)) = logs.entry(Some(task)).or_default().check(&what, outcome) {
                    let _ = changes.send(change);
                }
            }
        }
    }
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
