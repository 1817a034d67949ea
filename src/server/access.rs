//! Middleware that authenticates API requests and checks their permissions.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ancor_conductor::Error;
use ancor_conductor::state::Context;
use ancor_conductor::state::token::{self, Scope, Token};
use ancor_store::VersionStamps;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use tracing::info;

use super::error::ServerError;
use super::state::Server;
use crate::api::{ApiResult, Caller, Need, Problem, refuse_large, refuse_unknown_parameters};

const REVOCATION_INTERVAL: Duration = Duration::from_millis(200);

/// Checks a request's token, parameters and size before its body is read.
pub(super) async fn authorize(
    State((server, need, limit)): State<(Arc<Server>, Need, usize)>,
    mut request: Request,
    next: Next,
) -> ApiResult {
    let token = token_in(request.headers(), need);
    let caller = if server.has_tokens {
        let (found, stamps) = authenticate(&server.context, token.as_deref()).await?;
        let is_lookup = matches!(need, Need::Scope(Scope::Hiera)) && request.method().is_safe();
        let token_stamps = is_lookup.then_some(stamps);
        Caller { token, token_stamps, ..Caller::with_token(server.context.clone(), found) }
    } else {
        server.anyone()
    };
    caller.check(need)?;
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
        _ => Ok(pass(caller, request, next).await),
    }
}

/// Passes a request to its handler, and logs it if it changes something.
pub(super) async fn pass(caller: Caller, mut request: Request, next: Next) -> Response {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let name = caller.grant.name.clone();
    request.extensions_mut().insert(caller);
    let response = next.run(request).await;
    if !method.is_safe() {
        info!(token = name, status = response.status().as_u16(), "{method} {path}");
    }
    response
}

/// Returns once the caller's token is revoked. A stream must end at that point.
pub(super) async fn revoked(caller: &Caller) -> Problem {
    let Some(token) = &caller.token else { return std::future::pending().await };
    loop {
        match authenticate(&caller.context, Some(token)).await {
            Err(problem) if problem.status == StatusCode::UNAUTHORIZED => return problem,
            _ => tokio::time::sleep(REVOCATION_INTERVAL).await,
        }
    }
}

async fn authenticate(context: &Context, token: Option<&str>) -> ApiResult<(Token, VersionStamps)> {
    let refusal = |why| Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", why);
    let token = token.ok_or_else(|| {
        refusal("this needs a token. Set ANCOR_TOKEN, or send `Authorization: Bearer TOKEN`")
    })?;
    let stamps = context.store().stamps().await.map_err(Error::from)?;
    let found = token::find_at(context, &stamps, token).await?;
    found.map(|found| (found, stamps)).ok_or_else(|| {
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

/// Protects a server without tokens from web pages in the user's browser, which could otherwise
/// reach loopback directly or by DNS rebinding.
pub(super) async fn refuse_foreign(request: Request, next: Next) -> ApiResult {
    if is_foreign(&request) {
        return Err(Error::from(ServerError::ForeignRequest).into());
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
