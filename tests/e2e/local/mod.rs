//! Tests on the `local` site, where instances are real processes.

mod checks;
mod clusters;
mod debugger;
mod edits;
mod explorer;
mod failover;
mod failures;
mod files;
mod history;
mod hooks;
mod keeper;
mod leaks;
mod outputs;
mod plans;
mod processes;
mod public;
pub mod quick_start;
mod roles;
mod secrets;
mod site;
mod soak;
mod supervisor;
mod surroundings;
mod values;
mod variables;
mod volumes;
mod withdrawals;
