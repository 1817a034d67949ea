//! Planning and running changes.

mod automatic_rollback;
mod channel_secrets;
mod environments;
mod error;
mod final_check;
mod manual_repair;
pub mod pipeline;
mod records;
mod request;
mod reservations;
mod retry;
mod run;
mod show_plan;
mod stage;
mod staged;
mod takeover;
mod volumes;
mod withdrawal;

pub use environments::{add_environment, protect};
pub use error::{ChangeError, StaleReason};
pub(crate) use manual_repair::MOST_ROUNDS;
pub use request::{Edit, Request, Staging};
pub(crate) use request::{Trigger, edit::check_sites};
pub(crate) use retry::Retries;
pub use show_plan::{StoredPlan, show_plan};
pub use stage::stage;
pub(crate) use stage::{stage_trigger, stage_under};
pub use staged::Change;
pub use takeover::{Orphans, find_orphans, halt, take_over};
pub use volumes::purge_volume;
pub(crate) use volumes::raze;
pub use withdrawal::StagedWithdrawal;
pub(crate) use withdrawal::{ask_to_withdraw, stage_withdrawal};
