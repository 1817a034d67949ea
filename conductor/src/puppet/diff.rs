//! Compares two catalogs of one role, and hides the secrets in the result.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use ancor_compiler::name::RoleName;
use ancor_compiler::plan::{AttributeChange, ResourceAction, ResourceChange};
use ancor_compiler::secret::PLACEHOLDER;
use regex_lite::Regex;
use serde_json::Value;
use similar::TextDiff;

use super::compile::{Catalog, Resource, STAND_IN};
use super::environment::Origins;

/// Plans are stored and printed, so the diff of one file is cut after this many lines.
const MAX_LINES: usize = 400;

static STAND_INS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("{STAND_IN}[0-9a-f]*")).expect("valid"));

pub(crate) struct Comparison<'a> {
    pub role: &'a RoleName,
    pub old: &'a Catalog,
    pub new: &'a Catalog,
    pub origins: &'a Origins,
    /// Set if the catalogs have real secrets, from which any value may be derived.
    pub hides_values: bool,
}

/// A diff puts a sign before each line of a value, so each line is hidden separately.
pub(crate) fn hide_secrets<'a>(text: &str, catalogs: impl Iterator<Item = &'a Catalog>) -> String {
    let lines = catalogs.flat_map(|it| &it.unencrypted).flat_map(|it| it.lines());
    let mut lines: Vec<_> = lines.filter(|it| it.len() >= 8).collect();
    lines.sort_by_key(|it| std::cmp::Reverse(it.len()));
    let text = STAND_INS.replace_all(text, PLACEHOLDER).into_owned();
    lines.into_iter().fold(text, |text, it| text.replace(it, PLACEHOLDER))
}

impl Comparison<'_> {
    pub fn changes(&self) -> Vec<ResourceChange> {
        let names: BTreeSet<_> =
            self.old.resources.keys().chain(self.new.resources.keys()).collect();
        names.into_iter().filter_map(|name| self.change(name)).collect()
    }

    fn change(&self, name: &str) -> Option<ResourceChange> {
        let (old, new) = (self.old.resources.get(name), self.new.resources.get(name));
        let (action, attributes) = match (old, new) {
            (Some(old), Some(new)) if old.attributes == new.attributes => return None,
            (_, None) => {
                let absent = AttributeChange { new: Some("absent".into()), ..Default::default() };
                let deleted = self.purging_folder(name).map(|_| ("ensure".into(), absent));
                (ResourceAction::Remove, deleted.into_iter().collect())
            }
            (None, Some(new)) => (ResourceAction::Add, self.attributes(&BTreeMap::new(), new)),
            (Some(old), Some(new)) => {
                (ResourceAction::Change, self.attributes(&old.attributes, new))
            }
        };
        let cause = new.or_else(|| self.purging_folder(name));
        // A package's scripts restart its service.
        let is_interrupted = (name.starts_with("Package[") || name.starts_with("Service["))
            && action == ResourceAction::Change
            && attributes.contains_key("ensure");
        let declared = new.or(old)?;
        let declared_at = declared.file.as_ref().zip(declared.line).map(|(file, line)| {
            let path = if file.starts_with('/') { file.into() } else { self.origins.path(file) };
            format!("{}:{line}", path.display())
        });
        Some(ResourceChange {
            role: self.role.clone(),
            resource: self.hide(name),
            action,
            restarts: !self.old.resources.is_empty()
                && (is_interrupted || cause.is_some_and(|it| it.restarts)),
            attributes,
            refreshes: cause.iter().flat_map(|it| &it.refreshes).map(|it| self.hide(it)).collect(),
            declared_at,
        })
    }

    /// Finds the folder whose `purge` deletes a file that is no longer managed.
    fn purging_folder(&self, name: &str) -> Option<&Resource> {
        let declared = self.old.resources.get(name)?.attributes.get("path").and_then(Value::as_str);
        let title = name.strip_prefix("File[")?.strip_suffix(']')?;
        let path = declared.unwrap_or(title);
        let folders = path.rmatch_indices('/').map(|(at, _)| format!("File[{}]", &path[..at]));
        let mut managed = folders.filter_map(|it| self.new.resources.get(&it));
        managed.find(|it| it.attributes.get("purge").is_some_and(|it| *it == true || *it == "true"))
    }

    fn attributes(
        &self,
        old: &BTreeMap<String, Value>,
        new: &Resource,
    ) -> BTreeMap<String, AttributeChange> {
        let names = old.keys().chain(new.attributes.keys());
        let changed = names.filter(|it| old.get(*it) != new.attributes.get(*it));
        changed
            .map(|it| (it.clone(), self.attribute(it, old.get(it), new.attributes.get(it))))
            .collect()
    }

    fn attribute(&self, name: &str, old: Option<&Value>, new: Option<&Value>) -> AttributeChange {
        // If only one side is a secret, the other may hold the same value, so hide both.
        let is_secret = |it: &Value| it["$label"] == PLACEHOLDER;
        if self.hides_values || old.into_iter().chain(new).any(is_secret) {
            let [old, new] = [old, new].map(|it| it.map(|_| PLACEHOLDER.into()));
            return AttributeChange { old, new, diff: None };
        }
        match [old, new].map(|it| it.map_or(Some(""), Value::as_str)) {
            [Some(old), Some(new)] if name == "content" => {
                AttributeChange { diff: Some(self.changed_lines(old, new)), ..Default::default() }
            }
            _ => {
                let [old, new] = [old, new].map(|it| it.map(|it| self.shown(it)));
                AttributeChange { old, new, diff: None }
            }
        }
    }

    fn changed_lines(&self, old: &str, new: &str) -> String {
        let diff = TextDiff::from_lines(old, new);
        let text = diff.unified_diff().context_radius(2).to_string();
        let text = self.hide(&text);
        let mut shown: String = text.split_inclusive('\n').take(MAX_LINES).collect();
        if shown.len() < text.len() {
            shown += &format!("(and {} more lines)\n", text.lines().count() - MAX_LINES);
        }
        shown
    }

    fn shown(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.hide(text).into(),
            Value::Array(items) => items.iter().map(|it| self.shown(it)).collect(),
            Value::Object(entries) => entries.get("$label").cloned().unwrap_or_else(|| {
                entries.iter().map(|(key, it)| (self.hide(key), self.shown(it))).collect()
            }),
            other => other.clone(),
        }
    }

    fn hide(&self, text: &str) -> String {
        hide_secrets(text, [self.old, self.new].into_iter())
    }
}
