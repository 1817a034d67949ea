//! Dashboard sessions, which every server shares. A browser holds a session and never the token.

use ancor_store::Write;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::record::get;
use super::token::{self, Token};
use super::{Context, decode, put};
use crate::{Result, random};

pub(super) const SPACE: &str = "@sessions";
const KIND: &str = "session";
const LIFETIME: SignedDuration = SignedDuration::from_hours(12);
const MAX_PER_TOKEN: usize = 20;

/// The record's key is the hash of the session's text.
#[derive(Serialize, Deserialize)]
struct Session {
    token: String,
    ends_at: Timestamp,
}

/// Returns the session's text, which is not stored.
pub async fn sign_in(context: &Context, token: &Token, now: Timestamp) -> Result<String> {
    let (mut batch, mut own) = (Vec::new(), Vec::new());
    for record in context.store.read(SPACE, &[KIND]).await? {
        match decode::<Session>(&record)? {
            it if it.ends_at <= now => batch.push(Write::Delete { kind: KIND, key: record.key }),
            it if it.token == token.id => own.push((it.ends_at, record.key)),
            _ => {}
        }
    }
    own.sort();
    let oldest = own.into_iter().rev().skip(MAX_PER_TOKEN - 1);
    batch.extend(oldest.map(|it| Write::Delete { kind: KIND, key: it.1 }));
    let text = random::hex(4);
    let session = Session { token: token.id.clone(), ends_at: now + LIFETIME };
    batch.push(put(KIND, token::hash(&text).to_string(), Some(&session))?);
    context.store.write_unleased(SPACE, batch).await?;
    Ok(text)
}

/// Returns the session's token, or `None` if the session has ended or the token is revoked.
pub async fn signed_in(context: &Context, text: &str, now: Timestamp) -> Result<Option<Token>> {
    let key = token::hash(text);
    let Some(session) = get::<Session>(context.store(), SPACE, KIND, key.as_str()).await? else {
        return Ok(None);
    };
    let tokens = token::list(context).await?;
    Ok(tokens.into_iter().find(|it| it.id == session.token && now < session.ends_at))
}

pub async fn sign_out(context: &Context, text: &str) -> Result<()> {
    let delete = Write::Delete { kind: KIND, key: token::hash(text).to_string() };
    Ok(context.store.write_unleased(SPACE, vec![delete]).await?)
}
