//! The pure half of ancor, which compiles ARML text into a verified plan.
//!
//! ```text
//! text -> arml::check -> Spec -> resolve -> Blueprint -> lower -> Target
//!      -> planner::plan -> Plan -> verify
//! ```
//!
//! This crate uses no disk, network, clock or ambient randomness. The caller passes in files as
//! [`bundle::Bundle`]s, facts about a site as [`lower::SiteFacts`], and randomness as a seed.

pub mod ansible;
pub mod arml;
pub mod backup;
pub mod blueprint;
pub mod bundle;
pub mod code;
mod conflict;
pub mod constraint;
pub mod credentials;
pub mod diagnostic;
pub mod emit;
mod fault;
mod firewall;
pub mod job;
pub mod lower;
pub mod name;
pub mod plan;
pub mod planner;
pub mod policy;
pub mod puppet;
pub mod requirement;
pub mod resolve;
pub mod secret;
pub mod system;
pub mod target;
pub mod verify;
pub mod yaml;
