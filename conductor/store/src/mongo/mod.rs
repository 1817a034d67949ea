//! The store for several machines: a MongoDB replica set.
//!
//! | Collection | One document per | Fields |
//! |---|---|---|
//! | `records` | record part | `space`, `kind`, `key`, `part`, `value`, and `lz4` if compressed |
//! | `spaces` | space | `stamp`, `fence` (latest lease token), and any `staging::Progress` |
//! | `staged` | step of a large batch | `batch`, `staged_at`, and the step's `delete` or `insert` |
//! | `leases` | space that has been leased | `token`, `expires`, `holder`, `session` |
//! | `meta` | store | `format` |

mod lease;
mod records;
mod staging;
mod transaction;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use mongodb::bson::{Document, doc};
use mongodb::options::{ClientOptions, IndexOptions, ReadConcern, ReadPreference, WriteConcern};
use mongodb::{Client, ClientSession, Collection, Database, IndexModel};
use tokio::runtime::{self, Runtime};

use crate::contract::{FORMAT, Lease, Record, Store, VersionStamps, Write, check_format};
use crate::error::{Error, Result};
use records::Edits;

type DriverResult<T> = mongodb::error::Result<T>;

/// How long an operation is retried. An election takes about 12 s with MongoDB's defaults.
const RETRY_TIME: Duration = Duration::from_secs(25);

/// The driver runs on its own thread, so that leases are renewed and released even while the
/// caller's thread is planning or waiting for input at the terminal.
static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();

pub struct MongoStore {
    cluster: Cluster,
    sessions: lease::Sessions,
}

#[derive(Clone)]
struct Cluster {
    database: Database,
    /// The hosts and the database, for messages.
    name: Arc<str>,
    lease_time: Duration,
}

impl MongoStore {
    /// `lease_time` is how long a space stays leased after the holding process has died.
    pub async fn open(url: &str, lease_time: Duration) -> Result<Self> {
        let url = url.to_owned();
        let cluster = on_driver_thread(async move {
            let cluster = Cluster::connect(&url, lease_time).await?;
            cluster.set_up().await.map(|()| cluster)
        });
        Ok(Self { cluster: cluster.await?, sessions: Default::default() })
    }

    async fn run<T, F>(&self, work: impl FnOnce(Cluster) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        on_driver_thread(work(self.cluster.clone())).await
    }

    async fn find(&self, filter: Document, with_values: bool) -> Result<Vec<Record>> {
        self.run(|cluster| async move { cluster.find(filter, with_values).await }).await
    }
}

impl Cluster {
    async fn connect(url: &str, lease_time: Duration) -> Result<Self> {
        // The driver's error quotes the invalid part of the URL, which may be part of a password.
        let unusable = |error: mongodb::error::Error| {
            Error::BadUrl((!url.contains('@')).then(|| error.kind.to_string()))
        };
        let mut options = ClientOptions::parse(url).await.map_err(unusable)?;
        // The guarantees of `Store` depend on these options, so they override those in the URL.
        options.write_concern = Some(majority());
        options.read_concern = Some(ReadConcern::local());
        options.selection_criteria = Some(ReadPreference::Primary.into());
        (options.retry_reads, options.retry_writes) = (Some(true), Some(true));
        options.server_selection_timeout.get_or_insert(RETRY_TIME);
        options.app_name.get_or_insert("ancor".into());
        let database = options.default_database.clone().unwrap_or("ancor".into());
        let hosts: Vec<_> = options.hosts.iter().map(ToString::to_string).collect();
        let name = format!("MongoDB at {}/{database}", hosts.join(",")).into();
        let database = Client::with_options(options).map_err(unusable)?.database(&database);
        Ok(Self { database, name, lease_time })
    }

    async fn set_up(&self) -> Result<()> {
        let meta = self.collection("meta");
        if let Some(found) = meta.find_one(format_id()).await.map_err(self.failed())? {
            return self.ensure_supported(&found);
        }
        let hello = self.database.run_command(doc! { "hello": 1 }).await.map_err(self.failed())?;
        if !hello.contains_key("setName") && hello.get_str("msg").ok() != Some("isdbgrid") {
            return Err(Error::NotReplicaSet(self.name.clone()));
        }
        let index = IndexModel::builder()
            .keys(records::record_order())
            .options(IndexOptions::builder().unique(true).build());
        self.collection("records").create_index(index.build()).await.map_err(self.failed())?;
        let format = meta.update_one(format_id(), doc! { "$setOnInsert": { "format": FORMAT } });
        format.upsert(true).await.map(drop).map_err(self.failed())
    }

    fn ensure_supported(&self, meta: &Document) -> Result<()> {
        let format = meta.get("format").and_then(|it| it.as_i64().or(it.as_i32().map(i64::from)));
        check_format(&self.name, format.ok_or_else(|| self.damaged("meta", "format"))?)
    }

    /// Raising the format locks out older versions, which would erase fields unknown to them.
    async fn raise_format(&self, meta: &Document, session: &mut ClientSession) -> DriverResult<()> {
        if meta.get_i64("format").ok() != Some(FORMAT) {
            let raise = doc! { "$set": { "format": FORMAT } };
            self.collection("meta").update_one(format_id(), raise).session(session).await?;
        }
        Ok(())
    }

