//! Sends signed requests to EC2 and to Service Quotas. EC2's XML answers are converted to JSON.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::{Client, Url};
use roxmltree::{Document, Node};
use serde_json::{Value, json};

use super::Ec2Error;
use super::credentials::Profile;
use crate::cloud::json::{items, text};
use crate::cloud::{Backoff, Fault, Outcome, Response, send};
use crate::error::{Cause, Result};
use crate::host::variable;
use crate::http::{build_with_ca, client};
use crate::settings::{CloudSite, Ec2Site};

/// The actions that create another resource each time that they are sent.
const CREATING_ACTIONS: [&str; 10] = [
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

/// How long AWS advises to allow for a new resource to become visible. If this process created the
/// resource, a "not found" error is retried for this long.
pub(super) const LAG: Duration = Duration::from_secs(300);
/// Retries of any other "not found", since a crashed process may just have created the resource.
const MAX_LAG_RETRIES: u32 = 6;

pub(super) struct Api {
    client: Client,
    profile: Profile,
    pub region: String,
    pub endpoint: String,
    /// `None` if a custom endpoint is set for EC2 alone, since the cloud is then not AWS.
    quota_endpoint: Option<String>,
    /// The answers to recent calls that created a resource.
    created: Mutex<Vec<(Instant, String)>>,
}

pub(super) type Action = &'static str;
/// A filter's name, and the values that it matches.
type Filter<'a> = (&'a str, &'a [&'a str]);

impl Api {
    pub fn new(options: &CloudSite, own: &Ec2Site) -> Result<Self> {
        let profile = Profile::find(own.profile.as_deref())?;
        let from_environment = variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION"));
        let region = options.region.clone().or(from_environment).or(profile.get("region"));
        let region = region.filter(|it| it.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'));
        let region = region.ok_or(Ec2Error::NoRegion)?;
        let suffix = if region.starts_with("cn-") { ".cn" } else { "" };
        let usual = |service| format!("https://{service}.{region}.amazonaws.com{suffix}");
        let authorities = variable("AWS_CA_BUNDLE").or(profile.get("ca_bundle"));
        let for_all = variable("AWS_ENDPOINT_URL").or(profile.get("endpoint_url"));
        let for_ec2 = own.endpoint.clone().or(variable("AWS_ENDPOINT_URL_EC2"));
        let for_quotas = variable("AWS_ENDPOINT_URL_SERVICE_QUOTAS").or(for_all.clone());
        Ok(Self {
            client: build_with_ca(client(), authorities.as_deref())?,
            quota_endpoint: for_quotas
                .or_else(|| for_ec2.is_none().then(|| usual("servicequotas"))),
            endpoint: for_ec2.or(for_all).unwrap_or_else(|| usual("ec2")),
            region,
            profile,
            created: Mutex::default(),
        })
    }

    async fn post(
        &self,
        (service, url): (&str, &str),
        headers: &[(&str, &str)],
        body: &str,
        action: Action,
    ) -> Outcome<Response> {
        let unsigned = |cause: Cause| Ec2Error::Signing { action, url: url.into(), cause };
        let url = Url::parse(url).map_err(|it| unsigned(it.into()))?;
        let identity = self.profile.credentials().await?.into();
        let params =
            SigningParams::builder().identity(&identity).region(&self.region).name(service);
        let params = params.time(SystemTime::now()).settings(SigningSettings::default());
        let params = params.build().map_err(|it| unsigned(it.into()))?;
        let bytes = SignableBody::Bytes(body.as_bytes());
        let signable = SignableRequest::new("POST", url.as_str(), headers.iter().copied(), bytes);
        let signed = signable.and_then(|it| sign(it, &params.into()));
        let signed = signed.map_err(|it| unsigned(it.into()))?;
        let mut request = self.client.post(url.clone()).body(body.to_owned());
        for (name, value) in headers.iter().copied().chain(signed.output().headers()) {
            request = request.header(name, value);
        }
        send(request, &format!("EC2 could not do {action}")).await
    }

    pub async fn call(&self, action: Action, parameters: &Value) -> Outcome<Value> {
        let mut form = format!("Action={action}&Version=2016-11-15");
        flatten("", parameters, &mut form);
        let (mut backoff, mut lags) = (Backoff::new(), 0);
        let may_lag =
            !["Describe", "Delete", "Terminate", "Release", "Revoke", "Detach", "Disassociate"]
                .iter()
                .any(|it| action.starts_with(it));
        loop {
            let headers = [("content-type", "application/x-www-form-urlencoded; charset=utf-8")];
            let answer = self.post(("ec2", &self.endpoint), &headers, &form, action).await;
            match answer.and_then(|answer| read(&answer, action)) {
                Ok(body) => {
                    if CREATING_ACTIONS.contains(&action) {
                        self.recently_created().push((Instant::now(), body.to_string()));
                    }
                    return Ok(body);
                }
                Err(Fault::Missing(why))
                    if may_lag && self.mentions_new_resource(&why.to_string()) =>
                {
                    tracing::debug!(%why, "retrying a call about a resource that was just created");
                    backoff.poll(why).await?;
                }
                Err(Fault::Refused(why)) if why.contains("Expired") && lags == 0 => {
                    tracing::debug!(action, "retrying a call with renewed credentials");
                    lags = 1;
                    self.profile.forget().await;
                }
                Err(fault @ Fault::Missing(_)) if may_lag && lags < MAX_LAG_RETRIES => {
                    lags += 1;
                    backoff.after(fault).await?;
                }
                Err(fault) => {
                    backoff.after_call(fault, !CREATING_ACTIONS.contains(&action)).await?
                }
            }
        }
    }

    fn recently_created(&self) -> MutexGuard<'_, Vec<(Instant, String)>> {
        let mut created = self.created.lock().unwrap_or_else(PoisonError::into_inner);
        created.retain(|it| it.0.elapsed() < LAG);
        created
    }

