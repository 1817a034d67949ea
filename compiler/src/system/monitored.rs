//! The members that an observer monitors. They are read from the existing instances and not from a
//! view, so no step has to wait for an observer.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::credentials::Secrets;
use crate::name::{ChannelName, Digest, RoleName, SiteName};
use crate::target::{Placement, Target};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MonitoredMembers(pub BTreeMap<RoleName, MonitoredRole>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MonitoredRole {
    pub channels: BTreeSet<ChannelName>,
    /// The observed role's sites that the observer can reach.
    pub sites: BTreeSet<SiteName>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<ChannelName, Secrets>,
}

impl MonitoredMembers {
    pub fn of(target: &Target, observer: &Placement) -> Self {
        let roles = &target.blueprint.roles;
        let observed = roles.get(&observer.role).into_iter().flat_map(|it| &it.observes);
        let monitored = observed.map(|(name, channels)| {
            // A public address moves between instances, so it does not identify a member.
            let is_reachable = |site: &&SiteName| {
                let route = target.limits.route(&observer.site, site);
                route.is_some_and(|it| !(it.to_floating_ip && roles[name].is_public))
            };
            let sites = roles[name].sites.iter().filter(is_reachable).cloned().collect();
            // The observer's configuration has the versions of the secrets that have been rotated.
            let secrets = channels.iter().filter_map(|channel| {
                let own = target
                    .blueprint
                    .own_secrets(name, channel)
                    .filter(|it| !it.names.is_empty())?;
                Some((channel.clone(), Secrets::new(own.owner.clone(), own.names.clone())))
            });
            let secrets = secrets.collect();
            (name.clone(), MonitoredRole { channels: channels.clone(), sites, secrets })
        });
        Self(monitored.collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, member: &Placement) -> bool {
        self.0.get(&member.role).is_some_and(|MonitoredRole { channels, sites, .. }| {
            sites.contains(&member.site) && channels.iter().any(|it| member.ports.contains_key(it))
        })
    }

    /// A digest of which of `members` are monitored, or `None` if no role is observed.
    pub fn digest<'a>(&self, members: impl Iterator<Item = &'a Placement>) -> Option<Digest> {
        (!self.is_empty()).then(|| {
            let ids: BTreeSet<_> = members.filter(|it| self.has(it)).map(|it| &it.id).collect();
            Digest::of(&(self, ids))
        })
    }
}
