//! Instances and tasks in the shapes that the original ANCOR's client reads.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ancor_conductor::query::{InstanceFacts, InstanceRow, ReadModel};
use ancor_conductor::state::environment::{self, TaskState};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Instance {
    #[serde(flatten)]
    facts: InstanceFacts,
    public_ip: Option<Address>,
    interfaces: Vec<Address>,
    /// The members that are listed in the instance's data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    depends_on: Option<Vec<Member>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct Address {
    id: String,
    #[schema(value_type = String)]
    ip_address: Ipv4Addr,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct Member {
    id: String,
    name: String,
}

/// A step of the pending plan, or else of the latest change.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Task {
    /// The environment's name, a colon, and the step's id.
    id: String,
    /// The step's id in the plan.
    step: usize,
    environment: String,
    #[serde(rename = "type")]
    kind: String,
    /// The step's `instance`, `role` or `site`, and its `reason`.
    arguments: BTreeMap<String, String>,
    state: TaskState,
    error: Option<String>,
    created_at: Timestamp,
    started_at: Option<Timestamp>,
    updated_at: Timestamp,
}

impl Instance {
    /// `depends_on` is filled in only if a read model is given.
    pub fn of(InstanceRow { facts, public_ip }: InstanceRow, model: Option<&ReadModel>) -> Self {
        let address = |ip_address: Ipv4Addr| Address { id: ip_address.to_string(), ip_address };
        let members = |read_model: &ReadModel| {
            let members = read_model.dependencies(&facts.id).into_iter();
            members.map(|it| Member { id: it.id.to_string(), name: it.name.clone() }).collect()
        };
        Self {
            public_ip: public_ip.map(address),
            interfaces: vec![address(facts.ip_address)],
            depends_on: model.map(members),
            facts,
        }
    }

    pub fn into_row(self) -> InstanceRow {
        InstanceRow { facts: self.facts, public_ip: self.public_ip.map(|it| it.ip_address) }
    }
}

impl Task {
    pub fn of(environment: &str, task: environment::Task) -> Self {
        Self {
            id: format!("{environment}:{}", task.id),
            step: task.id,
            environment: environment.into(),
            kind: task.kind,
            arguments: task.arguments,
            state: task.state,
            error: task.error,
            created_at: task.created_at,
            started_at: task.started_at,
            updated_at: task.updated_at,
        }
    }

    pub fn into_task(self) -> environment::Task {
        let Self { kind, arguments, state, error, created_at, started_at, updated_at, .. } = self;
        let id = self.step;
        environment::Task { id, kind, arguments, state, error, created_at, started_at, updated_at }
    }
}
