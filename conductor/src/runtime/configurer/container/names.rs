//! Makes the name of an imported role lead to the role's ready members, inside a container.
//!
//! The name resolves through `/etc/hosts`. Many programs resolve a name once and keep the address,
//! so connections to an address that the name once had are redirected to a current member. A new
//! member list therefore needs no restart. The same rules lead a `container_port` to its real port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ancor_compiler::emit::{Endpoint, Endpoints};
use ancor_compiler::name::{Digest, RoleName};
use ancor_compiler::requirement::Container;
use ancor_compiler::target::{Placement, Ports};
use ancor_sites::replace_table;
use ipnet::Ipv4Net;

/// The addresses that a name has when no member's own address can be used. See `network.sh`.
const VIRTUAL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 224, 0), 19);
/// A name's earliest addresses are remembered, since a program resolves it when it starts, and so
/// are its latest.
const REMEMBERED: [usize; 2] = [64, 192];

/// The addresses that each name has had since the container started, oldest first.
pub(crate) type History = BTreeMap<RoleName, Vec<Ipv4Addr>>;

pub(crate) struct Names {
    /// The text of `/etc/hosts`. `OWN` stands for the container's own address.
    pub hosts: String,
    pub rules: String,
    pub history: History,
}

pub(crate) fn resolve(
    placement: &Placement,
    container: &Container,
    imports: &Endpoints,
    mut history: History,
) -> Names {
    history.retain(|role, _| imports.contains_key(role));
    let (mut current, mut used) = (BTreeMap::new(), BTreeSet::new());
    for (role, endpoints) in imports {
        let fallback = virtual_address(role, &mut used);
        let mut addresses: Vec<_> = endpoints.iter().map(|it| it.address).collect();
        let mut seen = BTreeSet::new();
        addresses.retain(|it| seen.insert(*it));
        if addresses.is_empty() || is_ambiguous(role, imports) {
            addresses = vec![fallback];
        }
        // Most programs use the first address, so each importer starts with another member.
        let first = (placement.index as usize).saturating_sub(1) % addresses.len();
        addresses.rotate_left(first);
        let known = history.entry(role.clone()).or_default();
        known.extend(addresses.iter().filter(|it| !known.contains(it)).collect::<Vec<_>>());
        let excess = known.len().saturating_sub(REMEMBERED[0] + REMEMBERED[1]);
        if excess > 0 {
            known.drain(REMEMBERED[0]..REMEMBERED[0] + excess);
        }
        current.insert(role.as_str(), addresses);
    }
    let rules = rules(placement, imports, &current, &history);
    Names { hosts: hosts(placement, container, &current), rules, history }
}

/// Whether an address and a listening port may not tell which member is meant. A host can have
/// members of several roles, at the same time or one after another.
fn is_ambiguous(role: &RoleName, imports: &Endpoints) -> bool {
    let own: Vec<_> = listening_ports(imports[role].iter());
    let clashes = |ports: Ports| own.iter().any(|it| it.overlaps(ports));
    imports.iter().flat_map(|(other, all)| all.iter().map(move |it| (other, it))).any(
        |(other, it)| {
            (other != role || it.ports != it.listening) && clashes(it.ports)
                || other != role && clashes(it.listening)
        },
    )
}

fn listening_ports<'a>(endpoints: impl Iterator<Item = &'a Endpoint>) -> Vec<Ports> {
    let mut all = Vec::new();
    for it in endpoints {
        all.extend((!all.contains(&it.listening)).then_some(it.listening));
    }
    all
}

fn virtual_address(role: &RoleName, used: &mut BTreeSet<Ipv4Addr>) -> Ipv4Addr {
    let start =
        u32::from_str_radix(&Digest::of_parts([role.as_str()]).as_str()[..4], 16).unwrap_or(0);
    let size = 1 << (32 - VIRTUAL.prefix_len());
    let nth = |nth: u32| Ipv4Addr::from(u32::from(VIRTUAL.network()) + (start + nth) % size);
    let mut usable = (0..size).map(nth).filter(|it| !matches!(it.octets()[3], 0 | 255));
    usable.find(|it| used.insert(*it)).unwrap_or(VIRTUAL.network())
}

fn hosts(
    placement: &Placement,
    container: &Container,
    current: &BTreeMap<&str, Vec<Ipv4Addr>>,
) -> String {
    let own_role = placement.role.as_str();
    let roles =
        current.keys().copied().chain((!current.contains_key(own_role)).then_some(own_role));
    let extra = container.extra_hosts.iter().map(|(name, target)| (name.as_str(), target.as_str()));
    let mut text = format!("127.0.0.1 localhost\n::1 ip6-localhost\nOWN {}\n", placement.name);
    for (name, target) in roles.map(|it| (it, it)).chain(extra) {
        match current.get(target) {
            Some(addresses) => text.extend(addresses.iter().map(|it| format!("{it} {name}\n"))),
            None if target.parse::<Ipv4Addr>().is_ok() => text += &format!("{target} {name}\n"),
            None => text += &format!("OWN {name}\n"),
        }
    }
    text
}

/// The first rule that matches decides. So a real endpoint always leads to its member, and a name's
/// current addresses come before those that another name once had.
fn rules(
    placement: &Placement,
    imports: &Endpoints,
    current: &BTreeMap<&str, Vec<Ipv4Addr>>,
    history: &History,
) -> String {
    let [mut real, mut named, mut former] = [const { String::new() }; 3];
    let to = |it: &Endpoint| {
        let is_own =
            it.address == placement.address && placement.ports.values().any(|own| *own == it.ports);
        match (it.ports, is_own) {
            (Ports::Single { .. }, true) => format!("redirect to :{}", it.listening),
            (Ports::Single { port, .. }, false) => format!("dnat to {}:{port}", it.address),
            (Ports::Range { .. }, _) => format!("dnat to {}", it.address),
        }
    };
    for (role, endpoints) in imports {
        for it in endpoints {
            real += &format!(
                "ip daddr {} {} dport {} {}\n",
                it.address,
                it.ports.protocol(),
                it.ports,
                to(it)
            );
        }
        for listening in listening_ports(endpoints.iter()) {
            let members: Vec<_> = endpoints.iter().filter(|it| it.listening == listening).collect();
            // The name also works with the channel's own port, if all members have the same.
            let common = Some(members[0].ports)
                .filter(|&own| own != listening && members.iter().all(|it| it.ports == own));
            let ports: Vec<_> = [listening].into_iter().chain(common).collect();
            let spread = |address: &Ipv4Addr| {
                let here: Vec<_> =
                    members.iter().copied().filter(|it| it.address == *address).collect();
                let chosen = if here.is_empty() { &members } else { &here };
                let mut rules = String::new();
                for port in &ports {
                    let matches = format!("ip daddr {address} {} dport {port}", port.protocol());
                    // Each member takes its share of the connections that the earlier ones have left.
                    for (it, left) in chosen.iter().zip((1..=chosen.len()).rev()) {
                        rules += &format!("{matches} numgen inc mod {left} 0 {}\n", to(it));
                    }
                }
                rules
            };
            let now = &current[role.as_str()];
            named.extend(now.iter().map(spread));
            former.extend(history[role].iter().filter(|it| !now.contains(it)).map(spread));
        }
    }
    let chains = format!(
        "chain translate {{\ntype nat hook output priority -110\n{real}{named}{former}}}
         chain refuse {{
             type filter hook output priority -5
             ip daddr {VIRTUAL} meta l4proto tcp reject with tcp reset
             ip daddr {VIRTUAL} reject
         }}"
    );
    replace_table("ip ancor_names", &chains)
}
