//! Signing in and out, and the middleware that checks sessions and rejects cross-site forms.

use std::sync::Arc;

use ancor_conductor::state::sessions;
use ancor_conductor::state::token::{self};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde_json::json;
use tracing::info;

use super::form::Form;
use super::page::{Page, PageResult, Viewer, redirect};
use crate::api::{Caller, Need};
use crate::server::access;
use crate::server::error::ServerError;
use crate::server::state::{self, Server};

const COOKIE: &str = "ancor_session";

pub async fn authorize(
    State((server, need)): State<(Arc<Server>, Need)>,
    request: Request,
    next: Next,
) -> PageResult<Response> {
    let Some(caller) = identify(&server, request.headers()).await? else {
        let here = request.uri().path_and_query().map_or("/", |it| it.as_str());
        if here == "/" || !request.method().is_safe() {
            return Ok(redirect("/sign-in"));
        }
        let here: String = form_urlencoded::byte_serialize(here.as_bytes()).collect();
        return Ok(redirect(&format!("/sign-in?next={here}")));
    };
    let may = |need| caller.check(need).is_ok();
    let actor = caller.actor();
    let viewer = json!({
        "name": actor.name,
        "has_session": server.has_tokens,
        "reads": may(Need::READ),
        "sees_hosts": may(Need::READ_ALL) && server.context.config.sites.values().any(|it| it.provider() == "static"),
        "operates": may(Need::OPERATE),
        "requests": may(Need::REQUEST),
        "approves": actor.is_operator,
    });
    let mut response = match caller.check(need) {
        Ok(()) => access::pass(caller, request, next).await,
        Err(error) => Page::from(error).into_response(),
    };
    response.extensions_mut().insert(Viewer(viewer));
    Ok(response)
}

async fn identify(server: &Server, headers: &HeaderMap) -> PageResult<Option<Caller>> {
    if !server.has_tokens {
        return Ok(Some(server.anyone()));
    }
    for session in sessions(headers) {
        if let Some(token) = sessions::signed_in(&server.context, session, Timestamp::now()).await?
        {
            return Ok(Some(Caller::with_token(server.context.clone(), token)));
        }
    }
    Ok(None)
}

fn sessions(headers: &HeaderMap) -> Vec<&str> {
    let cookies = headers.get_all(header::COOKIE).iter().filter_map(|it| it.to_str().ok());
    let pairs = cookies.flat_map(|it| it.split(';')).filter_map(|it| it.trim().split_once('='));
    pairs.filter(|it| it.0 == COOKIE).map(|it| it.1).collect()
}

/// A `SameSite` cookie is not enough. A page on another port of this host counts as the same site,
/// and a requester's own environment may serve such a page.
pub async fn refuse_cross_site(request: Request, next: Next) -> PageResult<Response> {
    if !request.method().is_safe() && !is_own(request.headers()) {
        return Err(ServerError::CrossSiteForm.into());
    }
    Ok(next.run(request).await)
}

fn is_own(headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).map(|it| it.to_str().unwrap_or_default());
    // Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback.
    match (text("sec-fetch-site"), text("origin").and_then(|it| it.split_once("://"))) {
        (Some(site), _) => site == "same-origin",
        (None, origin) => origin.is_some_and(|it| Some(it.1) == text("host")),
    }
}

pub async fn form(server: state::State, query: Form) -> Response {
    if server.has_tokens { page(&query, None).into_response() } else { redirect("/") }
}

fn page(form: &Form, error: Option<&str>) -> Page {
    Page::new("sign-in", "Sign in", json!({ "next": form.text("next"), "error": error }))
}

pub async fn sign_in(server: state::State, headers: HeaderMap, form: Form) -> PageResult<Response> {
    let Some(token) = token::find(&server.context, form.text("token").trim()).await? else {
        return Err(page(&form, Some("That token is wrong, or has been revoked.")));
    };
    let session = sessions::sign_in(&server.context, &token, Timestamp::now()).await?;
    info!(token = token.grant.name, "signed in to the dashboard");
    let is_behind_tls =
        headers.get(header::ORIGIN).is_some_and(|it| it.as_bytes().starts_with(b"https:"));
    let secure = if server.has_tls || is_behind_tls { "; Secure" } else { "" };
    let cookie = format!("{COOKIE}={session}; Path=/; HttpOnly; SameSite=Lax{secure}");
    let is_here = |it: &&str| {
        it.starts_with('/')
            && !it.contains("//")
            && it.chars().all(|it| it.is_ascii_graphic() && it != '\\')
    };
    let next = Some(form.text("next")).filter(is_here).unwrap_or("/");
    Ok(([(header::SET_COOKIE, cookie)], redirect(next)).into_response())
}

pub async fn sign_out(caller: Caller, headers: HeaderMap) -> PageResult<Response> {
    for session in sessions(&headers) {
        sessions::sign_out(&caller.context, session).await?;
    }
    let cookie = format!("{COOKIE}=; Path=/; Max-Age=0");
    Ok(([(header::SET_COOKIE, cookie)], redirect("/sign-in")).into_response())
}
