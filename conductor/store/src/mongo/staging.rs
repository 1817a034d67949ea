//! Batches that are too large for one transaction, which MongoDB aborts after a minute or when it outgrows
//! the cache.
//!
//! Such a batch is first copied to `staged`, as small steps. One small transaction then names it in its space's
//! document, and from there on the batch counts as written. Its steps are applied in order, each in a transaction
//! of its own. Whoever finds a batch named there applies the rest before reading or writing, so nobody sees a
//! part of it, also after its writer has died.

use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use mongodb::ClientSession;
use mongodb::bson::oid::ObjectId;
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Bson, DateTime, Document, doc};

use super::Cluster;
use super::records::Edits;
use crate::contract::RESTORE;
use crate::error::{Error, Result};

/// What one transaction holds at most. A step is a document, and those have 16 MiB.
const MAX_BYTES: usize = 6 << 20;
const MAX_DOCUMENTS: usize = 10_000;
/// A batch that has been staged for this long has lost its writer.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// How far a space is with a large batch.
pub(super) struct Progress {
    batch: ObjectId,
    next: i64,
    steps: i64,
}

impl Progress {
    pub fn of(space: &Document) -> Option<Self> {
        let [next, steps] = ["next", "steps"].map(|key| space.get_i64(key).ok());
        Some(Self { batch: space.get_object_id("batch").ok()?, next: next?, steps: steps? })
    }

    pub fn fields(&self) -> Document {
        doc! { "batch": self.batch, "next": self.next, "steps": self.steps }
    }

    /// The id of the staged document for one of its steps.
    fn id_of(&self, step: i64) -> String {
        format!("{}/{step}", self.batch)
    }
}

impl Cluster {
    /// Returns where the batch starts, or `None` if it fits in one transaction.
    pub(super) async fn stage_if_large(&self, edits: &Edits) -> Result<Option<Progress>> {
        let chunks = chunks(&edits.inserted);
        if chunks.len() < 2 && !self.deletes_many(edits).await? {
            return Ok(None);
        }
        let deletions = edits.deleted.iter().map(|it| as_bytes(it).map(|it| doc! { "delete": it }));
        let steps = deletions.chain(chunks.iter().map(|it| Ok(doc! { "insert": it.to_vec() })));
        let mut progress = Progress { batch: ObjectId::new(), next: 0, steps: 0 };
        let (staged, now) = (self.collection("staged"), DateTime::now());
        for step in steps {
            let mut step = step?;
            step.extend(doc! { "_id": progress.id_of(progress.steps), "batch": progress.batch, "staged_at": now });
            staged.insert_one(step).await.map_err(self.failed())?;
            progress.steps += 1;
        }
        self.remove_abandoned().await?;
        Ok(Some(progress))
    }

    /// Only a deletion of a whole kind or space needs counting.
    async fn deletes_many(&self, edits: &Edits) -> Result<bool> {
        let keys = edits
            .deleted
            .iter()
            .filter_map(|it| it.get_document("key").ok()?.get_array("$in").ok());
        let mut count = keys.map(Vec::len).sum::<usize>() as u64;
        let records = self.collection("records");
        for filter in edits.deleted.iter().filter(|it| !it.contains_key("key")) {
            let counting = records.count_documents(filter.clone()).limit(MAX_DOCUMENTS as u64 + 1);
            count += counting.await.map_err(self.failed())?;
        }
        Ok(count > MAX_DOCUMENTS as u64)
    }

    async fn remove_abandoned(&self) -> Result<()> {
        let named =
            self.collection("spaces").distinct("batch", doc! {}).await.map_err(self.failed())?;
        let long_ago = DateTime::from_system_time(SystemTime::now() - ABANDONED_AFTER);
        let abandoned = doc! { "staged_at": { "$lt": long_ago }, "batch": { "$nin": named } };
        self.collection("staged").delete_many(abandoned).await.map(drop).map_err(self.failed())
    }

