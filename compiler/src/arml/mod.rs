//! The front end for ARML, the language of specs. It checks a spec's text and builds a [`Spec`].

mod channel;
mod constraint;
mod external;
mod failover;
mod image;
mod implementation;
mod job;
mod link;
mod lint;
mod parameter;
mod policy;
mod role;
mod rollout;
mod service;
mod volume;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use implementation::defaults;
pub use implementation::read_resources;
pub use parameter::{Parameter, ParameterKind, Values, parameters, structural_parameters};
pub(crate) use service::check_variable_name;

use crate::diagnostic::{Diagnostic, Source, Span};
use crate::requirement::{Label, Spec};
use crate::yaml::{self, Entry, Fields, Reader};

/// A JSON Schema for editors. It describes keys and types, but not the rules that relate them.
pub const SCHEMA: &str = include_str!("schema.json");

/// The result of checking a spec. `spec` is `Some` exactly when no diagnostic is an error.
#[derive(Debug)]
pub struct Checked {
    pub spec: Option<Spec>,
    pub diagnostics: Vec<Diagnostic>,
}

pub fn check(source: &Source, values: &Values) -> Checked {
    let document = match yaml::parse(source) {
        Ok(document) => document,
        Err(error) => return Checked { spec: None, diagnostics: vec![*error] },
    };
    let mut reader = Reader::new(source);
    let root = Reader::root("spec", &document);
    let keys = ["goals", "roles", "jobs", "parameters", "constraints", "puppet"];
    let fields = reader.fields(&root, "a spec", &keys);
    let (parameters, parameter::Given { values, unsealed }) =
        parameter::read_all(&mut reader, &root, fields.get("parameters"), values);
    reader.use_parameters(&parameters);
    if let Some(puppet) = fields.get("puppet") {
        read_puppet_code(&mut reader, puppet);
    }

    let entries = fields.get("roles").map_or(Some(Vec::new()), |roles| reader.entries(roles));
    if entries.as_ref().is_some_and(Vec::is_empty) && !fields.has_errors() {
        reader
            .error("no-roles", root.key_span, "this spec has no roles".into())
            .with_help("add `roles:` with at least one role; `ancor init DIR` writes an example");
    }
    let mut drafts: Vec<_> =
        entries.iter().flatten().map(|entry| role::read(&mut reader, entry)).collect();
    // Without roles, every reference to a role would only repeat the same error.
    if drafts.is_empty() {
        return Checked { spec: None, diagnostics: reader.finish() };
    }
    let jobs = fields.get("jobs").and_then(|it| reader.entries(it)).unwrap_or_default();
    let jobs = jobs.iter().filter_map(|it| job::read(&mut reader, it, &mut drafts)).collect();
    drafts.sort_by(|a, b| a.role.slug.cmp(&b.role.slug));

    let goals = link::goals(&mut reader, fields.get("goals"), &drafts);
    let mut sites = BTreeMap::new();
    for &(site, span) in drafts.iter().flat_map(|draft| &draft.sites) {
        sites.entry(site.into()).or_insert(span);
    }
    let constraints =
        constraint::read_all(&mut reader, fields.get("constraints"), &drafts, &mut sites);
    link::check_renames(&mut reader, &drafts);
    external::check_certnames(&mut reader, &drafts);
    failover::link(&mut reader, &mut drafts);
    let jobs = job::link(&mut reader, jobs, &drafts);
    let (roles, source) = (link::imports(&mut reader, drafts), source.clone());
    let spec = Spec { source, goals, roles, jobs, constraints, sites, values, unsealed };
    job::check_order(&mut reader, &spec);
    // Advice about a broken spec would mostly follow from its errors.
    let spec = (!reader.has_errors()).then_some(spec);
    if let Some(spec) = &spec {
        lint::advise(&mut reader, spec);
    }
    Checked { spec, diagnostics: reader.finish() }
}

/// Collects the paths that implementations list under a key such as `files`. This works on a spec
/// that is invalid, or whose parameters have no values.
pub fn paths_under(source: &Source, key: &str) -> BTreeSet<String> {
    texts_at(source, &[Some(key)])
}

/// Like [`paths_under`], for the values of `mounts`.
pub fn mounted_paths(source: &Source) -> BTreeSet<String> {
    texts_at(source, &[Some("mounts"), None])
}

/// `keys` leads from an implementation or a job to the texts. `None` matches any key.
fn texts_at(source: &Source, keys: &[Option<&str>]) -> BTreeSet<String> {
    let Ok(document) = yaml::parse(source) else { return BTreeSet::new() };
    let (mut reader, mut texts) = (Reader::new(source), BTreeSet::new());
    let implementations = [Some("roles"), None, Some("implementations"), None];
    for path in [&implementations[..], &[Some("jobs"), None]] {
        let mut level = vec![Reader::root("spec", &document)];
        for key in path.iter().chain(keys) {
            level = level.iter().filter_map(|entry| reader.entries(entry)).flatten().collect();
            level.retain(|entry| key.is_none_or(|key| key == entry.key));
        }
        texts.extend(level.iter().filter_map(|entry| reader.code(entry)).map(String::from));
    }
    texts
}

/// Returns the folder that `puppet: { code: DIR }` names. Like [`paths_under`], this works on any
/// spec.
pub fn puppet_code(source: &Source) -> Option<(String, Span)> {
    let document = yaml::parse(source).ok()?;
    let mut reader = Reader::new(source);
    let entries = reader.entries(&Reader::root("spec", &document))?;
    read_puppet_code(&mut reader, entries.iter().find(|it| it.key == "puppet")?)
}

fn read_puppet_code<'a>(reader: &mut Reader<'a>, puppet: &Entry<'a>) -> Option<(String, Span)> {
    let fields = reader.fields(puppet, "`puppet`", &["code"]);
    let code = reader.required(puppet, &fields, "code", "control-repo")?;
    Some((reader.code(code)?.into(), code.span()))
}

fn label<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> Label {
    Label { name: reader.string(fields, "name"), description: reader.string(fields, "description") }
}

fn is_plain_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
}
