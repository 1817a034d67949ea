//! Ansible's conventions: which files belong to a playbook, group names, and variables.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// The folders beside a playbook that Ansible searches, or that playbooks conventionally use.
const FOLDERS: [&str; 11] = [
    "roles",
    "tasks",
    "handlers",
    "templates",
    "files",
    "vars",
    "group_vars",
    "library",
    "module_utils",
    "filter_plugins",
    "collections",
];

/// Splits a playbook's path into its folder and its file name.
pub fn split(playbook: &str) -> (&str, &str) {
    playbook.rsplit_once('/').unwrap_or(("", playbook))
}

pub fn defaults_name(playbook: &str) -> String {
    let (_, name) = split(playbook);
    format!("{}.ancor.yaml", name.rsplit_once('.').map_or(name, |(stem, _)| stem))
}

/// Whether `path`, relative to the playbook's folder, is copied to instances with the playbook.
pub fn belongs_to(playbook: &str, path: &str) -> bool {
    let top = path.split('/').next().unwrap_or(path);
    FOLDERS.contains(&top) || path == split(playbook).1 || path == defaults_name(playbook)
}

/// Converts a name to a group name, in which Ansible does not allow `-`.
pub fn group(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// Names each role's inventory group. Roles whose group names would collide keep their own names,
/// which Ansible accepts with a warning. Ansible reserves `all` and `ungrouped`.
pub fn groups<'a>(roles: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, String> {
    let mut by_group: BTreeMap<_, Vec<_>> = BTreeMap::new();
    roles.for_each(|role| by_group.entry(group(role)).or_default().push(role));
    let named = by_group.iter_mut().flat_map(|(group, roles)| {
        roles.sort_unstable();
        roles.dedup();
        let is_shared = roles.len() > 1;
        roles.iter().map(move |&role| match role {
            "all" | "ungrouped" => (role, format!("_{role}")),
            _ if is_shared => (role, role.into()),
            _ => (role, group.clone()),
        })
    });
    named.collect()
}

/// Converts data to variables, and marks as unsafe any text that Ansible would evaluate as a
/// template. That includes text with a `#jinja2:` header, which can choose other delimiters.
pub fn variables(data: Value) -> Value {
    match data {
        Value::String(text)
            if ["{{", "{%", "{#", "#jinja2:"].iter().any(|it| text.contains(it)) =>
        {
            json!({ "__ansible_unsafe": text })
        }
        Value::Array(items) => items.into_iter().map(variables).collect(),
        Value::Object(entries) => {
            entries.into_iter().map(|(key, it)| (key, variables(it))).collect()
        }
        other => other,
    }
}
