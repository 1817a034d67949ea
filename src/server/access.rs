//! Who is asking, and what they may see and do.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ancor_conductor::query::{self, Asker, EnvironmentRow, Node, ReadModel};
use ancor_conductor::state::catalogue::Actor;
use ancor_conductor::state::snapshot;
use ancor_conductor::state::token::{self, Grant, Scope, Token};
use ancor_conductor::{Error, Result};
use ancor_store::Stamps;
use axum::extract::{DefaultBodyLimit, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::extract::{refuse_large, refuse_unknown_parameters};
use super::{Answer, Server, log};
use crate::api::Problem;
use crate::arguments::DEFAULT_ENVIRONMENT;
use crate::output::word;

const TOKEN_CHECKS: Duration = Duration::from_millis(200);

/// What a route asks of a token.
#[derive(Clone, Copy)]
pub(super) enum Need {
    Valid,
    Scope(Scope),
    /// The scope, for all environments.
    Everywhere(Scope),
}

/// Whoever has passed [`admit`]. Handlers reach environments only through it.
#[derive(Clone)]
pub(super) struct Caller {
    pub server: Arc<Server>,
    /// That of its token.
    id: String,
    grant: Grant,
    /// A session has none.
    token: Option<String>,
    /// For a lookup, the stamps that its token was checked at. They serve for its data too.
    arrival: Option<Stamps>,
}

/// Comes before a request's body is read.
pub(super) async fn admit(
    State((server, need, limit)): State<(Arc<Server>, Need, usize)>,
    mut request: Request,
    next: Next,
) -> Answer<Response> {
    let token = token_in(request.headers(), need);
    let caller = match authenticate(&server, token.as_deref()).await? {
        Some((found, stamps)) => {
            let is_lookup = matches!(need, Need::Scope(Scope::Hiera)) && request.method().is_safe();
            Caller { token, arrival: is_lookup.then_some(stamps), ..Caller::holding(server, found) }
        }
        None => Caller::anyone(server),
    };
    caller.meet(need)?;
    if !request.method().is_safe() {
        refuse_unknown_parameters(request.uri())?;
        refuse_large(request.headers(), limit)?;
        DefaultBodyLimit::max(limit).apply(&mut request);
    }
    match need {
        Need::Scope(Scope::Hiera) => {
            request.extensions_mut().insert(caller);
            Ok(next.run(request).await)
        }
        _ => Ok(caller.pass(request, next).await),
    }
}

/// `None` on a server without tokens.
async fn authenticate(server: &Server, token: Option<&str>) -> Answer<Option<(Token, Stamps)>> {
    if !server.has_tokens {
        return Ok(None);
    }
    let refusal = |why| Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", why);
    let token = token.ok_or_else(|| {
        refusal("this needs a token. Set ANCOR_TOKEN, or send `Authorization: Bearer TOKEN`")
    })?;
    let stamps = server.context.store().stamps().await.map_err(Error::from)?;
    let found = token::find_at(&server.context, &stamps, token).await?;
    found.map(|found| Some((found, stamps))).ok_or_else(|| {
        refusal("the token is wrong, or has been revoked. `ancor token create` makes another")
    })
}

/// Puppet's report processor can send a token only as a password.
fn token_in(headers: &HeaderMap, need: Need) -> Option<String> {
    let (scheme, credentials) =
        headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match (scheme.to_ascii_lowercase().as_str(), need) {
        ("bearer", _) => Some(credentials.trim().into()),
        ("basic", Need::Scope(Scope::Hiera)) => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(credentials.trim()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.into())
        }
        _ => None,
    }
}

/// Without tokens, any page in the user's browser could reach a server on loopback: directly, or
/// under a name of its own that it has pointed there.
pub(super) async fn refuse_foreign(request: Request, next: Next) -> Answer<Response> {
    if is_foreign(&request) {
        let why = "with --no-auth, this server answers only to localhost and loopback addresses, \
                   and to no other site's pages";
        return Err(Error::Forbidden(why.into()).into());
    }
    Ok(next.run(request).await)
}

fn is_foreign(request: &Request) -> bool {
    let text = |name| request.headers().get(name).map(|it| it.to_str().unwrap_or_default());
    let hosts =
        || text(header::HOST).into_iter().chain(request.uri().authority().map(Authority::as_str));
    let is_loopback = |authority: &str| {
        authority.parse::<Authority>().is_ok_and(|it| {
            let address = it.host().trim_matches(['[', ']']).parse::<IpAddr>();
            it.host().eq_ignore_ascii_case("localhost") || address.is_ok_and(|it| it.is_loopback())
        })
    };
    let is_own = |origin: &str| {
        origin.split_once("://").is_some_and(|(_, it)| hosts().any(|host| host == it))
    };
    hosts().next().is_none()
        || !hosts().all(is_loopback)
        || !text(header::ORIGIN).is_none_or(is_own)
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        parts.extensions.remove().ok_or_else(|| Problem::internal("a route has no scope"))
    }
}

impl Caller {
    pub fn holding(server: Arc<Server>, Token { id, grant, .. }: Token) -> Self {
        Self { server, id, grant, token: None, arrival: None }
    }

    /// On a server without tokens.
    pub fn anyone(server: Arc<Server>) -> Self {
        let grant = Grant::everything("anyone");
        Self { server, id: String::new(), grant, token: None, arrival: None }
    }

