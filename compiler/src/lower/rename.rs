//! Which roles take over the instances of others.

use std::collections::{BTreeMap, HashSet};

use super::{Intent, LowerError, Origin};
use crate::blueprint::Blueprint;
use crate::name::RoleName;

/// New names by old. A `renamed_from` whose old name is not deployed has nothing left to do.
pub(super) fn renames(
    blueprint: &Blueprint,
    origin: Origin,
    intent: &Intent,
) -> Result<BTreeMap<RoleName, RoleName>, LowerError> {
    let mut wanted: BTreeMap<_, _> = declared(blueprint).collect();
    if let (Intent::Rollback, Some(previous)) = (intent, origin.previous) {
        let undone = declared(&previous.blueprint).map(|(old, new)| (new, old));
        let has = |role| blueprint.roles.contains_key(role);
        wanted.extend(undone.filter(|&(from, to)| has(to) && !has(from)));
    }
    if wanted.is_empty() {
        return Ok(BTreeMap::new());
    }

    let model = origin.model;
    let roles = model.instances.values().map(|it| &it.placement.role);
    let deployed: HashSet<_> =
        roles.chain(model.views.keys()).chain(model.firewalls.keys()).collect();
    let mut renames = BTreeMap::new();
    for (old, new) in wanted.into_iter().filter(|(old, _)| deployed.contains(old)) {
        let (old, new) = (old.clone(), new.clone());
        if deployed.contains(&new) || renames.values().any(|taken| *taken == new) {
            return Err(LowerError::RenameClash { old, new });
        }
        renames.insert(old, new);
    }
    Ok(renames)
}

fn declared(blueprint: &Blueprint) -> impl Iterator<Item = (&RoleName, &RoleName)> {
    blueprint.roles.iter().filter_map(|(new, role)| Some((role.renamed_from.as_ref()?, new)))
}
