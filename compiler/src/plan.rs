//! The plan as data: a partial order of small steps, and a summary of them for the user.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::firewall::Firewall;
use crate::name::{ChannelName, Digest, InstanceId, RoleName, SiteName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// A step's id is its position in this list. A step depends only on earlier steps.
    pub steps: Vec<Step>,
    pub changes: Vec<Change>,
    pub data: Vec<DataChange>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub openings: Vec<Opening>,
    /// How Puppet catalogs change. The conductor adds these, because they need Puppet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub catalogs: Vec<ResourceChange>,
    /// The roles that have too few ready instances at some point in the plan.
    pub downtime: BTreeSet<RoleName>,
    /// The stateful instances that the plan destroys. Removing the environment does not count.
    pub data_loss: Vec<String>,
    /// Other consequences that the user should know.
    pub notes: Vec<String>,
    pub waivers: Waivers,
    /// True if the environment is being removed and no order of removal satisfies its constraints.
    pub sets_constraints_aside: bool,
    /// In a rotation, the first step of the phase that drops the old credentials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_phase: Option<StepId>,
    /// In a restore, the number of steps in each stage. A stage begins when the one before has ended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<usize>,
}

pub type StepId = usize;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub action: Action,
    pub reason: Reason,
    /// The step starts once all of these steps have succeeded.
    pub after: Vec<StepId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    CreateNetwork {
        site: SiteName,
        cidr: Ipv4Net,
    },
    RemoveNetwork {
        site: SiteName,
        cidr: Ipv4Net,
    },
    /// Sets the firewall of every instance of a role, and of those created later.
    Firewall {
        role: RoleName,
        firewall: Firewall,
    },
    /// Creates the next generation of a role's member list. Importers get it in a configure step.
    Publish {
        role: RoleName,
        generation: u64,
        delta: Delta,
    },
    /// A barrier with no effect, which waits for many instances to start or become ready. `role` is
    /// `None` where a constraint orders several roles.
    Await {
        role: Option<RoleName>,
    },
    /// A barrier with no effect, which waits for every importer to confirm its data or stop.
    Confirm {
        role: RoleName,
    },
    Instance {
        id: InstanceId,
        operation: Operation,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Create,
    /// On a ready instance this includes the reload.
    Configure {
        config: Config,
    },
    /// Runs `before_rollout`, between the first configure and the start.
    Migrate,
    /// Runs a `before` job: on a new instance before its start, or else on a ready one.
    Job {
        name: String,
        release: String,
    },
    /// Copies the volumes of a stopped instance, or runs the `backup` hook of a ready one.
    Backup,
    /// Replaces the volumes' files of a stopped instance, or runs the `restore` hook of a ready one.
    Restore {
        /// The role whose instances and volumes no longer hold a copy of the data after this step.
        replicas: Option<RoleName>,
        /// Whether the instance must restart to use the data.
        restarts: bool,
    },
    /// Sends an observer its monitored members. The plan continues even if this step fails.
    Observe,
    Start,
    /// The instance must pass its ready check, and then keep passing for `watch`.
    Ready {
        watch: Duration,
    },
    Expose {
        address: Ipv4Addr,
    },
    #[serde(rename = "conceal")]
    Unexpose {
        address: Ipv4Addr,
    },
    Drain,
    Stop,
    /// Frees a stopped instance's volumes. The instance cannot start again, but keeps its address.
    Detach,
    Destroy,
    /// Waits until a replica has its master's current data. The master still accepts writes.
    CatchUp,
    Demote,
    /// Replaces `Demote` for a failed master. Its machine is terminated and its volumes are kept.
    Fence,
    /// Replaces `Create`. The replica catches up with the demoted master and takes over.
    Promote,
    /// Replaces `Drain` and `Stop` for a promoted replica, whose service keeps running.
    Resign,
    /// Replaces `Destroy` for a promoted replica. Only the firewall of its old role is removed.
    Release,
}

/// Identifies one version of an instance's data, without copying any member list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// Counts this instance's configure steps, from 1.
    pub generation: u64,
    #[serde(rename = "wiring")]
    pub role_config: Digest,
    /// For each import, a generation of the imported role's view.
    pub views: BTreeMap<RoleName, u64>,
    /// The imports that are part of a cycle of strong imports.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub cyclic: BTreeSet<RoleName>,
}

/// The difference between one generation of a member list and the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delta {
    pub add: Vec<InstanceId>,
    pub remove: Vec<InstanceId>,
}

/// Why a step runs. Hooks get it as `ANCOR_REASON`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Bootstrap,
    Join,
    Change,
    Replace,
    Retire,
    Teardown,
}

/// What happens to one instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Change {
    pub action: ChangeAction,
    pub instance: String,
    pub role: RoleName,
    pub site: SiteName,
    #[schema(value_type = String)]
    pub ip_address: Ipv4Addr,
    pub reason: String,
    /// Whether a reconfigure interrupts the instance's service.
    pub restart: bool,
}

