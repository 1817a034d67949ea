//! Reads a spec, its parameter values, and the folders and Puppet modules that it refers to.

pub mod confidential;
mod error;
pub mod folder;
mod puppet_environment;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ancor_compiler::arml::{self, Values};
use ancor_compiler::bundle::{self, Bundle};
use ancor_compiler::diagnostic::{Diagnostic, Source};
use ancor_compiler::requirement::{Method, Spec};
use ancor_compiler::resolve::{self, ResolveContext, Resolved, Sources};
use ancor_compiler::{ansible, puppet, yaml};
use ancor_sites::files::is_contained_path;
use serde_json::Value;

use crate::puppet::environment;
use crate::{Error, Result};
use error::SourceError;
use folder::Links;
use puppet_environment::read_modules;

/// The role implementations that come with `ancor`. `scripts/` has the folders that `files` can
/// name, `puppet/` is a module path, and `ansible/` has playbooks.
#[derive(Clone, Debug, Default)]
pub struct Library(pub Bundle);

/// Values for parameters, by name. Text is read as the declared type, and null unsets.
pub type ParameterValues = BTreeMap<String, Value>;

/// The folder beside a spec that holds Puppet modules. A Puppet environment is sent and stored under
/// this name too.
pub(crate) const MODULES: &str = "modules";

/// The text of a spec, and the folders that it can name.
pub struct SpecFile {
    source: Source,
    origin: Origin,
}

enum Origin {
    /// The folder that the spec's paths are relative to, and the spec's Puppet environment in it.
    Disk(PathBuf, Option<PathBuf>),
    /// Folders that were sent with the spec, by name. The local disk is never read in their place.
    Posted(BTreeMap<String, Bundle>),
}

pub struct CheckedFile<'a> {
    pub spec: Spec,
    /// Warnings and advice.
    pub diagnostics: Vec<Diagnostic>,
    origin: &'a Origin,
}

impl Library {
    pub fn scripts(&self, folder: &str) -> Bundle {
        self.0.folder(&format!("scripts/{}", folder.trim_end_matches('/')))
    }

    /// Returns an empty folder for each `files` of a spec that the library lacks. An environment
    /// stores only the folders of the chosen implementations, but resolving needs all to exist.
    pub(crate) fn placeholder_folders(&self, source: &Source) -> BTreeMap<String, Bundle> {
        let names = arml::paths_under(source, "files").into_iter();
        names.filter(|it| self.scripts(it).is_empty()).map(|it| (it, Bundle::default())).collect()
    }

    pub fn playbook(&self, name: &str) -> Bundle {
        let folder =
            self.0.folder(format!("ansible/{}", ansible::split(name).0).trim_end_matches('/'));
        filtered(&folder, |path| ansible::belongs_to(name, path))
    }

    pub fn modules(&self) -> Bundle {
        self.0.folder("puppet")
    }
}

impl SpecFile {
    pub fn read(path: &Path) -> Result<Self> {
        let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        let source = read_source(path)?;
        let is_environment =
            |it: &Path| folder.join(it).join(puppet_environment::SETTINGS).is_file();
        let environment = match arml::puppet_code(&source) {
            Some((code, _)) if is_environment(Path::new(&code)) => Some(code.into()),
            Some((code, span)) => {
                let message = format!("{} has no environment.conf", folder.join(code).display());
                let mut error = Diagnostic::error(&source, "missing-files", span, message);
                error.with_help(
                    "`code` names a Puppet environment, such as a control repository. An empty \
                     environment.conf is enough",
                );
                return Err(Error::Invalid(vec![error]));
            }
            None => Some(PathBuf::new()).filter(|it| is_environment(it)),
        };
        Ok(Self { source, origin: Origin::Disk(folder.into(), environment) })
    }

