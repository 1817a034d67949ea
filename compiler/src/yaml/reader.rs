//! Reads typed values from the YAML tree. After reporting a bad value the reader continues, so that
//! one run finds every error.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use foldhash::{HashMap, HashMapExt};

use super::parse::MAX_TEXT_BYTES;
use super::{Entry, Node, Parameters, Value, duration, number};
use crate::diagnostic::{Diagnostic, Source, Span, suggest};
use crate::secret;

/// Collects the diagnostics of one file. A method that returns `None` has already reported the
/// error, unless the value is a parameter whose value is not known yet.
pub struct Reader<'a> {
    source: &'a Source,
    parameters: Option<&'a Parameters>,
    /// The total size of the parameter values substituted so far.
    substituted_bytes: usize,
    diagnostics: Vec<Diagnostic>,
}

/// The entries of a mapping whose keys are fixed. A key with no value counts as absent.
pub struct Fields<'a> {
    entries: Vec<Entry<'a>>,
    has_errors: bool,
}

impl<'a> Fields<'a> {
    pub fn get(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key == key && !entry.node.is_null())
    }

    /// Finds a key that is present but has no value, which `get` treats as absent.
    pub fn blank(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key == key && entry.node.is_null())
    }

    /// Whether a key was rejected. If so, a missing key is probably just misspelt.
    pub fn has_errors(&self) -> bool {
        self.has_errors
    }

    /// Returns the same fields, less those that the caller reads itself.
    pub fn without(&self, keys: &[&str]) -> Self {
        let kept = self.entries.iter().filter(|it| !keys.contains(&it.key));
        Self { entries: kept.cloned().collect(), has_errors: self.has_errors }
    }
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self { source, parameters: None, substituted_bytes: 0, diagnostics: Vec::new() }
    }

    /// After this call, `{ param: NAME }` is accepted in place of any value except a mapping.
    pub fn use_parameters(&mut self, parameters: &'a Parameters) {
        self.parameters = Some(parameters);
    }

    pub fn source(&self) -> &'a Source {
        self.source
    }

    /// Like `substitute`, but reports an error if the parameter is a secret.
    fn substitute_non_secret(&mut self, entry: &Entry<'a>) -> Option<Entry<'a>> {
        let found = self.substitute(entry)?;
        if matches!(&found.node.value, Value::Parameter(it, _) if secret::reference(it).is_some()) {
            let message = format!("`{}` cannot be a secret", entry.key);
            self.error("misplaced-secret", entry.span(), message).with_help(
                "use a secret parameter only in `data` and `env`, because plans show all other values",
            );
            return None;
        }
        Some(found)
    }

    /// Replaces `{ param: NAME }` with the parameter's value, and returns other entries unchanged.
    /// An unknown value gives `None` and no error, so that the key counts as absent.
    fn substitute(&mut self, entry: &Entry<'a>) -> Option<Entry<'a>> {
        let (Some(parameters), Some(name)) = (self.parameters, entry.node.parameter()) else {
            return Some(entry.clone());
        };
        let Some(value) = parameters.get(name) else {
            let help = match parameters.is_empty() {
                true => "declare it under `parameters`".into(),
                false => self.suggest(name, parameters.keys().map(String::as_str)),
            };
            let message = format!("there is no parameter `{name}`");
            self.error("unknown-parameter", entry.span(), message).with_help(help);
            return None;
        };
        let (node, before) = (value.as_ref()?, self.substituted_bytes);
        if before > MAX_TEXT_BYTES {
            return None;
        }
        self.substituted_bytes += node.size();
        if self.substituted_bytes > MAX_TEXT_BYTES {
            let max = MAX_TEXT_BYTES >> 20;
            let message = format!("with its parameters, this spec has over {max} MiB of text");
            self.error("too-large", entry.span(), message)
                .with_help("put large content in a `files` folder");
        }
        Some(Entry { node, ..*entry })
    }

    /// Suggests a known name in place of a misspelt one. Each search takes time in proportion to
    /// the size of the spec, so only the first errors get a suggestion.
    pub fn suggest<'k>(&self, name: &str, known: impl IntoIterator<Item = &'k str>) -> String {
        const MAX_SEARCHES: usize = 200;
        match self.diagnostics.len() < MAX_SEARCHES {
            true => suggest(name, known),
            false => "check its spelling".into(),
        }
    }

    /// Wraps the document as if it were the value of a key called `name`.
    pub fn root(name: &'a str, node: &'a Node) -> Entry<'a> {
        let start = node.span.start;
        Entry { key: name, key_span: Span { start, end: start }, node }
    }

    pub fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }

    /// Returns the diagnostics by severity and then in file order. An error inside an anchor is
    /// reported once, however many aliases repeat it.
    pub fn finish(mut self) -> Vec<Diagnostic> {
        self.diagnostics.sort_by_key(|found| (found.severity, found.span()));
        self.diagnostics.dedup_by(|a, b| a.span() == b.span() && a.message == b.message);
        let mut diagnostics = std::mem::take(&mut self.diagnostics);
        for it in diagnostics.iter_mut().filter(|it| it.is_error()) {
            if is_number_with_comma(self.written(it.span())) {
                let help = it.help.take().map(|it| format!("; {it}")).unwrap_or_default();
                it.with_help(format!(
                    "write numbers without a decimal comma or a thousands separator{help}"
                ));
            }
        }
        diagnostics
    }

    fn written(&self, span: Span) -> &'a str {
        self.source.text().get(span.start..span.end).unwrap_or_default()
    }

    pub fn error(&mut self, code: &'static str, span: Span, message: String) -> &mut Diagnostic {
        let at = self.diagnostics.len();
        self.diagnostics.push(Diagnostic::error(self.source, code, span, message));
        &mut self.diagnostics[at]
    }

    fn wrong_type(&mut self, entry: &Entry, expected: &str) -> &mut Diagnostic {
        let found = match self.scalar(entry.node) {
            _ if matches!(entry.node.value, Value::Parameter(..)) => entry.node.describe().into(),
            Some(text) if text.len() <= 40 && !text.contains('\n') => format!("`{text}`"),
            _ => entry.node.describe().into(),
        };
        let message = format!("`{}` must be {expected}, but is {found}", entry.key);
        self.error("wrong-type", entry.span(), message)
    }

    /// Returns a scalar's source text, so that `1.10` stays `1.10`.
    fn scalar<'n>(&self, node: &'n Node) -> Option<&'n str>
    where
        'a: 'n,
    {
        match &node.value {
            Value::Text(text) | Value::Parameter(_, text) => Some(text),
            Value::Bool(_) | Value::Number(_) => {
                self.source.text().get(node.span.start..node.span.end)
            }
            Value::Null | Value::List(_) | Value::Map(_) => None,
        }
    }

    /// Reads a mapping whose keys the user chooses, and skips extension keys (`x-...`).
    pub fn entries(&mut self, entry: &Entry<'a>) -> Option<Vec<Entry<'a>>> {
        let mut entries = self.all_entries(entry)?;
        entries.retain(|entry| !entry.key.starts_with("x-"));
        Some(entries)
    }

    /// Reads every entry of a mapping. A duplicate key is reported, and its first entry is kept.
    pub fn all_entries(&mut self, entry: &Entry<'a>) -> Option<Vec<Entry<'a>>> {
        let pairs = match &entry.node.value {
            Value::Map(pairs) => pairs.as_slice(),
            Value::Null => &[],
            _ => {
                self.wrong_type(entry, "a mapping").with_help("write `key: value` entries");
                return None;
            }
        };
        let mut seen = HashMap::with_capacity(pairs.len());
        let mut entries = Vec::with_capacity(pairs.len());
        for (key_node, node) in pairs {
            let key_span = key_node.span;
            let Some(key) = self.scalar(key_node) else {
                let message = format!("a key must be text, but is {}", key_node.describe());
                self.error("wrong-type", key_span, message).with_help("put it in quotes");
                continue;
            };
            // Between braces, `ratio: 0,5` is valid YAML for `ratio: 0` and an empty key `5`.
            let around = Span { start: key_span.start.saturating_sub(2), ..key_span };
            if node.is_null() && is_number_with_comma(self.written(around)) {
                let message = "this comma ends the value, and cuts the number in two".into();
                self.error("wrong-type", around, message).with_help("write it like 1.5 or 1000");
            } else if let Some(&first) = seen.get(key) {
                self.error("duplicate-key", key_span, format!("`{key}` appears twice"))
                    .with_related(first, "first here")
                    .with_help("merge the two, or rename one");
            } else {
                seen.insert(key, key_span);
                entries.push(Entry { key, key_span, node });
            }
        }
        Some(entries)
    }

    /// Reads a mapping that may have only the `known` keys. `place` names it in errors.
    pub fn fields(&mut self, entry: &Entry<'a>, place: &str, known: &[&str]) -> Fields<'a> {
        let before = self.diagnostics.len();
        let entries = self.entries(entry).unwrap_or_default();
        for unknown in entries.iter().filter(|entry| !known.contains(&entry.key)) {
            let message = format!("unknown key `{}` in {place}", unknown.key);
            self.error("unknown-key", unknown.key_span, message)
                .with_help(suggest(unknown.key, known.iter().copied()));
        }
        Fields { entries, has_errors: self.diagnostics.len() > before }
    }

    /// Returns a field that `owner` must have. If it is missing, the help shows `example`.
    pub fn required<'f>(
        &mut self,
        owner: &Entry,
        fields: &'f Fields<'a>,
        key: &str,
        example: &str,
    ) -> Option<&'f Entry<'a>> {
        let found = fields.get(key);
        if found.is_none() && !fields.has_errors {
            self.error("missing-key", owner.key_span, format!("`{}` has no `{key}`", owner.key))
                .with_help(format!("add `{key}: {example}`"));
        }
        found
    }

    /// Reads a list. A single value counts as a list with one item.
    pub fn items(&mut self, entry: &Entry<'a>) -> Vec<Entry<'a>> {
        let Some(entry) = &self.substitute_non_secret(entry) else { return Vec::new() };
        match &entry.node.value {
            Value::List(items) => items.iter().map(|node| Entry { node, ..*entry }).collect(),
            Value::Null => Vec::new(),
            _ => vec![entry.clone()],
        }
    }

    /// Reads text that decides what runs, such as a command. It must not come from a parameter.
    pub fn code(&mut self, entry: &Entry<'a>) -> Option<&'a str> {
        if entry.node.parameter().is_none() {
            return self.text(entry);
        }
        let message = format!("`{}` cannot be a parameter", entry.key);
        self.error("parameter-in-code", entry.span(), message).with_help(
            "a parameter must not decide what runs; put it in `data`, and read it from there",
        );
        None
    }

    pub fn text(&mut self, entry: &Entry<'a>) -> Option<&'a str> {
        let entry = &self.substitute_non_secret(entry)?;
        match self.scalar(entry.node) {
            Some(text) if text.contains('\0') => {
                let message = format!("`{}` holds a NUL character", entry.key);
                self.error("wrong-type", entry.span(), message).with_help("remove it");
                None
            }
            Some(text) => Some(text),
            None => {
                self.wrong_type(entry, "text").with_help("if this is text, put it in quotes");
                None
            }
        }
    }

    pub fn texts_by_key(&mut self, fields: &Fields<'a>, key: &str) -> BTreeMap<String, String> {
        let entries = fields.get(key).and_then(|it| self.all_entries(it)).unwrap_or_default();
        entries.iter().filter_map(|it| Some((it.key.into(), self.text(it)?.into()))).collect()
    }

    pub fn string(&mut self, fields: &Fields<'a>, key: &str) -> Option<String> {
        self.text(fields.get(key)?).map(String::from)
    }

    /// Reads text and converts it with `parse`, which returns `None` if the text is not valid.
    pub(crate) fn parsed<T>(
        &mut self,
        entry: &Entry<'a>,
        code: &'static str,
        help: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let text = self.text(entry)?;
        let value = parse(text.trim());
        if value.is_none() {
            let message = format!("`{}` cannot be {text}", entry.key);
            self.error(code, entry.span(), message).with_help(help);
        }
        value
    }

    /// Reads one of a fixed set of words, ignoring case.
    pub fn word<T: Copy>(
        &mut self,
        entry: &Entry<'a>,
        code: &'static str,
        words: &[(&str, T)],
    ) -> Option<T> {
        let text = self.text(entry)?;
        let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
        if found.is_none() {
            self.error(code, entry.span(), format!("unknown {} `{text}`", entry.key))
                .with_help(suggest(text, words.iter().map(|(word, _)| *word)));
        }
        found.map(|(_, value)| *value)
    }

    pub fn boolean(&mut self, entry: &Entry<'a>) -> Option<bool> {
        let entry = &self.substitute_non_secret(entry)?;
        let is_other_type =
            matches!(&entry.node.value, Value::Parameter(it, _) if !it.is_boolean());
        let value = self.scalar(entry.node).filter(|_| !is_other_type).and_then(super::boolean);
        if value.is_none() {
            self.wrong_type(entry, "`true` or `false`");
        }
        value
    }

    /// Reads an integer, quoted or not. `code` is the error code for a value outside `range`.
    pub fn integer(
        &mut self,
        entry: &Entry<'a>,
        code: &'static str,
        range: RangeInclusive<u32>,
    ) -> Option<u32> {
        let entry = &self.substitute_non_secret(entry)?;
        let number = match &entry.node.value {
            Value::Parameter(value, _) => value.as_f64(),
            Value::Number(number) => number.as_f64().filter(|it| it.fract() == 0.0),
            Value::Text(text) => text.trim().parse::<i64>().ok().map(|it| it as f64),
            _ => None,
        };
        let (low, high) = (*range.start(), *range.end());
        let help = format!("use a whole number from {low} to {high}");
        let Some(number) = number else {
            self.wrong_type(entry, "a whole number").with_help(help);
            return None;
        };
        if number < low.into() || number > high.into() {
            self.error(code, entry.span(), format!("`{}` cannot be {number}", entry.key))
                .with_help(help);
            return None;
        }
        Some(number as u32)
    }

    /// Reads a duration of up to a day, such as `30s` or `1h30m`. The default unit is seconds.
    pub fn duration(&mut self, entry: &Entry<'a>, may_be_zero: bool) -> Option<Duration> {
        self.duration_within(entry, may_be_zero, "24h")
    }

    /// Like `duration`, but allows up to a year.
    pub fn long_duration(&mut self, entry: &Entry<'a>, may_be_zero: bool) -> Option<Duration> {
        self.duration_within(entry, may_be_zero, "366d")
    }

    /// Reads a time that is usually days, so that a bare number cannot be taken for seconds.
    pub fn period(&mut self, entry: &Entry<'a>) -> Option<Duration> {
        let entry = &self.substitute_non_secret(entry)?;
        if self.scalar(entry.node).is_some_and(|it| it.trim().parse::<f64>().is_ok()) {
            self.wrong_type(entry, "a length of time with a unit")
                .with_help("write it like `30d` or `12h`");
            return None;
        }
        self.long_duration(entry, false)
    }

    fn duration_within(
        &mut self,
        entry: &Entry<'a>,
        may_be_zero: bool,
        max: &str,
    ) -> Option<Duration> {
        let entry = &self.substitute_non_secret(entry)?;
        let duration = self.scalar(entry.node).and_then(duration::parse);
        let duration = duration
            .filter(|it| (may_be_zero || it.as_millis() > 0) && Some(*it) <= duration::parse(max));
        if duration.is_none() {
            let lower_bound = if may_be_zero { "of" } else { "above zero and" };
            self.wrong_type(entry, &format!("a length of time {lower_bound} at most {max}"))
                .with_help("write it like `500ms`, `30s`, `2m` or `1h30m`");
        }
        duration
    }

    /// Reads any value as JSON. This is the only method that accepts a secret parameter.
    pub fn json(&mut self, entry: &Entry<'a>) -> serde_json::Value {
        let Some(entry) = &self.substitute(entry) else { return serde_json::Value::Null };
        match &entry.node.value {
            Value::Null => serde_json::Value::Null,
            Value::Parameter(value, _) => value.clone(),
            Value::Bool(value) => (*value).into(),
            Value::Number(value) => {
                let written = self.written(entry.node.span).trim_matches(['"', '\'']);
                if let Some(why) = number::ambiguity(written, value) {
                    self.error("unclear-number", entry.span(), format!("`{written}` {why}"))
                        .with_help(format!(
                            "put it in quotes to keep it as it is, \
                             or write `{value}` for the number"
                        ));
                }
                value.clone().into()
            }
            Value::Text(text) => text.as_str().into(),
            Value::List(_) => self.items(entry).iter().map(|item| self.json(item)).collect(),
            Value::Map(_) => {
                let entries = self.all_entries(entry).unwrap_or_default();
                if let Some(reserved) = entries.iter().find(|it| it.key == secret::KEY) {
                    let message = format!("data cannot have the key `{}`", reserved.key);
                    self.error("reserved-name", reserved.key_span, message)
                        .with_help("a secret comes from a parameter with `secret: true`");
                }
                entries.iter().map(|entry| (entry.key, self.json(entry))).collect()
            }
        }
    }
}

/// Matches text such as `1,5`, `"1,000"` or `2,5GiB`.
fn is_number_with_comma(written: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    written.trim_start_matches(['"', '\'']).split_once(',').is_some_and(|(whole, rest)| {
        !whole.is_empty() && whole.chars().all(is_digit) && rest.starts_with(is_digit)
    })
}
