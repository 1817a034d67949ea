//! Writes batches that are too large for one transaction. MongoDB aborts a transaction after a
//! minute, or when it outgrows the cache.
//!
//! A large batch is first copied to the `staged` collection as small steps. One small transaction
//! then records the batch in its space's document, which commits it. The steps are applied in
//! order, each in its own transaction. Any process that finds a batch recorded there applies the
//! remaining steps before it reads or writes. So even if the writer dies, no batch is read in part.

use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use mongodb::ClientSession;
use mongodb::bson::oid::ObjectId;
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Bson, DateTime, Document, doc};

use super::records::Edits;
use super::{Cluster, DriverResult};
use crate::error::{Error, Result};

/// The limits of one transaction. A staged step must also fit in a document of 16 MiB.
const MAX_BYTES: usize = 6 << 20;
const MAX_DOCUMENTS: usize = 10_000;
/// If a staged batch is still uncommitted after this long, its writer is assumed to have died.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// How many steps of a large batch have been applied to a space.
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

    fn step_id(&self, step: i64) -> String {
        format!("{}/{step}", self.batch)
    }
}

impl Cluster {
    /// Stages the batch and returns its initial progress, or `None` if it fits in one transaction.
    pub async fn stage_if_large(&self, edits: &Edits) -> Result<Option<Progress>> {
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
            let id = progress.step_id(progress.steps);
            step.extend(doc! { "_id": id, "batch": progress.batch, "staged_at": now });
            staged.insert_one(step).await.map_err(self.failed())?;
            progress.steps += 1;
        }
        self.remove_abandoned().await?;
        Ok(Some(progress))
    }

    /// A deletion by key lists its keys, so only deletions of a kind or a space need a query.
    async fn deletes_many(&self, edits: &Edits) -> Result<bool> {
        let keys = edits.deleted.iter().filter_map(|it| it.get_document("key").ok());
        let keys = keys.filter_map(|it| it.get_array("$in").ok());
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

    pub async fn progress_in(
        &self,
        space: &str,
        session: &mut ClientSession,
    ) -> DriverResult<Option<Progress>> {
        let found =
            self.collection("spaces").find_one(doc! { "_id": space }).session(session).await?;
        Ok(found.as_ref().and_then(Progress::of))
    }

    /// Applies the remaining steps of a space's large batch, if there is one. Several processes may
    /// do this at once. Each step also updates the space's document, so it commits only once.
    pub async fn finish_staged(&self, space: &str, session: &mut ClientSession) -> Result<()> {
        let mut attempts = self.attempts();
        let mut last_step = None;
        loop {
            attempts.begin(session).await?;
            let work = async {
                let Some(progress) = self.progress_in(space, session).await? else {
                    return Ok(Ok(true));
                };
                if last_step.replace(progress.next) != Some(progress.next) {
                    attempts.reset_timeout();
                }
                self.apply_step(space, &progress, session).await.map(|it| it.map(|()| false))
            };
            let work = work.await;
            match attempts.end(session, work).await?.transpose()? {
                Some(true) => return Ok(()),
                Some(false) => attempts.reset_timeout(),
                None => {}
            }
        }
    }

    /// The outer error is the driver's, and may be retried. The inner error is final.
    async fn apply_step(
        &self,
        space: &str,
        progress: &Progress,
        session: &mut ClientSession,
    ) -> DriverResult<Result<()>> {
        let (records, staged) = (self.collection("records"), self.collection("staged"));
        let id = doc! { "_id": progress.step_id(progress.next) };
        let Some(step) = staged.find_one(id.clone()).session(&mut *session).await? else {
            return Ok(Err(Error::IncompleteBatch(self.name.clone())));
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
        let spaces = self.collection("spaces");
        spaces.update_one(doc! { "_id": space }, update).session(&mut *session).await?;
        if is_done {
            staged.delete_one(id).session(session).await?;
        }
        Ok(Ok(()))
    }
}

/// Encodes a filter as bytes, because some versions of MongoDB cannot store its `$` keys.
fn as_bytes(filter: &Document) -> Result<Bson> {
    let bytes = filter.to_vec().map_err(|error| Error::Encode(error.into()))?;
    Ok(Bson::Binary(Binary { subtype: BinarySubtype::Generic, bytes }))
}

/// Splits documents into as few transactions as they fit in.
fn chunks(documents: &[Document]) -> Vec<&[Document]> {
    /// An allowance for a document's field names, space and kind.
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
