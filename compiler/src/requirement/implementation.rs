//! A role's implementations: the method that configures an instance, its hooks and its settings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Container, Data, HttpCheck, Needs, Service};
use crate::diagnostic::Span;
use crate::name::{ChannelName, RoleName};

#[derive(Clone, Debug)]
pub struct Implementation {
    pub slug: String,
    /// The span of `profile` or `files`, or else of the implementation's key.
    pub span: Span,
    pub method: Method,
    pub settings: Settings,
}

/// How an instance is configured from its data.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Puppet {
        class: String,
    },
    Script {
        files: Option<String>,
        /// The paths within `files` whose `.hbs` files are rendered. `None` renders all of them.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        templates: Option<BTreeSet<String>>,
    },
    Ansible {
        playbook: String,
    },
    /// `Puppet` resolves to this at sites where a Puppet master holds the code.
    Agent {
        class: String,
    },
    /// The cloud configures the instance once, at boot. ancor never logs in to it.
    UserData {
        template: String,
    },
    /// ancor does not configure the host, which looks up its own data.
    External {
        class: Option<String>,
    },
    Image(Box<Container>),
}

/// The settings of an implementation. A class or a playbook can supply defaults for them.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub hooks: BTreeMap<Hook, String>,
    pub timeouts: BTreeMap<Hook, Duration>,
    pub packages: BTreeSet<String>,
    pub stateful: Option<bool>,
    pub os: Option<String>,
    pub needs: Needs,
    pub data: Data,
    pub provides: BTreeSet<String>,
    /// For each imported role, the words that its implementation must list in `provides`.
    pub requires: BTreeMap<RoleName, (BTreeSet<String>, Span)>,
    /// The secrets that the service needs on each export, even if the export does not declare them.
    pub secrets: BTreeMap<ChannelName, BTreeSet<String>>,
    pub accepts_several_secrets: Option<bool>,
    /// Whether every member has all of the data.
    pub replicated: Option<bool>,
    /// The exports on which the service accepts any client without authentication.
    pub no_login: BTreeSet<String>,
    /// The exports on which the service speaks only plaintext.
    pub no_tls: BTreeSet<String>,
    /// The operator's environment variables that hooks may see on a `local` site.
    pub pass_env: BTreeSet<String>,
    pub service: Service,
    /// The path of the `env_file`, relative to the spec.
    pub env_file: Option<(String, Span)>,
    /// The `http` form of `ready`. A command is in `hooks`.
    pub http_check: Option<HttpCheck>,
    /// The role's environment on its Puppet master.
    pub puppet_environment: Option<String>,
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
    /// `Stop` has no command. Its timeout is how long `run` gets between SIGTERM and SIGKILL.
    Stop,
    Demote,
    Position,
    Promote,
    Metrics,
    BeforeRollout,
    Backup,
    Restore,
}

impl Method {
    pub fn class(&self) -> Option<&str> {
        match self {
            Method::Puppet { class } | Method::Agent { class } => Some(class),
            Method::External { class } => class.as_deref(),
            _ => None,
        }
    }

    pub fn container(&self) -> Option<&Container> {
        match self {
            Method::Image(container) => Some(container),
            _ => None,
        }
    }

    pub fn is_for_job(&self) -> bool {
        self.container().is_some_and(|it| it.is_for_job)
    }

    pub fn templates(&self) -> Option<&BTreeSet<String>> {
        match self {
            Method::Script { templates, .. } => templates.as_ref(),
            _ => None,
        }
    }

    /// Whether an instance is configured only once, so that new data requires a new instance.
    pub fn is_immutable(&self) -> bool {
        matches!(self, Method::UserData { .. })
    }

    /// Whether the method installs packages and services, and so needs a dedicated machine.
    pub fn manages_machine(&self) -> bool {
        self.runs_puppet() || matches!(self, Method::Ansible { .. })
    }

    /// Whether ancor runs Puppet on the instance.
    pub fn runs_puppet(&self) -> bool {
        matches!(self, Method::Puppet { .. } | Method::Agent { .. })
    }
}

impl Settings {
    /// Merges these settings over `defaults`. Sets of names are combined, not replaced.
    pub fn over(self, mut defaults: Settings) -> Settings {
        if self.http_check.is_some() || self.hooks.contains_key(&Hook::Ready) {
            defaults.hooks.remove(&Hook::Ready);
            defaults.http_check = self.http_check;
        }
        defaults.hooks.extend(self.hooks);
        defaults.service = self.service.over(defaults.service);
        defaults.env_file = self.env_file;
        defaults.puppet_environment = self.puppet_environment;
        defaults.timeouts.extend(self.timeouts);
        defaults.packages.extend(self.packages);
        defaults.data.extend(self.data);
        defaults.provides.extend(self.provides);
        defaults.requires.extend(self.requires);
        defaults.no_login.extend(self.no_login);
        defaults.no_tls.extend(self.no_tls);
        defaults.pass_env.extend(self.pass_env);
        for (channel, names) in self.secrets {
            defaults.secrets.entry(channel).or_default().extend(names);
        }
        defaults.stateful = self.stateful.or(defaults.stateful);
        defaults.accepts_several_secrets =
            self.accepts_several_secrets.or(defaults.accepts_several_secrets);
        defaults.replicated = self.replicated.or(defaults.replicated);
        defaults.os = self.os.or(defaults.os);
        defaults.needs = self.needs.or(defaults.needs);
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
            Hook::Demote => "demote",
            Hook::Position => "position",
            Hook::Promote => "promote",
            Hook::Metrics => "metrics",
            Hook::BeforeRollout => "before_rollout",
            Hook::Backup => "backup",
            Hook::Restore => "restore",
        }
    }

    pub fn default_timeout(self) -> Duration {
        Duration::from_secs(match self {
            Hook::Configure => 600,
            Hook::Reload | Hook::Ready | Hook::Promote => 120,
            Hook::Terminate | Hook::Demote => 60,
            Hook::Drain | Hook::Run | Hook::Position => 30,
            Hook::Stop | Hook::Metrics => 10,
            Hook::BeforeRollout => 1800,
            Hook::Backup | Hook::Restore => 6 * 3600,
        })
    }
}
