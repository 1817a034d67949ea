//! Finds every process of an instance, without root, a daemon or a cgroup.
//!
//! A daemon can change its session, parent, working directory and environment, but it keeps its
//! resource limits. Linux no longer enforces the limit on file locks. So each instance's commands
//! start with a unique number, the mark, as that limit. `/proc` shows which processes inherited it.

use std::fs;
use std::time::{Duration, Instant};

use ancor_compiler::name::Digest;
use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

use crate::error::{Result, SharedError};

/// The time between SIGTERM and SIGKILL, for processes that the agent has not ended.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(crate) struct ProcessMark(pub u64);

impl ProcessMark {
    /// Derives a mark from a name that is unique on the machine, such as an instance's id.
    pub fn of(name: &str) -> Self {
        let digest = Digest::of_parts([name]);
        let bits = digest.as_str().chars().take(15).filter_map(|digit| digit.to_digit(16));
        Self(bits.fold(1, |number, digit| number << 4 | u64::from(digit)))
    }

    /// Returns the `prlimit` option that marks a command. Only the soft limit is set, so that an
    /// instance can itself run `ancor`.
    pub fn option(self) -> String {
        format!("--locks={}:", self.0)
    }

    /// Ends every marked process. They can fork meanwhile, so this repeats until none is left.
    pub async fn kill_all(self) -> Result<()> {
        let began = Instant::now();
        let mut terminated = Vec::new();
        loop {
            let marked = self.processes();
            let Some(first) = marked.first() else { return Ok(()) };
            if began.elapsed() > KILL_TIMEOUT {
                return Err(SharedError::ProcessSurvives(first.as_raw_nonzero().get()).into());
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

    /// Sends SIGHUP to every marked process, and returns whether there was any.
    pub fn send_sighup(self) -> bool {
        let marked = self.processes();
        marked.iter().for_each(|&pid| self.signal(pid, Signal::HUP));
        !marked.is_empty()
    }

    pub fn processes(self) -> Vec<Pid> {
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

    /// Opens a pidfd and then checks the mark again, so that a process that has reused the pid is
    /// never signalled. If the signal fails, `kill_all` eventually reports the process.
    fn signal(self, pid: Pid, signal: Signal) {
        if let Ok(process) = pidfd_open(pid, PidfdFlags::empty())
            && self.is_marked(pid)
        {
            let _ = pidfd_send_signal(process, signal);
        }
    }
}
