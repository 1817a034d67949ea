//! The places where instances run, and the ways to run commands on them.
//!
//! A [`provider::Provider`] creates networks, instances and volumes at one site, and a
//! [`transport::Transport`] runs commands on one instance. [`connector`] chooses the provider that
//! a site's [`settings`] name. The other folders implement the providers and the SSH transport.

mod cloud;
pub mod connector;
mod docker;
mod docker_settings;
mod ec2;
pub mod engine;
mod error;
pub mod files;
pub mod host;
pub mod http;
pub mod isolation;
pub mod layout;
mod local;
mod nftables;
mod openstack;
mod pool;
mod processes;
pub mod provider;
pub mod registry;
pub mod settings;
mod ssh;
pub mod transport;

pub use cloud::JUMP_HOST;
pub use error::{Error, Result};
pub use local::{local_environments, relay};
pub use nftables::replace_table;
pub use ssh::EDIT_SCRIPT;
