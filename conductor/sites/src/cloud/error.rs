//! The errors that OpenStack and EC2 sites have in common.

use std::time::Duration;

use ancor_compiler::name::{RoleName, SiteName};
use ancor_compiler::requirement::Needs;
use ipnet::Ipv4Net;

use crate::error::{Cause, Error};

pub(crate) type Outcome<T> = Result<T, Fault>;

/// A failed call to a cloud, classified by whether a retry can help. A text says what ancor was
/// doing and what the cloud answered.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    /// The connection failed, so the request was not sent.
    #[error("{0}")]
    Unreached(String),
    /// The cloud asked for a later retry, perhaps with a `Retry-After` delay.
    #[error("{0}")]
    Throttled(String, Option<Duration>),
    /// The cloud may or may not have carried out the request.
    #[error("{0}")]
    Unsure(Cause),
    #[error("{0}")]
    Missing(Cause),
    /// The resource is in use, exists already, or is in the wrong state.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Refused(String),
    /// ancor itself found a problem that a retry cannot solve.
    #[error("{0}")]
    Fatal(Cause),
}

impl Fault {
    /// Whether the resource or the call is unavailable, and retries are useless or exhausted.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Missing(_) | Self::Refused(_) | Self::Fatal(_))
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum CloudError {
    #[error(
        "ANCOR_MAX_BACKOFF is `{text}`. Set it to a duration of at least 100ms, like `1s`, or \
         unset it"
    )]
    InvalidMaxBackoff { text: String },
    #[error("{fault} (tried {tries} times)")]
    RetriesExhausted { fault: Fault, tries: u32 },
    #[error("after {minutes} minutes, {pending}. Check its state in the cloud's console")]
    TimedOut { minutes: u64, pending: Cause },

    #[error(
        "the site `{site}` lists the flavor `{flavor}`, which its cloud does not offer. Correct \
         the site's `flavors`"
    )]
    UnknownFlavor { site: SiteName, flavor: String },
    #[error("the cloud no longer offers the flavor `{flavor}`. Plan again")]
    FlavorWithdrawn { flavor: String },
    #[error("no subnet of `{site}` is within {cidr}. Give the site a `cidr` that contains one")]
    NoSubnetInRange { site: SiteName, cidr: Ipv4Net },
    #[error(
        "the environment's network is not at `{site}`. Check that the site's credentials are \
         still for the same project and region. If the environment's resources are permanently \
         gone, remove the environment with --force"
    )]
    NetworkMissing { site: SiteName },
    #[error("{cause}. Name the image for `{os}` under the `images` of `{site}`")]
    NoImage { cause: Cause, os: String, site: SiteName },
    #[error(
        "the cloud has no image of `{os}` for the CPU architecture of the flavor `{flavor}`. Name \
         such an image under the `images` of `{site}`, or plan again so that ancor chooses another \
         flavor"
    )]
    NoImageForProcessor { os: String, flavor: String, site: SiteName },

    #[error(
        "the user data has {size} bytes, but `{site}` accepts at most {limit}. Move some of it \
         into the image"
    )]
    UserDataTooLarge { size: usize, limit: usize, site: SiteName },
    #[error(
        "the site `{site}` has no public addresses for {}. On OpenStack it needs an \
         `external_network`, and on EC2 subnets with a route to an internet gateway",
        if *.only_for_jump { "its jump host" } else { "a public role" }
    )]
    NoPublicAddresses { site: SiteName, only_for_jump: bool },
    #[error(
        "the quota at `{site}` is too small, so nothing was created. This change needs {}. Have \
         the quota raised, or set the site's `capacity` so that a rollout takes smaller steps",
        Vec::from_iter(.shortfalls.iter().map(Shortfall::to_string)).join("; ")
    )]
    QuotaExceeded { site: SiteName, shortfalls: Vec<Shortfall> },
    #[error(
        "`{role}` needs packages, but its subnet in {zone} has no route out. Give the subnet a \
         route to a NAT or internet gateway, list other `subnets`, or name an image that has the \
         packages under `images`"
    )]
    NoInternetRoute { role: RoleName, zone: String },
    #[error(
        "`{role}` talks to another site, but is in a private subnet of `{site}`, where it can have \
         no public address. Set up a route between the sites and declare it with `reaches`, or \
         remove `private_subnets`"
    )]
    FloatingIpInPrivateSubnet { role: RoleName, site: SiteName },
    #[error(
        "two volumes are named {name}. {attached} is in use, but a replacement instance would get \
         the older {older}. If {attached} has your data, remove ancor's tags or metadata from \
         {older}, or delete {older}"
    )]
    AmbiguousVolume { name: String, attached: String, older: String },

    #[error("there is no server {name}")]
    NoServer { name: String },
    #[error("the server {name} has stopped")]
    ServerStopped { name: String },
    #[error("the server {name} has failed: {reason}")]
    ServerFailed { name: String, reason: String },
    #[error("the server {name} did not start: {reason}")]
    BootFailed { name: String, reason: String },
    #[error(
        "the server {name} did not start: it disappeared as soon as it was created. Ask the \
         cloud's operator why"
    )]
    ServerVanished { name: String },
    #[error(
        "the cloud keeps creating two servers named {name}, or one with no address. Check the \
         servers of that name in the cloud's console"
    )]
    DuplicateServers { name: String },
    #[error(
        "after {minutes} minutes, the cloud has not confirmed that the server {name} is off. Check \
         the server in the cloud's console"
    )]
    ShutdownUnconfirmed { name: String, minutes: u64 },
    #[error("the volume {name} is in the state {state}. Ask the cloud's operator why")]
    VolumeFailed { name: String, state: String },
    #[error(
        "the volume {name} could not grow: it is {state}. Check the volume in the cloud's console"
    )]
    GrowthFailed { name: String, state: String },
    #[error("{0}. To keep the volume's current size, run `ancor environment rollback`")]
    VolumeNotGrown(Fault),

    #[error("{reason}")]
    NoSshSecret { reason: String },
    #[error("the server {name} is {state}: {cause}")]
    LoginFailed { name: String, state: String, cause: Cause },
    #[error(
        "no flavor has {} and can boot Debian, for the jump host. Allow one under the site's \
         `flavors`",
        Needs::FALLBACK
    )]
    NoJumpFlavor,
    #[error("the jump host at `{site}` is not running. `ancor environment commit` creates another")]
    JumpNotRunning { site: SiteName },
    #[error("cannot connect through the jump host that ancor created: {0}")]
    JumpLoginFailed(Cause),
    #[error(
        "{cause}. Check that the site's `ssh.from` includes this machine's address, and that the \
         jump host's image has cloud-init. If the server {name} is broken or its zone is lost, \
         delete it in the cloud's console, and the next commit creates another"
    )]
    JumpUnreachable { cause: Cause, name: &'static str },
}

