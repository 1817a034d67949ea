//! Gives a new instance the volumes of its index, or new volumes if the index has none.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use super::LowerError;
use super::placement::Placer;
use crate::blueprint::RoleBlueprint;
use crate::name::{RoleName, VolumeId};
use crate::system::{SystemModel, Volume};
use crate::target::{Mount, Placement};

/// The volumes that new instances can reuse, by role, index and key.
pub(super) struct ReusableVolumes<'a> {
    volumes: HashMap<(&'a RoleName, u32, &'a str), (&'a VolumeId, &'a Volume)>,
    /// The volumes of both instances in a failover, which no new instance may take.
    pub reserved: HashSet<VolumeId>,
}

impl<'a> ReusableVolumes<'a> {
    pub fn new(model: &'a SystemModel) -> Self {
        let in_use = model.volumes.iter().filter(|(_, it)| !it.is_retained);
        let volumes = in_use.map(|(id, it)| ((&it.role, it.index, it.key.as_str()), (id, it)));
        let replicas =
            model.instances.values().filter(|it| it.promoted_to.is_some()).map(|it| &it.placement);
        let reserved = replicas.flat_map(|replica| {
            let is_replicas =
                |id: &VolumeId| model.volumes.get(id).is_some_and(|it| it.role == replica.role);
            replica.volumes.values().map(|it| it.id.clone()).filter(is_replicas)
        });
        Self { volumes: volumes.collect(), reserved: reserved.collect() }
    }

    fn get(&self, role: &RoleName, index: u32, key: &str) -> Option<(&'a VolumeId, &'a Volume)> {
        self.volumes.get(&(role, index, key)).copied().filter(|it| !self.reserved.contains(it.0))
    }

    /// The indexes that a role had when it last ran.
    pub fn last_used_indexes(&self, role: &RoleName) -> BTreeSet<u32> {
        let own = self.volumes.values().map(|it| it.1).filter(|it| it.role == *role);
        own.filter(|it| !it.is_outlived).map(|it| it.index).collect()
    }

    /// Any one of the volumes that hold an index's data.
    pub fn of_index(
        &self,
        name: &RoleName,
        role: &RoleBlueprint,
        index: u32,
    ) -> Option<(&'a VolumeId, &'a Volume)> {
        role.build.volumes.keys().find_map(|key| self.get(name, index, key))
    }
}

impl Placer<'_> {
    pub(super) fn mounts(
        &self,
        role: &RoleBlueprint,
        at: &Placement,
    ) -> Result<BTreeMap<String, Mount>, LowerError> {
        let mount = |(key, path): (&String, &String)| {
            let usual_id = format!("{}-{key}", at.name);
            let id = match self.reusable.get(&at.role, at.index, key) {
                Some((id, volume)) if volume.site == at.site => id.clone(),
                // A replica's data is only a copy, so a replica may move and start empty.
                Some((id, volume)) if !self.blueprint.is_replica(&at.role) => {
                    let (role, from, to) = (at.role.clone(), volume.site.clone(), at.site.clone());
                    return Err(LowerError::DataMoves { role, id: id.clone(), from, to });
                }
                // A stable instance reuses its name, so the usual volume id may be taken.
                _ if self.baseline.model.volumes.contains_key(usual_id.as_str()) => {
                    format!("{usual_id}-{}", self.baseline.revision).as_str().into()
                }
                _ => usual_id.as_str().into(),
            };
            let folder = self.sites[&at.site].volume_folder.as_ref();
            let path = folder.map_or_else(|| path.clone(), |folder| format!("{folder}/{id}"));
            Ok((key.clone(), Mount { id, path }))
        };
        role.build.volumes.iter().map(mount).collect()
    }

    pub(super) fn check_volume_sizes(
        &self,
        role: &RoleBlueprint,
        at: &Placement,
    ) -> Result<(), LowerError> {
        // A promoted replica may bring a larger volume than its new role asks for.
        let before = self.baseline.previous.and_then(|it| it.blueprint.roles.get(&at.role));
        for (key, Mount { id, .. }) in &at.volumes {
            let asked = role.build.options.sizes[key];
            let has = self.baseline.model.volumes.get(id).map(|it| it.size);
            let is_new =
                before.and_then(|it| it.build.options.sizes.get(key)).is_none_or(|&it| asked < it);
            let was_lowered = is_new && *self.intent == super::Intent::Apply;
            if let Some(has) = has.filter(|&has| asked < has && was_lowered) {
                let (role, id) = (at.role.clone(), id.clone());
                return Err(LowerError::Shrinks { role, id, has, asked });
            }
        }
        Ok(())
    }
}
