//! Records as documents, and batches as transactions.

use std::collections::BTreeMap;

use futures_util::TryStreamExt;
use mongodb::ClientSession;
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Bson, Document, doc};

use super::Cluster;
use crate::store::{Record, Tenure, Write, empties, lost};
use crate::{Error, Result};

/// A document holds at most 16 MiB, and so does a command's list of keys.
const PART: usize = 4 << 20;
const KEYS_AT_ONCE: usize = 10_000;

pub(super) fn order() -> Document {
    doc! { "space": 1, "kind": 1, "key": 1, "part": 1 }
}

/// A batch as a few deletions and one insertion, since each is a round trip.
pub(super) struct Edits {
    space: String,
    deleted: Vec<Document>,
    inserted: Vec<Document>,
    empties: bool,
}

impl Edits {
    pub fn of(space: &str, batch: Vec<Write>) -> Self {
        let (empties, mut deleted) = (empties(&batch), Vec::new());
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
            for keys in values.keys().collect::<Vec<_>>().chunks(KEYS_AT_ONCE) {
                deleted.push(doc! { "space": space, "kind": &kind, "key": { "$in": keys } });
            }
            for (key, value) in values.into_iter().filter_map(|(key, value)| Some((key, value?))) {
                let parts = value.chunks(PART).chain(value.is_empty().then_some(&value[..]));
                inserted.extend(parts.zip(0..).map(|(bytes, part): (_, i32)| {
                    let value = Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() };
                    doc! { "space": space, "kind": &kind, "key": &key, "part": part, "value": value }
                }));
            }
        }
        Self { space: space.into(), deleted, inserted, empties }
    }
}

impl Cluster {
    /// In a transaction, which reads the primary's latest data and then waits until a majority has it.
    pub(super) async fn find(&self, filter: Document, with_values: bool) -> Result<Vec<Record>> {
        let (records, mut session, tries) =
            (self.collection("records"), self.session().await?, self.tries());
        let projection = if with_values {
            doc! { "_id": 0 }
        } else {
            doc! { "value": 0 }
        };
        let (meta, parts): (_, Vec<Document>) = loop {
            tries.begin(&mut session).await?;
            let work = async {
                let meta = self.meta_in(&mut session).await?;
                let find =
                    records.find(filter.clone()).sort(order()).projection(projection.clone());
                let mut cursor = find.session(&mut session).await?;
                Ok((meta, cursor.stream(&mut session).try_collect().await?))
            };
            let work = work.await;
            if let Some(read) = tries.end(&mut session, work).await? {
                break read;
            }
        };
        self.refuse_newer(&meta)?;

        let mut found: Vec<Record> = Vec::new();
        for mut part in parts {
            let value = match part.remove("value") {
                Some(Bson::Binary(binary)) => binary.bytes,
                _ => Vec::new(),
            };
            let (Ok(kind), Ok(key)) = (part.get_str("kind"), part.get_str("key")) else {
                return Err(Error::Store(format!("{} has a record without a key", self.name)));
            };
            match found.last_mut().filter(|last| last.kind == kind && last.key == key) {
                Some(last) => last.value.extend(value),
                None => found.push(Record { kind: kind.into(), key: key.into(), value }),
            }
        }
        Ok(found)
    }

    /// Writing the space's own document checks the fence, and conflicts with whoever moves it.
    pub(super) async fn edit(
        &self,
        session: &mut ClientSession,
        edits: &Edits,
        lease: Option<(i64, Tenure)>,
    ) -> Result<()> {
        if edits.deleted.is_empty() {
            return Ok(());
        }
        let (records, spaces, tries) =
            (self.collection("records"), self.collection("spaces"), self.tries());
        let mut own = doc! { "_id": &edits.space };
        own.extend(lease.as_ref().map(|(token, _)| ("fence".to_owned(), Bson::from(token))));
        let stamp = (!edits.empties).then(crate::random::number).transpose()?.map(u64::cast_signed);
        loop {
            tries.begin(session).await?;
            // The inner error is a refusal, and the outer one is the driver's.
            let work = async {
                let meta = self.meta_in(session).await?;
                if let Err(refusal) = self.refuse_newer(&meta) {
                    return Ok(Err(refusal));
                }
                self.raise_format(&meta, session).await?;
                let stamping = spaces.update_one(own.clone(), doc! { "$set": { "stamp": stamp } });
                let stamped = stamping.upsert(lease.is_none()).session(&mut *session).await?;
                if lease.is_some() && stamped.matched_count == 0 {
                    return Ok(Err(lost()));
                }
                for filter in &edits.deleted {
                    records.delete_many(filter.clone()).session(&mut *session).await?;
                }
                if !edits.inserted.is_empty() {
                    records.insert_many(&edits.inserted).session(&mut *session).await?;
                }
                Ok(Ok(()))
            };
            let work = work.await;
            let has_lapsed = lease.as_ref().is_some_and(|(_, tenure)| tenure.check().is_err());
            let work = if has_lapsed { Ok(Err(lost())) } else { work };
            if let Ok(Err(refusal)) = work {
                let _ = session.abort_transaction().await;
                return Err(refusal);
            }
            if tries.end(session, work).await?.is_some() {
                return Ok(());
            }
        }
    }
}
