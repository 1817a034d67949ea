//! Gives a new instance the volumes of its index, or new volumes if the index has none.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use foldhash::{HashMap, HashSet};

use super::placement::Placer;
use super::{LowerError, MachineSource};
use crate::blueprint::RoleBlueprint;
use crate::name::{RoleName, SiteName, VolumeId};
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
        let in_use = model.volumes.iter().filter(|(_, it)| !it.is_retained && !it.is_shared);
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
            let is_shared = role.build.shared_volumes.contains(key);
            let id = match self.reusable.get(&at.role, at.index, key) {
                _ if is_shared => shared_id(key),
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
            let site = &self.sites[&at.site];
            let folder = match role.build.method.container() {
                Some(_) => site.image_volume_folder.as_ref(),
                None if at.shares_host => site.shared_host_volume_folder.as_ref(),
                None => site.volume_folder.as_ref(),
            };
            let path = folder.map_or_else(|| path.clone(), |folder| format!("{folder}/{id}"));
            Ok((key.clone(), Mount { id, path, is_shared }))
        };
        role.build.volumes.iter().map(mount).collect()
    }

    /// Checks that a new instance can be placed on the host that has its volume.
    pub(super) fn check_volume_host(
        &self,
        site: &SiteName,
        id: &VolumeId,
        host: Ipv4Addr,
    ) -> Result<(), LowerError> {
        match self.hosts.get(&host) {
            None => Err(LowerError::HostLost { site: site.clone(), id: id.clone(), host }),
            Some(it) if it.is_drained => {
                Err(LowerError::VolumeOnDrainedHost { id: id.clone(), host })
            }
            Some(_) => Ok(()),
        }
    }

    /// A replica's data is only a copy, so a replica whose host is drained or lost starts empty on
    /// another host. So does the replica of a restored master. Its old volume is retained.
    pub(super) fn release_stranded_replicas(&mut self) {
        let is_stranded = |volume: &Volume| {
            volume.host.is_some_and(|it| self.hosts.get(&it).is_none_or(|it| it.is_drained))
                && self.blueprint.is_replica(&volume.role)
                || self.is_seeded_again(&volume.role)
        };
        let stranded = self.baseline.model.volumes.iter().filter(|it| is_stranded(it.1));
        let stranded: Vec<_> = stranded.map(|it| it.0.clone()).collect();
        self.reusable.reserved.extend(stranded);
    }

    /// Checks that all users of each shared volume can be on one machine, and that no role would
    /// leave its data behind by starting or ceasing to share a volume.
    pub(super) fn check_shared_volumes(&self) -> Result<(), LowerError> {
        let volumes = &self.baseline.model.volumes;
        let (mut sites, mut are_images) = (HashMap::default(), HashMap::default());
        for (name, role) in self.blueprint.roles.iter().filter(|it| self.counts[it.0] > 0) {
            for key in role.build.volumes.keys() {
                let (id, is_shared) = (shared_id(key), role.build.shared_volumes.contains(key));
                let own = self.reusable.get(name, 1, key).filter(|it| it.1.has_data);
                let shared = volumes.get_key_value(&id).filter(|it| it.1.has_data);
                let was_shared =
                    self.previous_role(name).map(|it| it.build.shared_volumes.contains(key));
                let left_behind = match is_shared {
                    true => own.filter(|_| shared.is_none()),
                    false => shared.filter(|_| was_shared == Some(true) && own.is_none()),
                };
                if let Some((id, _)) = left_behind {
                    return Err(LowerError::SharingChanges { role: name.clone(), id: id.clone() });
                }
                for site in role.sites.iter().filter(|_| is_shared) {
                    let first =
                        *sites.entry(key).or_insert(volumes.get(&id).map_or(site, |it| &it.site));
                    let why = match &self.sites[site].machine_source {
                        _ if first != site => "its users are at several sites. Put them at one",
                        _ if self.sites[site].is_remembered => continue,
                        MachineSource::OnDemand => continue,
                        MachineSource::Pool { is_shared: true, .. } if role.needs_whole_host() => {
                            "the role needs a host to itself. Give it a volume of its own"
                        }
                        MachineSource::Pool { is_shared: true, .. } => {
                            let is_image = role.build.method.container().is_some();
                            if *are_images.entry(key).or_insert(is_image) == is_image {
                                continue;
                            }
                            "a host keeps the volumes of images apart from those of scripts. Run \
                             all its users in one way"
                        }
                        _ => {
                            "each instance has its own machine. Use a `docker` site, or a `static` \
                              site with `share_hosts: true`"
                        }
                    };
                    return Err(LowerError::CannotShare {
                        role: name.clone(),
                        key: key.clone(),
                        why,
                    });
                }
            }
        }
        Ok(())
    }

    pub(super) fn check_volume_sizes(
        &self,
        role: &RoleBlueprint,
        at: &Placement,
    ) -> Result<(), LowerError> {
        // A promoted replica may bring a larger volume than its new role asks for.
        let before = self.baseline.previous.and_then(|it| it.blueprint.roles.get(&at.role));
        for (key, Mount { id, .. }) in at.volumes.iter().filter(|it| !it.1.is_shared) {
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

/// No other volume has this id, because the others have eight hex digits before their key.
fn shared_id(key: &str) -> VolumeId {
    format!("shared-{key}").as_str().into()
}
