//! Calls to OpenStack's services: the token, the catalog, errors and pages.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use reqwest::{Client, Method, Url};
use serde_json::Value;
use tokio::sync::Mutex;

use super::settings::Settings;
use crate::cloud::{Answer, Backoff, Fault, Outcome, remove, send};
use crate::error::Result;
use crate::http::{client, trusting};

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
    asked_at: Instant,
    life: Duration,
    pub body: Value,
}

impl Service {
    /// Its types in a catalog, the end of its base URL, and the version that is asked of it. Nova takes
    /// tags at boot from 2.52, and Cinder grows an attached volume from 3.42.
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
            client: trusting(builder, settings.get("cacert"))?,
            auth_url: with_end(settings.require("auth_url")?, "/v3"),
            region: region.or(settings.get("region_name")).map(String::from),
            token_request: settings.token_request()?,
            token: Mutex::default(),
            settings,
        })
    }

    /// One that has used under `share` of its life. Work that a cloud goes on with after its answer
    /// fails if the token ends first, so none is used past half of it.
    async fn token_within(&self, share: f64) -> Outcome<Arc<Token>> {
        let mut known = self.token.lock().await;
        if let Some(token) =
            known.clone().filter(|it| it.asked_at.elapsed() < it.life.mul_f64(share))
        {
            return Ok(token);
        }
        let (what, mut backoff) =
            (format!("Keystone gave no token for {}", self.settings.origin), Backoff::new());
        loop {
            let (request, asked_at) =
                (self.client.post(format!("{}/auth/tokens", self.auth_url)), Instant::now());
            let answer = send(request.json(&self.token_request), &what).await;
            match answer.and_then(|answer| Ok((read(&answer, &what)?, answer.headers))) {
                Ok((mut body, headers)) => {
                    let body = body["token"].take();
                    let [issued, expires] = ["issued_at", "expires_at"]
                        .map(|key| body[key].as_str()?.parse::<Timestamp>().ok());
                    // By Keystone's clock alone, since ours may differ.
                    let life = issued
                        .zip(expires)
                        .map(|(issued, expires)| expires.duration_since(issued).unsigned_abs());
                    let text = headers
                        .get("x-subject-token")
                        .and_then(|it| it.to_str().ok())
                        .map(String::from);
                    let (text, life) = text
                        .zip(life)
                        .ok_or_else(|| Fault::Refused(format!("{what}: check its `auth_url`")))?;
                    self.refuse_unclear_region(&body)?;
                    return Ok(known
                        .insert(Arc::new(Token { text, asked_at, life, body }))
                        .clone());
                }
                Err(Fault::Missing(why)) => {
                    return Err(Fault::Refused(format!("{why}. Check its `auth_url`")));
                }
                Err(fault) => backoff.after_call(fault, true).await?,
            }
        }
    }

    /// Each service's first endpoint could be in another region.
    fn refuse_unclear_region(&self, token: &Value) -> Outcome<()> {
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
        Err(Fault::Refused(format!(
            "the cloud has the regions {}, and none is named in {}. Give the site a `region`",
            Vec::from_iter(regions).join(", "),
            self.settings.origin
        )))
    }

    pub async fn token(&self) -> Outcome<Arc<Token>> {
        self.token_within(0.5).await
    }

    pub async fn project(&self) -> Outcome<String> {
        Ok(self.token().await?.body["project"]["id"].as_str().unwrap_or_default().into())
    }

    pub async fn has(&self, service: Service) -> Outcome<bool> {
        Ok(self.base(&*self.token().await?, service).is_some())
    }

    fn base(&self, token: &Token, service: Service) -> Option<String> {
        let (types, end, _) = service.facts();
        let chosen = types.iter().find_map(|it| {
            self.settings.get(&format!("{}_endpoint_override", it.replace('-', "_")))
        });
        let interface = self
            .settings
            .get("interface")
            .or(self.settings.get("endpoint_type"))
            .unwrap_or("public")
            .trim_end_matches("URL");
        let listed = items(&token.body["catalog"])
            .iter()
            .filter(|it| types.iter().any(|kind| it["type"] == *kind));
        let mut endpoints = listed.flat_map(|it| items(&it["endpoints"]));
        let is_here = |it: &Value| {
            self.region
                .as_ref()
                .is_none_or(|region| it["region_id"] == **region || it["region"] == **region)
        };
        let listed = endpoints
            .find(|it| it["interface"] == interface && is_here(it))
            .and_then(|it| it["url"].as_str());
        Some(with_end(chosen.or(listed)?, end))
    }

    /// Only a POST makes anything, so any other call is repeated when its answer is lost. `action`
    /// completes "Nova could not ...".
    pub async fn call(
        &self,
        service: Service,
        method: Method,
        path: &str,
        body: Option<Value>,
        action: &str,
    ) -> Outcome<Value> {
        let (what, mut backoff, mut is_renewed) =
            (format!("{service:?} could not {action}"), Backoff::new(), false);
        let is_long = service == Service::Nova && method == Method::POST;
        loop {
            let token = self.token_within(if is_long { 0.1 } else { 0.5 }).await?;
            let base = self.base(&token, service).ok_or_else(|| {
                Fault::Refused(format!(
                    "{what}: the catalog has none{}",
                    self.region.as_ref().map_or(String::new(), |it| format!(" in the region {it}"))
                ))
            })?;
            let mut request = self.client.request(method.clone(), format!("{base}{path}"));
            request =
                request.header("x-auth-token", &token.text).header("accept", "application/json");
            request = service
                .facts()
                .2
                .into_iter()
                .fold(request, |it, version| it.header("openstack-api-version", version));
            match send(body.iter().fold(request, |it, body| it.json(body)), &what).await {
                Ok(answer) if answer.status == 401 && !std::mem::replace(&mut is_renewed, true) => {
                    _ = self.token_within(0.0).await?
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

    pub async fn post(
        &self,
        service: Service,
        path: &str,
        body: Value,
        action: &str,
    ) -> Outcome<Value> {
        self.call(service, Method::POST, path, Some(body), action).await
    }

    pub async fn put(
        &self,
        service: Service,
        path: &str,
        body: Value,
        action: &str,
    ) -> Outcome<Value> {
        self.call(service, Method::PUT, path, Some(body), action).await
    }

    pub async fn delete(&self, service: Service, path: &str, action: &str) -> Outcome<()> {
        remove(|| self.call(service, Method::DELETE, path, None, action)).await
    }

    /// Every page of `/KIND` or `/KIND/detail`. Only the query of a link is followed, since behind a
    /// proxy its host may be wrong.
    pub async fn list(
        &self,
        service: Service,
        path: &str,
        filters: &[(&str, &str)],
    ) -> Outcome<Vec<Value>> {
        let key = path.trim_start_matches('/').trim_end_matches("/detail").replace('-', "_");
        let action = format!("list {}", key.replace('_', " "));
        let first = Url::parse_with_params("http://cloud/", filters)
            .ok()
            .and_then(|it| it.query().map(String::from))
            .unwrap_or_default();
        let (mut found, mut query, mut restarts) = (Vec::new(), first.clone(), 0);
        loop {
            let page = match self.get(service, &format!("{path}?{query}"), &action).await {
                // The item that ended the last page has been deleted since.
                Err(Fault::Missing(_) | Fault::Refused(_)) if query != first && restarts < 10 => {
                    (found, query, restarts) = (Vec::new(), first.clone(), restarts + 1);
                    continue;
                }
                page => page?,
            };
            let Some(listed) = page[&key].as_array() else {
                return Err(Fault::Refused(format!(
                    "{service:?} could not {action}: its answer has none"
                )));
            };
            found.extend(listed.iter().cloned());
            let link = items(&page[format!("{key}_links")])
                .iter()
                .find(|it| it["rel"] == "next")
                .map_or(&page["next"], |it| &it["href"]);
            match link.as_str().and_then(|it| it.split_once('?')).filter(|it| it.1 != query) {
                Some((_, next)) => query = next.into(),
                None => return Ok(found),
            }
        }
    }
}

pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A field's text, or nothing.
pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn with_end(url: &str, end: &str) -> String {
    format!("{}{end}", url.trim_end_matches('/').trim_end_matches(end))
}

fn read(answer: &Answer, what: &str) -> Outcome<Value> {
    let body = serde_json::from_str::<Value>(&answer.body).unwrap_or_default();
    if answer.status.is_success() {
        return Ok(body);
    }
    // Each service wraps its error in an object of another name.
    let error = body
        .as_object()
        .and_then(|it| it.values().find(|it| it["message"].is_string()))
        .unwrap_or(&body);
    let message = format!(
        "{what}: {}",
        error["message"]
            .as_str()
            .map_or(answer.status.to_string(), |it| it.trim().trim_end_matches('.').into())
    );
    Err(if error["type"] == "OverQuota" { Fault::Refused(message) } else { answer.fault(message) })
}
