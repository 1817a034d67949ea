//! Tests `ancor serve` with the SQLite store.

mod access;
pub mod changes;
pub mod hiera;
mod listening;
mod original;
mod pipelines;
mod remote;
mod reports;
mod sessions;
pub mod templates;
mod watching;

use crate::support::server::Server;
use crate::support::{Home, rig};

/// Deploys the rig without a supervisor, because `rig::hold` would mistake the supervisor's checks
/// for a change. Bind the results in this order, so that the server is dropped before its home.
fn deployed(options: &str) -> (Home, Server) {
    let home = Home::new();
    home.up(rig::SPEC);
    let server = Server::start(&home, &format!("--no-supervisor {options}"));
    (home, server)
}
