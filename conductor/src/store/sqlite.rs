//! The store for one machine: a SQLite file in `ANCOR_HOME`.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use rusqlite::TransactionBehavior::Immediate;
use rusqlite::{Connection, OptionalExtension, params};

use super::lock::LockFile;
use super::{Lease, Record, Store, Write};
use crate::{Error, Result};

/// Of the tables and of the records in them. Kept in SQLite's `user_version`.
const FORMAT: i64 = 1;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS records (
        environment TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL,
        PRIMARY KEY (environment, kind, key));
    CREATE TABLE IF NOT EXISTS leases (
        token INTEGER PRIMARY KEY AUTOINCREMENT, environment TEXT NOT NULL UNIQUE);";

pub struct SqliteStore {
    home: PathBuf,
    connection: Arc<Mutex<Connection>>,
}

impl SqliteStore {
    pub fn open(home: &Path) -> Result<Self> {
        // Instances' data is in here, and that often holds passwords.
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(home)
            .map_err(Error::io("create", home))?;
        let path = home.join("state.db");
        // Processes that switch a new file to WAL at once get an error instead of waiting.
        let folder = std::fs::File::open(home).map_err(Error::io("open", home))?;
        folder.lock().map_err(Error::io("lock", home))?;
        let (connection, format) =
            connect(&path).map_err(|error| Error::Store(format!("{}: {error}", path.display())))?;
        if format > FORMAT {
            let path = path.display();
            return Err(Error::Refused(format!(
                "{path} has format {format}, and this ancor reads up to {FORMAT}. Upgrade ancor"
            )));
        }
        Ok(Self { home: home.into(), connection: Arc::new(Mutex::new(connection)) })
    }

    fn lock_path(&self, environment: &str) -> PathBuf {
        self.home.join(format!("{environment}.lock"))
    }

    /// Runs SQL off the async threads, since a commit waits for the disk.
    async fn with<T: Send + 'static>(
        &self,
        environment: &str,
        work: impl FnOnce(&mut Connection, &str) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (connection, environment) = (self.connection.clone(), environment.to_owned());
        let outcome = tokio::task::spawn_blocking(move || {
            work(&mut connection.lock().unwrap_or_else(PoisonError::into_inner), &environment)
        });
        let outcome = outcome.await.map_err(|error| Error::Store(error.to_string()))?;
        outcome.map_err(|error| Error::Store(format!("{error}, in {}", self.home.display())))
    }
}

fn connect(path: &Path) -> rusqlite::Result<(Connection, i64)> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(30))?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    let format = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if format == 0 {
        connection.pragma_update(None, "journal_mode", "WAL")?;
        connection.execute_batch(&format!(
            "BEGIN IMMEDIATE; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"
        ))?;
    }
    Ok((connection, format))
}

#[async_trait]
impl Store for SqliteStore {
    async fn environments(&self) -> Result<Vec<String>> {
        self.with("", |connection, _| {
            let sql = "SELECT DISTINCT environment FROM records ORDER BY environment";
            connection.prepare(sql)?.query_map([], |row| row.get(0))?.collect()
        })
        .await
    }

    async fn read(&self, environment: &str, kinds: &[&str]) -> Result<Vec<Record>> {
        let kinds = serde_json::json!(kinds).to_string();
        self.with(environment, move |connection, environment| {
            let sql = "SELECT kind, key, value FROM records WHERE environment = ?1
                       AND kind IN (SELECT value FROM json_each(?2)) ORDER BY kind, key";
            let record = |row: &rusqlite::Row| {
                Ok(Record { kind: row.get(0)?, key: row.get(1)?, value: row.get(2)? })
            };
            connection.prepare(sql)?.query_map([environment, &kinds], record)?.collect()
        })
        .await
    }

    async fn get(&self, environment: &str, kind: &str, key: &str) -> Result<Option<Vec<u8>>> {
        let (kind, key) = (kind.to_owned(), key.to_owned());
        self.with(environment, move |connection, environment| {
            let sql = "SELECT value FROM records WHERE environment = ?1 AND kind = ?2 AND key = ?3";
            connection.query_row(sql, [environment, &kind, &key], |row| row.get(0)).optional()
        })
        .await
    }

    async fn keys(&self, environment: &str, kind: &str) -> Result<Vec<String>> {
        let kind = kind.to_owned();
        self.with(environment, move |connection, environment| {
            let sql = "SELECT key FROM records WHERE environment = ?1 AND kind = ?2 ORDER BY key";
            connection.prepare(sql)?.query_map([environment, &kind], |row| row.get(0))?.collect()
        })
        .await
    }

    async fn lease(&self, environment: &str) -> Result<Lease> {
        let path = self.lock_path(environment);
        // `is_leased` holds the lock for an instant, so one refusal does not mean a writer.
        for _ in 0..10 {
            if let Some(lock) = LockFile::try_take(&path).map_err(Error::io("lock", &path))? {
                let token = self.with(environment, |connection, environment| {
                    let sql = "INSERT OR REPLACE INTO leases (environment) VALUES (?1)";
                    connection.execute(sql, [environment])?;
                    Ok(connection.last_insert_rowid())
                });
                let token = token.await?;
                return Ok(Lease { environment: environment.into(), token, guard: Box::new(lock) });
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Err(Error::Locked { environment: environment.into(), holder: LockFile::holder(&path) })
    }

    async fn is_leased(&self, environment: &str) -> Result<bool> {
        Ok(LockFile::is_taken(&self.lock_path(environment)))
    }

    async fn write(&self, lease: &Lease, batch: Vec<Write>) -> Result<()> {
        let token = lease.token;
        let written = self.with(&lease.environment, move |connection, environment| {
            let transaction = connection.transaction_with_behavior(Immediate)?;
            let held = "SELECT 1 FROM leases WHERE token = ?1 AND environment = ?2";
            if !transaction.prepare_cached(held)?.exists(params![token, environment])? {
                return Ok(false);
            }
            for write in &batch {
                apply(&transaction, environment, write)?;
            }
            transaction.commit().map(|()| true)
        });
        match written.await? {
            true => Ok(()),
            false => Err(Error::Store("another writer has taken over the environment".into())),
        }
    }
}

fn apply(connection: &Connection, environment: &str, write: &Write) -> rusqlite::Result<usize> {
    let statement = |sql| connection.prepare_cached(sql);
    match write {
        Write::Put { kind, key, value } => {
            statement("INSERT OR REPLACE INTO records VALUES (?1, ?2, ?3, ?4)")?.execute(params![
                environment,
                kind,
                key,
                value
            ])
        }
        Write::Delete { kind, key } => {
            statement("DELETE FROM records WHERE environment = ?1 AND kind = ?2 AND key = ?3")?
                .execute([environment, kind, key])
        }
        Write::DeleteKind(kind) => {
            statement("DELETE FROM records WHERE environment = ?1 AND kind = ?2")?
                .execute([environment, kind])
        }
        Write::DeleteEnvironment => {
            statement("DELETE FROM leases WHERE environment = ?1")?.execute([environment])?;
            statement("DELETE FROM records WHERE environment = ?1")?.execute([environment])
        }
    }
}
