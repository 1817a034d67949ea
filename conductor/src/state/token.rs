//! API tokens, and the permissions that they grant.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ancor_compiler::name::Digest;
use ancor_store::{Lease, VersionStamps};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::environment::check_name;
use super::{Context, StateError, decode, put};
use crate::{Error, Result, random};

pub(crate) const SPACE: &str = "@tokens";
pub(crate) const KIND: &str = "token";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// Look up instances' data, and post Puppet's reports.
    Hiera,
    /// List and watch.
    Read,
    /// Check specs and make plan files.
    Plan,
    /// Request environments from templates, and see those environments.
    Request,
    /// Do everything, which includes running code.
    Operate,
}

/// The permissions of a token.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Grant {
    /// The name that identifies the token in lists and in the server's log.
    pub name: String,
    pub scopes: BTreeSet<Scope>,
    /// If set, the only environment that the token may see or change.
    pub environment: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Token {
    /// The id is part of the token's text, and is not secret.
    pub id: String,
    #[serde(flatten)]
    pub grant: Grant,
    pub created_at: Timestamp,
    /// A revoked token is kept, so that restoring a backup does not bring it back.
    pub revoked_at: Option<Timestamp>,
}

/// A new token, with the only copy of its text.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewToken {
    #[serde(flatten)]
    pub facts: Token,
    pub token: String,
}

/// A token's text has 256 random bits, so a fast hash protects it as well as a slow hash would.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Stored {
    #[serde(flatten)]
    pub token: Token,
    pub hash: Digest,
}

impl Grant {
    pub fn everything(name: &str) -> Self {
        Self { name: name.into(), scopes: [Scope::Operate].into(), environment: None }
    }

    pub fn has(&self, scope: Scope) -> bool {
        self.scopes.contains(&scope) || self.scopes.contains(&Scope::Operate)
    }

    pub(crate) fn issue(self) -> Result<(NewToken, Stored)> {
        let Self { name, scopes, environment } = &self;
        environment.as_deref().map_or(Ok(()), check_name)?;
        if !(1..=100).contains(&name.chars().count()) || name.contains(char::is_control) {
            return Err(StateError::InvalidTokenName.into());
        }
        if scopes.is_empty() {
            return Err(StateError::NoScope.into());
        }
        let (id, created_at) = (random::hex(1), Timestamp::now());
        let facts = Token { id, grant: self, created_at, revoked_at: None };
        let token = format!("ancor_{}_{}", facts.id, random::hex(4));
        let stored = Stored { token: facts.clone(), hash: hash(&token) };
        Ok((NewToken { facts, token }, stored))
    }
}

pub(crate) fn hash(text: &str) -> Digest {
    Digest::of_parts([text])
}

pub(super) type Tokens = HashMap<Digest, Stored>;

/// Finds the valid token with this text. A revocation takes effect at once on every server.
pub async fn find(context: &Context, text: &str) -> Result<Option<Token>> {
    find_at(context, &context.store.stamps().await?, text).await
}

/// Like [`find`], with stamps that the caller has read since the HTTP request arrived.
pub async fn find_at(
    context: &Context,
    stamps: &VersionStamps,
    text: &str,
) -> Result<Option<Token>> {
    let tokens = tokens_at(context, stamps).await?;
    let valid = tokens.get(&hash(text)).filter(|it| it.token.revoked_at.is_none());
    Ok(valid.map(|it| it.token.clone()))
}

/// Lists the tokens that are not revoked, oldest first.
pub async fn list(context: &Context) -> Result<Vec<Token>> {
    let mut tokens: Vec<_> =
        stored_tokens(context).await?.values().map(|it| it.token.clone()).collect();
    tokens.retain(|it| it.revoked_at.is_none());
    tokens.sort_by_key(|it| it.created_at);
    Ok(tokens)
}

pub async fn create(context: &Context, grant: Grant) -> Result<NewToken> {
    let (new, stored) = grant.issue()?;
    put_token(context, &context.wait_for_lease(SPACE).await?, &stored).await.map(|()| new)
}

/// Creates a token with every scope, unless the store has ever had a token. The token is stored
/// only after `deliver` succeeds, so its text cannot be lost.
pub async fn create_first(
    context: &Context,
    deliver: impl FnOnce(&str) -> Result<()>,
) -> Result<bool> {
    if !stored_tokens(context).await?.is_empty() {
        return Ok(false);
    }
    let lease = context.wait_for_lease(SPACE).await?;
    if !stored_tokens(context).await?.is_empty() {
        return Ok(false);
    }
    let (new, stored) = Grant::everything("first").issue()?;
    deliver(&new.token)?;
    put_token(context, &lease, &stored).await.map(|()| true)
}

pub async fn revoke(context: &Context, id_or_name: &str) -> Result<Token> {
    let (lease, tokens) = (context.wait_for_lease(SPACE).await?, stored_tokens(context).await?);
    let valid = || tokens.values().filter(|it| it.token.revoked_at.is_none());
    let named = valid().filter(|it| it.token.id == id_or_name || it.token.grant.name == id_or_name);
    let mut stored = match named.collect::<Vec<_>>()[..] {
        [stored] => stored.clone(),
        [] => {
            let known = valid().map(|it| it.token.grant.name.as_str());
            return Err(Error::unknown("token", id_or_name, known));
        }
        _ => return Err(StateError::AmbiguousToken { name: id_or_name.into() }.into()),
    };
    stored.token.revoked_at = Some(Timestamp::now());
    put_token(context, &lease, &stored).await.map(|()| stored.token)
}

async fn put_token(context: &Context, lease: &Lease, stored: &Stored) -> Result<()> {
    Ok(context.store.write(lease, vec![put(KIND, stored.token.id.clone(), Some(stored))?]).await?)
}

async fn stored_tokens(context: &Context) -> Result<Arc<Tokens>> {
    tokens_at(context, &context.store.stamps().await?).await
}

async fn tokens_at(context: &Context, stamps: &VersionStamps) -> Result<Arc<Tokens>> {
    let Some(&stamp) = stamps.get(SPACE) else { return Ok(Arc::default()) };
    let read = async {
        let records = context.store.read(SPACE, &[KIND]).await?;
        let by_hash = |stored: Stored| (stored.hash.clone(), stored);
        records.iter().map(|record| decode(record).map(by_hash)).collect()
    };
    context.cache.tokens.at(stamp, read).await
}
