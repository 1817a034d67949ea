//! Runs commands in a container and copies files to it, through Docker's exec and archive calls.

use std::time::Duration;

use ancor_compiler::bundle::Bundle;
use async_trait::async_trait;
use bollard::container::LogOutput;
use bollard::errors::Error as EngineError;
use bollard::exec::StartExecResults;
use bollard::models::ExecConfig;
use bollard::query_parameters::UploadToContainerOptions;
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;

use super::error::{DockerError, failed, http_status};
use crate::error::{Error, Result};
use crate::files::to_tar;
use crate::transport::{Command, Streams, Transport, command_failed, with_input};

pub(super) const ROOT: &str = "/var/lib/ancor";

pub(super) struct Exec {
    pub engine: bollard::Docker,
    pub container: String,
}

impl Exec {
    /// Runs one of ancor's own scripts, with all of the container's capabilities.
    pub async fn run_script(&self, action: &'static str, script: &str, input: &str) -> Result<()> {
        let (mut output, mut errors) = (tokio::io::sink(), Vec::new());
        let streams =
            Streams { input: &mut input.as_bytes(), output: &mut output, errors: &mut errors };
        match self.exec(Command::new(&["timeout", "60", "sh", "-c", script]), streams).await? {
            0 => Ok(()),
            _ => Err(command_failed(DockerError::Script { action }, &errors)),
        }
    }

    async fn exec(&self, command: Command, streams: Streams<'_>) -> Result<i32> {
        let variables = command.variables.iter().map(|(name, value)| format!("{name}={value}"));
        let config = ExecConfig {
            cmd: Some(command.arguments),
            env: Some(variables.collect()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let classify = |error| self.classify(error);
        let id = self.engine.create_exec(&self.container, config).await.map_err(classify)?.id;
        let started = self.engine.start_exec(&id, None).await.map_err(classify)?;
        if let StartExecResults::Attached { mut output, input } = started {
            let finished = async {
                while let Some(chunk) = output.next().await {
                    let chunk = chunk.map_err(failed("read a command's output"))?;
                    let sink = match chunk {
                        LogOutput::StdErr { .. } => &mut *streams.errors,
                        _ => &mut *streams.output,
                    };
                    let written =
                        async { sink.write_all(chunk.as_ref()).await.and(sink.flush().await) };
                    written.await.map_err(Error::io("pass on the output of", &self.container))?;
                }
                Ok::<_, Error>(())
            };
            with_input(streams.input, input, finished).await?;
        }
        // The status can lag behind the end of the output.
        loop {
            let state = self.engine.inspect_exec(&id).await.map_err(classify)?;
            if state.running != Some(true) {
                return Ok(state.exit_code.unwrap_or(1) as i32);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Writes files below the container's root folder.
    pub async fn unpack(&self, files: &Bundle) -> Result<()> {
        let archive = to_tar(files).map_err(Error::io("pack files for", &self.container))?;
        let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
        let body = bollard::body_full(archive.into());
        let upload = self.engine.upload_to_container(&self.container, Some(options), body);
        upload.await.map_err(|error| self.classify(error))
    }

    pub fn classify(&self, error: EngineError) -> Error {
        match http_status(&error) {
            Some(404) => DockerError::NoContainer(self.container.clone()).into(),
            // A paused container also returns 409, but its service still exists.
            Some(409) if !error.to_string().contains("paused") => {
                DockerError::ContainerStopped(self.container.clone()).into()
            }
            _ => failed("reach the container")(error),
        }
    }
}

#[async_trait]
impl Transport for Exec {
    fn root(&self) -> &str {
        ROOT
    }

    async fn run(&self, command: &Command, streams: Streams<'_>) -> Result<i32> {
        self.exec(unprivileged(command), streams).await
    }

    async fn upload(&self, files: &Bundle) -> Result<()> {
        self.unpack(&files.inside(&ROOT[1..])).await
    }

    async fn enable_start_at_boot(&self) -> Result<()> {
        self.upgrade_boot().await
    }
}

/// Wraps a command so that it can neither change the firewall, forge an address, nor mount.
fn unprivileged(command: &Command) -> Command {
    let dropped = "-net_admin,-net_raw,-sys_admin";
    let mut unprivileged = command.clone();
    let prefix = ["setpriv", "--bounding-set", dropped, "--inh-caps", dropped];
    unprivileged.arguments.splice(0..0, prefix.map(String::from));
    unprivileged
}
