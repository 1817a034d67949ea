//! Finds and checks the files of an implementation: a folder of scripts, a playbook or a class.

use super::{ResolveContext, Resolver};
use crate::bundle::Bundle;
use crate::diagnostic::{Span, suggest};
use crate::name::Digest;
use crate::requirement::{Implementation, Method, Role, Settings};
use crate::{ansible, emit, puppet};

/// What an implementation's files contribute to its build.
#[derive(Clone, Default)]
pub(super) struct LoadedFiles {
    pub files: Option<Digest>,
    pub content: Option<Digest>,
    pub defaults: Settings,
}

impl<'a> Resolver<'a> {
    /// Returns the implementation's method at the role's sites, and what its files contribute.
    pub(super) fn load_files(
        &mut self,
        role: &Role,
        implementation: &'a Implementation,
        context: &ResolveContext,
    ) -> Option<(Method, LoadedFiles)> {
        let Implementation { method, span, .. } = implementation;
        let loaded = match method {
            Method::Script { files: None, .. }
            | Method::External { .. }
            | Method::UserData { .. } => Some(LoadedFiles::default()),
            // The master's copy of the class runs. A local copy supplies defaults and, if it is in
            // a Puppet environment, is previewed in place of the master's.
            Method::Puppet { class } if context.has_master(role) => {
                let modules = &self.sources.modules;
                let is_here = puppet::has_environment(modules)
                    && puppet::manifest_of(modules, class).is_some();
                let files = is_here.then(|| self.add_modules());
                let loaded = LoadedFiles { files, content: None, defaults: self.defaults(method)? };
                return Some((Method::Agent { class: class.clone() }, loaded));
            }
            Method::Image(container) => return self.load_image(role, container, *span),
            Method::Script { files: Some(name), .. } => self.folders.get(name.as_str()).cloned(),
            _ if self.loaded.contains_key(method) => self.loaded[method].clone(),
            Method::Ansible { playbook } => self.load_playbook(playbook, *span),
            Method::Puppet { class } | Method::Agent { class } => self.load_class(class, *span),
        };
        self.loaded.entry(method).or_insert_with(|| loaded.clone());
        Some((method.clone(), loaded?))
    }

    pub(super) fn add_bundle(&mut self, bundle: &Bundle) -> Digest {
        let digest = bundle.digest();
        self.bundles.insert(digest.clone(), bundle.clone());
        digest
    }

    pub(super) fn add_folder(&mut self, name: &'a str, span: Span) {
        let bundle = match self.sources.folders.get(name) {
            Some(Ok(bundle)) => bundle,
            unread => {
                let cause = unread.and_then(|it| it.as_ref().err());
                let cause = cause.map_or("it was not read", String::as_str);
                let message = format!("cannot use the folder `{name}`: {cause}");
                let help = "`files` names a folder beside the spec, or in the role library";
                return self.error("missing-files", span, message, help);
            }
        };
        let (files, content) = (Some(self.add_bundle(bundle)), Some(bundle.content()));
        self.folders.insert(name, LoadedFiles { files, content, ..LoadedFiles::default() });
    }

    pub(super) fn check_templates(&mut self, name: &str, it: &Implementation) {
        let Some(Ok(files)) = self.sources.folders.get(name) else { return };
        let folder = emit::Folder { files, templates: it.method.templates() };
        for path in folder.paths_without_template() {
            let message =
                format!("`templates` has `{path}`, but `{name}` has no `.hbs` file there");
            let help = "list files like `app.conf.hbs`, or folders, by their paths within `files`";
            self.error("bad-template", it.span, message, help);
        }
        if let Err(error) = folder.check_syntax() {
            let help = format!("write `\\{{{{` for a literal `{{{{`. {}", emit::NOT_A_TEMPLATE);
            self.error("bad-template", it.span, format!("in `{name}`, {error}"), &help);
        }
    }

    fn defaults(&mut self, method: &Method) -> Option<Settings> {
        let read = self.shipped_defaults.get(method)?.clone();
        read.map_err(|errors| self.errors.extend(errors)).ok()
    }

    fn load_playbook(&mut self, playbook: &str, span: Span) -> Option<LoadedFiles> {
        let cause = match self.sources.playbooks.get(playbook) {
            Some(Ok(files)) if files.get(ansible::split(playbook).1).is_some() => {
                let defaults = self.defaults(&Method::Ansible { playbook: playbook.into() })?;
                let files = Some(self.add_bundle(files));
                return Some(LoadedFiles { files, content: None, defaults });
            }
            Some(Err(cause)) => cause.as_str(),
            _ => "there is no such file",
        };
        let help = "`playbook` names a file beside the spec, or in the role library";
        let message = format!("cannot use the playbook `{playbook}`: {cause}");
        self.error("missing-files", span, message, help);
        None
    }

    fn load_class(&mut self, class: &str, span: Span) -> Option<LoadedFiles> {
        let modules = &self.sources.modules;
        if puppet::manifest_of(modules, class).is_none() {
            if !self.sources.trusts_classes {
                self.report_missing(modules, class, span);
                return None;
            }
            self.trusted.insert(class.into());
        }
        let defaults = self.defaults(&Method::Puppet { class: class.into() })?;
        Some(LoadedFiles { files: Some(self.add_modules()), content: None, defaults })
    }

    fn add_modules(&mut self) -> Digest {
        let digest = self.modules.take().unwrap_or_else(|| self.add_bundle(&self.sources.modules));
        self.modules.insert(digest).clone()
    }

    fn report_missing(&mut self, modules: &Bundle, class: &str, span: Span) {
        let known = puppet::class_names(modules);
        let own = match puppet::has_environment(modules) {
            true => "the `modulepath` of environment.conf",
            false => "`modules/` beside the spec",
        };
        let help = format!(
            "{}\nClasses come from {own}, the site's `module_path`, and the role library.",
            suggest(class, known.iter().map(String::as_str))
        );
        self.error("missing-class", span, format!("there is no Puppet class `{class}`"), &help);
    }
}
