//! The blueprint: a spec with its implementations chosen and its files identified by content.
//!
//! An environment stores its blueprint and scales from it. A later edit on disk, or a newer role
//! library, therefore changes nothing until the user applies it.

mod credentials;
mod data;
mod jobs;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::backup::{BackupHooks, BackupPolicy};
use crate::code::{CatalogTraits, Code};
use crate::constraint::Constraint;
use crate::credentials::{Secrets, Tls, Version};
use crate::job::Job;
use crate::name::{ChannelName, Digest, RoleName, SiteName};
use crate::policy::Policy;
use crate::requirement::{
    Channel, Data, Hook, Host, HostRules, HttpCheck, Label, Method, Needs, Rollout, Service, Size,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Blueprint {
    pub goals: BTreeMap<String, GoalBlueprint>,
    pub roles: BTreeMap<RoleName, RoleBlueprint>,
    pub constraints: Vec<Constraint>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub jobs: BTreeMap<String, Job>,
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
    /// For a public role, the channels that are open only to the given address ranges.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub guarded: BTreeMap<ChannelName, BTreeSet<Ipv4Net>>,
    /// Whether a replacement has the name, address and ports of the instance that it replaces.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stable: bool,
    /// The `observe` imports. They are kept out of `RoleConfig` so that no plan waits for them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub observes: BTreeMap<RoleName, BTreeSet<ChannelName>>,
    /// Never empty.
    pub sites: BTreeSet<SiteName>,
    /// Whether instances are spread over each site's zones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spreads: bool,
    #[serde(default, skip_serializing_if = "HostRules::is_default")]
    pub placement: HostRules,
    pub renamed_from: Option<RoleName>,
    pub rollout: Rollout,
    /// The key of the chosen implementation.
    pub implementation: String,
    pub build: Arc<Build>,
    #[serde(rename = "wiring")]
    pub role_config: Arc<RoleConfig>,
    /// The members of an `external` role.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<Host>,
    /// The role that holds this role's replicas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failover: Option<RoleName>,
    #[serde(default, skip_serializing_if = "Policy::is_default")]
    pub policy: Policy,
    /// How often the supervisor rotates each secret of each export.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rotate_every: BTreeMap<ChannelName, BTreeMap<String, Duration>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupPolicy>,
}

/// The software that an instance runs. An instance whose build differs from its role's is replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub version: Option<String>,
    pub method: Method,
    pub hooks: BTreeMap<Hook, String>,
    /// The `http` form of `ready`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub http_check: Option<HttpCheck>,
    pub packages: BTreeSet<String>,
    pub exports: BTreeMap<ChannelName, Channel>,
    /// The mount path of each volume.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub volumes: BTreeMap<String, String>,
    /// The keys of the volumes that are `shared`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub shared_volumes: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub os: Option<String>,
    #[serde(default, skip_serializing_if = "Needs::is_empty")]
    pub needs: Needs,
    /// The digest of the files that cannot change in place. Puppet and Ansible code can, so a role
    /// that uses it keeps the value with which it was first deployed.
    pub content: Option<Digest>,
    #[serde(rename = "handling")]
    pub options: RoleOptions,
}

/// The parts of a build that can change without replacing any instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RoleOptions {
    /// The bundle to copy to instances. For Puppet it is the whole module path.
    pub files: Option<Digest>,
    pub timeouts: BTreeMap<Hook, Duration>,
    pub stateful: bool,
    pub provides: BTreeSet<String>,
    /// What the members of each imported role must provide.
    pub requires: BTreeMap<RoleName, BTreeSet<String>>,
    /// The size of each volume.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sizes: BTreeMap<String, Size>,
    /// The `metrics` hook. It only reads, so changing it replaces nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<String>,
    /// The operator's environment variables that hooks may see on a `local` site.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub pass_env: BTreeSet<String>,
    /// The name of the `env_file`, and a bundle with its content, for resolving the spec again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env_file: Option<(String, Digest)>,
    #[serde(default, skip_serializing_if = "CatalogTraits::is_default")]
    pub catalog: CatalogTraits,
    /// Whether checks measure an image's use of CPU and memory, which takes its engine seconds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub measures_container: bool,
    /// Whether the service accepts every value in `accepted_secrets`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub accepts_several_secrets: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup_hooks: Option<BackupHooks>,
}

