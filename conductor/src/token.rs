//! What callers of the API show, and what that allows them.

use std::collections::BTreeSet;

use ancor_compiler::name::Digest;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::environment::check_name;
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
    /// Ask for environments from templates, and see those.
    Request,
    /// Everything, which includes running code.
    Operate,
}

/// What a token allows.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Grant {
    /// For people, and for the server's log.
    pub name: String,
    pub scopes: BTreeSet<Scope>,
    /// The only environment that it may see or change.
    pub environment: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Token {
    /// Part of its text, and no secret.
    pub id: String,
    #[serde(flatten)]
    pub grant: Grant,
    pub created_at: Timestamp,
    /// A revoked token is kept, so that restoring a backup does not bring it back.
    pub revoked_at: Option<Timestamp>,
}

/// A token that has just been made, with the only copy of its text.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewToken {
    #[serde(flatten)]
    pub facts: Token,
    pub token: String,
}

/// The text has 256 random bits, so a fast hash guards it as well as a slow one would.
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
            return Err(Error::Malformed(
                "give the token a name of 1 to 100 printable characters".into(),
            ));
        }
        if scopes.is_empty() {
            return Err(Error::Malformed("give the token at least one scope".into()));
        }
        let facts = Token {
            id: random::hex(1),
            grant: self,
            created_at: Timestamp::now(),
            revoked_at: None,
        };
        let token = format!("ancor_{}_{}", facts.id, random::hex(4));
        let stored = Stored { token: facts.clone(), hash: hash(&token) };
        Ok((NewToken { facts, token }, stored))
    }
}

pub(crate) fn hash(text: &str) -> Digest {
    Digest::of_parts([text])
}
