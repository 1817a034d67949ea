//! What this machine has in use, from `/proc` and `PATH`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use ipnet::Ipv4Net;

/// Listening TCP sockets and bound UDP ones. An IPv6 wildcard counts as `0.0.0.0`.
pub(super) fn bound_sockets() -> Vec<SocketAddrV4> {
    let bound = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (address, port) = fields.get(1)?.split_once(':')?;
        let address = address.trim_start_matches("0000000000000000FFFF0000");
        let socket =
            SocketAddrV4::new(parse_address(address)?, u16::from_str_radix(port, 16).ok()?);
        matches!(*fields.get(3)?, "0A" | "07").then_some(socket)
    };
    let lines = |table| {
        let file = fs::File::open(format!("/proc/net/{table}")).into_iter();
        file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok).skip(1))
    };
    // Linux lists the listeners first, and a busy machine has very many connections after them.
    let tcp = ["tcp", "tcp6"]
        .into_iter()
        .flat_map(|it| lines(it).take_while(|line| line.contains(" 0A ")));
    tcp.chain(["udp", "udp6"].into_iter().flat_map(lines)).filter_map(|line| bound(&line)).collect()
}

/// The ranges that this machine has routes to. Those wider than any network that an environment
/// could clash with, such as the default route and a VPN's two halves of it, are left out.
pub(super) fn routes() -> Vec<Ipv4Net> {
    let route = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        Ipv4Net::with_netmask(parse_address(fields.get(1)?)?, parse_address(fields.get(7)?)?).ok()
    };
    read("/proc/net/route").lines().filter_map(route).filter(|it| it.prefix_len() >= 8).collect()
}

/// The lowest port that this user may listen on.
pub(super) fn lowest_port() -> u16 {
    if rustix::process::geteuid().is_root() {
        return 0;
    }
    read("/proc/sys/net/ipv4/ip_unprivileged_port_start").trim().parse().unwrap_or(1024)
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|folder| folder.join(name)).find(|path| path.is_file())
}

fn parse_address(hex: &str) -> Option<Ipv4Addr> {
    Some(u32::from_str_radix(hex, 16).ok()?.to_ne_bytes().into())
}

/// A table that does not exist has no entries.
fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}
