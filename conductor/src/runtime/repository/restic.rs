//! Runs restic on this machine. No instance gets the repository's address, password or credentials.

use std::io::{ErrorKind, Seek, Write};
use std::process::{Output as Finished, Stdio};

use ancor_sites::transport::enlarge_pipe;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::error::RepositoryError;
use crate::config::BackupConfig;
use crate::{Error, Result};

/// The operator's own variables for restic would name another repository or password.
const IGNORED_VARIABLES: [&str; 6] = [
    "RESTIC_REPOSITORY_FILE",
    "RESTIC_PASSWORD",
    "RESTIC_PASSWORD_FILE",
    "RESTIC_PASSWORD_COMMAND",
    "RESTIC_KEY_HINT",
    "ANCOR_SECRET_KEY",
];

#[derive(Clone)]
pub(super) struct Restic {
    pub config: BackupConfig,
    /// `None` if the configuration has a `password_file`.
    pub password: Option<String>,
    /// Where the password comes from, for errors.
    pub origin: String,
}

#[derive(Deserialize)]
pub(super) struct Snapshot {
    pub id: String,
    #[serde(default)]
    pub tags: Vec<String>,
}

/// The last line that `restic backup` prints.
#[derive(Deserialize)]
pub(super) struct Saved {
    pub snapshot_id: String,
    pub total_bytes_processed: u64,
}

/// Why a call has failed, as far as the caller can do something about it.
#[derive(PartialEq)]
pub(super) enum Obstacle {
    NoRepository,
    WrongPassword,
    Locked,
    Other,
}

