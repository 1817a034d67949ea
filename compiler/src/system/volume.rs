//! Volumes. A volume belongs to an index of a role, and outlives the instances at that index.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use super::{Key, SystemModel};
use crate::name::{InstanceId, RoleName, SiteName};
use crate::requirement::Size;
use crate::target::{Placement, Target};

/// A volume is recorded just before it is created.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub role: RoleName,
    pub index: u32,
    /// The volume's key in the role's `volumes`.
    pub key: String,
    pub site: SiteName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// The pool host that holds the volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Ipv4Addr>,
    pub size: Size,
    /// Whether another volume, such as a promoted replica's, has replaced this one. It is retained,
    /// but never given to a new instance.
    #[serde(rename = "is_set_aside")]
    pub is_retained: bool,
    /// Whether the role has run without this index. New instances prefer other volumes' indexes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outlived: bool,
    /// Whether an instance has been ready with this volume, so an empty volume cannot replace it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_data: bool,
    /// Whether every instance with this key mounts it. `role` is then its first user, and `index` 0.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_shared: bool,
}

impl SystemModel {
    pub(super) fn mark_outlived(&mut self, target: &Target) -> Vec<Key> {
        let mut touched = Vec::new();
        for (id, volume) in
            self.volumes.iter_mut().filter(|(_, it)| !it.is_outlived && !it.is_shared)
        {
            let instances = target.instances_of(&volume.role);
            let is_holder = |it: &Placement| (&it.role, it.index) == (&volume.role, volume.index);
            if !instances.is_empty()
                && instances.binary_search_by_key(&volume.index, |it| it.index).is_err()
                && !target.withdrawn.iter().chain(&target.suspended).any(is_holder)
            {
                volume.is_outlived = true;
                touched.push(Key::Volume(id.clone()));
            }
        }
        touched
    }

    /// Records these instances' volumes under their indexes, and retains any volume so displaced.
    pub(super) fn record_volumes<'a>(
        &mut self,
        ids: impl IntoIterator<Item = &'a InstanceId>,
    ) -> Vec<Key> {
        let (mut touched, mut places) = (Vec::new(), foldhash::HashMap::default());
        for instance in ids.into_iter().filter_map(|id| self.instances.get(id)) {
            let it = &instance.placement;
            for (key, mount) in &it.volumes {
                let asked = self.builds[&it.build].options.sizes.get(key).copied();
                let known = self.volumes.get(&mount.id);
                let size = asked.max(known.map(|it| it.size)).unwrap_or(Size(0));
                let volume = Volume {
                    role: known.filter(|_| mount.is_shared).map_or(&it.role, |it| &it.role).clone(),
                    index: if mount.is_shared { 0 } else { it.index },
                    is_shared: mount.is_shared,
                    key: key.clone(),
                    site: it.site.clone(),
                    zone: it.zone.clone(),
                    host: it.is_pooled.then_some(it.address),
                    size,
                    is_retained: false,
                    is_outlived: false,
                    has_data: instance.has_served || known.is_some_and(|it| it.has_data),
                };
                if self.volumes.insert(mount.id.clone(), volume.clone()) != Some(volume) {
                    touched.push(Key::Volume(mount.id.clone()));
                    places.extend(
                        (!mount.is_shared).then_some(((&it.role, it.index, key), &mount.id)),
                    );
                }
            }
        }
        for (id, volume) in self.volumes.iter_mut().take_while(|_| !places.is_empty()) {
            let holder = places.get(&(&volume.role, volume.index, &volume.key));
            if holder.is_some_and(|it| *it != id)
                && !std::mem::replace(&mut volume.is_retained, true)
            {
                touched.push(Key::Volume(id.clone()));
            }
        }
        touched
    }
}
