//! Finds changes that replace a secret which an exporter shares with its importers.

use std::collections::{BTreeMap, BTreeSet};

use super::{Phase, SystemModel};
use crate::blueprint::RoleConfig;
use crate::name::RoleName;
use crate::target::Target;

impl SystemModel {
    /// The exporters that will, for part of the change, reject a secret that an importer holds.
    ///
    /// The safe way takes three changes: add a second secret to the exporter, move the importers to
    /// it, and drop the first. None of those counts as a swap.
    pub fn secret_swaps<'a>(&self, target: &'a Target) -> BTreeSet<&'a RoleName> {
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
                let Some(wanted) = target.blueprint.roles.get(exporter) else { continue };
                let mut importing = old(importer).filter(|it| it.imports.contains_key(exporter));
                if importing.any(|before| {
                    old(exporter).any(|it| {
                        is_swap(exporter, [before, &role.role_config], [it, &wanted.role_config])
                    })
                }) {
                    swaps.insert(exporter);
                }
            }
        }
        swaps
    }
}

/// Each pair is a role's config before and after the change. `name` is the exporter's name.
fn is_swap(name: &RoleName, importer: [&RoleConfig; 2], exporter: [&RoleConfig; 2]) -> bool {
    let ([sent, to_send], [accepted, to_accept]) =
        (importer.map(|it| it.secrets_for(name)), exporter.map(|it| it.secrets_for(name)));
    let (shared, to_share) = (&sent & &accepted, &to_send & &to_accept);
    let dropped: Vec<_> = shared.difference(&to_share).collect();
    let added: Vec<_> = to_share.difference(&shared).collect();
    let overlaps = dropped.iter().all(|it| to_accept.contains(*it))
        && added.iter().all(|it| accepted.contains(*it));
    !dropped.is_empty() && !added.is_empty() && !overlaps
}
