//! Retries calls to a cloud, and polls for resources to change state.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ancor_compiler::yaml::duration;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{RequestBuilder, StatusCode};

use super::{CloudError, Fault, Outcome};
use crate::error::Cause;

const RETRY_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_TIMEOUT: Duration = Duration::from_secs(900);
/// Failed connections get few tries, so that a wrong URL is reported quickly.
const MAX_UNREACHED: u32 = 5;

/// The value of `ANCOR_MAX_BACKOFF`, or its text if the value is invalid.
static MAX_BACKOFF: LazyLock<Result<Option<Duration>, String>> = LazyLock::new(|| {
    let text = std::env::var_os("ANCOR_MAX_BACKOFF").filter(|text| !text.is_empty());
    let parse = |text: String| {
        duration::parse(&text).filter(|it| *it >= Duration::from_millis(100)).ok_or(text)
    };
    text.map(|text| parse(text.to_string_lossy().into())).transpose()
});

/// Refuses an `ANCOR_MAX_BACKOFF` that cannot be used, before the first call to a cloud.
pub(crate) fn check_max_backoff() -> crate::Result<()> {
    let invalid = |text| CloudError::InvalidMaxBackoff { text }.into();
    MAX_BACKOFF.clone().map(drop).map_err(invalid)
}

pub(crate) struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: String,
}

/// The pauses and the time limits for one call or one wait.
pub(crate) struct Backoff {
    began: Instant,
    retry_delays: ExponentialBackoff,
    poll_delays: ExponentialBackoff,
    tries: u32,
    unreached: u32,
}

impl Backoff {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            retry_delays: delays(Duration::from_secs(15)),
            poll_delays: delays(Duration::from_secs(4)),
            tries: 0,
            unreached: 0,
        }
    }

    /// Pauses before the next try, or fails if it is time to give up.
    pub async fn after(&mut self, fault: Fault) -> Outcome<()> {
        self.tries += 1;
        self.unreached += u32::from(matches!(fault, Fault::Unreached(_)));
        if self.began.elapsed() > RETRY_TIMEOUT || self.unreached == MAX_UNREACHED {
            return Err(CloudError::RetriesExhausted { fault, tries: self.tries }.into());
        }
        let mut delay = self.retry_delays.next().unwrap_or_default();
        if let Fault::Throttled(_, Some(retry_after)) = fault {
            delay = delay.max(retry_after.min(RETRY_TIMEOUT));
        }
        tracing::debug!(%fault, tries = self.tries, ?delay, "retrying a call to the cloud");
        tokio::time::sleep(delay).await;
        Ok(())
    }

    /// Like [`Self::after`], but fails at once unless a retry is safe and can help. A call that may
    /// have taken effect is retried only if it `is_repeatable`.
    pub async fn after_call(&mut self, fault: Fault, is_repeatable: bool) -> Outcome<()> {
        match fault {
            Fault::Unreached(_) | Fault::Throttled(..) => self.after(fault).await,
            Fault::Unsure(_) if is_repeatable => self.after(fault).await,
            fault => Err(fault),
        }
    }

    /// Pauses before the next poll, or reports `pending` if the wait has timed out.
    pub async fn poll(&mut self, pending: impl Into<Cause>) -> Outcome<()> {
        if self.began.elapsed() > POLL_TIMEOUT {
            let minutes = POLL_TIMEOUT.as_secs() / 60;
            return Err(CloudError::TimedOut { minutes, pending: pending.into() }.into());
        }
        self.pause().await;
        Ok(())
    }

    /// Pauses before the next poll, for a caller that has its own time limit.
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.poll_delays.next().unwrap_or_default()).await;
    }
}

/// Returns endless delays that double from about 250 ms up to `cap` or `ANCOR_MAX_BACKOFF`.
fn delays(cap: Duration) -> ExponentialBackoff {
    let cap = MAX_BACKOFF.clone().ok().flatten().map_or(cap, |it| it.min(cap));
    // backon's jitter adds up to 100% to a delay, so both bounds are halved.
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(250).min(cap) / 2)
        .with_max_delay(cap / 2)
        .with_jitter()
        .without_max_times()
        .build()
}

/// Finds a resource, or creates it. If the answer to `create` is lost, `find` runs again before the
/// retry. The same happens after the first conflict, which an earlier try may have caused.
pub(crate) async fn ensure<T, F, C>(find: impl Fn() -> F, create: impl Fn() -> C) -> Outcome<T>
where
    F: Future<Output = Outcome<Option<T>>>,
    C: Future<Output = Outcome<T>>,
{
    let (mut backoff, mut has_conflicted) = (Backoff::new(), false);
    loop {
        if let Some(found) = find().await? {
            return Ok(found);
        }
        match create().await {
            Err(fault @ Fault::Unsure(_)) => backoff.after(fault).await?,
            Err(fault @ Fault::Conflict(_)) if !std::mem::replace(&mut has_conflicted, true) => {
                backoff.after(fault).await?
            }
            outcome => return outcome,
        }
        // Give a request that is still in progress time to take effect.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Removes a resource. Conflicts are retried, because a cloud releases dependencies late.
pub(crate) async fn remove<T, F: Future<Output = Outcome<T>>>(call: impl Fn() -> F) -> Outcome<()> {
    let mut backoff = Backoff::new();
    loop {
        match call().await {
            Ok(_) | Err(Fault::Missing(_)) => return Ok(()),
            Err(fault @ Fault::Conflict(_)) => backoff.after(fault).await?,
            Err(fault) => return Err(fault),
        }
    }
}

/// Sends a request once. `what` begins a message, as in "Nova could not list servers".
pub(crate) async fn send(request: RequestBuilder, what: &str) -> Outcome<Response> {
    let failed = |error: reqwest::Error| {
        let cause =
            std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source()).last();
        let origin = error.url().map(|url| url.origin().ascii_serialization());
        let at = origin.map_or(String::new(), |origin| format!(" at {origin}"));
        let message = format!("{what}{at}: {}", cause.map_or(String::new(), ToString::to_string));
        match error {
            _ if error.is_builder() => Fault::Refused(message),
            _ if error.is_connect() => Fault::Unreached(message),
            _ => Fault::Unsure(message.into()),
        }
    };
    let response = request.send().await.map_err(failed)?;
    let (status, headers) = (response.status(), response.headers().clone());
    Ok(Response { status, headers, body: response.text().await.map_err(failed)? })
}

impl Response {
    pub fn fault(&self, message: String) -> Fault {
        match self.status.as_u16() {
            429 => {
                let header = self.headers.get(RETRY_AFTER);
                let seconds = header.and_then(|it| it.to_str().ok()?.parse().ok());
                Fault::Throttled(message, seconds.map(Duration::from_secs))
            }
            408 | 500 | 502.. => Fault::Unsure(message.into()),
            404 => Fault::Missing(message.into()),
            409 => Fault::Conflict(message),
            _ => Fault::Refused(message),
        }
    }
}
