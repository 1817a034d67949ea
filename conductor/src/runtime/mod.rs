//! Connects to sites and running instances, configures the instances and checks their health.

pub mod access;
pub mod agents;
pub(crate) mod authority;
pub mod backups;
pub mod checker;
pub mod configurer;
pub(crate) mod dry_runs;
mod error;
pub mod inspector;
pub(crate) mod jobs;
pub mod master;
pub mod repository;
pub mod revival;
pub mod sites;
