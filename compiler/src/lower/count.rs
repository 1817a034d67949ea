//! Decides how many instances each role gets.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use super::volume::ReusableVolumes;
use super::{Baseline, Intent, LowerError};
use crate::blueprint::Blueprint;
use crate::diagnostic::suggest;
use crate::name::RoleName;
use crate::requirement::MAX_INSTANCES;

/// The counts that were set by scaling, after `intent` is applied.
pub(super) fn scaled(
    blueprint: &Blueprint,
    baseline: Baseline,
    renames: &BTreeMap<RoleName, RoleName>,
    intent: &Intent,
) -> Result<BTreeMap<RoleName, u32>, LowerError> {
    // A count lasts as long as the role has instances. Otherwise, undoing a failed change that
    // dropped the role would shrink it.
    let mut scaled = BTreeMap::new();
    if let Some(previous) = baseline.previous {
        let live: HashSet<_> =
            baseline.model.instances.values().map(|it| &it.placement.role).collect();
        let stays = |role| {
            blueprint.roles.contains_key(role) && previous.blueprint.roles.contains_key(role)
        };
        let renamed =
            previous.scaled.iter().map(|(role, it)| (renames.get(role).unwrap_or(role), it));
        let kept = renamed.filter(|(role, _)| live.contains(role) || stays(*role));
        scaled.extend(kept.map(|(role, &count)| (role.clone(), count)));
    }

    // A stable role that returns gets its old count, because its volumes record the membership.
    let returns = |name| baseline.previous.is_none_or(|it| !it.blueprint.roles.contains_key(name));
    for (name, role) in blueprint.roles.iter().filter(|(name, it)| it.is_stable && returns(*name)) {
        let is_new = baseline.model.instances.values().all(|it| it.placement.role != *name);
        let had = ReusableVolumes::new(baseline.model).last_used_indexes(name).len() as u32;
        if is_new && had > role.min {
            scaled.insert(name.clone(), had);
        }
    }

    // An environment that a restore creates gets an instance for each one that was backed up.
    if let (Intent::Restore(backups), None) = (intent, baseline.previous) {
        for backup in backups {
            let count = BTreeSet::from_iter(backup.archives.iter().map(|it| it.index)).len() as u32;
            if blueprint.roles.get(&backup.role).is_some_and(|it| count > it.min) {
                scaled.insert(backup.role.clone(), count);
            }
        }
    }

    let (name, count) = match (intent, baseline.previous) {
        (Intent::Scale(role, count), _) => (role, *count),
        (Intent::Remove(id), Some(previous)) => {
            // An instance that the previous target omitted has already been subtracted.
            let Some(placement) = previous.all().find(|it| it.id == *id) else {
                return Ok(scaled);
            };
            (&placement.role, Some(previous.count_of(&placement.role) as u32 - 1))
        }
        _ => return Ok(scaled),
    };
    let role = name.clone();
    let Some(bounds) = blueprint.roles.get(name) else {
        let help = suggest(name.as_str(), blueprint.roles.keys().map(RoleName::as_str));
        return Err(LowerError::UnknownRole { role, help });
    };
    match (count, bounds.min, bounds.max) {
        _ if bounds.is_external() => return Err(LowerError::External(role)),
        (Some(count), min, _) if count < min => {
            return Err(LowerError::BelowMin { role, count, min });
        }
        (Some(count), _, Some(max)) if count > max => {
            return Err(LowerError::AboveMax { role, count, max });
        }
        (Some(count), ..) => scaled.insert(role, count),
        (None, ..) => scaled.remove(name),
    };
    Ok(scaled)
}

/// The counts of the last change that finished, under the roles' current names.
pub(super) fn committed(
    baseline: Baseline,
    former_names: &BTreeMap<RoleName, BTreeSet<RoleName>>,
) -> BTreeMap<RoleName, u32> {
    let Some(committed) = baseline.committed else { return BTreeMap::new() };
    // The role of a job has no service, and so no uptime to keep.
    let serving = committed.blueprint.roles.iter().filter(|it| !it.1.build.method.is_for_job());
    let counts = serving.filter_map(|(name, _)| {
        let instances = committed.instances_of(name);
        let survivor = instances.iter().find_map(|it| baseline.model.instances.get(&it.id));
        // An unfinished change may have renamed the role and replaced all its instances.
        let renamed = || Some(former_names.iter().find(|(_, names)| names.contains(name))?.0);
        let now = survivor.map(|it| &it.placement.role).or_else(renamed).unwrap_or(name);
        (!instances.is_empty()).then(|| (now.clone(), instances.len() as u32))
    });
    counts.collect()
}

/// The indexes of each stable role that have served, and that every target since has kept.
pub(super) fn members(
    baseline: Baseline,
    renames: &BTreeMap<RoleName, RoleName>,
) -> BTreeMap<RoleName, BTreeSet<u32>> {
    let mut members: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    let Some(previous) = baseline.previous else { return members };
    for it in previous.all().filter(|it| it.is_stable) {
        if previous.limits.members.get(&it.role).is_some_and(|known| known.contains(&it.index))
            || baseline.model.has_served(&it.id)
        {
            let role = renames.get(&it.role).unwrap_or(&it.role);
            members.entry(role.clone()).or_default().insert(it.index);
        }
    }
    members
}

pub(super) fn counts<'a>(
    blueprint: &'a Blueprint,
    scaled: &BTreeMap<RoleName, u32>,
) -> Result<HashMap<&'a RoleName, u32>, LowerError> {
    let mut counts = HashMap::default();
    for (name, role) in &blueprint.roles {
        let wanted = scaled.get(name).copied().unwrap_or(role.min);
        counts.insert(name, wanted.min(role.max.unwrap_or(u32::MAX)).max(role.min));
    }
    if counts.values().map(|&count| u64::from(count)).sum::<u64>() > MAX_INSTANCES.into() {
        return Err(LowerError::TooMany);
    }
    for (importer, role) in blueprint.roles.iter().filter(|(name, _)| counts[name] > 0) {
        let mut imports = role.role_config.imports.iter();
        if let Some((role, _)) = imports.find(|(role, link)| !link.weak && counts[role] == 0) {
            let (role, importer) = (role.clone(), importer.clone());
            return Err(LowerError::NeededRoleEmpty { role, importer });
        }
    }
    Ok(counts)
}