    /// Whether a message contains the id, such as `sg-0123abcd`, of a recently created resource.
    fn mentions_new_resource(&self, message: &str) -> bool {
        let words = message.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        let is_id = |it: &&str| {
            it.rsplit_once('-')
                .is_some_and(|(_, it)| it.len() >= 8 && it.bytes().all(|it| it.is_ascii_hexdigit()))
        };
        let created = self.recently_created();
        words.filter(is_id).any(|id| created.iter().any(|it| it.1.contains(id)))
    }

    /// Returns the items under `key` that match the filters, from every page.
    pub async fn list(&self, action: Action, key: &str, by: &[Filter<'_>]) -> Outcome<Vec<Value>> {
        self.search(action, key, filtered(by)).await
    }

    pub async fn search(&self, action: Action, key: &str, mut query: Value) -> Outcome<Vec<Value>> {
        let mut found = Vec::new();
        loop {
            let page = self.call(action, &query).await?;
            found.extend(items(&page[key]).iter().cloned());
            match page["nextToken"].as_str().filter(|it| !it.is_empty()) {
                Some(token) => query["NextToken"] = token.into(),
                None => return Ok(found),
            }
        }
    }

    /// Returns a quota's limit, or `None` if AWS withholds it, as it does without permission.
    pub async fn quota(&self, service: &str, code: &str) -> Option<i64> {
        let endpoint = self.quota_endpoint.as_ref()?;
        let body = json!({ "ServiceCode": service, "QuotaCode": code }).to_string();
        // A quota that has never been changed may exist only as a default.
        for action in ["GetServiceQuota", "GetAWSDefaultServiceQuota"] {
            let target = format!("ServiceQuotasV20190624.{action}");
            let headers =
                [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", &target)];
            let answer =
                self.post(("servicequotas", endpoint), &headers, &body, action).await.ok()?;
            if !answer.body.contains("NoSuchResource") {
                let body: Value = serde_json::from_str(&answer.body).ok()?;
                return body["Quota"]["Value"].as_f64().map(|it| it as i64);
            }
        }
        None
    }
}

/// Appends a JSON value to a form. For example, `{"A": [{"B": 1}]}` becomes `A.1.B=1`.
fn flatten(name: &str, value: &Value, form: &mut String) {
    let within = |key: &str| if name.is_empty() { key.into() } else { format!("{name}.{key}") };
    match value {
        Value::Null => {}
        Value::Array(items) => {
            for (item, nth) in items.iter().zip(1..) {
                flatten(&within(&nth.to_string()), item, form);
            }
        }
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

fn read(answer: &Response, action: Action) -> Outcome<Value> {
    let what = format!("EC2 could not do {action}");
    let body = Document::parse(answer.body.trim_start()).map(|it| to_json(it.root_element())).ok();
    let Some(body) = body.filter(|it| answer.status.is_success() || !it["Errors"].is_null()) else {
        return Err(match answer.fault(format!("{what}: {}", answer.status)) {
            Fault::Missing(why) => Fault::Refused(why.to_string()),
            fault => fault,
        });
    };
    if answer.status.is_success() {
        return Ok(body);
    }
    let [code, message] = ["Code", "Message"].map(|key| text(&body["Errors"]["Error"][key]));
    let message = format!("{what}: {} ({code})", message.trim().trim_end_matches('.'));
    let has = |words: &[&str]| words.iter().any(|it| code.contains(it));
    Err(if has(&["RequestLimitExceeded", "Throttl"]) {
        Fault::Throttled(message, None)
    } else if has(&["NotFound", "NotAttached", "PlacementGroup.Unknown"]) {
        Fault::Missing(message.into())
    } else if has(&["DependencyViolation", "InUse", "Duplicate", "Already", "Conflict"])
        || has(&["IncorrectState", "IncorrectInstanceState"])
    {
        Fault::Conflict(message)
    } else if has(&["Insufficient"]) {
        // Lack of capacity comes with status 500, but lasts too long for a retry to help.
        Fault::Refused(message)
    } else {
        answer.fault(message)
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

pub(super) fn filtered(filters: &[Filter]) -> Value {
    let filters = filters.iter().map(|(name, values)| json!({ "Name": name, "Value": values }));
    json!({ "Filter": filters.collect::<Value>() })
}
