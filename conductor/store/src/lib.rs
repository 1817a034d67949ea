//! Where ancor keeps its state: records of bytes, grouped by space and kind.
//!
//! [`Store`] is the contract, and SQLite and MongoDB implement it. Each environment is a space. The
//! names of other spaces start with `@`. This crate knows nothing of what the records mean.

mod contract;
mod error;
mod lock;
mod mongo;
mod packing;
pub mod permissions;
mod sqlite;

pub use contract::{FORMAT, Lease, RESTORE, Record, Stamps, Store, UPGRADE, Write, check_format};
pub use error::{Error, Result};
pub use lock::LockFile;
pub use mongo::MongoStore;
pub use sqlite::SqliteStore;
