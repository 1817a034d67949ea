//! Plans and runs changes. Every change, whether a user or the supervisor starts it, goes this way:
//!
//! 1. `stage` takes the environment's lease, and `request` turns the request into a proposal.
//! 2. `pipeline` checks the real system, plans the proposal and verifies the plan.
//! 3. The result is a [`Change`] (`staged`), which can be shown, saved (see `show_plan`) or run.
//! 4. `run` stores it as the active change (`records`, `channel_secrets`, `rotated_secrets`),
//!    reserves addresses (`reservations`), and gives the plan to the executor.
//! 5. `final_check` checks the instances. After a failure, `retry` plans the rest again.
//! 6. `records` stores the change as committed. A change that fails stays active and can be
//!    resumed, unless `automatic_rollback` undoes it.
//!
//! `backups` opens the repository for a change, and takes the backups that must precede it.
//!
//! Meanwhile, `withdrawal` takes failed instances out of member lists, and `takeover` resumes a
//! change whose server has died. `manual_repair` runs several changes in a row, and `hosts` runs
//! changes in several environments. `environments` and `volumes` hold the operations that need no plan.

mod automatic_rollback;
mod backups;
mod channel_secrets;
mod environments;
mod error;
mod final_check;
pub mod hosts;
mod manual_repair;
pub mod pipeline;
pub(crate) mod preview;
mod records;
mod request;
mod reservations;
mod retry;
mod rotated_secrets;
mod run;
mod show_plan;
mod stage;
mod staged;
mod takeover;
mod volumes;
mod withdrawal;

pub use environments::{add_environment, protect};
pub use error::{ChangeError, StaleReason};
pub(crate) use manual_repair::MAX_ROUNDS;
pub use request::{Edit, Request, SecretSelection, StageOptions};
pub(crate) use request::{Trigger, check_backup_role, edit::check_sites, restore::Deployment};
pub(crate) use retry::Retries;
pub use show_plan::{StoredPlan, show_plan};
pub use stage::stage;
pub(crate) use stage::{stage_leased, stage_trigger};
pub use staged::Change;
pub use takeover::{Orphans, find_orphans, halt, take_over};
pub(crate) use volumes::destroy_scratch_environment;
pub use volumes::{PurgedVolume, purge_volume};
pub use withdrawal::StagedWithdrawal;
pub(crate) use withdrawal::stage_withdrawal;
