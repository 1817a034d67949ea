//! Reads records from MongoDB documents, and writes batches in transactions.

use std::collections::BTreeMap;

use futures_util::TryStreamExt;
use mongodb::ClientSession;
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Bson, Document, doc};

use super::Cluster;
use super::staging::Progress;
use crate::contract::{LeaseDeadline, Record, Write, empties_space};
use crate::error::{Error, Result};
use crate::packing::{LARGE, pack, unpack};

/// MongoDB limits documents and commands to 16 MiB, so long values and lists of keys are split.
const PART_BYTES: usize = 4 << 20;
const KEYS_PER_COMMAND: usize = 10_000;

pub(super) fn record_order() -> Document {
    doc! { "space": 1, "kind": 1, "key": 1, "part": 1 }
}

/// A batch, reduced to a few deletions and one insertion, because each costs a round trip.
pub(super) struct Edits {
    pub space: String,
    pub deleted: Vec<Document>,
    pub inserted: Vec<Document>,
    empties_space: bool,
}

impl Edits {
    pub fn of(space: &str, batch: Vec<Write>) -> Result<Self> {
        let (empties_space, mut deleted) = (empties_space(&batch), Vec::new());
        let mut kinds: BTreeMap<String, BTreeMap<String, Option<Vec<u8>>>> = BTreeMap::new();
        for write in batch {
            match write {
                Write::Put(Record { kind, key, value }) => {
                    kinds.entry(kind).or_default().insert(key, Some(value));
                }
                Write::Delete { kind, key } => {
                    _ = kinds.entry(kind.into()).or_default().insert(key, None)
                }
                Write::DeleteKind(kind) => {
                    kinds.remove(kind);
                    deleted.push(doc! { "space": space, "kind": kind });
                }
                Write::DeleteAll => {
                    kinds.clear();
                    deleted = vec![doc! { "space": space }];
                }
            }
        }
        let mut inserted = Vec::new();
        for (kind, values) in kinds {
            for keys in values.keys().collect::<Vec<_>>().chunks(KEYS_PER_COMMAND) {
                deleted.push(doc! { "space": space, "kind": &kind, "key": { "$in": keys } });
            }
            for (key, value) in values {
                let Some(mut value) = value else { continue };
                let is_packed = value.len() >= LARGE;
                if is_packed {
                    value = pack(&value).map_err(|cause| Error::Encode(cause.into()))?;
                }
                let parts = value.chunks(PART_BYTES).chain(value.is_empty().then_some(&value[..]));
                inserted.extend(parts.zip(0..).map(|(bytes, part): (_, i32)| {
                    let value = Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() };
                    let mut document = doc! { "space": space, "kind": &kind, "key": &key };
                    document.extend(doc! { "part": part, "value": value });
                    document.extend(is_packed.then(|| ("lz4".to_owned(), Bson::from(true))));
                    document
                }));
            }
        }
        Ok(Self { space: space.into(), deleted, inserted, empties_space })
    }
}

