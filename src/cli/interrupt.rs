//! Ctrl-C. The first asks for a halt, and the second leaves at once.

use ancor_conductor::{Error, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::progress::Progress;

/// What is at stake.
#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// The journal lets it end at any moment.
    Change,
    /// It has to be removed, so being told to end, or losing the terminal, also asks for a halt.
    Scratch,
}

pub async fn guard<T>(
    kind: Work,
    progress: &Progress,
    work: impl AsyncFnOnce(watch::Receiver<bool>) -> Result<T>,
) -> Result<T> {
    let (first, second) = match kind {
        Work::Change => (
            "Stopping after the steps that are running",
            "`ancor environment commit` goes on from here",
        ),
        Work::Scratch => (
            "Removing the scratch environments",
            "The next `ancor debug replay` or `explore --live` removes what is left",
        ),
    };
    let more = [SignalKind::terminate(), SignalKind::hangup()].into_iter();
    let kinds = more.filter(|_| kind == Work::Scratch).chain([SignalKind::interrupt()]);
    let signals = kinds.map(signal).collect::<Result<Vec<_>, _>>();
    let mut signals = signals.map_err(Error::io("listen for", "Ctrl-C"))?;
    let mut next = async || {
        futures_util::future::select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await;
    };
    let (halt, halted) = watch::channel(false);
    let interrupted = async {
        next().await;
        progress.line(&format!("{first}. Press Ctrl-C again to leave now."));
        halt.send_replace(true);
        next().await;
        Err(Error::Refused(format!("interrupted. {second}").into()))
    };
    tokio::select! {
        // A terminal's Ctrl-C also reaches the hooks, whose failure must not be taken for a finding.
        biased;
        outcome = interrupted => outcome,
        outcome = work(halted) => outcome,
    }
}
