//! The files of a Puppet environment within a bundle: where they came from, and what is wrong with
//! them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::diagnostic::{Diagnostic, Source, Span};
use ancor_compiler::puppet::{ENVIRONMENT, MAIN_MANIFESTS};
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use super::hierarchy::Hierarchy;

pub(crate) const HIERA: &str = ".environment/hiera.yaml";
pub(crate) const PUPPETFILE: &str = ".environment/Puppetfile";
pub(crate) const ORIGINS: &str = ".environment/.origins.json";

/// An indented `mod` is in a conditional, which only r10k can evaluate.
static MODULE_LINE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?ms)^=begin.*?^=end|^mod[ \t(]+['"](?:\w+[-/])?(\w+)['"]"#).expect("valid")
});
static CIPHERTEXT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"ENC\[[\w\s,+/=]{40,}\]").expect("valid"));

/// Where the user keeps the files of a bundle. Paths are relative to the environment's folder.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Origins {
    /// The environment's folder, relative to the spec's.
    pub root: PathBuf,
    /// The folder of the main manifests.
    pub manifests: PathBuf,
    /// The folder of the `modulepath` that has each module.
    pub modules: BTreeMap<String, PathBuf>,
    /// The entries of the Puppetfile that are installed outside the `modulepath`, such as data.
    pub others: BTreeSet<String>,
}

impl Origins {
    /// Without an environment, modules come from `modules/` beside the spec.
    pub fn of(code: &Bundle) -> Self {
        let stored = code.get(ORIGINS).and_then(|it| serde_json::from_slice(&it.bytes).ok());
        stored.unwrap_or_default()
    }

    /// The path by which the user knows a file of the bundle, relative to the spec's folder.
    pub fn path(&self, file: &str) -> PathBuf {
        let inside = |folder: &str| file.strip_prefix(folder)?.strip_prefix('/');
        let module = self.modules.get(file.split('/').next().unwrap_or_default());
        self.root.join(match (inside(MAIN_MANIFESTS), inside(ENVIRONMENT)) {
            (Some(rest), _) => self.manifests.join(rest),
            (_, Some(rest)) => rest.into(),
            _ => module.map_or(Path::new("modules"), PathBuf::as_path).join(file),
        })
    }
}

/// Returns a file of the bundle under the name that a user in the current folder would give it.
pub(crate) fn source(code: &Bundle, spec_name: &str, file: &str) -> Option<Source> {
    let path = Path::new(spec_name).with_file_name("").join(Origins::of(code).path(file));
    let path: PathBuf = path.components().filter(|it| it.as_os_str() != ".").collect();
    Some(Source::new(&path.to_string_lossy(), text(code.get(file)?)))
}

pub(crate) fn text(file: &File) -> String {
    String::from_utf8_lossy(&file.bytes).into()
}

/// Returns an empty hierarchy if `hiera.yaml` is missing or invalid. [`check`] reports the latter.
pub(crate) fn hierarchy(code: &Bundle) -> Hierarchy {
    code.get(HIERA).and_then(|it| Hierarchy::parse(&it.bytes).ok()).unwrap_or_default()
}

/// The names of the modules that a Puppetfile lists, each with its place in the file.
pub(crate) fn listed_modules(puppetfile: &str) -> impl Iterator<Item = (&str, Span)> {
    let names = MODULE_LINE.captures_iter(puppetfile).filter_map(|it| it.get(1));
    names.map(|it| (it.as_str(), Span { start: it.start(), end: it.end() }))
}

/// The encrypted values in the Hiera data of the environment and of its modules.
pub(crate) fn ciphertexts(code: &Bundle) -> BTreeSet<String> {
    let texts = code.iter().filter(|it| it.0.ends_with("yaml")).map(|it| text(it.1));
    let found =
        |text: String| Vec::from_iter(CIPHERTEXT.find_iter(&text).map(|it| it.as_str().into()));
    texts.flat_map(found).collect()
}

/// Finds what would keep an instance from applying the environment as a master would.
pub(crate) fn check(code: &Bundle, spec_name: &str) -> Vec<Diagnostic> {
    let missing = source(code, spec_name, PUPPETFILE).and_then(|it| missing_modules(code, &it));
    let unusable = source(code, spec_name, HIERA).and_then(|it| unusable_hierarchy(&it));
    missing.into_iter().chain(unusable).collect()
}

fn missing_modules(code: &Bundle, puppetfile: &Source) -> Option<Diagnostic> {
    let others = Origins::of(code).others;
    let is_missing = |name: &str| code.below(name).next().is_none() && !others.contains(name);
    let missing: Vec<_> = listed_modules(puppetfile.text()).filter(|it| is_missing(it.0)).collect();
    let names = Vec::from_iter(missing.iter().map(|it| it.0)).join(", ");
    let message = format!("these modules of the Puppetfile are not installed: {names}");
    let mut error = Diagnostic::error(puppetfile, "missing-module", missing.first()?.1, message);
    error.with_help(
        "run `r10k puppetfile install` or `g10k -puppetfile` in the Puppetfile's folder",
    );
    Some(error)
}

fn unusable_hierarchy(file: &Source) -> Option<Diagnostic> {
    let (message, help, start) = match Hierarchy::parse(file.text().as_bytes()) {
        Err(error) => {
            let start =
                error.location().map_or(0, |it| offset(file, it.line() as _, it.column() as _));
            let message = error.to_string().lines().next().unwrap_or_default().to_owned();
            (format!("this is not a Hiera 5 configuration: {message}"), "correct the file", start)
        }
        Ok(it) if it.version != Some(5) => (
            "this hiera.yaml does not have `version: 5`".into(),
            "convert the file to Hiera 5, which Puppet has had since version 4.9",
            0,
        ),
        Ok(it) => {
            let is_outside =
                |it: &String| it.starts_with('/') || it.split('/').any(|it| it == "..");
            let path = it.templates().into_iter().find(is_outside)?;
            let help = "instances get only the environment's own files. Make `datadir` a folder or \
                        a symbolic link in the environment";
            let start = file.text().find("datadir").unwrap_or(0);
            (format!("the data at {path} is outside the environment"), help, start)
        }
    };
    let mut error = Diagnostic::error(file, "bad-hierarchy", Span { start, end: start }, message);
    error.with_help(help);
    Some(error)
}

/// The byte offset of a line and a column, both counted from 1.
pub(crate) fn offset(source: &Source, line: usize, column: usize) -> usize {
    let mut lines = source.text().split_inclusive('\n');
    let before: usize = lines.by_ref().take(line.saturating_sub(1)).map(str::len).sum();
    let characters = lines.next().unwrap_or_default().chars().take(column.saturating_sub(1));
    before + characters.map(char::len_utf8).sum::<usize>()
}
