//! A host's nftables rules. They filter only the instance's ports, so they do not affect sshd or
//! the host's other services.

use ancor_compiler::requirement::Protocol;
use ancor_compiler::system::Firewall;
use ancor_compiler::target::{Placement, Ports};

use super::{Pool, SCRIPT};
use crate::error::Result;
use crate::nftables::{accept_rules, replace_table};
use crate::ssh::SshAccess;

impl Pool {
    /// With `is_new`, loading fails if the host's own firewall would block the importers. A later
    /// change is not checked, because it may be a repair.
    pub(super) async fn load_firewall(
        &self,
        placement: &Placement,
        firewall: &Firewall,
        is_new: bool,
    ) -> Result<()> {
        let arguments = ["firewall", &self.owner, &placement.name, if is_new { "new" } else { "" }];
        let (rules, connection) = (ruleset(placement, firewall), self.open(placement).await?);
        connection.run_script("load the firewall", SCRIPT, &arguments, rules.as_bytes()).await?;
        Ok(())
    }
}

/// The rules are in two chains. Docker translates a published port at priority -100 and forwards
/// it, so only `prerouting` sees that traffic. `input` catches broadcasts, and traffic that the
/// host translates to one of the instance's ports.
fn ruleset(placement: &Placement, firewall: &Firewall) -> String {
    let refusal = |ports: &Ports| match ports.protocol() {
        Protocol::Tcp => format!("tcp dport {ports} reject with tcp reset\n"),
        Protocol::Udp => format!("udp dport {ports} reject\n"),
    };
    let refusals: String = placement.ports.values().map(refusal).collect();
    let admitted = accept_rules(placement, firewall);
    let rules = format!("ct state established,related accept\niif lo accept\n{admitted}{refusals}");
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
    replace_table("inet ancor", &chains)
}
