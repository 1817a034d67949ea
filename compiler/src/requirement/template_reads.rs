//! Finds the parts of an instance's data that a template may read, without rendering it. The result
//! may include more than the template reads, and never less.

use handlebars::template::{HelperTemplate, Parameter, TemplateElement};
use handlebars::{Path, Template};

/// A value in the data, with everything below it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Read {
    /// The keys that lead to the value. The empty path is all the data.
    pub path: Vec<String>,
    /// Whether only the first member's secrets are read. Every member has the same secrets.
    pub is_only_secrets: bool,
    /// Whether members' outputs may be among what is read.
    pub has_outputs: bool,
}

impl Read {
    /// Whether this value contains the one at `path`, or is contained in it.
    pub fn overlaps(&self, path: &[&str]) -> bool {
        self.path.iter().zip(path).all(|(own, other)| own == other)
    }
}

pub(super) fn reads_of(text: &str) -> Vec<Read> {
    let mut reads = Vec::new();
    Template::compile(text).iter().for_each(|it| visit_template(it, true, &mut reads));
    // The helpers `json` and `sh` print a member with all its keys.
    let mut words = text.split(|c: char| !c.is_ascii_alphabetic());
    let has_outputs = words.any(|it| matches!(it, "outputs" | "json" | "sh"));
    reads.into_iter().map(|it| Read { has_outputs, ..it }).collect()
}

/// `is_at_root` is false inside `with` and `each`. A plain name there is part of the block's own
/// value, which has been counted already.
fn visit_template(template: &Template, is_at_root: bool, reads: &mut Vec<Read>) {
    for element in &template.elements {
        match helper_of(element) {
            Some(helper) => visit_helper(helper, is_at_root, reads),
            None if is_text(element) => {}
            // A partial or a decorator can read anything.
            None => reads.push(read(Vec::new())),
        }
    }
}

fn visit_helper(helper: &HelperTemplate, is_at_root: bool, reads: &mut Vec<Read>) {
    let before = reads.len();
    let is_value = helper.params.is_empty() && helper.hash.is_empty();
    let name = Some(&helper.name).filter(|_| is_value);
    for part in name.into_iter().chain(&helper.params).chain(helper.hash.values()) {
        match (part, written_path(part)) {
            (Parameter::Subexpression(inner), _) => helper_of(&inner.element)
                .into_iter()
                .for_each(|it| visit_helper(it, is_at_root, reads)),
            (_, Some(path)) => reads.extend(from_root(path, is_at_root).map(read)),
            _ => {}
        }
    }
    if is_with_first(helper) && helper.template.as_ref().is_some_and(has_only_secrets) {
        reads[before..].iter_mut().for_each(|it| it.is_only_secrets = it.path.len() == 2);
    }
    let has_own_value = matches!(helper.name.as_name(), Some("with" | "each"));
    helper.template.iter().for_each(|it| visit_template(it, is_at_root && !has_own_value, reads));
    helper.inverse.iter().for_each(|it| visit_template(it, is_at_root, reads));
}

fn read(path: Vec<String>) -> Read {
    Read { path, is_only_secrets: false, has_outputs: false }
}

/// A path that starts with `../` may lead to the root or to an outer block. It counts as the root.
fn from_root(written: &str, is_at_root: bool) -> Option<Vec<String>> {
    let outer = written.strip_prefix("@root").unwrap_or(written.trim_start_matches("../"));
    (!outer.starts_with('@') && (is_at_root || outer != written || outer == ".."))
        .then(|| keys(outer))
}

/// Splits a path like `this.a/[b.c]` into its keys.
fn keys(path: &str) -> Vec<String> {
    let mut is_quoted = false;
    let parts = path.split(|c| {
        is_quoted = (is_quoted || c == '[') && c != ']';
        !is_quoted && matches!(c, '.' | '/')
    });
    let parts = parts.filter(|it| !it.is_empty() && *it != "this");
    parts.map(|it| it.trim_matches(['[', ']']).into()).collect()
}

fn written_path(part: &Parameter) -> Option<&str> {
    match part {
        Parameter::Name(path) | Parameter::Path(Path::Relative((_, path))) => Some(path),
        _ => None,
    }
}

/// Whether this is a block like `{{#with (first ...)}}`.
pub(crate) fn is_with_first(helper: &HelperTemplate) -> bool {
    let is_first = |it: &HelperTemplate| it.name.as_name() == Some("first");
    helper.name.as_name() == Some("with")
        && matches!(&helper.params[..], [Parameter::Subexpression(it)]
            if helper_of(&it.element).is_some_and(is_first))
}

/// Whether every expression is like `{{CHANNEL.secrets.NAME}}`, or passes that to a helper.
fn has_only_secrets(template: &Template) -> bool {
    let is_secret = |part: &Parameter| {
        written_path(part).is_some_and(|it| keys(it).get(1).is_some_and(|it| it == "secrets"))
    };
    template.elements.iter().all(|element| match helper_of(element) {
        Some(it) if it.block => false,
        Some(it) if it.params.is_empty() => is_secret(&it.name),
        Some(it) => it.params.iter().all(is_secret),
        None => is_text(element),
    })
}

fn is_text(element: &TemplateElement) -> bool {
    matches!(element, TemplateElement::RawString(_) | TemplateElement::Comment(_))
}

pub(crate) fn helper_of(element: &TemplateElement) -> Option<&HelperTemplate> {
    match element {
        TemplateElement::Expression(it)
        | TemplateElement::HtmlExpression(it)
        | TemplateElement::HelperBlock(it) => Some(it),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_template_reads() {
        for (text, expected) in [
            ("plain \\{{text}}", vec![]),
            ("{{a.b}} {{this.[c.d]/e}} {{sh ./f}}", vec!["a b", "c.d e", "f"]),
            ("{{json this}}", vec![""]),
            ("{{#if (eq a 1)}}{{b}}{{else}}{{c}}{{/if}}", vec!["a", "b", "c"]),
            (
                "{{#each a}}{{@key}}{{b}}{{../c}}{{@root.d}}{{else}}{{e}}{{/each}}",
                vec!["a", "c", "d", "e"],
            ),
            (
                r#"{{addresses imports.db "sql"}} {{lookup imports role}}"#,
                vec!["imports db", "imports", "role"],
            ),
            (
                "{{#with (first imports.db)}}{{sh sql.secrets.a}}{{/with}}",
                vec!["imports db (secrets)"],
            ),
            (
                "{{#with (first imports.db)}}{{sql.secrets.a}}@{{ip_address}}{{/with}}",
                vec!["imports db"],
            ),
        ] {
            let show =
                |it: Read| it.path.join(" ") + if it.is_only_secrets { " (secrets)" } else { "" };
            assert_eq!(Vec::from_iter(reads_of(text).into_iter().map(show)), expected, "{text}");
        }
    }
}
