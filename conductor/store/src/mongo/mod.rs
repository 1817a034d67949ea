//! The store for several machines: a MongoDB replica set.
//!
//! | Collection | A document for each | Fields |
//! |---|---|---|
//! | `records` | part of a record | `space`, `kind`, `key`, `part`, `value`, and `lz4` if that is compressed |
//! | `spaces` | space | `stamp`, in `fence` the token of its last lease, and `batch`, `next` and `steps` while a large batch is applied |
//! | `staged` | step of a large batch | `batch`, `staged_at`, and the step's `delete` or `insert` |
//! | `leases` | space that has been leased | `token`, `expires`, `holder`, `session` |
//! | `meta` | | `format` |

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

use crate::contract::{FORMAT, Lease, Record, Stamps, Store, Write, check_format};
use crate::error::{Error, Result};
use records::Edits;

/// How long an operation keeps trying. An election takes about 12 s with MongoDB's defaults.
const RETRY_TIME: Duration = Duration::from_secs(25);

/// The driver has a thread of its own, so that leases are renewed and released while the caller's
/// is busy planning, or waits for an answer at the terminal.
static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();

pub struct MongoStore {
    cluster: Cluster,
    sessions: lease::Sessions,
}

#[derive(Clone)]
struct Cluster {
    database: Database,
    /// Its hosts and its database.
    name: Arc<str>,
    lease_time: Duration,
}

impl MongoStore {
    /// `lease_time` is how long an environment stays held by a process that has died.
    pub async fn open(url: &str, lease_time: Duration) -> Result<Self> {
        let url = url.to_owned();
        let cluster = on_driver_thread(async move {
            let cluster = Cluster::connect(&url, lease_time).await?;
            cluster.set_up().await.map(|()| cluster)
        });
        Ok(Self { cluster: cluster.await?, sessions: Default::default() })
    }

    async fn find(&self, filter: Document, with_values: bool) -> Result<Vec<Record>> {
        let cluster = self.cluster.clone();
        on_driver_thread(async move { cluster.find(filter, with_values).await }).await
    }
}

impl Cluster {
    async fn connect(url: &str, lease_time: Duration) -> Result<Self> {
        let unusable = |error: mongodb::error::Error| {
            // The driver quotes the part that it cannot read, which may be a piece of a password.
            let cause =
                if url.contains('@') { String::new() } else { format!(" ({})", error.kind) };
            Error::Store(format!(
                "its URL cannot be used{cause}. Write it like \
                 mongodb://db1,db2,db3/ancor?replicaSet=rs0, and percent-encode any password"
            ))
        };
        let mut options = ClientOptions::parse(url).await.map_err(unusable)?;
        // The guarantees rest on these, so the URL cannot weaken them.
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
            return Err(Error::Store(format!(
                "{} is not a replica set, and so has no transactions. Start it with --replSet; \
                 one member is enough",
                self.name
            )));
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
        let damaged = || Error::Store(format!("{} has a damaged format record", self.name));
        check_format(&self.name, format.ok_or_else(damaged)?).map_err(Error::Store)
    }

    /// An older ancor would erase what it does not know of the records that this one writes.
    async fn raise_format(
        &self,
        meta: &Document,
        session: &mut ClientSession,
    ) -> mongodb::error::Result<()> {
        if meta.get_i64("format").ok() != Some(FORMAT) {
            let raise = doc! { "$set": { "format": FORMAT } };
            self.collection("meta").update_one(format_id(), raise).session(session).await?;
        }
        Ok(())
    }

    /// The document with the format, as a session's transaction sees it.
    async fn meta_in(&self, session: &mut ClientSession) -> mongodb::error::Result<Document> {
        let meta = self.collection("meta");
        Ok(meta.find_one(format_id()).session(session).await?.unwrap_or_default())
    }

    fn collection(&self, name: &str) -> Collection<Document> {
        self.database.collection(name)
    }

    /// For `map_err`.
    fn failed(&self) -> impl FnOnce(mongodb::error::Error) -> Error {
        use mongodb::error::ErrorKind::{Command, ServerSelection, Write};
        use mongodb::error::WriteFailure::WriteConcernError;
        move |error| {
            Error::Store(match *error.kind {
                ServerSelection { .. } => format!(
                    "{} has no primary that answers. Check the URL, and that most of its members run",
                    self.name
                ),
                Write(WriteConcernError(cause)) => format!(
                    "most members of {} did not confirm a write ({}). Check that they run",
                    self.name, cause.message
                ),
                Command(cause) => format!("{}: {}", self.name, cause.message),
                kind => format!("{}: {kind}", self.name),
            })
        }
    }
}

#[async_trait]
impl Store for MongoStore {
    fn describe(&self) -> String {
        self.cluster.name.to_string()
    }

    /// The primary has every write that was acknowledged. One that it later rolls back only makes a
    /// reader look again.
    async fn stamps(&self) -> Result<Stamps> {
        let cluster = self.cluster.clone();
        on_driver_thread(async move {
            let read = async {
                let found =
                    cluster.collection("spaces").find(doc! { "stamp": { "$ne": null } }).await?;
                found.try_collect::<Vec<_>>().await
            };
            let meta = async { cluster.collection("meta").find_one(format_id()).await };
            let (spaces, meta) = tokio::try_join!(read, meta).map_err(cluster.failed())?;
            cluster.ensure_supported(&meta.unwrap_or_default())?;
            let stamp =
                |it: &Document| Some((it.get_str("_id").ok()?.into(), it.get_i64("stamp").ok()?));
            Ok(Stamps::new(spaces.iter().filter_map(stamp).collect()))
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
        let (cluster, filter, space) =
            (self.cluster.clone(), doc! { "space": space }, space.to_owned());
        on_driver_thread(async move {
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
        let (cluster, sessions, space) =
            (self.cluster.clone(), self.sessions.clone(), space.to_owned());
        on_driver_thread(async move { cluster.lease(space, sessions).await }).await
    }

    async fn is_leased(&self, space: &str) -> Result<bool> {
        let (cluster, space) = (self.cluster.clone(), space.to_owned());
        on_driver_thread(async move { Ok(cluster.holder(&space).await?.is_some()) }).await
    }

    async fn write(&self, lease: &Lease, batch: Vec<Write>) -> Result<()> {
        lease.deadline.check()?;
        let (cluster, session) = (self.cluster.clone(), self.sessions.of(lease)?);
        let (edits, fence) =
            (Edits::of(&lease.space, batch)?, (lease.token, lease.deadline.clone()));
        on_driver_thread(async move {
            cluster.edit(&mut *session.lock().await, &edits, Some(fence)).await
        })
        .await
    }

    async fn note(&self, space: &str, batch: Vec<Write>) -> Result<()> {
        let (cluster, edits) = (self.cluster.clone(), Edits::of(space, batch)?);
        on_driver_thread(
            async move { cluster.edit(&mut cluster.session().await?, &edits, None).await },
        )
        .await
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
    let runtime = RUNTIME.get_or_init(start).as_ref().map_err(|it| Error::Store(it.to_string()))?;
    runtime.spawn(work).await.map_err(|error| Error::Store(error.to_string()))?
}
