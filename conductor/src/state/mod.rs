//! What ancor stores, and the [`Context`] through which every operation reads and writes it.

pub mod backup;
pub mod catalogue;
mod context;
pub mod credentials;
pub(crate) mod drained_hosts;
pub mod endpoint;
pub mod environment;
mod error;
pub mod health;
pub mod history;
pub mod kinds;
pub mod lifetime;
pub mod lossless;
pub mod notes;
pub mod plan_file;
pub(crate) mod record;
pub mod redactor;
pub(crate) mod removed_logs;
pub(crate) mod secrets;
pub mod sessions;
pub mod snapshot;
pub mod state_file;
pub mod token;
pub mod trace;
pub mod vault;

pub use context::Context;
pub use endpoint::Endpoint;
pub use environment::{Environment, Header, Pending, Revision, Run, SpecSource};
pub use error::{ProtectedAction, StateError};
pub use health::{Check, Checks, Health, Verdict};
pub use lifetime::Lifetime;
pub(crate) use notes::Notes;
pub use plan_file::PlanFile;
pub(crate) use record::{decode, put, put_only};
pub use redactor::Redactor;
pub use vault::Vault;
