//! Operations that read an environment. None of them waits for a running change.

mod backups;
mod definitions;
mod doctor;
mod drift;
mod error;
mod history;
pub(crate) mod hosts;
mod inventory;
mod lookup;
mod read_model;
mod restarts;
mod rows;
mod status;
mod supervision;
mod volumes;

pub use definitions::{Import, edited_spec};
pub use doctor::{Finding, doctor};
pub use drift::{find_drift, find_resource_drift};
pub use history::{list_history, list_traces, show_trace};
pub use hosts::{HostRow, Resources, list_hosts};
pub use inventory::inventory;
pub use lookup::{
    Classification, LookupClient, Node, cached_data, certnames, export, find_node_at,
    record_report, reveal, value_at,
};
pub(crate) use lookup::{check_prefix, reveal_or_mask};
pub use read_model::{
    ReadModel, Subject, instance_row, list_instances, list_tasks, load_read_model,
    load_read_models, show_environment, unreadable_environments,
};
pub use restarts::refresh_restarts;
pub use rows::{
    EnvironmentDetail, EnvironmentRow, GoalRow, InstanceFacts, InstanceRow, RoleRow, VolumeRow,
};
pub use status::{StatusRow, status};
pub use supervision::{Supervision, list_checks, list_decisions, list_samples, show_supervision};
pub(crate) use volumes::volume_rows;
