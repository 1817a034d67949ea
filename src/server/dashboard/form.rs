//! The fields of a form, from its body or from the query.

use ancor_conductor::Result;
use ancor_conductor::source::ParameterValues;
use axum::extract::{FromRequest, Request};
use serde_json::Value;

use super::page::{Page, PageResult};
use crate::api::Body;
use crate::server::error::ServerError;

#[derive(Clone, Default)]
pub struct Form(pub Vec<(String, String)>);

impl<S: Send + Sync> FromRequest<S> for Form {
    type Rejection = Page;

    async fn from_request(request: Request, state: &S) -> PageResult<Self> {
        let bytes = match request.method().is_safe() {
            true => request.uri().query().unwrap_or_default().to_owned().into(),
            false => Body::from_request(request, state).await?.0,
        };
        // A browser sends every line break as CRLF.
        let fields = form_urlencoded::parse(&bytes)
            .map(|(name, it)| (name.into(), it.replace("\r\n", "\n")));
        Ok(Self(fields.collect()))
    }
}

impl Form {
    pub fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |it| it.0 == name).map(|it| it.1.as_str())
    }

    /// Returns a field's last value, or an empty string if the field is absent.
    pub fn text(&self, name: &str) -> &str {
        self.all(name).last().unwrap_or_default()
    }

    pub fn filled(&self, name: &str) -> Option<String> {
        Some(self.text(name).trim()).filter(|it| !it.is_empty()).map(Into::into)
    }

    pub fn has(&self, name: &str) -> bool {
        self.filled(name).is_some()
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.filled(name) else { return Ok(None) };
        Ok(Some(text.parse().map_err(|_| ServerError::NotANumber { field: name.into(), text })?))
    }

    /// Parses lines of `NAME=VALUE`. A line with only a name unsets that parameter.
    pub fn assignments(&self, name: &str) -> ParameterValues {
        let lines = self.text(name).lines().map(str::trim).filter(|it| !it.is_empty());
        let pairs = lines.map(|line| {
            line.split_once('=').map_or((line, Value::Null), |it| (it.0, it.1.trim().into()))
        });
        pairs.map(|(name, value)| (name.trim().into(), value)).collect()
    }
}
