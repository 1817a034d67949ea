//! Handles Ctrl-C during a run. The first press requests a halt, and the second exits at once.

use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use ancor_conductor::{Error, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::error::CliError;
use super::progress::Progress;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// A change is journalled, so the process can safely end at any moment.
    Change,
    /// Scratch environments must be removed, so SIGTERM and SIGHUP also request a halt.
    Scratch,
}

/// Runs `work` with controls that report to `progress` and that halt on Ctrl-C.
pub async fn guard<T>(
    kind: Work,
    progress: Progress,
    work: impl AsyncFnOnce(Controls<'_>) -> Result<T>,
) -> Result<T> {
    let (notice, error) = match kind {
        Work::Change => ("Stopping after the steps that are running", CliError::ChangeInterrupted),
        Work::Scratch => ("Removing the scratch environments", CliError::ScratchInterrupted),
    };
    let more = [SignalKind::terminate(), SignalKind::hangup()].into_iter();
    let kinds = more.filter(|_| kind == Work::Scratch).chain([SignalKind::interrupt()]);
    let signals = kinds.map(signal).collect::<Result<Vec<_>, _>>();
    let mut signals = signals.map_err(Error::io("listen for", "Ctrl-C"))?;
    let mut next = async || {
        futures_util::future::select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await;
    };
    let (request_halt, halt) = watch::channel(false);
    let (observer, retries) = (&|event: Event| progress.show(event), Controls::DEFAULT_RETRIES);
    let controls = Controls { observer, halt, retries, ..Controls::quiet() };
    let interrupted = async {
        next().await;
        progress.line(&format!("{notice}. Press Ctrl-C again to leave now."));
        request_halt.send_replace(true);
        next().await;
        Err(error.into())
    };
    tokio::select! {
        // Ctrl-C also kills the hooks. Check for it first, so that their failure is not a finding.
        biased;
        outcome = interrupted => outcome,
        outcome = Box::pin(work(controls)) => outcome,
    }
}
