//! The settings that a service receives when it starts: its variables, its user and its limits.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Size;
use super::template_reads::{Read, reads_of};
use crate::name::ChannelName;

/// A running process cannot change any of these, so changing one restarts the instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Service {
    #[serde(default, skip_serializing_if = "Env::is_empty")]
    pub env: Env,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "ResourceLimits::is_empty")]
    pub limits: ResourceLimits,
}

/// The environment variables of an instance's hooks and service, by name.
///
/// An image has more values that are fixed when it starts, and they are here too: the content of a
/// mounted file under its absolute path, and an argument under a name such as `command[1]`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Env {
    variables: BTreeMap<String, Variable>,
    /// The planner asks for this once for each step, so the templates are parsed only once.
    #[serde(skip)]
    reads: OnceLock<Vec<Read>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Variable {
    /// A template over the instance's data.
    Template(String),
    /// A value from a parameter or an `env_file`, which is never rendered. It may be the marker of
    /// a secret.
    Literal(Value),
}

/// The most that the processes of `run` may use together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResourceLimits {
    pub memory: Option<Size>,
    /// In percent of one core.
    pub cpu_percent: Option<u32>,
    /// The number of open files, for each process.
    pub files: Option<u32>,
}

/// `ready: { http: PATH }`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HttpCheck {
    pub path: String,
    /// The export to send the request to. Resolving fills it in if the spec names none.
    pub channel: Option<ChannelName>,
}

impl Service {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn over(self, defaults: Self) -> Self {
        let (limits, other) = (self.limits, defaults.limits);
        Self {
            env: self.env.over(defaults.env),
            user: self.user.or(defaults.user),
            limits: ResourceLimits {
                memory: limits.memory.or(other.memory),
                cpu_percent: limits.cpu_percent.or(other.cpu_percent),
                files: limits.files.or(other.files),
            },
        }
    }
}

impl Env {
    pub fn is_empty(&self) -> bool {
        self.variables.is_empty()
    }

    pub fn variables(&self) -> &BTreeMap<String, Variable> {
        &self.variables
    }

    pub fn over(self, defaults: Self) -> Self {
        defaults.variables.into_iter().chain(self.variables).collect()
    }

    pub fn literals(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.variables.iter().filter_map(|(name, it)| match it {
            Variable::Literal(value) => Some((name, value)),
            Variable::Template(_) => None,
        })
    }

    /// Returns the literals as one JSON object, by name.
    pub fn literals_as_json(&self) -> Value {
        self.literals().map(|(name, it)| (name, it.clone())).collect()
    }

    /// The parts of an instance's data that the templates may read.
    pub(crate) fn reads(&self) -> &[Read] {
        self.reads.get_or_init(|| {
            let of = |it: &Variable| match it {
                Variable::Template(text) => reads_of(text),
                Variable::Literal(_) => Vec::new(),
            };
            self.variables.values().flat_map(of).collect()
        })
    }
}

impl FromIterator<(String, Variable)> for Env {
    fn from_iter<I: IntoIterator<Item = (String, Variable)>>(variables: I) -> Self {
        Self { variables: variables.into_iter().collect(), reads: OnceLock::new() }
    }
}

impl PartialEq for Env {
    fn eq(&self, other: &Self) -> bool {
        self.variables == other.variables
    }
}

impl ResourceLimits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
