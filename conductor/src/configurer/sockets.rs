//! The default `ready` and `drain` hooks. They read the kernel's socket tables, so they need no
//! tool on the instance, and make no connection that its service would see.

use ancor_compiler::requirement::Protocol;
use ancor_compiler::target::{Placement, Ports};

const TABLES: &str = "/proc/net/tcp /proc/net/tcp6";

/// Exits 0 if something listens on every exported single TCP port, at the instance's address.
pub(super) fn all_listening(placement: &Placement) -> Option<String> {
    let (address, pattern) = (placement.address, address_pattern(placement));
    let check = |port: u16| {
        format!(
            "grep -qsE ': ({pattern}|0+):{port:04X} [0-9A-F:]+ 0A ' {TABLES} ||
             {{ echo 'nothing listens on {address}:{port}'; exit 1; }}\n"
        )
    };
    let single = |ports: &Ports| match *ports {
        Ports::Single { port, protocol: Protocol::Tcp } => Some(check(port)),
        _ => None,
    };
    Some(placement.ports.values().filter_map(single).collect()).filter(|it: &String| !it.is_empty())
}

/// Returns once no connection to an exported TCP port is open.
pub(super) fn await_closed(placement: &Placement) -> Option<String> {
    let tcp = placement.ports.values().filter(|ports| ports.protocol() == Protocol::Tcp);
    let within = |ports: &Ports| {
        format!("(port >= \"x{:04X}\" && port <= \"x{:04X}\")", ports.first(), ports.last())
    };
    let exported = tcp.map(within).collect::<Vec<_>>().join(" || ");
    let address = address_pattern(placement);
    // The states are established, being accepted, and closed by the client only. The tables are not
    // read atomically, so one look can miss a socket.
    (!exported.is_empty()).then(|| {
        format!(
            "idle() {{ cat {TABLES} 2>/dev/null | awk '
                 {{ split($2, end, \":\"); port = \"x\" end[2] }}
                 end[1] ~ /^({address})$/ && $4 ~ /^0[138]$/ && ({exported}) {{ exit 1 }}'; }}
             until idle && idle; do sleep 0.05; done"
        )
    })
}

/// The address as the tables print it, on its own or mapped into IPv6.
fn address_pattern(placement: &Placement) -> String {
    format!("(0+FFFF0000)?{:08X}", u32::from_le_bytes(placement.address.octets()))
}
