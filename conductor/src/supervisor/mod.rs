//! The supervisor checks an environment in rounds, and stages the changes that `reconcile` chooses.
//! It also starts the jobs and backups that have a schedule.

mod instruction;
mod schedule;
mod watch;

pub use instruction::{Instruction, instruct};
pub use schedule::{ScheduledTask, due_tasks};
pub use watch::{StagedWork, Supervisor};
