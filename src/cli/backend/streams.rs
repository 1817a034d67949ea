//! Reading an instance's log, running a command on an instance, and the same for jobs.

use ancor_conductor::runtime::access;
use ancor_conductor::{Error, Result};
use ancor_sites::transport::{Output as Writer, Streams};
use futures_util::{StreamExt, stream};
use reqwest::{Method, RequestBuilder, header};
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use super::{Backend, Client};
use crate::api::operations::jobs::{JobArguments, JobLog, JobPath};
use crate::api::{Exec, Output};

impl Backend {
    pub async fn logs(
        &self,
        name: &str,
        instance: &str,
        lines: Option<usize>,
        follow: bool,
        streams: Streams<'_>,
    ) -> Result<i32> {
        match self {
            Self::Local(caller) => {
                let log = access::open_log(&caller.context, name, instance).await?;
                log.print(&caller.context, lines, follow, streams).await
            }
            Self::Remote(client) => {
                let request = client
                    .request(Method::GET, &["instances", instance, "logs"])?
                    .query(&[("environment", name)])
                    .query(&[("lines", lines)])
                    .query(&[("follow", follow)]);
                show_body(client, request, streams.output).await.map(|()| 0)
            }
        }
    }

    pub async fn exec(
        &self,
        name: &str,
        instance: &str,
        exec: &Exec,
        mut input: impl AsyncRead + Send + Unpin + 'static,
        streams: Streams<'_>,
    ) -> Result<i32> {
        match self {
            Self::Local(caller) => {
                let command: Vec<_> = exec.command.iter().map(String::as_str).collect();
                let lifecycle = access::connect(&caller.context, name, instance).await?;
                let Streams { output, errors, .. } = streams;
                let streams = Streams { input: &mut input, output, errors };
                lifecycle.exec(&command, exec.terminal.as_ref(), streams).await
            }
            Self::Remote(client) => {
                let head = serde_json::json!(exec).to_string();
                let body = stream::iter([Ok(head.into())]).chain(ReaderStream::new(input));
                let request = client
                    .post(&["instances", instance, "exec"])?
                    .query(&[("environment", name)])
                    .header(header::CONTENT_TYPE, "application/octet-stream")
                    .body(reqwest::Body::wrap_stream(body));
                show_events(client, request, streams.output, streams.errors).await
            }
        }
    }

    /// Returns the job's exit status.
    pub async fn run_job(
        &self,
        path: &JobPath,
        arguments: &JobArguments,
        output: Writer<'_>,
    ) -> Result<i32> {
        match self {
            Self::Local(caller) => {
                let job = path.open(caller).await?;
                let run = job.start(&arguments.arguments).await?;
                Ok(job.follow(run, output).await?.exit_status())
            }
            Self::Remote(client) => {
                let request = client
                    .post(&["environments", &path.0, "jobs", &path.1, "runs"])?
                    .json(arguments);
                show_events(client, request, output, &mut tokio::io::sink()).await
            }
        }
    }

    pub async fn job_logs(&self, path: &JobPath, log: &JobLog, output: Writer<'_>) -> Result<()> {
        match self {
            Self::Local(caller) => {
                let job = path.open(caller).await?;
                job.print_log(&job.find_run(log.run).await?, log.follow == Some(true), output).await
            }
            Self::Remote(client) => {
                let request = client
                    .request(Method::GET, &["environments", &path.0, "jobs", &path.1, "logs"])?;
                show_body(client, request.query(log), output).await
            }
        }
    }
}

async fn show_body(client: &Client, request: RequestBuilder, output: Writer<'_>) -> Result<()> {
    let mut response = client.send(request).await?;
    while let Some(chunk) = response.chunk().await.map_err(|it| client.lost(&it))? {
        show(output, &chunk).await?;
    }
    Ok(())
}

async fn show_events(
    client: &Client,
    request: RequestBuilder,
    output: Writer<'_>,
    errors: Writer<'_>,
) -> Result<i32> {
    let mut events = client.events(request).await?;
    loop {
        match events.next().await? {
            Output::Stdout { bytes } => show(output, &bytes.0).await?,
            Output::Stderr { bytes } => show(errors, &bytes.0).await?,
            Output::Exit { status } => return Ok(status),
            Output::Error { problem } => return Err(problem.into()),
        }
    }
}

async fn show(output: Writer<'_>, bytes: &[u8]) -> Result<()> {
    let written = output.write_all(bytes).await;
    written.and(output.flush().await).map_err(Error::io("write to", "the output"))
}
