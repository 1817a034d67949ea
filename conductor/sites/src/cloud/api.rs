//! The calls that a cloud must implement, and the resources that those calls return.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use ancor_compiler::lower::{Flavor, Zone};
use ancor_compiler::name::SiteName;
use ancor_compiler::requirement::{Needs, Size};
use async_trait::async_trait;
use ipnet::Ipv4Net;

use super::Outcome;
use crate::settings::Strictness;

/// One cloud's calls, for one environment at one site.
///
/// # Guarantees
///
/// - A listing has only resources with the [`OwnerTags`], which the creating call itself sets.
/// - A call that creates a resource is sent once, and may end in [`super::Fault::Unsure`]. Every
///   other call, and `ensure_network`, is retried until the cloud answers.
/// - Removing a resource that is already gone succeeds.
#[async_trait]
pub(crate) trait Cloud: Send + Sync {
    async fn describe(&self) -> Outcome<String>;

    async fn capabilities(&self) -> Outcome<Capabilities>;

    /// Returns the images that match a name or an id, newest first. There is at least one.
    async fn images(&self, name: &str) -> Outcome<Vec<Image>>;

    /// How long a new resource can take to appear in a listing.
    fn lag(&self) -> Duration {
        Duration::ZERO
    }

    /// The IAM instance profile that a role's new servers get.
    fn profile_of(&self, _role: &str) -> Option<&str> {
        None
    }

    /// Returns the quotas that the cloud reveals.
    async fn quotas(&self) -> Outcome<Vec<Quota>>;

    /// Returns the ids of all environments with this environment's name that have resources here.
    async fn ids_with_same_name(&self) -> Outcome<BTreeSet<String>>;

    /// Whether the environment's own network exists, or `None` if the site uses an existing one.
    async fn has_network(&self) -> Outcome<Option<bool>>;

    async fn ensure_network(&self, cidr: Ipv4Net) -> Outcome<()>;

    /// Also removes anti-affinity groups. Call it after servers, groups and addresses are gone.
    async fn remove_network(&self) -> Outcome<()>;

    /// Completes operations of several calls that a lost answer or a crash has interrupted.
    async fn finish(&self) -> Outcome<()>;

    async fn groups(&self, name: Option<&str>) -> Outcome<Vec<Group>>;

    async fn create_group(&self, name: &str) -> Outcome<Group>;

    /// Adding a rule that already exists succeeds.
    async fn add_rules(&self, group: &Group, rules: &[Rule]) -> Outcome<()>;

    async fn remove_rules(&self, group: &Group, ids: &[&str]) -> Outcome<()>;

    async fn remove_group(&self, group: &Group) -> Outcome<()>;

    /// A server whose state the cloud cannot report is included, as [`State::Unknown`].
    async fn servers(&self, name: Option<&str>) -> Outcome<Vec<Server>>;

