//! Reads the default settings of a class or a playbook from the `.ancor.yaml` file beside it.

use std::collections::{BTreeMap, BTreeSet};

use super::Sources;
use crate::bundle::Bundle;
use crate::diagnostic::Diagnostic;
use crate::requirement::{Method, Settings, Spec};
use crate::{arml, puppet};

type Loaded = Result<Settings, Vec<Diagnostic>>;

/// The defaults of each class and playbook in a spec, read once however many roles use them.
pub(super) type Defaults<'a> = BTreeMap<&'a Method, Loaded>;

pub(super) fn read_all<'a>(spec: &'a Spec, sources: &Sources) -> Defaults<'a> {
    let methods: BTreeSet<_> = spec.implementations().map(|it| &it.method).collect();
    let load = |method: &Method| match method {
        Method::Puppet { class } => Some(of_class(&sources.modules, class)),
        Method::Ansible { playbook } => {
            Some(of_playbook(sources.playbooks.get(playbook)?.as_ref().ok()?, playbook))
        }
        _ => None,
    };
    methods.into_iter().filter_map(|it| Some((it, load(it)?))).collect()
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
