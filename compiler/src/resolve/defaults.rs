//! Reads the default settings of a class or a playbook from the `.ancor.yaml` file beside it.

use std::collections::BTreeMap;

use super::Sources;
use crate::bundle::Bundle;
use crate::diagnostic::Diagnostic;
use crate::requirement::{Method, Settings, Spec};
use crate::{arml, puppet};

type Loaded = Result<Settings, Vec<Diagnostic>>;

/// The defaults of each class and playbook in a spec, read once however many roles use them.
#[derive(Default)]
pub(super) struct Defaults<'a> {
    classes: BTreeMap<&'a str, Loaded>,
    playbooks: BTreeMap<&'a str, Loaded>,
}

impl<'a> Defaults<'a> {
    pub fn of(spec: &'a Spec, sources: &Sources) -> Self {
        let mut this = Self::default();
        for it in spec.roles().iter().flat_map(|role| &role.implementations) {
            if let Method::Puppet { class } = &it.method {
                this.classes.entry(class).or_insert_with(|| of_class(&sources.modules, class));
            } else if let Method::Ansible { playbook } = &it.method
                && let Some(Ok(files)) = sources.playbooks.get(playbook)
            {
                this.playbooks.entry(playbook).or_insert_with(|| of_playbook(files, playbook));
            }
        }
        this
    }

    pub fn get(&self, method: &Method) -> Option<&Loaded> {
        match method {
            Method::Puppet { class } => self.classes.get(class.as_str()),
            Method::Ansible { playbook } => self.playbooks.get(playbook.as_str()),
            _ => None,
        }
    }

    pub fn classes(&self) -> impl Iterator<Item = &'a str> {
        self.classes.keys().copied()
    }
}

/// If the class's defaults name another class under `like`, they are merged over that class's.
fn of_class(modules: &Bundle, class: &str) -> Loaded {
    let own = |class: &str| match puppet::manifest_of(modules, class) {
        Some(manifest) => read(modules, &puppet::defaults_path(&manifest)),
        None => Ok(Default::default()),
    };
    match own(class)? {
        (settings, Some(other)) => Ok(settings.over(own(&other)?.0)),
        (settings, None) => Ok(settings),
    }
}

/// `files` holds the contents of the playbook's folder.
fn of_playbook(files: &Bundle, playbook: &str) -> Loaded {
    Ok(read(files, &crate::ansible::defaults_name(playbook))?.0)
}

fn read(files: &Bundle, path: &str) -> Result<(Settings, Option<String>), Vec<Diagnostic>> {
    files.get(path).map_or(Ok(Default::default()), |file| arml::defaults(path, &file.bytes))
}
