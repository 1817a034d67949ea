//! HTTP to a server.

use std::error::Error as _;
use std::net::IpAddr;
use std::pin::Pin;
use std::time::Duration;

use ancor_conductor::{Error, Result};
use futures_util::TryStreamExt;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{Certificate, Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, Lines};
use tokio_util::io::StreamReader;

use crate::api::{Input, Operation, Outgoing, Problem, Reply, ValueOf, parse_json};
use crate::cli::options::Global;

const CONNECTING: Duration = Duration::from_secs(10);
/// A stream says something every 15 s.
const SILENCE: Duration = Duration::from_secs(45);

pub struct Client {
    http: reqwest::Client,
    base: Url,
}

/// The data of server-sent events.
pub(super) struct Events(Lines<Pin<Box<dyn AsyncBufRead>>>);

impl Client {
    pub fn new(server: &str, global: &Global) -> Result<Self> {
        let base = Url::parse(server).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.filter(|url| url.password().is_none() && url.username().is_empty()).ok_or_else(|| {
            Error::Malformed("write the server like https://ancor.example.org:3000, and put the token in ANCOR_TOKEN".into())
        })?;
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("ancor/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECTING)
            .redirect(reqwest::redirect::Policy::none());

        let token = match &global.token_file {
            Some(path) => std::fs::read_to_string(path).map_err(Error::io("read", path))?,
            None => std::env::var("ANCOR_TOKEN").unwrap_or_default(),
        };
        if !token.trim().is_empty() {
            let value = HeaderValue::from_str(&format!("Bearer {}", token.trim()));
            let mut value =
                value.map_err(|_| Error::Malformed("the token must be one line of text".into()))?;
            value.set_sensitive(true);
            builder =
                builder.default_headers(HeaderMap::from_iter([(header::AUTHORIZATION, value)]));
        }
        if let Some(path) = &global.ca_file {
            let roots = Certificate::from_pem_bundle(
                &std::fs::read(path).map_err(Error::io("read", path))?,
            );
            let roots = roots.ok().filter(|roots| !roots.is_empty());
            let roots = roots.ok_or_else(|| {
                Error::Malformed(format!("{} holds no certificate in PEM", path.display()).into())
            })?;
            builder = builder.tls_certs_only(roots);
        } else if base.scheme() == "http" {
            // The system's own need not exist, and take time to read.
            builder = builder.tls_certs_only([]);
        }
        let host = base.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|it| it.is_loopback()) {
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|error| {
            Error::Refused(format!("cannot set up TLS: {}", cause(&error)).into())
        })?;
        Ok(Self { http, base })
    }

    pub(super) async fn call<O: Operation>(&self, input: O::Input) -> Result<ValueOf<O>> {
        let mut outgoing = Outgoing::default();
        input.write(&mut outgoing);
        let Outgoing { mut parameters, body } = outgoing;
        let (method, route) = O::method_and_path();
        let path = route.trim_start_matches("/v1/").split('/').map(|part| {
            let value =
                part.strip_prefix('{').and_then(|it| parameters.remove(it.trim_end_matches('}')));
            value.as_ref().and_then(Value::as_str).unwrap_or(part).to_owned()
        });
        let path: Vec<_> = path.collect();
        parameters.retain(|_, value| !value.is_null());
        let mut request = self.request(method, &path)?.query(&parameters);
        if let Some((media_type, content)) = body {
            request = request.header(header::CONTENT_TYPE, media_type).body(content);
        }
        O::Reply::parse(&self.bytes(request).await?)
    }

    pub(super) fn get(&self, path: &[&str]) -> Result<RequestBuilder> {
        self.request(Method::GET, path)
    }

    /// `path` follows `/v1`. Each part of it stays one part, whatever it holds.
    pub(super) fn request(
        &self,
        method: Method,
        path: &[impl AsRef<str>],
    ) -> Result<RequestBuilder> {
        let path = path.iter().map(AsRef::as_ref);
        if let Some(part) = path.clone().find(|part| matches!(*part, "" | "." | "..")) {
            return Err(Error::Malformed(format!("`{part}` cannot be a name").into()));
        }
        let mut url = self.base.clone();
        let has_version = url.path().trim_end_matches('/').ends_with("/v1");
        if let Ok(mut parts) = url.path_segments_mut() {
            parts.pop_if_empty().extend((!has_version).then_some("v1")).extend(path);
        }
        Ok(self.http.request(method, url))
    }

    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.lost(&error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(match response.json::<Problem>().await {
            Ok(problem) => problem.into(),
            Err(_) => Error::Refused(
                format!("{} answered {status}, and not as ancor would. Check the URL", self.base)
                    .into(),
            ),
        })
    }

    pub(super) async fn bytes(&self, request: RequestBuilder) -> Result<Vec<u8>> {
        Ok(self.send(request).await?.bytes().await.map_err(|error| self.lost(&error))?.into())
    }

    pub(super) async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        parse_json(&self.bytes(request).await?)
    }

    pub(super) async fn events(&self, request: RequestBuilder) -> Result<Events> {
        let response = self.send(request.header(header::ACCEPT, "text/event-stream")).await?;
        let reader: Pin<Box<dyn AsyncBufRead>> =
            Box::pin(StreamReader::new(response.bytes_stream().map_err(std::io::Error::other)));
        Ok(Events(reader.lines()))
    }

    pub(super) fn lost(&self, error: &reqwest::Error) -> Error {
        let cause = cause(error);
        let fix = match cause.contains("certificate") {
            true => "If its CA is your own, name that with --ca-file",
            false => "Check the URL and its scheme, and that `ancor serve` runs there",
        };
        Error::Refused(format!("no answer from {}: {cause}. {fix}", self.base).into())
    }
}

impl Events {
    /// Every stream has a last event, so its end is an error.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        while let Ok(Ok(Some(line))) = tokio::time::timeout(SILENCE, self.0.next_line()).await {
            if let Some(data) = line.strip_prefix("data:") {
                return parse_json(data.as_bytes());
            }
        }
        Err(Error::Refused("the connection to the server was lost".into()))
    }
}

fn cause(error: &reqwest::Error) -> String {
    std::iter::successors(error.source(), |&it| it.source())
        .last()
        .map_or(error.to_string(), ToString::to_string)
}
