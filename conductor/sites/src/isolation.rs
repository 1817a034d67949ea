//! Keeps the instances of a shared host apart.
//!
//! A firewall admits an importer by its address, which all instances of a host have. So the
//! importer's own host decides which of them may connect. It knows a container by its network
//! interface, and any other instance by its user. A connection to something that its instance does
//! not import gets a mark, and the tables of the host and of each instance refuse marked connections.

use ancor_compiler::emit::Endpoints;
use ancor_compiler::name::Digest;
use ancor_compiler::requirement::Protocol;
use ancor_compiler::target::{Placement, Ports};

use crate::nftables::replace_table;

/// Matches the first packet of a marked connection. `tenants.sh` has the same mark.
pub(crate) const IS_MARKED: &str = "ct state new ct mark & 0x10000000 != 0";
const SET_MARK: &str = "ct mark set ct mark | 0x10000000";
/// Matches the interface of any container.
pub(crate) const ANY_INTERFACE: &str = "\"ancor-*\"";

/// A user or a group that belongs to one instance or one shared volume.
pub struct Account {
    pub name: String,
    /// The id follows from the name and is not reused, so no later instance owns earlier files.
    pub id: u32,
}

impl Account {
    pub fn of(owner: &str) -> Self {
        let digits = short_digest(owner);
        let number = u32::from_str_radix(&digits, 16).unwrap_or_default();
        Self { name: format!("ancor-{digits}"), id: 1_000_000_000 + number % 500_000_000 }
    }
}

/// The host's end of the link to an instance's container.
pub fn interface_of(placement: &Placement) -> String {
    format!("ancor-{}", short_digest(&placement.name))
}

fn short_digest(text: &str) -> String {
    Digest::of_parts([text]).as_str()[..8].into()
}

/// Returns the table that lets this instance, and none of its neighbours, reach its imports. Each
/// import is an `insert` line after the table, so that the agent can keep those of earlier data.
pub fn outgoing_rules(placement: &Placement, is_image: bool, imports: &Endpoints) -> String {
    let imported = imports.values().flatten();
    let table = format!("inet ancor-{}.out", placement.name);
    let [mut inserted, mut allowed, mut guarded] = [const { String::new() }; 3];
    for it in imported {
        let (address, protocol, ports) = (it.address, it.ports.protocol(), it.ports);
        inserted += &format!(
            "insert rule {table} allowed ip daddr {address} {protocol} dport {ports} accept\n"
        );
        // The destination may have been translated by now.
        guarded += &format!(
            "meta l4proto {protocol} ct original ip daddr {address} ct original proto-dst {ports} {}\n",
            refusal(ports)
        );
    }
    for ports in placement.ports.values() {
        allowed += &format!("fib daddr type local {} dport {ports} accept\n", ports.protocol());
    }
    let (hook, source) = match is_image {
        true => ("prerouting", format!("iifname \"{}\"", interface_of(placement))),
        false => ("output", format!("meta skuid {}", Account::of(&placement.name).id)),
    };
    let guard = |hook| {
        format!(
            "chain {hook} {{\ntype filter hook {hook} priority -5\n{IS_MARKED} jump guarded\n}}\n"
        )
    };
    let chains = format!(
        "chain allowed {{\n{allowed}{SET_MARK}\n}}
         chain guarded {{\n{guarded}}}
         chain sent {{\ntype filter hook {hook} priority -130\nct state new {source} jump allowed\n}}
         {}",
        ["input", "forward", "output"].map(guard).concat()
    );
    format!("{}\n{inserted}", replace_table(&table, &chains))
}

pub(crate) fn refusal(ports: Ports) -> &'static str {
    match ports.protocol() {
        Protocol::Tcp => "reject with tcp reset",
        Protocol::Udp => "reject",
    }
}
