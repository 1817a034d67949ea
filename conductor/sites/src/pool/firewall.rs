//! A host's nftables rules. They filter only the instance's ports, so they do not affect sshd or
//! the host's other services.

use ancor_compiler::system::Firewall;
use ancor_compiler::target::{Placement, Ports};

use super::{Pool, SCRIPT};
use crate::error::Result;
use crate::isolation::{ANY_INTERFACE, IS_MARKED, refusal};
use crate::nftables::{accept_rules, replace_table};
use crate::ssh::{SshAccess, root_of};

impl Pool {
    /// With `is_new`, loading fails if the host's own firewall would block the importers. A later
    /// change is not checked, because it may be a repair.
    pub(super) async fn load_firewall(
        &self,
        placement: &Placement,
        firewall: &Firewall,
        is_new: bool,
    ) -> Result<()> {
        let (is_new, peers) = (if is_new { "new" } else { "" }, self.peers());
        let arguments = ["firewall", &self.owner, &placement.name, is_new, &peers];
        let (rules, connection) = (ruleset(placement, firewall), self.open(placement).await?);
        connection.run_script("load the firewall", SCRIPT, &arguments, rules.as_bytes()).await?;
        Ok(())
    }
}

/// The rules are in two chains. Docker translates a published port at priority -100 and forwards
/// it, so only `prerouting` sees that traffic. `input` catches broadcasts, and traffic that the
/// host translates to one of the instance's ports.
fn ruleset(placement: &Placement, firewall: &Firewall) -> String {
    let refusal = |it: &Ports| format!("{} dport {it} {}\n", it.protocol(), refusal(*it));
    let refusals: String = placement.ports.values().map(refusal).collect();
    let admitted = accept_rules(placement.ports.iter().map(|(name, it)| (name, *it)), firewall);
    // Neighbours are let through unless their connection is marked, as `isolation` explains.
    let neighbours = match placement.shares_host {
        true => format!("{IS_MARKED} goto refusals\niifname {ANY_INTERFACE} accept\n"),
        false => String::new(),
    };
    let rules = format!(
        "ct state established,related accept\n{neighbours}iif lo accept\n{admitted}{refusals}"
    );
    let chains = format!(
        "chain prerouting {{
            type filter hook prerouting priority -110; policy accept;
            fib daddr type != local accept
            {rules}
        }}
        chain input {{
            type filter hook input priority filter; policy accept;
            {rules}
        }}"
    );
    if placement.shares_host {
        let chains = format!("chain refusals {{\n{refusals}}}\n{chains}");
        return replace_table(&format!("inet ancor-{}", placement.name), &chains);
    }
    // A container's own rules must come back too, when nftables.service has flushed every table.
    format!("{}include \"{}/rules/*\"\n", replace_table("inet ancor", &chains), root_of(placement))
}
