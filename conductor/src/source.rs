//! A spec on disk, and the folders and Puppet modules that it refers to.

use std::path::{Path, PathBuf};

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::requirement::{Method, Spec};
use ancor_compiler::resolve::{self, Abilities, Resolved, Sources};
use ancor_compiler::{arml, yaml};

use crate::files::read_folder;
use crate::{Error, Result};

/// The role implementations that come with `ancor`.
#[derive(Clone, Debug, Default)]
pub struct Library {
    /// Folders that a script implementation's `files` can name.
    pub scripts: Bundle,
    /// A Puppet module path.
    pub modules: Bundle,
}

/// A spec that has passed the checker, with its script folders read.
pub struct SpecFile {
    pub spec: Spec,
    /// Warnings and advice.
    pub diagnostics: Vec<Diagnostic>,
    /// Each role's first implementation, with Puppet classes taken on trust.
    pub siteless: Blueprint,
    folder: PathBuf,
    sources: Sources,
}

impl SpecFile {
    pub fn load(path: &Path, library: &Library) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
        let checked = arml::check(&yaml::decode(&path.to_string_lossy(), &bytes)?);
        let Some(spec) = checked.spec else { return Err(Error::Invalid(checked.diagnostics)) };

        let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        let read = |name: &str| (name.to_owned(), script_folder(folder, name, library));
        let folders = resolve::folders(&spec).into_keys().map(read).collect();
        let sources = Sources { folders, modules: None };

        let siteless = resolve::resolve(&spec, &sources, Abilities::ANYWHERE)
            .map_err(Error::Invalid)?
            .blueprint;
        Ok(Self {
            spec,
            diagnostics: checked.diagnostics,
            siteless,
            folder: folder.into(),
            sources,
        })
    }

    /// The blueprint for a site. Of two Puppet files with the same path, the one in `modules/`
    /// beside the spec wins, then the one earlier in `module_path`, then the library's.
    pub fn resolve(
        &self,
        abilities: Abilities,
        module_path: &[PathBuf],
        library: &Library,
    ) -> Result<Resolved> {
        let mut chosen = self.spec.roles().iter().filter_map(|it| resolve::choose(it, abilities));
        let mut modules = Bundle::default();
        if chosen.any(|it| matches!(it.method, Method::Puppet { .. })) {
            modules = library.modules.clone();
            let beside = Some(self.folder.join("modules")).filter(|it| it.is_dir());
            // A module's `spec` holds its tests, often with a link back to the module itself.
            let wanted = |path: &str| path.split('/').nth(1) != Some("spec");
            for folder in module_path.iter().rev().chain(&beside) {
                modules.overlay(read_folder(folder, &wanted)?);
            }
        }
        let sources = Sources { folders: self.sources.folders.clone(), modules: Some(modules) };
        resolve::resolve(&self.spec, &sources, abilities).map_err(Error::Invalid)
    }
}

fn script_folder(beside: &Path, name: &str, library: &Library) -> Result<Bundle, String> {
    let path = beside.join(name);
    if path.is_dir() {
        return read_folder(&path, &|_| true).map_err(|error| error.to_string());
    }
    let bundled = library.scripts.folder(name.trim_end_matches('/'));
    if bundled.is_empty() {
        Err(format!("{} is not a folder", path.display()))
    } else {
        Ok(bundled)
    }
}
