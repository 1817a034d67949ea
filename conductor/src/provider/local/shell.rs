//! The transport to a `local` instance: child processes and plain files.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;

use ancor_compiler::bundle::Bundle;
use async_trait::async_trait;

use super::processes::Mark;
use crate::files::write_folder;
use crate::transport::{Command, Streams, Transport, feeding};
use crate::{Error, Result};

pub(super) struct Shell {
    pub root: String,
    pub mark: Mark,
}

impl Shell {
    fn existing_root(&self) -> Result<&Path> {
        let root = Some(Path::new(&self.root)).filter(|root| root.is_dir());
        root.ok_or_else(|| Error::Gone(format!("its folder {} is missing", self.root)))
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
        // The user's own `ANCOR_` variables are for the command line, and can hold a token.
        let names = std::env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"ANCOR_")) {
            process.env_remove(name);
        }
        // In a group of its own, a hook does not get the Ctrl-C that is meant for `ancor`.
        let mut child = process
            .envs(command.variables.iter().map(|(name, value)| (name, value)))
            .current_dir(self.existing_root()?)
            .process_group(0)
            .kill_on_drop(true)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(Error::io("run a command in", &self.root))?;
        let (Some(input), Some(mut output), Some(mut errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Error::Site("a command has no pipes".into()));
        };
        let finished = async {
            let output = tokio::io::copy(&mut output, streams.output);
            tokio::try_join!(child.wait(), output, tokio::io::copy(&mut errors, streams.errors))
        };
        let (status, ..) = feeding(streams.input, input, finished)
            .await
            .map_err(Error::io("run a command in", &self.root))?;
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
    }

    async fn upload(&self, files: &Bundle) -> Result<()> {
        write_folder(self.existing_root()?, files)
    }
}
