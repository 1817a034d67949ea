//! Who may connect to a role's instances. Everything else is refused.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::name::{ChannelName, RoleName};

/// One per role, in terms of channels: each instance applies it to its own ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Firewall {
    /// Channels that are open to anyone.
    pub public: BTreeSet<ChannelName>,
    /// For each channel, the importing roles and the addresses of their instances.
    pub importers: BTreeMap<ChannelName, BTreeMap<RoleName, BTreeSet<Ipv4Addr>>>,
}

impl Firewall {
    pub fn is_empty(&self) -> bool {
        self.public.is_empty() && self.importers.is_empty()
    }

    /// Admits whoever either admits.
    pub fn union(&self, other: &Firewall) -> Firewall {
        let mut both = self.clone();
        both.public.extend(other.public.iter().cloned());
        for (channel, roles) in &other.importers {
            let admitted = both.importers.entry(channel.clone()).or_default();
            for (role, addresses) in roles {
                admitted.entry(role.clone()).or_default().extend(addresses);
            }
        }
        both
    }

    /// Every address that may use a channel because it imports it.
    pub fn sources(&self, channel: &ChannelName) -> impl Iterator<Item = Ipv4Addr> + use<'_> {
        self.importers.get(channel).into_iter().flat_map(BTreeMap::values).flatten().copied()
    }
}
