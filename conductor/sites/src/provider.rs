//! Sites: what makes networks, instances, firewalls and public addresses.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use ancor_compiler::lower::{ImageNeeds, SiteFacts};
use ancor_compiler::name::{InstanceId, SiteName, VolumeId};
use ancor_compiler::plan::Plan;
use ancor_compiler::target::{Placement, Target};
use async_trait::async_trait;
use ipnet::Ipv4Net;

use crate::error::{Error, Result};
use crate::layout::{Drift, Layout, Machine, SiteFirewall};
use crate::settings::Site;
use crate::transport::Transport;

/// More steps at once would be throttled by an API or by sshd.
pub const USUAL_PARALLELISM: usize = 16;

/// One site, as one environment uses it.
///
/// # Guarantees
///
/// - Every method can be repeated. Creating what exists adopts it, and removing what is gone
///   succeeds. Resources carry the environment's id, and no other environment's is touched.
/// - An instance has exactly its placement's address.
/// - Destroying an instance ends every process that was started through its transport. Its volumes
///   keep their data for the next instance that names them.
/// - `facts`, `drift`, `has_namesake` and the checks change nothing.
#[async_trait]
pub trait Provider: Send + Sync {
    /// One line on what the site is and whether it works.
    async fn describe(&self) -> Result<String>;

    /// What a user should know before committing a plan here.
    fn caveats(&self) -> Vec<String> {
        Vec::new()
    }

    /// How many steps to run at once, unless the user says.
    fn parallelism(&self) -> usize {
        USUAL_PARALLELISM
    }

    /// The environment's own networks are not among the ranges taken. `capacity` is left open.
    async fn facts(&self) -> Result<SiteFacts>;

    /// What the image for an `os` asks of a flavor, if the site has flavors and can tell.
    async fn image_needs(&self, _os: &str) -> Option<ImageNeeds> {
        None
    }

    /// Whether a network that has been created is here. A site that is bound to one machine is
    /// another site on the next, where every instance would seem to be gone.
    async fn has_network(&self, _cidr: Ipv4Net) -> Result<bool> {
        Ok(true)
    }

    /// Refuses a target that cannot work here.
    async fn check(&self, _target: &Target) -> Result<()> {
        Ok(())
    }

    /// Refuses a plan for which a cloud lacks an image or the quota. `layout` has all that it starts
    /// with and all that it makes.
    async fn check_quota(&self, _layout: &Layout, _plan: &Plan) -> Result<()> {
        Ok(())
    }

    /// Whether the site has anything of another environment with this name, or, with `or_own`, of
    /// this one. A site that is part of this machine has as many of a name as there are homes.
    async fn has_namesake(&self, _or_own: bool) -> Result<bool> {
        Ok(false)
    }

    /// Allocates the layout's outer addresses, and returns them by the planned ones. Comes before
    /// the first step.
    async fn reserve(&self, _layout: &Layout) -> Result<BTreeMap<Ipv4Addr, Ipv4Addr>> {
        Ok(BTreeMap::new())
    }

    /// Removes the addresses and rules that the layout no longer has, and grows its volumes. Comes
    /// after the last step.
    async fn tidy(&self, _layout: &Layout) -> Result<()> {
        Ok(())
    }

    /// How the site differs from the layout.
    async fn drift(&self, layout: &Layout) -> Result<Vec<Drift>>;

    /// The instances that ancor.yaml would make differently now, as from another image.
    async fn outdated(&self, _layout: &Layout) -> Result<Vec<Drift>> {
        Ok(Vec::new())
    }

    /// Makes what instances are created from. Comes before the first `create_instance`.
    async fn prepare(&self, _target: &Target, _progress: Progress<'_>) -> Result<()> {
        Ok(())
    }

