//! Tests stable identities, migrations, observers and closed channels, using the logs that the
//! hooks write.

use std::fs;

use serde_json::{Value, json};

use crate::support::load::get;
use crate::support::supervised::kill;
use crate::support::{Home, assert_has, eventually, succeeded};

const CLUSTER: &str = r#"
roles:
  node:
    min: 3
    version: 1
    identity: stable
    is_public: true
    exports: { peer: { type: single_port, protocol: udp } }
    imports: { node: peer }
    volumes: { data: { path: /data, size: 1MiB } }
    implementations:
      it:
        run: echo "start $ANCOR_INDEX $ANCOR_REASON" | tee -a $ANCOR_VOLUME_DATA/own >>$HOME/hooks; touch up-$$; exec sleep 600
        reload: "true"
        ready: test -e up-$ANCOR_PID
        terminate: echo "end $ANCOR_INDEX $ANCOR_REASON" >>$HOME/hooks"#;

const MIGRATING: &str = r#"
roles:
  app:
    min: 3
    version: 1
    rollout: { canaries: 0, max_in_flight: 100% }
    implementations:
      it:
        before_rollout: >-
          touch $HOME/began; while [ -e $HOME/hold ]; do sleep 0.05; done;
          ! [ -e $HOME/fail ] && echo 'migrate' >>$HOME/hooks
        run: echo start >>$HOME/hooks; touch up-$$; exec sleep 600
        ready: test -e up-$ANCOR_PID"#;

/// Returns the lines that hooks have logged since the previous call.
fn hooks(home: &Home) -> String {
    let text = home.read("hooks");
    home.write("hooks", "");
    text.lines().collect::<Vec<_>>().join(", ")
}

#[test]
fn stable_members_keep_their_identity_and_take_turns_for_the_reasons_passed_to_their_hooks() {
    let home = Home::new();
    home.up(CLUSTER);
    assert_eq!(hooks(&home).matches("bootstrap").count(), 3);
    let identities = || -> Vec<Value> {
        home.list("instance")
            .iter()
            .map(|it| {
                json!([it["name"], it["ip_address"], it["public_ip"], it["exports"], it["volumes"]])
            })
            .collect()
    };
    let first = identities();
    home.ok("role scale node 5");
    assert_eq!(hooks(&home), "start 4 join, start 5 join");
    let five = identities();
    home.ok("role scale node 3");
    assert_eq!(hooks(&home), "end 5 retire, end 4 retire");
    home.up(&CLUSTER.replace("version: 1", "version: 2"));
    assert_eq!(
        hooks(&home),
        [1, 2, 3].map(|it| format!("end {it} replace, start {it} replace")).join(", ")
    );
    assert_eq!(identities(), first);
    let own = home.exec(&home.instances("node")[0], "cat $ANCOR_VOLUME_DATA/own");
    assert_eq!(succeeded(own), "start 1 bootstrap\nstart 1 replace\n");
    home.ok("status");

    assert_eq!(home.ok("role scale node 5").matches("with the data that it has").count(), 2);
    assert_eq!(identities(), five);
    home.ok("down --yes");
    assert_eq!(hooks(&home).matches("teardown").count(), 5);
    home.up(CLUSTER);
    assert_eq!(identities(), five);

    kill(&home, &home.instances("node")[3]);
    hooks(&home);
    assert_has(&home.ok("role scale node --reset"), &["may not take it out of its cluster"]);
    assert_eq!(hooks(&home), "end 4 retire, end 5 retire", "the dead member leaves first");
}

#[test]
fn a_stable_member_whose_upgrade_fails_stops_the_rollout_and_is_rolled_back_in_place() {
    let home = Home::new();
    home.up(CLUSTER);
    let before = home.instances("node");
    home.write(
        "spec.yaml",
        &CLUSTER.replace("exec sleep 600", "exit 1").replace("ready: test", "ready: false && test"),
    );
    home.fails("up spec.yaml --yes");
    home.fails("environment commit");
    home.ok("environment rollback");
    let after = home.instances("node");
    assert_eq!((after[0].name(), &after[1..]), (before[0].name(), &before[1..]));
    home.ok("status");
}

