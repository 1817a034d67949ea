//! The store for one machine: a SQLite file in `ANCOR_HOME`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use rusqlite::Error::{FromSqlConversionFailure, ToSqlConversionFailure};
use rusqlite::ErrorCode::{DatabaseCorrupt, DiskFull, NotADatabase, SystemIoFailure};
use rusqlite::TransactionBehavior::{Deferred, Immediate};
use rusqlite::types::Type;
use rusqlite::{Connection, OpenFlags, OptionalExtension, TransactionBehavior, params};

use crate::contract::{FORMAT, Lease, LeaseDeadline, Record, Store, VersionStamps, Write};
use crate::contract::{check_format, empties_space};
use crate::error::{Error, Result};
use crate::lock::LockFile;
use crate::packing::{pack, unpack};
use crate::permissions::{make_private, private_mask};

/// The store's format is not in a table, but in SQLite's `user_version`.
const SCHEMA: &str = "
    CREATE TABLE records (
        space TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL,
        PRIMARY KEY (space, kind, key));
    CREATE TABLE stamps (space TEXT PRIMARY KEY, stamp INTEGER NOT NULL);
    CREATE TABLE leases (
        token INTEGER PRIMARY KEY AUTOINCREMENT, space TEXT NOT NULL UNIQUE);";

const FILE: &str = "state.db";

type Shared = Arc<Mutex<LazyConnection>>;

pub struct SqliteStore {
    home: PathBuf,
    /// Reads have their own connection, so that they do not wait for a write to reach the disk.
    reader: Shared,
    writer: Shared,
    stamp_cache: Mutex<StampCache>,
}

/// A connection that is opened on first use, and that also works on a full disk.
///
/// The first connection creates SQLite's shared-memory file, which fails if the disk is full. The
/// user must still be able to read the state and take a backup. In that case each use opens an
/// exclusive connection, which needs no such file but blocks other processes until it is closed.
#[derive(Default)]
struct LazyConnection(Option<Connection>);

impl LazyConnection {
    fn with<T>(
        &mut self,
        home: &Path,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        if let Some(connection) = &mut self.0 {
            return work(connection);
        }
        let (path, flags) = (home.join(FILE), OpenFlags::default());
        match Connection::open(&path).and_then(configure) {
            Ok(connection) => work(self.0.insert(connection)),
            Err(error) if matches!(error.sqlite_error_code(), Some(SystemIoFailure | DiskFull)) => {
                let exclusive = Connection::open_with_flags_and_vfs(&path, flags, "unix-excl");
                work(&mut exclusive.and_then(configure).map_err(|_| failure(home, &error))?)
            }
            Err(error) => Err(failure(home, &error)),
        }
    }
}

/// Every lookup reads the stamps, so they have their own connection and use no blocking thread.
#[derive(Default)]
struct StampCache {
    connection: LazyConnection,
    /// The stamps with SQLite's `data_version`, which changes when another connection commits.
    cached: Option<(i64, VersionStamps)>,
}

impl StampCache {
    fn stamps(&mut self, home: &Path) -> Result<VersionStamps> {
        let failed = |error| failure(home, &error);
        // A `data_version` is only valid on the connection that returned it.
        let cached = self.cached.take().filter(|_| self.connection.0.is_some());
        let current = self.connection.with(home, |connection| {
            let mut version = connection.prepare_cached("PRAGMA data_version").map_err(failed)?;
            let version = version.query_row([], |row| row.get(0)).map_err(failed)?;
            if let Some(cached) = cached.filter(|it| it.0 == version) {
                return Ok(cached);
            }
            ensure_supported(home, connection)?;
            let sql = "SELECT space, stamp FROM stamps";
            let mut statement = connection.prepare_cached(sql).map_err(failed)?;
            let rows = statement.query_map([], |row| Ok((row.get(0)?, row.get(1)?)));
            Ok((version, Arc::new(rows.and_then(Iterator::collect).map_err(failed)?)))
        })?;
        Ok(self.cached.insert(current).1.clone())
    }
}

impl SqliteStore {
    pub fn exists(home: &Path) -> bool {
        home.join(FILE).exists()
    }