/// A role's imports and data. An instance whose config differs from its role's is reconfigured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RoleConfig {
    pub imports: BTreeMap<RoleName, Link>,
    pub data: Data,
    /// For each renamed role, the old name that the instance's data still uses.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub former_names: BTreeMap<RoleName, RoleName>,
    /// The secrets of the role's own and imported channels, keyed by the role's name in the data.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<RoleName, BTreeMap<ChannelName, Secrets>>,
    #[serde(default, skip_serializing_if = "Service::is_default")]
    pub service: Service,
    #[serde(default, skip_serializing_if = "Code::is_default")]
    pub code: Code,
    /// Set if the role exports, imports or observes a channel with `tls`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,
}

/// One import of a role.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub channels: BTreeSet<ChannelName>,
    pub weak: bool,
    /// The channels on which the importer uses TLS. It can use only members that do the same.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub tls: BTreeSet<ChannelName>,
}

impl Blueprint {
    pub fn id(&self) -> Digest {
        Digest::of(self)
    }

    /// Like `id`, but no rotation or renewal changes it.
    pub fn spec_id(&self) -> Digest {
        self.without_versions().id()
    }

    /// The sites that need a network.
    pub fn sites(&self) -> BTreeSet<&SiteName> {
        self.roles.values().flat_map(|role| &role.sites).filter(|it| !it.is_external()).collect()
    }

    pub fn is_replica(&self, role: &RoleName) -> bool {
        self.master_of(role).is_some()
    }

    /// The role that names `role` as its `failover`.
    pub fn master_of(&self, role: &RoleName) -> Option<&RoleName> {
        self.roles.iter().find(|it| it.1.failover.as_ref() == Some(role)).map(|it| it.0)
    }

    /// Finds the role that `role` continues, which may have had another name.
    pub fn predecessor_of(&self, name: &RoleName, role: &RoleBlueprint) -> Option<&RoleBlueprint> {
        [name].into_iter().chain(&role.renamed_from).find_map(|it| self.roles.get(it))
    }

    /// Gives each Puppet or Ansible role the revision of its code that it has in `deployed`, as if
    /// no edit since then had any effect.
    pub fn keep_code_of(&mut self, deployed: &Blueprint) {
        for (name, role) in self.roles.iter_mut().filter(|it| it.1.build.method.manages_machine()) {
            let old = deployed.predecessor_of(name, role);
            let Some(old) = old.filter(|it| it.build.method == role.build.method) else { continue };
            let build = Arc::make_mut(&mut role.build);
            build.content = old.build.content.clone();
            build.options.catalog = old.build.options.catalog.clone();
            let code = &mut Arc::make_mut(&mut role.role_config).code;
            let puppet_environment = code.puppet_environment.take();
            *code = Code { puppet_environment, ..old.role_config.code.clone() };
        }
    }

    /// The digests of the file bundles that the builds refer to.
    pub fn files(&self) -> impl Iterator<Item = &Digest> {
        let options = self.roles.values().map(|role| &role.build.options);
        options.flat_map(|it| it.files.iter().chain(it.env_file.iter().map(|it| &it.1)))
    }
}

impl RoleBlueprint {
    /// Each public channel, paired with each address range that may connect to it.
    pub fn openings(&self) -> impl Iterator<Item = (&ChannelName, Ipv4Net)> {
        self.build.exports.keys().filter(|_| self.is_public).flat_map(|channel| {
            let ranges = self.guarded.get(channel);
            let anyone = ranges.is_none().then(Ipv4Net::default);
            ranges.into_iter().flatten().copied().chain(anyone).map(move |range| (channel, range))
        })
    }

    /// Whether each instance needs a host to itself, even at a site that shares its hosts.
    pub fn needs_whole_host(&self) -> bool {
        self.placement.alone || self.build.method.manages_machine()
    }

    pub fn is_external(&self) -> bool {
        matches!(self.build.method, Method::External { .. })
    }
}

impl Build {
    pub const DEFAULT_OS: &str = "debian-12";

    pub fn os(&self) -> &str {
        self.os.as_deref().unwrap_or(Self::DEFAULT_OS)
    }

    pub fn id(&self) -> Digest {
        Digest::of(self)
    }

    /// Whether the two builds differ only in their options, so that no replacement is needed.
    pub fn is_compatible_with(&self, other: &Build) -> bool {
        let Build {
            version,
            method,
            hooks,
            http_check,
            packages,
            exports,
            volumes,
            shared_volumes,
            os,
            needs,
            content,
            options: _,
        } = self;
        (version, method, hooks) == (&other.version, &other.method, &other.hooks)
            && *http_check == other.http_check
            && (packages, exports, content) == (&other.packages, &other.exports, &other.content)
            && (volumes, os, needs) == (&other.volumes, &other.os, &other.needs)
            && *shared_volumes == other.shared_volumes
    }

