//! Operations that only read. None of them waits for a change that is running.

mod doctor;
mod drift;
mod history;
mod inventory;
mod lookup;
mod outline;
mod outlook;
pub(crate) mod rows;
mod status;
mod supervision;
mod volumes;

pub use doctor::Finding;
pub use lookup::{Asker, Classification, Node, value_at};
pub(crate) use lookup::{check_prefix, shown};
pub use outline::Import;
pub use outlook::{Outlook, Subject};
pub use rows::{
    EnvironmentDetail, EnvironmentRow, GoalRow, InstanceFacts, InstanceRow, RoleRow, VolumeRow,
};
pub use status::StatusRow;
pub use supervision::Supervision;
pub(crate) use volumes::rows;
