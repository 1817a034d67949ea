//! The system model: what exists now, according to the steps that have run.

mod fault;
mod floating_ip;
mod instance;
mod migration;
mod monitored;
mod observed;
mod outputs;
mod refusal;
mod rename;
mod restart;
mod restore;
mod secret_swap;
mod transition;
mod view;
mod volume;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

pub use floating_ip::FloatingIp;
pub use instance::{Exposure, Instance, Phase, Stage};
pub use monitored::MonitoredMembers;
pub use observed::Observed;
pub use outputs::{Output, Outputs};
pub use refusal::Refusal;
pub(crate) use restart::needs_restart;
pub use restore::RestoreProgress;
pub(crate) use restore::RestoreStage;
pub use transition::Key;
pub use view::View;
pub use volume::Volume;

use crate::blueprint::{Build, RoleConfig};
pub use crate::fault::{Failure, Faults};
pub use crate::firewall::Firewall;
use crate::name::{Digest, InstanceId, RoleName, SiteName, VolumeId};
pub use crate::plan::{Config, Delta};

/// Each method that changes the model returns the keys of the records that it changed, so that the
/// caller can store them. Every digest that an instance holds is a key of one of the last two maps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SystemModel {
    pub networks: BTreeMap<SiteName, InFlight<Ipv4Net>>,
    pub instances: BTreeMap<InstanceId, Instance>,
    pub views: BTreeMap<RoleName, View>,
    pub firewalls: BTreeMap<RoleName, InFlight<Firewall>>,
    /// No plan removes a volume.
    pub volumes: BTreeMap<VolumeId, Volume>,
    /// Floating IPs, keyed by the placeholder or private address that the target uses for them.
    pub floating_ips: BTreeMap<Ipv4Addr, FloatingIp>,
    /// The SSH host key that each machine showed at the first login, unless it was known earlier.
    pub host_keys: BTreeMap<InstanceId, String>,
    /// For each role, the releases for which its `before_rollout` and its `before` jobs have run.
    pub migrated: BTreeMap<RoleName, Vec<String>>,
    pub builds: BTreeMap<Digest, Arc<Build>>,
    pub role_configs: BTreeMap<Digest, Arc<RoleConfig>>,
}

/// A resource that a step may have half applied. Unless `settled`, `value` is an upper bound.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InFlight<T> {
    pub value: T,
    pub settled: bool,
}

impl SystemModel {
    pub fn build_of(&self, instance: &Instance) -> &Arc<Build> {
        &self.builds[&instance.placement.build]
    }

    /// The members in one generation of a role's list.
    pub fn members_at(&self, role: &RoleName, generation: u64) -> BTreeSet<InstanceId> {
        self.views.get(role).map(|it| it.members_at(generation)).unwrap_or_default()
    }

    /// For each role, the configurations that its instances may be using, unless they have failed.
    pub(crate) fn working_configs(&self) -> BTreeMap<&RoleName, Vec<&RoleConfig>> {
        let mut digests: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for it in self.instances.values().filter(|it| it.failure.is_none()) {
            let used = it.configs_in_use().map(|config| &config.role_config);
            digests.entry(&it.placement.role).or_default().extend(used);
        }
        let configs =
            |ids: BTreeSet<_>| ids.into_iter().map(|id| &*self.role_configs[id]).collect();
        digests.into_iter().map(|(role, ids)| (role, configs(ids))).collect()
    }

    pub(crate) fn has_failed(&self, id: &InstanceId) -> bool {
        self.instances.get(id).is_some_and(|it| it.failure.is_some())
    }

    pub(crate) fn has_served(&self, id: &InstanceId) -> bool {
        self.instances.get(id).is_some_and(|it| it.has_served)
    }

    /// Finds an instance by name or id. [`Instance::precedence`] decides between equal names.
    pub fn instance_named(&self, name: &str) -> Option<&Instance> {
        let is_it = |it: &&Instance| it.placement.name == name || it.placement.id.as_str() == name;
        self.instances.values().filter(is_it).max_by_key(|it| it.precedence())
    }

    /// The other instance on the same machine during a promotion.
    pub fn promotion_peer(&self, instance: &Instance) -> Option<&Instance> {
        self.instances
            .get(instance.promoted_to.as_ref().or(instance.placement.promoted_from.as_ref())?)
    }

    /// The instances of each role, sorted by index.
    pub fn by_role(&self) -> BTreeMap<&RoleName, Vec<&Instance>> {
        let mut roles: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for instance in self.instances.values() {
            roles.entry(&instance.placement.role).or_default().push(instance);
        }
        for instances in roles.values_mut() {
            instances.sort_by_key(|it| (it.placement.index, !it.leaving));
        }
        roles
    }
}
