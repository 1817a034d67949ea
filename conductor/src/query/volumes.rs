//! Lists an environment's volumes.

use std::collections::HashMap;

use ancor_compiler::name::VolumeId;
use ancor_compiler::system::{Phase, SystemModel};

use super::VolumeRow;
use crate::state::Environment;

pub(crate) fn volume_rows(environment: &Environment) -> Vec<VolumeRow> {
    let holders = holders(&environment.model);
    let rows = environment.model.volumes.iter().map(|(id, it)| {
        let instance = holders.get(id).map(|it| it.to_string());
        let state = match (&instance, it.is_retained) {
            (Some(_), _) => "attached",
            (None, false) => "kept",
            (None, true) => "set_aside",
        };
        VolumeRow {
            name: id.clone(),
            role: it.role.clone(),
            index: it.index,
            volume: it.key.clone(),
            site: it.site.clone(),
            zone: it.zone.clone(),
            size: it.size,
            state: state.into(),
            instance,
            environment: environment.name.clone(),
        }
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|it| (it.role.clone(), it.index));
    rows
}

/// Maps each volume to the instance that has it attached, or else to the one that is about to.
fn holders(model: &SystemModel) -> HashMap<&VolumeId, &String> {
    let mut instances: Vec<_> =
        model.instances.values().filter(|it| !it.placement.volumes.is_empty()).collect();
    instances.sort_by_key(|it| (it.phase > Phase::Planned, !it.leaving));
    let placements = instances.into_iter().map(|it| &it.placement);
    placements.flat_map(|it| it.volumes.values().map(|mount| (&mount.id, &it.name))).collect()
}
