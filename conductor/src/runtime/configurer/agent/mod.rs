//! The agent, a shell script that runs hooks on an instance and keeps its service running. This
//! module installs, upgrades and calls it. `main.sh` describes its verbs, and `state.sh` its files.

mod files;

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Duration;

use ancor_compiler::bundle::{Bundle, File};
use ancor_sites::transport::{Command, Transport, capture, last_lines};

use super::error::{HookError, InstanceError};
use crate::{Result, random};
pub(super) use files::{env_file, service_file};

/// Raise this with every edit of the scripts, so that existing instances receive the edit. An agent
/// is never replaced by an older one. Version 1 is that of ancor 0.1.0.
pub(crate) const VERSION: u32 = 5;

const PATH: &str = "agent";
const SCRIPT: &str = concat!(
    include_str!("state.sh"),
    include_str!("log.sh"),
    include_str!("processes.sh"),
    include_str!("hooks.sh"),
    include_str!("memory.sh"),
    include_str!("keeper.sh"),
    include_str!("job.sh"),
    include_str!("main.sh"),
);

/// The script of a health check. Its comments are left out, because sudo logs every command line.
pub(super) static CHECK: LazyLock<String> = LazyLock::new(|| {
    let lines = concat!(include_str!("state.sh"), include_str!("check.sh")).split_inclusive('\n');
    lines.map(|it| it.trim_start_matches(' ')).filter(|it| !it.starts_with('#')).collect()
});

const OUTDATED: i32 = 14;
/// How long an upgrade waits for a hook that is still running.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the agent's files for a new instance.
pub(super) fn installed_files() -> Bundle {
    let version = File::new(format!("{VERSION}\n"));
    Bundle::from_iter([(PATH, script()), ("agent-version", version)])
}

fn script() -> File {
    File::new(format!("#!/bin/sh\nVERSION={VERSION}\n{SCRIPT}"))
}

/// Returns a line that exits with `OUTDATED` if the agent, whose path is `$0`, is older than ours.
fn version_test() -> String {
    format!(
        r#"read -r version 2>/dev/null <"$0-version" && [ "$version" -ge {VERSION} ] || exit {OUTDATED}"#
    )
}

pub(super) struct Agent<'a> {
    pub transport: &'a dyn Transport,
    pub passed_variables: &'a BTreeSet<String>,
    pub generation: u64,
    pub variables: Vec<(String, String)>,
    /// The file `service`, for an instance whose agent is too old to have received one.
    pub service_file: File,
    /// `serving` if the model has the instance in service, and otherwise empty.
    pub model_state: &'static str,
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
    /// Returns a command that runs `arguments` as a hook would run. Every version has this verb.
    pub fn exec(&self, arguments: &[&str]) -> Command {
        self.command(&[&["sh", &self.path(), "exec", "0", "0"], arguments].concat())
    }

    /// Returns a command that calls a verb of `job.sh`. The agent must not be outdated.
    pub fn job(&self, verb: &str, timeout: Duration, line: &str, arguments: &[&str]) -> Command {
        let (path, seconds) = (self.path(), timeout.as_secs_f32().to_string());
        self.command(&[&["sh", &path, verb, "0", &seconds, line], arguments].concat())
    }

    fn path(&self) -> String {
        format!("{}/{PATH}", self.transport.root())
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let passed_variables = self.passed_variables.iter().cloned().collect();
        Command { variables: self.variables.clone(), passed_variables, ..Command::new(arguments) }
    }

    /// Calls a verb. An outdated agent is upgraded first.
    pub async fn call(&self, verb: &'static str, timeout: Duration, line: &str) -> Result<Reply> {
        let load = format!(r#"{}; . "$0""#, version_test());
        let (mut code, mut output) = self.run(&load, verb, timeout, line).await?;
        if code == OUTDATED {
            self.replace().await?;
            (code, output) = self.run(&load, verb, timeout, line).await?;
        }
        Ok(Reply::new(code, &output, verb, timeout))
    }

    /// Replaces an outdated agent. The service keeps running.
    pub async fn upgrade(&self) -> Result<()> {
        let test = self.command(&["sh", "-c", &version_test(), &self.path()]);
        match capture(self.transport, &test, &[]).await?.0 {
            0 => Ok(()),
            _ => self.replace().await,
        }
    }

    /// The script is moved into place, because a shell may be reading the old one.
    async fn replace(&self) -> Result<()> {
        let folder = format!("upgrade-{}", random::hex(1));
        let files = Bundle::from_iter([(PATH, script()), ("service", self.service_file.clone())]);
        self.transport.enable_start_at_boot().await?;
        self.transport.upload(&files.inside(&folder)).await?;
        let install = format!(
            r#"new=${{0%/*}}/{folder}
            [ -e "${{0%/*}}/service" ] || mv "$new/service" "${{0%/*}}"
            mv "$new/agent" "$0" && rm -r "$new" && . "$0""#
        );
        let (code, output) =
            self.run(&install, "upgrade", UPGRADE_TIMEOUT, self.model_state).await?;
        tracing::debug!(version = VERSION, code, "agent upgraded");
        let reply = Reply::new(code, &output, "upgrade", UPGRADE_TIMEOUT);
        if code == 0 { Ok(()) } else { Err(HookError::NotUpgraded.with_output(reply.output)) }
    }

    async fn run(
        &self,
        load: &str,
        verb: &'static str,
        timeout: Duration,
        line: &str,
    ) -> Result<(i32, Vec<u8>)> {
        let (generation, seconds) =
            (self.generation.to_string(), timeout.as_secs_f32().to_string());
        let command =
            self.command(&["sh", "-c", load, &self.path(), verb, &generation, &seconds, line]);
        let command = Command { hook: Some(verb), ..command };
        // The agent applies the timeout twice: to the lock, and then to the hook. This outer limit
        // is for a transport that hangs.
        let time_limit = 2 * timeout + Duration::from_secs(30);
        let outcome =
            tokio::time::timeout(time_limit, capture(self.transport, &command, &[])).await;
        Ok(outcome.map_err(|_| InstanceError::NoAnswer(time_limit))??)
    }
}

impl Reply {
    fn new(code: i32, output: &[u8], verb: &'static str, timeout: Duration) -> Self {
        let status = match code {
            0 => Status::Done,
            12 => Status::TimedOut,
            13 => Status::NotRunning,
            _ => Status::Failed,
        };
        tracing::debug!(hook = verb, ?status, "hook ended");
        Self { status, output: last_lines(output), verb, timeout }
    }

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

#[cfg(test)]
mod tests {
    use ancor_compiler::name::Digest;

    use super::*;

    #[test]
    fn every_edit_of_the_scripts_raises_the_version() {
        let digest = Digest::of_parts([SCRIPT]);
        assert_eq!(
            (VERSION, &digest.as_str()[..16]),
            (5, "9cfe5f779ec71cb8"),
            "raise VERSION, and update this pair"
        );
    }
}
