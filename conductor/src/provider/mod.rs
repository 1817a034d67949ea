//! Sites: what makes networks, instances, firewalls and public addresses.

mod docker;
mod host;
mod local;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use ancor_compiler::lower::SiteFacts;
use ancor_compiler::name::SiteName;
use ancor_compiler::system::Firewall;
use ancor_compiler::target::{Placement, Target};
use async_trait::async_trait;
use ipnet::Ipv4Net;

pub(crate) use host::find_program;
pub use local::relay;

use crate::Result;
use crate::config::{Site, SiteKind};
use crate::event::Observer;
use crate::transport::Transport;

/// One site, as one environment uses it.
///
/// # Guarantees
///
/// - Every method can be repeated. Creating what exists adopts it, and removing what is gone
///   succeeds. Resources carry the environment's id, and no other environment's is touched.
/// - An instance has exactly its placement's address.
/// - Destroying an instance ends every process that was started through its transport.
/// - `facts` and `check` change nothing.
#[async_trait]
pub trait Provider: Send + Sync {
    /// One line on what the site is and whether it works.
    async fn describe(&self) -> Result<String>;

    /// What a user should know before committing a plan here.
    fn caveats(&self) -> Vec<String> {
        Vec::new()
    }

    /// The environment's own networks are not among the ranges taken. `capacity` is left open.
    async fn facts(&self) -> Result<SiteFacts>;

    /// Refuses a target that cannot work here.
    async fn check(&self, _target: &Target) -> Result<()> {
        Ok(())
    }

    /// Makes what instances are created from. Comes before the first `create_instance`.
    async fn prepare(&self, _target: &Target, _observer: Observer<'_>) -> Result<()> {
        Ok(())
    }

    /// Starts again any process of the provider's own that has died. Comes before every commit.
    async fn revive(&self) {}

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()>;

    async fn remove_network(&self, cidr: Ipv4Net) -> Result<()>;

    /// On return the instance takes commands, and is behind `firewall`.
    async fn create_instance(&self, placement: &Placement, firewall: &Firewall) -> Result<()>;

    async fn destroy_instance(&self, placement: &Placement) -> Result<()>;

    /// Sets the firewall of one role's instances. Connections that are open stay open.
    async fn set_firewall(&self, members: &[Placement], firewall: &Firewall) -> Result<()>;

    /// Leads a public address to the instance.
    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()>;

    async fn conceal(&self, placement: &Placement, address: Ipv4Addr) -> Result<()>;

    fn transport(&self, placement: &Placement) -> Box<dyn Transport>;
}

/// Whose resources a provider manages.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub id: &'a str,
    pub name: &'a str,
    /// `ANCOR_HOME`, as an absolute path.
    pub home: &'a Path,
}

/// The providers of the sites that a change is about.
pub type Providers = BTreeMap<SiteName, Arc<dyn Provider>>;

/// What gives a site its provider. Simulations bring their own.
#[async_trait]
pub trait Connector: Send + Sync {
    /// Fails if the site cannot be reached.
    async fn connect(&self, site: &Site, owner: Owner<'_>) -> Result<Arc<dyn Provider>>;
}

/// The providers that `ancor.yaml` names.
#[derive(Default)]
pub struct Declared {
    /// A command line that calls [`relay::serve`] with one more argument, for `local` sites.
    pub relay: Vec<std::ffi::OsString>,
}

#[async_trait]
impl Connector for Declared {
    async fn connect(&self, site: &Site, owner: Owner<'_>) -> Result<Arc<dyn Provider>> {
        Ok(match &site.kind {
            SiteKind::Local => Arc::new(local::Local::new(site, owner, &self.relay)?),
            SiteKind::Docker(options) => {
                Arc::new(docker::Docker::connect(site, options, owner).await?)
            }
        })
    }
}
