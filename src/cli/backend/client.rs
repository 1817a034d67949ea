//! The HTTP client with which the command line calls a server.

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
use crate::cli::error::CliError;
use crate::cli::options::Global;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A server sends a keep-alive every 15 seconds, so a longer silence means a lost connection.
const READ_TIMEOUT: Duration = Duration::from_secs(45);

pub struct Client {
    http: reqwest::Client,
    base: Url,
}

/// A stream of server-sent events.
pub struct Events(Lines<Pin<Box<dyn AsyncBufRead>>>);

impl Client {
    pub fn new(server: &str, global: &Global) -> Result<Self> {
        let base = Url::parse(server).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.filter(|url| url.password().is_none() && url.username().is_empty());
        let base = base.ok_or(CliError::InvalidServerUrl)?;
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("ancor/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());

        let token = match &global.token_file {
            Some(path) => std::fs::read_to_string(path).map_err(Error::io("read", path))?,
            None => std::env::var("ANCOR_TOKEN").unwrap_or_default(),
        };
        if !token.trim().is_empty() {
            let value = HeaderValue::from_str(&format!("Bearer {}", token.trim()));
            let mut value = value.map_err(|_| CliError::InvalidToken)?;
            value.set_sensitive(true);
            let headers = HeaderMap::from_iter([(header::AUTHORIZATION, value)]);
            builder = builder.default_headers(headers);
        }
        if let Some(path) = &global.ca_file {
            let pem = std::fs::read(path).map_err(Error::io("read", path))?;
            let roots = Certificate::from_pem_bundle(&pem).ok().filter(|roots| !roots.is_empty());
            builder = builder.tls_certs_only(roots.ok_or(CliError::NoCertificate(path.clone()))?);
        } else if base.scheme() == "http" {
            // Skip the system's root certificates, which may be missing and are slow to load.
            builder = builder.tls_certs_only([]);
        }
        let host = base.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|it| it.is_loopback()) {
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|error| CliError::Tls { cause: cause(&error) })?;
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

    pub(super) fn post(&self, path: &[&str]) -> Result<RequestBuilder> {
        self.request(Method::POST, path)
    }

    /// `path` follows `/v1`. Its segments are escaped, so that a name cannot change the route.
    pub fn request(&self, method: Method, path: &[impl AsRef<str>]) -> Result<RequestBuilder> {
        let path = path.iter().map(AsRef::as_ref);
        if let Some(part) = path.clone().find(|part| matches!(*part, "" | "." | "..")) {
            return Err(CliError::InvalidName(part.into()).into());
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
            Err(_) => CliError::NotAncor { url: self.base.clone(), status }.into(),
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
        let (url, cause) = (self.base.clone(), cause(error));
        match cause.contains("certificate") {
            true => CliError::UntrustedServer { url, cause }.into(),
            false => CliError::Unreachable { url, cause }.into(),
        }
    }
}

impl Events {
    /// Every stream ends with a final event, so reaching the end here is an error.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        while let Ok(Ok(Some(line))) = tokio::time::timeout(READ_TIMEOUT, self.0.next_line()).await
        {
            if let Some(data) = line.strip_prefix("data:") {
                return parse_json(data.as_bytes());
            }
        }
        Err(CliError::ConnectionLost.into())
    }
}

fn cause(error: &reqwest::Error) -> String {
    let innermost = std::iter::successors(error.source(), |&it| it.source()).last();
    innermost.map_or(error.to_string(), ToString::to_string)
}
