//! Notifications by webhook and e-mail. Each stays in an outbox in the store until it has been
//! delivered, so it arrives at least once.

mod mail;
mod webhook;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ancor_store::Write;
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::config::{Recipient, Route, Topic};
use crate::reconcile::{Decision, DecisionKind};
use crate::state::kinds::OUTBOX;
use crate::state::{Context, decode, put};
use crate::{Result, random};

const MESSAGE: &str = "letter";

const SEND_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RETRY_SECONDS: i64 = 600;
const MAX_AGE: SignedDuration = SignedDuration::from_hours(72);
const MAX_DECISIONS: usize = 50;

/// One round's decisions on one topic, for one recipient.
#[derive(Serialize, Deserialize)]
struct OutboxMessage {
    id: String,
    /// A digest of the recipient's address, because a webhook's URL often contains its password.
    to: String,
    /// If set, the message goes to this address instead, through the recipient's mail server.
    requester: Option<String>,
    environment: String,
    topic: Topic,
    at: Timestamp,
    decisions: Vec<Decision>,
    /// The number of decisions beyond [`MAX_DECISIONS`].
    omitted: usize,
    tries: u32,
    due: Timestamp,
}

/// Fails if a secret or a password cannot be read. Creates the default webhook secret if needed.
pub fn check_recipients(context: &Context) -> Result<()> {
    context.config.notify.iter().try_for_each(|it| match &it.route {
        Route::Webhook { secret_file, .. } => {
            webhook::key(&context.home, secret_file.as_deref()).map(drop)
        }
        Route::Mail(mail) => mail::credentials(mail).map(drop),
    })
}

pub(crate) async fn enqueue(
    context: &Context,
    environment: &str,
    decisions: &[Decision],
    at: Timestamp,
) -> Result<()> {
    if decisions.is_empty() {
        return Ok(());
    }
    let (catalogue, mut batch) = (context.catalogue().await?, Vec::new());
    let requester = catalogue.requests.get(environment).and_then(|it| it.email.clone());
    for (_, topic) in Topic::WORDS {
        let on_topic: Vec<_> =
            decisions.iter().filter(|it| it.kind.topic() == Some(topic)).collect();
        if on_topic.is_empty() {
            continue;
        }
        let wants = |it: &&Recipient| {
            (it.topics.is_empty() || it.topics.contains(&topic))
                && (it.environments.is_empty()
                    || it.environments.iter().any(|it| it == environment))
        };
        let recipients = context.config.notify.iter().filter(wants);
        let copy = mail_route(context).zip(requester.clone()).filter(|_| topic.is_for_requester());
        let copy = copy.map(|(route, address)| (route_digest(route), Some(address)));
        let all: BTreeSet<_> =
            recipients.map(|it| (route_digest(&it.route), None)).chain(copy).collect();
        for (to, requester) in all {
            let message = OutboxMessage {
                id: format!("msg_{}", random::hex(2)),
                to,
                requester,
                environment: environment.into(),
                topic,
                at,
                decisions: on_topic.iter().copied().take(MAX_DECISIONS).cloned().collect(),
                omitted: on_topic.len().saturating_sub(MAX_DECISIONS),
                tries: 0,
                due: at,
            };
            batch.push(put(MESSAGE, message.id.clone(), Some(&message))?);
        }
    }
    if !batch.is_empty() {
        context.store.write_unleased(OUTBOX, batch).await?;
    }
    Ok(())
}

/// Notifies of a job or a backup that has failed.
pub(crate) async fn failure(
    context: &Context,
    environment: &str,
    subject: &str,
    reason: String,
) -> Result<()> {
    let decision = Decision {
        at: Timestamp::now(),
        kind: DecisionKind::Failed,
        subject: subject.into(),
        reason,
    };
    enqueue(context, environment, std::slice::from_ref(&decision), decision.at).await
}

/// Whether a mail server is configured, so that requesters can be notified.
pub fn can_mail(context: &Context) -> bool {
    mail_route(context).is_some()
}

fn mail_route(context: &Context) -> Option<&Route> {
    context.config.notify.iter().map(|it| &it.route).find(|it| matches!(it, Route::Mail(_)))
}

pub async fn notifications_waiting(context: &Context) -> Result<usize> {
    Ok(context.store.keys(OUTBOX, MESSAGE).await?.len())
}