#[test]
fn a_migration_runs_once_for_each_version_whatever_becomes_of_its_conductor() {
    let home = Home::new();
    home.up(MIGRATING);
    assert_eq!(hooks(&home), "migrate, start, start, start");
    let old = home.instances("app");

    home.write("fail", "");
    home.write("spec.yaml", &MIGRATING.replace("version: 1", "version: 2"));
    assert_has(&home.fails("up spec.yaml --yes"), &["failed at its before_rollout step"]);
    assert!(
        hooks(&home).is_empty()
            && old.iter().all(|it| home.exec(it, "kill -0 $ANCOR_PID").status.success())
    );

    // The hook finishes while no conductor is running to see the result.
    ["fail", "began"].iter().for_each(|it| fs::remove_file(home.path(it)).unwrap());
    home.write("hold", "");
    let mut context = home.spawn("environment commit");
    eventually(|| home.path("began").exists());
    context.kill().and_then(|()| context.wait()).unwrap();
    fs::remove_file(home.path("hold")).unwrap();
    home.ok("environment commit");
    assert_eq!(hooks(&home), "migrate, start, start, start");

    kill(&home, &home.instances("app")[0]);
    home.ok("environment repair");
    home.ok("instance replace_all app");
    assert_has(
        &home.ok("environment rollback"),
        &["WARNING: a rollback skips the `before_rollout` of app"],
    );
    assert_has(&home.ok("up spec.yaml --yes"), &["has run for this version already"]);
    assert!(!hooks(&home).contains("migrate"));
}

#[test]
fn an_observer_hears_of_unready_members_and_its_failure_holds_up_nothing() {
    let spec = r#"
x-it: &it { exports: { metrics: { type: single_port, protocol: udp } }, implementations: { it: { run: exec sleep 600, ready: "! [ -e $HOME/fail ] || ! kill $ANCOR_PID" } } }
roles:
  monitor:
    imports: { "*": { channels: [metrics], observe: true } }
    implementations: { it: { configure: "! [ -e $HOME/deaf ] && cp $ANCOR_DATA $HOME/seen" } }
  app: *it
"#;
    let home = Home::new();
    home.up(spec);
    let seen = |role: &str| {
        serde_json::from_str::<Value>(&home.read("seen")).unwrap()["imports"][role]
            .as_object()
            .map_or(0, |it| it.len())
    };
    home.write("fail", "");
    home.fails("instance add app --retries 0");
    assert_eq!(seen("app"), 2);
    fs::remove_file(home.path("fail")).unwrap();

    home.write("deaf", "");
    home.up(&format!("{spec}  worker: *it"));
    home.ok("role scale app 1");
    assert_eq!(
        (seen("app"), seen("worker"), &home.json("environment show")["state"]),
        (2, 0, &json!("deployed"))
    );
    fs::remove_file(home.path("deaf")).unwrap();
    assert_has(&home.ok("environment commit"), &["Only observers are updated"]);
    assert_eq!((seen("app"), seen("worker")), (1, 1));
    assert_eq!(home.json("environment commit")["steps"], json!([]));
}

#[test]
fn a_closed_channel_is_not_at_the_public_address() {
    let spec = "roles:
  web:
    exports:
      http: { type: single_port, protocol: tcp, public: true }
      admin: { type: single_port, protocol: tcp }
    implementations:
      it: { run: for port in $ANCOR_PORT_HTTP $ANCOR_PORT_ADMIN; do python3 -m http.server --bind $ANCOR_IP $port & done; wait }";
    let home = Home::new();
    assert_eq!(home.up(spec)["endpoints"].as_array().unwrap().len(), 1);
    let web = home.instances("web").remove(0);
    let answering = || {
        let at = |channel: &str| {
            format!(
                "{}:{}",
                web.0["public_ip"].as_str().unwrap(),
                web.0["exports"][channel]["port"]
            )
        };
        ["http", "admin"].map(|it| get(&at(it), "/").is_ok())
    };
    assert_eq!(answering(), [true, false]);
    home.write(
        "spec.yaml",
        &spec
            .replace("public: true", "public: false")
            .replace("  web:", "  web:\n    is_public: true"),
    );
    assert_has(&home.ok("up spec.yaml --yes"), &["+ web admin (", "- web http ("]);
    assert_eq!(answering(), [false, true]);
}