    async fn meta_in(&self, session: &mut ClientSession) -> DriverResult<Document> {
        let meta = self.collection("meta");
        Ok(meta.find_one(format_id()).session(session).await?.unwrap_or_default())
    }

    fn collection(&self, name: &str) -> Collection<Document> {
        self.database.collection(name)
    }

    /// Returns a function for `map_err` that converts an error of the driver.
    fn failed(&self) -> impl FnOnce(mongodb::error::Error) -> Error {
        use mongodb::error::ErrorKind::{Command, ServerSelection, Write};
        use mongodb::error::WriteFailure::WriteConcernError;
        let store = self.name.clone();
        move |error| match *error.kind {
            ServerSelection { .. } => Error::NoPrimary(store),
            Write(WriteConcernError(cause)) => Error::Unconfirmed { store, cause: cause.message },
            Command(cause) => Error::Mongo { store, cause: cause.message },
            kind => Error::Mongo { store, cause: kind.to_string() },
        }
    }

    fn damaged(&self, collection: &'static str, field: &'static str) -> Error {
        Error::DamagedDocument { store: self.name.clone(), collection, field }
    }
}

#[async_trait]
impl Store for MongoStore {
    fn describe(&self) -> String {
        self.cluster.name.to_string()
    }

    /// This needs no transaction, because the primary has every acknowledged write. If a write is
    /// rolled back later, the stamp changes again and readers reload.
    async fn stamps(&self) -> Result<VersionStamps> {
        self.run(|cluster| async move {
            let (spaces, stamped) =
                (cluster.collection("spaces"), doc! { "stamp": { "$ne": null } });
            let read = async { spaces.find(stamped).await?.try_collect::<Vec<_>>().await };
            let meta = async { cluster.collection("meta").find_one(format_id()).await };
            let (spaces, meta) = tokio::try_join!(read, meta).map_err(cluster.failed())?;
            cluster.ensure_supported(&meta.unwrap_or_default())?;
            let stamp =
                |it: &Document| Some((it.get_str("_id").ok()?.into(), it.get_i64("stamp").ok()?));
            Ok(VersionStamps::new(spaces.iter().filter_map(stamp).collect()))
        })
        .await
    }

    async fn read(&self, space: &str, kinds: &[&str]) -> Result<Vec<Record>> {
        let mut filter = doc! { "space": space };
        if !kinds.is_empty() {
            filter.insert("kind", doc! { "$in": kinds });
        }
        self.find(filter, true).await
    }

    async fn get(&self, space: &str, kind: &str, key: &str) -> Result<Option<Vec<u8>>> {
        let mut found = self.find(doc! { "space": space, "kind": kind, "key": key }, true).await?;
        Ok(found.pop().map(|record| record.value))
    }

    async fn keys(&self, space: &str, kind: &str) -> Result<Vec<String>> {
        let found = self.find(doc! { "space": space, "kind": kind }, false).await?;
        Ok(found.into_iter().map(|record| record.key).collect())
    }

    async fn kinds(&self, space: &str) -> Result<Vec<String>> {
        let (filter, space) = (doc! { "space": space }, space.to_owned());
        self.run(|cluster| async move {
            cluster.finish_staged(&space, &mut cluster.session().await?).await?;
            let found = cluster.collection("records").distinct("kind", filter).await;
            let found = found.map_err(cluster.failed())?;
            let mut kinds: Vec<_> =
                found.iter().filter_map(|it| Some(it.as_str()?.into())).collect();
            kinds.sort();
            Ok(kinds)
        })
        .await
    }

    async fn lease(&self, space: &str) -> Result<Lease> {
        self.run(|cluster| cluster.lease(space.into(), self.sessions.clone())).await
    }

    async fn is_leased(&self, space: &str) -> Result<bool> {
        let space = space.to_owned();
        self.run(|cluster| async move { Ok(cluster.holder(&space).await?.is_some()) }).await
    }

    async fn write(&self, lease: &Lease, batch: Vec<Write>) -> Result<()> {
        lease.deadline.check()?;
        let (session, edits) = (self.sessions.of(lease)?, Edits::of(&lease.space, batch)?);
        let fence = Some((lease.token, lease.deadline.clone()));
        self.run(|it| async move { it.edit(&mut *session.lock().await, &edits, fence).await }).await
    }

    async fn write_unleased(&self, space: &str, batch: Vec<Write>) -> Result<()> {
        let edits = Edits::of(space, batch)?;
        self.run(|it| async move { it.edit(&mut it.session().await?, &edits, None).await }).await
    }
}

fn format_id() -> Document {
    doc! { "_id": "format" }
}

fn majority() -> WriteConcern {
    let mut concern = WriteConcern::majority();
    (concern.journal, concern.w_timeout) = (Some(true), Some(RETRY_TIME));
    concern
}

async fn on_driver_thread<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let start = || runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = RUNTIME.get_or_init(start).as_ref().map_err(Error::DriverThread)?;
    runtime.spawn(work).await.map_err(Error::Task)?
}
