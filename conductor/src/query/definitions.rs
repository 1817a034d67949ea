//! Reads how an environment's roles are defined and connected, for the dashboard to draw and edit.

use std::collections::BTreeMap;

use ancor_compiler::diagnostic::Source;
use ancor_compiler::name::{ChannelName, RoleName};
use ancor_compiler::policy::Tracking;
use ancor_compiler::system::Firewall;

use super::ReadModel;
use crate::Result;
use crate::source::{Library, MODULES, SpecFile};
use crate::state::Context;
use crate::state::trace::Inputs;

pub struct Import<'a> {
    pub importer: &'a RoleName,
    pub exporter: &'a RoleName,
    pub channels: Vec<&'a ChannelName>,
    /// An observer's imports count as weak.
    pub is_weak: bool,
}

impl ReadModel {
    pub fn imports(&self) -> Vec<Import<'_>> {
        let mut all = Vec::new();
        for (importer, role) in self.target().into_iter().flat_map(|it| &it.blueprint.roles) {
            let used =
                role.role_config.imports.iter().map(|(role, it)| (role, &it.channels, it.weak));
            let observed = role.observes.iter().map(|(role, channels)| (role, channels, true));
            all.extend(used.chain(observed).map(|(exporter, channels, is_weak)| Import {
                importer,
                exporter,
                channels: channels.iter().collect(),
                is_weak,
            }));
        }
        all
    }

    /// Returns the firewall as it was last applied.
    pub fn firewall(&self, role: &RoleName) -> Option<&Firewall> {
        self.environment().model.firewalls.get(role).map(|it| &it.value)
    }

    pub fn tracking(&self, role: &str) -> Option<&Tracking> {
        self.target()?.blueprint.roles.get(role)?.policy.tracking.as_ref()
    }

    /// Returns the spec of the pending plan, or else of the latest change.
    pub fn spec_text(&self) -> Option<&str> {
        Some(&self.revision_with_spec()?.spec_source.as_ref()?.text)
    }
}

/// Combines a new text for an environment's spec with the files of its current spec.
pub async fn edited_spec(context: &Context, view: &ReadModel, text: &str) -> Result<SpecFile> {
    let (environment, revision) = (view.environment(), view.revision_with_spec());
    let Some((spec_source, (inputs, _))) =
        revision.and_then(|it| it.spec_source.as_ref().zip(Inputs::of(it)))
    else {
        return SpecFile::posted(Source::new("spec.yaml", text), BTreeMap::new());
    };
    let library = match &spec_source.library {
        Some(digest) => Library(environment.load_files(context.store(), digest).await?),
        None => Library::default(),
    };
    let mut folders =
        context.library.placeholder_folders(&Source::new("", spec_source.text.as_str()));
    folders.retain(|name, _| !inputs.files.contains_key(name));
    for (name, digest) in inputs.files {
        let modules = (name == MODULES).then(|| library.modules());
        let bundled = [library.scripts(&name), library.playbook(&name)].into_iter().chain(modules);
        // Files that came from the role library are left out, so that they still come from there.
        if bundled.into_iter().all(|it| it.digest() != digest) {
            folders.insert(name, environment.load_files(context.store(), &digest).await?);
        }
    }
    SpecFile::posted(Source::new(&spec_source.name, text), folders)
}
