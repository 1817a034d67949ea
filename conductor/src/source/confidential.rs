//! Reading files that may hold a secret. An error in one gives its place, and quotes no value.

use std::cmp::Reverse;
use std::path::Path;

use ancor_compiler::diagnostic::{Diagnostic, Source};
use ancor_compiler::yaml::{self, Reader};
use serde_json::Value;

use super::{Assignments, read_source};
use crate::{Error, Result};

/// Reads a YAML or JSON mapping of parameters to values. A key with no value unsets.
pub fn read_assignments(path: &Path) -> Result<Assignments> {
    read_source(path).and_then(|it| assignments_in(&it)).map_err(without_values)
}

/// Reads the whole text of a file. The error does not name the file, since a secret is sometimes given
/// in place of its path.
pub fn read_text(path: &Path) -> Result<String, String> {
    match read_source(path) {
        Ok(source) => Ok(source.text().into()),
        Err(Error::Invalid(found)) => Err(found.into_iter().map(|it| it.message).collect()),
        Err(Error::Io { cause, .. }) => Err(cause.to_string()),
        Err(other) => Err(other.to_string()),
    }
}

fn assignments_in(source: &Source) -> Result<Assignments> {
    let document = yaml::parse(source)?;
    let (mut reader, mut assignments) = (Reader::new(source), Assignments::new());
    let root = Reader::root("the file of values", &document);
    for entry in reader.entries(&root).unwrap_or_default() {
        // Between braces, a comma in a value without quotes makes a key of the rest of it.
        let after_colon = source.text()[entry.key_span.end..].trim_start().strip_prefix(':');
        // YAML takes `&word` for an anchor and `#word` for a comment, and is then left with no value.
        let is_value_lost = matches!(entry.node.value, yaml::Value::Null)
            && after_colon.map(|it| it.trim_start_matches(' ').as_bytes()).is_some_and(
                |it| matches!(it, [b'&' | b'#' | b'!', next, ..] if !next.is_ascii_whitespace()),
            );
        if after_colon.is_none() || is_value_lost || !is_name(entry.key) {
            reader.error("unknown-key", entry.key_span, String::new());
        }
        let items = reader.items(&entry);
        let mut texts = items.iter().filter_map(|item| reader.text(item)).map(Value::from);
        let is_list = matches!(entry.node.value, yaml::Value::List(_));
        let value = if is_list { texts.collect() } else { texts.next().unwrap_or_default() };
        assignments.insert(entry.key.into(), value);
    }
    if reader.has_errors() { Err(Error::Invalid(reader.finish())) } else { Ok(assignments) }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
}

/// Keeps of each line only the key that it starts with, and of each message only its kind.
fn without_values(error: Error) -> Error {
    let hide_line = |line: &str| {
        let key = line.split_once(": ").map(|it| it.0).filter(|it| is_name(it));
        let shown = key.map_or(0, |it| it.len() + 1);
        format!("{}{}", &line[..shown], " ".repeat(line.len() - shown))
    };
    edit_errors(error, hide_line, |found| {
        let (message, help) = match found.code {
            "too-large" | "encoding" => return,
            "duplicate-key" => ("this parameter appears twice", "keep one of the two"),
            "syntax" => {
                ("this is not valid YAML", "put the value in quotes, and indent with spaces")
            }
            _ => (
                "this is not a parameter's name with text or a list as its value",
                "write lines like `name: 'value'`, with the value in quotes",
            ),
        };
        found.message = format!("{message} (values are not shown, since one may be a secret)");
        found.with_help(help);
    })
}

/// For an error in ancor.yaml.
pub(crate) fn without_credentials(error: Error) -> Error {
    let Error::Invalid(all) = &error else { return error };
    let lines = all.iter().take(1).flat_map(|it| it.source.text().lines());
    let mut values: Vec<String> = lines.flat_map(credentials_in).map(String::from).collect();
    values.sort_by_key(|it| Reverse(it.len()));
    let hide = |text: &str| {
        values.iter().fold(text.to_owned(), |text, it| text.replace(it, &"*".repeat(it.len())))
    };
    without_urls(edit_errors(error, hide, |found| found.message = hide(&found.message)))
}

/// The values on a line whose keys suggest a credential, whether or not ancor.yaml has such a key.
fn credentials_in(line: &str) -> impl Iterator<Item = &str> {
    const ENDINGS: [&str; 8] =
        ["password", "pass", "secret", "secrets", "token", "key", "store", "webhook"];
    line.match_indices(':').filter_map(|(at, _)| {
        let (key, rest) = (line[..at].trim_end_matches(['"', '\'']), line[at + 1..].trim());
        let value = match rest.chars().next()? {
            '{' | '[' | '#' => return None,
            quote @ ('"' | '\'') => rest[1..].split(quote).next()?,
            _ if key.contains('{') => rest.split([',', '}']).next()?.trim(),
            _ => rest,
        };
        // A URL keeps its scheme, and a very short value would be found in the rest of the message too.
        let is_credential = ENDINGS.iter().any(|it| key.to_lowercase().ends_with(it));
        Some(value).filter(|it| is_credential && it.len() > 3 && !it.contains("://"))
    })
}

/// Hides all of each URL but its scheme. A store's URL can have a password, and a webhook's is often one.
fn without_urls(error: Error) -> Error {
    fn hide(text: &str) -> String {
        let mut parts = text.split("://");
        let mut hidden = String::from(parts.next().unwrap_or_default());
        for part in parts {
            let end = part.find(char::is_whitespace).unwrap_or(part.len());
            hidden.extend(["://", &"*".repeat(end), &part[end..]]);
        }
        hidden
    }
    edit_errors(error, hide, |found| found.message = hide(&found.message))
}

/// `hide_line` must keep the length of a line, so that every span keeps its place.
fn edit_errors(
    error: Error,
    hide_line: impl Fn(&str) -> String,
    edit: impl Fn(&mut Diagnostic),
) -> Error {
    let Error::Invalid(mut all) = error else { return error };
    let Some(source) = all.first().map(|it| &it.source) else { return Error::Invalid(all) };
    let lines: Vec<_> = source.text().split('\n').map(hide_line).collect();
    let hidden = Source::new(source.name(), lines.join("\n"));
    for found in &mut all {
        found.source = hidden.clone();
        edit(found);
    }
    Error::Invalid(all)
}
