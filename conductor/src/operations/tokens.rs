//! Making, checking and revoking tokens.

use std::collections::HashMap;
use std::sync::Arc;

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::name::Digest;
use ancor_store::{Lease, Stamps};
use jiff::Timestamp;

use super::Conductor;
use crate::environment::{decode, put};
use crate::token::{self, Grant, KIND, NewToken, SPACE, Stored, Token};
use crate::{Error, Result};

/// By hash.
pub(super) type Tokens = HashMap<Digest, Stored>;

impl Conductor {
    /// The one with this text. A revocation counts at once, on every server.
    pub async fn token_of(&self, text: &str) -> Result<Option<Token>> {
        self.token_at(&self.store.stamps().await?, text).await
    }

    /// The same, for a request that has read the stamps since it arrived.
    pub async fn token_at(&self, stamps: &Stamps, text: &str) -> Result<Option<Token>> {
        let tokens = self.tokens_at(stamps).await?;
        let valid = tokens.get(&token::hash(text)).filter(|it| it.token.revoked_at.is_none());
        Ok(valid.map(|it| it.token.clone()))
    }

    /// Those that are not revoked, oldest first.
    pub async fn tokens(&self) -> Result<Vec<Token>> {
        let mut tokens: Vec<_> =
            self.stored_tokens().await?.values().map(|it| it.token.clone()).collect();
        tokens.retain(|it| it.revoked_at.is_none());
        tokens.sort_by_key(|it| it.created_at);
        Ok(tokens)
    }

    pub async fn create_token(&self, grant: Grant) -> Result<NewToken> {
        let (new, stored) = grant.issue()?;
        self.put_token(&self.lease_briefly(SPACE).await?, &stored).await.map(|()| new)
    }

    /// Makes a token for everything, unless the store has ever had one. It counts only once `hand_over`
    /// has succeeded, so that it cannot be lost.
    pub async fn create_first_token(
        &self,
        hand_over: impl FnOnce(&str) -> Result<()>,
    ) -> Result<bool> {
        if !self.stored_tokens().await?.is_empty() {
            return Ok(false);
        }
        let lease = self.lease_briefly(SPACE).await?;
        if !self.stored_tokens().await?.is_empty() {
            return Ok(false);
        }
        let (new, stored) = Grant::everything("first").issue()?;
        hand_over(&new.token)?;
        self.put_token(&lease, &stored).await.map(|()| true)
    }

    pub async fn revoke_token(&self, id_or_name: &str) -> Result<Token> {
        let (lease, tokens) = (self.lease_briefly(SPACE).await?, self.stored_tokens().await?);
        let valid = || tokens.values().filter(|it| it.token.revoked_at.is_none());
        let named =
            valid().filter(|it| it.token.id == id_or_name || it.token.grant.name == id_or_name);
        let mut stored = match named.collect::<Vec<_>>()[..] {
            [stored] => stored.clone(),
            [] => {
                let help = suggest(id_or_name, valid().map(|it| it.token.grant.name.as_str()));
                return Err(Error::NotFound { kind: "token", name: id_or_name.into(), help });
            }
            _ => {
                return Err(Error::Refused(format!(
                    "several tokens are called `{id_or_name}`. Give an id from `ancor token list`"
                ).into()));
            }
        };
        stored.token.revoked_at = Some(Timestamp::now());
        self.put_token(&lease, &stored).await.map(|()| stored.token)
    }

    async fn put_token(&self, lease: &Lease, stored: &Stored) -> Result<()> {
        Ok(self.store.write(lease, vec![put(KIND, stored.token.id.clone(), Some(stored))?]).await?)
    }

    async fn stored_tokens(&self) -> Result<Arc<Tokens>> {
        self.tokens_at(&self.store.stamps().await?).await
    }

    async fn tokens_at(&self, stamps: &Stamps) -> Result<Arc<Tokens>> {
        let Some(&stamp) = stamps.get(SPACE) else { return Ok(Arc::default()) };
        let read = async {
            let records = self.store.read(SPACE, &[KIND]).await?;
            records
                .iter()
                .map(|record| decode(record).map(|it: Stored| (it.hash.clone(), it)))
                .collect()
        };
        self.tokens.at(stamp, read).await
    }
}
