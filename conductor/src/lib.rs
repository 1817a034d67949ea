//! The half of ANCOR that has effects: it stores environments and runs the compiler's plans.
//!
//! Front ends call [`operations::Conductor`]. Nothing here decides an address, a port, an
//! implementation or an order, and nothing prints: progress goes out as [`event::Event`]s.

pub mod catalogue;
mod checker;
pub mod confidential;
pub mod config;
pub mod configurer;
pub mod debugger;
pub mod environment;
mod error;
pub mod event;
pub mod executor;
pub mod folder;
pub mod health;
pub mod history;
mod lossless;
pub mod master;
pub mod notes;
pub mod notify;
pub mod operations;
pub mod plan_file;
mod random;
pub mod redactor;
pub mod source;
pub mod state_file;
pub mod supervisor;
pub mod token;
pub mod trace;
pub mod vault;
mod verified;

pub use error::{Error, Result};
