//! Parses YAML into a tree with source spans, and reads typed values from that tree.
//!
//! Specs, the defaults of Puppet classes and `ancor.yaml` are all read by this module, so they
//! accept the same encodings and report errors in the same way.

pub mod duration;
mod encoding;
pub mod number;
mod parse;
mod reader;

pub use encoding::decode;
pub use parse::{MAX_BYTES, parse};
pub use reader::{Fields, Reader};

use crate::diagnostic::Span;

/// A YAML value with aliases and merge keys expanded. Duplicate keys are kept.
#[derive(Clone, Debug)]
pub struct Node {
    /// The span of an alias points to the value at its anchor.
    pub span: Span,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Bool(bool),
    Number(serde_json::Number),
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
    /// A parameter's value and its text. Unlike a literal, it is never coerced to another type.
    Parameter(serde_json::Value, String),
}

/// The value of each `{ param: NAME }`, or `None` if the value is not known yet.
pub type Parameters = std::collections::BTreeMap<String, Option<Node>>;

/// One key of a mapping and its value.
#[derive(Clone, Debug)]
pub struct Entry<'a> {
    pub key: &'a str,
    pub key_span: Span,
    pub node: &'a Node,
}

/// Also accepts YAML 1.1's `yes`, `no`, `on` and `off`, because the original ANCOR did.
pub(crate) fn boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

impl Node {
    /// Estimates how many bytes a copy of a parameter's value takes.
    fn size(&self) -> usize {
        size_of::<serde_json::Value>()
            + match &self.value {
                Value::Text(text) | Value::Parameter(_, text) => text.len(),
                Value::List(items) => items.iter().map(Node::size).sum(),
                _ => 0,
            }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn is_list(&self) -> bool {
        matches!(self.value, Value::List(_))
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    /// Returns `NAME` if this node is `{ param: NAME }`.
    pub fn parameter(&self) -> Option<&str> {
        let Value::Map(pairs) = &self.value else { return None };
        let [(key, name)] = pairs.as_slice() else { return None };
        match (&key.value, &name.value) {
            (Value::Text(key), Value::Text(name)) if key == "param" => Some(name),
            _ => None,
        }
    }

    fn describe(&self) -> &'static str {
        match &self.value {
            Value::Parameter(value, _) if value.is_string() => "a string parameter",
            Value::Parameter(value, _) if value.is_boolean() => "a boolean parameter",
            Value::Parameter(..) => "an integer parameter",
            Value::Null => "nothing",
            Value::Bool(_) => "a boolean",
            Value::Number(_) => "a number",
            Value::Text(_) => "text",
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
        }
    }
}

impl Entry<'_> {
    /// The span for an error about this value. Only a literal scalar has usable text of its own, so
    /// errors about other values point to the key.
    pub fn span(&self) -> Span {
        match self.node.value {
            Value::Null | Value::Map(_) | Value::List(_) | Value::Parameter(..) => self.key_span,
            _ => self.node.span,
        }
    }
}
