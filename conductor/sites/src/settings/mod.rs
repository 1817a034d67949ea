//! Reads and validates the `sites` section of `ancor.yaml`.

mod cloud;
mod master;
mod site;
mod ssh;
mod values;

pub use cloud::{CloudKind, CloudSite, Ec2Site, OpenStackSite, Strictness};
pub use master::PuppetMaster;
pub use site::{DockerSite, Site, SiteKind, read};
pub use ssh::{Endpoint, Host, PoolSite, Ssh};