    pub(super) async fn progress_in(
        &self,
        space: &str,
        session: &mut ClientSession,
    ) -> mongodb::error::Result<Option<Progress>> {
        let found =
            self.collection("spaces").find_one(doc! { "_id": space }).session(session).await?;
        Ok(found.as_ref().and_then(Progress::of))
    }

    /// Applies what is left of a space's large batch, if it has one. Several processes may do so at once,
    /// since each step also writes the space's document, and so conflicts with the same step of another.
    pub(super) async fn finish_staged(
        &self,
        space: &str,
        session: &mut ClientSession,
    ) -> Result<()> {
        let mut attempts = self.attempts();
        let mut last_step = None;
        loop {
            attempts.begin(session).await?;
            let work = async {
                let Some(progress) = self.progress_in(space, session).await? else {
                    return Ok(Ok(true));
                };
                if last_step.replace(progress.next) != Some(progress.next) {
                    attempts.renew();
                }
                self.apply_step(space, &progress, session).await.map(|it| it.map(|()| false))
            };
            let work = work.await;
            match attempts.end(session, work).await?.transpose()? {
                Some(true) => return Ok(()),
                Some(false) => attempts.renew(),
                None => {}
            }
        }
    }

    /// The inner error is a refusal, and the outer one is the driver's.
    async fn apply_step(
        &self,
        space: &str,
        progress: &Progress,
        session: &mut ClientSession,
    ) -> mongodb::error::Result<Result<()>> {
        let (records, staged) = (self.collection("records"), self.collection("staged"));
        let id = doc! { "_id": progress.id_of(progress.next) };
        let Some(step) = staged.find_one(id.clone()).session(&mut *session).await? else {
            return Ok(Err(Error::Store(format!(
                "{} has lost a part of a large write. {RESTORE}",
                self.name
            ))));
        };
        let mut is_done = true;
        if let Ok(filter) = step.get_binary_generic("delete") {
            let filter = Document::from_reader(&filter[..])?;
            let found =
                records.find(filter).projection(doc! { "_id": 1 }).limit(MAX_DOCUMENTS as i64);
            let found: Vec<_> =
                found.session(&mut *session).await?.stream(session).try_collect().await?;
            let ids: Vec<_> = found.iter().filter_map(|it| it.get("_id")).collect();
            is_done = ids.len() < MAX_DOCUMENTS;
            records.delete_many(doc! { "_id": { "$in": ids } }).session(&mut *session).await?;
        } else {
            let documents =
                step.get_array("insert").into_iter().flatten().filter_map(Bson::as_document);
            records.insert_many(documents).session(&mut *session).await?;
        }
        let next = progress.next + i64::from(is_done);
        let update = match next == progress.steps {
            true => doc! { "$unset": { "batch": 1, "next": 1, "steps": 1 } },
            false => doc! { "$set": { "next": next } },
        };
        self.collection("spaces")
            .update_one(doc! { "_id": space }, update)
            .session(&mut *session)
            .await?;
        if is_done {
            staged.delete_one(id).session(session).await?;
        }
        Ok(Ok(()))
    }
}

/// A filter has keys that start with `$`, which not every version of MongoDB stores.
fn as_bytes(filter: &Document) -> Result<Bson> {
    let bytes = filter.to_vec().map_err(|error| Error::Store(error.to_string()))?;
    Ok(Bson::Binary(Binary { subtype: BinarySubtype::Generic, bytes }))
}

/// Splits documents into as few transactions as they fit in.
fn chunks(documents: &[Document]) -> Vec<&[Document]> {
    /// The names of a record's fields, with its space and its kind.
    const OVERHEAD: usize = 256;
    let (mut chunks, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (at, it) in documents.iter().enumerate() {
        let size = it.get_binary_generic("value").map_or(0, Vec::len)
            + it.get_str("key").map_or(0, str::len)
            + OVERHEAD;
        if at > start && (bytes + size > MAX_BYTES || at - start == MAX_DOCUMENTS) {
            chunks.push(&documents[start..at]);
            (start, bytes) = (at, 0);
        }
        bytes += size;
    }
    chunks.extend(documents.get(start..).filter(|it| !it.is_empty()));
    chunks
}
