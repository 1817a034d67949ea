//! Reads a spec's `parameters`, and validates the values that are given for them.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::is_plain_name;
use crate::diagnostic::{Source, Span, suggest};
use crate::requirement::Data;
use crate::secret;
use crate::yaml::{self, Entry, Fields, Node, Parameters, Reader, Value};

/// Values for a spec's parameters.
#[derive(Clone, Debug, Default)]
pub struct Values {
    /// Values saved from an earlier spec. Those that this spec does not declare are dropped.
    pub kept: Data,
    /// New values, which override `kept`. Text is parsed as the declared type, and null unsets.
    pub given: BTreeMap<String, Json>,
    /// Whether a parameter may be left with no value, as when a spec is only checked.
    pub allow_missing: bool,
}

const KEYS: &[&str] =
    &["type", "default", "description", "min", "max", "choices", "pattern", "secret"];

/// The values that were given, without defaults. `unsealed` has the plain text of new secrets.
#[derive(Default)]
pub(super) struct Given {
    pub values: Data,
    pub unsealed: Data,
}

/// A parameter that a spec declares, with the details that a form needs to ask for its value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Parameter {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ParameterKind,
    pub description: Option<String>,
    pub default: Option<Json>,
    pub min: Option<i64>,
    pub max: Option<i64>,
    pub choices: Vec<Json>,
    pub pattern: Option<String>,
    pub secret: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ParameterKind {
    Integer,
    String,
    Boolean,
    List,
}

const KINDS: [(&str, ParameterKind); 4] = [
    ("integer", ParameterKind::Integer),
    ("string", ParameterKind::String),
    ("boolean", ParameterKind::Boolean),
    ("list", ParameterKind::List),
];

struct Declaration<'a> {
    kind: ParameterKind,
    min: Option<i64>,
    max: Option<i64>,
    choices: Vec<Json>,
    pattern: Option<(&'a str, Regex)>,
}

/// Lists the validly declared parameters in the spec's order, each with the span of its name.
pub fn parameters(source: &Source) -> Vec<(Parameter, Span)> {
    let Ok(document) = yaml::parse(source) else { return Vec::new() };
    let mut reader = Reader::new(source);
    let top = reader.entries(&Reader::root("spec", &document)).unwrap_or_default();
    let declared = top.iter().find(|it| it.key == "parameters").and_then(|it| reader.entries(it));
    let mut found = Vec::new();
    for entry in declared.unwrap_or_default() {
        let fields = reader.fields(&entry, "a parameter", KEYS);
        let Some(it) = Declaration::read(&mut reader, &entry, &fields) else { continue };
        let default =
            fields.get("default").and_then(|value| read_literal(&mut reader, value, it.kind));
        let parameter = Parameter {
            name: entry.key.into(),
            kind: it.kind,
            description: reader.string(&fields, "description"),
            default: default.and_then(|value| it.validate(&value).ok()),
            min: it.min,
            max: it.max,
            pattern: it.pattern.map(|it| it.0.into()),
            choices: it.choices,
            secret: is_secret(&mut reader, &fields, it.kind),
        };
        found.push((parameter, entry.key_span));
    }
    found
}

/// Lists the parameters that a role uses outside `data`, which can change the system's structure.
pub fn structural_parameters(source: &Source) -> BTreeSet<String> {
    fn collect<'a>(node: &'a Node, path: &mut Vec<&'a str>, found: &mut BTreeSet<String>) {
        let is_data = matches!(path[..], [_, _, "data"] | [_, _, "implementations", _, "data"]);
        match &node.value {
            _ if is_data || path.first().is_some_and(|it| *it != "roles") => {}
            _ if node.parameter().is_some() => found.extend(node.parameter().map(String::from)),
            Value::List(items) => items.iter().for_each(|it| collect(it, path, found)),
            Value::Map(entries) => {
                for (key, value) in entries {
                    path.push(if let Value::Text(key) = &key.value { key } else { "" });
                    collect(value, path, found);
                    path.pop();
                }
            }
            _ => {}
        }
    }
    let mut found = BTreeSet::new();
    yaml::parse(source).iter().for_each(|it| collect(it, &mut Vec::new(), &mut found));
    found
}

/// Reads the declarations, and determines the value of each parameter.
pub(super) fn read_all<'a>(
    reader: &mut Reader<'a>,
    root: &Entry<'a>,
    declared: Option<&Entry<'a>>,
    values: &Values,
) -> (Parameters, Given) {
    let (mut parameters, mut set) = (Parameters::new(), Given::default());
    for entry in declared.and_then(|it| reader.entries(it)).unwrap_or_default() {
        let value = read(reader, &entry, values, &mut set);
        parameters.insert(entry.key.into(), value.as_ref().map(node));
    }
    let is_unknown = |it: &(&String, &Json)| {
        let unsets_kept_value = it.1.is_null() && values.kept.contains_key(it.0);
        !parameters.contains_key(it.0) && !unsets_kept_value
    };
    for (name, _) in values.given.iter().filter(is_unknown) {
        let message = format!("`{name}` is given a value, but this spec has no such parameter");
        reader
            .error("unknown-parameter", declared.unwrap_or(root).key_span, message)
            .with_help(suggest(name, parameters.keys().map(String::as_str)));
    }
    (parameters, set)
}

