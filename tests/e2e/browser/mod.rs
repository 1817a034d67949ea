//! Tests the dashboard in a real browser.

mod chromium;
mod operator;
mod requester;
mod safety;

use crate::support::server::Server;
use crate::support::{Home, supervised};

/// Starts a server whose supervisor checks often. Bind the results in this order, so that the
/// server is dropped before its home.
fn served() -> (Home, Server) {
    let home = Home::new();
    supervised::configure(&home, "interval: 1s");
    let server = Server::start(&home, "");
    (home, server)
}
