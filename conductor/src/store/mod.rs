//! Where environments are kept: records of bytes, grouped by environment and kind.

mod lock;
mod sqlite;

use async_trait::async_trait;

pub use sqlite::SqliteStore;

use crate::Result;

/// # Guarantees
///
/// - A batch is atomic, and durable when `write` returns.
/// - `read` sees whole batches, and never waits for a writer.
/// - An environment has at most one lease. It ends when it is dropped or its process dies.
/// - Once a newer lease has been given, a write with an older one's token is refused.
#[async_trait]
pub trait Store: Send + Sync {
    /// The environments that have any record, by name.
    async fn environments(&self) -> Result<Vec<String>>;

    /// One snapshot of the records of some kinds, ordered by kind and key.
    async fn read(&self, environment: &str, kinds: &[&str]) -> Result<Vec<Record>>;

    async fn get(&self, environment: &str, kind: &str, key: &str) -> Result<Option<Vec<u8>>>;

    async fn keys(&self, environment: &str, kind: &str) -> Result<Vec<String>>;

    /// Fails with [`crate::Error::Locked`] if someone holds the environment.
    async fn lease(&self, environment: &str) -> Result<Lease>;

    async fn is_leased(&self, environment: &str) -> Result<bool>;

    async fn write(&self, lease: &Lease, batch: Vec<Write>) -> Result<()>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub kind: String,
    pub key: String,
    pub value: Vec<u8>,
}

#[derive(Debug)]
pub enum Write {
    Put { kind: &'static str, key: String, value: Vec<u8> },
    Delete { kind: &'static str, key: String },
    DeleteKind(&'static str),
    DeleteEnvironment,
}

/// The right to change one environment.
pub struct Lease {
    pub environment: String,
    /// Greater than that of every earlier lease.
    pub token: i64,
    /// Whatever holds the lease until it is dropped.
    pub guard: Box<dyn Send + Sync>,
}
