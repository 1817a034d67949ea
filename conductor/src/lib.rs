//! The half of ANCOR that has effects: it stores environments and runs the compiler's plans.
//!
//! Front ends call [`operations::Conductor`]. Nothing here decides an address, a port, an
//! implementation or an order, and nothing prints: progress goes out as [`event::Event`]s.

pub mod config;
pub mod configurer;
pub mod environment;
mod error;
pub mod event;
pub mod executor;
pub mod files;
pub mod history;
pub mod operations;
pub mod plan_file;
pub mod provider;
pub mod source;
pub mod store;
pub mod transport;

pub use error::{Error, Result};
