//! Keeps the open files and the ignored signals of whoever ran `ancor` from reaching a service.
//!
//! Under `flock FILE ancor up`, a service would otherwise hold the lock for ever. Under `nohup`, it
//! would ignore the SIGHUP of its `reload` hook.

use std::sync::Once;

use procfs::process::Process;
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

pub(super) fn pass_nothing_on() {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        close_fds::set_fds_cloexec_threadsafe(3, &[]);
        // A child ignores the signals that its parent ignores, but not those that its parent
        // handles. So each ignored signal gets a handler that does nothing. Rust restores SIGPIPE
        // itself. The agent restores the other two, whose handlers would make terminal I/O loop.
        let ignored = Process::myself().and_then(|it| it.status()).map_or(0, |it| it.sigign);
        let skipped = [Signal::PIPE, Signal::TTIN, Signal::TTOU].map(Signal::as_raw);
        for number in (1..=64).filter(|it| ignored >> (it - 1) & 1 == 1 && !skipped.contains(it)) {
            let _ = signal(SignalKind::from_raw(number));
        }
    });
}
