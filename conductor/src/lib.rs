//! The half of ANCOR that has effects: it stores environments and runs the compiler's plans.
//!
//! Front ends call [`operations::Context`]. Nothing here decides an address, a port, an
//! implementation or an order, and nothing prints: progress goes out as [`event::Event`]s.

pub mod catalogue;
pub mod change;
pub mod config;
pub mod debugger;
mod error;
pub mod event;
pub mod executor;
pub mod notify;
pub mod plan_report;
pub mod query;
mod random;
pub mod reconcile;
pub mod runtime;
pub mod source;
pub mod state;
pub mod stateless;
pub mod supervisor;

pub use error::{Error, Result};
