//! The requirement model: the types that describe a spec after it has passed the checker.

mod container;
mod implementation;
mod resources;
mod rollout;
mod service;
pub(crate) mod template_reads;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;
use std::ops::Index;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use container::{Container, ContainerCheck, ImageReference, Pin};
pub use implementation::{Hook, Implementation, Method, Settings};
pub use resources::{HostRules, Needs, Size};
pub use rollout::{OnFailure, Rollout, Share};
pub use service::{Env, HttpCheck, ResourceLimits, Service, Variable};

use crate::backup::BackupPolicy;
use crate::constraint::{Constraint, Term};
use crate::diagnostic::{Diagnostic, Source, Span};
use crate::job::Job;
use crate::name::{ChannelName, RoleName, SiteName};
use crate::policy::Policy;

/// The maximum number of instances in one environment.
pub const MAX_INSTANCES: u32 = 1_000_000;

/// A valid spec, which only [`crate::arml::check`] can create. Goals and roles are sorted by key,
/// so that their order in the YAML has no effect.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(crate) source: Source,
    pub(crate) goals: Vec<Goal>,
    pub(crate) roles: Vec<Role>,
    /// The jobs by name, each with the span of its key.
    pub(crate) jobs: BTreeMap<String, (Job, Span)>,
    /// The constraints, sorted by text and without duplicates.
    pub(crate) constraints: Vec<(Constraint, Span)>,
    /// Every site that a role or a constraint names, with the span of its first mention.
    pub(crate) sites: BTreeMap<SiteName, Span>,
    pub(crate) values: Data,
    pub(crate) unsealed: Data,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RoleId(pub(crate) usize);

/// An index into the `exports` of the role that an [`Import`] names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(pub(crate) usize);

#[derive(Clone, Debug)]
pub struct Goal {
    pub slug: String,
    pub label: Label,
    pub roles: Vec<RoleId>,
}

/// A display name and a description, which are only shown to users.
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
    /// True if the role sets `is_public`, or if any of its channels is `public`.
    pub is_public: bool,
    pub is_stable: bool,
    pub version: Option<String>,
    pub data: Data,
    /// If this is empty, the role runs at the environment's site.
    pub sites: BTreeSet<SiteName>,
    /// Whether the role's instances are spread over each site's zones.
    pub spreads: bool,
    pub placement: HostRules,
    pub renamed_from: Option<RoleName>,
    pub rollout: Rollout,
    /// The span of `rollout`, or of the role's key if it has no `rollout`.
    pub rollout_span: Span,
    pub exports: Vec<Export>,
    pub imports: Vec<Import>,
    /// The imports that have `observe: true`. They are not listed in `imports`.
    pub observes: Vec<Import>,
    /// The implementations in order of preference. There is always at least one.
    pub implementations: Vec<Implementation>,
    /// The members of an `external` role, sorted by certname.
    pub hosts: Vec<Host>,
    pub volumes: BTreeMap<String, Disk>,
    /// The role whose instances are this role's replicas, with the span of `failover`'s value.
    pub failover: Option<(RoleId, Span)>,
    pub policy: Policy,
    /// The `backup` key, with its span.
    pub backup: Option<(BackupPolicy, Span)>,
}

/// A volume that each instance of a role gets.
#[derive(Clone, Debug)]
pub struct Disk {
    pub path: String,
    pub size: Size,
    /// Whether all instances with this key, of any role, get the same folder.
    pub is_shared: bool,
}

/// An existing machine, which ancor does not manage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub certname: String,
    pub address: Ipv4Addr,
}

/// Top-level keys that a spec adds to an instance's data.
pub type Data = BTreeMap<String, serde_json::Value>;

#[derive(Clone, Debug)]
pub struct Export {
    pub name: ChannelName,
    pub span: Span,
    pub channel: Channel,
    pub secrets: BTreeSet<String>,
    /// How often to rotate each of the secrets that ask for it.
    pub rotate_every: BTreeMap<String, std::time::Duration>,
    /// The address ranges that may connect from outside. `None` follows the role's `is_public`.
    pub public: Option<BTreeSet<Ipv4Net>>,
}

/// The ports that a channel needs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    pub protocol: Protocol,
    /// The first port, if the spec pins it.
    pub number: Option<u16>,
    /// The size of a `port_range`; `None` for a `single_port`.
    pub size: Option<u16>,
    /// The port on which an image listens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container_port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsMode>,
}

/// Which sides of a channel prove who they are with a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TlsMode {
    Server,
    Mutual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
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

impl Role {
    /// The address ranges that may connect to `export` from outside the environment.
    pub fn public_ranges(&self, export: &Export) -> BTreeSet<Ipv4Net> {
        let of_role = || self.is_public.then(Ipv4Net::default).into_iter().collect();
        export.public.clone().unwrap_or_else(of_role)
    }

    /// Whether the role exists only to run a job that has an image of its own.
    pub fn is_for_job(&self) -> bool {
        self.implementations.iter().any(|it| it.method.is_for_job())
    }

    pub fn is_external(&self) -> bool {
        self.sites.iter().any(SiteName::is_external)
    }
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

    pub(crate) fn implementations(&self) -> impl Iterator<Item = &Implementation> {
        self.roles.iter().flat_map(|role| &role.implementations)
    }

    pub(crate) fn error(&self, code: &'static str, span: Span, message: String) -> Diagnostic {
        Diagnostic::error(&self.source, code, span, message)
    }

    pub(crate) fn counted_by(&self, term: &Term) -> &[Role] {
        match &term.role {
            Some(name) => self.role(name).map_or(&[], |id| std::slice::from_ref(&self[id])),
            None => &self.roles,
        }
    }

    /// Whether a constraint's counts depend on the environment's site, which no spec names.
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

    /// The values that were given for parameters, without defaults. Secrets appear as markers.
    pub fn values(&self) -> &Data {
        &self.values
    }

    /// The secret parameters that were given in plain text. Their markers have no reference yet. To
    /// deploy the spec, encrypt these values and check it again with the results in `Values::kept`.
    pub fn unsealed(&self) -> &Data {
        &self.unsealed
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
    /// The number of ports that the channel uses.
    pub fn width(&self) -> u32 {
        self.size.unwrap_or(1).into()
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