    /// Hands a request to its handler, and logs it if it changes something.
    pub async fn pass(self, mut request: Request, next: Next) -> Response {
        let (method, path) = (request.method(), request.uri().path());
        let asked = (!method.is_safe()).then(|| format!("{}: {method} {path}", self.grant.name));
        request.extensions_mut().insert(self);
        let response = next.run(request).await;
        asked.inspect(|asked| log(format_args!("{asked}: {}", response.status().as_u16())));
        response
    }

    pub fn meet(&self, need: Need) -> Result<()> {
        if let Need::Scope(scope) | Need::Everywhere(scope) = need {
            self.require(scope)?;
        }
        match (need, &self.grant.environment) {
            (Need::Everywhere(_), Some(only)) => Err(Error::Forbidden(
                format!("this token is only for `{only}`. Use one for all environments").into(),
            )),
            _ => Ok(()),
        }
    }

    pub fn actor(&self) -> Actor {
        let is_operator = self.meet(Need::Everywhere(Scope::Operate)).is_ok();
        Actor { id: self.id.clone(), name: self.grant.name.clone(), is_operator }
    }

    /// Returns once its token has been revoked, which ends an answer that goes on.
    pub async fn revoked(&self) -> Problem {
        loop {
            match authenticate(&self.server, self.token.as_deref()).await {
                Err(problem) if problem.status == StatusCode::UNAUTHORIZED => return problem,
                _ => tokio::time::sleep(TOKEN_CHECKS).await,
            }
        }
    }

    pub fn require(&self, scope: Scope) -> Result<()> {
        let lacks = || {
            Error::Forbidden(format!("this needs a token with the `{}` scope", word(scope)).into())
        };
        self.grant.has(scope).then_some(()).ok_or_else(lacks)
    }

    /// The environment with this name or id, which need not exist.
    pub async fn name(&self, asked: &str) -> Result<String> {
        let name =
            snapshot::resolve_name(&self.server.context, asked).await?.unwrap_or(asked.into());
        match &self.grant.environment {
            Some(only) if *only != name => {
                Err(Error::Forbidden(format!("this token is only for `{only}`").into()))
            }
            _ => Ok(name),
        }
    }

    /// The same, for one that must.
    pub async fn existing(&self, asked: &str) -> Result<String> {
        Ok(self.read_model(asked).await?.name().into())
    }

    pub async fn read_model(&self, asked: &str) -> Result<ReadModel> {
        query::load_read_model(&self.server.context, &self.name(asked).await?)
            .await
            .map_err(|it| self.discreet(it))
    }

    /// Only who may see the other environments is told of them.
    fn discreet(&self, error: Error) -> Error {
        match error {
            Error::NotFound { kind: kind @ "environment", name, .. }
                if self.grant.environment.is_some() =>
            {
                Error::NotFound { kind, name, help: "a first plan makes it".into() }
            }
            error => error,
        }
    }

    /// The one that is asked for, or else all that the caller may see.
    pub async fn read_models(&self, asked: Option<&str>) -> Result<Vec<ReadModel>> {
        match asked {
            Some(asked) => Ok(vec![self.read_model(asked).await?]),
            None => {
                query::load_read_models(&self.server.context, self.grant.environment.as_deref())
                    .await
            }
        }
    }

    /// Those that [`Self::outlooks`] leaves out of all.
    pub async fn unreadable_environments(&self) -> Result<Vec<EnvironmentRow>> {
        match self.grant.environment {
            Some(_) => Ok(Vec::new()),
            None => query::unreadable_environments(&self.server.context).await,
        }
    }

    /// A role's environment and slug, from its slug or its id.
    pub async fn role(&self, asked: Option<&str>, role: &str) -> Result<(String, String)> {
        let usual = self.grant.environment.as_deref().unwrap_or(DEFAULT_ENVIRONMENT);
        let (environment, slug) = role.split_once(':').unwrap_or((asked.unwrap_or(usual), role));
        Ok((self.existing(environment).await?, slug.into()))
    }

    /// An instance in the environment that is asked for, or else in any that the caller may see.
    pub async fn node(&self, asked: Option<&str>, name: &str, asker: Asker) -> Result<Node> {
        let within = match asked {
            Some(asked) => Some(self.name(asked).await?),
            None => self.grant.environment.clone(),
        };
        let stamps = match &self.arrival {
            Some(stamps) => stamps.clone(),
            None => self.server.context.store().stamps().await?,
        };
        match query::find_node_at(&self.server.context, &stamps, within.as_deref(), name, asker)
            .await
        {
            // A master may be set up before the first plan of its token's environment.
            Err(Error::NotFound { kind: "environment", .. }) if asked.is_none() => {
                Err(Error::NotFound {
                    kind: "instance",
                    name: name.into(),
                    help: "nothing is deployed".into(),
                })
            }
            node => node.map_err(|it| self.discreet(it)),
        }
    }

    /// The same, by exactly its name or its id, for a request that acts on it.
    pub async fn instance(&self, asked: Option<&str>, name: &str) -> Result<Node> {
        let node = self.node(asked, name, Asker::Person).await?;
        if node.name() != name && node.id().as_str() != name {
            let help = format!("did you mean `{}`?", node.name());
            return Err(Error::NotFound { kind: "instance", name: name.into(), help });
        }
        Ok(node)
    }
}
