//! Works out what a change does to each role's Puppet catalog or playbook, before it is planned.
//!
//! 1. `subject` finds the files that have changed for each role, and chooses the members to compile.
//! 2. `catalogs` compiles those members' catalogs, as they are now and as they will be.
//! 3. `revision` decides from the difference whether the role is left alone, reconfigured while it
//!    serves, or drained first. It records that in the blueprint, where the planner finds it.
//!
//! `staging` does this for a stored environment.

mod catalogs;
mod credentials;
mod failure;
mod revision;
mod staging;
mod subject;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::name::{Digest, InstanceId, RoleName};
use ancor_compiler::plan::ResourceChange;
use ancor_compiler::requirement::Method;
use ancor_compiler::system::SystemModel;
use serde_json::Value;

use crate::Result;
use crate::error::first_few;
use crate::puppet::Puppet;
use crate::puppet::environment::{self, Origins};
use crate::state::{Environment, Vault};
pub(super) use staging::preview_proposal;
use subject::Subject;
pub(crate) use subject::is_elsewhere;

/// Everything that a preview needs. It does no I/O except for running Puppet.
pub(crate) struct Previewer {
    pub puppet: Puppet,
    pub occasion: Occasion,
    pub spec_name: String,
    pub environment: Environment,
    /// The new blueprint, whose roles still have their deployed revisions.
    pub blueprint: Blueprint,
    /// The model after the change. Without it, no catalog is compiled.
    pub after: Option<SystemModel>,
    /// The old and the new files of every Puppet and Ansible role.
    pub bundles: BTreeMap<Digest, Bundle>,
    pub facts: HashMap<InstanceId, Value>,
    /// The eyaml values that have been decrypted before, as in `Code::secrets`.
    pub known_secrets: BTreeMap<String, String>,
    /// `None` without a stored environment, which is when no secret is decrypted.
    pub vault: Option<Vault>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    /// A new spec. An error in a catalog refuses it.
    Edit,
    /// A spec that is being checked, although some of its parameters have no value.
    IncompleteEdit,
    /// A rollback, which must work whatever Puppet says.
    Rollback,
    /// Only members come and go.
    Membership,
    /// Only secrets and certificates change.
    Rotation,
}

impl Occasion {
    fn keeps_spec(self) -> bool {
        matches!(self, Occasion::Membership | Occasion::Rotation)
    }
}

#[derive(Default)]
pub(crate) struct Preview {
    pub blueprint: Blueprint,
    pub catalogs: Vec<ResourceChange>,
    pub notes: Vec<String>,
    /// Errors in the code, and warnings about catalogs that could not be checked.
    pub diagnostics: Vec<Diagnostic>,
    /// The eyaml values that were just decrypted, by role and digest. The caller must seal them.
    pub decrypted: BTreeMap<RoleName, BTreeMap<String, String>>,
    /// The roles that may need a new eyaml value, which there is no Puppet to decrypt.
    pub undecrypted: BTreeSet<RoleName>,
}

impl Previewer {
    pub fn run(&self) -> Result<Preview> {
        let mut preview = Preview { blueprint: self.blueprint.clone(), ..Preview::default() };
        let mut subjects = self.subjects();
        preview.diagnostics = self.check_environment(&subjects);
        if !preview.diagnostics.is_empty() {
            return Ok(preview);
        }
        self.compile(&mut subjects)?;
        for subject in &subjects {
            self.report_failure(subject, &mut preview);
            preview.catalogs.extend(subject.merged_changes());
            self.revise(subject, &mut preview);
        }
        preview.notes.extend(self.changed_files(&subjects));
        preview.notes.extend(self.unchecked_roles(&subjects));
        Ok(preview)
    }

    /// A master has its own modules and data, so only code that instances apply is checked.
    fn check_environment(&self, subjects: &[Subject]) -> Vec<Diagnostic> {
        let is_edit = matches!(self.occasion, Occasion::Edit | Occasion::IncompleteEdit);
        let mut applied = subjects.iter().filter(|it| is_edit && it.is_masterless());
        applied.next().map(|it| environment::check(it.code, &self.spec_name)).unwrap_or_default()
    }

    fn changed_files(&self, subjects: &[Subject]) -> BTreeSet<String> {
        let note = |subject: &Subject| {
            let (paths, origins) = (subject.changed_files(), Origins::of(subject.code));
            let (code, paths): (_, Vec<_>) = match &subject.role.build.method {
                Method::Ansible { playbook } => {
                    (format!("the playbook {playbook}"), paths.into_iter().cloned().collect())
                }
                _ => {
                    let shown = paths.iter().map(|it| origins.path(it).display().to_string());
                    ("the Puppet code".into(), shown.collect())
                }
            };
            let listed = first_few(&paths, 10).join(", ");
            (!paths.is_empty()).then(|| format!("these files of {code} have changed: {listed}"))
        };
        subjects.iter().filter_map(note).collect()
    }

    fn unchecked_roles(&self, subjects: &[Subject]) -> Option<String> {
        let edited =
            subjects.iter().filter(|it| it.role.build.method.runs_puppet() && it.is_edited);
        let has_new_code = edited.clone().any(|it| !it.changed_files().is_empty());
        let why = match self.puppet {
            Puppet::At(_) => return None,
            Puppet::TurnedOff if !has_new_code => return None,
            Puppet::TurnedOff => "ANCOR_PUPPET is `off`",
            Puppet::Missing => "this machine has no Puppet",
            Puppet::NotAllowed => {
                "a server compiles code only for a token with the `operate` scope"
            }
        };
        let roles = Vec::from_iter(edited.map(|it| it.name.to_string()));
        let listed = first_few(&roles, 10).join(", ");
        let effect =
            if has_new_code { ". The edit is assumed to restart their services" } else { "" };
        (!roles.is_empty())
            .then(|| format!("the Puppet code of {listed} was not checked, because {why}{effect}"))
    }
}

/// Whether the blueprint has code that a preview looks at.
pub(crate) fn has_code(blueprint: &Blueprint) -> bool {
    let mut builds = blueprint.roles.values().map(|it| &it.build);
    builds.any(|it| it.method.manages_machine() && it.options.files.is_some())
}

/// Whether a preview would run Puppet, and so needs the model after the change.
pub(crate) fn will_compile(puppet: &Puppet, blueprint: &Blueprint) -> bool {
    let mut builds = blueprint.roles.values().map(|it| &it.build);
    matches!(puppet, Puppet::At(_))
        && builds.any(|it| it.method.runs_puppet() && it.options.files.is_some())
}
