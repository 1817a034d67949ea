//! The inputs of a traced change: the specs before and after it, and its intent.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::credentials::Rotation;
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::{Digest, InstanceId, RoleName};
use ancor_compiler::policy::Remedy;
use ancor_compiler::requirement::Method;
use ancor_compiler::secret;
use ancor_compiler::system::{Failure, Faults, SystemModel};
use ancor_compiler::target::{Purpose, Target};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Label, Trace};
use crate::Result;
use crate::source::{Library, MODULES, ParameterValues, SpecFile, mount_key};
use crate::state::{Environment, Revision, SpecSource};

/// The name of the file in the bundle that holds a spec's text.
const SPEC: &str = "spec";

/// A spec, with the parameter values and files that it was deployed with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = TraceInputs)]
pub struct Inputs {
    /// The spec's path, as the user typed it.
    pub name: String,
    pub spec: Digest,
    /// The parameter values. A secret value is replaced with a placeholder.
    #[schema(value_type = Object)]
    pub values: ParameterValues,
    /// The instance counts that had been set manually.
    #[schema(value_type = BTreeMap<String, u32>)]
    pub scaled: BTreeMap<RoleName, u32>,
    /// The digests of the spec's folders and playbooks, by their names in the spec.
    pub files: BTreeMap<String, Digest>,
}

/// An intent that names instances as a [`Label`] does, so that it applies to any environment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum TracedIntent {
    Spec,
    Scale { role: RoleName, count: Option<u32> },
    Remove { instance: String },
    Replace { instances: BTreeSet<String> },
    Rotate { instances: BTreeSet<String> },
    RotateSecrets(Rotation),
    Restart { instances: BTreeSet<String> },
    Converge { reruns: BTreeSet<String>, restarts: BTreeSet<String> },
    Repair { instances: BTreeMap<String, Option<Remedy>> },
    Teardown,
}

impl Inputs {
    /// Also returns the bundle that holds the spec's text.
    pub(crate) fn of(revision: &Revision) -> Option<(Self, Bundle)> {
        let (inputs, text) = Self::new(revision.spec_source.as_ref()?, &revision.target.blueprint);
        Some((Self { scaled: revision.target.scaled.clone(), ..inputs }, text))
    }

    pub(crate) fn new(spec_source: &SpecSource, blueprint: &Blueprint) -> (Self, Bundle) {
        let text = Bundle::from_iter([(SPEC, File::new(&spec_source.text))]);
        let files = blueprint.roles.values().filter_map(|role| {
            let name = match &role.build.method {
                Method::Script { files, .. } => files.clone()?,
                Method::Ansible { playbook } => playbook.clone(),
                // One bundle holds all the mounts of an image, each under its position.
                Method::Image(container) => mount_key(
                    &serde_json::json!(Vec::from_iter(container.mounts.values())).to_string(),
                ),
                _ => MODULES.into(),
            };
            Some((name, role.build.options.files.clone()?))
        });
        let env_files = blueprint.roles.values().filter_map(|it| it.build.options.env_file.clone());
        let values = spec_source.values.clone().into_iter();
        let inputs = Self {
            name: spec_source.name.clone(),
            spec: text.digest(),
            values: values.map(|(name, it)| (name, secret::concealed(it))).collect(),
            scaled: BTreeMap::new(),
            files: files.chain(env_files).collect(),
        };
        (inputs, text)
    }

    /// Names each input that differs in `other`.
    pub(crate) fn differences(&self, other: &Inputs) -> Vec<String> {
        let mut found = Vec::from_iter((self.spec != other.spec).then(|| "the spec".into()));
        let files = self.files.iter().filter(|it| other.files.get(it.0).is_some_and(|d| d != it.1));
        found.extend(files.map(|(name, _)| format!("the files of `{name}`")));
        let names: BTreeSet<_> = self.values.keys().chain(other.values.keys()).collect();
        let values = names.into_iter().filter(|it| self.values.get(*it) != other.values.get(*it));
        found.extend(values.map(|name| format!("the parameter `{name}`")));
        found
    }
}

