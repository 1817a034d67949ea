//! A container's nftables rules. Each ruleset atomically replaces one of ancor's tables. It never
//! flushes the others, because Docker serves DNS through a table of its own.

use std::net::Ipv4Addr;

use ancor_compiler::system::Firewall;
use ancor_compiler::target::Placement;
use ipnet::Ipv4Net;

use crate::nftables::{accept_rules, replace_table};

/// The address of Docker's DNS resolver inside every container.
const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);

/// With `confined_to`, the rules also reject traffic that leaves that range. An internal network
/// drops such traffic silently, so every DNS lookup and update check would hang until its timeout.
pub(super) fn ruleset(
    placement: &Placement,
    firewall: &Firewall,
    confined_to: Option<Ipv4Net>,
) -> String {
    let admitted = accept_rules(placement.listening_ports(), firewall);
    let confinement = confined_to.map_or(String::new(), |range| {
        format!("ip daddr {RESOLVER} reject\n oif lo accept\n ip daddr {range} accept\n reject")
    });
    let redirect = |(channel, port): (_, _)| {
        let (ports, address) = (placement.ports[channel], placement.address);
        format!("{} dport {ports} dnat ip to {address}:{port}\n", ports.protocol())
    };
    let mut translation: String = placement.container_ports.iter().map(redirect).collect();
    if !translation.is_empty() {
        // This comes before the translation of the public address, and covers that address too.
        translation =
            format!("chain ports {{\ntype nat hook prerouting priority -101\n{translation}}}\n");
    }
    replace_table(
        "inet ancor",
        &format!(
            "{translation}chain input {{
                 type filter hook input priority filter; policy drop;
                 ct state established,related accept
                 iif lo accept
                 {admitted}
                 ct state invalid drop
                 meta l4proto tcp reject with tcp reset
                 reject
             }}
             chain output {{
                 type filter hook output priority filter; policy accept;
                 ct state established,related accept
                 {confinement}
             }}"
        ),
    )
}

/// Makes a service that listens only on the private address answer on the public one too.
pub(super) fn forwarding(public: Ipv4Addr, private: Ipv4Addr) -> String {
    let chain = format!(
        "chain prerouting {{
             type nat hook prerouting priority dstnat;
             ip daddr {public} dnat to {private}
         }}"
    );
    replace_table("ip ancor_public", &chain)
}
