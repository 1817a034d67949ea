//! Sends a notification as a POST request, signed according to the Standard Webhooks specification.

use std::path::Path;

use ancor_sites::files;
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use reqwest::Url;
use reqwest::header::CONTENT_TYPE;
use serde_json::json;

use super::{NotifyError, OutboxMessage};
use crate::config::is_loopback;
use crate::{Cause, Error, Result, random};

const PREFIX: &str = "whsec_";

pub(super) async fn send(url: &Url, key: &[u8], message: &OutboxMessage) -> Result<(), Cause> {
    // Chat services treat `&`, `<` and `>` in `text` as markup, which can alert a whole channel.
    let text = format!("{}\n{}", message.heading(), message.text());
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let OutboxMessage { id, environment, topic, at, decisions, omitted, .. } = message;
    let body = json!({
        "id": id, "event": topic, "environment": environment, "at": at, "text": text,
        "decisions": decisions, "omitted": omitted,
    });
    let (body, now) = (body.to_string(), Timestamp::now().as_second());
    let client = ancor_sites::http::client();
    // A loopback URL must bypass the proxy, which would otherwise connect to itself.
    let client = if url.host_str().is_some_and(is_loopback) { client.no_proxy() } else { client };
    let request = client
        .build()?
        .post(url.clone())
        .header(CONTENT_TYPE, "application/json")
        .header("webhook-id", id)
        .header("webhook-timestamp", now)
        .header("webhook-signature", signature(key, &format!("{id}.{now}.{body}")));
    match request.body(body).send().await {
        Ok(answer) if answer.status().is_success() => Ok(()),
        Ok(answer) => Err(NotifyError::Status(answer.status()).into()),
        Err(error) => {
            let error = error.without_url();
            let causes =
                std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
            let innermost = causes.last().map(ToString::to_string).unwrap_or_default();
            Err(NotifyError::Http(innermost).into())
        }
    }
}

fn signature(key: &[u8], content: &str) -> String {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), content.as_bytes());
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}

pub(super) fn key(home: &Path, named: Option<&Path>) -> Result<Vec<u8>> {
    let own = home.join("webhook-secret");
    if named.is_none() && !own.exists() {
        files::create_once(&own, &format!("{PREFIX}{}\n", BASE64_STANDARD.encode(random::hex(3))))?;
    }
    let path = named.unwrap_or(&own);
    let text =
        std::fs::read_to_string(path).map_err(Error::io("read the webhook secret in", path))?;
    let key = match text.trim().strip_prefix(PREFIX) {
        Some(encoded) => BASE64_STANDARD.decode(encoded).ok(),
        None => Some(text.trim().into()),
    };
    let key = key.filter(|it| !it.is_empty());
    key.ok_or_else(|| Error::Malformed(NotifyError::NoSecret(path.into()).into()))
}
