//! Calls that fail for a while, or whose answers are lost.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ancor_compiler::yaml::duration;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{RequestBuilder, StatusCode};

use crate::error::Error;

/// For a call that keeps failing, and for a server or a disk to get to a state.
const PATIENCE: Duration = Duration::from_secs(180);
const LONGEST_WAIT: Duration = Duration::from_secs(900);
/// A wrong URL should not take minutes to report.
const MOST_UNREACHED: u32 = 5;

/// The limit that `ANCOR_MAX_BACKOFF` puts on every pause, or its text if that is not a duration.
static MAX_BACKOFF: LazyLock<Result<Option<Duration>, String>> = LazyLock::new(|| {
    let text = std::env::var_os("ANCOR_MAX_BACKOFF").filter(|text| !text.is_empty());
    let parse = |text: String| {
        duration::parse(&text).filter(|it| *it >= Duration::from_millis(100)).ok_or(text)
    };
    text.map(|text| parse(text.to_string_lossy().into())).transpose()
});

/// Refuses an `ANCOR_MAX_BACKOFF` that cannot be used, before the first call to a cloud.
pub(crate) fn check_max_backoff() -> crate::Result<()> {
    MAX_BACKOFF.as_ref().map(drop).map_err(|text| {
        Error::Malformed(format!(
            "ANCOR_MAX_BACKOFF is `{text}`. Set it to a duration of at least 100ms, like `1s`, or unset it"
        ).into())
    })
}

pub(crate) type Outcome<T> = Result<T, Fault>;

/// Each has a message for the user.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Fault {
    /// The request was not sent.
    #[error("{0}")]
    Unreached(String),
    /// It was turned away for now, perhaps with how long to wait.
    #[error("{0}")]
    Throttled(String, Option<Duration>),
    /// It may or may not have been carried out.
    #[error("{0}")]
    Unsure(String),
    #[error("{0}")]
    Missing(String),
    /// Something is in use, exists already, or is not in the state for it.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Refused(String),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Error::Site(fault.to_string().into())
    }
}

pub(crate) struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: String,
}

/// Pauses that double, with jitter.
pub(crate) struct Backoff {
    began: Instant,
    tries: u32,
    unreached: u32,
}

impl Backoff {
    pub fn new() -> Self {
        Self { began: Instant::now(), tries: 0, unreached: 0 }
    }

    /// Waits before the next try, or gives the fault back if there is to be none.
    pub async fn after(&mut self, fault: Fault) -> Outcome<()> {
        self.unreached += u32::from(matches!(fault, Fault::Unreached(_)));
        if self.began.elapsed() > PATIENCE || self.unreached == MOST_UNREACHED {
            return Err(Fault::Refused(format!("{fault} (tried {} times)", self.tries + 1)));
        }
        let asked = if let Fault::Throttled(_, Some(asked)) = fault {
            asked.min(PATIENCE)
        } else {
            Duration::ZERO
        };
        tokio::time::sleep(self.pause(Duration::from_secs(15)).max(asked)).await;
        Ok(())
    }

    /// Waits if a call can be sent again: any that did nothing, and with `is_repeatable` any that may have.
    pub async fn after_call(&mut self, fault: Fault, is_repeatable: bool) -> Outcome<()> {
        match fault {
            Fault::Unreached(_) | Fault::Throttled(..) => self.after(fault).await,
            Fault::Unsure(_) if is_repeatable => self.after(fault).await,
            fault => Err(fault),
        }
    }

    /// Waits before the next look at something that is yet to happen. `still` says what it is.
    pub async fn poll(&mut self, still: impl FnOnce() -> String) -> Outcome<()> {
        if self.began.elapsed() > LONGEST_WAIT {
            return Err(Fault::Refused(format!(
                "after {} minutes, {}",
                LONGEST_WAIT.as_secs() / 60,
                still()
            )));
        }
        tokio::time::sleep(self.pause(Duration::from_secs(4))).await;
        Ok(())
    }

    fn pause(&mut self, longest: Duration) -> Duration {
        let longest = MAX_BACKOFF.clone().ok().flatten().map_or(longest, |it| it.min(longest));
        self.tries += 1;
        let jitter = rand::random_range(0.5..1.0);
        (Duration::from_millis(125) * (1 << self.tries.min(8))).min(longest).mul_f64(jitter)
    }
}

/// Finds something, or makes it. A create whose answer is lost is looked up before it is repeated, and
/// so, once, is one that conflicts with what may be an earlier try.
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
        // Time for a request that is still under way to show.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Removes something, and outwaits what still uses it, since a cloud lets go of things late.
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
pub(crate) async fn send(request: RequestBuilder, what: &str) -> Outcome<Answer> {
    let failed = |error: reqwest::Error| {
        let cause =
            std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source()).last();
        let at = error
            .url()
            .map_or(String::new(), |url| format!(" at {}", url.origin().ascii_serialization()));
        let message = format!("{what}{at}: {}", cause.map_or(String::new(), ToString::to_string));
        match error {
            _ if error.is_builder() => Fault::Refused(message),
            _ if error.is_connect() => Fault::Unreached(message),
            _ => Fault::Unsure(message),
        }
    };
    let response = request.send().await.map_err(failed)?;
    let (status, headers) = (response.status(), response.headers().clone());
    Ok(Answer { status, headers, body: response.text().await.map_err(failed)? })
}

impl Answer {
    /// What its status alone says.
    pub fn fault(&self, message: String) -> Fault {
        match self.status.as_u16() {
            429 => {
                let asked =
                    self.headers.get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
                Fault::Throttled(message, asked.map(Duration::from_secs))
            }
            408 | 500 | 502.. => Fault::Unsure(message),
            404 => Fault::Missing(message),
            409 => Fault::Conflict(message),
            _ => Fault::Refused(message),
        }
    }
}
