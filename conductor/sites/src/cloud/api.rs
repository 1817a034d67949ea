//! What a cloud must be able to do. [`super::Fleet`] makes a provider of that.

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
use crate::provider::Owner;
use crate::settings::{CloudSite, Site, Strictness};

/// One cloud's calls, for one environment at one site.
///
/// # Guarantees
///
/// - A listing has only what carries the [`OwnerTags`], which a resource gets in the call that makes it.
/// - A call that makes something is sent once, and may end in [`super::Fault::Unsure`]. Every other
///   call, and `ensure_network`, repeats itself until the cloud answers.
/// - Removing what is gone succeeds.
#[async_trait]
pub(crate) trait Cloud: Send + Sync {
    async fn describe(&self) -> Outcome<String>;

    async fn offer(&self) -> Outcome<Offer>;

    /// The images that a name or an id means, newest first. There is at least one.
    async fn images(&self, name: &str) -> Outcome<Vec<Image>>;

    /// How long something that has been made can take to show in a listing.
    fn lag(&self) -> Duration {
        Duration::ZERO
    }

    /// The IAM instance profile that a role's new servers get.
    fn profile_of(&self, _role: &str) -> Option<&str> {
        None
    }

    /// Those that it has and will tell of.
    async fn quotas(&self) -> Outcome<Vec<Quota>>;

    /// The ids of the environments of this name that have anything there.
    async fn namesakes(&self) -> Outcome<BTreeSet<String>>;

    /// Whether the environment's own is there, or `None` for an existing one.
    async fn has_network(&self) -> Outcome<Option<bool>>;

    async fn ensure_network(&self, cidr: Ipv4Net) -> Outcome<()>;

    /// It has no server, security group or address left. Groups for anti-affinity go with it.
    async fn remove_network(&self) -> Outcome<()>;

    /// Does what a lost answer or a crash has left undone, where that takes a second call.
    async fn finish(&self) -> Outcome<()> {
        Ok(())
    }

    async fn groups(&self, name: Option<&str>) -> Outcome<Vec<Group>>;

    async fn create_group(&self, name: &str) -> Outcome<Group>;

    /// A rule that is there already is no error.
    async fn add_rules(&self, group: &Group, rules: &[Rule]) -> Outcome<()>;

    /// By their ids.
    async fn remove_rules(&self, group: &Group, rules: &[&str]) -> Outcome<()>;

    async fn remove_group(&self, group: &Group) -> Outcome<()>;

    /// A server that the cloud cannot account for is among them, as [`State::Unknown`].
    async fn servers(&self, name: Option<&str>) -> Outcome<Vec<Server>>;

