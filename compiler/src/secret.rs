//! Markers that take the place of secrets in data, so that the model never holds a secret's value.
//! A marker is `{"$secret": REFERENCE}`, and only the conductor can look up the reference.

use std::collections::BTreeMap;
use std::convert::Infallible;

use serde_json::{Value, json};

pub const KEY: &str = "$secret";
/// The text that users see in place of a secret.
pub const PLACEHOLDER: &str = "[secret]";

pub fn marker(reference: &str) -> Value {
    json!({ KEY: reference })
}

pub fn reference(value: &Value) -> Option<&str> {
    value.as_object().filter(|it| it.len() == 1)?.get(KEY)?.as_str()
}

/// Returns the reference of every marker in `value`, at any depth.
pub fn references(value: &Value) -> Vec<&str> {
    match (reference(value), value) {
        (Some(found), _) => vec![found],
        (_, Value::Array(items)) => items.iter().flat_map(references).collect(),
        (_, Value::Object(entries)) => entries.values().flat_map(references).collect(),
        _ => Vec::new(),
    }
}

/// Replaces every marker with text. Returns the path to each, as object keys and array indexes.
pub fn replace<E>(
    value: &mut Value,
    text_of: &mut dyn FnMut(&str) -> Result<String, E>,
) -> Result<Vec<Vec<Value>>, E> {
    if let Some(found) = reference(value) {
        *value = text_of(found)?.into();
        return Ok(vec![Vec::new()]);
    }
    let mut paths = Vec::new();
    let mut enter = |step: &dyn Fn() -> Value, inner| {
        paths
            .extend(replace(inner, text_of)?.into_iter().map(|rest| [vec![step()], rest].concat()));
        Ok(())
    };
    match value {
        Value::Array(items) => {
            items.iter_mut().zip(0..).try_for_each(|(it, at): (_, u64)| enter(&|| at.into(), it))?
        }
        Value::Object(entries) => {
            entries.iter_mut().try_for_each(|(key, it)| enter(&|| key.as_str().into(), it))?
        }
        _ => {}
    }
    Ok(paths)
}

/// Makes each marker whose reference is a key of `references` refer to that key's value.
pub(crate) fn substitute(value: &mut Value, references: &BTreeMap<String, String>) {
    if let Some(other) = reference(value).and_then(|it| references.get(it)) {
        *value = marker(other);
    } else if let Value::Array(items) = value {
        items.iter_mut().for_each(|it| substitute(it, references));
    } else if let Value::Object(entries) = value {
        entries.values_mut().for_each(|it| substitute(it, references));
    }
}

/// Replaces every marker with [`PLACEHOLDER`], for display.
pub fn concealed(mut value: Value) -> Value {
    let Ok(_) = replace(&mut value, &mut |_| Ok::<_, Infallible>(PLACEHOLDER.into()));
    value
}

/// Whether an instance's data has secrets in plain text. The conductor then lists their paths.
pub fn are_revealed(data: &Value) -> bool {
    data["ancor"]["secret_paths"].is_array()
}

/// Returns a copy of `data` with every revealed secret changed, or `None` if none is revealed.
/// Rendering a template with both copies shows whether its output contains a secret.
pub(crate) fn altered(data: &Value) -> Option<Value> {
    let (paths, mut altered) = (data["ancor"]["secret_paths"].as_array()?, data.clone());
    for path in paths.iter().filter_map(Value::as_array) {
        if let Some(Value::String(text)) = value_at(&mut altered, path) {
            text.insert(0, '-');
        }
    }
    Some(altered)
}

/// Follows one of the paths that [`replace`] returns.
pub(crate) fn value_at<'a>(data: &'a mut Value, path: &[Value]) -> Option<&'a mut Value> {
    path.iter().try_fold(data, |within, step| match step.as_u64() {
        Some(position) => within.get_mut(position as usize),
        None => within.get_mut(step.as_str()?),
    })
}
