//! Records and logs the failures of background work, which `/v1/health` and `doctor` report.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ancor_conductor::{Error, Result};
use tokio::task::JoinHandle;
use tracing::error;

use super::state::Server;

/// Maps the name of each failing task to the reason for its failure.
#[derive(Default)]
pub(super) struct Failures(Mutex<BTreeMap<String, String>>);

impl Failures {
    pub fn all(&self) -> BTreeMap<String, String> {
        self.lock().clone()
    }

    pub fn set(&self, work: &str, why: Option<String>) {
        match why {
            Some(why) => self.lock().insert(work.into(), why),
            None => self.lock().remove(work),
        };
    }

    /// Records a store or I/O failure until the same work succeeds. Other errors, such as a damaged
    /// record, concern one environment and do not make the server unhealthy.
    pub fn record<T>(&self, work: &str, outcome: &Result<T>) {
        let error =
            outcome.as_ref().err().filter(|it| matches!(it, Error::Store(_) | Error::Io { .. }));
        self.set(work, error.map(Error::in_one_line));
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Logs a repeating error only once, until the error changes or the work succeeds.
#[derive(Default)]
pub(super) struct ErrorLog(Option<String>);

impl ErrorLog {
    pub fn check<T>(&mut self, what: &str, outcome: Result<T>) -> Option<T> {
        let now = outcome.as_ref().err().map(Error::in_one_line);
        if let Some(error) = now.as_ref().filter(|_| now != self.0) {
            error!("{what}: {error}");
        }
        self.0 = now;
        outcome.ok()
    }
}

/// Reports a failure if a task that should run until shutdown ends early.
pub(super) fn monitor(server: &Arc<Server>, work: &'static str, task: JoinHandle<()>) {
    let server = server.clone();
    tokio::spawn(async move {
        let _ = task.await;
        if !server.runs.is_stopping() {
            let why = "it has stopped, which is a bug in ancor. Restart this server";
            error!("{work}: {why}");
            server.failures.set(work, Some(why.into()));
        }
    });
}
