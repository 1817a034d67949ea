//! The backup format, which is the same for every store. It consists of lines of JSON: the format
//! version, one line for each record, and a digest of the records.

use std::collections::BTreeMap;

use ancor_compiler::name::Digest;
use ancor_store::{FORMAT, Record};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::catalogue::{self, Catalogue};
use super::environment::check_name;
use super::key_record::{self, KeyRecord};
use super::lossless::{self, ReadError};
use super::{Environment, StateError, decode, drained_hosts, notes, token};
use crate::{Error, Result};

/// Records by space.
#[derive(Debug, Default, PartialEq)]
pub struct StateFile(pub BTreeMap<String, Vec<Record>>);

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct StateSummary {
    pub environments: Vec<String>,
    pub tokens: usize,
    pub records: usize,
}

#[derive(Serialize, Deserialize)]
struct FirstLine {
    ancor_state: i64,
}

#[derive(Serialize, Deserialize)]
struct Line {
    space: String,
    kind: String,
    key: String,
    #[serde(flatten)]
    value: Value,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Value {
    Text(String),
    Base64(String),
}

#[derive(Serialize, Deserialize)]
struct LastLine {
    digest: Digest,
}

impl StateFile {
    pub fn summary(&self) -> StateSummary {
        StateSummary {
            environments: self.0.keys().filter(|it| !it.starts_with('@')).cloned().collect(),
            tokens: self.0.get(token::SPACE).map_or(0, Vec::len),
            records: self.0.values().map(Vec::len).sum(),
        }
    }

    fn records(&self) -> impl Iterator<Item = (&String, &Record)> {
        self.0.iter().flat_map(|(space, records)| records.iter().map(move |record| (space, record)))
    }

    fn digest(&self) -> Digest {
        Digest::of_parts(self.records().flat_map(|(space, Record { kind, key, value })| {
            [space.as_bytes(), kind.as_bytes(), key.as_bytes(), value]
        }))
    }

    pub fn to_text(&self) -> String {
        let line = |(space, Record { kind, key, value }): (&String, &Record)| {
            let value = match str::from_utf8(value) {
                Ok(text) if !text.contains('\0') => Value::Text(text.into()),
                _ => Value::Base64(BASE64_STANDARD.encode(value)),
            };
            json_line(&Line { space: space.clone(), kind: kind.clone(), key: key.clone(), value })
        };
        let (first, last) = (FirstLine { ancor_state: FORMAT }, LastLine { digest: self.digest() });
        let records: String = self.records().map(line).collect();
        json_line(&first) + &records + &json_line(&last)
    }

    /// Refuses a file that is truncated, was edited, or has records that this ancor cannot read.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut lines = bytes.trim_ascii().split(|&byte| byte == b'\n');
        let first = lines.next().and_then(|line| serde_json::from_slice::<FirstLine>(line).ok());
        let format = first.ok_or(StateError::NotABackup)?.ancor_state;
        if format > FORMAT {
            return Err(StateError::BackupFormat { format }.into());
        }
        let last = lines.next_back().and_then(|line| serde_json::from_slice::<LastLine>(line).ok());
        let last = last.ok_or(StateError::TruncatedBackup)?;

        let mut this = Self::default();
        for (text, line) in lines.zip(2..) {
            let damaged = StateError::DamagedBackup { line };
            let Line { space, kind, key, value } = match lossless::from_slice(text) {
                Ok(parsed) => parsed,
                Err(ReadError::Json(_)) => return Err(damaged.into()),
                Err(cause) => return Err(StateError::NewerBackup { line, cause }.into()),
            };
            let value = match value {
                Value::Text(text) => text.into(),
                Value::Base64(text) => BASE64_STANDARD.decode(text).or(Err(damaged))?,
            };
            this.0.entry(space).or_default().push(Record { kind, key, value });
        }
        if this.digest() != last.digest {
            return Err(StateError::BackupDigest.into());
        }
        for (space, records) in &this.0 {
            check(space, records).map_err(|error| {
                // The records are not in a store yet, so omit "the store failed" from the message.
                let cause = match error {
                    Error::Store(cause) | Error::Unreadable(cause) => cause,
                    error => error.into(),
                };
                StateError::UnusableBackup { space: space.clone(), cause }
            })?;
        }
        Ok(this)
    }
}

fn json_line(value: &impl Serialize) -> String {
    format!("{}\n", serde_json::json!(value))
}

fn check(space: &str, records: &[Record]) -> Result<()> {
    if space == token::SPACE {
        return records.iter().try_for_each(|record| decode::<token::Stored>(record).map(drop));
    }
    if space == key_record::SPACE {
        return records.iter().try_for_each(|record| decode::<KeyRecord>(record).map(drop));
    }
    if space == drained_hosts::SPACE {
        return records.iter().try_for_each(|record| decode::<jiff::Timestamp>(record).map(drop));
    }
    if space == catalogue::SPACE {
        return Catalogue::from_records(records).map(drop);
    }
    match space.strip_prefix(notes::PREFIX) {
        Some(name) => check_name(name),
        None => check_name(space).and(Environment::from_records(space, records).map(drop)),
    }
}
