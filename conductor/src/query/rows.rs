//! The rows of the lists that the command line prints and the API returns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ancor_compiler::name::{ChannelName, InstanceId, RoleName, SiteName, VolumeId};
use ancor_compiler::requirement::Size;
use ancor_compiler::system::Stage;
use ancor_compiler::target::Ports;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::Supervision;
use crate::state::notes::Report;
use crate::state::{Endpoint, Health};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EnvironmentRow {
    pub id: String,
    pub slug: String,
    pub name: String,
    /// Always null. The field exists for compatibility with the original ANCOR.
    pub description: Option<String>,
    /// The site of every role that does not name its own `sites`.
    pub site: Option<SiteName>,
    /// The sites where the environment has resources, or is planned to.
    pub sites: BTreeSet<SiteName>,
    /// `empty`, `planned`, `changing`, `unfinished`, `deployed`, `removed` (only volumes remain) or
    /// `unreadable`.
    pub state: String,
    /// Whether a change is running.
    pub locked: bool,
    pub protected: bool,
    pub revision: u64,
    pub instances: usize,
    pub volumes: usize,
    /// Why a change that a server ran is unfinished, or why the environment cannot be read.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct EnvironmentDetail {
    #[serde(flatten)]
    pub summary: EnvironmentRow,
    pub supervision: Supervision,
    pub goals: Vec<GoalRow>,
    pub roles: Vec<RoleRow>,
    pub endpoints: Vec<Endpoint>,
    /// The values of the spec's parameters.
    pub parameters: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GoalRow {
    /// The environment's name and the goal's slug, joined by a colon.
    pub id: String,
    pub slug: String,
    pub name: String,
    pub description: Option<String>,
    pub roles: Vec<RoleName>,
    pub environment: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RoleRow {
    /// The environment's name and the role's slug, joined by a colon.
    pub id: String,
    pub slug: RoleName,
    pub name: String,
    pub description: Option<String>,
    pub min: u32,
    pub max: Option<u32>,
    pub count: usize,
    pub is_public: bool,
    pub implementation: String,
    pub version: Option<String>,
    pub sites: BTreeSet<SiteName>,
    pub imports: Vec<RoleName>,
    /// The role of this role's replicas.
    pub failover: Option<RoleName>,
    pub environment: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct InstanceRow {
    #[serde(flatten)]
    pub facts: InstanceFacts,
    #[schema(value_type = Option<String>)]
    pub public_ip: Option<Ipv4Addr>,
}

/// An instance without its public address, which has another shape in the original ANCOR's API.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct InstanceFacts {
    pub id: InstanceId,
    pub name: String,
    pub role: RoleName,
    pub index: u32,
    pub site: SiteName,
    pub zone: Option<String>,
    pub flavor: Option<String>,
    #[schema(value_type = String)]
    pub ip_address: Ipv4Addr,
    pub stage: Stage,
    pub planned_stage: Stage,
    /// The health at the supervisor's last check, if that check is recent.
    pub health: Health,
    /// How many times the service has exited and been restarted. Null if that is not known.
    pub restarts: Option<u32>,
    pub version: Option<String>,
    pub exports: BTreeMap<ChannelName, Ports>,
    /// The name of each of the instance's volumes, by key.
    pub volumes: BTreeMap<String, VolumeId>,
    pub error: Option<String>,
    pub report: Option<Report>,
    pub environment: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct VolumeRow {
    pub name: VolumeId,
    pub role: RoleName,
    pub index: u32,
    /// The volume's key in the role's `volumes`.
    pub volume: String,
    pub site: SiteName,
    pub zone: Option<String>,
    pub size: Size,
    /// `attached`, `kept` (for the next instance of its role and index) or `set_aside` (retained,
    /// but for no instance).
    pub state: String,
    pub instance: Option<String>,
    pub environment: String,
}