    pub fn open(home: &Path) -> Result<Self> {
        let path = home.join(FILE);
        if !path.exists() {
            create(home)?;
        }
        // SQLite would treat an empty file as a new database, and delete its write-ahead log.
        if path.metadata().is_ok_and(|it| it.len() == 0) {
            return Err(Error::EmptyFile(path));
        }
        // The home may be world-readable. SQLite gives new side files the mode of the main file.
        for suffix in ["", "-wal", "-shm"] {
            make_private(&home.join(format!("{FILE}{suffix}")));
        }
        let open = || -> Result<_> {
            let mut connection = LazyConnection::default();
            connection.with(home, |it| ensure_supported(home, it))?;
            Ok(connection)
        };
        let shared = || open().map(|it| Arc::new(Mutex::new(it)));
        let stamp_cache = Mutex::new(StampCache { connection: open()?, cached: None });
        Ok(Self { home: home.into(), writer: shared()?, reader: shared()?, stamp_cache })
    }

    fn lock_path(&self, space: &str) -> PathBuf {
        self.home.join(format!("{space}.lock"))
    }

    async fn reading<T: Send + 'static>(
        &self,
        space: &str,
        work: impl FnOnce(&Connection, &str) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.transact(&self.reader, Deferred, space, work).await
    }

    /// Runs `work` in a transaction. It uses a blocking thread, since a commit waits for the disk.
    async fn transact<T: Send + 'static>(
        &self,
        connection: &Shared,
        behavior: TransactionBehavior,
        space: &str,
        work: impl FnOnce(&Connection, &str) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (home, connection, space) = (self.home.clone(), connection.clone(), space.to_owned());
        let outcome = tokio::task::spawn_blocking(move || {
            let failed = |error| failure(&home, &error);
            connection.lock().unwrap_or_else(PoisonError::into_inner).with(&home, |connection| {
                let transaction = connection.transaction_with_behavior(behavior).map_err(failed)?;
                ensure_supported(&home, &transaction)?;
                let value = work(&transaction, &space).map_err(failed)?;
                transaction.commit().map(|()| value).map_err(failed)
            })
        });
        outcome.await.map_err(Error::Task)?
    }

    async fn commit(&self, space: &str, token: Option<i64>, batch: Vec<Write>) -> Result<()> {
        let written = self.transact(&self.writer, Immediate, space, move |transaction, space| {
            let held = "SELECT 1 FROM leases WHERE token = ?1 AND space = ?2";
            if token.is_some()
                && !transaction.prepare_cached(held)?.exists(params![token, space])?
            {
                return Ok(false);
            }
            // A higher format locks out older versions, which would erase unknown fields.
            if !batch.is_empty() && stored_format(transaction)? < FORMAT {
                transaction.pragma_update(None, "user_version", FORMAT)?;
            }
            for write in &batch {
                apply(transaction, space, write)?;
            }
            if empties_space(&batch) {
                transaction.execute("DELETE FROM stamps WHERE space = ?1", [space])?;
            } else if !batch.is_empty() {
                let sql = "INSERT OR REPLACE INTO stamps VALUES (?1, random())";
                transaction.prepare_cached(sql)?.execute([space])?;
            }
            Ok(true)
        });
        written.await?.then_some(()).ok_or(Error::LeaseLost)
    }
}

/// Creates the database atomically, even if the disk is full or another process is creating it too.
fn create(home: &Path) -> Result<()> {
    let folder = tempfile::tempdir_in(home).map_err(Error::io("write to", home))?;
    let draft = folder.path().join(FILE);
    let write = || {
        let connection = Connection::open(&draft)?;
        connection.execute_batch(&format!(
            "BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT; PRAGMA journal_mode = WAL;"
        ))?;
        connection.close().map_err(|(_, error)| error)
    };
    write().map_err(|error| failure(home, &error))?;
    let lock = std::fs::File::open(home).map_err(Error::io("open", home))?;
    let publish = || {
        lock.lock()?;
        if !SqliteStore::exists(home) {
            let mode = 0o666 & private_mask(home);
            std::fs::set_permissions(&draft, std::fs::Permissions::from_mode(mode))?;
            std::fs::rename(&draft, home.join(FILE))?;
        }
        lock.sync_all()
    };
    publish().map_err(Error::io("write to", home))
}

