//! The errors of both stores.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::contract::FORMAT;

pub const RESTORE: &str = "Move the store aside, and restore a backup with `ancor state import`";
pub const UPGRADE: &str = "Upgrade ancor";
const RESUME: &str = "All that was stored before is kept, and `ancor environment commit` resumes \
                      an interrupted change";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{space}` is being changed by {holder}. Wait for that to finish")]
    Locked { space: String, holder: String },
    #[error("this process's lease has run out, or another writer has taken over")]
    LeaseLost,
    #[error("{name} has format {format}, and this ancor reads up to {FORMAT}. {UPGRADE}")]
    NewerFormat { name: String, format: i64 },
    #[error("{store} is damaged: {cause}. {RESTORE}")]
    DamagedRecord { store: String, cause: String },
    #[error("the store's background task failed: {0}")]
    Task(tokio::task::JoinError),
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io { action: &'static str, path: PathBuf, cause: std::io::Error },

    #[error("{path} is damaged: {cause}. {RESTORE}")]
    DamagedFile { path: PathBuf, cause: String },
    #[error("{0} is damaged: the file is empty. {RESTORE}")]
    EmptyFile(PathBuf),
    #[error("the disk of {0} is full. Free some space. {RESUME}")]
    DiskFull(PathBuf),
    #[error(
        "{cause} on {path}. Check that its disk is not full, over a quota or failing. {RESUME}"
    )]
    DiskFailure { path: PathBuf, cause: String },
    #[error("another process keeps using {0}, so its write-ahead log cannot be emptied")]
    LogInUse(PathBuf),
    #[error("{cause}, in {path}")]
    Sqlite { path: PathBuf, cause: String },

    #[error(
        "the MongoDB URL cannot be used{}. Write it like \
         mongodb://db1,db2,db3/ancor?replicaSet=rs0, and percent-encode any password",
        .0.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default()
    )]
    BadUrl(Option<String>),
    #[error(
        "{0} is not a replica set, and so has no transactions. Start it with --replSet; one \
         member is enough"
    )]
    NotReplicaSet(Arc<str>),
    #[error("{0} has no primary that answers. Check the URL, and that most of its members run")]
    NoPrimary(Arc<str>),
    #[error("most members of {store} did not confirm a write ({cause}). Check that they run")]
    Unconfirmed { store: Arc<str>, cause: String },
    #[error("{store} has a document in `{collection}` without a valid `{field}`. {RESTORE}")]
    DamagedDocument { store: Arc<str>, collection: &'static str, field: &'static str },
    #[error("{0} has lost a part of a large write. {RESTORE}")]
    IncompleteBatch(Arc<str>),
    #[error("cannot encode a write for MongoDB: {0}")]
    Encode(Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot start the thread of the MongoDB driver: {0}")]
    DriverThread(&'static std::io::Error),
    #[error("{store}: {cause}")]
    Mongo { store: Arc<str>, cause: String },
}

impl Error {
    /// Returns a function for `map_err`. `action` is the verb in "cannot ACTION PATH".
    pub fn io(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Error::Io { action, path: path.as_ref().into(), cause }
    }
}
