//! Tests parameter values that come from a pipe.

use std::process::Output;

use crate::support::server::Server;
use crate::support::{ANCOR, Home, assert_has, failed, succeeded};

const SPEC: &str = r#"
parameters: { token: { type: string, secret: true, pattern: "[a-z0-9]+" } }
roles:
  app:
    data: { token: { param: token } }
    rollout: { watch: 0s }
    implementations: { it: { configure: "true" } }"#;

/// Runs a line of bash that has no terminal, in which `$A` is ancor.
fn bash(home: &Home, line: &str) -> Output {
    home.program("setsid").args(["--wait", "bash", "-c", line]).env("A", ANCOR).output().unwrap()
}

fn token(home: &Home) -> serde_json::Value {
    home.json(&format!("hiera {} token --reveal", home.instances("app")[0].name()))
}

#[test]
fn values_come_from_any_kind_of_pipe_and_an_empty_one_changes_nothing() {
    let home = Home::new();
    home.write("spec.yaml", SPEC);
    let up = "$A up spec.yaml --yes";
    for (value, line) in [
        ("a", format!("echo 'token: a' | {up} --values -")),
        ("b", format!("echo 'token: b' | {up} --values /dev/stdin")),
        ("c", format!("{up} --values <(echo 'token: x') --values <(echo 'token: c')")),
        ("d", format!("mkfifo fifo; echo 'token: d' >fifo & {up} --values fifo")),
        ("e", format!("printf e | {up} --set-file token=-")),
    ] {
        succeeded(bash(&home, &line));
        assert_eq!(token(&home), value);
    }
    for command in ["check spec.yaml spec.yaml", "diff spec.yaml spec.yaml", "graph spec.yaml"] {
        succeeded(bash(&home, &format!("echo 'token: a' | $A {command} --values -")));
    }

    let before = home.ok("state export");
    for (line, message) in [
        (format!("false | {up} --values -"), "standard input, which --values names: it is empty"),
        (format!("{up} --values <(echo)"), "it is empty"),
        (format!("{up} --set-file token=<(false)"), "for `token`: it is empty"),
        (format!("echo 'token: a' | {up} --values - --values /dev/stdin"), "named twice"),
        (format!("echo 'token: a' >fifo & {up} --values fifo --values ./fifo"), "named twice"),
        (format!("echo 'token: [hunter2' | {up} --values -"), "standard input"),
        (format!("echo hunter2 | {up} --values -"), "values are not shown"),
        (format!("echo 'token: hunter2!' | {up} --values -"), "`token`"),
        (format!("printf 'hunter2\\377' | {up} --set-file token=-"), "UTF-8"),
        ("echo 'token: hunter2' | $A up spec.yaml --values -".into(), "Add --yes"),
    ] {
        let error = failed(bash(&home, &line));
        assert_has(&error, &[message]);
        assert!(!error.contains("hunter2"), "{error}");
    }
    assert_eq!(home.ok("state export"), before);

    // The question is asked on the terminal, although standard input is the pipe.
    let on_terminal = r#"echo y | python3 -c '
import pty, sys
sys.exit(pty.spawn(["sh", "-c", "echo token: f | $A up spec.yaml --values -"]) != 0)'"#;
    assert_has(&succeeded(bash(&home, on_terminal)), &["Go ahead?"]);
    assert_eq!(token(&home), "f");

    // With only the scope `plan`, the command plans twice, and both plans need the values.
    let server = Server::start(&home, "--no-supervisor");
    let planner = server.api.granted(&["plan"], None).token.unwrap();
    let remote = format!("ANCOR_SERVER={} ANCOR_TOKEN={planner} $A -e other", server.api.url);
    succeeded(bash(
        &home,
        &format!("echo 'token: g' | {remote} plan spec.yaml --values - --out p"),
    ));
}