fn configure(connection: Connection) -> rusqlite::Result<Connection> {
    connection.busy_timeout(Duration::from_secs(30))?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    // SQLite opens its shared-memory file at the first read, so a full disk is detected here.
    stored_format(&connection).map(|_| connection)
}

fn stored_format(connection: &Connection) -> rusqlite::Result<i64> {
    connection.prepare_cached("PRAGMA user_version")?.query_row([], |row| row.get(0))
}

fn ensure_supported(home: &Path, connection: &Connection) -> Result<()> {
    let format = stored_format(connection).map_err(|error| failure(home, &error))?;
    check_format(home.join(FILE).display(), format)
}

fn failure(home: &Path, error: &rusqlite::Error) -> Error {
    let (path, cause) = (home.join(FILE), error.to_string());
    if let FromSqlConversionFailure(.., cause) = error {
        let (store, cause) = (path.display().to_string(), cause.to_string());
        return Error::DamagedRecord { store, cause };
    }
    match error.sqlite_error_code() {
        Some(DatabaseCorrupt | NotADatabase) | None => Error::DamagedFile { path, cause },
        Some(DiskFull) => Error::DiskFull(path),
        Some(SystemIoFailure) => Error::DiskFailure { path, cause },
        Some(_) => Error::Sqlite { path, cause },
    }
}

#[async_trait]
impl Store for SqliteStore {
    fn describe(&self) -> String {
        format!("SQLite, in {}", self.home.join(FILE).display())
    }

    async fn stamps(&self) -> Result<VersionStamps> {
        self.stamp_cache.lock().unwrap_or_else(PoisonError::into_inner).stamps(&self.home)
    }