    /// What identifies each image that `prepare` or `check_quota` has found, by a name for it.
    async fn images(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    /// Starts again any process of the provider's own that has died. Comes before every commit.
    async fn revive(&self) {}

    /// Whether `wake` can start an instance whose drift is `Stopped`.
    fn can_wake(&self) -> bool {
        false
    }

    /// Starts an instance's machine if it has stopped. It then admits nobody that its firewall would not.
    async fn wake(&self, _placement: &Placement) -> Result<()> {
        Ok(())
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()>;

    async fn remove_network(&self, cidr: Ipv4Net) -> Result<()>;

    /// On return the instance takes commands, is behind its walls, and has its volumes, which are
    /// made if need be. One with `user_data` has only what `boot` needs.
    async fn create_instance(&self, machine: &Machine) -> Result<()>;

    /// Returns once an instance with `user_data` runs.
    async fn boot(&self, _machine: &Machine, _user_data: &str) -> Result<()> {
        Err(Error::Site("this site is not a cloud, so it applies no `user_data`".into()))
    }

    fn check_user_data(&self, _placement: &Placement, _user_data: &str) -> Result<()> {
        Ok(())
    }

    /// The key that an instance showed when it was created, if that is to be remembered.
    fn host_key(&self, _placement: &Placement) -> Option<String> {
        None
    }

    /// Returns once the site confirms that an instance's machine is off, where destroying the instance
    /// would not prove that. It comes before a master is fenced, and before a volume is freed.
    async fn power_off(&self, _placement: &Placement) -> Result<()> {
        Ok(())
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()>;

    /// Frees the volumes of an instance that will not start again. Where nobody else can take its
    /// address, destroying it does that.
    async fn detach_volumes(&self, placement: &Placement) -> Result<()> {
        self.destroy_instance(placement).await
    }

    /// `host` is the one of a pool that it is on.
    async fn remove_volume(&self, id: &VolumeId, host: Option<Ipv4Addr>) -> Result<()>;

    /// Sets the firewall of one role's instances. Connections that are open stay open. A second
    /// wall is that of the other role on a machine, and is not to change.
    async fn set_firewall(&self, members: &[Placement], walls: &[SiteFirewall]) -> Result<()>;

    /// Leads a public address to the instance.
    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()>;

    async fn unexpose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()>;

    fn transport(&self, placement: &Placement) -> Box<dyn Transport>;

    /// How Ansible gets to an instance, if not by SSH to its address.
    async fn ansible_variables(
        &self,
        _placement: &Placement,
    ) -> Result<Vec<(&'static str, String)>> {
        Ok(Vec::new())
    }
}

/// Whose resources a provider manages.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub id: &'a str,
    pub name: &'a str,
    /// `ANCOR_HOME`, as an absolute path.
    pub home: &'a Path,
    /// The `ANCOR_HOME` of the environment's first change.
    pub first_home: Option<&'a Path>,
    /// By machine.
    pub host_keys: &'a BTreeMap<InstanceId, String>,
    /// What the keys of its cloud instances follow from, or why that cannot be had.
    pub ssh_secret: Result<&'a str, &'a str>,
}

impl<'a> Owner<'a> {
    /// One that has logged in nowhere.
    pub fn new(id: &'a str, name: &'a str, home: &'a Path) -> Self {
        static NONE: BTreeMap<InstanceId, String> = BTreeMap::new();
        Self {
            id,
            name,
            home,
            first_home: None,
            host_keys: &NONE,
            ssh_secret: Err("the environment has no keys for SSH yet"),
        }
    }
}

/// Receives a line about slow work, such as building an image.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// The providers of the sites that a change is about.
pub type Providers = BTreeMap<SiteName, Arc<dyn Provider>>;

/// The part of an existing network that a site's instances may use.
pub(crate) fn within(site: &Site, network: Ipv4Net) -> Result<Ipv4Net> {
    match site.cidr {
        Some(cidr) if !network.contains(&cidr) => Err(Error::Site(format!(
            "the `cidr` of `{}` is not within its existing network, {network}. Change it, or leave it out",
            site.name
        ).into())),
        cidr => Ok(cidr.unwrap_or(network)),
    }
}

/// Why an instance is not created on a volume that has held data, and that its site no longer has.
pub(crate) fn volume_is_gone(id: &VolumeId) -> String {
    format!(
        "the volume {id} is gone from its site. Put it back, or accept an empty one with --allow-data-loss"
    )
}
