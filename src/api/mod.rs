//! The operations that the command line and the server share, with their requests and responses.
//! Doc comments on types that derive `ToSchema` or `IntoParams` appear in the OpenAPI document.

mod caller;
mod change;
mod description;
mod error;
mod exec;
mod files;
mod input;
mod operation;
pub mod operations;
mod original;
mod parameters;
mod problem;
mod reply;
mod thread;

pub use caller::{Caller, Need};
pub use change::{Action, Apply, ChangeRequest, PlanRequest, Planned, Update};
pub use description::Description;
pub use exec::{Exec, Output};
pub use files::{Bytes, Files, PostedSpec};
pub use input::{
    Body, Input, Json, Outgoing, Path, Query, refuse_large, refuse_unknown_parameters, require_type,
};
pub use operation::{Operation, ValueOf, route, route_with};
pub use original::{Instance, Task};
pub use parameters::{DEFAULT_ENVIRONMENT, Id, Slug, Version, Within};
pub use problem::{ApiResult, Findings, Problem};
pub use reply::{Accepted, Created, List, Page, Reply, Resource, parse_json};
pub use thread::{STACK_SIZE, offload, spawn_offloaded};
