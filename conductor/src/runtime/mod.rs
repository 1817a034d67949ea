//! Reaching running instances: connecting to their sites, configuring them and checking their health.

pub mod access;
pub mod checker;
pub mod configurer;
mod error;
pub mod inspector;
pub mod master;
pub mod sites;
