//! The requirement model: a spec that has passed the checker.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Index;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::constraint::{Constraint, Term};
use crate::diagnostic::{Source, Span};
use crate::name::{ChannelName, RoleName, SiteName};

/// The most instances that one environment may have.
pub const MAX_INSTANCES: u32 = 1_000_000;

/// Goals and roles, each sorted by key, so that the order of the YAML changes nothing.
/// Only [`crate::arml::check`] makes one.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(crate) source: Source,
    pub(crate) goals: Vec<Goal>,
    pub(crate) roles: Vec<Role>,
    /// By text, and no two the same.
    pub(crate) constraints: Vec<(Constraint, Span)>,
    /// Every site that a role or a constraint names, at its first mention.
    pub(crate) sites: BTreeMap<SiteName, Span>,
    pub(crate) values: Data,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RoleId(pub(crate) usize);

/// A channel among the exports of the role that its [`Import`] names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(pub(crate) usize);

#[derive(Clone, Debug)]
pub struct Goal {
    pub slug: String,
    pub label: Label,
    pub roles: Vec<RoleId>,
}

/// What a thing is called for people.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub name: Option<String>,
    pub description: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Role {
    pub slug: RoleName,
    pub span: Span,
    pub label: Label,
    pub min: u32,
    pub max: Option<u32>,
    pub is_public: bool,
    pub version: Option<String>,
    pub data: Data,
    /// Empty for the environment's site.
    pub sites: BTreeSet<SiteName>,
    pub renamed_from: Option<RoleName>,
    pub rollout: Rollout,
    /// Its `rollout`, or else its key.
    pub rollout_span: Span,
    pub exports: Vec<Export>,
    pub imports: Vec<Import>,
    /// In the spec's order, and never empty.
    pub implementations: Vec<Implementation>,
}

/// How a role's instances are replaced.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    pub canaries: Share,
    pub max_in_flight: Share,
    pub max_unavailable: Share,
    /// How long a replacement must stay healthy before it counts as ready.
    pub watch: Duration,
}

/// Some of a role's instances.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Share {
    Count(u32),
    Percent(u32),
}

/// Top-level keys that a spec adds to an instance's data.
pub type Data = BTreeMap<String, serde_json::Value>;

#[derive(Clone, Debug)]
pub struct Export {
    pub name: ChannelName,
    pub span: Span,
    pub channel: Channel,
}

/// The ports that a channel needs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    pub protocol: Protocol,
    /// The first port, if the spec pins it.
    pub number: Option<u16>,
    /// The size of a `port_range`; `None` for a `single_port`.
    pub size: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Debug)]
pub struct Import {
    pub role: RoleId,
    pub span: Span,
    pub channels: BTreeSet<ChannelId>,
    pub weak: bool,
}

#[derive(Clone, Debug)]
pub struct Implementation {
    pub slug: String,
    /// Its `profile` or `files`, or else its key.
    pub span: Span,
    pub method: Method,
    pub settings: Settings,
}

/// How an instance is brought to its data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Puppet { class: String },
    Script { files: Option<String> },
}

/// The keys of an implementation for which a Puppet class can bring defaults.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub hooks: BTreeMap<Hook, String>,
    pub timeouts: BTreeMap<Hook, Duration>,
    pub packages: BTreeSet<String>,
    pub stateful: Option<bool>,
    pub data: Data,
    pub provides: BTreeSet<String>,
    /// For an imported role, what its implementation must provide, and where that is written.
    pub requires: BTreeMap<RoleName, (BTreeSet<String>, Span)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hook {
    Configure,
    Run,
    Reload,
    Ready,
    Drain,
    Terminate,
    /// Has a timeout but no command: how long `run` gets between SIGTERM and SIGKILL.
    Stop,
}

impl Spec {
    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn goals(&self) -> &[Goal] {
        &self.goals
    }

    pub fn roles(&self) -> &[Role] {
        &self.roles
    }

    pub fn role(&self, name: &RoleName) -> Option<RoleId> {
        self.roles.binary_search_by(|role| role.slug.cmp(name)).ok().map(RoleId)
    }

    /// The roles that a term counts.
    pub(crate) fn counted_by(&self, term: &Term) -> &[Role] {
        match &term.role {
            Some(name) => self.role(name).map_or(&[], |id| std::slice::from_ref(&self[id])),
            None => &self.roles,
        }
    }

    /// Whether what a constraint counts depends on which site the environment is on.
    pub fn depends_on_own_site(&self, constraint: &Constraint) -> bool {
        let terms = constraint.clauses.iter().flatten().flat_map(|sum| &sum.terms);
        terms
            .filter(|term| term.site.is_some())
            .flat_map(|term| self.counted_by(term))
            .any(|role| role.sites.is_empty())
    }

    pub fn sites(&self) -> &BTreeMap<SiteName, Span> {
        &self.sites
    }

    /// The values that its parameters were given, apart from their defaults.
    pub fn values(&self) -> &Data {
        &self.values
    }
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            canaries: Share::Count(1),
            max_in_flight: Share::Percent(25),
            max_unavailable: Share::Count(0),
            watch: Duration::ZERO,
        }
    }
}

impl Share {
    /// A percentage rounds up.
    pub fn of(self, instances: usize) -> usize {
        match self {
            Share::Count(count) => count as usize,
            Share::Percent(percent) => (instances * percent as usize).div_ceil(100),
        }
    }
}

impl Index<RoleId> for Spec {
    type Output = Role;

    fn index(&self, id: RoleId) -> &Role {
        &self.roles[id.0]
    }
}

impl Index<ChannelId> for Role {
    type Output = Export;

    fn index(&self, id: ChannelId) -> &Export {
        &self.exports[id.0]
    }
}

impl Channel {
    /// How many ports it takes.
    pub fn width(&self) -> u32 {
        self.size.unwrap_or(1).into()
    }
}

impl Settings {
    /// These settings, with `defaults` filling what they leave out. `packages` and `provides` add up.
    pub fn over(self, mut defaults: Settings) -> Settings {
        defaults.hooks.extend(self.hooks);
        defaults.timeouts.extend(self.timeouts);
        defaults.packages.extend(self.packages);
        defaults.data.extend(self.data);
        defaults.provides.extend(self.provides);
        defaults.requires.extend(self.requires);
        defaults.stateful = self.stateful.or(defaults.stateful);
        defaults
    }
}

impl Hook {
    pub fn key(self) -> &'static str {
        match self {
            Hook::Configure => "configure",
            Hook::Run => "run",
            Hook::Reload => "reload",
            Hook::Ready => "ready",
            Hook::Drain => "drain",
            Hook::Terminate => "terminate",
            Hook::Stop => "stop",
        }
    }

    pub fn default_timeout(self) -> Duration {
        Duration::from_secs(match self {
            Hook::Configure => 600,
            Hook::Reload | Hook::Ready => 120,
            Hook::Terminate => 60,
            Hook::Drain | Hook::Run => 30,
            Hook::Stop => 10,
        })
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Protocol::Tcp => "tcp",
            Protocol::Udp => "udp",
        })
    }
}
