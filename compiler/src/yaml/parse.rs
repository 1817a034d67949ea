//! Parses text into a tree of [`Node`]s with serde-saphyr, and limits the size of the result.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

use super::{Node, Value};
use crate::diagnostic::{Diagnostic, Source, Span};

/// The maximum size of a file. For scale, a spec of 110,000 instances in 60,000 roles reaches about
/// half of this limit and half of `MAX_VALUES`.
pub const MAX_BYTES: usize = 32 << 20;
const MAX_VALUES: usize = 3_000_000;
pub(super) const MAX_TEXT_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 64;

/// Parses one YAML or JSON document.
pub fn parse(source: &Source) -> Result<Node, Box<Diagnostic>> {
    check_size(source.name(), source.text().len())?;
    let mut root = serde_saphyr::from_str_with_options(source.text(), options(source.text().len()))
        .map_err(|error| Box::new(syntax_error(source, &error)))?;
    restore_text(&mut root, source.text());
    Ok(root)
}

/// serde-saphyr rewrites an unquoted value that overflows a number, so that `512e0733` becomes the
/// text `.inf`. This function restores the original text from the source.
fn restore_text(node: &mut Node, source: &str) {
    match &mut node.value {
        Value::Text(text)
            if matches!(text.as_str(), ".inf" | "-.inf" | ".nan")
                || text.parse::<f64>().is_ok() =>
        {
            let is_unquoted = |c: char| c.is_ascii_alphanumeric() || "+-._".contains(c);
            let written = source.get(node.span.start..node.span.end).unwrap_or_default();
            if !written.is_empty() && written.chars().all(is_unquoted) {
                *text = written.into();
            }
        }
        Value::List(items) => items.iter_mut().for_each(|it| restore_text(it, source)),
        Value::Map(entries) => {
            let nodes = entries.iter_mut().flat_map(|(key, value)| [key, value]);
            nodes.for_each(|it| restore_text(it, source));
        }
        _ => {}
    }
}

pub(super) fn check_size(name: &str, bytes: usize) -> Result<(), Box<Diagnostic>> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let message = format!("this file is over {} MiB", MAX_BYTES >> 20);
    let help = "check that it is the right file, and put large content in a `files` folder";
    let error = Diagnostic::error(&Source::new(name, ""), "too-large", Span::default(), message);
    Err(Box::new(error.and_help(help)))
}

/// Without aliases, a file has fewer values than bytes. This limit leaves a margin for aliases, but
/// stops a small file from expanding without bound (a "billion laughs" attack).
fn max_values(bytes: usize) -> usize {
    (250_000 + 4 * bytes).min(MAX_VALUES)
}

fn options(bytes: usize) -> serde_saphyr::Options {
    let nodes = max_values(bytes);
    let mut budget = serde_saphyr::Budget::default();
    budget.max_nodes = nodes;
    budget.max_depth = MAX_DEPTH;
    budget.max_total_scalar_bytes = MAX_TEXT_BYTES;
    budget.max_events = 2 * nodes;
    budget.max_aliases = nodes;
    budget.max_anchors = nodes;
    budget.max_merge_keys = nodes;
    budget.enforce_alias_anchor_ratio = false;

    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = 2 * nodes;
    options.duplicate_keys = DuplicateKeyPolicy::PassThrough;
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    options.strict_booleans = true;
    options.leading_zero_numbers_as_strings = true;
    options.reject_unsupported_tags = true;
    options.with_snippet = false;
    options
}

fn syntax_error(source: &Source, error: &serde_saphyr::Error) -> Diagnostic {
    let text = source.text();
    // Errors count characters, while spans count bytes.
    let characters = error.location().map_or(0, |at| at.span().offset() as usize);
    let start = text.char_indices().nth(characters).map_or(text.len(), |(at, _)| at);
    let rendered = error.render_with_formatter(&UserMessageFormatter);
    let cause = rendered.lines().next().unwrap_or_default();
    let cause = cause.rsplit_once(" at line ").map_or(cause, |(cause, _)| cause);
    let span = Span { start, end: start };
    if let Some((message, help)) = exceeded_limit(error, cause, text.len()) {
        return Diagnostic::error(source, "too-large", span, message).and_help(help);
    }
    let line = text.lines().nth(source.position(start).0 - 1).unwrap_or_default();
    let mut indent = line.chars().take_while(|c| c.is_whitespace());
    let help = if indent.any(|c| c == '\t') {
        "this line is indented with a tab; YAML needs spaces"
    } else if text[..start].lines().rev().take(2).chain([line]).any(|it| it.contains('\u{a0}')) {
        "there is a no-break space here or just above; use a plain one"
    } else if cause.contains("multiple") {
        "a file holds one document; remove the `---` between them"
    } else if text[start..].starts_with('*') {
        "`*name` needs an earlier `&name`; if this is text, put it in quotes"
    } else {
        "check the indentation and brackets, and quote text that holds `: `"
    };
    let message = format!("this is not valid YAML: {cause}");
    Diagnostic::error(source, "syntax", span, message).and_help(help)
}

/// If the error means that the file exceeds a limit, returns the message and the help to show.
fn exceeded_limit(
    error: &serde_saphyr::Error,
    cause: &str,
    bytes: usize,
) -> Option<(String, &'static str)> {
    let help = "repeat less with aliases, and put large content in a `files` folder";
    let too_deep =
        || (format!("this file is nested over {MAX_DEPTH} levels deep"), "use fewer levels");
    Some(match error.budget_breach() {
        // The scanner has a limit of its own for brackets.
        None => return cause.contains("recursion limit").then(too_deep),
        Some(BudgetBreach::Depth { .. }) => too_deep(),
        Some(BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. }) => (
            format!("with its aliases, this file has over {} MiB of text", MAX_TEXT_BYTES >> 20),
            help,
        ),
        Some(BudgetBreach::RecordedAnchorEvents { .. }) => {
            ("the anchors of this file hold too many values".into(), help)
        }
        Some(_) => {
            (format!("with its aliases, this file has over {} values", max_values(bytes)), help)
        }
    })
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::<Value>::deserialize(deserializer)?;
        let start = defined.span().byte_offset().unwrap_or(0) as usize;
        let end = start + defined.span().byte_len().unwrap_or(0) as usize;
        Ok(Node { span: Span { start, end }, value })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a number, a boolean, a list or a mapping")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Number(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Number(value.into()))
    }

    /// An integer this long, such as an account id, stays text because JSON readers would round it.
    fn visit_u128<E>(self, value: u128) -> Result<Value, E> {
        Ok(Value::Text(value.to_string()))
    }

    fn visit_i128<E>(self, value: i128) -> Result<Value, E> {
        Ok(Value::Text(value.to_string()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        let number = serde_json::Number::from_f64(value);
        number.map(Value::Number).ok_or_else(|| E::custom("a number must be finite"))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(Value::Text(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = seq.next_element()? {
            items.push(item);
        }
        items.shrink_to_fit();
        Ok(Value::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = map.next_entry()? {
            entries.push(entry);
        }
        entries.shrink_to_fit();
        Ok(Value::Map(entries))
    }
}
