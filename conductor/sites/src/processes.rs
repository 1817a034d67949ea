//! Finding every process of an instance, with no root, daemon or cgroup.
//!
//! A daemon can leave its session, its parent, its folder and its environment behind, but it keeps
//! its resource limits. Linux no longer enforces the limit on file locks, so each instance's
//! commands start with a number of its own in that limit, and `/proc` shows who has inherited it.

use std::fs;
use std::time::{Duration, Instant};

use ancor_compiler::name::Digest;
use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

use crate::error::{Error, Result};

/// How long what is left after `stop` gets to end by itself, and how long to try in all.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(crate) struct Mark(pub u64);

impl Mark {
    /// The mark of an instance's id, or of another name that nothing else on the machine has.
    pub fn of(name: &str) -> Self {
        let digest = Digest::of_parts([name]);
        let bits = digest.as_str().chars().take(15).filter_map(|digit| digit.to_digit(16));
        Self(bits.fold(1, |number, digit| number << 4 | u64::from(digit)))
    }

    /// The `prlimit` option that marks a command. It sets only the soft limit, so that an instance
    /// can itself run `ancor`.
    pub fn option(self) -> String {
        format!("--locks={}:", self.0)
    }

    /// Ends every marked process. They can fork meanwhile, so it looks until it finds none.
    pub async fn kill_all(self) -> Result<()> {
        let began = Instant::now();
        let mut terminated = Vec::new();
        loop {
            let marked = self.processes();
            let Some(first) = marked.first() else { return Ok(()) };
            if began.elapsed() > KILL_TIMEOUT {
                return Err(Error::Site(
                    format!("process {} will not end", first.as_raw_nonzero()).into(),
                ));
            }
            for &pid in &marked {
                if began.elapsed() > GRACE_PERIOD {
                    self.signal(pid, Signal::KILL);
                } else if !terminated.contains(&pid) {
                    terminated.push(pid);
                    self.signal(pid, Signal::TERM);
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Sends SIGHUP to every marked process, and says whether there was any.
    pub fn send_sighup(self) -> bool {
        let marked = self.processes();
        marked.iter().for_each(|&pid| self.signal(pid, Signal::HUP));
        !marked.is_empty()
    }

    pub fn is_in_use(self) -> bool {
        !self.processes().is_empty()
    }

    fn processes(self) -> Vec<Pid> {
        let pid = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let all = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(pid);
        all.filter(|&pid| pid != getpid() && self.is_marked(pid)).collect()
    }

    fn is_marked(self, pid: Pid) -> bool {
        let read =
            |file| fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero())).unwrap_or_default();
        let limits = String::from_utf8_lossy(&read("limits")).into_owned();
        let limit = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
        let number = limit.and_then(|limit| limit.split_whitespace().next()?.parse().ok());
        number == Some(self.0) && !String::from_utf8_lossy(&read("stat")).contains(") Z ")
    }

    /// The descriptor is opened before the mark is checked again, so that a process which has taken
    /// over the number is never hit. One that cannot be signalled is reported by `kill_all`.
    fn signal(self, pid: Pid, signal: Signal) {
        if let Ok(process) = pidfd_open(pid, PidfdFlags::empty())
            && self.is_marked(pid)
        {
            let _ = pidfd_send_signal(process, signal);
        }
    }
}