fn read<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    values: &Values,
    set: &mut Given,
) -> Option<Json> {
    let (name, span) = (entry.key, entry.key_span);
    if !is_plain_name(name) {
        reader
            .error("bad-name", span, format!("`{name}` cannot be a parameter's name"))
            .with_help("use ASCII letters, digits, `_` and `-`, starting with a letter or digit");
    }
    let fields = reader.fields(entry, "a parameter", KEYS);
    reader.string(&fields, "description");
    let declaration = Declaration::read(reader, entry, &fields)?;
    let is_secret = is_secret(reader, &fields, declaration.kind);
    let validate = |reader: &mut Reader, value: &Json, span, origin: &str, help: &str| {
        let report = |why| {
            let shown = if is_secret || secret::reference(value).is_some() {
                secret::PLACEHOLDER.into()
            } else {
                value.to_string()
            };
            let message = format!("{origin} of `{name}` is {shown}, but must be {why}");
            reader.error("bad-parameter", span, message).with_help(help);
        };
        declaration.validate(value).map_err(report).ok()
    };

    let default = fields.get("default").map(|default| {
        let value = read_literal(reader, default, declaration.kind)?;
        let help = "change the default or the declaration";
        validate(reader, &value, default.span(), "the default", help)
    });
    let how_to_set = match is_secret {
        true => {
            format!("give it a value with `--set-env {name}=VARIABLE` or `--set-file {name}=FILE`")
        }
        false => format!("give it a value with `--set {name}=VALUE`"),
    };
    let value = match (values.given.get(name), values.kept.get(name)) {
        (Some(Json::String(text)), _) if is_secret && text.trim().is_empty() => {
            reader.error("bad-parameter", span, format!("the secret `{name}` is blank")).with_help(
                "check that its variable or file has a value, and that a CI job can read it",
            );
            None
        }
        (Some(given), _) if !given.is_null() => {
            validate(reader, given, span, "the value", &how_to_set)
        }
        (None, Some(kept)) if is_secret && secret::reference(kept).is_some() => {
            set.values.insert(name.into(), kept.clone());
            return Some(kept.clone());
        }
        (None, Some(kept)) => {
            let help = format!("{how_to_set}, or `--unset {name}`");
            validate(reader, kept, span, "the kept value", &help)
        }
        _ => {
            if default.is_none() && !values.allow_missing {
                let or_default = if is_secret { "" } else { ", or add a `default`" };
                reader
                    .error("missing-parameter", span, format!("`{name}` has no value"))
                    .with_help(how_to_set + or_default);
            }
            return if is_secret { Some(secret::marker("")) } else { default.flatten() };
        }
    }?;
    let value = match is_secret {
        true => {
            set.unsealed.insert(name.into(), value);
            secret::marker("")
        }
        false => value,
    };
    set.values.insert(name.into(), value.clone());
    Some(value)
}

fn is_secret<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>, kind: ParameterKind) -> bool {
    let Some(entry) = fields.get("secret").filter(|it| reader.boolean(it) == Some(true)) else {
        return false;
    };
    if kind != ParameterKind::String {
        reader
            .error("bad-parameter", entry.key_span, "only text can be secret".into())
            .with_help("use `type: string`");
    }
    for plaintext in ["default", "choices"].iter().filter_map(|key| fields.get(key)) {
        let message = format!("a secret parameter cannot have `{}`", plaintext.key);
        reader
            .error("bad-parameter", plaintext.key_span, message)
            .with_help("a spec is stored unencrypted, so remove this key");
    }
    true
}

/// Reads a value from the spec as text, exactly as it is written, so that `1.10` stays `1.10`.
fn read_literal<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    kind: ParameterKind,
) -> Option<Json> {
    if kind != ParameterKind::List {
        return reader.text(entry).map(Json::from);
    }
    reader.items(entry).iter().map(|item| reader.text(item).map(Json::from)).collect()
}