    /// It need not be listed yet on return.
    async fn boot(&self, boot: &Boot<'_>) -> Outcome<()>;

    /// The cloud's reason for a server that it has ended by itself. The token of its boot tells it from an
    /// earlier server of the same name.
    async fn why_gone(&self, _name: &str, _token: &str) -> Outcome<Option<String>> {
        Ok(None)
    }

    async fn set_groups(&self, server: &Server, groups: &BTreeSet<String>) -> Outcome<()>;

    /// Asks its system to shut down, where deleting it would not. Says whether to wait for that,
    /// which is not needed if the server has never run, or if the cloud reports it deleted only once it is off.
    async fn shut_down(&self, _server: &Server) -> Outcome<bool> {
        Ok(false)
    }

    /// Begins to start a server that is off.
    async fn start_server(&self, server: &Server) -> Outcome<()>;

    /// Begins to. It is listed until it is gone.
    async fn delete_server(&self, server: &Server) -> Outcome<()>;

    async fn disks(&self, name: Option<&str>) -> Outcome<Vec<Disk>>;

    async fn create_disk(&self, name: &str, size: Size, zone: Option<&str>) -> Outcome<Disk>;

    async fn grow_disk(&self, disk: &Disk, size: Size) -> Outcome<()>;

    /// Begins to attach a server's `nth` disk.
    async fn attach(&self, server: &Server, disk: &Disk, nth: usize) -> Outcome<()>;

    /// Shell patterns for where the server's system finds it.
    fn device_paths(&self, disk: &Disk, nth: usize) -> Vec<String>;

    async fn delete_disk(&self, disk: &Disk) -> Outcome<()>;

    async fn addresses(&self) -> Outcome<Vec<Address>>;

    async fn allocate(&self, planned: Ipv4Addr) -> Outcome<Address>;

    /// Leads it to a port, or nowhere.
    async fn associate(&self, address: &Address, port: Option<&str>) -> Outcome<()>;

    async fn release(&self, address: &Address) -> Outcome<()>;

    /// In bytes.
    fn most_user_data(&self) -> usize;
}

/// Whose a resource is.
#[derive(Clone)]
pub(crate) struct OwnerTags {
    pub id: String,
    pub environment: String,
    pub site: SiteName,
    /// The operator's own.
    pub tags: BTreeMap<String, String>,
}

#[derive(Clone)]
pub(crate) struct Offer {
    pub flavors: Vec<Flavor>,
    pub zones: Vec<Zone>,
    /// The range of the site's existing network, and the addresses that are in use there.
    pub existing: Option<(Ipv4Net, Vec<Ipv4Addr>)>,
    /// A new network has 2 to this power addresses.
    pub network_bits: u8,
    /// Whether it can give an instance a public address.
    pub has_addresses: bool,
    /// The zones whose subnet has no route out of its network.
    pub isolated_zones: BTreeSet<String>,
}

#[derive(Clone)]
pub(crate) struct Image {
    pub id: String,
    /// The least that a server must have to boot it.
    pub least: Needs,
    pub architecture: Option<String>,
}

pub(crate) struct Quota {
    pub resource: Resource,
    /// As the cloud's operator knows it.
    pub name: String,
    pub limit: i64,
    pub used: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    Servers,
    Cores,
    /// In MiB.
    SupervisorState,
    Networks,
    Groups,
    Rules,
    RulesOfOneGroup,
    Addresses,
    Disks,
    /// In GiB.
    DiskSpace,
}

#[derive(Clone)]
pub(crate) struct Group {
    pub id: String,
    pub name: String,
    /// Those for what comes in, each with its id.
    pub rules: Vec<(Rule, String)>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rule {
    pub protocol: String,
    pub from: i64,
    pub to: i64,
    /// A range of addresses, or in a rule that is not ours anything.
    pub source: String,
}

#[derive(Clone)]
pub(crate) struct Server {
    pub id: String,
    pub name: String,
    pub state: State,
    /// What has its address and its groups. Of two servers with one name, only one has it.
    pub port: Option<String>,
    /// By id.
    pub groups: BTreeSet<String>,
    /// The id of the image that it was made from, if the cloud tells.
    pub image: Option<String>,
    /// The ARN of its IAM instance profile.
    pub profile: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(crate) enum State {
    /// There is only its port.
    Unbooted,
    Building,
    Running,
    /// It is off, and can be started. With the cloud's word for that.
    Stopped(String),
    /// It is between two states, is paused, or is on a part of the cloud that does not answer. So it may run
    /// now, or come back by itself. With the cloud's word for that.
    Unknown(String),
    Failed(String),
    Deleting,
}

pub(crate) struct Boot<'a> {
    pub name: &'a str,
    /// The same for every try of one boot.
    pub token: &'a str,
    pub network: Ipv4Net,
    pub address: Ipv4Addr,
    pub zone: Option<&'a str>,
    pub flavor: &'a Flavor,
    pub image: &'a str,
    /// For a flavor with no disk of its own.
    pub disk: Size,
    pub groups: &'a BTreeSet<String>,
    pub user_data: &'a str,
    pub profile: Option<&'a str>,
    /// The name of the servers that it is not to share a hypervisor with.
    pub kept_apart: Option<(&'a str, Strictness)>,
}

#[derive(Clone)]
pub(crate) struct Disk {
    pub id: String,
    pub name: String,
    pub gibibytes: u64,
    /// In seconds, by the cloud's clock.
    pub created: i64,
    pub state: DiskState,
    /// The server that it is attached to, also while it is busy, as with a backup.
    pub holder: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(crate) enum DiskState {
    Free,
    /// To the server with this id.
    Attached(String),
    /// On its way to another state. Both have the cloud's word for it.
    Busy(String),
    Failed(String),
}

#[derive(Clone)]
pub(crate) struct Address {
    pub id: String,
    pub planned: Ipv4Addr,
    pub address: Ipv4Addr,
    pub port: Option<String>,
    /// Where a cloud has an id for its leading there.
    pub association: Option<String>,
}

impl OwnerTags {
    pub fn new(site: &Site, options: &CloudSite, owner: Owner) -> Self {
        Self {
            id: owner.id.into(),
            environment: owner.name.into(),
            site: site.name.clone(),
            tags: options.tags.clone(),
        }
    }

    /// A name that people can tell from those of other environments.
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