    /// Whether the agent runs the service, which is a `run` command or an image.
    pub fn has_kept_service(&self) -> bool {
        self.hooks.contains_key(&Hook::Run)
            || self.method.container().is_some_and(|it| !it.is_for_job)
    }

    /// Whether any new data interrupts the service. Puppet and Ansible are assumed to restart it.
    /// An image finds its imports by name, so only a change of a variable restarts it.
    pub fn restarts_on_change(&self) -> bool {
        let has_service = self.method.manages_machine() || self.hooks.contains_key(&Hook::Run);
        has_service && !self.hooks.contains_key(&Hook::Reload)
            || self.options.catalog.restarts_for_members
    }

    /// Whether only a restart puts a changed file into effect, whatever Puppet or Ansible does.
    pub fn restarts_for_files(&self) -> bool {
        self.hooks.contains_key(&Hook::Run) && !self.hooks.contains_key(&Hook::Reload)
    }

    /// Identifies the release for which `before_rollout` runs once: the version or, without one, a
    /// digest of the code. Returns `None` if the build has no such hook.
    pub fn release(&self) -> Option<String> {
        self.hooks.get(&Hook::BeforeRollout)?;
        let code = || Digest::of(&(&self.method, &self.hooks, &self.content)).to_string();
        Some(self.version.clone().unwrap_or_else(code))
    }

    /// How long a change waits for an external member's Puppet report. The default is twice
    /// Puppet's default run interval.
    pub fn report_timeout(&self) -> Duration {
        self.options.timeouts.get(&Hook::Ready).copied().unwrap_or(Duration::from_secs(3600))
    }

    pub fn timeout(&self, hook: Hook) -> Duration {
        self.options.timeouts.get(&hook).copied().unwrap_or_else(|| hook.default_timeout())
    }
}

impl Link {
    /// Whether a member with this build exports the channels as the importer expects them.
    pub fn fits(&self, build: &Build) -> bool {
        self.channels.iter().all(|channel| {
            build
                .exports
                .get(channel)
                .is_some_and(|it| it.tls.is_some() == self.tls.contains(channel))
        })
    }
}

impl RoleConfig {
    pub fn id(&self) -> Digest {
        Digest::of(self)
    }

    /// The name that the data uses for a role, which may have been renamed since.
    pub fn name_for<'a>(&'a self, role: &'a RoleName) -> &'a RoleName {
        self.former_names.get(role).unwrap_or(role)
    }

    /// The secret parameters in the data, and the secrets of one exporter's channels. A channel's
    /// secret is listed without its role and channel, since renaming those keeps its value.
    pub fn secrets_for(&self, exporter: &RoleName) -> BTreeSet<&str> {
        let channels = self.secrets.get(self.name_for(exporter));
        let names = channels.into_iter().flat_map(BTreeMap::values).flat_map(|it| &it.names);
        names.map(String::as_str).chain(self.secret_parameters()).collect()
    }

    /// Like [`Self::secrets_for`], without the values that the role only accepts.
    pub(crate) fn secrets_sent_to(&self, exporter: &RoleName) -> BTreeSet<&str> {
        &self.secrets_for(exporter) - &self.also_accepted_parameters().collect()
    }

    /// The references of the parameters' other values that the role accepts during a rotation.
    fn also_accepted_parameters(&self) -> impl Iterator<Item = &str> {
        let accepted = self.all_secrets().flat_map(|it| it.2.also_accepted.values()).flatten();
        accepted.filter_map(Version::reference)
    }

    /// The references of the secrets in the data, in the variables and in eyaml, and of the other
    /// values that the role accepts for them.
    pub fn secret_parameters(&self) -> impl Iterator<Item = &str> {
        self.parameters_in_data()
            .chain(self.code.secrets.values().map(String::as_str))
            .chain(self.also_accepted_parameters())
    }

    /// The references of the secrets in the data and in the variables.
    pub(crate) fn parameters_in_data(&self) -> impl Iterator<Item = &str> {
        let variables = self.service.env.literals().map(|it| it.1);
        self.data.values().chain(variables).flat_map(crate::secret::references)
    }

    pub fn differs_only_in_code(&self, other: &RoleConfig) -> bool {
        let RoleConfig { imports, data, former_names, secrets, service, tls, code: _ } = self;
        (imports, data, former_names) == (&other.imports, &other.data, &other.former_names)
            && (secrets, service, tls) == (&other.secrets, &other.service, &other.tls)
    }

    pub fn has_secrets(&self) -> bool {
        !self.secrets.is_empty() || self.secret_parameters().next().is_some()
    }
}