pub(super) struct Failure {
    pub obstacle: Obstacle,
    pub error: Error,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl Restic {
    /// A cache would hide damage to the repository. In its own process group, restic survives Ctrl-C.
    fn spawn(&self, arguments: &[&str], input: Stdio) -> Result<Child> {
        let mut command = Command::new("restic");
        IGNORED_VARIABLES.iter().for_each(|it| _ = command.env_remove(it));
        command.envs(&self.config.env).env("RESTIC_REPOSITORY", &self.config.repository);
        command.envs(self.password.iter().map(|it| ("RESTIC_PASSWORD", it)));
        command.envs(self.config.password_file.iter().map(|it| ("RESTIC_PASSWORD_FILE", it)));
        command.args(["--no-cache", "--quiet"]).args(arguments);
        command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.process_group(0).kill_on_drop(true).spawn().map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => RepositoryError::NoRestic.into(),
            _ => Error::io("run", "restic")(cause),
        })
    }

    /// Returns what restic has printed. `action` completes "restic could not".
    pub async fn run(
        &self,
        action: &'static str,
        arguments: &[&str],
        input: &[u8],
    ) -> Result<Vec<u8>, Failure> {
        let other = |error| Failure { obstacle: Obstacle::Other, error };
        // Unlike a pipe, a file is complete even if this process dies.
        let file = tempfile::tempfile()
            .and_then(|mut it| it.write_all(input).and(it.rewind()).and(Ok(it)));
        let file = file.map_err(Error::io("write to", std::env::temp_dir())).map_err(other)?;
        let finished = self.spawn(arguments, file.into()).map_err(other)?.wait_with_output().await;
        self.judge(action, finished.map_err(Error::io("run", "restic")).map_err(other)?)
    }

    /// Like [`Self::run`], but first removes the locks of processes that have died, if any is in the way.
    pub async fn run_locking(
        &self,
        action: &'static str,
        arguments: &[&str],
    ) -> Result<Vec<u8>, Failure> {
        match self.run(action, arguments, &[]).await {
            Err(Failure { obstacle: Obstacle::Locked, .. }) => {
                self.run("remove stale locks", &["unlock"], &[]).await?;
                self.run(action, arguments, &[]).await
            }
            outcome => outcome,
        }
    }

    /// Runs restic with what `write` writes as its input. If `write` fails, restic is killed before it
    /// sees the end of that input.
    pub async fn feed(
        &self,
        action: &'static str,
        arguments: &[&str],
        write: impl AsyncFnOnce(&mut ChildStdin) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let mut child = self.spawn(arguments, Stdio::piped())?;
        let (Some(mut input), Some(mut errors)) = (child.stdin.take(), child.stderr.take()) else {
            unreachable!("both streams are piped")
        };
        enlarge_pipe(&input);
        let mut stderr = Vec::new();
        let finish = async {
            let written = write(&mut input).await;
            // If restic has failed, then that is why the write failed.
            let is_cause = |error: &Error| matches!(error, Error::Io { cause, .. } if cause.kind() == ErrorKind::BrokenPipe);
            match written {
                Err(error) if !is_cause(&error) => {
                    let _ = child.kill().await;
                    Err(error)
                }
                written => {
                    drop(input);
                    let finished =
                        child.wait_with_output().await.map_err(Error::io("run", "restic"))?;
                    Ok((written, finished))
                }
            }
        };
        let (finished, _) = tokio::join!(finish, errors.read_to_end(&mut stderr));
        let (written, finished) = finished?;
        let printed = self.judge(action, Finished { stderr, ..finished })?;
        written.map(|()| printed)
    }

    /// Runs restic and lets `read` consume its output. Restic's failure comes first, since it would cut
    /// that output short.
    pub async fn drain(
        &self,
        action: &'static str,
        arguments: &[&str],
        read: impl AsyncFnOnce(&mut ChildStdout) -> Result<()>,
    ) -> Result<()> {
        let mut child = self.spawn(arguments, Stdio::null())?;
        let Some(mut output) = child.stdout.take() else { unreachable!("the output is piped") };
        let reading = async move { read(&mut output).await };
        let (outcome, finished) = tokio::join!(reading, child.wait_with_output());
        let finished = finished.map_err(Error::io("run", "restic"))?;
        let has_lost_reader = outcome.is_err()
            && (finished.status.code().is_none()
                || String::from_utf8_lossy(&finished.stderr).contains("broken pipe"));
        if !has_lost_reader {
            self.judge(action, finished)?;
        }
        outcome
    }

    /// Restic 0.14 has one exit status for all errors, so this goes by its messages.
    fn judge(&self, action: &'static str, finished: Finished) -> Result<Vec<u8>, Failure> {
        if finished.status.success() {
            return Ok(finished.stdout);
        }
        let location = self.config.location();
        let text =
            String::from_utf8_lossy(&finished.stderr).replace(&self.config.repository, &location);
        let has = |words: &str| text.contains(words);
        let is_absent = ["no such file", "does not exist", "not found"].into_iter().any(has);
        let (obstacle, error) = if has("wrong password") {
            (
                Obstacle::WrongPassword,
                RepositoryError::WrongPassword { origin: self.origin.clone(), location },
            )
        } else if has("unable to open config file") && is_absent {
            (Obstacle::NoRepository, RepositoryError::Missing(location))
        } else {
            let obstacle = if has("already locked") { Obstacle::Locked } else { Obstacle::Other };
            let message = summary(&text).unwrap_or(finished.status.to_string());
            (obstacle, RepositoryError::Failed { action, location, message })
        };
        Err(Failure { obstacle, error: error.into() })
    }

    pub fn parse<T: serde::de::DeserializeOwned>(
        &self,
        action: &'static str,
        printed: &[u8],
    ) -> Result<T> {
        let last = printed.trim_ascii().rsplit(|it| *it == b'\n').next().unwrap_or_default();
        serde_json::from_slice(last).map_err(|cause| {
            let message = format!("its output is not what ancor expects: {cause}");
            RepositoryError::Failed { action, location: self.config.location(), message }.into()
        })
    }
}

/// The last messages of restic, without its stack traces and its notes on retries.
fn summary(text: &str) -> Option<String> {
    let is_message =
        |it: &&str| it.contains(' ') && !it.starts_with('\t') && !it.contains("retrying after");
    let message = |line: &str| match serde_json::from_str::<serde_json::Value>(line) {
        Ok(json) => json["message"]
            .as_str()
            .or(json["error"]["message"].as_str())
            .unwrap_or(line)
            .to_owned(),
        Err(_) => line.to_owned(),
    };
    let lines = Vec::from_iter(text.lines().filter(is_message).map(message));
    Some(lines[lines.len().saturating_sub(3)..].join("; ").replace('\n', "; "))
        .filter(|it| !it.is_empty())
}
