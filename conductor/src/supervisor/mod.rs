//! The supervisor checks an environment in rounds, and stages the changes that `reconcile` chooses.

mod instruction;
mod watch;

pub use instruction::{Instruction, instruct};
pub use watch::{StagedWork, Supervisor};
