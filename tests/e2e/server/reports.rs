//! Tests that a member which an external host uses leaves only after that host's Puppet report.

use std::process::Child;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::load::get;
use crate::support::server::Server;
use crate::support::{Home, assert_has, eventually, succeeded};

const SPEC: &str = r#"
roles:
  web:
    external: { members: [{ certname: a.test, address: 127.0.0.1 }, { certname: b.test, address: 127.0.0.1 }] }
    imports: { api: http }
  api:
    rollout: { watch: 0s }
    exports: { http: { type: single_port, protocol: tcp } }
    implementations: { it: { run: 'exec python3 -m http.server --bind "$ANCOR_IP" "$ANCOR_PORT_HTTP"' } }"#;

/// Starts to replace the instance, and returns once both hosts wait for their reports.
fn replace(home: &Home, name: &str) -> Child {
    let change = home.spawn(&format!("instance replace {name} --parallelism 1"));
    eventually(|| {
        waiting(home).len() == 2
            && ["a.test", "b.test"]
                .iter()
                .all(|it| !home.ok(&format!("hiera {it} imports")).contains(name))
    });
    change
}

fn waiting(home: &Home) -> Vec<Value> {
    let tasks = home
        .list("task")
        .into_iter()
        .filter(|it| it["type"] == "ready" && it["state"] == "in_progress");
    tasks.map(|it| it["arguments"]["instance"].clone()).collect()
}

#[test]
fn only_a_good_run_that_began_after_the_change_confirms_it() {
    let home = Home::new();
    home.up(SPEC);
    let server = Server::start(&home, "--no-auth --no-supervisor");
    let report = |host: &str, fields: Value| {
        let mut report = json!({ "host": host, "status": "changed", "time": Timestamp::now() });
        report.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        server.api.send("POST /v1/webhook/puppet", report).expect(200);
    };
    let (old, earlier) = (home.instances("api").remove(0), Timestamp::now());
    let mut change = replace(&home, old.name());

    for fields in [
        json!({ "time": earlier }),
        json!({ "status": "failed" }),
        json!({ "noop": true }),
        json!({ "cached_catalog_status": "on_failure" }),
    ] {
        report("b.test", fields);
        // The change reads the reports twice a second.
        std::thread::sleep(std::time::Duration::from_millis(700));
        assert_eq!(waiting(&home).len(), 2);
    }
    eventually(|| {
        report("a.test", json!({}));
        waiting(&home) == ["b.test"]
    });
    assert!(get(&old.address("http"), "/").is_ok());
    eventually(|| {
        report("b.test", json!({}));
        change.try_wait().unwrap().is_some()
    });
    succeeded(change.wait_with_output().unwrap());
    assert!(get(&old.address("http"), "/").is_err());
}

#[test]
fn without_a_report_a_member_leaves_only_after_the_timeout_and_a_waiver() {
    let home = Home::new();
    home.up(&SPEC.replace("] }\n    imports", "], report_timeout: 1s }\n    imports"));
    // A new member needs no confirmation.
    home.ok("instance add api");
    let old = home.instances("api").remove(0);
    let error = home.fails(&format!("instance remove {}", old.name()));
    assert_has(&error, &["no successful Puppet run in 1s", "--allow-downtime=api"]);
    assert!(get(&old.address("http"), "/").is_ok());
    home.ok("environment commit --allow-downtime=api");
    assert!(get(&old.address("http"), "/").is_err());
}

#[test]
fn an_old_secret_stays_accepted_until_the_hosts_have_reported_a_run_with_the_new() {
    let home = Home::new();
    let spec = SPEC.replace("] }\n    imports", "], report_timeout: 1s }\n    imports");
    let spec = spec.replace("protocol: tcp", "protocol: tcp, secrets: [password]");
    home.up(&spec.replace("{ run:", "{ reload: 'true', accepts_several_secrets: true, run:"));
    let api = home.instances("api").remove(0);
    let accepted = || {
        let list =
            home.json(&format!("hiera {} exports.http.accepted_secrets.password", api.name()));
        list.as_array().unwrap().len()
    };
    assert_has(
        &home.fails("secret rotate --all"),
        &["no successful Puppet run in 1s", "--allow-downtime=api"],
    );
    assert_eq!(accepted(), 2);
    home.ok("environment commit --allow-downtime=api");
    assert_eq!(accepted(), 1);
}

#[test]
fn an_interrupt_ends_the_wait() {
    let home = Home::new();
    home.up(SPEC);
    let old = home.instances("api").remove(0);
    let mut change = replace(&home, old.name());
    crate::support::server::signal(&change, "INT");
    assert!(!change.wait().unwrap().success());
    assert!(get(&old.address("http"), "/").is_ok());
}
