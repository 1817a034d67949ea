//! Tests that a container keeps its service running, and comes back by itself.

use std::net::TcpStream;

use super::{container, docker, home_on_shared_image, own};
use crate::support::lab::inside;
use crate::support::services::{Guestbook, demote, deploy_master, pid};
use crate::support::{Home, Instance, eventually, succeeded};

/// Restarts a container as if its host had lost power, and waits until its init script is idle.
pub fn reboot(home: &Home, instance: &Instance) {
    docker(&format!("restart -t 0 {}", container(home, instance)));
    eventually(|| home.exec(instance, "pgrep -fx 'sleep 86400'").status.success());
}

#[test]
#[ignore = "needs Docker"]
fn a_service_has_its_settings_and_comes_back_after_a_crash_and_a_restart() {
    let home = home_on_shared_image("");
    let it = Guestbook::deploy(&home);
    it.the_service_has_its_user_variables_and_limits("shop");
    it.a_killed_service_comes_back();
    it.a_service_over_its_memory_limit_is_restarted();
    it.a_command_gets_a_terminal();
    let service = pid(&home, &it.app);
    home.exec(&it.app, "python3 -c 'b\"x\" * (400 << 20)'; sleep 3");
    assert_eq!(pid(&home, &it.app), service, "the service was ended for a user's command");
    let quota = || {
        docker(&format!("inspect -f {{{{.HostConfig.CpuQuota}}}} {}", container(&home, &it.app)))
    };
    assert_eq!(quota() == "150000\n", !it.notes.contains("`cpu` limit"));

    // A container whose process 1 ends is restarted by the engine, as it is when the engine starts.
    it.it_comes_back_behind_its_firewall(|| {
        for id in docker(&format!("ps -q {}", own(&home))).lines() {
            home.program("docker").args(["exec", id, "kill", "1"]).output().unwrap();
            eventually(|| docker(&format!("inspect -f {{{{.RestartCount}}}} {id}")) == "1\n");
        }
    });
    let powers = succeeded(home.exec(
        &it.store,
        "grep -h CapBnd /proc/1/status /proc/$ANCOR_PID/status /proc/self/status | uniq",
    ));
    assert_eq!(powers.lines().count(), 1, "process 1 has kept NET_ADMIN: {powers}");

    home.write("spec.yaml", &home.read("spec.yaml").replace("memory: 96MiB, cpu: 1.5, ", ""));
    home.ok("up spec.yaml --yes --allow-downtime");
    assert_ne!(quota(), "150000\n");
    succeeded(home.exec(&it.app, "python3 -c 'b\"x\" * (200 << 20)'"));

    // The probe above would have seen the port if the container had not restored its rules.
    inside(&container(&home, &it.store), "rm /etc/ancor-firewall");
    reboot(&home, &it.store);
    eventually(|| TcpStream::connect(it.store.address("notes")).is_ok());
}

#[test]
#[ignore = "needs Docker"]
fn a_demoted_master_stays_down_after_a_restart() {
    let home = home_on_shared_image("");
    let master = deploy_master(&home, "true");
    reboot(&home, &master);
    eventually(|| !pid(&home, &master).is_empty());
    demote(&home, &master);
    reboot(&home, &master);
    assert!(!home.exec(&master, "pgrep -f 'agent kee[p]|sleep 90[1]'").status.success());
}
