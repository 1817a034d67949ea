//! Generates the nftables rules that `docker` and `static` sites have in common.

use ancor_compiler::name::ChannelName;
use ancor_compiler::system::Firewall;
use ancor_compiler::target::Ports;

/// Returns the rules that accept traffic to an instance's channels, at the given ports.
pub(super) fn accept_rules<'a>(
    ports: impl Iterator<Item = (&'a ChannelName, Ports)>,
    firewall: &Firewall,
) -> String {
    let mut admitted = String::new();
    for (channel, ports) in ports {
        let to = format!("{} dport {ports} accept", ports.protocol());
        let sources: Vec<_> = firewall.sources(channel).map(|source| source.to_string()).collect();
        for range in firewall.ranges.get(channel).into_iter().flatten() {
            admitted += &format!("ip saddr {range} {to}\n");
        }
        if firewall.public.contains(channel) {
            admitted += &format!("{to}\n");
        } else if !sources.is_empty() {
            admitted += &format!("ip saddr {{ {} }} {to}\n", sources.join(", "));
        }
    }
    admitted
}

/// Returns a script that replaces a table. It declares the table first, so that the deletion
/// succeeds even if the table does not exist yet.
pub fn replace_table(table: &str, chains: &str) -> String {
    format!("table {table}\ndelete table {table}\ntable {table} {{\n{chains}\n}}\n")
}