impl<'a> Declaration<'a> {
    fn read(reader: &mut Reader<'a>, entry: &Entry<'a>, fields: &Fields<'a>) -> Option<Self> {
        let kind = reader.required(entry, fields, "type", "string")?;
        let kind = reader.word(kind, "unknown-type", &KINDS)?;
        let mut this = Self { kind, min: None, max: None, choices: Vec::new(), pattern: None };
        let report = |reader: &mut Reader, span, message: String, help: &str| {
            reader.error("bad-parameter", span, message).with_help(help);
        };
        for field in ["min", "max", "pattern", "choices"].iter().filter_map(|key| fields.get(key)) {
            let (key, span) = (field.key, field.span());
            match (key, kind) {
                ("min" | "max", ParameterKind::Integer) => {
                    let Ok(bound) = reader.text(field)?.trim().parse() else {
                        let message = format!("`{key}` is not a whole number");
                        report(reader, span, message, "write it like 10");
                        continue;
                    };
                    *(if key == "min" { &mut this.min } else { &mut this.max }) = Some(bound);
                }
                ("pattern", ParameterKind::String | ParameterKind::List) => {
                    let pattern = reader.text(field)?;
                    // The pattern is compiled alone first, so that a stray `)` cannot close the
                    // group that anchors it.
                    match Regex::new(pattern).and(Regex::new(&format!(r"\A(?:{pattern})\z"))) {
                        Ok(anchored) => this.pattern = Some((pattern, anchored)),
                        Err(error) => {
                            let message = format!("`pattern` is not a regular expression: {error}");
                            report(reader, span, message, "write it like `[a-z]+`, in quotes");
                        }
                    }
                }
                (
                    "choices",
                    ParameterKind::Integer | ParameterKind::String | ParameterKind::List,
                ) => {
                    let mut choices = Vec::new();
                    for item in reader.items(field) {
                        let text = reader.text(&item)?;
                        match this.validate_item(&text.into()) {
                            Ok(choice) => choices.push(choice),
                            Err(why) => {
                                let message = format!("the choice `{text}` must be {why}");
                                report(reader, item.span(), message, "remove it");
                            }
                        }
                    }
                    this.choices = choices;
                }
                _ => {
                    let message = format!("a parameter of this type cannot have `{key}`");
                    let help = "`min` and `max` are for integers, and `pattern` is for text";
                    report(reader, field.key_span, message, help);
                }
            }
        }
        if let (Some(min), Some(max)) = (this.min, this.max)
            && min > max
        {
            let message = format!("`min` is {min}, above `max`");
            report(reader, entry.key_span, message, "lower `min` or raise `max`");
            return None;
        }
        Some(this)
    }

    /// Converts a value to the declared type. The error is a phrase to follow "must be".
    fn validate(&self, value: &Json) -> Result<Json, String> {
        let items = match (self.kind, value) {
            (ParameterKind::List, Json::Array(items)) => items.clone(),
            (ParameterKind::List, Json::String(text)) => split_list(text),
            _ if self.kind != ParameterKind::List => return self.validate_item(value),
            _ => vec![value.clone()],
        };
        let validate =
            |item| self.validate_item(item).map_err(|why| format!("{why} in every item"));
        items.iter().map(validate).collect()
    }

    fn validate_item(&self, value: &Json) -> Result<Json, String> {
        let text = text_of(value);
        let value = match self.kind {
            ParameterKind::Integer => {
                let number: i64 = text.trim().parse().map_err(|_| "a whole number")?;
                match (self.min, self.max) {
                    (Some(min), _) if number < min => return Err(format!("at least {min}")),
                    (_, Some(max)) if number > max => return Err(format!("at most {max}")),
                    _ => number.into(),
                }
            }
            ParameterKind::Boolean => yaml::boolean(text.trim()).ok_or("`true` or `false`")?.into(),
            _ if value.is_array() || value.is_object() || value.is_null() => {
                return Err("text".into());
            }
            // The JSON parser has already turned 1.10 into 1.1, so the original text is lost.
            _ if value.is_f64() => return Err("text in quotes".into()),
            ParameterKind::String | ParameterKind::List => match &self.pattern {
                Some((pattern, anchored)) if !anchored.is_match(&text) => {
                    return Err(format!("a match for `{pattern}`"));
                }
                _ => Json::from(text),
            },
        };
        if !self.choices.is_empty() && !self.choices.contains(&value) {
            let choices: Vec<_> = self.choices.iter().map(Json::to_string).collect();
            return Err(format!("one of {}", choices.join(", ")));
        }
        Ok(value)
    }
}

/// Parses a JSON array, or else items separated by commas or newlines, with optional brackets.
fn split_list(text: &str) -> Vec<Json> {
    // A number keeps its spelling, so that 1.10 stays 1.10.
    let item = |raw: &RawValue| match serde_json::from_str(raw.get()) {
        Ok(Json::Number(_)) | Err(_) => raw.get().into(),
        Ok(other) => other,
    };
    let array = serde_json::from_str::<Vec<&RawValue>>(text);
    array.map(|items| items.into_iter().map(item).collect()).unwrap_or_else(|_| {
        let in_brackets = text.trim().strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let items = in_brackets.unwrap_or(text).split([',', '\n']).map(str::trim);
        items.filter(|item| !item.is_empty()).map(Json::from).collect()
    })
}

fn text_of(value: &Json) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn node(value: &Json) -> Node {
    let value = match value {
        Json::Array(items) => Value::List(items.iter().map(node).collect()),
        scalar => Value::Parameter(scalar.clone(), text_of(scalar)),
    };
    Node { span: Span::default(), value }
}
