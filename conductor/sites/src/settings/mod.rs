//! The `sites` of `ancor.yaml`.

mod cloud;
mod master;
mod site;
mod ssh;

pub use cloud::{CloudKind, CloudSite, Ec2Site, OpenStackSite, Strictness};
pub use master::PuppetMaster;
pub use site::read;
pub use site::{DockerSite, Site, SiteKind};
pub use ssh::{Endpoint, Host, PoolSite, Ssh};