/// What ancor was still waiting for when a wait timed out.
#[derive(Debug, thiserror::Error)]
pub(super) enum Pending {
    #[error("the server {name} is still {state}")]
    Server { name: String, state: String },
    #[error("the volume {name} is still {state}")]
    Volume { name: String, state: String },
    #[error("the volume {name} is not free to be attached")]
    Attachment { name: String },
    #[error("the volume {name} has not grown")]
    Growth { name: String },
    #[error(
        "{0}. Check that the server's image has cloud-init, and that the site's `ssh` settings \
         give access to its network"
    )]
    Login(Error),
}

#[derive(Debug, thiserror::Error)]
#[error("{needed} of `{quota}`, of which {left} of {limit} are left")]
pub(super) struct Shortfall {
    pub quota: String,
    pub needed: i64,
    pub left: i64,
    pub limit: i64,
}

impl From<CloudError> for Error {
    fn from(error: CloudError) -> Self {
        use CloudError::*;
        match error {
            InvalidMaxBackoff { .. } => Error::Malformed(error.into()),
            UserDataTooLarge { .. }
            | NoPublicAddresses { .. }
            | QuotaExceeded { .. }
            | NoInternetRoute { .. }
            | FloatingIpInPrivateSubnet { .. }
            | AmbiguousVolume { .. }
            | NoSshSecret { .. } => Error::Refused(error.into()),
            NoServer { .. } | ServerStopped { .. } => Error::Gone(error.into()),
            _ => Error::Site(error.into()),
        }
    }
}

impl From<CloudError> for Fault {
    fn from(error: CloudError) -> Self {
        Fault::Fatal(error.into())
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Fatal(cause) | Fault::Missing(cause) => Error::Site(cause),
            fault => Error::Site(fault.into()),
        }
    }
}