    async fn check(&self) -> Result<()> {
        let result = self.reading("", |connection, _| {
            connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get::<_, String>(0))
        });
        match result.await?.lines().next_back().unwrap_or_default() {
            "ok" => Ok(()),
            fault => Err(Error::DamagedFile { path: self.home.join(FILE), cause: fault.into() }),
        }
    }

    async fn check_values(&self, space: &str) -> Result<()> {
        self.reading(space, |connection, space| {
            let mut values = connection.prepare("SELECT value FROM records WHERE space = ?1")?;
            values.query_map([space], |row| value(row, 0))?.try_for_each(|it| it.map(drop))
        })
        .await
    }

    async fn erase_deleted(&self) -> Result<()> {
        let (home, writer) = (self.home.clone(), self.writer.clone());
        let erased = tokio::task::spawn_blocking(move || {
            let failed = |error| failure(&home, &error);
            writer.lock().unwrap_or_else(PoisonError::into_inner).with(&home, |connection| {
                // VACUUM writes every page anew to the log. The checkpoint then empties the log.
                connection.execute_batch("VACUUM").map_err(failed)?;
                let checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)";
                match connection.query_row(checkpoint, [], |row| row.get(0)).map_err(failed)? {
                    false => Ok(()),
                    true => Err(Error::LogInUse(home.join(FILE))),
                }
            })
        });
        erased.await.map_err(Error::Task)?
    }

    async fn read(&self, space: &str, kinds: &[&str]) -> Result<Vec<Record>> {
        let sql = match kinds {
            [] => "SELECT kind, key, value FROM records WHERE space = ?1 AND ?2 = '[]'",
            _ => {
                "SELECT kind, key, value FROM records WHERE space = ?1
                 AND kind IN (SELECT value FROM json_each(?2))"
            }
        };
        let kinds = serde_json::json!(kinds).to_string();
        self.reading(space, move |connection, space| {
            let record = |row: &rusqlite::Row| {
                Ok(Record { kind: row.get(0)?, key: row.get(1)?, value: value(row, 2)? })
            };
            let mut statement = connection.prepare(&format!("{sql} ORDER BY kind, key"))?;
            statement.query_map([space, &kinds], record)?.collect()
        })
        .await
    }

    async fn get(&self, space: &str, kind: &str, key: &str) -> Result<Option<Vec<u8>>> {
        let (kind, key) = (kind.to_owned(), key.to_owned());
        self.reading(space, move |connection, space| {
            let sql = "SELECT value FROM records WHERE space = ?1 AND kind = ?2 AND key = ?3";
            connection.query_row(sql, [space, &kind, &key], |row| value(row, 0)).optional()
        })
        .await
    }

    async fn keys(&self, space: &str, kind: &str) -> Result<Vec<String>> {
        let kind = kind.to_owned();
        self.reading(space, move |connection, space| {
            let sql = "SELECT key FROM records WHERE space = ?1 AND kind = ?2 ORDER BY key";
            connection.prepare(sql)?.query_map([space, &kind], |row| row.get(0))?.collect()
        })
        .await
    }

    async fn kinds(&self, space: &str) -> Result<Vec<String>> {
        // This seeks from one kind to the next in the index. DISTINCT would visit every record.
        let sql = "WITH RECURSIVE kinds (kind) AS (
                SELECT min(kind) FROM records WHERE space = ?1
                UNION ALL
                SELECT (SELECT min(kind) FROM records WHERE space = ?1 AND kind > kinds.kind)
                FROM kinds WHERE kind IS NOT NULL)
            SELECT kind FROM kinds WHERE kind IS NOT NULL";
        self.reading(space, move |connection, space| {
            connection.prepare(sql)?.query_map([space], |row| row.get(0))?.collect()
        })
        .await
    }

    async fn lease(&self, space: &str) -> Result<Lease> {
        let path = self.lock_path(space);
        // `is_leased` takes the lock briefly, so one failed attempt does not imply a writer.
        for _ in 0..10 {
            if let Some(lock) = LockFile::try_take(&path).map_err(Error::io("lock", &path))? {
                let token = self.transact(&self.writer, Immediate, space, |connection, space| {
                    connection
                        .execute("INSERT OR REPLACE INTO leases (space) VALUES (?1)", [space])?;
                    Ok(connection.last_insert_rowid())
                });
                let (token, deadline) = (token.await?, LeaseDeadline::default());
                return Ok(Lease { space: space.into(), token, deadline, guard: Box::new(lock) });
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Err(Error::Locked { space: space.into(), holder: LockFile::holder(&path) })
    }

    async fn is_leased(&self, space: &str) -> Result<bool> {
        Ok(LockFile::is_taken(&self.lock_path(space)))
    }

    async fn write(&self, lease: &Lease, batch: Vec<Write>) -> Result<()> {
        self.commit(&lease.space, Some(lease.token), batch).await
    }

    async fn write_unleased(&self, space: &str, batch: Vec<Write>) -> Result<()> {
        self.commit(space, None, batch).await
    }
}

fn value(row: &rusqlite::Row, column: usize) -> rusqlite::Result<Vec<u8>> {
    let stored = row.get_ref(column)?.as_blob()?;
    unpack(stored).map_err(|it| FromSqlConversionFailure(column, Type::Blob, it.into()))
}

fn apply(connection: &Connection, space: &str, write: &Write) -> rusqlite::Result<usize> {
    let statement = |sql| connection.prepare_cached(sql);
    match write {
        Write::Put(Record { kind, key, value }) => {
            let value = pack(value).map_err(|it| ToSqlConversionFailure(it.into()))?;
            statement("INSERT OR REPLACE INTO records VALUES (?1, ?2, ?3, ?4)")?
                .execute(params![space, kind, key, value])
        }
        Write::Delete { kind, key } => {
            statement("DELETE FROM records WHERE space = ?1 AND kind = ?2 AND key = ?3")?
                .execute([space, kind, key])
        }
        Write::DeleteKind(kind) => {
            statement("DELETE FROM records WHERE space = ?1 AND kind = ?2")?.execute([space, kind])
        }
        Write::DeleteAll => statement("DELETE FROM records WHERE space = ?1")?.execute([space]),
    }
}
