//! Turns a Compose application into a spec.
//!
//! Compose itself resolves the files (`program`), and `project` reads its output. The spec must work
//! first and be tight second, so `ports` and `links` keep whatever they cannot rule out. `storage`
//! and `secrets` carry the volumes, files and passwords over, and `role` writes each role or job.
//! Every key that none of them uses gets a note.

mod error;
mod image;
mod known;
mod links;
mod mentions;
mod passwords;
mod ports;
mod program;
mod project;
mod role;
mod secrets;
mod short_syntax;
mod storage;
mod yaml;

use std::collections::BTreeSet;
use std::path::PathBuf;

use ancor_compiler::bundle::{Bundle, File};
use serde::Serialize;

use self::project::Project;
use self::secrets::Secrets;
use self::yaml::Node;
use crate::Result;

pub const SPEC: &str = "spec.yaml";
/// The values of the spec's secret parameters.
pub const VALUES: &str = "secrets.yaml";

pub struct Imported {
    /// The spec, the values of its secrets and the files that it mounts.
    pub files: Bundle,
    pub services: Vec<ImportedService>,
    /// What concerns no single service.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct ImportedService {
    pub service: String,
    pub role: String,
    /// What was not carried over as it is written.
    pub notes: Vec<String>,
}

/// With `is_offline`, no registry is asked about an image.
pub async fn import(files: &[PathBuf], is_offline: bool) -> Result<Imported> {
    let mut project = Project::read(program::resolve(files).await?)?;
    image::inspect_all(&mut project, is_offline).await;
    Ok(convert(project))
}

fn convert(mut project: Project) -> Imported {
    let mut secrets = Secrets::find(&project);
    let (storage, mut files) = storage::carry_over(&mut project, &mut secrets);
    let mentions = mentions::find(&project, &storage);
    let exports = ports::find(&mut project, &mentions, &storage);
    let mut links = links::find(&project, &mentions, &exports);
    let jobs = links::take_jobs(&project, &exports, &mut links);
    let (mut roles, mut job_nodes, mut services) = (Vec::new(), Vec::new(), Vec::new());
    for nth in 0..project.services.len() {
        let before = jobs.get(&nth).map(Vec::as_slice);
        let parts =
            role::Parts { exports: &exports, links: &links[nth], storage: &storage[nth], before };
        let node = role::write(&mut project, nth, parts, &mut secrets);
        let service = &mut project.services[nth];
        let notes = service.take_notes();
        let node = node.below(notes.iter().map(|it| format!("NOTE: {it}")));
        if before.is_some() { &mut job_nodes } else { &mut roles }
            .push((service.role.clone(), node));
        services.push(ImportedService {
            service: service.name.clone(),
            role: service.role.clone(),
            notes,
        });
    }
    let goal = Node::map([("roles", Node::texts(roles.iter().map(|it| &it.0)))]);
    let spec = Node::map([
        ("goals", Node::map([(&project.name, goal)])),
        ("parameters", secrets.declarations()),
        ("roles", Node::map(roles)),
        ("jobs", Node::map(job_nodes)),
    ]);
    files.insert(SPEC, File::new(spec.to_document()));
    if let Some(values) = secrets.values() {
        files.insert(VALUES, File { private: true, ..File::new(values.to_document()) });
    }
    Imported { files, services, notes: project.notes }
}

/// Returns `wanted`, or that name with a number if it is taken. `-` and `_` count as the same.
fn unique_name(wanted: &str, max_length: usize, taken: &mut BTreeSet<String>) -> String {
    let cut = |length: usize| &wanted[..wanted.len().min(length)];
    let numbered =
        (2..).map(|it: u32| format!("{}_{it}", cut(max_length - 1 - it.to_string().len())));
    let mut names = [cut(max_length).to_owned()].into_iter().chain(numbered);
    names.find(|it| taken.insert(it.to_lowercase().replace('-', "_"))).unwrap_or_default()
}

/// Reduces a text to lower-case ASCII words that are joined by `_`, and that start with a letter.
fn identifier(text: &str) -> String {
    let name = Vec::from_iter(words(text)).join("_").to_lowercase();
    if name.starts_with(|c: char| c.is_ascii_alphabetic()) { name } else { format!("x{name}") }
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty())
}

fn has_word(text: &str, any_of: &str) -> bool {
    words(text).any(|word| any_of.split_whitespace().any(|it| it.eq_ignore_ascii_case(word)))
}

/// Declares a pattern that is compiled once.
macro_rules! pattern {
    ($name:ident, $text:expr) => {
        static $name: std::sync::LazyLock<regex_lite::Regex> = std::sync::LazyLock::new(|| {
            regex_lite::Regex::new($text).expect("the pattern is valid")
        });
    };
}
use pattern;
