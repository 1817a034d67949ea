//! The current binary takes over a host that the released binary has set up.

use serde_json::json;

use super::tenancy::{FSTAB, Tenancy};
use super::{Rack, WEB, address};
use crate::support::services::{crash, pid};
use crate::support::{ANCOR, eventually, provided};

#[test]
#[ignore = "needs the released binary, and Docker"]
fn an_old_instance_stays_and_gets_the_current_guards_and_its_host_is_freed() {
    let mut it = Tenancy::new();
    it.rack.home.use_binary(provided::path("released-ancor").to_str().unwrap());
    it.rack.home.ok("up spec.yaml --yes");
    it.add_a_service_of_the_hosts_own();
    it.rack.home.use_binary(ANCOR);
    let home = &it.rack.home;
    let web = home.instances("web").remove(0);
    assert!(it.on("cat /etc/fstab").starts_with(&format!("{FSTAB}/var/lib/ancor")));

    // Recreate a puppet.conf with the released binary's settings and an operator's later additions.
    let (name, theirs) = (web.name(), "[agent]\nserver = theirs.test\n");
    let enrolled = format!(
        "certname = {name}\nserver = puppet\nserverport = 8140\nenvironment = production\n\
         ssldir = /var/lib/ancor/{name}/ssl\nusecacheonfailure = false\n"
    );
    it.on(&format!(
        "mkdir /etc/puppet; printf '[main]\n{enrolled}{theirs}' >/etc/puppet/puppet.conf"
    ));

    // The instance's pinned host key takes precedence over a different key in known_hosts.
    let known_hosts = "the user/.ssh/known_hosts";
    home.write(known_hosts, &format!("{} {}", it.host, home.read("key.pub")));
    assert_eq!(home.drift(), [""; 0]);
    assert_eq!(home.json("up spec.yaml --yes")["steps"], json!([]));
    home.write(known_hosts, "");

    assert_eq!(home.json("up spec.yaml --yes")["steps"], json!([]));
    assert!(it.on("cat /etc/fstab").starts_with(&format!("{FSTAB}\n")));
    assert_eq!(it.on("systemctl is-enabled ancor-volumes"), "enabled\n");
    it.a_port_that_is_translated_is_guarded();
    it.nftables_service_leaves_the_ports_guarded();
    it.is_given_back();
    assert_eq!(it.on("cat /etc/puppet/puppet.conf"), format!("[main]\n{theirs}"));
}

#[test]
#[ignore = "needs the released binary, and Docker"]
fn an_old_service_is_adopted_while_it_runs_and_then_survives_a_crash_and_a_reboot() {
    let mut rack = Rack::new(1);
    rack.home.use_binary(provided::path("released-ancor").to_str().unwrap());
    rack.home.up(WEB);
    rack.home.use_binary(ANCOR);
    let home = &rack.home;
    let web = home.instances("web").remove(0);
    let service = pid(home, &web);
    assert_eq!(home.json("up spec.yaml --yes")["steps"], json!([]));
    assert_eq!(pid(home, &web), service);
    crash(home, &web);
    rack.reboot(address(&web));
    eventually(|| rack.on(address(&web), "pgrep -cf 'http[.]server' || true") == "1\n");
}
