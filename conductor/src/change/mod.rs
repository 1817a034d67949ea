//! Planning and running changes.

mod automatic_rollback;
mod channel_secrets;
mod environments;
mod final_check;
mod manual_repair;
pub mod pipeline;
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

pub(crate) use manual_repair::MOST_ROUNDS;
pub(crate) use request::Wish;
pub use request::{Edit, Request, Staging};
pub(crate) use retry::Retries;
pub use show_plan::StoredPlan;
pub use staged::Change;
pub use takeover::Orphans;
pub use withdrawal::StagedWithdrawal;
