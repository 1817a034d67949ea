//! Encodes and decodes the records in the store.

use ancor_compiler::bundle::Bundle;
use ancor_compiler::name::Digest;
use ancor_sites::files;
use ancor_store::{Record, Store, Write};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::StateError;
use super::lossless::{self, ReadError};
use crate::{Error, Result};

pub const FILES: &str = "files";

pub async fn load_files(store: &dyn Store, space: &str, digest: &Digest) -> Result<Bundle> {
    let bytes = store.get(space, FILES, digest.as_str()).await?;
    let bundle = bytes.and_then(|bytes| files::from_tar(&bytes).ok());
    let intact = bundle.filter(|bundle| bundle.digest() == *digest);
    Ok(intact.ok_or_else(|| StateError::MissingFiles { digest: digest.clone() })?)
}

pub fn put_files(digest: &Digest, bundle: &Bundle) -> Result<Write> {
    let value = files::to_tar(bundle).map_err(|error| Error::Store(error.into()))?;
    Ok(Write::Put(Record { kind: FILES.into(), key: digest.to_string(), value }))
}

/// Writes a value as JSON, or deletes the record if there is none.
pub fn put(kind: &'static str, key: String, value: Option<&impl Serialize>) -> Result<Write> {
    let Some(value) = value else { return Ok(Write::Delete { kind, key }) };
    let value = serde_json::to_vec(value).map_err(|error| Error::Store(error.into()))?;
    Ok(Write::Put(Record { kind: kind.into(), key, value }))
}

/// Writes the record of a kind that has only one.
pub fn put_only(kind: &'static str, value: &impl Serialize) -> Result<Write> {
    put(kind, String::new(), Some(value))
}

pub async fn get<T: Serialize + DeserializeOwned>(
    store: &dyn Store,
    space: &str,
    kind: &str,
    key: &str,
) -> Result<Option<T>> {
    let value = store.get(space, kind, key).await?;
    value.map(|value| decode(&Record { kind: kind.into(), key: key.into(), value })).transpose()
}

/// Refuses a record that has a field which `T` lacks, since writing it back would erase that field.
pub fn decode<T: Serialize + DeserializeOwned>(record: &Record) -> Result<T> {
    lossless::from_slice(&record.value).map_err(|cause| {
        let name = format!("{} {}", record.kind, record.key).trim_end().into();
        Error::from(match cause {
            ReadError::UnknownField(_) => StateError::NewerRecord { name, cause },
            // The JSON is valid but has another shape, such as an unknown variant of an enum.
            ReadError::Json(cause) if cause.is_data() => {
                StateError::UnexpectedRecord { name, cause }
            }
            ReadError::Json(cause) => StateError::DamagedRecord { name, cause },
        })
    })
}
