//! Why a change to a host was refused or has failed.

use std::net::Ipv4Addr;

use ancor_compiler::name::SiteName;

use crate::Error;
use crate::query::HostRow;

#[derive(Debug, thiserror::Error)]
pub(super) enum HostError {
    #[error("there are no hosts. Only a site with `provider: static` in ancor.yaml has any")]
    NoHosts,
    #[error("the sites `{}` and `{}` both have {host}. Choose one with --site", .sites[0], .sites[1])]
    Ambiguous { host: String, sites: [SiteName; 2] },
    #[error("the host {host} does not answer: {why}")]
    Unreachable { host: String, why: String },
    #[error(
        "a reboot of {host} would interrupt {instances}, which another store manages. Drain the \
         host with that store, or add --force"
    )]
    ForeignInstances { host: Ipv4Addr, instances: String },
    #[error(
        "nothing was rebooted, because these roles would be down meanwhile: {roles}. Give each \
         role members on several hosts, or add --allow-downtime"
    )]
    Downtime { roles: String },
    #[error("the reboots were stopped before {host}")]
    Halted { host: Ipv4Addr },
    #[error(
        "{instances} did not become ready after the reboot of {host}, so no other host was \
         rebooted. See `ancor -e {environment} status`, then run `ancor -e {environment} \
         environment repair`"
    )]
    NotReady { host: Ipv4Addr, environment: String, instances: String },
}

impl HostError {
    pub fn unreachable(row: &HostRow) -> Self {
        Self::Unreachable { host: row.name.clone(), why: row.error.clone().unwrap_or_default() }
    }
}

impl From<HostError> for Error {
    fn from(error: HostError) -> Self {
        let kind = match error {
            HostError::Unreachable { .. } => Error::Site,
            HostError::NotReady { .. } => Error::Unhealthy,
            _ => Error::Refused,
        };
        kind(error.into())
    }
}