    /// Takes a spec from another machine, with the result of [`SpecFile::folders`] there.
    pub fn posted(source: Source, folders: BTreeMap<String, Bundle>) -> Result<Self> {
        for (name, files) in &folders {
            let (folder, mut paths) = (name.clone(), files.iter().map(|(path, _)| path));
            if let Some(path) =
                paths.find(|it| !is_contained_path(it) || files.below(it).next().is_some())
            {
                return Err(SourceError::InvalidPath { folder, path: path.into() }.into());
            }
            let mut links = files.iter().filter(|(_, file)| file.is_link);
            let escapes = |(path, link): &(&str, &bundle::File)| {
                link.link_target().and_then(|it| bundle::link_destination(path, it)).is_none()
            };
            if let Some((path, _)) = links.find(escapes) {
                return Err(SourceError::LinkLeavesFolder { folder, path: path.into() }.into());
            }
        }
        Ok(Self { source, origin: Origin::Posted(folders) })
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Reads the folders beside the spec that it may need.
    pub fn folders(&self) -> Result<BTreeMap<String, Bundle>> {
        let mut names = arml::paths_under(&self.source, "files");
        let spec =
            arml::check(&self.source, &Values { allow_missing: true, ..Values::default() }).spec;
        if spec.is_none_or(|it| ResolveContext::stateless().may_use_puppet(&it)) {
            names.insert(MODULES.into());
        }
        names.retain(|name| self.origin.has(name));
        let folders = names.into_iter().map(|name| Ok((name.clone(), self.origin.read(&name)?)));
        let playbooks = arml::paths_under(&self.source, "playbook").into_iter();
        let playbooks =
            playbooks.filter_map(|name| Some(self.origin.playbook(&name)?.map(|it| (name, it))));
        let env_files = arml::paths_under(&self.source, "env_file")
            .into_iter()
            .filter_map(|name| self.origin.env_file(&name).ok().map(|it| Ok((name, it))));
        let mounts = arml::mounted_paths(&self.source).into_iter();
        let mounts = mounts
            .filter_map(|name| self.origin.mount(&name).ok().map(|it| Ok((mount_key(&name), it))));
        folders.chain(playbooks).chain(env_files).chain(mounts).collect()
    }

    pub(crate) fn parameters(&self) -> BTreeSet<String> {
        arml::parameters(&self.source).into_iter().map(|it| it.0.name).collect()
    }

    pub fn check(&self, values: &Values) -> Result<CheckedFile<'_>> {
        let arml::Checked { spec, diagnostics } = arml::check(&self.source, values);
        let Some(spec) = spec else { return Err(Error::Invalid(diagnostics)) };
        Ok(CheckedFile { spec, diagnostics, origin: &self.origin })
    }
}

impl Origin {
    /// Reads a playbook and the files that belong to it, or returns `None` if it does not exist.
    fn playbook(&self, name: &str) -> Option<Result<Bundle>> {
        match self {
            Origin::Disk(folder, _) => {
                let (root, wanted) =
                    (folder.join(ansible::split(name).0), |it: &str| ansible::belongs_to(name, it));
                folder.join(name).is_file().then(|| folder::read(&root, Links::Followed, &wanted))
            }
            Origin::Posted(folders) => folders.get(name).cloned().map(Ok),
        }
    }

    /// An `env_file` is sent with a spec as a folder of the same name, which has only that file.
    fn env_file(&self, name: &str) -> Result<Bundle, String> {
        match self {
            Origin::Disk(folder, _) => {
                let bytes = read_bounded(&folder.join(name)).map_err(|it| it.to_string())?;
                let file = bundle::File { bytes: bytes.into(), ..bundle::File::new("") };
                Ok(Bundle::from_iter([(resolve::ENV_FILE, file)]))
            }
            Origin::Posted(folders) => {
                folders.get(name).cloned().ok_or("no such file came with the spec".into())
            }
        }
    }

    fn mount(&self, name: &str) -> Result<Bundle, String> {
        match self {
            Origin::Disk(folder, _) => {
                folder::read_as(&folder.join(name), resolve::MOUNTED).map_err(|it| it.to_string())
            }
            Origin::Posted(folders) => {
                folders.get(&mount_key(name)).cloned().ok_or("it did not come with the spec".into())
            }
        }
    }

    fn has(&self, name: &str) -> bool {
        match self {
            Origin::Disk(_, Some(_)) if name == MODULES => true,
            Origin::Disk(folder, _) => folder.join(name).is_dir(),
            Origin::Posted(folders) => folders.contains_key(name),
        }
    }

    fn read(&self, name: &str) -> Result<Bundle> {
        match self {
            Origin::Disk(folder, Some(code)) if name == MODULES => {
                puppet_environment::read(folder, code)
            }
            Origin::Disk(folder, _) if name == MODULES => read_modules(&folder.join(name)),
            Origin::Disk(folder, _) => folder::read(&folder.join(name), Links::Kept, &|_| true),
            Origin::Posted(folders) => Ok(folders.get(name).cloned().unwrap_or_default()),
        }
    }
}

