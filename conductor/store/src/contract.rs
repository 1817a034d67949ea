//! The [`Store`] trait, and the records, writes and leases that it works with.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use async_trait::async_trait;

use crate::error::{Error, Result};

/// The version of the records, of each store's schema and of an exported state. A release that
/// raises the version must still open every lower one.
pub const FORMAT: i64 = 2;

/// A database of records. A batch is the list of [`Write`]s that one call applies.
///
/// # Guarantees
///
/// - A batch is atomic, and is durable when `write` or `write_unleased` returns.
/// - A read sees each batch completely or not at all, and sees every batch that was written before
///   the read began. A read never waits for a lease.
/// - A space has at most one lease. The lease ends when it is dropped, or some time after its
///   process has died or stalled.
/// - A write is refused once its lease has ended and another lease has been granted.
/// - Every read and write is refused once another process has raised the store's format above
///   [`FORMAT`], even if this process opened the store earlier.
#[async_trait]
pub trait Store: Send + Sync {
    /// Describes the store's location in one line, without credentials.
    fn describe(&self) -> String;

    /// Returns the stamp of each space that has been written to since its last `DeleteAll`.
    async fn stamps(&self) -> Result<VersionStamps>;

    /// Looks for damage that reading would not notice, such as records that an index has lost.
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Verifies the checksums of the values in one space.
    async fn check_values(&self, _space: &str) -> Result<()> {
        Ok(())
    }

    /// Removes deleted and overwritten values from the store's files, if the store controls those.
    async fn erase_deleted(&self) -> Result<()> {
        Ok(())
    }

    /// Reads a consistent snapshot, sorted by kind and key. An empty `kinds` means every kind.
    async fn read(&self, space: &str, kinds: &[&str]) -> Result<Vec<Record>>;

    async fn get(&self, space: &str, kind: &str, key: &str) -> Result<Option<Vec<u8>>>;

    async fn keys(&self, space: &str, kind: &str) -> Result<Vec<String>>;

    /// Returns the kinds of record in a space, sorted.
    async fn kinds(&self, space: &str) -> Result<Vec<String>>;

    /// Fails with [`Error::Locked`] if the space is already leased.
    async fn lease(&self, space: &str) -> Result<Lease>;

    async fn is_leased(&self, space: &str) -> Result<bool>;

    async fn write(&self, lease: &Lease, batch: Vec<Write>) -> Result<()>;

    /// Writes to a space that is never leased. If batches conflict, the last one wins.
    async fn write_unleased(&self, space: &str, batch: Vec<Write>) -> Result<()>;
}

/// Maps each space to its version stamp, a random number that every batch replaces. Data that was
/// read after a stamp is current for as long as that stamp is unchanged.
pub type VersionStamps = Arc<BTreeMap<String, i64>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub kind: String,
    pub key: String,
    pub value: Vec<u8>,
}

#[derive(Debug)]
pub enum Write {
    Put(Record),
    Delete { kind: &'static str, key: String },
    DeleteKind(&'static str),
    DeleteAll,
}

/// The exclusive right to change one space.
pub struct Lease {
    pub space: String,
    /// The fencing token, which is greater than that of every earlier lease of the space.
    pub token: i64,
    pub deadline: LeaseDeadline,
    /// Dropping the guard releases the lease.
    pub guard: Box<dyn Send + Sync>,
}

/// The time until which this process is certain to hold a lease. The default never expires.
#[derive(Clone, Default)]
pub struct LeaseDeadline(Arc<Mutex<Option<Instant>>>);

impl LeaseDeadline {
    pub(crate) fn set(&self, until: Instant) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(until);
    }

    pub fn check(&self) -> Result<()> {
        match *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(until) if until <= Instant::now() => Err(Error::LeaseLost),
            _ => Ok(()),
        }
    }

    /// Runs `work`, and cancels it if it is polled after the lease has expired. This keeps a
    /// process that was paused from changing a system that another process has taken over.
    pub async fn during<T, E: From<Error>>(
        self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|context| {
            self.check()?;
            work.as_mut().poll(context)
        })
        .await
    }
}

/// Whether a batch has a `DeleteAll` with no `Put` after it. The space then loses its stamp.
pub(crate) fn empties_space(batch: &[Write]) -> bool {
    let since = batch.rsplit(|write| matches!(write, Write::DeleteAll)).next().unwrap_or(batch);
    since.len() < batch.len() && !since.iter().any(|write| matches!(write, Write::Put(_)))
}

/// Describes this process for the message of [`Error::Locked`].
pub(crate) fn this_process() -> String {
    let by_id = |_| format!("user id {}", rustix::process::getuid().as_raw());
    let user = std::env::var("USER").map_or_else(by_id, |name| format!("the user {name}"));
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let (process, since) = (std::process::id(), jiff::Timestamp::now());
    format!("process {process} of {user} on {host}, since {since:.0}")
}

/// Fails if the store or file called `name` has a newer format than this ancor can read.
pub fn check_format(name: impl ToString, format: i64) -> Result<()> {
    match format {
        ..=FORMAT => Ok(()),
        _ => Err(Error::NewerFormat { name: name.to_string(), format }),
    }
}
