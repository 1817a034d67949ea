//! Decides whether an edit starts a new revision of a role's code, and whether that needs a restart.

use std::collections::BTreeSet;
use std::sync::Arc;

use ancor_compiler::code::{CatalogTraits, Code};
use ancor_compiler::name::Digest;
use ancor_compiler::requirement::{Hook, Method};

use super::subject::{Base, Subject};
use super::{Preview, Previewer};
use crate::puppet::environment::{self, PUPPETFILE};

/// What the edit does to the members that run one revision.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// The members need no new code. They are still reconfigured if their data changes.
    None,
    WhileServing,
    Restart,
}

impl Previewer {
    pub(super) fn revise(&self, subject: &Subject, preview: &mut Preview) {
        let effects = Vec::from_iter((0..subject.bases.len()).map(|base| effect(subject, base)));
        let with_effect = |wanted| {
            subject.bases.iter().zip(&effects).filter(move |it| *it.1 == wanted).map(|it| it.0)
        };
        let current = &subject.role.role_config.code;
        let unaffected = with_effect(Effect::None).filter_map(|it| it.role);
        let unaffected =
            unaffected.max_by_key(|it| it.role_config.code.revision == current.revision);
        let mut code = match unaffected {
            Some(deployed) => deployed.role_config.code.clone(),
            None if effects.is_empty() => current.clone(),
            None => {
                let former = Vec::from_iter(subject.bases.iter().map(|it| it.revision));
                let edit = (former, subject.code.content(), &subject.role.role_config.data);
                let harmless = with_effect(Effect::WhileServing).map(|it| it.revision.clone());
                let (revision, no_restart_from) = (Some(Digest::of(&edit)), harmless.collect());
                Code { revision, no_restart_from, ..current.clone() }
            }
        };
        code.puppet_environment = current.puppet_environment.clone();
        let mut traits = unaffected.unwrap_or(subject.role).build.options.catalog.clone();

        let catalogs =
            subject.samples.iter().map(|it| it.new.as_ref().filter(|it| it.error.is_none()));
        let is_checked = !subject.samples.is_empty() && catalogs.clone().all(|it| it.is_some());
        if subject.is_edited && is_checked {
            traits = CatalogTraits {
                restarts_for_members: subject.restarts_for_members
                    && self.gains_from_drain(subject),
                data_files: catalogs
                    .clone()
                    .flatten()
                    .flat_map(|it| it.data_files.clone())
                    .collect(),
                reloaded: catalogs.flatten().flat_map(|it| it.reloaded.clone()).collect(),
            };
            code.secrets.clear();
        } else if subject.is_edited && subject.is_masterless() {
            code.secrets.extend(current.secrets.clone());
            preview
                .undecrypted
                .extend(self.has_new_ciphertexts(subject).then(|| subject.name.clone()));
        }
        let compiled =
            subject.samples.iter().filter(|_| subject.is_masterless() && subject.is_edited);
        for (digest, plaintext) in
            compiled.filter_map(|it| it.new.as_ref()).flat_map(|it| &it.secrets)
        {
            if let Some(reference) = self.known_secrets.get(digest) {
                code.secrets.insert(digest.clone(), reference.clone());
            } else if let Some(text) = plaintext {
                preview
                    .decrypted
                    .entry(subject.name.clone())
                    .or_default()
                    .insert(digest.clone(), text.clone());
            }
        }

        if let Some(role) = preview.blueprint.roles.get_mut(subject.name) {
            Arc::make_mut(&mut role.role_config).code = code;
            Arc::make_mut(&mut role.build).options.catalog = traits;
        }
    }

    /// A lone instance that nothing imports cannot be withdrawn. Stopping it for each new member
    /// list would interrupt it for longer than Puppet's own restart does.
    fn gains_from_drain(&self, subject: &Subject) -> bool {
        let mut configs = self.blueprint.roles.values().map(|it| &it.role_config);
        subject.samples.len() > 1 || configs.any(|it| it.imports.contains_key(subject.name))
    }

    fn has_new_ciphertexts(&self, subject: &Subject) -> bool {
        let deployed = subject.bases.iter().filter_map(|it| it.role?.build.options.files.as_ref());
        let old: BTreeSet<_> = deployed
            .filter_map(|it| self.bundles.get(it))
            .flat_map(environment::ciphertexts)
            .collect();
        !environment::ciphertexts(subject.code).is_subset(&old)
    }
}

fn effect(subject: &Subject, at: usize) -> Effect {
    let (build, base) = (&subject.role.build, &subject.bases[at]);
    let Some(files) = &base.changed_files else { return effect_on_unknown_code(base) };
    let has_new_files = files.iter().any(|it| !is_unused_by_runs(it, &build.method));
    if !has_new_files && !base.has_new_data
        || base.role.is_some_and(|it| !it.build.is_compatible_with(build))
    {
        return Effect::None;
    }
    if !build.method.runs_puppet() {
        return if has_new_files { effect_of_playbook(subject) } else { Effect::None };
    }
    let samples = subject.samples.iter().filter(|it| it.base == Some(at));
    let diffs: Option<Vec<_>> = samples.clone().map(|it| it.changes.as_ref()).collect();
    let catalogs = samples.flat_map(|it| it.old.iter().chain(&it.new));
    let is_unseen = catalogs.flat_map(|it| &it.unseen).any(|it| files.contains(it));
    let Some(diffs) = diffs.filter(|it| !it.is_empty() && !is_unseen) else {
        return if has_new_files { Effect::Restart } else { Effect::None };
    };
    let changes = || diffs.iter().copied().flatten();
    if changes().any(|it| it.restarts) && (has_new_files || !build.restarts_on_change()) {
        Effect::Restart
    } else if has_new_files && changes().next().is_some() {
        Effect::WhileServing
    } else {
        Effect::None
    }
}

/// An agent's code was on its master until now, so there is nothing to compare with.
fn effect_on_unknown_code(base: &Base) -> Effect {
    let had_no_files = base.role.is_some_and(|it| it.build.options.files.is_none());
    if had_no_files { Effect::None } else { Effect::Restart }
}

/// Ansible cannot predict a run. With a `reload` hook, a playbook is meant to leave its service
/// running, unless it says otherwise.
fn effect_of_playbook(subject: &Subject) -> Effect {
    let mut tasks =
        subject.code.iter().filter(|it| it.0.ends_with(".yml") || it.0.ends_with(".yaml"));
    let may_restart = tasks.any(|(path, file)| {
        !path.ends_with(".ancor.yaml") && environment::text(file).contains("restart")
    });
    match subject.role.build.hooks.contains_key(&Hook::Reload) && !may_restart {
        true => Effect::WhileServing,
        false => Effect::Restart,
    }
}

/// Whether no run reads the file. A defaults file takes effect through the role's settings.
fn is_unused_by_runs(path: &str, method: &Method) -> bool {
    let is_at_top_of_module = method.runs_puppet() && path.matches('/').count() == 1;
    path == PUPPETFILE
        || path.ends_with(".ancor.yaml")
        || (is_at_top_of_module && path.ends_with(".md"))
}
