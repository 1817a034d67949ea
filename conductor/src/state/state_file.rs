//! Everything in a store, as lines of JSON: the format, a line for each record, and a digest of
//! those. It is the same whichever store it came from.

use std::collections::BTreeMap;

use ancor_compiler::name::Digest;
use ancor_store::{FORMAT, Record, UPGRADE, check_format};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::catalogue::{self, Catalogue};
use super::environment::{Environment, check_name};
use super::lossless::{self, ReadError};
use super::record::decode;
use super::{notes, token};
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
struct First {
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
struct Last {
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
        let (first, last) = (First { ancor_state: FORMAT }, Last { digest: self.digest() });
        [json_line(&first)]
            .into_iter()
            .chain(self.records().map(line))
            .chain([json_line(&last)])
            .collect()
    }

    /// Refuses a file that is cut short, edited, or holds what this ancor could not open.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let damaged = |why: &str| {
            Error::Malformed(
                format!("the file {why}. Make one with `ancor state export FILE`").into(),
            )
        };
        let mut lines = bytes.trim_ascii().split(|&byte| byte == b'\n');
        let first = lines.next().and_then(|line| serde_json::from_slice::<First>(line).ok());
        let format = first.ok_or_else(|| damaged("is not a state of ancor"))?.ancor_state;
        check_format("the file", format).map_err(|why| Error::Refused(why.into()))?;
        let last = lines.next_back().and_then(|line| serde_json::from_slice::<Last>(line).ok());
        let last = last.ok_or_else(|| damaged("is cut short"))?;

        let mut this = Self::default();
        for (line, number) in lines.zip(2..) {
            let unreadable = || damaged(&format!("is damaged at line {number}"));
            let Line { space, kind, key, value } =
                lossless::from_slice(line).map_err(|error| match error {
                    ReadError::UnknownField(_) => Error::Refused(
                        format!(
                            "line {number} of the file is from a newer ancor: {error}. {UPGRADE}"
                        )
                        .into(),
                    ),
                    ReadError::Json(_) => unreadable(),
                })?;
            let value = match value {
                Value::Text(text) => text.into(),
                Value::Base64(text) => BASE64_STANDARD.decode(text).map_err(|_| unreadable())?,
            };
            this.0.entry(space).or_default().push(Record { kind, key, value });
        }
        if this.digest() != last.digest {
            return Err(damaged("does not match its digest"));
        }
        for (space, records) in &this.0 {
            check(space, records).map_err(|error| {
                // The records are not in a store yet, so no store has failed.
                let why =
                    if let Error::Store(why) = error { why } else { error.to_string().into() };
                Error::Malformed(
                    format!("the file cannot be used, because in `{space}` {why}").into(),
                )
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
    if space == catalogue::SPACE {
        return Catalogue::from_records(records).map(drop);
    }
    match space.strip_prefix(notes::PREFIX) {
        Some(name) => check_name(name),
        None => check_name(space).and(Environment::from_records(space, records).map(drop)),
    }
}
