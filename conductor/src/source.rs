//! A spec on disk, the values of its parameters, and the folders and Puppet modules that it refers to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ancor_compiler::arml::{self, Values};
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::{Diagnostic, Source};
use ancor_compiler::requirement::{Method, Spec};
use ancor_compiler::resolve::{self, Resolved, Setting, Sources};
use ancor_compiler::yaml::{self, Reader};
use serde_json::Value;

use crate::files::read_folder;
use crate::{Error, Result};

/// The role implementations that come with `ancor`: under `scripts/`, folders that an
/// implementation's `files` can name, and under `puppet/`, a module path.
#[derive(Clone, Debug, Default)]
pub struct Library(pub Bundle);

/// Values for parameters, by name. Text is read as the declared type, and null unsets.
pub type Assignments = BTreeMap<String, Value>;

/// The text of a spec, and the folder that its paths start from.
pub struct SpecFile {
    source: Source,
    folder: PathBuf,
}

/// A spec that has passed the checker.
pub struct CheckedFile<'a> {
    pub spec: Spec,
    /// Warnings and advice.
    pub diagnostics: Vec<Diagnostic>,
    folder: &'a Path,
}

impl Library {
    pub fn scripts(&self, folder: &str) -> Bundle {
        self.0.folder(&format!("scripts/{}", folder.trim_end_matches('/')))
    }

    pub fn modules(&self) -> Bundle {
        self.0.folder("puppet")
    }
}

impl SpecFile {
    pub fn read(path: &Path) -> Result<Self> {
        let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        Ok(Self { source: read_source(path)?, folder: folder.into() })
    }

    pub fn check(&self, values: &Values) -> Result<CheckedFile<'_>> {
        let arml::Checked { spec, diagnostics } = arml::check(&self.source, values);
        let Some(spec) = spec else { return Err(Error::Invalid(diagnostics)) };
        Ok(CheckedFile { spec, diagnostics, folder: &self.folder })
    }
}

impl CheckedFile<'_> {
    /// The blueprint for a setting. Of two Puppet files with the same path, the one in `modules/`
    /// beside the spec wins, then the one earlier in `module_path`, then the library's. With no
    /// `module_path` to go by, a class that is missing is taken on trust.
    pub fn resolve(
        &self,
        setting: &Setting,
        module_path: Option<&[PathBuf]>,
        library: &Library,
    ) -> Result<Resolved> {
        let mut modules = Bundle::default();
        if setting.may_use_puppet(&self.spec) {
            modules = library.modules();
            let beside = Some(self.folder.join("modules")).filter(|it| it.is_dir());
            // A module's `spec` holds its tests, often with a link back to the module itself.
            let wanted = |path: &str| path.split('/').nth(1) != Some("spec");
            for folder in module_path.unwrap_or_default().iter().rev().chain(&beside) {
                modules.overlay(read_folder(folder, &wanted)?);
            }
        }
        let read = |name: &str| (name.to_owned(), self.script_folder(name, library));
        let folders = resolve::folders(&self.spec).into_keys().map(read).collect();
        let sources = Sources { folders, modules, trusts_classes: module_path.is_none() };
        resolve::resolve(&self.spec, &sources, setting).map_err(Error::Invalid)
    }

    /// Whether what has been resolved may hold files of the library.
    pub fn draws_on_library(&self, resolved: &Resolved) -> bool {
        resolved.blueprint.roles.values().any(|role| match &role.build.method {
            Method::Script { files } => {
                files.as_ref().is_some_and(|it| !self.folder.join(it).is_dir())
            }
            Method::Puppet { .. } => true,
        })
    }

    fn script_folder(&self, name: &str, library: &Library) -> Result<Bundle, String> {
        let path = self.folder.join(name);
        if path.is_dir() {
            return read_folder(&path, &|_| true).map_err(|error| error.to_string());
        }
        let bundled = Some(library.scripts(name)).filter(|it| !it.is_empty());
        bundled.ok_or_else(|| format!("{} is not a folder", path.display()))
    }
}

pub(crate) fn read_source(path: &Path) -> Result<Source> {
    let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
    Ok(yaml::decode(&path.to_string_lossy(), &bytes)?)
}

/// Reads a YAML or JSON mapping of parameters to values. A key with no value unsets.
pub fn read_assignments(path: &Path) -> Result<Assignments> {
    let source = read_source(path)?;
    let document = yaml::parse(&source)?;
    let (mut reader, mut assignments) = (Reader::new(&source), Assignments::new());
    for entry in reader.entries(&Reader::root("the file of values", &document)).unwrap_or_default()
    {
        let items = reader.items(&entry);
        let mut texts = items.iter().filter_map(|item| reader.text(item)).map(Value::from);
        let is_list = matches!(entry.node.value, yaml::Value::List(_));
        let value = if is_list { texts.collect() } else { texts.next().unwrap_or_default() };
        assignments.insert(entry.key.into(), value);
    }
    if reader.has_errors() { Err(Error::Invalid(reader.finish())) } else { Ok(assignments) }
}
