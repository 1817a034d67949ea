//! Reading an instance's log, and running a command on an instance.

use ancor_conductor::runtime::access;
use ancor_conductor::{Error, Result};
use ancor_sites::transport::Streams;
use futures_util::{StreamExt, stream};
use reqwest::{Method, header};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use super::Backend;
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
                let mut response = client.send(request).await?;
                while let Some(chunk) = response.chunk().await.map_err(|it| client.lost(&it))? {
                    show(streams.output, &chunk).await?;
                }
                Ok(0)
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
                let mut events = client.events(request).await?;
                loop {
                    match events.next().await? {
                        Output::Stdout { bytes } => show(streams.output, &bytes.0).await?,
                        Output::Stderr { bytes } => show(streams.errors, &bytes.0).await?,
                        Output::Exit { status } => return Ok(status),
                        Output::Error { problem } => return Err(problem.into()),
                    }
                }
            }
        }
    }
}

async fn show(output: &mut (dyn AsyncWrite + Send + Unpin), bytes: &[u8]) -> Result<()> {
    let written = output.write_all(bytes).await;
    written.and(output.flush().await).map_err(Error::io("write to", "the output"))
}
