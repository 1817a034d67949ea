//! The `ancor` binary, used as its users use it. One test binary, so that it links once.
//!
//! A test that needs more than Rust and python3 is ignored, and `tests/run` provides for it. A test in a
//! module named `extended` is a soak, a fleet or a repeat, which `tests/run` runs only with `--all`.
//! So is a part of a test that asks `provided::is_extended`.

mod browser;
mod cli;
mod clouds;
mod docker;
mod engine_settings;
mod forms;
mod hosts;
mod imports;
mod install;
mod limits;
mod local;
mod logging;
mod manual;
mod mongodb;
mod notify;
mod release;
mod schema;
mod schemathesis;
mod server;
mod store;
mod support;
mod upgrade;
