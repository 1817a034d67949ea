//! Sends requests to OpenStack's services, and handles tokens, endpoints, errors and paging.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use reqwest::header::HeaderMap;
use reqwest::{Client, Method};
use serde_json::Value;
use tokio::sync::Mutex;

use super::OpenStackError;
use super::settings::Settings;
use crate::cloud::json::{items, parsed, text};
use crate::cloud::{Backoff, Fault, Outcome, Response, remove, send};
use crate::error::Result;
use crate::http::{build_with_ca, client};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Service {
    Nova,
    Neutron,
    Glance,
    Cinder,
}

pub(super) struct Session {
    client: Client,
    settings: Settings,
    pub auth_url: String,
    region: Option<String>,
    token_request: Value,
    token: Mutex<Option<Arc<Token>>>,
}

pub(super) struct Token {
    text: String,
    requested_at: Instant,
    lifetime: Duration,
    pub body: Value,
}

impl Token {
    fn read(body: Value, headers: &HeaderMap, requested_at: Instant) -> Option<Self> {
        // Take both times from Keystone, because this machine's clock may differ.
        let time = |key: &str| parsed::<Timestamp>(&body[key]);
        let lifetime = time("expires_at")?.duration_since(time("issued_at")?).unsigned_abs();
        let text = headers.get("x-subject-token")?.to_str().ok()?.into();
        Some(Self { text, requested_at, lifetime, body })
    }
}

impl Service {
    /// Returns the service's catalog types, the suffix of its base URL, and its microversion. Nova
    /// accepts tags at boot from 2.52, and Cinder grows attached volumes from 3.42.
    fn facts(self) -> (&'static [&'static str], &'static str, Option<&'static str>) {
        match self {
            Self::Nova => (&["compute"], "", Some("compute 2.52")),
            Self::Neutron => (&["network"], "/v2.0", None),
            Self::Glance => (&["image"], "/v2", None),
            Self::Cinder => (&["block-storage", "volumev3"], "", Some("volume 3.42")),
        }
    }
}

impl Session {
    pub fn new(cloud: Option<&str>, region: Option<&str>) -> Result<Self> {
        let settings = Settings::find(cloud)?;
        let is =
            |key, word: &str| settings.get(key).is_some_and(|it| it.eq_ignore_ascii_case(word));
        let builder = client()
            .tls_danger_accept_invalid_certs(is("verify", "false") || is("insecure", "true"));
        Ok(Self {
            client: build_with_ca(builder, settings.get("cacert"))?,
            auth_url: with_suffix(settings.require("auth_url")?, "/v3"),
            region: region.or(settings.get("region_name")).map(String::from),
            token_request: settings.token_request()?,
            token: Mutex::default(),
            settings,
        })
    }

    /// Returns a token that has used less than `share` of its lifetime. Work that the cloud
    /// continues after answering fails if the token expires, so `share` is at most a half.
    async fn token_within(&self, share: f64) -> Outcome<Arc<Token>> {
        let mut known = self.token.lock().await;
        let is_fresh = |it: &Arc<Token>| it.requested_at.elapsed() < it.lifetime.mul_f64(share);
        if let Some(token) = known.clone().filter(is_fresh) {
            return Ok(token);
        }
        let origin = &self.settings.origin;
        let (what, mut backoff) = (format!("Keystone gave no token for {origin}"), Backoff::new());
        loop {
            let request = self.client.post(format!("{}/auth/tokens", self.auth_url));
            let requested_at = Instant::now();
            let answer = send(request.json(&self.token_request), &what).await;
            match answer.and_then(|answer| Ok((read(&answer, &what)?, answer.headers))) {
                Ok((mut body, headers)) => {
                    let token = Token::read(body["token"].take(), &headers, requested_at);
                    let token = token.ok_or(OpenStackError::NoToken { origin: origin.clone() })?;
                    self.check_region(&token.body)?;
                    return Ok(known.insert(Arc::new(token)).clone());
                }
                Err(Fault::Missing(why)) => {
                    return Err(OpenStackError::KeystoneNotFound(why).into());
                }
                Err(fault) => backoff.after_call(fault, true).await?,
            }
        }
    }

    /// Without a chosen region, the services' first endpoints could be in different regions.
    fn check_region(&self, token: &Value) -> Outcome<()> {
        let services = items(&token["catalog"]).iter().filter(|service| {
            let all = [Service::Nova, Service::Neutron, Service::Glance, Service::Cinder];
            all.iter().flat_map(|it| it.facts().0).any(|kind| service["type"] == *kind)
        });
        let endpoints = services.flat_map(|it| items(&it["endpoints"]));
        let regions: BTreeSet<_> =
            endpoints.filter_map(|it| it["region_id"].as_str().or(it["region"].as_str())).collect();
        if self.region.is_some() || regions.len() < 2 {
            return Ok(());
        }
        let regions = regions.into_iter().map(String::from).collect();
        Err(OpenStackError::AmbiguousRegion { regions, origin: self.settings.origin.clone() }
            .into())
    }

    pub async fn token(&self) -> Outcome<Arc<Token>> {
        self.token_within(0.5).await
    }

    pub async fn project(&self) -> Outcome<String> {
        Ok(text(&self.token().await?.body["project"]["id"]))
    }

    pub async fn has(&self, service: Service) -> Outcome<bool> {
        Ok(self.base(&*self.token().await?, service).is_some())
    }

