//! Signed calls to EC2, whose XML is read as JSON, and to Service Quotas.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::{Client, Url};
use roxmltree::{Document, Node};
use serde_json::{Value, json};

use super::credentials::{Profile, variable};
use crate::cloud::{Answer, Backoff, Fault, Outcome, send};
use crate::error::{Error, Result};
use crate::http::{client, trusting};
use crate::settings::{CloudSite, Ec2Site};

/// These make something each time that they are sent.
const MAKING: [&str; 10] = [
    "CreateNatGateway",
    "CreateRouteTable",
    "CreatePlacementGroup",
    "RunInstances",
    "CreateVpc",
    "CreateSubnet",
    "CreateInternetGateway",
    "CreateSecurityGroup",
    "CreateVolume",
    "AllocateAddress",
];

/// How long AWS advises to allow for something new to be known everywhere. "Not found" is tried again for that
/// long if it is about something that this process has made.
pub(super) const LAG: Duration = Duration::from_secs(300);
/// How often any other "not found" is tried again, since a process that has died may just have made the thing.
const MOST_LAGS: u32 = 6;

pub(super) struct Api {
    client: Client,
    profile: Profile,
    pub region: String,
    pub endpoint: String,
    /// `None` where only EC2 has an endpoint of its own, which is then not AWS.
    quota_endpoint: Option<String>,
    /// The answers to the calls that have lately made something.
    made: Mutex<Vec<(Instant, String)>>,
}

