//! Tests `-v`, `ANCOR_LOG` and the server's log.

use serde_json::{Value, json};

use crate::support::server::Server;
use crate::support::{Home, assert_has, eventually};

const SPEC: &str = "roles: { app: { implementations: { it: { run: exec sleep 900 } } } }";

fn log_of(home: &Home, line: &str) -> String {
    let output = home.command(line).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice::<Value>(&output.stdout).expect("the log is mixed into the result");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_command_logs_only_when_asked_and_names_the_change_and_the_step() {
    let mut home = Home::new();
    home.write("spec.yaml", SPEC);
    let quiet = log_of(&home, "--json up spec.yaml --yes");
    assert!(!quiet.contains("DEBUG") && !quiet.contains("INFO"), "{quiet}");

    let log = log_of(&home, "--json instance add app -v");
    let of_a_step = log.lines().find(|line| line.contains("step{")).expect(&log);
    assert_has(of_a_step, &["DEBUG", "change{", "production", "kind=", "subject="]);
    assert!(!log.contains("TRACE"), "{log}");
    assert_has(&log_of(&home, "--json instance add app -vv"), &["TRACE"]);

    home.set("ANCOR_LOG", "ancor_conductor::executor=debug");
    let log = log_of(&home, "--json instance add app");
    let with_the_whole = log_of(&home, "--json instance add app -v");
    let count = |log: &str| log.matches("DEBUG").count();
    assert!(0 < count(&log) && count(&log) < count(&with_the_whole), "{log}");
}

#[test]
fn a_filter_that_would_log_nothing_of_ours_is_refused() {
    for filter in ["verbose", "ancor=loud", "hyper=trace"] {
        let mut home = Home::new();
        home.set("ANCOR_LOG", filter);
        assert_has(&home.fails("version"), &["ANCOR_LOG", filter, "debug"]);
    }
}

#[test]
fn with_json_every_line_of_a_servers_log_is_an_object() {
    let home = Home::new();
    home.up(SPEC);
    let server = Server::start(&home, "--no-supervisor -v");
    server.api.begin(json!({ "add_instance": { "role": "app" } }));
    eventually(|| server.log().contains("the change is done"));

    let log = server.log();
    let lines: Vec<Value> = log.lines().map(|it| serde_json::from_str(it).expect(it)).collect();
    assert!(lines.iter().all(|it| it["timestamp"].is_string() && it["level"].is_string()));
    let saying = |text: &str| lines.iter().find(|it| it["message"] == text).expect(&log);
    let request = saying("POST /v1/environments/production/changes");
    assert_eq!((&request["token"], &request["status"]), (&json!("first"), &json!(202)));
    assert_eq!(saying("the change is done")["environment"], "production");
    let of_a_step = lines.iter().find(|it| it["spans"][1]["name"] == "step").expect(&log);
    assert_eq!(of_a_step["spans"][0]["environment"], "production");
}
