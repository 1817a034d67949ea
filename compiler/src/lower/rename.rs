//! Works out which roles a change renames.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;

use super::{Baseline, LowerError};
use crate::blueprint::Blueprint;
use crate::name::RoleName;

pub(super) struct Renames {
    /// The renames in this change, from old name to new name.
    pub now: BTreeMap<RoleName, RoleName>,
    /// Each role's earlier names, keyed by its name after this change.
    pub former_names: BTreeMap<RoleName, BTreeSet<RoleName>>,
}

/// A role takes over the instances of its `renamed_from`. It also takes over from a dropped role
/// that once had its name, so that a rollback or a reverted spec keeps the instances too.
pub(super) fn renames(blueprint: &Blueprint, baseline: Baseline) -> Result<Renames, LowerError> {
    let mut former_names = baseline.previous.map(|it| it.former_names.clone()).unwrap_or_default();
    let declared =
        blueprint.roles.iter().filter_map(|(new, role)| Some((role.renamed_from.as_ref()?, new)));
    let declared: Vec<_> = declared.collect();
    let mut now = BTreeMap::new();
    let model = baseline.model;
    let roles = model.instances.values().map(|it| &it.placement.role);
    let deployed: HashSet<_> =
        roles.chain(model.views.keys()).chain(model.firewalls.keys()).collect();
    let with_data: HashSet<_> =
        model.volumes.values().filter(|it| !it.is_retained).map(|it| &it.role).collect();
    let has_left_data =
        |old, new| with_data.contains(old) && !with_data.contains(new) && !deployed.contains(new);
    for &(old, new) in
        declared.iter().filter(|(old, new)| deployed.contains(old) || has_left_data(old, new))
    {
        if !deployed.contains(new) {
            now.insert(old.clone(), new.clone());
        } else if !former_names.get(new).is_some_and(|names| names.contains(old)) {
            return Err(LowerError::RenameClash { old: old.clone(), new: new.clone() });
        }
    }
    for (old, names) in &former_names {
        let is_free = |new: &&RoleName| {
            blueprint.roles.contains_key(*new)
                && !deployed.contains(new)
                && now.values().all(|it| it != *new)
        };
        let is_dropped =
            deployed.contains(old) && !blueprint.roles.contains_key(old) && !now.contains_key(old);
        if let Some(new) = names.iter().find(is_free).filter(|_| is_dropped) {
            now.insert(old.clone(), new.clone());
        }
    }

    for (old, new) in &now {
        if let Some((id, _)) = model.volumes.iter().find(|(_, it)| it.role == *new) {
            let (old, new, id) = (old.clone(), new.clone(), id.clone());
            return Err(LowerError::NameHasData { old, new, id });
        }
        let mut names = former_names.remove(old).unwrap_or_default();
        names.remove(new);
        names.insert(old.clone());
        former_names.insert(new.clone(), names);
    }
    for (old, new) in declared {
        former_names.entry(new.clone()).or_default().insert(old.clone());
    }
    former_names.retain(|role, _| deployed.contains(role) || blueprint.roles.contains_key(role));
    Ok(Renames { now, former_names })
}
