//! The transport of a `local` instance, which runs child processes and writes files directly.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use ancor_compiler::bundle::Bundle;
use async_trait::async_trait;
use tokio::io::BufReader;

use super::error::LocalError;
use crate::error::{Error, Result};
use crate::files::write_folder;
use crate::processes::ProcessMark;
use crate::transport::{
    BUFFER_BYTES, Command, Streams, Transport, enlarge_pipe, spawn_piped, with_input,
};

/// Whether every command inherits this environment variable. Any other variable may hold a secret,
/// such as a cloud's key.
pub(super) fn is_always_passed(name: &str) -> bool {
    const NAMES: [&str; 10] =
        ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE"];
    const LOCALE: [&str; 7] =
        ["ALL", "COLLATE", "CTYPE", "MESSAGES", "MONETARY", "NUMERIC", "TIME"];
    NAMES.contains(&name) || name.strip_prefix("LC_").is_some_and(|it| LOCALE.contains(&it))
}

pub(super) fn operator_variables(
    is_passed: impl Fn(&str) -> bool,
) -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os().filter(move |(name, _)| name.to_str().is_some_and(&is_passed))
}

pub(super) struct Shell {
    pub root: String,
    pub mark: ProcessMark,
}

impl Shell {
    fn existing_root(&self) -> Result<&Path> {
        let root = Some(Path::new(&self.root)).filter(|root| root.is_dir());
        root.ok_or_else(|| LocalError::FolderMissing(self.root.clone()).into())
    }
}

#[async_trait]
impl Transport for Shell {
    fn root(&self) -> &str {
        &self.root
    }

    async fn run(&self, command: &Command, streams: Streams<'_>) -> Result<i32> {
        let mut process = tokio::process::Command::new("prlimit");
        process.arg(self.mark.option()).arg("--").args(&command.arguments);
        let is_passed = |name: &str| {
            is_always_passed(name) || command.passed_variables.iter().any(|it| it == name)
        };
        process.env_clear().envs(operator_variables(is_passed));
        // This tells the agent that it must not create or switch to another user.
        process.env("ANCOR_LOCAL", "1");
        process.envs(command.variables.iter().cloned()).current_dir(self.existing_root()?);
        let failed = |cause| Error::io("run a command in", &self.root)(cause);
        let (mut child, input, output, mut errors) = spawn_piped(&mut process).map_err(failed)?;
        if command.has_large_output {
            enlarge_pipe(&output);
        }
        let finished = async {
            let mut output = BufReader::with_capacity(BUFFER_BYTES, output);
            let output = tokio::io::copy_buf(&mut output, streams.output);
            tokio::try_join!(child.wait(), output, tokio::io::copy(&mut errors, streams.errors))
        };
        let (status, ..) = with_input(streams.input, input, finished).await.map_err(failed)?;
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
    }

    async fn upload(&self, files: &Bundle) -> Result<()> {
        write_folder(self.existing_root()?, files)
    }

    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        Ok(std::fs::read(self.existing_root()?.join(path)).ok())
    }
}
