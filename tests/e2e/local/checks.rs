//! Tests how the command line reports failed health checks, stale plans and refused plans.

use serde_json::{Value, json};

use crate::support::server::Server;
use crate::support::supervised::kill;
use crate::support::{Home, assert_has, failed, rig, succeeded};

#[test]
fn drift_reports_a_dead_service_and_up_restarts_it() {
    let home = Home::new();
    home.up(rig::SPEC);
    let dead = home.instances("back").remove(0);
    kill(&home, &dead);
    assert_eq!(home.drift(), [format!("failed {}", dead.name())]);
    assert_eq!(home.json("plan spec.yaml --dry-run --no-refresh")["steps"], json!([]));
    assert_has(&home.ok("up spec.yaml --yes"), &[dead.name(), "the `run` command has exited"]);
    assert!(rig::assert_converged(&home).contains(dead.name()) && home.drift().is_empty());
}

#[test]
fn show_plan_prints_a_stored_plan_or_a_file_and_says_why_it_is_stale() {
    let home = Home::new();
    home.up(rig::SPEC);
    assert_has(&home.fails("environment show-plan"), &["ancor plan SPEC"]);
    home.write("spec.yaml", &rig::SPEC.replace("min: 2", "min: 1"));
    let planned = home.json("plan spec.yaml --out small.plan");
    let server = Server::start(&home, "--no-supervisor");
    let assert_shown = |stale: &[&str]| {
        for line in ["environment show-plan", "environment show-plan small.plan"] {
            let shown = home.json(line);
            assert_eq!(
                (&shown["changes"], &shown["steps"]),
                (&planned["changes"], &planned["steps"])
            );
            assert_eq!(shown["stale"].is_null(), stale.is_empty(), "{}", shown["stale"]);
            let text = succeeded(server.api.command(&home, line).output().unwrap());
            assert_has(&text, &[&["1 to remove"], stale].concat());
            assert_eq!(text, home.ok(line));
        }
    };
    assert_shown(&[]);

    let kept = home.instances("back").remove(0);
    kill(&home, &kept);
    assert_shown(&["stale", kept.name(), "fails its check"]);
    assert_has(&home.fails("commit"), &["stale"]);

    home.ok("plan spec.yaml");
    home.ok("commit");
    assert!(!rig::assert_converged(&home).contains(kept.name()));
    assert_has(&home.ok("environment show-plan small.plan"), &["1 to remove", "stale"]);
}

#[test]
fn a_refusal_comes_with_the_plan_that_its_waiver_would_allow() {
    let home = Home::new();
    home.up(&rig::SPEC.replace("x-it: &it\n", "x-it: &it\n  stateful: true\n"));
    let (backs, server) = (home.instances("back"), Server::start(&home, "--no-supervisor"));
    let line = "instance replace_all back";
    for mut command in [home.command(line), server.api.command(&home, line)] {
        let output = command.output().unwrap();
        assert_has(&String::from_utf8_lossy(&output.stdout), &[backs[1].name(), "2 to remove"]);
        assert_has(&failed(output), &["--allow-data-loss"]);
        let plan: Value =
            serde_json::from_slice(&command.arg("--json").output().unwrap().stdout).unwrap();
        assert_eq!(plan["data_loss"].as_array().unwrap().len(), 2);
    }
    assert_eq!(home.instances("back"), backs);
    home.ok(&format!("{line} --allow-data-loss"));
    assert!(!rig::assert_converged(&home).contains(backs[0].name()));
}

#[test]
fn a_plan_file_never_undoes_a_spec_that_was_committed_after_it() {
    let home = Home::new();
    home.up(rig::SPEC);
    home.write("more.yaml", &rig::SPEC.replace("min: 2", "min: 3"));
    home.ok("plan more.yaml --out more.plan");
    home.up(&rig::SPEC.replace("x-it: &it\n", "x-it: &it\n  stateful: true\n"));
    assert_has(&home.fails("commit --plan more.plan"), &["stale", "another spec"]);
    assert_has(&home.fails("instance replace_all back"), &["--allow-data-loss"]);
}
