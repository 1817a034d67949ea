//! Tests a control repository on containers that boot systemd.

use super::{container, docker, home_on_shared_image};
use crate::puppet::control_repo::{self, Deployment, PROFILE};
use crate::puppet::{actions, edit};
use crate::support::load::get;
use crate::support::{Home, Instance, assert_has, eventually};

#[test]
#[ignore = "needs Docker"]
fn a_control_repository_deploys_and_changes_in_place() {
    let mut home = home_on_shared_image("init: systemd");
    home.set("ANCOR_PUPPET", "puppet");
    control_repo::check_out(&home);
    control_repo::encrypt_secrets(&home);
    let deployment = Deployment::new(&home, &|| {});
    deployment.an_instance_has_no_key_and_no_secret_of_another_role();
    deployment.an_edit_of_a_comment_runs_nothing();
    deployment.an_edit_that_restarts_apache_fails_no_request();
    deployment.a_restart_without_a_drain_fails_a_request();
    deployment.each_kind_of_edit_changes_what_its_preview_names();
    deployment.a_rollback_restores_the_former_code();
    deployment.drift_is_found_and_converged();
    a_failed_canary_shows_puppets_error_and_spares_the_others(&home);

    // Neither a hook nor a unit can mount or change the firewall.
    const NET_ADMIN_AND_SYS_ADMIN: u64 = 1 << 12 | 1 << 21;
    let masks = deployment.on("db", "sed -n 's/^CapBnd:\\s*//p' /proc/1/status /proc/self/status");
    let held = |mask| u64::from_str_radix(mask, 16).unwrap() & NET_ADMIN_AND_SYS_ADMIN;
    assert_eq!(Vec::from_iter(masks.lines().map(held)), [0, 0]);

    let web = &home.instances("web")[0];
    docker(&format!("restart {}", container(&home, web)));
    eventually(|| {
        home.command("status").output().unwrap().status.success()
            && get(&home.endpoint(), "/").is_ok()
    });
}

fn a_failed_canary_shows_puppets_error_and_spares_the_others(home: &Home) {
    let failing = "exec { 'licence': command => '/bin/cat /etc/licence.key' }
      Integer[1, 30].each |$n| { file { \"/srv/${n}\": content => '', require => Exec['licence'] } }
      cron {";
    edit(home, &format!("{PROFILE}/manifests/web.pp"), "cron {", failing);
    let error = home.fails("up repo/library.yaml --yes");
    assert_has(&error, &["/etc/licence.key: No such file", "returned 1 instead of"]);
    let has_new_code =
        |it: &Instance| home.exec(it, "grep -rq licence ../modules/profile").status.success();
    assert_eq!(Vec::from_iter(home.instances("web").iter().map(has_new_code)), [true, false]);

    assert_eq!(actions(&home.json("environment rollback")), ["reconfigure web"]);
    assert!(!home.instances("web").iter().any(has_new_code));
}

mod extended {
    use super::super::{declare, image};
    use super::*;
    use crate::puppet::master;

    #[test]
    #[ignore = "needs Docker"]
    fn a_master_serves_the_control_repository_to_containers() {
        struct Network(String);
        impl Drop for Network {
            fn drop(&mut self) {
                let _ =
                    std::process::Command::new("docker").args(["network", "rm", &self.0]).output();
            }
        }
        let Network(name) = &Network(format!("ancor-test-master-{}", std::process::id()));
        docker(&format!("network create --internal --subnet 10.79.0.0/24 {name}"));
        let mut home = Home::new();
        home.set("ANCOR_PUPPET", "puppet");
        master::serves_the_control_repository(&home, name, |puppet| {
            let site = format!("init: systemd, network: {{ existing: {name} }}, puppet: {puppet}");
            declare(&home, &format!("image: '{}', {site}", image()));
        });
    }
}
