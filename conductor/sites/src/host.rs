//! Looks up the sockets, routes, programs and variables of the machine that ancor runs on.
//!
//! A table in `/proc` that cannot be read, as when IPv6 is disabled, is treated as empty.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use ipnet::Ipv4Net;
use procfs::net::{self, TcpState, UdpState};

/// Returns listening TCP sockets and bound UDP sockets. An IPv6 wildcard counts as `0.0.0.0`.
pub(super) fn bound_sockets() -> Vec<SocketAddrV4> {
    let tcp = [net::tcp(), net::tcp6()].into_iter().flatten().flatten();
    let tcp = tcp.filter(|it| it.state == TcpState::Listen).map(|it| it.local_address);
    // Linux reports a UDP socket that is bound but not connected as closed.
    let udp = [net::udp(), net::udp6()].into_iter().flatten().flatten();
    let udp = udp.filter(|it| it.state == UdpState::Close).map(|it| it.local_address);
    let as_ipv4 = |address: IpAddr| match address.to_canonical() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(address) => address.is_unspecified().then_some(Ipv4Addr::UNSPECIFIED),
    };
    tcp.chain(udp).filter_map(|it| Some(SocketAddrV4::new(as_ipv4(it.ip())?, it.port()))).collect()
}

/// Returns the ranges that this machine has routes to. Routes wider than /8 are left out, because
/// they are catch-alls such as the default route or the two halves of it that a VPN adds.
pub(super) fn routes() -> Vec<Ipv4Net> {
    let routes = net::route().into_iter().flatten();
    let ranges = routes.filter_map(|it| Ipv4Net::with_netmask(it.destination, it.mask).ok());
    ranges.filter(|it| it.prefix_len() >= 8).collect()
}

/// Returns the lowest port that this user may listen on.
pub(super) fn lowest_port() -> u16 {
    if rustix::process::geteuid().is_root() {
        return 0;
    }
    let setting = std::fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start");
    setting.unwrap_or_default().trim().parse().unwrap_or(1024)
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    which::which(name).ok()
}

/// Returns an environment variable, unless it is empty.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|it| !it.is_empty())
}

/// Whether the address is routed on the internet.
pub(crate) fn is_global(address: Ipv4Addr) -> bool {
    let is_special = matches!(address.octets(), [100, 64..=127, ..] | [198, 18 | 19, ..]);
    !(address.is_private() || address.is_loopback() || address.is_link_local() || is_special)
}
