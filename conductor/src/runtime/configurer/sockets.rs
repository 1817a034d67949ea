//! The default `ready` and `drain` hooks. They read the kernel's socket tables, so they need no
//! tool on the instance and open no connection that its service would see.

use ancor_compiler::requirement::Protocol;
use ancor_compiler::target::{Placement, Ports};

/// The spec's variables may have replaced the PATH.
pub(super) const SYSTEM_PATH: &str = "PATH=$PATH:/usr/bin:/bin\n";
const TABLES: &str = "/proc/net/tcp /proc/net/tcp6";

/// A socket bound to all addresses counts only if the instance owns it. On a shared machine, a
/// replacement would otherwise pass because of its predecessor's socket. There, each instance's
/// processes are marked by a distinct limit on file locks.
const LISTENS: &str = r#"
listens() {
    grep -qsE ": $own:$2 [0-9A-F:]+ 0A " $tables && return
    inodes=$(cat $tables 2>/dev/null | awk -v at="^0+:$2\$" '$2 ~ at && $4 == "0A" { print "socket:[" $10 "]" }')
    [ -n "$inodes" ] || { echo "nothing listens on $ANCOR_IP:$1"; exit 1; }
    [ -z "${ANCOR_MACHINE-}" ] || return 0
    mark=$(grep 'file locks' /proc/self/limits)
    case $mark in *unlimited*unlimited*) return ;; esac
    for limits in $(grep -lsF "$mark" /proc/[0-9]*/limits); do
        ls -l "${limits%/*}/fd" 2>/dev/null | grep -qF "$inodes" && return
    done
    echo "another process has port $1 on every address. Instances must listen on \$ANCOR_IP"
    exit 1
}"#;

/// Returns a script that exits 0 if the instance listens on every exported single TCP port.
pub(super) fn all_listening(placement: &Placement) -> Option<String> {
    let check = |ports: &Ports| match *ports {
        Ports::Single { port, protocol: Protocol::Tcp } => {
            Some(format!("listens {port} {port:04X}\n"))
        }
        _ => None,
    };
    let checks: String = placement.ports.values().filter_map(check).collect();
    let own = address_pattern(placement);
    (!checks.is_empty())
        .then(|| format!("{SYSTEM_PATH}own='{own}' tables='{TABLES}'{LISTENS}\n{checks}"))
}

/// Returns a script that waits until no connection to an exported TCP port is open.
pub(super) fn await_closed(placement: &Placement) -> Option<String> {
    let tcp = placement.ports.values().filter(|ports| ports.protocol() == Protocol::Tcp);
    let within = |ports: &Ports| {
        format!("(port >= \"x{:04X}\" && port <= \"x{:04X}\")", ports.first(), ports.last())
    };
    let exported = tcp.map(within).collect::<Vec<_>>().join(" || ");
    let address = address_pattern(placement);
    // States 1, 3 and 8 are ESTABLISHED, SYN_RECV and CLOSE_WAIT. The script reads the tables
    // twice, because reading is not atomic and can miss a socket.
    (!exported.is_empty()).then(|| {
        format!(
            "{SYSTEM_PATH}idle() {{ cat {TABLES} 2>/dev/null | awk '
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
