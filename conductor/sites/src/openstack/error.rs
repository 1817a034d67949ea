//! The problems that ancor finds with an `openstack` site.

use std::path::PathBuf;

use super::session::Service;
use crate::cloud::Fault;
use crate::error::{Cause, Error};

#[derive(Debug, thiserror::Error)]
pub(super) enum OpenStackError {
    #[error(
        "there is no clouds.yaml for the cloud `{cloud}`. Put it in ~/.config/openstack, or set \
         OS_CLIENT_CONFIG_FILE"
    )]
    NoCloudsFile { cloud: String },
    #[error("{path} has no cloud `{cloud}`; {suggestion}")]
    UnknownCloud { path: PathBuf, cloud: String, suggestion: String },
    #[error("{path}: {cause}")]
    Undecodable { path: PathBuf, cause: Cause },
    #[error("{path} is not YAML, at line {line}")]
    NotYaml { path: PathBuf, line: usize },
    #[error("OpenStack needs `{key}`, which is not in {origin}. Add it there")]
    MissingSetting { key: &'static str, origin: String },
    #[error(
        "ancor cannot log in to OpenStack with the `auth_type` {kind}. Put a password or an \
         application credential in clouds.yaml or in the OS_ variables"
    )]
    UnsupportedAuthType { kind: String },
    #[error("Keystone gave no token for {origin}: check its `auth_url`")]
    NoToken { origin: String },
    #[error("{0}. Check its `auth_url`")]
    KeystoneNotFound(Cause),
    #[error(
        "the cloud has the regions {}, and none is named in {origin}. Give the site a `region`",
        .regions.join(", ")
    )]
    AmbiguousRegion { regions: Vec<String>, origin: String },
    #[error(
        "{service:?} could not {action}: the service catalog has no endpoint for it{}",
        .region.as_ref().map_or(String::new(), |it| format!(" in the region {it}"))
    )]
    NoEndpoint { service: Service, action: String, region: Option<String> },
    #[error("{service:?} could not {action}: its answer contains no list")]
    NoList { service: Service, action: String },
    #[error("Nova has no zone `{zone}`; {suggestion}")]
    UnknownZone { zone: String, suggestion: String },
    #[error("Glance has no active image `{name}`. Check the role's `os`, and the site's `images`")]
    NoImage { name: String },
    #[error("Glance has {count} images named `{name}`, so give an id")]
    AmbiguousImage { name: String, count: usize },
    #[error("there is no network `{name}`. Correct the site's `{key}`")]
    UnknownNetwork { name: String, key: &'static str },
    #[error("{count} networks are named `{name}`. Give an id as the site's `{key}`")]
    AmbiguousNetwork { name: String, count: usize, key: &'static str },
    #[error("the environment's network has no IPv4 subnet. Check the site's `network`")]
    NoSubnet,
    #[error(
        "the site has no `external_network` to allocate a floating IP from. Set it in ancor.yaml"
    )]
    NoExternalNetwork,
    #[error(
        "Neutron's answer to the request for a floating IP has no IPv4 address. Check that the \
         site's `external_network` has an IPv4 subnet"
    )]
    NoAddress,
    #[error(
        "the port {port} is attached to the server {server}, which is not ancor's. Detach it first"
    )]
    PortTaken { port: String, server: String },
}

impl From<OpenStackError> for Fault {
    fn from(error: OpenStackError) -> Self {
        use OpenStackError::{AmbiguousImage, NoAddress, NoImage};
        match error {
            NoImage { .. } | AmbiguousImage { .. } => Fault::Missing(error.into()),
            NoAddress => Fault::Unsure(error.into()),
            _ => Fault::Fatal(error.into()),
        }
    }
}

impl From<OpenStackError> for Error {
    fn from(error: OpenStackError) -> Self {
        Error::Site(error.into())
    }
}