/// A firewall rule that admits traffic from outside, and whether the plan opens, keeps or closes
/// it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Opening {
    pub role: RoleName,
    pub channel: ChannelName,
    /// The ports on the role's instances, such as `80/tcp`.
    pub ports: Vec<String>,
    #[schema(value_type = String)]
    pub from: Ipv4Net,
    pub state: OpeningState,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OpeningState {
    Opens,
    Stays,
    Closes,
}

/// One value of a role's `data` that changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DataChange {
    pub role: RoleName,
    /// The path to the value, with a dot between the keys of nested mappings.
    pub key: String,
    pub old: Option<serde_json::Value>,
    pub new: Option<serde_json::Value>,
}

/// One resource that changes in a role's Puppet catalog.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ResourceChange {
    pub role: RoleName,
    /// Such as `File[/etc/motd]`.
    pub resource: String,
    pub action: ResourceAction,
    /// The attributes that change, by name.
    pub attributes: BTreeMap<String, AttributeChange>,
    /// Whether applying the change may restart a service.
    pub restarts: bool,
    /// The services and commands that the change refreshes.
    pub refreshes: Vec<String>,
    /// The manifest and line that declare the resource.
    pub declared_at: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ResourceAction {
    Add,
    Change,
    /// Puppet no longer manages the resource. It deletes only a file in a folder that it purges.
    Remove,
}

/// The values of an attribute, or for a file's content its changed lines. Secrets are hidden.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AttributeChange {
    pub old: Option<serde_json::Value>,
    pub new: Option<serde_json::Value>,
    /// The hunks of a unified diff.
    pub diff: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeAction {
    Add,
    Promote,
    Reconfigure,
    Expose,
    #[serde(rename = "conceal")]
    Unexpose,
    Remove,
}

/// The risks that the user has accepted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Waivers {
    pub any_downtime: bool,
    pub downtime: BTreeSet<RoleName>,
    pub data_loss: bool,
    /// Continue when a leaving instance cannot be reached, or its hooks fail.
    pub force: bool,
}

impl Waivers {
    pub fn allow_downtime(&self, role: &RoleName) -> bool {
        self.any_downtime || self.downtime.contains(role)
    }

    pub fn union(mut self, other: &Waivers) -> Waivers {
        self.any_downtime |= other.any_downtime;
        self.downtime.extend(other.downtime.iter().cloned());
        self.data_loss |= other.data_loss;
        self.force |= other.force;
        self
    }
}

impl Action {
    /// The word for this kind of step in JSON, tasks and progress.
    pub fn kind(&self) -> &'static str {
        match self {
            Action::CreateNetwork { .. } => "create_network",
            Action::RemoveNetwork { .. } => "remove_network",
            Action::Firewall { .. } => "firewall",
            Action::Publish { delta, .. } if delta.add.is_empty() => "withdraw",
            Action::Publish { .. } => "publish",
            Action::Await { .. } => "await",
            Action::Confirm { .. } => "confirm",
            Action::Instance { operation, .. } => match operation {
                Operation::Create => "create",
                Operation::Configure { .. } => "configure",
                Operation::Migrate => "before_rollout",
                Operation::Job { .. } => "job",
                Operation::Backup => "backup",
                Operation::Restore { .. } => "restore",
                Operation::Observe => "observe",
                Operation::Start => "start",
                Operation::Ready { .. } => "ready",
                Operation::Expose { .. } => "expose",
                Operation::Unexpose { .. } => "conceal",
                Operation::Drain => "drain",
                Operation::Stop => "stop",
                Operation::Detach => "detach",
                Operation::Destroy => "destroy",
                Operation::CatchUp => "catch_up",
                Operation::Demote => "demote",
                Operation::Fence => "fence",
                Operation::Promote => "promote",
                Operation::Resign => "resign",
                Operation::Release => "release",
            },
        }
    }

    pub fn instance(&self) -> Option<&InstanceId> {
        match self {
            Action::Instance { id, .. } => Some(id),
            _ => None,
        }
    }

    /// The role of a step that concerns a whole role.
    pub fn role(&self) -> Option<&RoleName> {
        match self {
            Action::Firewall { role, .. }
            | Action::Publish { role, .. }
            | Action::Confirm { role } => Some(role),
            Action::Await { role } => role.as_ref(),
            _ => None,
        }
    }

    /// Whether the step exists only to wait for other steps.
    pub fn is_barrier(&self) -> bool {
        matches!(self, Action::Await { .. } | Action::Confirm { .. })
    }

    /// Whether the step changes anything outside the model.
    pub fn has_effect(&self) -> bool {
        !self.is_barrier()
            && !matches!(
                self,
                Action::Publish { .. } | Action::Instance { operation: Operation::Resign, .. }
            )
    }
}

impl Reason {
    pub fn word(self) -> &'static str {
        match self {
            Reason::Bootstrap => "bootstrap",
            Reason::Join => "join",
            Reason::Change => "change",
            Reason::Replace => "replace",
            Reason::Retire => "retire",
            Reason::Teardown => "teardown",
        }
    }
}
