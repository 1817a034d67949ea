//! Reads stored JSON only if writing it back would lose nothing.
//!
//! serde ignores unknown fields, so a record from a newer ancor would lose them on the next write.
//! Comparing the record with the reserialized value finds such fields in every type, including
//! flattened and tagged types, where serde cannot report them.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it has the field `{0}`, which this ancor does not know")]
    UnknownField(String),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

pub(crate) fn from_slice<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T, ReadError> {
    let value = serde_json::from_slice(bytes)?;
    let mut rewritten = Vec::with_capacity(bytes.len());
    serde_json::to_writer(&mut rewritten, &value)?;
    // Nearly every record was written from this same type, so the slower comparison is rare.
    if rewritten == bytes {
        return Ok(value);
    }
    match lost_field(&serde_json::from_slice(bytes)?, &serde_json::from_slice(&rewritten)?) {
        Some(path) => Err(ReadError::UnknownField(path)),
        None => Ok(value),
    }
}

/// The first field of `stored` that `rewritten` lacks. A null field is the same as an absent one.
fn lost_field(stored: &Value, rewritten: &Value) -> Option<String> {
    match stored {
        Value::Object(fields) => fields.iter().find_map(|(key, value)| match rewritten.get(key) {
            Some(kept) => lost_field(value, kept).map(|path| format!("{key}.{path}")),
            None => (!value.is_null()).then(|| key.clone()),
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            lost_field(item, &rewritten[index]).map(|path| format!("{index}.{path}"))
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, Serialize, Deserialize)]
    struct Outer {
        #[serde(flatten)]
        inner: Inner,
        #[serde(default)]
        added_later: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        optional: Option<u32>,
    }

    #[derive(Debug, Serialize, Deserialize)]
    struct Inner {
        items: Vec<Item>,
    }

    #[derive(Debug, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Item {
        Data { value: Value },
        Empty,
    }

    fn unknown_field(text: &str) -> Option<String> {
        match from_slice::<Outer>(text.as_bytes()) {
            Ok(_) => None,
            Err(ReadError::UnknownField(path)) => Some(path),
            Err(error) => panic!("{error}"),
        }
    }

    #[test]
    fn an_unknown_field_is_named_at_any_depth() {
        for (text, path) in [
            (r#"{"items": [], "new": false}"#, "new"),
            (r#"{"items": [{"kind": "Empty"}, {"kind": "Empty", "new": {}}]}"#, "items.1.new"),
            (r#"{"items": [{"kind": "Data", "value": 1, "new": []}]}"#, "items.0.new"),
        ] {
            assert_eq!(unknown_field(text).as_deref(), Some(path));
        }
    }

    #[test]
    fn another_order_a_missing_default_a_null_and_free_form_data_are_accepted() {
        for text in [
            r#"{"added_later": 1, "items": []}"#,
            r#"{"items": [], "optional": null}"#,
            r#"{"items": [{"kind": "Data", "value": {"any": {"key": [1.10, null]}}}]}"#,
        ] {
            assert_eq!(unknown_field(text), None);
        }
    }
}
