//! Writes YAML for people to read and edit: in a chosen order, with comments and short lines.

use std::fmt::{Display, Write};

use super::pattern;

const WIDTH: usize = 110;

// YAML reads anything else as a number, a boolean, a null or punctuation.
pattern!(PLAIN, r"^(--?[A-Za-z]|[A-Za-z_/])([\w./@=-]|:[\w/])*$");
pattern!(KEYWORD, r"(?i)^(true|false|null|yes|no|on|off|y|n)$");

#[derive(Clone)]
pub(super) struct Node {
    value: Value,
    comments_above: Vec<String>,
    comment_beside: Option<&'static str>,
}

#[derive(Clone)]
enum Value {
    /// The node is left out, together with its key.
    Absent,
    Inline(String),
    List(Vec<String>),
    Map(Vec<(String, Node)>),
}

impl Node {
    pub const ABSENT: Self = Self::new(Value::Absent);

    const fn new(value: Value) -> Self {
        Self { value, comments_above: Vec::new(), comment_beside: None }
    }

    /// A number, a boolean or a size, which needs no quotes.
    pub fn raw(value: impl Display) -> Self {
        Self::new(Value::Inline(value.to_string()))
    }

    pub fn text(text: impl AsRef<str>) -> Self {
        Self::raw(scalar(text.as_ref()))
    }

    pub fn quoted(text: &str) -> Self {
        Self::raw(in_quotes(text))
    }

    pub fn texts(items: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self::new(Value::List(items.into_iter().map(|it| scalar(it.as_ref())).collect()))
    }

    /// A mapping with one line for each key. It is absent if it is empty.
    pub fn map<K: AsRef<str>>(entries: impl IntoIterator<Item = (K, Node)>) -> Self {
        let present = entries.into_iter().filter(|it| !it.1.is_absent());
        let entries: Vec<_> = present.map(|(key, it)| (scalar(key.as_ref()), it)).collect();
        if entries.is_empty() { Self::ABSENT } else { Self::new(Value::Map(entries)) }
    }

    /// Like [`Self::map`], on one line.
    pub fn inline<const N: usize>(entries: [(&str, Node); N]) -> Self {
        let map = Self::map(entries);
        if map.is_absent() { map } else { Self::raw(map.on_one_line()) }
    }

    pub fn below(self, comments: impl Iterator<Item = String>) -> Self {
        Self { comments_above: comments.collect(), ..self }
    }

    pub fn beside(self, comment: &'static str) -> Self {
        Self { comment_beside: Some(comment), ..self }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.value, Value::Absent)
    }

    pub fn to_document(&self) -> String {
        let mut text = String::new();
        self.write_entries(0, &mut text);
        text
    }

    fn on_one_line(&self) -> String {
        match &self.value {
            Value::Absent => String::new(),
            Value::Inline(text) => text.clone(),
            Value::List(items) => format!("[{}]", items.join(", ")),
            Value::Map(entries) => {
                let entries =
                    entries.iter().map(|(key, it)| format!("{key}: {}", it.on_one_line()));
                format!("{{ {} }}", Vec::from_iter(entries).join(", "))
            }
        }
    }

    fn write_entries(&self, depth: usize, text: &mut String) {
        let (Value::Map(entries), indent) = (&self.value, "  ".repeat(depth)) else { return };
        for (nth, (key, node)) in entries.iter().enumerate() {
            let is_section = depth < 2 && matches!(node.value, Value::Map(_));
            text.extend((is_section && nth > 0).then_some('\n'));
            for line in node.comments_above.iter().flat_map(|it| wrapped(it, WIDTH - indent.len()))
            {
                let _ = writeln!(text, "{indent}# {line}");
            }
            let comment = node.comment_beside.map(|it| format!("  # {it}")).unwrap_or_default();
            match (&node.value, format!("{indent}{key}: {}", node.on_one_line())) {
                (Value::Map(_), _) => {
                    let _ = writeln!(text, "{indent}{key}:");
                    node.write_entries(depth + 1, text);
                }
                (Value::List(items), line) if line.len() > WIDTH && !items.is_empty() => {
                    let _ = writeln!(text, "{indent}{key}:");
                    text.extend(items.iter().map(|it| format!("{indent}  - {it}\n")));
                }
                (_, line) => _ = writeln!(text, "{line}{comment}"),
            }
        }
    }
}

impl From<Option<Node>> for Node {
    fn from(node: Option<Node>) -> Self {
        node.unwrap_or(Self::ABSENT)
    }
}

fn scalar(text: &str) -> String {
    if PLAIN.is_match(text) && !KEYWORD.is_match(text) { text.into() } else { in_quotes(text) }
}

fn in_quotes(text: &str) -> String {
    let escaped = text.chars().map(|it| match it {
        '"' | '\\' => format!("\\{it}"),
        '\n' => "\\n".into(),
        _ if is_invisible(it) => format!("\\u{:04x}", u32::from(it)),
        _ => it.into(),
    });
    format!("\"{}\"", String::from_iter(escaped))
}

fn is_invisible(it: char) -> bool {
    it.is_control() || matches!(it, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

/// Splits a comment into lines. A line break in it must not end the comment.
fn wrapped(comment: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in comment.split(|it| it == ' ' || is_invisible(it)) {
        match lines.last_mut().filter(|it| it.len() + word.len() < width) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(format!("{}{word}", if lines.is_empty() { "" } else { "  " })),
        }
    }
    lines
}
