//! Lists the hosts of the `static` sites, with what runs on each.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ancor_compiler::name::{RoleName, SiteName};
use ancor_compiler::requirement::{Needs, Size};
use ancor_compiler::system::{Instance, Phase};
use ancor_sites::provider::{HostStatus, Owner, Provider};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Result;
use crate::state::snapshot::{self, Snapshot};
use crate::state::{Context, Environment, drained_hosts};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HostRow {
    /// The host as `ancor.yaml` names it.
    pub name: String,
    pub site: SiteName,
    #[schema(value_type = Option<String>)]
    pub address: Option<Ipv4Addr>,
    /// `up`, `drained` or `unreachable`.
    pub state: String,
    pub is_drained: bool,
    pub zone: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub has: Resources,
    /// What the `needs` of the host's instances leave.
    pub left: Resources,
    pub instances: Vec<HostedRow>,
    /// The roles that have no ready member on another host, each as `ENVIRONMENT/ROLE`.
    pub down_if_lost: Vec<String>,
    /// The volumes on the host, each as `ENVIRONMENT/VOLUME`.
    pub volumes: Vec<String>,
    /// Why the host could not be inspected.
    pub error: Option<String>,
}

/// An amount is absent if the host has not reported it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = HostResources)]
pub struct Resources {
    pub cpu: Option<u32>,
    /// In bytes.
    pub memory: Option<u64>,
    /// In bytes.
    pub disk: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HostedRow {
    pub environment: String,
    pub name: String,
    /// Absent if the instance is not in this store.
    pub role: Option<RoleName>,
}

pub async fn list_hosts(context: &Context) -> Result<Vec<HostRow>> {
    let (environments, mut rows) = (snapshot::load_all(context).await?.readable, Vec::new());
    for (name, _) in context.config.sites.iter().filter(|it| it.1.provider() == "static") {
        let drained = drained_hosts::at(context, name).await?;
        for status in connect(context, name).await?.hosts().await {
            let is_drained = status.address.is_some_and(|it| drained.contains(&it));
            rows.push(HostRow::new(name, status, is_drained, &environments));
        }
    }
    Ok(rows)
}

/// Connects to a site for no particular environment.
pub(crate) async fn connect(context: &Context, site: &SiteName) -> Result<Arc<dyn Provider>> {
    let owner = Owner::new("hosts", "hosts", &context.home);
    Ok(context.connector.connect(context.config.site(site.as_str())?, owner).await?)
}

/// A host of one site.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    pub site: SiteName,
    pub address: Ipv4Addr,
}

impl Host {
    pub fn has(&self, instance: &Instance) -> bool {
        let it = &instance.placement;
        (&it.site, it.address) == (&self.site, self.address) && instance.phase > Phase::Planned
    }

    pub fn instances<'a>(&self, of: &'a Environment) -> impl Iterator<Item = &'a Instance> {
        of.model.instances.values().filter(|it| self.has(it))
    }

    /// Whether the role has a ready member on another host.
    pub fn is_covered(&self, environment: &Environment, role: &RoleName) -> bool {
        let mut members = environment.model.instances.values();
        members.any(|it| {
            it.placement.role == *role
                && it.phase == Phase::Ready
                && it.failure.is_none()
                && !self.has(it)
        })
    }

    /// Whether the role is a master that has a ready replica on another host.
    pub fn can_fail_over(&self, environment: &Environment, role: &RoleName) -> bool {
        let role = environment.latest().and_then(|it| it.target.blueprint.roles.get(role));
        role.and_then(|it| it.failover.as_ref()).is_some_and(|it| self.is_covered(environment, it))
    }

    /// The roles that nothing on another host can keep in service.
    pub fn sole_roles<'a>(&self, environment: &'a Environment) -> BTreeSet<&'a RoleName> {
        let ready = self.instances(environment).filter(|it| it.phase == Phase::Ready);
        let mut roles: BTreeSet<_> = ready.map(|it| &it.placement.role).collect();
        roles
            .retain(|it| !self.is_covered(environment, it) && !self.can_fail_over(environment, it));
        roles
    }
}

impl HostRow {
    fn new(site: &SiteName, status: HostStatus, is_drained: bool, all: &[Arc<Snapshot>]) -> Self {
        let HostStatus { name, address, zone, labels, has, left, error, .. } = status;
        let (mut instances, mut down_if_lost, mut volumes) = (Vec::new(), Vec::new(), Vec::new());
        let host = address.map(|address| Host { site: site.clone(), address });
        for (host, environment) in host.iter().cycle().zip(all.iter().map(|it| &it.environment)) {
            let name = &environment.name;
            let current = host.instances(environment).filter(|it| it.promoted_to.is_none());
            instances.extend(current.map(|it| HostedRow {
                environment: name.clone(),
                name: it.placement.name.clone(),
                role: Some(it.placement.role.clone()),
            }));
            down_if_lost
                .extend(host.sole_roles(environment).iter().map(|it| format!("{name}/{it}")));
            let stored = environment.model.volumes.iter();
            let here = stored.filter(|(_, it)| it.site == *site && it.host == address);
            volumes.extend(here.map(|(id, _)| format!("{name}/{id}")));
        }
        let is_known = |id: &str| all.iter().any(|it| it.environment.header.id == id);
        let foreign = status.instances.into_iter().filter(|it| !is_known(&it.environment_id));
        instances.extend(foreign.map(|it| HostedRow {
            environment: it.environment,
            name: it.name,
            role: None,
        }));
        instances.sort_by(|a, b| (&a.environment, &a.name).cmp(&(&b.environment, &b.name)));
        let state = match (&error, is_drained) {
            (Some(_), _) => "unreachable",
            (_, true) => "drained",
            _ => "up",
        };
        let (site, state, has, left) = (site.clone(), state.into(), has.into(), left.into());
        Self {
            name,
            site,
            address,
            state,
            is_drained,
            zone,
            labels,
            has,
            left,
            instances,
            down_if_lost,
            volumes,
            error,
        }
    }
}

impl From<Needs> for Resources {
    fn from(Needs { cpu, memory, disk }: Needs) -> Self {
        Self { cpu, memory: memory.map(|it| it.0), disk: disk.map(|it| it.0) }
    }
}

impl std::fmt::Display for Resources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let size = |bytes: u64| match bytes >> 30 {
            0..10 => Size(bytes >> 20 << 20).to_string(),
            gibibytes => format!("{gibibytes}GiB"),
        };
        let parts = [
            self.cpu.map(|it| format!("{it} cpu")),
            self.memory.map(|it| format!("{} memory", size(it))),
            self.disk.map(|it| format!("{} disk", size(it))),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }
}
