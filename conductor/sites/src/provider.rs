//! The [`Provider`] trait, which manages the networks, instances, firewalls and volumes of a site.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use ancor_compiler::blueprint::Build;
use ancor_compiler::lower::{ImageNeeds, SiteFacts};
use ancor_compiler::name::{InstanceId, SiteName, VolumeId};
use ancor_compiler::plan::Plan;
use ancor_compiler::requirement::{Method, Needs, ResourceLimits, Service};
use ancor_compiler::target::{Placement, Target};
use async_trait::async_trait;
use ipnet::Ipv4Net;

use crate::error::{Result, SharedError};
use crate::layout::{Drift, Layout, Machine, SiteFirewall};
use crate::settings::Site;
use crate::transport::{Output, Transport};

/// A cloud's API or sshd would throttle more concurrent steps than this.
pub const DEFAULT_PARALLELISM: usize = 16;

/// Manages one environment's resources at one site.
///
/// # Guarantees
///
/// - Every method is idempotent. Creating a resource that exists adopts it, and removing one that
///   is gone succeeds. Resources carry the environment's id, and those of other environments are
///   never touched.
/// - An instance has exactly the address in its placement.
/// - Destroying an instance ends every process that was started through its transport. Its volumes
///   keep their data for the next instance that names them.
/// - `facts`, `drift`, `is_name_in_use` and the checks change nothing.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Describes in one line what the site is and whether it works.
    async fn describe(&self) -> Result<String>;

    /// Returns warnings that the user should read before committing a plan at this site.
    fn caveats(&self) -> Vec<String> {
        Vec::new()
    }

    /// Says which of a service's `user` and `limits` the site does not apply as written. Each text
    /// completes a sentence whose subject is the site.
    async fn service_caveats(&self, _: &Placement, _: &Build, _service: &Service) -> Vec<String> {
        Vec::new()
    }

    /// Applies the limits that only the site can enforce. Runs before each start of the service.
    async fn set_limits(&self, _: &Placement, _: &Build, _limits: ResourceLimits) -> Result<()> {
        Ok(())
    }

    /// The number of concurrent steps, unless the user chooses another.
    fn parallelism(&self) -> usize {
        DEFAULT_PARALLELISM
    }

    /// Returns what lowering needs to know about the site. The ranges in `taken` exclude the
    /// environment's own networks, and `capacity` is left unset.
    async fn facts(&self) -> Result<SiteFacts>;

    /// Returns the smallest flavor that the image for an `os` needs, if the site can tell.
    async fn image_needs(&self, _os: &str) -> Option<ImageNeeds> {
        None
    }

    /// Whether a network that the environment created exists here. This detects a site that is tied
    /// to one machine being used from another, where every instance would appear to be missing.
    async fn has_network(&self, _cidr: Ipv4Net) -> Result<bool> {
        Ok(true)
    }

    /// Refuses a target that cannot work here.
    async fn check(&self, _target: &Target) -> Result<()> {
        Ok(())
    }

    /// Refuses a plan for which a cloud lacks an image or quota. `layout` includes both the
    /// resources that exist and those that the plan creates.
    async fn check_quota(&self, _layout: &Layout, _plan: &Plan) -> Result<()> {
        Ok(())
    }

    /// Whether another environment with the same name has resources at the site. With
    /// `include_own`, this environment's resources count too. Sites on this machine return `false`,
    /// since each `ANCOR_HOME` may reuse a name.
    async fn is_name_in_use(&self, _include_own: bool) -> Result<bool> {
        Ok(false)
    }

    /// Allocates the layout's floating IPs before the first step. Returns a map from each planned
    /// address to its floating IP.
    async fn reserve(&self, _layout: &Layout) -> Result<BTreeMap<Ipv4Addr, Ipv4Addr>> {
        Ok(BTreeMap::new())
    }

    /// After the last step, removes the addresses and rules that the layout no longer has, and
    /// grows its volumes.
    async fn clean_up(&self, _layout: &Layout) -> Result<()> {
        Ok(())
    }

    async fn drift(&self, layout: &Layout) -> Result<Vec<Drift>>;

    /// Lists the instances that no longer match `ancor.yaml`, for example in their image.
    async fn outdated(&self, _layout: &Layout) -> Result<Vec<Drift>> {
        Ok(Vec::new())
    }

    /// Builds, finds or pulls the images for the `created` instances, before a plan's first step.
    async fn prepare(&self, _: &Target, _created: &[&Placement], _: Progress<'_>) -> Result<()> {
        Ok(())
    }

    /// Returns what the site's own engine has under an image's name, if the site has one engine.
    async fn local_image(&self, _image: &str) -> Result<Option<LocalImage>> {
        Ok(None)
    }

    /// Inspects each host of a `static` site.
    async fn hosts(&self) -> Vec<HostStatus> {
        Vec::new()
    }

    /// Runs `command` on a host as root, reboots the host, and returns when it has booted.
    async fn reboot(&self, _host: Ipv4Addr, _command: Option<&str>, _: Progress<'_>) -> Result<()> {
        Ok(())
    }

    /// Maps the name of each image that `prepare` or `check_quota` found to the image's id.
    async fn images(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    /// Restarts any helper process of the provider that has died. Runs before every commit.
    async fn respawn(&self) {}

    /// Whether `power_on` can start an instance whose drift is `Stopped`.
    fn can_power_on(&self) -> bool {
        false
    }

    /// Starts an instance's machine if it has stopped, with its firewall in effect.
    async fn power_on(&self, _placement: &Placement) -> Result<()> {
        Ok(())
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()>;

    async fn remove_network(&self, cidr: Ipv4Net) -> Result<()>;

    /// Returns when the instance accepts commands and has its firewall and its volumes, which are
    /// created if necessary. For an instance with `user_data`, this only prepares for `boot`.
    async fn create_instance(&self, machine: &Machine) -> Result<()>;

    /// Starts an instance that has `user_data`, and returns when it is running.
    async fn boot(&self, _machine: &Machine, _user_data: &str) -> Result<()> {
        Err(SharedError::UserDataUnsupported.into())
    }

    fn check_user_data(&self, _placement: &Placement, _user_data: &str) -> Result<()> {
        Ok(())
    }

    /// Returns the SSH host key that a new instance presented, if ancor should store the key.
    fn host_key(&self, _placement: &Placement) -> Option<String> {
        None
    }

    /// Waits until the site confirms that a machine is off, where destroying the instance would not
    /// prove that. Runs before a master is fenced, and before a volume is freed.
    async fn power_off(&self, _placement: &Placement) -> Result<()> {
        Ok(())
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()>;

    /// Frees the volumes of an instance that will not start again. The default destroys the
    /// instance, which is safe where no one else can take its address.
    async fn detach_volumes(&self, placement: &Placement) -> Result<()> {
        self.destroy_instance(placement).await
    }

    /// Writes the files of a volume that no instance uses, as a tar archive.
    async fn read_volume(
        &self,
        _: &VolumeId,
        _host: Option<Ipv4Addr>,
        _: Output<'_>,
    ) -> Result<()> {
        Err(SharedError::VolumeUnreadable.into())
    }

    /// At a `static` site, `host` is the machine that holds the volume.
    async fn remove_volume(&self, id: &VolumeId, host: Option<Ipv4Addr>) -> Result<()>;

    /// Sets the firewall of one role's instances, without closing open connections. During a
    /// promotion, a second entry is the unchanged firewall of the machine's other role.
    async fn set_firewall(&self, members: &[Placement], firewalls: &[SiteFirewall]) -> Result<()>;

    /// Routes a public address to the instance.
    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()>;

    async fn unexpose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()>;

    fn transport(&self, placement: &Placement) -> Box<dyn Transport>;

    /// Returns Ansible's connection variables, if SSH to the instance's address would not work.
    async fn ansible_variables(&self, _: &Placement) -> Result<Variables> {
        Ok(Vec::new())
    }
}

/// The environment whose resources a provider manages.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub id: &'a str,
    pub name: &'a str,
    /// `ANCOR_HOME`, as an absolute path.
    pub home: &'a Path,
    /// The `ANCOR_HOME` of the environment's first change.
    pub first_home: Option<&'a Path>,
    /// The stored SSH host key of each machine.
    pub host_keys: &'a BTreeMap<InstanceId, String>,
    /// The secret from which SSH keys for cloud instances are derived, or why it is unavailable.
    pub ssh_secret: Result<&'a str, &'a str>,
}

impl<'a> Owner<'a> {
    /// Returns an owner that has no SSH keys.
    pub fn new(id: &'a str, name: &'a str, home: &'a Path) -> Self {
        static NONE: BTreeMap<InstanceId, String> = BTreeMap::new();
        let ssh_secret = Err("the environment has no keys for SSH yet");
        Self { id, name, home, first_home: None, host_keys: &NONE, ssh_secret }
    }
}

/// An image in the engine of a `docker` site.
pub struct LocalImage {
    pub id: String,
    /// The digest under which it was pulled or pushed. `None` if it has never been in its registry.
    pub digest: Option<String>,
}

/// A host of a `static` site, as it reports itself.
pub struct HostStatus {
    /// The host as `ancor.yaml` names it.
    pub name: String,
    pub address: Option<Ipv4Addr>,
    pub zone: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub has: Needs,
    /// The resources that no instance has claimed.
    pub left: Needs,
    pub instances: Vec<HostedInstance>,
    /// Why the host could not be inspected.
    pub error: Option<String>,
}

pub struct HostedInstance {
    pub environment_id: String,
    pub environment: String,
    pub name: String,
}

/// Receives a line about slow work, such as building an image.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

pub type Variables = Vec<(&'static str, String)>;

pub type Providers = BTreeMap<SiteName, Arc<dyn Provider>>;

/// Returns the caveats of a site where the kernel enforces only some of the limits. The agent
/// checks the memory of a `run` command in any case.
pub(crate) fn limit_caveats(
    build: &Build,
    limits: ResourceLimits,
    [has_memory, has_cpu]: [bool; 2],
) -> Vec<String> {
    let memory = limits.memory.filter(|_| !has_memory).map(|_| match build.method.container() {
        Some(_) => "cannot enforce the `memory` limit",
        None => {
            "cannot enforce the `memory` limit in the kernel. It measures the service once a \
             second, and ends the service if it is over the limit"
        }
    });
    let cpu = limits.cpu_percent.filter(|_| !has_cpu).map(|_| "cannot enforce the `cpu` limit");
    memory.into_iter().chain(cpu).map(String::from).collect()
}

/// Returns a caveat if the limit on open files is above the most that the site allows.
pub(crate) fn files_caveat(limits: ResourceLimits, most: Option<u64>) -> Option<String> {
    let most = most.filter(|&it| Some(it) < limits.files.map(u64::from))?;
    Some(format!("cannot raise the `files` limit above {most}"))
}

/// Returns the part of an existing network that a site's instances may use.
pub(crate) fn usable_range(site: &Site, network: Ipv4Net) -> Result<Ipv4Net> {
    match site.cidr {
        Some(cidr) if !network.contains(&cidr) => {
            Err(SharedError::CidrOutsideNetwork { site: site.name.clone(), network }.into())
        }
        cidr => Ok(cidr.unwrap_or(network)),
    }
}

/// Puppet's own packages include types such as `cron` and `mount`. Debian's leave them to these.
pub(crate) const PUPPET_CORE_TYPES: [&str; 6] = [
    "puppet-module-puppetlabs-augeas-core",
    "puppet-module-puppetlabs-cron-core",
    "puppet-module-puppetlabs-host-core",
    "puppet-module-puppetlabs-mount-core",
    "puppet-module-puppetlabs-selinux-core",
    "puppet-module-puppetlabs-sshkeys-core",
];

/// Returns the program that configures an instance, and its Debian package.
pub(crate) fn tool(method: &Method) -> Option<(&'static str, &'static str)> {
    match method {
        Method::Ansible { .. } => Some(("ansible-playbook", "ansible-core")),
        method => method.runs_puppet().then_some(("puppet", "puppet-agent")),
    }
}
