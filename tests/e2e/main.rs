//! The `ancor` binary, used as its users use it. One test binary, so that it links once.
//!
//! `docker` needs an engine, so its tests are ignored unless `tests/run` asks for them.

mod cli;
mod docker;
mod local;
mod support;