impl Cluster {
    /// Reads in a transaction, which sees the primary's latest data and then waits until a majority
    /// of the members have that data.
    pub async fn find(&self, filter: Document, with_values: bool) -> Result<Vec<Record>> {
        let (records, mut session) = (self.collection("records"), self.session().await?);
        let mut attempts = self.attempts();
        let omitted = if with_values { "_id" } else { "value" };
        let space = filter.get_str("space").unwrap_or_default();
        let (meta, parts): (_, Vec<Document>) = loop {
            attempts.begin(&mut session).await?;
            let work = async {
                let meta = self.meta_in(&mut session).await?;
                if self.progress_in(space, &mut session).await?.is_some() {
                    return Ok((meta, None));
                }
                let find = records.find(filter.clone()).sort(record_order());
                let mut cursor = find.projection(doc! { omitted: 0 }).session(&mut session).await?;
                Ok((meta, Some(cursor.stream(&mut session).try_collect().await?)))
            };
            let work = work.await;
            match attempts.end(&mut session, work).await? {
                Some((meta, Some(parts))) => break (meta, parts),
                Some((meta, None)) => {
                    self.ensure_supported(&meta)?;
                    self.finish_staged(space, &mut session).await?;
                    attempts = self.attempts();
                }
                None => {}
            }
        };
        self.ensure_supported(&meta)?;

        let (mut found, mut packed): (Vec<Record>, _) = (Vec::new(), Vec::new());
        for mut part in parts {
            let value = match part.remove("value") {
                Some(Bson::Binary(binary)) => binary.bytes,
                _ => Vec::new(),
            };
            let (Ok(kind), Ok(key)) = (part.get_str("kind"), part.get_str("key")) else {
                return Err(self.damaged("records", "key"));
            };
            match found.last_mut().filter(|last| last.kind == kind && last.key == key) {
                Some(last) => last.value.extend(value),
                None => {
                    packed.extend((with_values && part.contains_key("lz4")).then_some(found.len()));
                    found.push(Record { kind: kind.into(), key: key.into(), value });
                }
            }
        }
        let damaged = |cause| Error::DamagedRecord { store: self.name.to_string(), cause };
        for at in packed {
            found[at].value = unpack(&found[at].value).map_err(|it| damaged(it.to_string()))?;
        }
        Ok(found)
    }

    /// Applies a batch. The transaction also updates the space's document. That update checks the
    /// lease's token, and conflicts with any process that is taking the lease over.
    pub async fn edit(
        &self,
        session: &mut ClientSession,
        edits: &Edits,
        lease: Option<(i64, LeaseDeadline)>,
    ) -> Result<()> {
        if edits.deleted.is_empty() {
            return Ok(());
        }
        let staged = self.stage_if_large(edits).await?;
        let (records, spaces, mut attempts) =
            (self.collection("records"), self.collection("spaces"), self.attempts());
        let mut own_space = doc! { "_id": &edits.space };
        own_space.extend(lease.as_ref().map(|(token, _)| ("fence".to_owned(), Bson::from(token))));
        let stamp = (!edits.empties_space).then(rand::random::<i64>);
        let mut fields = doc! { "stamp": stamp };
        fields.extend(staged.iter().flat_map(Progress::fields));
        loop {
            attempts.begin(session).await?;
            // The outer error is the driver's, and may be retried. The inner error is final. The
            // value is `false` if nothing was written because an earlier batch is still staged.
            let work = async {
                let meta = self.meta_in(session).await?;
                if let Err(refusal) = self.ensure_supported(&meta) {
                    return Ok(Err(refusal));
                }
                self.raise_format(&meta, session).await?;
                let stamping =
                    spaces.find_one_and_update(own_space.clone(), doc! { "$set": fields.clone() });
                match stamping.upsert(lease.is_none()).session(&mut *session).await? {
                    None if lease.is_some() => return Ok(Err(Error::LeaseLost)),
                    Some(before) if Progress::of(&before).is_some() => return Ok(Ok(false)),
                    _ if staged.is_some() => return Ok(Ok(true)),
                    _ => {}
                }
                for filter in &edits.deleted {
                    records.delete_many(filter.clone()).session(&mut *session).await?;
                }
                if !edits.inserted.is_empty() {
                    records.insert_many(&edits.inserted).session(&mut *session).await?;
                }
                Ok(Ok(true))
            };
            let work = work.await;
            let has_expired = lease.as_ref().is_some_and(|(_, deadline)| deadline.check().is_err());
            match if has_expired { Ok(Err(Error::LeaseLost)) } else { work } {
                Ok(Err(refusal)) => {
                    let _ = session.abort_transaction().await;
                    return Err(refusal);
                }
                Ok(Ok(false)) => {
                    let _ = session.abort_transaction().await;
                    self.finish_staged(&edits.space, session).await?;
                    attempts = self.attempts();
                }
                work => {
                    if attempts.end(session, work).await?.is_some() {
                        break;
                    }
                }
            }
        }
        if staged.is_some() {
            self.finish_staged(&edits.space, session).await?;
        }
        Ok(())
    }
}
