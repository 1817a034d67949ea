//! Creates the environment's bridge network, or finds the free addresses of an existing network.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use ancor_compiler::lower::{InternetAccess, SiteFacts};
use bollard::models as api;
use ipnet::Ipv4Net;

use super::error::{DockerError, failed, found};
use super::{Docker, ENVIRONMENT_LABEL, PUBLIC_LABEL};
use crate::error::Result;
use crate::provider::usable_range;
use crate::settings::Site;

const MTU_OPTION: &str = "com.docker.network.driver.mtu";
const GATEWAY_OPTION: &str = "com.docker.network.bridge.gateway_mode_ipv4";
/// The API version of Docker 28, the first to drop routed traffic to an unpublished port.
const FIRST_TO_DROP_ROUTED: (usize, usize) = (1, 48);

/// The options that an existing network was created with.
pub(super) struct ExistingNetwork {
    pub subnet: Ipv4Net,
    /// Its `--ip-range`. On a macvlan, the rest of the subnet belongs to other machines.
    range: Option<Ipv4Net>,
    /// Its gateway, and each `--aux-address`.
    reserved: Vec<String>,
}

pub(super) async fn existing(
    engine: &bollard::Docker,
    site: &Site,
    name: &str,
) -> Result<ExistingNetwork> {
    let network = found(engine.inspect_network(name, None).await, "find a network")?;
    let read = |it: api::IpamConfig| {
        let auxiliary = it.auxiliary_addresses.into_iter().flat_map(HashMap::into_values);
        Some(ExistingNetwork {
            subnet: it.subnet?.parse().ok()?,
            range: it.ip_range.and_then(|it| it.parse().ok()).as_ref().map(Ipv4Net::trunc),
            reserved: it.gateway.into_iter().chain(auxiliary).collect(),
        })
    };
    let missing = DockerError::MissingNetwork { site: site.name.clone(), name: name.into() };
    Ok(network.and_then(|it| it.ipam?.config?.into_iter().find_map(read)).ok_or(missing)?)
}

impl Docker {
    /// Returns the name and subnet of each network, as `[the environment's own, all others]`.
    pub(super) async fn networks(&self) -> Result<[Vec<(String, Ipv4Net)>; 2]> {
        let mut found = [Vec::new(), Vec::new()];
        for network in self.engine.list_networks(None).await.map_err(failed("list networks"))? {
            let owner = network.labels.as_ref().and_then(|labels| labels.get(ENVIRONMENT_LABEL));
            let ranges = network.ipam.and_then(|ipam| ipam.config).unwrap_or_default();
            let ranges = ranges.iter().filter_map(|it| it.subnet.as_ref()?.parse().ok());
            let name = network.name.unwrap_or_default();
            found[usize::from(owner != Some(&self.environment_id))]
                .extend(ranges.map(|it| (name.clone(), it)));
        }
        Ok(found)
    }

    pub(super) fn network_name(&self, cidr: Ipv4Net) -> String {
        format!("{}-{}", self.prefix, cidr.network())
    }

    pub(super) async fn facts_of_existing(&self, network: &str) -> Result<SiteFacts> {
        let ExistingNetwork { subnet, range, mut reserved } =
            existing(&self.engine, &self.site, network).await?;
        for container in self.containers("network", network).await? {
            reserved.extend(container.labels.and_then(|mut it| it.remove(PUBLIC_LABEL)));
            let endpoints =
                container.network_settings.and_then(|it| it.networks).unwrap_or_default();
            for endpoint in endpoints.into_values() {
                reserved.extend(endpoint.ip_address);
                reserved.extend(endpoint.ipam_config.and_then(|it| it.ipv4_address));
            }
        }
        let range = range.filter(|_| self.site.cidr.is_none());
        let pool = range.map_or_else(|| usable_range(&self.site, subnet), Ok)?;
        let taken = reserved.iter().filter_map(|it| it.parse::<Ipv4Addr>().ok());
        Ok(SiteFacts {
            is_existing: true,
            taken: taken.map(Ipv4Net::from).collect(),
            internet_access: self.site.nat.map_or(InternetAccess::Closed, InternetAccess::Nat),
            ..SiteFacts::new(pool, 0, format!("docker {network}"))
        })
    }

    pub(super) async fn create_bridge(&self, cidr: Ipv4Net) -> Result<()> {
        // Docker applies its MTU setting only to the default bridge, so copy it from there.
        let bridge = self.engine.inspect_network("bridge", None).await.ok();
        let mut options = bridge.and_then(|bridge| bridge.options).unwrap_or_default();
        options.retain(|option, _| option == MTU_OPTION);
        // No port is published, and each container's own firewall decides who may connect.
        let version = self.engine.client_version();
        if self.options.internet
            && (version.major_version, version.minor_version) >= FIRST_TO_DROP_ROUTED
        {
            options.insert(GATEWAY_OPTION.into(), "nat-unprotected".into());
        }
        let range = api::IpamConfig { subnet: Some(cidr.to_string()), ..Default::default() };
        let request = api::NetworkCreateRequest {
            name: self.network_name(cidr),
            driver: Some("bridge".into()),
            internal: Some(!self.options.internet),
            ipam: Some(api::Ipam { config: Some(vec![range]), ..Default::default() }),
            options: Some(options),
            labels: Some([(ENVIRONMENT_LABEL.into(), self.environment_id.clone())].into()),
            ..Default::default()
        };
        self.engine.create_network(request).await.map(drop).map_err(failed("create the network"))
    }
}
