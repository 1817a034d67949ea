//! Keeps the end of the log of each removed instance, among the environment's notes.

use ancor_store::Write;
use jiff::{SignedDuration, Timestamp};

use super::record::get;
use super::{Notes, put};
use crate::Result;

/// A record's key is the time of the removal and the instance's name, so keys sort by age.
pub(crate) const KIND: &str = "log";

/// How much of a log is kept, for how long, and for how many instances of an environment.
pub(crate) const KEPT_BYTES: usize = 256 << 10;
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);
pub(crate) const KEPT_LOGS: usize = 100;

/// The end of an instance's log, with its secrets hidden.
#[derive(Clone)]
pub(crate) struct RemovedLog {
    pub instance: String,
    pub text: String,
}

fn key(removed_at: Timestamp, instance: &str) -> String {
    format!("{:012}/{instance}", removed_at.as_second())
}

/// Splits sorted keys into those that have expired and those that are kept.
fn split_expired(keys: &[String], now: Timestamp) -> (&[String], &[String]) {
    let oldest = key(now - KEPT_FOR, "");
    keys.split_at(keys.partition_point(|it| *it < oldest).max(keys.len().saturating_sub(KEPT_LOGS)))
}

impl Notes<'_> {
    pub async fn keep_logs(&self, logs: impl IntoIterator<Item = RemovedLog>) -> Result<()> {
        let now = Timestamp::now();
        let writes = logs.into_iter().map(|it| put(KIND, key(now, &it.instance), Some(&it.text)));
        match writes.collect::<Result<Vec<_>>>()? {
            batch if batch.is_empty() => Ok(()),
            batch => self.write(batch).await,
        }
    }

    /// If several removed instances had this name, returns the log of the last one.
    pub async fn removed_log(&self, instance: &str) -> Result<Option<String>> {
        let keys = self.log_keys().await?;
        let is_its = |key: &&String| key.split_once('/').is_some_and(|it| it.1 == instance);
        match split_expired(&keys, Timestamp::now()).1.iter().rfind(is_its) {
            Some(key) => get(self.store, &self.space, KIND, key).await,
            None => Ok(None),
        }
    }

    pub(super) async fn expired_logs(&self) -> Result<Vec<Write>> {
        let keys = self.log_keys().await?;
        let expired = split_expired(&keys, Timestamp::now()).0.iter().cloned();
        Ok(expired.map(|key| Write::Delete { kind: KIND, key }).collect())
    }

    async fn log_keys(&self) -> Result<Vec<String>> {
        let mut keys = self.store.keys(&self.space, KIND).await?;
        keys.sort();
        Ok(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_expires_after_a_week_or_when_a_hundred_are_newer() {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let kept = |ages: &[i64]| {
            let keys = ages.iter().map(|&it| key(now - SignedDuration::from_hours(it), "a"));
            split_expired(&Vec::from_iter(keys), now).1.len()
        };
        assert_eq!(kept(&[169, 167, 0]), 2);
        assert_eq!(kept(&Vec::from_iter((0..120).rev())), 100);
    }
}
