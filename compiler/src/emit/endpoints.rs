//! Lists the addresses and ports to which an instance may connect.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use super::data::{members, monitored_members};
use crate::name::{ChannelName, RoleName};
use crate::system::{Instance, SystemModel};
use crate::target::Ports;

/// One imported channel of one member.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Endpoint {
    pub address: Ipv4Addr,
    pub ports: Ports,
    /// The ports on which the member's service listens. In a container they can differ.
    pub listening: Ports,
}

/// The endpoints of each imported role, under the name that the instance's data uses.
pub type Endpoints = BTreeMap<RoleName, Vec<Endpoint>>;

/// Follows the data that was last published to the instance. Members are in the order of indexes.
pub fn endpoints(model: &SystemModel, instance: &Instance) -> Endpoints {
    let Some(config) = &instance.published else { return Endpoints::new() };
    let role_config = &model.role_configs[&config.role_config];
    let list = |mut members: Vec<&Instance>, channels: &BTreeSet<ChannelName>| {
        members.sort_by_key(|it| it.placement.index);
        let mut endpoints = Vec::new();
        for member in members.into_iter().map(|it| &it.placement) {
            let address = model.address_from(&instance.placement.site, member);
            let imported = member.listening_ports().filter(|it| channels.contains(it.0));
            endpoints.extend(imported.map(|(channel, listening)| Endpoint {
                address,
                ports: member.ports[channel],
                listening,
            }));
        }
        endpoints
    };
    let mut all = Endpoints::new();
    for role in config.views.keys() {
        let members = members(model, instance, config, role).collect();
        let endpoints = list(members, &role_config.imports[role].channels);
        all.insert(role_config.name_for(role).clone(), endpoints);
    }
    for (role, monitored) in &instance.monitored.0 {
        let members = monitored_members(model, instance, role).collect();
        let endpoints = all.entry(role.clone()).or_default();
        let mut observed = list(members, &monitored.channels);
        observed.retain(|it| !endpoints.contains(it));
        endpoints.extend(observed);
    }
    all
}