/// An action, and its parameters with lists and objects as in JSON.
#[derive(Clone)]
pub(super) struct Call(pub &'static str, pub Value);

impl Api {
    pub fn new(options: &CloudSite, own: &Ec2Site) -> Result<Self> {
        let profile = Profile::find(own.profile.as_deref())?;
        let region = options
            .region
            .clone()
            .or(variable("AWS_REGION"))
            .or(variable("AWS_DEFAULT_REGION"))
            .or(profile.get("region"));
        let region = region.filter(|it| it.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'));
        let region = region.ok_or_else(|| {
            Error::Site("an `ec2` site needs a `region`, such as eu-west-1".into())
        })?;
        let usual = |service| {
            format!(
                "https://{service}.{region}.amazonaws.com{}",
                if region.starts_with("cn-") { ".cn" } else { "" }
            )
        };
        let for_all = variable("AWS_ENDPOINT_URL").or(profile.get("endpoint_url"));
        let for_ec2 = own.endpoint.clone().or(variable("AWS_ENDPOINT_URL_EC2"));
        let for_quotas = variable("AWS_ENDPOINT_URL_SERVICE_QUOTAS").or(for_all.clone());
        Ok(Self {
            client: trusting(
                client(),
                variable("AWS_CA_BUNDLE").or(profile.get("ca_bundle")).as_deref(),
            )?,
            quota_endpoint: for_quotas
                .or_else(|| for_ec2.is_none().then(|| usual("servicequotas"))),
            endpoint: for_ec2.or(for_all).unwrap_or_else(|| usual("ec2")),
            region,
            profile,
            made: Mutex::default(),
        })
    }

    async fn post(
        &self,
        (service, url): (&str, &str),
        headers: &[(&str, &str)],
        body: &str,
        what: &str,
    ) -> Outcome<Answer> {
        let unsigned = |error: &dyn std::error::Error| {
            Fault::Refused(format!("{what}: cannot sign a request to {url}: {error}"))
        };
        let url = Url::parse(url).map_err(|error| unsigned(&error))?;
        let identity = self.profile.credentials().await?.into();
        let params =
            SigningParams::builder().identity(&identity).region(&self.region).name(service);
        let params = params
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()
            .map_err(|error| unsigned(&error))?;
        let signable = SignableRequest::new(
            "POST",
            url.as_str(),
            headers.iter().copied(),
            SignableBody::Bytes(body.as_bytes()),
        );
        let signed =
            signable.and_then(|it| sign(it, &params.into())).map_err(|error| unsigned(&error))?;
        let request = self.client.post(url.clone()).body(body.to_owned());
        let request = headers
            .iter()
            .copied()
            .chain(signed.output().headers())
            .fold(request, |it, (name, value)| it.header(name, value));
        send(request, what).await
    }

    pub async fn call(&self, Call(action, parameters): Call) -> Outcome<Value> {
        let mut form = form_urlencoded::Serializer::new(String::new())
            .append_pair("Action", action)
            .append_pair("Version", "2016-11-15")
            .finish();
        flatten("", &parameters, &mut form);
        let (what, mut backoff, mut lags) =
            (format!("EC2 could not do {action}"), Backoff::new(), 0);
        let may_lag =
            !["Describe", "Delete", "Terminate", "Release", "Revoke", "Detach", "Disassociate"]
                .iter()
                .any(|it| action.starts_with(it));
        loop {
            let headers = [("content-type", "application/x-www-form-urlencoded; charset=utf-8")];
            let answer = self.post(("ec2", &self.endpoint), &headers, &form, &what).await;
            match answer.and_then(|answer| read(&answer, &what)) {
                Ok(body) => {
                    if MAKING.contains(&action) {
                        self.lately_made().push((Instant::now(), body.to_string()));
                    }
                    return Ok(body);
                }
                Err(Fault::Missing(why)) if may_lag && self.is_about_something_new(&why) => {
                    backoff.poll(|| why).await?
                }
                Err(Fault::Refused(why)) if why.contains("Expired") && lags == 0 => {
                    (lags, ()) = (1, self.profile.forget().await)
                }
                Err(fault @ Fault::Missing(_)) if may_lag && lags < MOST_LAGS => {
                    (lags, ()) = (lags + 1, backoff.after(fault).await?)
                }
                Err(fault) => backoff.after_call(fault, !MAKING.contains(&action)).await?,
            }
        }
    }

    fn lately_made(&self) -> MutexGuard<'_, Vec<(Instant, String)>> {
        let mut made = self.made.lock().unwrap_or_else(PoisonError::into_inner);
        made.retain(|it| it.0.elapsed() < LAG);
        made
    }

    /// Whether a message has an id, such as `sg-0123abcd`, from the answer to a call that has made something.
    fn is_about_something_new(&self, message: &str) -> bool {
        let words = message.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        let is_id = |it: &&str| {
            it.rsplit_once('-')
                .is_some_and(|(_, it)| it.len() >= 8 && it.bytes().all(|it| it.is_ascii_hexdigit()))
        };
        let made = self.lately_made();
        words.filter(is_id).any(|id| made.iter().any(|it| it.1.contains(id)))
    }

    /// The items under `key`, of every page.
    pub async fn list(&self, mut call: Call, key: &str) -> Outcome<Vec<Value>> {
        let mut found = Vec::new();
        loop {
            let page = self.call(call.clone()).await?;
            found.extend(items(&page[key]).iter().cloned());
            match page["nextToken"].as_str().filter(|it| !it.is_empty()) {
                Some(token) => call.1["NextToken"] = token.into(),
                None => return Ok(found),
            }
        }
    }

    /// `None` if it is not told, as where the caller may not ask.
    pub async fn quota(&self, service: &str, code: &str) -> Option<i64> {
        let (endpoint, body) = (
            self.quota_endpoint.as_ref()?,
            json!({ "ServiceCode": service, "QuotaCode": code }).to_string(),
        );
        // One that has never been changed may be known only as a default.
        for action in ["GetServiceQuota", "GetAWSDefaultServiceQuota"] {
            let target = format!("ServiceQuotasV20190624.{action}");
            let headers =
                [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", &target)];
            let answer =
                self.post(("servicequotas", endpoint), &headers, &body, action).await.ok()?;
            if !answer.body.contains("NoSuchResource") {
                return serde_json::from_str::<Value>(&answer.body).ok()?["Quota"]["Value"]
                    .as_f64()
                    .map(|it| it as i64);
            }
        }
        None
    }
}

/// `{"A": [{"B": 1}]}` is `A.1.B=1`.
fn flatten(name: &str, value: &Value, form: &mut String) {
    let within = |key: &str| if name.is_empty() { key.into() } else { format!("{name}.{key}") };
    match value {
        Value::Null => {}
        Value::Array(items) => items
            .iter()
            .zip(1..)
            .for_each(|(item, nth)| flatten(&within(&nth.to_string()), item, form)),
        Value::Object(entries) => {
            entries.iter().for_each(|(key, it)| flatten(&within(key), it, form))
        }
        plain => {
            let text = plain.as_str().map_or_else(|| plain.to_string(), String::from);
            let encoded: String = form_urlencoded::byte_serialize(text.as_bytes()).collect();
            // AWS's own clients escape this too.
            *form += &format!("&{name}={}", encoded.replace('*', "%2A"));
        }
    }
}

fn read(answer: &Answer, what: &str) -> Outcome<Value> {
    let body = Document::parse(answer.body.trim_start()).map(|it| to_json(it.root_element())).ok();
    let Some(body) = body.filter(|it| answer.status.is_success() || !it["Errors"].is_null()) else {
        return Err(match answer.fault(format!("{what}: {}", answer.status)) {
            Fault::Missing(why) => Fault::Refused(why),
            fault => fault,
        });
    };
    if answer.status.is_success() {
        return Ok(body);
    }
    let [code, message] = ["Code", "Message"].map(|key| text(&body["Errors"]["Error"][key]));
    let message = format!("{what}: {} ({code})", message.trim().trim_end_matches('.'));
    let has = |words: &[&str]| words.iter().any(|it| code.contains(it));
    Err(match () {
        () if has(&["RequestLimitExceeded", "Throttl"]) => Fault::Throttled(message, None),
        () if has(&["NotFound", "NotAttached", "PlacementGroup.Unknown"]) => {
            Fault::Missing(message)
        }
        () if has(&[
            "DependencyViolation",
            "InUse",
            "Duplicate",
            "Already",
            "Conflict",
            "IncorrectState",
            "IncorrectInstanceState",
        ]) =>
        {
            Fault::Conflict(message)
        }
        // It comes with a 500, and does not pass soon.
        () if has(&["Insufficient"]) => Fault::Refused(message),
        () => answer.fault(message),
    })
}

fn to_json(node: Node) -> Value {
    let children = || node.children().filter(Node::is_element);
    match children().next().map(|first| first.tag_name().name()) {
        None => node.text().unwrap_or_default().trim().into(),
        Some("item") => children().map(to_json).collect(),
        Some(_) => children().map(|it| (it.tag_name().name(), to_json(it))).collect(),
    }
}

pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub(super) fn parsed<T: std::str::FromStr>(value: &Value) -> Option<T> {
    value.as_str()?.parse().ok()
}

/// Parameters with only these filters.
pub(super) fn filtered(filters: &[(&str, &[&str])]) -> Value {
    json!({ "Filter": filters.iter().map(|(name, values)| json!({ "Name": name, "Value": values })).collect::<Value>() })
}
