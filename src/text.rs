//! Formatting values as text, for the command line and the dashboard.

use std::fmt::Display;

use serde::Serialize;

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Joins items with commas. An empty list becomes a dash.
pub fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    or_dash(Some(items.join(", ")).filter(|text| !text.is_empty()))
}

/// Returns the string that an enum's variant has in JSON.
pub fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}

/// Formats a time to the second.
pub fn time(at: jiff::Timestamp) -> String {
    format!("{at:.0}")
}

pub fn age(since: jiff::Timestamp) -> String {
    let seconds = jiff::Timestamp::now().duration_since(since).as_secs().max(0);
    ancor_compiler::yaml::duration::text(std::time::Duration::from_secs(seconds as u64))
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
