//! The target system model: every name, address, port and firewall rule that a change aims for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::blueprint::Blueprint;
use crate::constraint::Constraint;
use crate::name::{ChannelName, Digest, InstanceId, RoleName, SiteName};
use crate::requirement::Protocol;
use crate::system::Firewall;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub purpose: Purpose,
    pub blueprint: Blueprint,
    /// The roles whose count has been set by hand, and no longer follows `min`.
    pub scaled: BTreeMap<RoleName, u32>,
    /// The roles that take over the instances of others, by their old names.
    pub renames: BTreeMap<RoleName, RoleName>,
    /// The other names that a role has had, any of which takes it over again.
    pub former_names: BTreeMap<RoleName, BTreeSet<RoleName>>,
    /// Sites that share a network have the same range.
    pub networks: BTreeMap<SiteName, Ipv4Net>,
    /// Ordered by role and index.
    pub instances: Vec<Placement>,
    /// Only for roles that admit anyone.
    pub firewalls: BTreeMap<RoleName, Firewall>,
    pub limits: Limits,
}

/// What the way to a target must keep within.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub constraints: Vec<Constraint>,
    /// How many of this environment's instances a site has room for.
    pub capacity: BTreeMap<SiteName, u32>,
    /// Each role's count in the last change that ran to its end.
    pub committed: BTreeMap<RoleName, u32>,
    /// Instances can connect only where their sites have the same value here.
    pub reach: BTreeMap<SiteName, String>,
}

/// What a target was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Spec,
    Scale,
    Replace,
    Rollback,
    Teardown,
}

/// What lowering decides about an instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub id: InstanceId,
    /// A valid host name. Never parse it: an instance's role can change.
    pub name: String,
    pub role: RoleName,
    /// From 1. A replacement inherits it.
    pub index: u32,
    pub site: SiteName,
    pub address: Ipv4Addr,
    pub public_address: Option<Ipv4Addr>,
    pub ports: BTreeMap<ChannelName, Ports>,
    pub build: Digest,
}

/// One channel's ports on one instance. Its JSON is the form in an instance's data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Ports {
    Single { port: u16, protocol: Protocol },
    Range { from_port: u16, to_port: u16, protocol: Protocol },
}

impl Target {
    /// The target in which nothing exists.
    pub fn teardown() -> Self {
        Self {
            purpose: Purpose::Teardown,
            blueprint: Blueprint::default(),
            scaled: BTreeMap::new(),
            networks: BTreeMap::new(),
            instances: Vec::new(),
            firewalls: BTreeMap::new(),
            renames: BTreeMap::new(),
            former_names: BTreeMap::new(),
            limits: Limits::default(),
        }
    }

    /// The instances of a role, by index.
    pub fn instances_of(&self, role: &RoleName) -> &[Placement] {
        let start = self.instances.partition_point(|it| it.role < *role);
        let end = self.instances.partition_point(|it| it.role <= *role);
        &self.instances[start..end]
    }
}

impl Ports {
    pub fn first(self) -> u16 {
        let (Ports::Single { port, .. } | Ports::Range { from_port: port, .. }) = self;
        port
    }

    pub fn last(self) -> u16 {
        let (Ports::Single { port, .. } | Ports::Range { to_port: port, .. }) = self;
        port
    }

    pub fn protocol(self) -> Protocol {
        let (Ports::Single { protocol, .. } | Ports::Range { protocol, .. }) = self;
        protocol
    }
}

impl std::fmt::Display for Ports {
    /// `80`, or `5000-5009`.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Ports::Single { port, .. } => write!(f, "{port}"),
            Ports::Range { from_port, to_port, .. } => write!(f, "{from_port}-{to_port}"),
        }
    }
}
