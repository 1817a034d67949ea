//! Finds changes that replace a secret which an exporter shares with its importers.

use std::collections::{BTreeMap, BTreeSet};

use super::{Phase, Refusal, SystemModel};
use crate::blueprint::RoleConfig;
use crate::name::RoleName;
use crate::target::Target;

impl SystemModel {
    /// The exporters that will, for part of the change, reject a secret that an importer holds.
    ///
    /// The safe way is to add a second secret to the exporter, move the importers to it, and drop
    /// the first. That is no swap, whether it takes three changes or the phases of one.
    pub fn secret_swaps<'a>(&self, target: &'a Target) -> BTreeSet<&'a RoleName> {
        let mut swaps = &self.swapped_names(target) | &self.swapped_versions(target);
        swaps.extend(swapped_between_phases(target));
        swaps
    }

    /// Finds the secrets that get a new value in one step.
    fn swapped_versions<'a>(&self, target: &'a Target) -> BTreeSet<&'a RoleName> {
        if !target.role_configs().any(|it| it.has_credentials()) {
            return BTreeSet::new();
        }
        let mut configs = self.working_configs();
        for name in target.blueprint.roles.keys().filter(|it| target.count_of(it) > 0) {
            configs.entry(name).or_default().extend(target.first_config(name));
        }
        let mut swaps = BTreeSet::new();
        for importer in configs.values().flatten() {
            let exporters = importer.imports.keys();
            for (exporter, _) in exporters.filter_map(|it| target.blueprint.roles.get_key_value(it))
            {
                let theirs = configs.get(exporter).into_iter().flatten();
                let mut refusals = theirs.filter_map(|it| importer.refusal(exporter, it));
                swaps
                    .extend(refusals.any(|it| !matches!(it, Refusal::Role(_))).then_some(exporter));
            }
        }
        swaps
    }

    /// Finds the secrets that give way to others, such as a parameter with another value.
    fn swapped_names<'a>(&self, target: &'a Target) -> BTreeSet<&'a RoleName> {
        let mut in_use: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        if self.role_configs.values().any(|it| it.has_secrets()) {
            for it in self.instances.values().filter(|it| it.phase == Phase::Ready) {
                let digests = it.configs_in_use().map(|config| &config.role_config);
                in_use.entry(&it.placement.role).or_default().extend(digests);
            }
        }
        let old = |role| in_use.get(role).into_iter().flatten().map(|id| &*self.role_configs[*id]);
        let mut swaps = BTreeSet::new();
        for (importer, role) in &target.blueprint.roles {
            for exporter in role.role_config.imports.keys() {
                let [own, wanted] = [importer, exporter].map(|it| target.first_config(it));
                let Some((own, wanted)) = own.zip(wanted) else { continue };
                let mut importing = old(importer).filter(|it| it.imports.contains_key(exporter));
                if importing.any(|before| {
                    old(exporter).any(|it| is_swap(exporter, [before, own], [it, wanted]))
                }) {
                    swaps.insert(exporter);
                }
            }
        }
        swaps
    }
}

/// Finds the exporters that switch a parameter in one step between two phases. That happens to an
/// exporter that accepts one value, if it shares the parameter with one that accepts several.
fn swapped_between_phases(target: &Target) -> BTreeSet<&RoleName> {
    let running: BTreeSet<_> = target.instances.iter().map(|it| &it.role).collect();
    let mut swaps = BTreeSet::new();
    for nth in 0..target.phases.len() {
        let configs =
            |role| Some([target.config_after(nth, role)?, target.config_after(nth + 1, role)?]);
        for importer in running.iter().filter_map(|it| configs(it)) {
            let exporters = importer[1].imports.keys().filter(|it| running.contains(it));
            swaps.extend(
                exporters
                    .filter(|name| configs(name).is_some_and(|it| is_swap(name, importer, it))),
            );
        }
    }
    swaps
}

/// Each pair is a role's config before and after the change. `name` is the exporter's name.
fn is_swap(name: &RoleName, importer: [&RoleConfig; 2], exporter: [&RoleConfig; 2]) -> bool {
    let ([sent, to_send], [accepted, to_accept]) =
        (importer.map(|it| it.secrets_sent_to(name)), exporter.map(|it| it.secrets_for(name)));
    let (shared, to_share) = (&sent & &accepted, &to_send & &to_accept);
    let dropped: Vec<_> = shared.difference(&to_share).collect();
    let added: Vec<_> = to_share.difference(&shared).collect();
    let overlaps = dropped.iter().all(|it| to_accept.contains(*it))
        && added.iter().all(|it| accepted.contains(*it));
    !dropped.is_empty() && !added.is_empty() && !overlaps
}
