//! Stores ancor's state as records of bytes, each identified by a space, a kind and a key.
//!
//! SQLite and MongoDB implement the [`Store`] trait. A space is a namespace, and each environment
//! has one. The names of other spaces start with `@`. This crate never interprets a record.

mod contract;
mod error;
mod lock;
mod mongo;
mod packing;
pub mod permissions;
mod sqlite;

pub use contract::{FORMAT, Lease, Record, Store, VersionStamps, Write, check_format};
pub use error::{Error, RESTORE, Result, UPGRADE};
pub use lock::LockFile;
pub use mongo::MongoStore;
pub use sqlite::SqliteStore;