impl Trace {
    pub(crate) fn spec_file(&self, inputs: &Inputs, library: &Library) -> Result<SpecFile> {
        let text = self.content(&inputs.spec)?.get(SPEC).map(|it| it.bytes.clone());
        let source = Source::new(&inputs.name, String::from_utf8_lossy(&text.unwrap_or_default()));
        let mut folders = library.placeholder_folders(&source);
        for (name, digest) in &inputs.files {
            let (content, list) = (self.content(digest)?, name.strip_prefix(&mount_key("")));
            let Some(mounts) = list.and_then(|it| serde_json::from_str::<Vec<String>>(it).ok())
            else {
                folders.insert(name.clone(), content);
                continue;
            };
            for (position, source) in mounts.iter().enumerate() {
                folders.insert(mount_key(source), content.folder(&position.to_string()));
            }
        }
        SpecFile::posted(source, folders)
    }
}

impl TracedIntent {
    /// Returns `None` for a change that resumes an unfinished change, or cannot be replayed.
    pub(crate) fn of(environment: &Environment, intent: &Intent, target: &Target) -> Option<Self> {
        let slot = |id: &InstanceId| environment.model.instances.get(id).map(Label::slot);
        let slots = |ids: &BTreeSet<InstanceId>| ids.iter().filter_map(slot).collect();
        let is_same = |it: &Revision| {
            it.target.blueprint.without_versions() == target.blueprint.without_versions()
        };
        Some(match intent {
            Intent::Apply | Intent::Resume | Intent::Retry(_) | Intent::Teardown
                if environment.active.as_ref().is_some_and(is_same) =>
            {
                return None;
            }
            // A replay has no repository.
            Intent::Backup(_) | Intent::Restore(_) => return None,
            _ if target.purpose == Purpose::Teardown => Self::Teardown,
            Intent::Scale(role, count) => Self::Scale { role: role.clone(), count: *count },
            Intent::Remove(id) => Self::Remove { instance: slot(id)? },
            Intent::Replace(ids) => Self::Replace { instances: slots(ids) },
            Intent::Rotate(ids) => Self::Rotate { instances: slots(ids) },
            Intent::RotateSecrets(rotation) => Self::RotateSecrets(rotation.clone()),
            Intent::Restart(ids) | Intent::Suspend(ids) => Self::Restart { instances: slots(ids) },
            Intent::Converge { reruns, restarts } => {
                Self::Converge { reruns: slots(reruns), restarts: slots(restarts) }
            }
            Intent::Repair(faults) => {
                let failed = faults.failed.iter().filter_map(|it| Some((slot(it.0)?, it.1.remedy)));
                Self::Repair { instances: failed.collect() }
            }
            _ => Self::Spec,
        })
    }

    /// Translates the intent to the instances of `model`. Returns `None` for [`Self::Spec`].
    pub(crate) fn intent(&self, model: &SystemModel) -> Option<Intent> {
        let id = |slot: &String| {
            let found = model.instances.values().find(|it| Label::slot(it) == *slot);
            found.map(|it| it.placement.id.clone())
        };
        let ids = |slots: &BTreeSet<String>| slots.iter().filter_map(id).collect();
        Some(match self {
            Self::Spec => return None,
            Self::Scale { role, count } => Intent::Scale(role.clone(), *count),
            Self::Remove { instance } => id(instance).map_or(Intent::Resume, Intent::Remove),
            Self::Replace { instances } => Intent::Replace(ids(instances)),
            Self::Rotate { instances } => Intent::Rotate(ids(instances)),
            Self::RotateSecrets(rotation) => Intent::RotateSecrets(rotation.clone()),
            Self::Restart { instances } => Intent::Restart(ids(instances)),
            Self::Converge { reruns, restarts } => {
                Intent::Converge { reruns: ids(reruns), restarts: ids(restarts) }
            }
            Self::Repair { instances } => {
                let failed = instances.iter().filter_map(|(slot, &remedy)| {
                    Some((id(slot)?, Failure { why: "the trace records a failure".into(), remedy }))
                });
                Intent::Repair(Faults { failed: failed.collect(), ..Faults::default() })
            }
            Self::Teardown => Intent::Teardown,
        })
    }
}
