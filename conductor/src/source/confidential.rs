//! Reads files that may contain secrets. Errors give a position in the file, but quote no value.

use std::cmp::Reverse;

use ancor_compiler::diagnostic::{Diagnostic, Source};
use ancor_compiler::yaml::{self, Reader};
use serde_json::Value;

use super::ParameterValues;
use crate::{Error, Result};

/// Reads a YAML or JSON mapping of parameters to values. A key with no value unsets.
pub fn parse_parameter_values(name: &str, bytes: &[u8]) -> Result<ParameterValues> {
    let source = yaml::decode(name, bytes).map_err(Error::from);
    source.and_then(|it| parameter_values_in(&it)).map_err(without_values)
}

/// Decodes the content of a text file. The error quotes none of it.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    yaml::decode("", bytes).map(|it| it.text().into()).map_err(|it| it.message)
}

fn parameter_values_in(source: &Source) -> Result<ParameterValues> {
    let document = yaml::parse(source)?;
    let (mut reader, mut assignments) = (Reader::new(source), ParameterValues::new());
    let root = Reader::root("the file of values", &document);
    for entry in reader.entries(&root).unwrap_or_default() {
        // Inside braces, a comma in an unquoted value turns the rest of the value into a key.
        let after_colon = source.text()[entry.key_span.end..].trim_start().strip_prefix(':');
        // YAML reads `&word` as an anchor and `#word` as a comment, which leaves no value.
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

pub(crate) fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
}

/// Blanks each source line except for its key, and replaces each message with a generic one.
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

/// Hides credentials and URLs in an error about ancor.yaml.
pub(crate) fn without_credentials(error: Error) -> Error {
    let Error::Invalid(all) = &error else { return error };
    let lines = all.iter().take(1).flat_map(|it| it.source.text().lines());
    let mut values: Vec<String> = lines.flat_map(credentials_in).map(String::from).collect();
    values.sort_by_key(|it| Reverse(it.len()));
    let hide = |text: &str| {
        values.iter().fold(text.to_owned(), |text, it| text.replace(it, &"*".repeat(it.len())))
    };
    let hide = |text: &str| without_urls(&hide(text));
    edit_errors(error, hide, |found| found.message = hide(&found.message))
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
        // `without_urls` hides URLs. A very short value would also match unrelated text.
        let is_credential = ENDINGS.iter().any(|it| key.to_lowercase().ends_with(it));
        Some(value).filter(|it| is_credential && it.len() > 3 && !it.contains("://"))
    })
}

/// Hides each URL after its scheme. A store's URL may hold a password, and a webhook's is a secret.
fn without_urls(text: &str) -> String {
    let mut parts = text.split("://");
    let mut hidden = String::from(parts.next().unwrap_or_default());
    for part in parts {
        let end = part.find(char::is_whitespace).unwrap_or(part.len());
        hidden.extend(["://", &"*".repeat(end), &part[end..]]);
    }
    hidden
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
