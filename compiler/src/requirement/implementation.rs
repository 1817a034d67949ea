//! A role's implementations: the method that configures an instance, its hooks and its settings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Data, Needs};
use crate::diagnostic::Span;
use crate::name::{ChannelName, RoleName};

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
    Puppet {
        class: String,
    },
    Script {
        files: Option<String>,
        /// The files and folders of `files` whose `.hbs` files are rendered. Without it, all are.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        templates: Option<BTreeSet<String>>,
    },
    Ansible {
        playbook: String,
    },
    /// What `Puppet` resolves to where a master holds the code.
    Agent {
        class: String,
    },
    /// Once, by its cloud at boot. Nothing logs in to it.
    UserData {
        template: String,
    },
    /// Not at all: it looks its data up by itself.
    External {
        class: Option<String>,
    },
}

/// The keys of an implementation for which a class or a playbook can bring defaults.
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
    /// For an imported role, what its implementation must provide, and where that is written.
    pub requires: BTreeMap<RoleName, (BTreeSet<String>, Span)>,
    /// The secrets that its service needs on each export, whether or not the spec declares them there.
    pub secrets: BTreeMap<ChannelName, BTreeSet<String>>,
    /// The exports on which its service admits anyone who can connect.
    pub no_login: BTreeSet<String>,
    /// The operator's environment variables that its hooks may see on a `local` site.
    pub pass_env: BTreeSet<String>,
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
    Demote,
    Position,
    Promote,
    Metrics,
    BeforeRollout,
}

impl Method {
    pub fn class(&self) -> Option<&str> {
        match self {
            Method::Puppet { class } | Method::Agent { class } => Some(class),
            Method::External { class } => class.as_deref(),
            Method::Script { .. } | Method::Ansible { .. } | Method::UserData { .. } => None,
        }
    }

    /// The paths that a script implementation lists under `templates`, if it has that key.
    pub fn templates(&self) -> Option<&BTreeSet<String>> {
        match self {
            Method::Script { templates, .. } => templates.as_ref(),
            _ => None,
        }
    }

    /// Whether an instance gets its data only once, so that other data takes another instance.
    pub fn is_baked(&self) -> bool {
        matches!(self, Method::UserData { .. })
    }

    /// Whether it installs packages and services, and so needs a machine of its own.
    pub fn manages_machine(&self) -> bool {
        self.runs_puppet() || matches!(self, Method::Ansible { .. })
    }

    /// Whether ancor runs Puppet on the instance.
    pub fn runs_puppet(&self) -> bool {
        matches!(self, Method::Puppet { .. } | Method::Agent { .. })
    }
}

impl Settings {
    /// These settings, with `defaults` filling what they leave out. Lists of names add up.
    pub fn over(self, mut defaults: Settings) -> Settings {
        defaults.hooks.extend(self.hooks);
        defaults.timeouts.extend(self.timeouts);
        defaults.packages.extend(self.packages);
        defaults.data.extend(self.data);
        defaults.provides.extend(self.provides);
        defaults.requires.extend(self.requires);
        defaults.no_login.extend(self.no_login);
        defaults.pass_env.extend(self.pass_env);
        for (channel, names) in self.secrets {
            defaults.secrets.entry(channel).or_default().extend(names);
        }
        defaults.stateful = self.stateful.or(defaults.stateful);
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
        })
    }
}
