//! Tests changes that a server runs: concurrently, alongside the command line, and when the server
//! stops.

use std::sync::Barrier;
use std::thread;

use serde_json::json;

use super::deployed;
use crate::support::server::{Api, Server};
use crate::support::{Home, assert_has, eventually, failed, rig};

/// Starts twenty changes at once, spread over the servers, and does so three times. Exactly the
/// changes that succeed must take effect.
pub fn twenty_at_once(home: &Home, servers: &[&Api]) {
    let (mut count, mut accepted) = (rig::assert_converged(home).len(), 0);
    let revisions = home.json("environment history").as_array().unwrap().len();
    // A held change cannot finish before the others have been requested, whereas an unheld change
    // can.
    for is_held in [true, false, false] {
        if is_held {
            home.write("hold", "");
        }
        let start = Barrier::new(20);
        let change = |number: usize| {
            let api = servers[number % servers.len()];
            start.wait();
            let (growth, answer) = match number % 5 {
                0 => (0, api.call("POST /v1/instances/back/replace_all")),
                1 => (0, api.call("POST /v1/instances/front/replace_all")),
                _ => (1, api.send("POST /v1/instances", json!({ "role": "back" }))),
            };
            if answer.status == 200 {
                return Some(growth);
            }
            assert_eq!(answer.expect(409)["code"], "locked");
            None
        };
        let made: Vec<_> = thread::scope(|scope| {
            let all: Vec<_> = (0..20).map(|number| scope.spawn(move || change(number))).collect();
            all.into_iter().filter_map(|it| it.join().unwrap()).collect()
        });
        assert!(!made.is_empty());
        if is_held {
            assert_eq!(made.len(), 1);
            rig::release(home);
        }
        (count, accepted) = (count + made.iter().sum::<usize>(), accepted + made.len());
        servers[0].await_state("deployed");
        assert_eq!(rig::assert_converged(home).len(), count);
    }
    assert_eq!(home.json("environment history").as_array().unwrap().len(), revisions + accepted);
}

#[test]
fn twenty_simultaneous_changes_each_succeed_or_get_a_409() {
    let (home, server) = deployed("");
    twenty_at_once(&home, &[&server.api]);
}

#[test]
#[should_panic = "assertion `left == right` failed"]
fn the_rig_sees_a_duplicate() {
    let home = Home::new();
    home.up(rig::SPEC);
    let twin = format!("{} {}\n", home.instances("back")[0].name(), std::process::id());
    home.write("services", &(home.read("services") + &twin));
    rig::assert_converged(&home);
}

#[test]
fn a_terminal_and_a_server_share_one_store_and_exclude_each_other() {
    let (home, server) = deployed("");
    let (api, add) = (&server.api, json!({ "role": "back" }));
    let mut terminal = rig::hold(&home, || home.spawn("instance add back"));
    let problem = api.send("POST /v1/instances", add.clone()).expect(409);
    assert_has(problem["detail"].as_str().unwrap(), &[&format!("process {}", terminal.id())]);
    assert_has(&home.fails("environment halt"), &["Ctrl-C"]);
    rig::release(&home);
    assert!(terminal.wait().unwrap().success());
    assert_eq!(api.get("/v1/instances?role=back").as_array().unwrap().len(), 3);

    rig::hold(&home, || api.send("POST /v1/instances", add).expect(200));
    assert_eq!(home.json("environment show")["state"], "changing");
    home.fails("instance add back");
    rig::release(&home);
    api.await_state("deployed");
    assert_eq!(rig::assert_converged(&home).len(), 4);
}

#[test]
fn the_next_server_finishes_the_change_of_one_that_was_stopped_or_killed() {
    let (home, mut server) = deployed("");
    let old = rig::assert_converged(&home);
    rig::hold(&home, || server.api.begin(json!({ "replace_all": { "role": "back" } })));
    server.signal("TERM");
    eventually(|| server.log().contains("halting the change"));
    server.api.call("GET /v1/health").expect(503);
    server.api.get(&format!("/v1/hiera/{}", old.first().unwrap()));
    rig::release(&home);
    assert!(server.has_ended_well());
    assert_eq!(home.json("environment show")["state"], "unfinished");

    drop(rig::hold(&home, || Server::start(&home, "--no-supervisor")));
    rig::release(&home);
    let server = Server::start(&home, "--no-supervisor");
    server.api.await_state("deployed");
    let new = rig::assert_converged(&home);
    assert!(new.len() == 2 && new.is_disjoint(&old));
    assert_eq!(rig::ever_started(&home), 5);
}

#[test]
fn a_change_that_is_halted_or_has_failed_waits_for_a_commit() {
    let (home, server) = deployed("");
    let api = &server.api;
    rig::hold(&home, || api.begin(json!({ "scale": { "role": "back", "count": 3 } })));
    home.ok("environment halt");
    eventually(|| server.log().contains("halting the change"));
    rig::release(&home);
    api.await_state("unfinished");
    let front = format!("/v1/hiera/{}", home.instances("front")[0].name());
    assert_eq!(rig::members(&api.get(&front)).len(), 2);
    api.begin(json!({ "commit": {} }));
    assert_eq!(api.await_state("deployed")["error"], json!(null));
    assert_eq!(rig::assert_converged(&home).len(), 3);

    home.write(
        "bad.yaml",
        &format!(
            "{}  bad: {{ implementations: {{ it: {{ configure: echo oops; false }} }} }}",
            rig::SPEC
        ),
    );
    let error = failed(api.command(&home, "up bad.yaml --yes --retries 0").output().unwrap());
    assert_has(&error, &["failed at its configure step", "oops"]);
    drop(server);
    let (before, server) = (home.ok("state export"), Server::start(&home, "--no-supervisor"));
    assert_has(server.api.await_state("unfinished")["error"].as_str().unwrap(), &["bad-"]);
    assert_eq!(home.ok("state export"), before);
}

#[test]
fn a_backup_of_a_running_change_is_not_run_again_unasked() {
    let (home, server) = deployed("");
    rig::hold(&home, || server.api.begin(json!({ "add_instance": { "role": "back" } })));
    home.ok("state export backup");
    rig::release(&home);
    server.api.await_state("deployed");
    home.ok("state import backup --replace");
    home.ok("state import backup");
    assert_has(server.api.await_state("unfinished")["error"].as_str().unwrap(), &["exported"]);
}

#[test]
fn a_misplaced_option_is_refused_and_not_ignored() {
    let (home, server) = deployed("");
    let (api, before) = (&server.api, home.ok("state export"));
    let apply =
        json!({ "spec": { "text": rig::SPEC.replace("min: 2", "min: 3") }, "dry_run": true });
    let requests = [
        ("POST /v1/environments/production/changes", json!({ "action": { "apply": apply } })),
        ("DELETE /v1/environments/production?dry_run=true", json!({})),
        ("POST /v1/instances", json!({ "role": "back", "dry_run": true })),
        ("POST /v1/instances/back/replace_all", json!({ "role": "back", "dry_run": true })),
        ("POST /v1/tokens", json!({ "name": "x", "scopes": ["operate"], "env": "staging" })),
    ];
    for (route, body) in requests {
        api.send(route, body).expect(400);
    }
    assert_eq!(home.ok("state export"), before);
}
