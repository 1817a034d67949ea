//! Decides whether an edit starts a new revision of a role's code, and whether that needs a restart.

use std::sync::Arc;

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::code::{CatalogTraits, Code};
use ancor_compiler::name::Digest;
use ancor_compiler::requirement::{Hook, Method};

use super::subject::{Base, Subject};
use super::{Preview, Previewer};
use crate::puppet::Puppet;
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
        let (mut code, mut traits) = self.choose_revision(subject);
        let catalogs = subject.samples.iter().filter_map(|it| it.new.as_ref());
        let compiled = catalogs.clone().filter(|it| it.error.is_none());
        if subject.is_edited
            && !subject.samples.is_empty()
            && compiled.clone().count() == subject.samples.len()
        {
            traits = CatalogTraits::default();
            code.secrets.clear();
        } else if subject.is_edited {
            code.secrets.extend(subject.role.role_config.code.secrets.clone());
        }
        if self.gains_from_drain(subject) {
            traits.restarts_for_members |= subject.restarts_for_members;
            traits.restarts_for_secrets |= subject.restarts_for_secrets;
            traits.restarts_for_certificates |= subject.restarts_for_certificates;
        }
        // A scaling changes the blueprint only for the sake of a drain or of a secret.
        for catalog in compiled.filter(|_| !self.occasion.keeps_spec()) {
            traits.data_files.extend(catalog.data_files.clone());
            traits.reloaded.extend(catalog.reloaded.clone());
            traits.restarting_commands.extend(catalog.restarting_commands.clone());
        }

        let name = subject.name;
        for (digest, plaintext) in
            catalogs.filter(|_| subject.is_masterless()).flat_map(|it| &it.secrets)
        {
            if let Some(reference) = self.known_secrets.get(digest) {
                code.secrets.insert(digest.clone(), reference.clone());
            } else if let Some(text) = plaintext {
                preview
                    .decrypted
                    .entry(name.clone())
                    .or_default()
                    .insert(digest.clone(), text.clone());
            }
        }
        let has_no_puppet = matches!(self.puppet, Puppet::Missing | Puppet::TurnedOff);
        if has_no_puppet && subject.is_masterless() && self.has_new_ciphertexts(subject) {
            preview.undecrypted.insert(name.clone());
        }
        if let Some(role) = preview.blueprint.roles.get_mut(name) {
            Arc::make_mut(&mut role.role_config).code = code;
            Arc::make_mut(&mut role.build).options.catalog = traits;
        }
    }

    /// Keeps a deployed revision if the edit leaves its members alone, and if it still makes the
    /// members of any other revision restart where they must. Otherwise starts a new one.
    fn choose_revision(&self, subject: &Subject) -> (Code, CatalogTraits) {
        let (current, traits) =
            (&subject.role.role_config.code, &subject.role.build.options.catalog);
        if subject.bases.is_empty() || self.occasion.keeps_spec() {
            return (current.clone(), traits.clone());
        }
        let effects = Vec::from_iter((0..subject.bases.len()).map(|base| effect(subject, base)));
        let bases = || subject.bases.iter().zip(effects.iter().copied());
        let restarts_others = |kept: &&RoleBlueprint| {
            let mut others = bases().filter(|it| it.1 == Effect::Restart);
            others.all(|(it, _)| it.code.needs_restart_for(&kept.role_config.code))
        };
        let unaffected = bases().filter(|it| it.1 == Effect::None).filter_map(|it| it.0.role);
        let is_current = |it: &&RoleBlueprint| it.role_config.code.revision == current.revision;
        if let Some(kept) = unaffected.filter(restarts_others).max_by_key(is_current) {
            let puppet_environment = current.puppet_environment.clone();
            let code = Code { puppet_environment, ..kept.role_config.code.clone() };
            return (code, kept.build.options.catalog.clone());
        }
        let former = Vec::from_iter(subject.bases.iter().map(|it| &it.code.revision));
        let edit = (former, subject.code.content(), &subject.role.role_config.data);
        let harmless =
            bases().filter(|it| it.1 != Effect::Restart).map(|it| it.0.code.revision.clone());
        let (revision, no_restart_from) = (Some(Digest::of(&edit)), harmless.collect());
        (Code { revision, no_restart_from, ..current.clone() }, traits.clone())
    }

    /// A lone instance that nothing imports cannot be withdrawn. Stopping it for each new member
    /// list would interrupt it for longer than Puppet's own restart does.
    fn gains_from_drain(&self, subject: &Subject) -> bool {
        let mut configs = self.blueprint.roles.values().map(|it| &it.role_config);
        subject.size > 1 || configs.any(|it| it.imports.contains_key(subject.name))
    }

    fn has_new_ciphertexts(&self, subject: &Subject) -> bool {
        let stored = self.environment.revisions().map(|it| &it.target.blueprint);
        let deployed = stored.filter_map(|it| it.predecessor_of(subject.name, subject.role));
        let files = deployed.filter_map(|it| self.bundles.get(it.build.options.files.as_ref()?));
        let new = environment::ciphertexts(subject.code);
        !new.is_empty() && !new.is_subset(&files.flat_map(environment::ciphertexts).collect())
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
    // Without a `reload` hook, new data restarts the members anyway.
    if changes().any(|it| it.restarts) && (has_new_files || build.hooks.contains_key(&Hook::Reload))
    {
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
