//! Reads a Puppet environment, such as a control repository, into a bundle.
//!
//! Only what Puppet would use is read: the modules, the main manifests, `hiera.yaml` and the data
//! that it can reach. So keys, scripts and the spec itself are neither stored nor sent anywhere.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::emit::json_file;
use ancor_compiler::puppet::{ENVIRONMENT, MAIN_MANIFESTS, is_class_name};
use glob::Pattern;
use serde_json::json;

use super::folder::{self, Links};
use super::read_source;
use crate::Result;
use crate::puppet::environment::{self, HIERA, ORIGINS, Origins, PUPPETFILE};
use crate::puppet::hierarchy::fixed_folder;

/// The file that makes a folder a Puppet environment.
pub(super) const SETTINGS: &str = "environment.conf";

/// The name that `eyaml createkeys` gives a private key.
const EYAML_KEY: &str = "private_key.pkcs7.pem";

/// Reads a folder of modules. Skips each module's `spec` folder, which holds tests and often a link
/// back to the module.
pub(super) fn read_modules(folder: &Path) -> Result<Bundle> {
    folder::read(folder, Links::Followed, &is_part_of_module)
}

fn is_part_of_module(path: &str) -> bool {
    path.split('/').nth(1) != Some("spec") && !path.ends_with(EYAML_KEY) && path != ENVIRONMENT
}

/// `relative` is the environment's folder, as seen from `spec_folder`.
pub(super) fn read(spec_folder: &Path, relative: &Path) -> Result<Bundle> {
    let root = spec_folder.join(relative);
    let settings = read_source(&root.join(SETTINGS))?;
    let mut code = Bundle::default();
    for (name, path) in [("hiera.yaml", HIERA), ("Puppetfile", PUPPETFILE)] {
        if root.join(name).exists() {
            code.insert(path, File::new(read_source(&root.join(name))?.text()));
        }
    }
    let hierarchy = environment::hierarchy(&code);
    let keys = hierarchy.key_paths().filter_map(|it| root.join(it).canonicalize().ok());
    let reader = Reader { root: &root, keys: keys.collect() };
    let mut origins = Origins { root: relative.into(), ..Origins::default() };

    let module_path = setting(settings.text(), "modulepath").unwrap_or("modules");
    for entry in
        module_path.split(':').filter(|it| !it.is_empty()).flat_map(|it| folders(&root, it))
    {
        code.overlay(reader.modules(&entry, &mut origins.modules)?);
    }

    let manifest = Path::new(setting(settings.text(), "manifest").unwrap_or("manifests"));
    let (folder, only) = match root.join(manifest).is_file() {
        true => (manifest.parent().unwrap_or(manifest), manifest.file_name()),
        false => (manifest, None),
    };
    let is_manifest = |path: &str| match only {
        Some(name) => name == path,
        None => path.ends_with(".pp") || root.join(folder).join(path).is_dir(),
    };
    code.overlay(reader.folder(folder, &is_manifest)?.inside(MAIN_MANIFESTS));
    origins.manifests = folder.into();

    let reachable = hierarchy.reachable();
    let templates = if code.get(HIERA).is_some() { hierarchy.templates() } else { Vec::new() };
    for template in templates.iter().filter(|it| !it.starts_with('/') && !it.contains("../")) {
        let folder = Path::new(fixed_folder(template));
        let is_data = |path: &str| {
            let path = folder.join(path);
            reachable.contains(&path.to_string_lossy()) || root.join(&path).is_dir()
        };
        let place = Path::new(ENVIRONMENT).join(folder);
        let files = reader.folder(folder, &is_data)?;
        code.overlay(files.inside(place.to_string_lossy().trim_end_matches('/')));
    }

    let puppetfile = code.get(PUPPETFILE).map(environment::text).unwrap_or_default();
    let listed = environment::listed_modules(&puppetfile).map(|it| it.0);
    // Each `install_path` and `moduledir` is one of the Puppetfile's quoted words.
    let is_installed = |name: &str| {
        let mut folders = puppetfile.split(['\'', '"']).chain([""]);
        folders.any(|it| root.join(it).join(name).is_dir())
    };
    let others = listed.filter(|it| !origins.modules.contains_key(*it) && is_installed(it));
    origins.others = others.map(String::from).collect();
    code.insert(ORIGINS, json_file(&json!(origins)));
    Ok(code)
}

/// Expands an entry of the `modulepath`, which may be a glob.
fn folders(root: &Path, entry: &str) -> Vec<PathBuf> {
    let root = root.canonicalize().unwrap_or_default();
    let pattern = Path::new(&Pattern::escape(&root.to_string_lossy())).join(entry);
    let found = glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten();
    found.filter(|it| it.is_dir()).map(|it| it.strip_prefix(&root).unwrap_or(&it).into()).collect()
}

/// Reads one setting of `environment.conf`.
fn setting<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs.rfind(|it| it.0.trim() == name).map(|it| it.1.trim().trim_matches(['"', '\'']))
}

struct Reader<'a> {
    root: &'a Path,
    /// The real paths of the eyaml keys.
    keys: Vec<PathBuf>,
}

impl Reader<'_> {
    /// Returns no files if the folder does not exist.
    fn folder(&self, relative: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Bundle> {
        let folder = self.root.join(relative);
        let is_key = |path: &str| {
            let real = || folder.join(path).canonicalize();
            !self.keys.is_empty() && real().is_ok_and(|it| self.keys.contains(&it))
        };
        match folder.is_dir() {
            true => folder::read(&folder, Links::Followed, &|it| wanted(it) && !is_key(it)),
            false => Ok(Bundle::default()),
        }
    }

    /// As in Puppet, a module in an earlier folder hides a whole module of the same name.
    fn modules(&self, entry: &Path, found: &mut BTreeMap<String, PathBuf>) -> Result<Bundle> {
        let folder = self.root.join(entry);
        let is_wanted = |path: &str| {
            let module = path.split('/').next().unwrap_or_default();
            let is_module = is_class_name(module) && (path != module || folder.join(path).is_dir());
            is_module && !found.contains_key(module) && is_part_of_module(path)
        };
        let modules = self.folder(entry, &is_wanted)?;
        let names = modules.iter().filter_map(|it| it.0.split('/').next());
        found.extend(names.map(|name| (name.into(), entry.into())));
        Ok(modules)
    }
}