    fn base(&self, token: &Token, service: Service) -> Option<String> {
        let (types, end, _) = service.facts();
        let chosen = types.iter().find_map(|it| {
            self.settings.get(&format!("{}_endpoint_override", it.replace('-', "_")))
        });
        let interface = self.settings.get("interface").or(self.settings.get("endpoint_type"));
        let interface = interface.unwrap_or("public").trim_end_matches("URL");
        let has_type = |it: &&Value| types.iter().any(|kind| it["type"] == *kind);
        let services = items(&token.body["catalog"]).iter().filter(has_type);
        let mut endpoints = services.flat_map(|it| items(&it["endpoints"]));
        let is_here = |it: &Value| match &self.region {
            Some(region) => it["region_id"] == *region || it["region"] == *region,
            None => true,
        };
        let endpoint = endpoints.find(|it| it["interface"] == interface && is_here(it));
        let listed = endpoint.and_then(|it| it["url"].as_str());
        Some(with_suffix(chosen.or(listed)?, end))
    }

    /// Only a POST creates anything, so any other request is retried if its answer is lost.
    /// `action` completes "Nova could not ...".
    pub async fn call(
        &self,
        service: Service,
        method: Method,
        path: &str,
        body: Option<Value>,
        action: &str,
    ) -> Outcome<Value> {
        let what = format!("{service:?} could not {action}");
        let (mut backoff, mut is_renewed) = (Backoff::new(), false);
        let is_long = service == Service::Nova && method == Method::POST;
        loop {
            let token = self.token_within(if is_long { 0.1 } else { 0.5 }).await?;
            let Some(base) = self.base(&token, service) else {
                let (action, region) = (action.into(), self.region.clone());
                return Err(OpenStackError::NoEndpoint { service, action, region }.into());
            };
            let mut request = self.client.request(method.clone(), format!("{base}{path}"));
            request =
                request.header("x-auth-token", &token.text).header("accept", "application/json");
            if let (.., Some(version)) = service.facts() {
                request = request.header("openstack-api-version", version);
            }
            if let Some(body) = &body {
                request = request.json(body);
            }
            match send(request, &what).await {
                Ok(answer) if answer.status == 401 && !std::mem::replace(&mut is_renewed, true) => {
                    tracing::debug!(?service, action, "retrying a call with a new token");
                    self.token_within(0.0).await?;
                }
                answer => match answer.and_then(|answer| read(&answer, &what)) {
                    Ok(body) => return Ok(body),
                    Err(fault) => backoff.after_call(fault, method != Method::POST).await?,
                },
            }
        }
    }

    pub async fn get(&self, service: Service, path: &str, action: &str) -> Outcome<Value> {
        self.call(service, Method::GET, path, None, action).await
    }

    pub async fn post(&self, to: Service, path: &str, body: Value, action: &str) -> Outcome<Value> {
        self.call(to, Method::POST, path, Some(body), action).await
    }

    pub async fn put(&self, to: Service, path: &str, body: Value, action: &str) -> Outcome<Value> {
        self.call(to, Method::PUT, path, Some(body), action).await
    }

    pub async fn delete(&self, service: Service, path: &str, action: &str) -> Outcome<()> {
        remove(|| self.call(service, Method::DELETE, path, None, action)).await
    }

    /// Returns the items on every page of `/KIND` or `/KIND/detail`. Only the query of a link to
    /// the next page is used, because behind a proxy the link's host may be wrong.
    pub async fn list(&self, of: Service, path: &str, by: &[(&str, &str)]) -> Outcome<Vec<Value>> {
        let key = path.trim_start_matches('/').trim_end_matches("/detail").replace('-', "_");
        let action = format!("list {}", key.replace('_', " "));
        let first = form_urlencoded::Serializer::new(String::new()).extend_pairs(by).finish();
        let (mut found, mut query, mut restarts) = (Vec::new(), first.clone(), 0);
        loop {
            let page = match self.get(of, &format!("{path}?{query}"), &action).await {
                // The item that ended the last page has been deleted since.
                Err(fault) if fault.is_final() && query != first && restarts < 10 => {
                    (found, query, restarts) = (Vec::new(), first.clone(), restarts + 1);
                    continue;
                }
                page => page?,
            };
            let Some(listed) = page[&key].as_array() else {
                return Err(OpenStackError::NoList { service: of, action }.into());
            };
            found.extend(listed.iter().cloned());
            let links = items(&page[format!("{key}_links")]);
            let next = links.iter().find(|it| it["rel"] == "next");
            let link = next.map_or(&page["next"], |it| &it["href"]);
            match link.as_str().and_then(|it| it.split_once('?')).filter(|it| it.1 != query) {
                Some((_, next)) => query = next.into(),
                None => return Ok(found),
            }
        }
    }
}

fn with_suffix(url: &str, end: &str) -> String {
    format!("{}{end}", url.trim_end_matches('/').trim_end_matches(end))
}

fn read(answer: &Response, what: &str) -> Outcome<Value> {
    let body = serde_json::from_str::<Value>(&answer.body).unwrap_or_default();
    if answer.status.is_success() {
        return Ok(body);
    }
    // Each service wraps its error in an object of another name.
    let wrapped = body.as_object().and_then(|it| it.values().find(|it| it["message"].is_string()));
    let error = wrapped.unwrap_or(&body);
    let message = match error["message"].as_str() {
        Some(message) => format!("{what}: {}", message.trim().trim_end_matches('.')),
        None => format!("{what}: {}", answer.status),
    };
    Err(if error["type"] == "OverQuota" { Fault::Refused(message) } else { answer.fault(message) })
}
