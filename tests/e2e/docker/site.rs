//! Tests how the `docker` provider handles addresses, images and missing containers.

use std::collections::BTreeSet;

use ancor_conductor::config::Config;
use serde_json::json;

use super::{container, declare, docker, home_on_shared_image, home_with, image, own};
use crate::local::quick_start::CLIENTS;
use crate::support::load::get;
use crate::support::{
    Home, Instance, assert_has, block_on, conformance, eventually, kills, succeeded, supervised,
};

#[test]
#[ignore = "needs Docker"]
fn it_conforms() {
    let config = Config::load(&home_on_shared_image("").path("home/ancor.yaml")).unwrap();
    block_on(conformance::provider(config.site("docker").unwrap()));
}

#[test]
#[ignore = "needs Docker"]
fn a_public_address_passes_to_a_replacement_and_a_lost_container_can_be_removed() {
    let home = home_on_shared_image("");
    let spec = "roles:
  web:
    version: 1
    is_public: true
    exports: { http: { type: single_port, protocol: tcp } }
    implementations:
      it:
        configure: hostname >index.html
        run: exec php -S $ANCOR_IP:$ANCOR_PORT_HTTP";
    home.up(spec);
    let endpoint = home.endpoint();
    let answers_for =
        |index: usize| get(&endpoint, "/").unwrap().trim() == home.instances("web")[index].name();
    assert!(answers_for(0));
    let web = home.instances("web").remove(0);
    assert_eq!(succeeded(home.exec(&web, "hostname -i")).trim(), web.0["ip_address"]);
    let network = docker(&format!("network ls -q {}", own(&home)));
    assert_eq!(
        docker(&format!("network inspect -f {{{{.Internal}}}} {}", network.trim())),
        "true\n"
    );

    let is_followed = || home.exec(&web, "pgrep -x tail").status.success();
    let mut follower = home.spawn(&format!("instance logs {} --follow", web.name()));
    eventually(is_followed);
    follower.kill().and_then(|()| follower.wait()).unwrap();
    eventually(|| !is_followed());

    let spec = spec.replace("version: 1", "version: 2");
    home.up(&spec);
    assert!(home.instances("web")[0].name() != web.name() && answers_for(0));

    home.up(&spec.replace("is_public: true", "min: 2"));
    assert!(get(&home.instances("web")[0].address("http"), "/").is_err());
    let containers = docker(&format!("ps -q {}", own(&home)));
    assert_eq!(home.drift(), [""; 0]);
    // The firewall check can be killed, for example when its container stops. The instance must
    // then count as unreachable, and its rules must not count as changed.
    let (first, nft) = (home.instances("web").remove(0), "/usr/local/sbin/nft");
    succeeded(
        home.exec(&first, &format!(r"printf '#!/bin/sh\nkill -9 $PPID' >{nft}; chmod +x {nft}")),
    );
    assert_eq!(home.drift(), [format!("unreachable {}", first.name())]);
    succeeded(home.exec(&first, &format!("rm {nft}")));
    docker(&format!(
        "exec {} nft insert rule inet ancor input accept",
        containers.lines().next().unwrap()
    ));
    assert!(matches!(&home.drift()[..], [one] if one.starts_with("rules web-")));
    for (verb, container) in ["kill", "rm -f"].iter().zip(containers.lines()) {
        docker(&format!("{verb} {container}"));
    }
    let mut kinds: Vec<_> =
        home.drift().iter().map(|it| it.split(' ').next().unwrap().to_owned()).collect();
    kinds.sort();
    assert_eq!(kinds, ["missing", "stopped"]);
    let filter = own(&home);
    home.ok("down --yes");
    assert_eq!(docker(&format!("ps -aq {filter}")), "");
}

#[test]
#[ignore = "needs Docker"]
fn an_image_that_lacks_a_program_is_refused_before_anything_is_created() {
    let lacking = format!("ancor-test-lacking-{}", std::process::id());
    docker(&format!("run --network none --name {lacking} {} rm /usr/sbin/nft", image()));
    docker(&format!("commit {lacking} {lacking}"));
    docker(&format!("rm {lacking}"));
    let home = home_with(&format!("image: {lacking}"));
    home.write("spec.yaml", "roles: { a: { implementations: { it: { configure: 'true' } } } }");
    let error = home.fails("up spec.yaml --yes");
    docker(&format!("rmi {lacking}"));
    assert_has(&error, &["cannot run instances", "it has no nft"]);
    assert_eq!(home.json("environment list"), json!([]));
}

