//! Who is calling an operation, and what they may see and do.

use std::sync::Arc;

use ancor_conductor::query::{self, EnvironmentRow, LookupClient, Node, ReadModel};
use ancor_conductor::state::catalogue::Actor;
use ancor_conductor::state::token::{Grant, Scope, Token};
use ancor_conductor::state::{Context, snapshot};
use ancor_conductor::{Error, Result};
use ancor_store::VersionStamps;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use super::error::ApiError;
use super::{ApiResult, DEFAULT_ENVIRONMENT, Problem};
use crate::text::word;

/// The permission that a route requires of a token.
#[derive(Clone, Copy)]
pub enum Need {
    Valid,
    Scope(Scope),
    /// The token must have the scope, and must not be restricted to one environment.
    Everywhere(Scope),
}

impl Need {
    pub const HIERA: Self = Self::Scope(Scope::Hiera);
    pub const READ: Self = Self::Scope(Scope::Read);
    pub const READ_ALL: Self = Self::Everywhere(Scope::Read);
    pub const PLAN: Self = Self::Scope(Scope::Plan);
    pub const REQUEST: Self = Self::Everywhere(Scope::Request);
    pub const OPERATE: Self = Self::Scope(Scope::Operate);
    pub const OPERATE_ALL: Self = Self::Everywhere(Scope::Operate);
}

/// The user of the command line, or a client that the server has authenticated. Operations find
/// environments only through these methods, which keep a token to its own environment.
#[derive(Clone)]
pub struct Caller {
    pub context: Arc<Context>,
    /// The id of the caller's token.
    pub id: String,
    pub grant: Grant,
    /// The token's text. A dashboard session does not have it.
    pub token: Option<String>,
    /// For a lookup, the store's version when the token was checked. Reusing it saves a read.
    pub token_stamps: Option<VersionStamps>,
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        parts.extensions.remove().ok_or_else(|| Problem::internal("a route has no scope"))
    }
}

impl Caller {
    pub fn with_token(context: Arc<Context>, Token { id, grant, .. }: Token) -> Self {
        Self { context, id, grant, token: None, token_stamps: None }
    }

    /// The user of the command line, or any client of a server without tokens, may do everything.
    pub fn unrestricted(context: Arc<Context>, name: &str) -> Self {
        let grant = Grant::everything(name);
        Self { context, id: String::new(), grant, token: None, token_stamps: None }
    }

    pub fn check(&self, need: Need) -> Result<()> {
        if let Need::Scope(scope) | Need::Everywhere(scope) = need {
            self.require(scope)?;
        }
        match (need, &self.grant.environment) {
            (Need::Everywhere(_), Some(only)) => {
                Err(ApiError::NeedsAllEnvironments { only: only.clone() }.into())
            }
            _ => Ok(()),
        }
    }

    pub fn actor(&self) -> Actor {
        let is_operator = self.check(Need::OPERATE_ALL).is_ok();
        Actor { id: self.id.clone(), name: self.grant.name.clone(), is_operator }
    }

    pub fn require(&self, scope: Scope) -> Result<()> {
        let missing = || ApiError::MissingScope { scope: word(scope) }.into();
        self.grant.has(scope).then_some(()).ok_or_else(missing)
    }

    /// Resolves the name or id of an environment, which need not exist.
    pub async fn name(&self, requested: &str) -> Result<String> {
        let name =
            snapshot::resolve_name(&self.context, requested).await?.unwrap_or(requested.into());
        match self.grant.environment.clone() {
            Some(only) if only != name => Err(ApiError::OtherEnvironment { only }.into()),
            _ => Ok(name),
        }
    }

    /// Resolves the name or id of an environment that must exist.
    pub async fn existing(&self, requested: &str) -> Result<String> {
        Ok(self.read_model(requested).await?.name().into())
    }

    pub async fn read_model(&self, requested: &str) -> Result<ReadModel> {
        let loaded = query::load_read_model(&self.context, &self.name(requested).await?).await;
        loaded.map_err(|it| self.hide_other_names(it))
    }

    /// The usual help names other environments, which a restricted token must not learn of.
    fn hide_other_names(&self, error: Error) -> Error {
        let is_restricted = self.grant.environment.is_some();
        match error {
            Error::NotFound { kind: kind @ "environment", name, .. } if is_restricted => {
                Error::NotFound { kind, name, help: "plan a spec to create it".into() }
            }
            error => error,
        }
    }

    /// Loads the requested environment, or else every environment that the caller may see.
    pub async fn read_models(&self, requested: Option<&str>) -> Result<Vec<ReadModel>> {
        match requested {
            Some(requested) => Ok(vec![self.read_model(requested).await?]),
            None => query::load_read_models(&self.context, self.grant.environment.as_deref()).await,
        }
    }

    /// Lists the environments that [`Self::read_models`] skips because they cannot be read.
    pub async fn unreadable_environments(&self) -> Result<Vec<EnvironmentRow>> {
        match self.grant.environment {
            Some(_) => Ok(Vec::new()),
            None => query::unreadable_environments(&self.context).await,
        }
    }

    /// Resolves a role's slug or id to its environment and its slug.
    pub async fn role(&self, requested: Option<&str>, role: &str) -> Result<(String, String)> {
        let default = self.grant.environment.as_deref().unwrap_or(DEFAULT_ENVIRONMENT);
        let (environment, slug) =
            role.split_once(':').unwrap_or((requested.unwrap_or(default), role));
        Ok((self.existing(environment).await?, slug.into()))
    }

    /// Finds an instance in the requested environment, or else in any that the caller may see.
    pub async fn node(&self, within: Option<&str>, name: &str, by: LookupClient) -> Result<Node> {
        let only = self.only_environment(within).await?;
        let stamps = match &self.token_stamps {
            Some(stamps) => stamps.clone(),
            None => self.context.store().stamps().await?,
        };
        match query::find_node_at(&self.context, &stamps, only.as_deref(), name, by).await {
            // A Puppet master may be set up before the first plan of its token's environment.
            Err(Error::NotFound { kind: "environment", .. }) if within.is_none() => {
                let help = "nothing is deployed".into();
                Err(Error::NotFound { kind: "instance", name: name.into(), help })
            }
            node => node.map_err(|it| self.hide_other_names(it)),
        }
    }

    /// The environment that a search is confined to, by the request or by the token.
    pub async fn only_environment(&self, within: Option<&str>) -> Result<Option<String>> {
        match within {
            Some(requested) => self.name(requested).await.map(Some),
            None => Ok(self.grant.environment.clone()),
        }
    }

    /// Finds an instance only by its exact name or id, as a request that acts on it must.
    pub async fn instance(&self, requested: Option<&str>, name: &str) -> Result<Node> {
        let node = self.node(requested, name, LookupClient::Person).await?;
        if node.name() != name && node.id().as_str() != name {
            let help = format!("did you mean `{}`?", node.name());
            return Err(Error::NotFound { kind: "instance", name: name.into(), help });
        }
        Ok(node)
    }
}
