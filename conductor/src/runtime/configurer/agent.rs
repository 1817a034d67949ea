//! Calls `agent.sh`, the script that runs hooks on an instance, and interprets its exit status.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_sites::transport::{Command, Transport, capture, last_lines};

use super::error::{HookError, InstanceError};
use crate::Result;

pub(super) const PATH: &str = "agent";
pub(super) const SCRIPT: &str = include_str!("agent.sh");

pub(super) struct Agent<'a> {
    pub transport: &'a dyn Transport,
    pub passed_variables: &'a BTreeSet<String>,
    pub generation: u64,
    pub variables: Vec<(String, String)>,
}

pub(super) struct Reply {
    pub status: Status,
    pub output: String,
    verb: &'static str,
    timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Status {
    Done,
    Failed,
    TimedOut,
    /// The service that `run` started has exited.
    NotRunning,
}

impl Agent<'_> {
    pub fn command(&self, verb: &str, timeout: Duration, rest: &[&str]) -> Command {
        let script = format!("{}/{PATH}", self.transport.root());
        let (generation, timeout) =
            (self.generation.to_string(), timeout.as_secs_f32().to_string());
        let command = Command::new(&[&["sh", &script, verb, &generation, &timeout], rest].concat());
        let passed_variables = self.passed_variables.iter().cloned().collect();
        Command { variables: self.variables.clone(), passed_variables, ..command }
    }

    pub async fn call(&self, verb: &'static str, timeout: Duration, line: &str) -> Result<Reply> {
        // The agent applies the timeout twice: to the lock, and then to the hook. This outer limit
        // is for a transport that hangs.
        let time_limit = 2 * timeout + Duration::from_secs(30);
        let command = Command { hook: Some(verb), ..self.command(verb, timeout, &[line]) };
        let outcome =
            tokio::time::timeout(time_limit, capture(self.transport, &command, &[])).await;
        let (code, output) = outcome.map_err(|_| InstanceError::NoAnswer(time_limit))??;
        let status = match code {
            0 => Status::Done,
            12 => Status::TimedOut,
            13 => Status::NotRunning,
            _ => Status::Failed,
        };
        tracing::debug!(hook = verb, ?status, "hook ended");
        Ok(Reply { status, output: last_lines(&output), verb, timeout })
    }
}

impl Reply {
    pub fn into_result(self) -> Result<()> {
        let error = match self.status {
            Status::Done => return Ok(()),
            Status::Failed => HookError::Failed { hook: self.verb },
            Status::TimedOut => HookError::TimedOut { hook: self.verb, timeout: self.timeout },
            Status::NotRunning => HookError::NotRunning,
        };
        Err(error.with_output(self.output))
    }
}