impl CheckedFile<'_> {
    /// Chooses implementations and returns the blueprint. If Puppet files have the same path, the
    /// one in `modules/` beside the spec wins, then the earliest in `module_path`, then the
    /// library's. Without a `module_path`, a missing class is assumed to exist.
    pub fn resolve(
        &self,
        context: &ResolveContext,
        module_path: Option<&[PathBuf]>,
        library: &Library,
    ) -> Result<Resolved> {
        let mut modules = Bundle::default();
        if context.may_use_puppet(&self.spec) {
            for folder in module_path.unwrap_or_default().iter().rev() {
                modules.overlay(read_modules(folder)?);
            }
            if self.origin.has(MODULES) {
                modules.overlay(self.origin.read(MODULES)?);
            }
            let own = std::mem::take(&mut modules);
            modules = self.library_modules(&own, context, library);
            modules.overlay(own);
        }
        let read = |name: &str| (name.to_owned(), self.script_folder(name, library));
        let folders = resolve::folders(&self.spec).into_keys().map(read).collect();
        let read = |name: &str| {
            let files = self.origin.playbook(name).unwrap_or_else(|| Ok(library.playbook(name)));
            (name.to_owned(), files.map_err(|error| error.to_string()))
        };
        let playbooks = resolve::playbooks(&self.spec).into_iter().map(read).collect();
        let read = |name: &str| (name.to_owned(), self.origin.env_file(name));
        let env_files = resolve::env_files(&self.spec).into_iter().map(read).collect();
        let read = |name: &str| (name.to_owned(), self.origin.mount(name));
        let sources = Sources {
            mounts: resolve::mounts(&self.spec).into_iter().map(read).collect(),
            folders,
            playbooks,
            env_files,
            modules,
            trusts_classes: module_path.is_none(),
        };
        resolve::resolve(&self.spec, &sources, context).map_err(|mut errors| {
            // The class may be in a module that has yet to be installed.
            if errors.iter().any(|it| it.code == "missing-class") {
                errors.extend(environment::check(&sources.modules, self.spec.source().name()));
            }
            Error::Invalid(errors)
        })
    }

    /// The library's modules, without the default hooks for classes that the user or a Puppet
    /// master provides. A class with the same name may run a different service.
    fn library_modules(&self, own: &Bundle, context: &ResolveContext, library: &Library) -> Bundle {
        let modules = library.modules();
        let with_master = self.spec.roles().iter().filter(|role| context.has_master(role));
        let classes =
            with_master.flat_map(|role| &role.implementations).filter_map(|it| it.method.class());
        let theirs: BTreeSet<_> =
            classes.filter_map(|class| puppet::manifest_of(&modules, class)).collect();
        let own_manifests = own.iter().map(|(path, _)| path).filter(|it| it.ends_with(".pp"));
        let manifests = own_manifests.chain(theirs.iter().map(String::as_str));
        let dropped: BTreeSet<_> = manifests.map(puppet::defaults_path).collect();
        filtered(&modules, |path| !dropped.contains(path))
    }

    /// Whether the resolved blueprint may contain files from the library.
    pub fn uses_library(&self, resolved: &Resolved) -> bool {
        resolved.blueprint.roles.values().any(|role| match &role.build.method {
            Method::Script { files, .. } => files.as_ref().is_some_and(|it| !self.origin.has(it)),
            Method::Ansible { playbook } => self.origin.playbook(playbook).is_none(),
            method => method.runs_puppet(),
        })
    }

    fn script_folder(&self, name: &str, library: &Library) -> Result<Bundle, String> {
        if self.origin.has(name) {
            return self.origin.read(name).map_err(|error| error.to_string());
        }
        let bundled = Some(library.scripts(name)).filter(|it| !it.is_empty());
        bundled.ok_or_else(|| match self.origin {
            Origin::Disk(folder, _) => format!("{} is not a folder", folder.join(name).display()),
            Origin::Posted(_) => "no such folder came with the spec".into(),
        })
    }
}

/// The name under which a mounted file or folder is sent. The same folder may also be a `files`.
pub(crate) fn mount_key(name: &str) -> String {
    format!("mounts:{name}")
}

pub(crate) fn filtered(bundle: &Bundle, keep: impl Fn(&str) -> bool) -> Bundle {
    bundle.iter().filter(|(path, _)| keep(path)).map(|(path, file)| (path, file.clone())).collect()
}

pub fn read_source(path: &Path) -> Result<Source> {
    Ok(yaml::decode(&path.to_string_lossy(), &read_bounded(path)?)?)
}

/// Reads at most one byte past the size limit, which is enough to refuse a large file.
fn read_bounded(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = |file: File| file.take(yaml::MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    File::open(path).and_then(read).map_err(Error::io("read", path))?;
    Ok(bytes)
}