#[test]
#[ignore = "needs Docker"]
fn an_existing_networks_range_is_kept_to_and_a_lost_volume_or_another_image_is_noticed() {
    /// Removes the network and the second image, once the environment is gone.
    struct Made(String);
    impl Drop for Made {
        fn drop(&mut self) {
            for verb in [&["network", "rm"][..], &["rmi"]] {
                let _ = std::process::Command::new("docker").args(verb).arg(&self.0).output();
            }
        }
    }
    let Made(name) = &Made(format!("ancor-test-range-{}", std::process::id()));
    let range = "--subnet 10.78.0.0/24 --ip-range 10.78.0.8/29 --aux-address printer=10.78.0.11";
    docker(&format!("network create --internal {range} {name}"));
    let home = home_on_shared_image(&format!("network: {{ existing: {name} }}"));
    let plan = home.up("
roles:
  app: { min: 2, implementations: { it: { configure: 'true', needs: { memory: 3GiB } } } }
  db: { volumes: { data: { path: /data, size: 1MiB } }, implementations: { it: { configure: 'true' } } }");
    assert_has(&plan["notes"].to_string(), &["no address is free in 10.78.0.8/29"]);
    let addresses =
        || BTreeSet::from_iter(home.list("instance").iter().map(|it| it["ip_address"].to_string()));
    let (before, app) = (addresses(), home.instances("app").remove(0));
    assert_eq!(before, [10, 12, 13].map(|it| format!("\"10.78.0.{it}\"")).into());
    assert_eq!(
        succeeded(home.exec(&app, "df -h --output=size /dev/shm | tail -n 1")).trim(),
        "3.0G"
    );

    docker(&format!("commit {} {name}", container(&home, &app)));
    docker(&format!("rm -f {}", container(&home, &app)));
    home.ok("environment repair");
    assert!(addresses() == before && home.instances("app")[0].name() != app.name());

    assert_eq!(home.drift(), [""; 0]);
    declare(&home, &format!("image: {name}, network: {{ existing: {name} }}"));
    assert_has(
        &home.ok("plan spec.yaml"),
        &[&format!("not made from {name}"), "instance replace_all db"],
    );
    assert_eq!(home.drift().iter().filter(|it| it.starts_with("outdated ")).count(), 3);

    docker(&format!("rm -f {}", container(&home, &home.instances("db")[0])));
    docker(&format!("volume rm {}", docker(&format!("volume ls -q {}", own(&home))).trim()));
    assert_has(&home.fails("instance replace_all db --allow-downtime"), &["--allow-data-loss"]);
    assert_eq!(docker(&format!("volume ls -q {}", own(&home))), "");
}

#[test]
#[ignore = "needs Docker"]
fn every_change_survives_kill_9_at_sampled_points() {
    let home = home_on_shared_image("");
    home.ok("environment add production");
    let filter = own(&home);
    kills::every_change_ends_in_its_target(&home, 3, || {
        let names = docker(&format!("ps -a {filter} --format {{{{.Names}}}}"));
        names.lines().map(|name| name.splitn(4, '-').last().unwrap().to_owned()).collect()
    });
    assert_eq!(docker(&format!("network ls -q {filter}")), "");
}

#[test]
#[ignore = "needs Docker"]
fn a_role_moves_between_sites_behind_its_importer_and_a_frozen_instance_is_replaced() {
    let home = Home::new();
    let site = format!("provider: docker, internet: false, image: '{}'", image());
    let sites =
        format!("east: {{ {site} }}, west: {{ {site} }}, far: {{ {site}, cidr: 10.77.0.0/16 }}");
    home.write("home/ancor.yaml", &format!("sites: {{ {sites} }}"));
    let spec = |front: &str, back: &str| {
        format!(
            "roles:
  front: {{ sites: {front}, imports: {{ back: http }}, implementations: {{ it: {{ configure: 'true' }} }} }}
  back:
    sites: {back}
    exports: {{ http: {{ type: single_port, protocol: tcp }} }}
    implementations: {{ it: {{ run: exec php -S $ANCOR_IP:$ANCOR_PORT_HTTP }} }}"
        )
    };
    let is_connected = || {
        let (front, back) = (home.instances("front").remove(0), home.instances("back").remove(0));
        let connect = format!("bash -c ': </dev/tcp/{}'", back.address("http").replace(':', "/"));
        home.exec(&front, &format!("grep -q {} $ANCOR_DATA && {connect}", back.name()))
            .status
            .success()
    };
    for (front, back) in [("east", "east"), ("east", "west"), ("west", "west"), ("far", "far")] {
        home.up(&spec(front, back));
        assert!(is_connected() && home.instances("back")[0].0["site"] == back);
        assert_eq!(docker(&format!("network ls -q {}", own(&home))).lines().count(), 1);
    }
    home.write("spec.yaml", &spec("far", "east"));
    assert_has(&home.fails("up spec.yaml --yes"), &["`far` has no route to `east`"]);

    let frozen = home.instances("back").remove(0);
    docker(&format!(
        "pause {}",
        docker(&format!("ps -q {} --filter name={}", own(&home), frozen.name())).trim()
    ));
    let replaced = home.ok(&format!("instance replace {}", frozen.name()));
    assert_has(&replaced, &["its container is not running"]);
    assert!(
        is_connected() && home.instances("back").len() == 1 && home.instances("back")[0] != frozen
    );
}

#[test]
#[ignore = "needs Docker"]
fn rotating_every_app_under_load_leaks_no_container_or_rule() {
    rotate(1);
}

fn rotate(times: usize) {
    let home = home_on_shared_image("");
    let gone = supervised::rotate(&home, times, CLIENTS);
    assert_eq!(docker(&format!("ps -aq {}", own(&home))).lines().count(), 5);
    let rules = docker(&format!(
        "exec {} nft list table inet ancor",
        container(&home, &home.instances("store")[0])
    ));
    let words: Vec<_> = rules.split([' ', ',', '\n']).collect();
    let is_admitted = |it: &Instance| words.contains(&it.0["ip_address"].as_str().unwrap());
    let last = home.instances("app");
    let is_reused =
        |it: &Instance| last.iter().any(|other| other.0["ip_address"] == it.0["ip_address"]);
    assert!(last.iter().all(is_admitted), "{rules}");
    assert!(gone.iter().all(|it| is_reused(it) || !is_admitted(it)), "{rules}");
}

mod extended {
    #[test]
    #[ignore = "needs Docker"]
    fn rotating_every_app_five_times_under_load_leaks_no_container_or_rule() {
        super::rotate(5);
    }
}
