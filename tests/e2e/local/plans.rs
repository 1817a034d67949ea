//! Tests stored plans, plan files and the values of parameters.

use std::fs;

use serde_json::json;

use crate::support::{Home, assert_has, succeeded};

const SPEC: &str = "
parameters:
  motto: { type: string }
  size: { type: integer, default: 1 }
goals: { one: { roles: [a] } }
roles:
  a:
    min: { param: size }
    data: { motto: { param: motto } }
    implementations: { it: { files: files } }";

fn home() -> Home {
    let home = Home::new();
    home.write("spec.yaml", SPEC);
    home.write("files/text", "reviewed");
    home
}

fn motto(home: &Home) -> serde_json::Value {
    home.json(&format!("hiera {} motto", home.instances("a")[0].name()))
}

#[test]
fn values_come_from_flags_files_and_variables_and_are_kept_until_unset() {
    let home = home();
    home.ok("check spec.yaml");
    assert_has(&home.fails("up spec.yaml --yes"), &["`motto` has no value", "--set motto=VALUE"]);
    home.write("values.yaml", "motto: 1.10\nsize: 3");
    home.ok("up spec.yaml --yes --values values.yaml --set size=2");
    assert_eq!(home.json("environment show")["parameters"], json!({ "motto": "1.10", "size": 2 }));

    let text = "a=b, %{c} $(d)\n";
    home.write("motto", text);
    assert_has(
        &home.ok("up spec.yaml --yes --set-file motto=motto"),
        &[r#"~ motto: "1.10" -> "a=b, %{c} $(d)\n""#],
    );
    assert_eq!((motto(&home), home.instances("a").len()), (json!(text), 2));
    let mut command = home.command("up spec.yaml --yes --set-env motto=MOTTO --unset size");
    succeeded(command.env("MOTTO", "é").output().unwrap());
    assert_eq!((motto(&home), home.instances("a").len()), (json!("é"), 1));

    home.ok("environment rollback");
    assert_eq!(home.json("up spec.yaml --yes")["steps"], json!([]));
    assert_eq!((motto(&home), home.instances("a").len()), (json!(text), 2));
    assert_has(
        &home.fails("up spec.yaml --yes --set-env motto=ANCOR_TEST_UNSET"),
        &["--set-env names for `motto` is not set"],
    );
    assert_has(&home.fails("up spec.yaml --yes --set size=1 --unset size"), &["two values"]);
}

#[test]
fn a_plan_file_runs_as_it_was_made_or_is_refused() {
    let home = home();
    let planned =
        home.json("environment plan spec.yaml --set motto=one --dry-run --out first.plan");
    home.write("files/text", "edited since");
    assert_has(&home.fails("-e other environment commit --plan first.plan"), &["-e production"]);
    assert_eq!(home.json("environment commit --plan first.plan")["steps"], planned["steps"]);
    assert_eq!(succeeded(home.exec(&home.instances("a")[0], "cat text")), "reviewed");
    assert_has(&home.fails("environment commit --plan first.plan"), &["stale"]);

    home.ok("environment plan spec.yaml --out second.plan");
    let mut bytes = fs::read(home.path("second.plan")).unwrap();
    let at = bytes.windows(6).position(|it| it == b"edited").unwrap();
    bytes[at] = b'E';
    fs::write(home.path("damaged.plan"), bytes).unwrap();
    for file in ["damaged.plan", "spec.yaml"] {
        assert_has(&home.fails(&format!("environment commit --plan {file}")), &["not a plan file"]);
    }
    home.ok("environment commit --plan second.plan");
    assert_eq!(home.json("environment commit")["steps"], json!([]));
}

#[test]
fn a_commit_that_changes_nothing_leaves_a_plan_valid() {
    let home = home();
    home.ok("up spec.yaml --yes --set motto=one");
    home.ok("environment plan spec.yaml --set motto=two --out kept.plan");
    home.ok("up spec.yaml --yes");
    home.ok("environment commit --plan kept.plan");
    assert_eq!(motto(&home), "two");

    home.ok("environment plan spec.yaml --set motto=three");
    home.ok("up spec.yaml --yes");
    home.ok("role scale a 1");
    home.ok("environment commit");
    assert_eq!(motto(&home), "three");

    home.ok("environment plan spec.yaml --set motto=four");
    home.ok("role scale a --reset");
    home.ok("environment commit");
    home.ok("up spec.yaml --yes --set size=0");
    assert_eq!(home.list("instance").len(), 0, "the plan must not bring the scaled count back");
}

#[test]
fn a_plan_is_stale_once_another_environment_has_taken_its_capacity() {
    let home = home();
    home.write("home/ancor.yaml", "sites: { local: { provider: local, capacity: 2 } }");
    home.ok("environment plan spec.yaml --set motto=x --set size=2");
    home.ok("-e other up spec.yaml --yes --set motto=x");
    assert_has(&home.fails("environment commit"), &["stale", "room for 1"]);
}

#[test]
fn graph_draws_the_pending_plan_and_then_the_instances() {
    let home = home();
    home.ok("environment plan spec.yaml --set motto=x");
    let name = home.instances("a")[0].name().to_owned();
    assert_has(&home.ok("graph --format dot"), &[&format!("create\\n{name}"), "n0 -> n1"]);
    home.ok("environment commit");
    assert_has(&home.ok("graph"), &["<svg", &name, " at local"]);
    assert_has(&home.fails("graph --show plan"), &["no change is planned"]);
}
