//! The connections that a role's instances accept. All other connections are refused.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::name::{ChannelName, RoleName};

/// A role's rules, stated per channel. Each instance applies them to its own ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Firewall {
    /// Channels that are open to anyone.
    pub public: BTreeSet<ChannelName>,
    /// Channels that are open to the given address ranges.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ranges: BTreeMap<ChannelName, BTreeSet<Ipv4Net>>,
    /// For each channel, the importing roles and the addresses of their instances.
    pub importers: BTreeMap<ChannelName, BTreeMap<RoleName, BTreeSet<Ipv4Addr>>>,
}

impl Firewall {
    pub const CLOSED: &Firewall =
        &Firewall { public: BTreeSet::new(), ranges: BTreeMap::new(), importers: BTreeMap::new() };

    pub fn is_empty(&self) -> bool {
        self.public.is_empty() && self.ranges.is_empty() && self.importers.is_empty()
    }

    pub fn open(&mut self, channel: &ChannelName, range: Ipv4Net) {
        match range.prefix_len() {
            0 => self.public.insert(channel.clone()),
            _ => self.ranges.entry(channel.clone()).or_default().insert(range),
        };
    }

    /// Each public channel, paired with each address range that may connect to it.
    pub fn openings(&self) -> impl Iterator<Item = (&ChannelName, Ipv4Net)> {
        let ranges = self.ranges.iter();
        let ranges = ranges.flat_map(|(channel, it)| it.iter().map(move |&range| (channel, range)));
        self.public.iter().map(|channel| (channel, Ipv4Net::default())).chain(ranges)
    }

    pub fn is_open(&self, channel: &ChannelName) -> bool {
        self.public.contains(channel) || self.ranges.contains_key(channel)
    }

    pub fn union(&self, other: &Firewall) -> Firewall {
        let mut both = self.clone();
        other.openings().for_each(|(channel, range)| both.open(channel, range));
        for (channel, roles) in &other.importers {
            let admitted = both.importers.entry(channel.clone()).or_default();
            for (role, addresses) in roles {
                admitted.entry(role.clone()).or_default().extend(addresses);
            }
        }
        both
    }

    /// The addresses of a channel's importers.
    pub fn sources(&self, channel: &ChannelName) -> impl Iterator<Item = Ipv4Addr> + use<'_> {
        self.importers.get(channel).into_iter().flat_map(BTreeMap::values).flatten().copied()
    }
}
