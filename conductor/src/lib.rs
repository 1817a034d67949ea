//! The part of ancor that has side effects: it stores environments and runs the compiler's plans.
//!
//! The command line and the server call functions that take a [`state::Context`]. This
//! crate chooses no address, port, implementation or order of steps, which is the compiler's job.
//! It also prints nothing, and reports progress as [`event::Event`]s.

pub mod backups;
pub mod catalogue;
pub mod change;
pub mod compose;
pub mod config;
pub mod debugger;
mod error;
pub mod event;
pub mod executor;
pub mod jobs;
pub mod notify;
pub mod plan_report;
pub mod puppet;
pub mod query;
mod random;
pub mod reconcile;
pub mod runtime;
pub mod source;
pub mod state;
pub mod stateless;
pub mod supervisor;

pub use error::{Cause, Error, Result};
