//! Tests that systemd keeps a host's service running, and starts it after a reboot.

use std::thread;

use super::{Rack, address};
use crate::support::services::{Guestbook, demote, deploy_master, pid};
use crate::support::{assert_has, eventually};

/// Starts a second service as a unit of its own, as a Puppet class would.
const OWN_UNIT: &str = r"printf '[Service]\nExecStart=sleep 902\n[Install]\nWantedBy=multi-user.target\n' >/etc/systemd/system/db.service
systemctl enable --now db";

#[test]
#[ignore = "needs Docker"]
fn services_come_back_after_a_crash_and_a_reboot_and_a_demoted_master_stays_down() {
    let rack = Rack::new(3);
    let home = &rack.home;
    let it = Guestbook::deploy(home);
    it.the_service_has_its_user_variables_and_limits("shop");
    it.a_killed_service_comes_back();
    it.a_service_over_its_memory_limit_is_restarted();
    it.a_command_gets_a_terminal();
    let limits =
        rack.on(address(&it.app), &format!("systemctl show ancor-{}.scope", it.app.name()));
    assert_has(&limits, &["MemoryMax=100663296\n", "CPUQuotaPerSecUSec=1.500000s\n"]);

    let (host, unit) = (address(&it.store), format!("ancor-{}", it.store.name()));
    let service = pid(home, &it.store);
    rack.on(host, &format!("systemctl kill -s KILL {unit}"));
    eventually(|| rack.on(host, &format!("systemctl show --value -p NRestarts {unit}")) == "1\n");
    assert_eq!(pid(home, &it.store), service, "a service outlives its keeper");

    let containers = rack.lab.facts["containers"].as_object().unwrap();
    it.it_comes_back_behind_its_firewall(|| {
        let reboot = |name| crate::docker::docker(&format!("restart -t 0 {name}"));
        thread::scope(|scope| {
            containers
                .values()
                .for_each(|it| drop(scope.spawn(move || reboot(it.as_str().unwrap()))))
        });
    });

    // An operator can stop the unit. Its service does not start again without its firewall.
    rack.on(host, &format!("systemctl stop {unit}"));
    home.command("status").output().unwrap();
    assert_eq!(pid(home, &it.store), "");
    rack.on(host, &format!("nft delete table inet ancor; systemctl start {unit}"));
    eventually(|| {
        home.ok(&format!("instance logs {}", it.store.name()))
            .contains("the firewall is not loaded")
    });
    assert_eq!(pid(home, &it.store), "");
    rack.on(host, "systemctl start ancor-firewall");
    it.was_configured_again_and_is_healthy();
    home.ok("down --yes");
    home.ok(&format!("volume purge {} --yes", home.list("volume")[0]["name"].as_str().unwrap()));

    let master = deploy_master(home, OWN_UNIT);
    let services = || rack.on(address(&master), "pgrep -cf '^sleep 90[12]' || true");
    rack.reboot(address(&master));
    eventually(|| services() == "2\n");
    demote(home, &master);
    rack.reboot(address(&master));
    eventually(|| rack.on(address(&master), "pgrep -cf 'agent kee[p]' || true") == "0\n");
    assert_eq!(services(), "0\n");

    home.ok("down --yes --force");
    let left = "ls -d /etc/systemd/system/ancor* /etc/systemd/system/*/ancor* 2>/dev/null || true";
    rack.addresses().iter().for_each(|it| assert_eq!(rack.on(it, left), ""));
}
