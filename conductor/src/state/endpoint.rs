//! Lists the public URLs of an environment.

use std::net::Ipv4Addr;

use ancor_compiler::name::{ChannelName, RoleName};
use ancor_compiler::requirement::Protocol;
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::{Placement, Ports};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Endpoint {
    pub role: RoleName,
    pub instance: String,
    pub channel: ChannelName,
    pub url: String,
}

pub(crate) fn endpoints(model: &SystemModel) -> Vec<Endpoint> {
    let mut endpoints = Vec::new();
    for instance in model.by_role().into_values().flatten() {
        let exposure = instance.exposure.as_ref().filter(|it| it.settled);
        let Some(address) = exposure.and_then(|it| model.real_address(it.value)) else {
            continue;
        };
        let Placement { role, name, ports, .. } = &instance.placement;
        let Some(firewall) = model.firewalls.get(role) else { continue };
        let open = ports.iter().filter(|(channel, _)| firewall.value.is_open(channel));
        let exports = &model.build_of(instance).exports;
        let has_tls = |channel| exports.get(channel).is_some_and(|it| it.tls.is_some());
        endpoints.extend(open.map(|(channel, ports)| Endpoint {
            role: role.clone(),
            instance: name.clone(),
            channel: channel.clone(),
            url: url(address, channel, *ports, has_tls(channel)),
        }));
    }
    endpoints
}

/// A spec does not state a channel's protocol, so the scheme is guessed from its name and port.
fn url(address: Ipv4Addr, channel: &ChannelName, ports: Ports, has_tls: bool) -> String {
    let Ports::Single { port, protocol: Protocol::Tcp } = ports else {
        return format!("{}://{address}:{ports}", ports.protocol());
    };
    let name = channel.as_str().to_ascii_lowercase();
    let is_web = name.contains("http") || name == "web" || port == 80;
    if name.contains("https") || port == 443 || is_web && has_tls {
        format!("https://{address}:{port}/")
    } else if is_web {
        format!("http://{address}:{port}/")
    } else {
        format!("tcp://{address}:{port}")
    }
}
