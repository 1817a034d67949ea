//! Renders a handler's data to HTML with the templates in `pages/`.

use std::sync::Arc;

use ancor_conductor::Error;
use axum::Extension;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Redirect, Response};
use handlebars::{Handlebars, RenderError, handlebars_helper, html_escape};
use include_dir::{Dir, include_dir};
use serde_json::{Value, json};

use crate::api::Problem;
use crate::server::error::ServerError;

static PAGES: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/server/dashboard/pages");

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// live.js sends this header when it reloads the current page.
const LIVE: &str = "x-live";

/// The error is also a page, which explains the failure.
pub type PageResult<T = Page> = Result<T, Page>;

#[derive(Clone)]
pub struct Page {
    name: &'static str,
    title: String,
    status: StatusCode,
    /// The seconds between reloads by live.js, or 0 for none.
    refresh: u8,
    data: Value,
}

/// The name and permissions of the signed-in user, for the templates.
#[derive(Clone)]
pub struct Viewer(pub Value);

impl Page {
    pub fn new(name: &'static str, title: impl ToString, data: Value) -> Self {
        Self { name, title: title.to_string(), status: StatusCode::OK, refresh: 0, data }
    }

    pub fn live(self, refresh: u8) -> Self {
        Self { refresh, ..self }
    }

    fn html(self, pages: &Handlebars, viewer: Value, path: &str) -> Result<String, RenderError> {
        let Self { name, title, refresh, mut data, .. } = self;
        data["viewer"] = viewer.clone();
        let frame = json!({
            "title": title, "refresh": refresh, "viewer": viewer,
            "section": path.split('/').nth(1).unwrap_or_default(),
            "body": pages.render(name, &data)?,
        });
        pages.render("frame", &frame)
    }
}

/// Redirects after a form is posted, so that reloading the page does not post it again.
pub fn redirect(path: &str) -> Response {
    Redirect::to(path).into_response()
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

impl From<Problem> for Page {
    fn from(Problem { title, status, detail, .. }: Problem) -> Self {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self { status, ..Self::new("problem", &title, json!({ "title": title, "detail": detail })) }
    }
}

impl From<Error> for Page {
    fn from(error: Error) -> Self {
        Problem::from(error).into()
    }
}

impl From<ServerError> for Page {
    fn from(error: ServerError) -> Self {
        Error::from(error).into()
    }
}

type Pages = Extension<Arc<Handlebars<'static>>>;

pub async fn render(Extension(pages): Pages, request: Request, next: Next) -> Response {
    let (is_live, path) = (request.headers().contains_key(LIVE), request.uri().path().to_owned());
    let mut response = next.run(request).await;
    let Some(page) = response.extensions_mut().remove::<Page>() else { return response };
    let viewer = response.extensions_mut().remove().map_or(Value::Null, |Viewer(it)| it);
    // An object may be removed while its page is open. live.js must still show the new page.
    let status =
        if is_live && page.status.is_client_error() { StatusCode::OK } else { page.status };
    let headers =
        [(header::CONTENT_SECURITY_POLICY, POLICY), (header::REFERRER_POLICY, "same-origin")];
    match page.html(&pages, viewer, &path) {
        Ok(html) => (status, headers, Html(html)).into_response(),
        Err(error) => Problem::internal(error).into_response(),
    }
}

/// Escapes text as HTML, and marks the parts between backticks as code.
fn mark_code(text: &str) -> String {
    if text.matches('`').count() % 2 == 1 {
        return html_escape(text);
    }
    let parts = text.split('`').map(html_escape).enumerate();
    parts.map(|(nth, it)| if nth % 2 == 1 { format!("<code>{it}</code>") } else { it }).collect()
}

// These three return markup, so they are used in triple braces, and escape their own input.
handlebars_helper!(prose: |text: str| mark_code(text));
handlebars_helper!(sentence: |text: str| {
    // Capitalise only a plain word, so that a name keeps its case.
    let word = text.split(' ').next().filter(|it| it.chars().all(|it| it.is_ascii_lowercase()));
    let first = word.and_then(|it| it.get(..1)).unwrap_or_default();
    first.to_uppercase() + &mark_code(&text[first.len()..])
});
handlebars_helper!(time: |text: str| {
    let element = |at: jiff::Timestamp| {
        format!("<time datetime=\"{at:.0}\">{}</time>", at.strftime("%F %T UTC"))
    };
    text.parse().map(element).unwrap_or_default()
});
handlebars_helper!(words: |text: str| text.replace('_', " "));
handlebars_helper!(quoted: |value: Json| value.to_string());
handlebars_helper!(is_web: |url: str| url.starts_with("http://") || url.starts_with("https://"));

pub fn templates() -> ancor_conductor::Result<Handlebars<'static>> {
    let mut pages = Handlebars::new();
    pages.set_strict_mode(true);
    // Indenting partials would also indent the lines of a spec in a text area.
    pages.set_prevent_indent(true);
    pages.register_helper("prose", Box::new(prose));
    pages.register_helper("sentence", Box::new(sentence));
    pages.register_helper("time", Box::new(time));
    pages.register_helper("words", Box::new(words));
    pages.register_helper("quoted", Box::new(quoted));
    pages.register_helper("is_web", Box::new(is_web));
    for file in PAGES.files() {
        let name = file.path().file_stem().unwrap_or_default().to_string_lossy();
        let added = pages.register_template_string(&name, String::from_utf8_lossy(file.contents()));
        added.map_err(|error| ServerError::InvalidPage(error.into()))?;
    }
    Ok(pages)
}