    /// The server may not appear in listings yet when this returns.
    async fn boot(&self, boot: &BootRequest<'_>) -> Outcome<()>;

    /// Returns the cloud's reason for having terminated a server. The boot's `token` distinguishes
    /// the server from an earlier one with the same name.
    async fn termination_reason(&self, _name: &str, _token: &str) -> Outcome<Option<String>> {
        Ok(None)
    }

    async fn set_groups(&self, server: &Server, groups: &BTreeSet<String>) -> Outcome<()>;

    /// Requests a clean shutdown, on a cloud where deletion does not do one. Returns whether the
    /// caller must wait for the shutdown. That is unnecessary if the server has never run, or if
    /// the cloud reports a server as deleted only once it is off.
    async fn shut_down(&self, _server: &Server) -> Outcome<bool> {
        Ok(false)
    }

    /// Requests a start, and does not wait for it.
    async fn start_server(&self, server: &Server) -> Outcome<()>;

    /// Requests deletion. The server stays in listings until it is gone.
    async fn delete_server(&self, server: &Server) -> Outcome<()>;

    async fn disks(&self, name: Option<&str>) -> Outcome<Vec<Disk>>;

    async fn create_disk(&self, name: &str, size: Size, zone: Option<&str>) -> Outcome<Disk>;

    async fn grow_disk(&self, disk: &Disk, size: Size) -> Outcome<()>;

    /// Requests that `disk` be attached as the server's `nth` disk, and does not wait.
    async fn attach(&self, server: &Server, disk: &Disk, nth: usize) -> Outcome<()>;

    /// Returns shell patterns that match the disk's device on the server.
    fn device_paths(&self, disk: &Disk, nth: usize) -> Vec<String>;

    async fn delete_disk(&self, disk: &Disk) -> Outcome<()>;

    async fn addresses(&self) -> Outcome<Vec<Address>>;

    async fn allocate(&self, planned: Ipv4Addr) -> Outcome<Address>;

    /// Associates a floating IP with a port, or disassociates it if `port` is `None`.
    async fn associate(&self, address: &Address, port: Option<&str>) -> Outcome<()>;

    async fn release(&self, address: &Address) -> Outcome<()>;

    fn max_user_data(&self) -> usize;
}

/// Identifies the environment and the site that own a resource.
pub(crate) struct OwnerTags {
    pub id: String,
    pub environment: String,
    pub site: SiteName,
    /// The extra tags from the site's settings.
    pub tags: BTreeMap<String, String>,
}

#[derive(Clone)]
pub(crate) struct Capabilities {
    pub flavors: Vec<Flavor>,
    pub zones: Vec<Zone>,
    /// The range of the site's existing network, and the addresses that are in use there.
    pub existing: Option<(Ipv4Net, Vec<Ipv4Addr>)>,
    /// The number of host bits in a new network's range.
    pub network_bits: u8,
    /// Whether instances can have floating IPs.
    pub has_addresses: bool,
    /// The zones whose subnet has no route out of its network.
    pub isolated_zones: BTreeSet<String>,
}

#[derive(Clone)]
pub(crate) struct Image {
    pub id: String,
    /// The minimum resources that a server needs to boot the image.
    pub least: Needs,
    pub architecture: Option<String>,
}

pub(crate) struct Quota {
    pub resource: Resource,
    /// The cloud's own name for the quota.
    pub name: String,
    pub limit: i64,
    pub used: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    Servers,
    Cores,
    MemoryMib,
    Networks,
    Groups,
    Rules,
    RulesOfOneGroup,
    Addresses,
    Disks,
    DiskGib,
}

pub(crate) struct Group {
    pub id: String,
    pub name: String,
    /// The ingress rules, each with its id.
    pub rules: Vec<(Rule, String)>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rule {
    pub protocol: String,
    pub from: i64,
    pub to: i64,
    /// A CIDR range. A rule that ancor did not create can also have a group or a prefix list here.
    pub source: String,
}

#[derive(Clone)]
pub(crate) struct Server {
    pub id: String,
    pub name: String,
    pub state: State,
    /// The id of the port that holds the server's address and groups. On EC2 this is the instance's
    /// own id. If two servers have the same name, only one of them has a port.
    pub port: Option<String>,
    /// The ids of its security groups.
    pub groups: BTreeSet<String>,
    /// The id of its image, if the cloud reports that.
    pub image: Option<String>,
    /// The ARN of its IAM instance profile.
    pub profile: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(crate) enum State {
    /// Only the server's port exists.
    Unbooted,
    Building,
    Running,
    /// The server is off and can be started. The text is the cloud's name for the state.
    Stopped(String),
    /// The server is changing state, is paused, or is in a part of the cloud that does not answer.
    /// It may be running, or may recover automatically. The text is the cloud's name for the state.
    Unknown(String),
    Failed(String),
    Deleting,
}

pub(crate) struct ServerSpec<'a> {
    pub name: &'a str,
    pub network: Ipv4Net,
    pub address: Ipv4Addr,
    pub zone: Option<&'a str>,
    pub flavor: &'a str,
    pub os: &'a str,
    pub needs: Needs,
    pub groups: BTreeSet<String>,
    pub user_data: &'a str,
    pub profile: Option<&'a str>,
    /// The name of the group of servers with which this server should not share a hypervisor.
    pub anti_affinity: Option<(&'a str, Strictness)>,
}

/// One try at booting a server, with the flavor and the image resolved.
pub(crate) struct BootRequest<'a> {
    pub spec: &'a ServerSpec<'a>,
    /// The idempotency token, which is the same for every retry of one boot.
    pub token: &'a str,
    pub flavor: &'a Flavor,
    pub image: &'a str,
    /// The size of the root volume, for a flavor that has no disk.
    pub disk: Size,
}

pub(crate) struct Disk {
    pub id: String,
    pub name: String,
    pub gibibytes: u64,
    /// The creation time in Unix seconds, by the cloud's clock.
    pub created: i64,
    pub state: DiskState,
    /// The id of the server that it is attached to. This stays set while a backup makes it busy.
    pub holder: Option<String>,
}

#[derive(PartialEq)]
pub(crate) enum DiskState {
    Free,
    /// Holds the server's id.
    Attached(String),
    /// The disk is changing state. This variant and `Failed` hold the cloud's name for the state.
    Busy(String),
    Failed(String),
}

/// A floating IP. Plans cannot know `address` in advance, so they refer to it by `planned`.
#[derive(Clone)]
pub(crate) struct Address {
    pub id: String,
    pub planned: Ipv4Addr,
    pub address: Ipv4Addr,
    pub port: Option<String>,
    /// The id of the association with the port, on a cloud that has such ids.
    pub association: Option<String>,
}

impl OwnerTags {
    /// Prefixes a resource's name, so that people can tell it from those of other environments.
    pub fn name(&self, own: &str) -> String {
        format!("ancor-{}-{}-{own}", self.environment, self.site)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, from, to, source } = self;
        match from == to {
            true => write!(f, "{protocol} {from} from {source}"),
            false => write!(f, "{protocol} {from}-{to} from {source}"),
        }
    }
}
