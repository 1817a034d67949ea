//! The state that every request and background task of a server shares.

use std::sync::{Arc, OnceLock};

use ancor_conductor::state::Context;
use utoipa::openapi::OpenApi;

use super::failures::Failures;
use super::metrics::Metrics;
use super::runs::Runs;
use crate::api::Caller;

pub(super) struct Server {
    pub context: Arc<Context>,
    pub has_tokens: bool,
    pub has_tls: bool,
    pub metrics: Metrics,
    pub runs: Runs,
    pub failures: Failures,
    /// The OpenAPI document is built with the routes, before the first request.
    pub document: OnceLock<OpenApi>,
}

pub(super) type State = axum::extract::State<Arc<Server>>;

impl Server {
    /// Returns the caller of every request on a server without tokens.
    pub fn anyone(&self) -> Caller {
        Caller::unrestricted(self.context.clone(), "anyone")
    }
}