/// Sends the messages that are due, and returns a line for each failure.
pub async fn deliver(context: &Context, now: Timestamp) -> Result<Vec<String>> {
    let (mut due, mut failures) = (BTreeMap::<_, Vec<OutboxMessage>>::new(), Vec::new());
    for record in context.store.read(OUTBOX, &[MESSAGE]).await? {
        let message: OutboxMessage = decode(&record)?;
        // A wait beyond the longest retry delay means that the clock has been set back.
        let wait = message.due.duration_since(now).as_millis() as i64;
        if now.duration_since(message.at) > MAX_AGE {
            let heading = message.heading();
            failures.push(format!("gave up after three days on the notification \"{heading}\""));
            let delete = Write::Delete { kind: MESSAGE, key: record.key };
            context.store.write_unleased(OUTBOX, vec![delete]).await?;
        } else if !(1..=MAX_RETRY_SECONDS * 1000).contains(&wait) {
            due.entry(message.to.clone()).or_default().push(message);
        }
    }
    let routes = context.config.notify.iter().map(|it| &it.route);
    let runs = routes.filter_map(|route| {
        Some(deliver_to(context, route, due.remove(&route_digest(route))?, now))
    });
    for failure in join_all(runs.collect::<Vec<_>>()).await {
        failures.extend(failure?);
    }
    Ok(failures)
}

/// Stops at the first failure. The failed message then sorts last, so that it blocks no other.
async fn deliver_to(
    context: &Context,
    route: &Route,
    mut messages: Vec<OutboxMessage>,
    now: Timestamp,
) -> Result<Option<String>> {
    messages.sort_by_key(|it| (it.due, it.at));
    for mut message in messages {
        let sending = async {
            match route {
                Route::Webhook { url, secret_file } => {
                    let key = webhook::key(&context.home, secret_file.as_deref())?;
                    webhook::send(url, &key, &message).await
                }
                Route::Mail(mail) => mail::send(mail, &message).await,
            }
        };
        let outcome = tokio::time::timeout(SEND_TIMEOUT, sending).await;
        let outcome = outcome.unwrap_or(Err(NotifyError::Timeout.into()));
        let pause = 2i64.pow(message.tries.min(16)).min(MAX_RETRY_SECONDS);
        (message.tries, message.due) = (message.tries + 1, now + SignedDuration::from_secs(pause));
        let kept = outcome.is_err().then_some(&message);
        context.store.write_unleased(OUTBOX, vec![put(MESSAGE, message.id.clone(), kept)?]).await?;
        // Only a webhook's origin is shown, because the rest of its URL may be a secret.
        let (channel, to) = match route {
            Route::Webhook { url, .. } => ("webhook", url.origin().ascii_serialization()),
            Route::Mail(mail) => ("mail", message.requester.unwrap_or(mail.to.email.to_string())),
        };
        if let Err(why) = outcome {
            return Ok(Some(format!("cannot notify {to}, and will try again in {pause}s: {why}")));
        }
        let OutboxMessage { id, environment, topic, .. } = message;
        tracing::debug!(id, environment, ?topic, channel, "delivered a notification");
    }
    Ok(None)
}

fn route_digest(route: &Route) -> String {
    let address = match route {
        Route::Webhook { url, .. } => url.to_string(),
        Route::Mail(mail) => mail.to.email.to_string(),
    };
    BASE64_STANDARD.encode(digest(&SHA256, address.as_bytes()))
}

impl OutboxMessage {
    fn heading(&self) -> String {
        let word = Topic::WORDS.iter().find(|it| it.1 == self.topic).map_or("", |it| it.0);
        format!("[ancor] {}: {word}", self.environment)
    }

    fn text(&self) -> String {
        let lines = self.decisions.iter().map(|it| format!("{}: {}", it.subject, it.reason));
        let rest = (self.omitted > 0).then(|| format!("and {} more", self.omitted));
        let name = &self.environment;
        let advice = (self.requester.is_some() && self.topic == Topic::Expiring).then(|| {
            format!(
                "As its requester, renew it on the dashboard or with `ancor template renew {name}`"
            )
        });
        lines.chain(rest).chain(advice).collect::<Vec<_>>().join("\n")
    }
}

#[derive(Debug, thiserror::Error)]
enum NotifyError {
    #[error(
        "{} holds no secret for signing webhooks. Write a long random text there", .0.display()
    )]
    NoSecret(std::path::PathBuf),
    #[error("it did not answer")]
    Timeout,
    #[error("it answered {0}")]
    Status(reqwest::StatusCode),
    /// Holds the innermost message of the HTTP client's error, without the URL.
    #[error("{0}")]
    Http(String),
}
