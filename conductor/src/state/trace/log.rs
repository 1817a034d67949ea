//! Writes traces to the store, and reads them back.
//!
//! A trace is a head, plus the marks (step events) of every revision from that head up to the next
//! head. Marks are written together with the journal, so a crash loses none.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use ancor_compiler::plan::{Plan, StepId};
use ancor_store::{Store, Write};
use serde::{Deserialize, Serialize};

use super::{Entry, Head, Label, Outcome};
use crate::Result;
use crate::state::{Environment, decode, put};

pub(crate) const HEAD: &str = "trace";
pub(crate) const MARKS: &str = "trace_marks";
const KEPT: usize = 10;

pub(crate) struct Log {
    pub labels: Vec<Label>,
    revision: u64,
    began: Instant,
    writes: usize,
    unwritten: Vec<(u64, Mark)>,
}

/// Each mark is stored with the microseconds since its plan began.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mark {
    Plan { images: BTreeMap<String, String> },
    Began(StepId, Label),
    Ended(StepId, Outcome, Option<String>),
    Killed(Label),
}

impl Log {
    pub fn new(environment: &Environment, plan: &Plan, images: BTreeMap<String, String>) -> Self {
        let unwritten =
            if plan.steps.is_empty() { vec![] } else { vec![(0, Mark::Plan { images })] };
        let (labels, revision) =
            (Label::all(&environment.model, plan), environment.header.revision);
        Self { labels, revision, began: Instant::now(), writes: 0, unwritten }
    }

    pub fn began(&mut self, id: StepId) {
        self.mark(Mark::Began(id, self.labels[id].clone()));
    }

    pub fn ended(&mut self, id: StepId, outcome: Outcome, error: Option<&str>) {
        self.mark(Mark::Ended(id, outcome, error.map(Into::into)));
    }

    pub fn killed(&mut self, label: Label) {
        self.mark(Mark::Killed(label));
    }

    fn mark(&mut self, mark: Mark) {
        self.unwritten.push((self.began.elapsed().as_micros() as u64, mark));
    }

    pub fn take_write(&mut self) -> Option<Result<Write>> {
        let marks = Some(std::mem::take(&mut self.unwritten)).filter(|it| !it.is_empty())?;
        self.writes += 1;
        Some(put(MARKS, format!("{}/{:010}", key(self.revision), self.writes), Some(&marks)))
    }
}

fn key(revision: u64) -> String {
    format!("{revision:020}")
}

/// Returns the heads of the stored traces, oldest first.
pub(crate) async fn heads(store: &dyn Store, environment: &str) -> Result<Vec<Head>> {
    store.read(environment, &[HEAD]).await?.iter().map(decode).collect()
}

/// Adds `head` to `heads`, drops the oldest traces, and returns the matching writes.
pub async fn append(store: &dyn Store, heads: &mut Vec<Head>, head: Head) -> Result<Vec<Write>> {
    let mut batch = vec![put(HEAD, key(head.revision), Some(&head))?];
    heads.push(head);
    let dropped = heads.drain(..heads.len().saturating_sub(KEPT));
    batch.extend(dropped.map(|it| Write::Delete { kind: HEAD, key: key(it.revision) }));
    if batch.len() > 1 {
        let oldest = key(heads[0].revision);
        let stale = store.keys(&heads[0].environment, MARKS).await?.into_iter();
        batch.extend(stale.filter(|it| *it < oldest).map(|key| Write::Delete { kind: MARKS, key }));
    }
    Ok(batch)
}

/// The images and the steps of the trace that lies between two revisions.
pub(crate) async fn steps(
    store: &dyn Store,
    environment: &str,
    revisions: std::ops::Range<u64>,
) -> Result<(BTreeMap<String, String>, Vec<Entry>)> {
    let (keys, mut reader) = (key(revisions.start)..key(revisions.end), MarkReader::default());
    let records = store.read(environment, &[MARKS]).await?;
    for record in records.iter().filter(|it| keys.contains(&it.key)) {
        decode::<Vec<_>>(record)?.into_iter().for_each(|(at, mark)| reader.take(at, mark));
    }
    reader.end_running_as_lost();
    Ok((reader.images, reader.entries))
}

#[derive(Default)]
struct MarkReader {
    images: BTreeMap<String, String>,
    entries: Vec<Entry>,
    running: HashMap<StepId, Start>,
    plan: usize,
    /// Times are in seconds, and exclude the time between plans.
    plan_began: f64,
    now: f64,
    /// The index of the first entry of the last macrostep.
    macrostep_start: usize,
}

struct Start {
    step: Label,
    at: f64,
    /// How many entries had ended when the step began.
    after: usize,
}

impl MarkReader {
    fn take(&mut self, microseconds: u64, mark: Mark) {
        self.now = self.now.max(self.plan_began + microseconds as f64 / 1e6);
        let (at, after) = (self.now, self.entries.len());
        match mark {
            Mark::Plan { images } => {
                self.end_running_as_lost();
                self.images.extend(images);
                (self.plan, self.plan_began) = (self.plan + 1, self.now);
            }
            Mark::Began(id, step) => drop(self.running.insert(id, Start { step, at, after })),
            Mark::Ended(id, outcome, error) => {
                if let Some(start) = self.running.remove(&id) {
                    self.end(start, outcome, error);
                }
            }
            Mark::Killed(step) => self.end(Start { step, at, after }, Outcome::Killed, None),
        }
    }

    fn end_running_as_lost(&mut self) {
        for (_, start) in BTreeMap::from_iter(std::mem::take(&mut self.running)) {
            self.end(start, Outcome::Lost, None);
        }
    }

    fn end(&mut self, Start { step, at, after }: Start, outcome: Outcome, error: Option<String>) {
        let mut macrostep = self.entries.last().map_or(0, |it| it.macrostep);
        if self.entries.is_empty() || after > self.macrostep_start {
            (macrostep, self.macrostep_start) = (macrostep + 1, self.entries.len());
        }
        let [began, ended] = [at, self.now].map(|it| (it * 1e3).round() / 1e3);
        self.entries.push(Entry { plan: self.plan, macrostep, step, outcome, error, began, ended });
    }
}
