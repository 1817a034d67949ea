//! A spec with its implementations chosen and its files identified by content.
//!
//! This is what an environment stores and scales from, so neither a later edit on disk nor a newer
//! role library changes a running system unasked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::constraint::Constraint;
use crate::name::{ChannelName, Digest, RoleName, SiteName};
use crate::requirement::{Channel, Data, Hook, Label, Method, Rollout};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Blueprint {
    pub goals: BTreeMap<String, GoalBlueprint>,
    pub roles: BTreeMap<RoleName, RoleBlueprint>,
    pub constraints: Vec<Constraint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GoalBlueprint {
    pub label: Label,
    pub roles: Vec<RoleName>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoleBlueprint {
    pub label: Label,
    pub min: u32,
    pub max: Option<u32>,
    pub is_public: bool,
    /// Never empty.
    pub sites: BTreeSet<SiteName>,
    pub renamed_from: Option<RoleName>,
    pub rollout: Rollout,
    /// The key of the chosen implementation.
    pub implementation: String,
    pub build: Arc<Build>,
    pub wiring: Arc<Wiring>,
}

/// What an instance is made of. An instance whose build differs from its role's is replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub version: Option<String>,
    pub method: Method,
    pub hooks: BTreeMap<Hook, String>,
    pub packages: BTreeSet<String>,
    pub exports: BTreeMap<ChannelName, Channel>,
    /// The files that decide its behaviour.
    pub content: Option<Digest>,
    pub handling: Handling,
}

/// The parts of a build that can change under a running instance without its noticing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Handling {
    /// The bundle to copy to a new instance. For Puppet it is the whole module path.
    pub files: Option<Digest>,
    pub timeouts: BTreeMap<Hook, Duration>,
    pub stateful: bool,
    pub provides: BTreeSet<String>,
    /// What the members of each imported role must provide.
    pub requires: BTreeMap<RoleName, BTreeSet<String>>,
}

/// What an instance is told. An instance whose wiring differs from its role's is reconfigured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Wiring {
    pub imports: BTreeMap<RoleName, Link>,
    pub data: Data,
    /// For a role that has been renamed since, the name that the data has for it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub former_names: BTreeMap<RoleName, RoleName>,
}

/// One import.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub channels: BTreeSet<ChannelName>,
    pub weak: bool,
}

impl Blueprint {
    pub fn id(&self) -> Digest {
        Digest::of(self)
    }

    pub fn sites(&self) -> BTreeSet<&SiteName> {
        self.roles.values().flat_map(|role| &role.sites).collect()
    }

    /// The bundles that its builds name.
    pub fn files(&self) -> impl Iterator<Item = &Digest> {
        self.roles.values().filter_map(|role| role.build.handling.files.as_ref())
    }
}

impl Build {
    pub fn id(&self) -> Digest {
        Digest::of(self)
    }

    /// Whether an instance of one can serve as an instance of the other.
    pub fn serves_as(&self, other: &Build) -> bool {
        let Build { version, method, hooks, packages, exports, content, handling: _ } = self;
        (version, method, hooks) == (&other.version, &other.method, &other.hooks)
            && (packages, exports, content) == (&other.packages, &other.exports, &other.content)
    }

    /// Whether new data interrupts the service. Puppet is taken to restart what it manages.
    pub fn restarts_on_change(&self) -> bool {
        let has_service =
            matches!(self.method, Method::Puppet { .. }) || self.hooks.contains_key(&Hook::Run);
        has_service && !self.hooks.contains_key(&Hook::Reload)
    }

    pub fn timeout(&self, hook: Hook) -> Duration {
        self.handling.timeouts.get(&hook).copied().unwrap_or_else(|| hook.default_timeout())
    }
}

impl Wiring {
    pub fn id(&self) -> Digest {
        Digest::of(self)
    }
}
