//! Where state is kept: records of bytes, grouped by space and kind.
//!
//! Each environment is a space. The names of other spaces start with `@`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use async_trait::async_trait;

use crate::error::{Error, Result};

/// Of the records, of each store's layout, and of an exported state. A release that raises it must
/// still open every lower one.
pub const FORMAT: i64 = 2;

/// The way out of a damaged store.
pub const RESTORE: &str = "Move the store aside, and restore a backup with `ancor state import`";

/// What to do about state that a newer ancor has written.
pub const UPGRADE: &str = "Upgrade ancor";

/// # Guarantees
///
/// - A batch is atomic, and durable when `write` or `note` returns.
/// - A read sees whole batches, and every batch that was written before it began. It never waits
///   for a lease.
/// - A space has at most one lease. It ends when it is dropped, and at the latest some time after
///   its process has died or stalled.
/// - A write is refused once its lease has ended and another has been given.
/// - Every read and write is refused once another process has raised the store's format above
///   [`FORMAT`], also through a handle that was opened before.
#[async_trait]
pub trait Store: Send + Sync {
    /// One line on where it is, without any credential.
    fn describe(&self) -> String;

    /// The spaces that have been written to since any `DeleteAll`.
    async fn stamps(&self) -> Result<Stamps>;

    /// Looks for damage that reading would not notice, such as records that an index has lost.
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Looks for damage in the values of one space, without reading them out.
    async fn check_values(&self, _space: &str) -> Result<()> {
        Ok(())
    }

    /// One snapshot of the records of some kinds, or with none named of all, by kind and key.
    async fn read(&self, space: &str, kinds: &[&str]) -> Result<Vec<Record>>;

    async fn get(&self, space: &str, kind: &str, key: &str) -> Result<Option<Vec<u8>>>;

    async fn keys(&self, space: &str, kind: &str) -> Result<Vec<String>>;

    /// The kinds of record that a space has, in order.
    async fn kinds(&self, space: &str) -> Result<Vec<String>>;

    /// Fails with [`Error::Locked`] if someone holds the space.
    async fn lease(&self, space: &str) -> Result<Lease>;

    async fn is_leased(&self, space: &str) -> Result<bool>;

    async fn write(&self, lease: &Lease, batch: Vec<Write>) -> Result<()>;

    /// Writes to a space that is never leased. The last batch wins.
    async fn note(&self, space: &str, batch: Vec<Write>) -> Result<()>;
}

/// For each space, a random number that every batch replaces. What was read after seeing it is
/// current for as long as it stays.
pub type Stamps = Arc<BTreeMap<String, i64>>;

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

/// The right to change one space.
pub struct Lease {
    pub space: String,
    /// Greater than that of every earlier lease of the space.
    pub token: i64,
    pub deadline: LeaseDeadline,
    /// Whatever holds the lease until it is dropped.
    pub guard: Box<dyn Send + Sync>,
}

/// Until when a lease is certain to be held, by this process's clock. By default, for ever.
#[derive(Clone, Default)]
pub struct LeaseDeadline(Arc<Mutex<Option<Instant>>>);

impl LeaseDeadline {
    pub(crate) fn set(&self, until: Instant) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(until);
    }

    pub fn check(&self) -> Result<()> {
        match *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(until) if until <= Instant::now() => Err(lost()),
            _ => Ok(()),
        }
    }

    /// Abandons work as soon as it wakes after the lease has run out. A process that was paused then
    /// does nothing more to a system that another has taken over.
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

/// Whether a batch leaves its space without a stamp.
pub(crate) fn empties_space(batch: &[Write]) -> bool {
    let since = batch.rsplit(|write| matches!(write, Write::DeleteAll)).next().unwrap_or(batch);
    since.len() < batch.len() && !since.iter().any(|write| matches!(write, Write::Put(_)))
}

pub(crate) fn lost() -> Error {
    Error::Store("the lease has run out, or another writer has taken over".into())
}

/// This process, as whoever finds a space leased is told of it.
pub(crate) fn this_process() -> String {
    let user = std::env::var("USER").unwrap_or(rustix::process::getuid().as_raw().to_string());
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let (process, since) = (std::process::id(), jiff::Timestamp::now());
    format!("process {process} of the user {user} on {host}, since {since:.0}")
}

/// Why this ancor cannot use a store or a file of some format, if it cannot.
pub fn check_format(what: impl std::fmt::Display, format: i64) -> Result<(), String> {
    match format {
        ..=FORMAT => Ok(()),
        _ => Err(format!(
            "{what} has format {format}, and this ancor reads up to {FORMAT}. {UPGRADE}"
        )),
    }
}
