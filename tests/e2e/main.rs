//! End-to-end tests that run the `ancor` binary as users do. They form one test binary, so that
//! linking happens once.
//!
//! A test that needs more than Rust and python3 is marked as ignored, and `tests/run` sets up what
//! it needs. Modules named `extended` hold soak tests, large deployments and repeated scenarios,
//! which run only with `tests/run --all`. The same applies to code behind `provided::is_extended`.

mod backups;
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
mod puppet;
mod release;
mod schema;
mod schemathesis;
mod server;
mod store;
mod support;
mod upgrade;
