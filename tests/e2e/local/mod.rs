//! The `local` site, with real processes.

mod edits;
mod failures;
mod history;
mod hooks;
mod plans;
mod public;
mod quick_start;
mod site;

/// Whether a process exists and is not a zombie.
fn is_alive(pid: &str) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.trim()));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}
