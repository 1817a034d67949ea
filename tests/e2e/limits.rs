//! Tests input that exceeds each limit, and output that nobody reads.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Output, Stdio};

use serde_json::Value;

use crate::support::server::Server;
use crate::support::{ANCOR, Home, assert_has, failed, succeeded};

/// Runs `ancor` under resource limits, which are given as options of `ulimit`.
fn limited(home: &Home, limits: &str, line: &str) -> Output {
    let script = format!(r#"ulimit {limits} && exec "$0" {line}"#);
    home.program("sh").args(["-c", &script, ANCOR]).output().unwrap()
}

/// Runs a command that must fail, with 1 GiB of address space, and returns its error message.
#[track_caller]
fn refusal(home: &Home, line: &str) -> String {
    let said = failed(limited(home, "-v 1048576", line));
    assert!(said.len() < 100_000, "{} bytes", said.len());
    said
}

#[test]
fn a_spec_past_a_limit_is_refused_by_name_under_a_memory_cap() {
    let laughs = (1..30).fold("x-0: &a0 [x, x, x]\n".to_owned(), |spec, level| {
        spec + &format!("x-{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9))
    });
    let long = "x".repeat(1 << 20);
    let indented: String = (0..200).map(|level| " ".repeat(level) + "a:\n").collect();
    let parameter = format!(
        "parameters: {{ p: {{ type: string, default: {long} }} }}\nroles: {{ a: {{ data: {{ a: [{}] }} }} }}",
        "{ param: p }, ".repeat(5000)
    );
    let cases = [
        (laughs, "values"),
        (format!("x-a: &a {long}\nx-b: [{}]", "*a, ".repeat(5000)), "over 64 MiB of text"),
        (parameter, "over 64 MiB of text"),
        (format!("roles: {}", "[".repeat(100_000)), "over 64 levels deep"),
        (indented, "over 64 levels deep"),
        ("roles: { a: { min: 4000000000 } }".into(), "from 0 to 1000000"),
        ("roles: { a: { min: 600000 }, b: { min: 600000 } }".into(), "at most 1000000"),
        (
            format!("roles: {{ a: }}\nconstraints: ['{}1 > 0']", "ready(a) + ".repeat(10_001)),
            "10000 terms",
        ),
    ];
    let home = Home::new();
    for (spec, cause) in cases {
        home.write("spec.yaml", &spec);
        assert_has(&refusal(&home, "check spec.yaml"), &[cause, "spec.yaml:"]);
    }
    home.write("spec.yaml", "roles: { a: }");
    for line in [
        "check /dev/zero",
        "environment plan /dev/zero",
        "--config /dev/zero environment list",
        "check spec.yaml --values /dev/zero",
    ] {
        assert_has(&refusal(&home, line), &["over 32 MiB", "/dev/zero"]);
    }
    assert_has(
        &refusal(&home, "check spec.yaml --set-file a=/dev/zero"),
        &["over 32 MiB", "for `a`"],
    );
}

#[test]
fn a_flood_of_mistakes_or_one_endless_line_is_shown_in_short() {
    let home = Home::new();
    let roles = (0..5000).map(|nth| format!("  role{nth}: {{ imports: {{ rule{nth}: it }} }}\n"));
    home.write("spec.yaml", &format!("roles:\n{}", String::from_iter(roles)));
    assert_has(&refusal(&home, "check spec.yaml"), &["did you mean `role0`?", "and 4900 more"]);

    let long = "x".repeat(100_000);
    home.write("spec.yaml", &format!(r#"{{"x-a": "{long}", "roles": {{"a": {{"mni": 1}}}}}}"#));
    assert_has(&refusal(&home, "check spec.yaml"), &["did you mean `min`?", "spec.yaml:1:100029"]);
}

/// One stack frame per role would overflow this reduced stack, just as ten times as many roles
/// would overflow a normal stack. `benches/run scale` plans 50,000 roles.
#[test]
fn a_long_chain_or_ring_of_roles_needs_no_deep_stack() {
    const ROLES: usize = 10_000;
    let home = Home::new();
    for first_imports in [String::new(), format!("r{}: it", ROLES - 1)] {
        let role = |nth: usize| {
            let imports =
                nth.checked_sub(1).map_or(first_imports.clone(), |it| format!("r{it}: it"));
            format!("  r{nth}: {{ <<: *role, imports: {{ {imports} }} }}\n")
        };
        let head = "x-role: &role { exports: { it: { type: single_port, protocol: tcp } }, \
                    implementations: { it: { run: it } } }\nroles:\n";
        home.write("spec.yaml", &(head.to_owned() + &String::from_iter((0..ROLES).map(role))));
        let plan = succeeded(limited(&home, "-s 1024", "environment plan spec.yaml --dry-run"));
        assert_has(&plan, &[&format!("{ROLES} to add")]);
    }
}

#[test]
fn a_hook_that_prints_without_end_is_ended_and_little_of_it_is_kept() {
    let home = Home::new();
    let spec = "roles: { a: { implementations: { it: { configure: yes flood $(seq 200) } } } }";
    home.write("spec.yaml", spec);
    let said = failed(limited(&home, "-v 2097152", "up spec.yaml --yes --retries 0"));
    assert_has(&said, &["| flood", "ended for printing over 64 MiB"]);
    let log = home.ok(&format!("instance logs {}", home.instances("a")[0].name()));
    assert!((16 << 20..33 << 20).contains(&log.len()), "{}", log.len());

    home.write("spec.yaml", &spec.replace("yes flood $(seq 200)", "cat /dev/zero"));
    assert_has(&home.fails("up spec.yaml --yes --retries 0"), &["`configure` failed"]);
}

#[test]
fn a_body_over_its_routes_limit_is_refused_and_one_that_is_announced_is_not_waited_for() {
    let home = Home::new();
    let server = Server::start(&home, "--no-auth");
    let answer = |route: &str, framing: &str, body: &str| {
        let address = server.api.url.strip_prefix("http://").unwrap();
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        let head = "Host: localhost\r\nConnection: close\r\nContent-Type: application/json";
        write!(stream, "POST {route} HTTP/1.1\r\n{head}\r\n{framing}\r\n\r\n{body}").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer
    };
    for (route, most) in [("/v1/requests", 1), ("/v1/webhook/puppet", 64), ("/v1/check", 512)] {
        let said = answer(route, &format!("Content-Length: {}", (most << 20) + 1), "");
        assert_has(&said, &[" 413 ", &format!("limit of {most} MiB")]);
    }
    let chunk = format!("100001\r\n{}", " ".repeat(0x100001));
    assert_has(&answer("/v1/requests", "Transfer-Encoding: chunked", &chunk), &[" 413 ", "limit"]);
}

#[test]
fn a_closed_pipe_is_no_failure_and_cuts_no_change_short() {
    let home = Home::new();
    home.write("spec.yaml", "roles: { a: { implementations: { it: { configure: seq 99999 } } } }");
    let unread = |line: &str| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = home.command(line);
        let status = command.stderr(writer.try_clone().unwrap()).stdout(writer).status().unwrap();
        assert_eq!(status.code(), Some(0), "{line}");
    };
    unread("up spec.yaml --yes");
    assert_eq!(home.json("environment show")["state"], Value::from("deployed"));
    let name = home.instances("a")[0].name().to_owned();
    for line in ["--help", "check spec.yaml", "graph", "instance list", "--json task list"] {
        unread(line);
    }
    for line in ["schema", "completions bash", "man", "state export", "debug trace"] {
        unread(line);
    }
    for line in ["hiera NAME", "instance logs NAME", "instance logs NAME --follow"] {
        unread(&line.replace("NAME", &name));
    }

    let full = std::fs::File::create("/dev/full").unwrap();
    let output = home.command("instance list").stdout(Stdio::from(full)).output().unwrap();
    assert_has(&failed(output), &["cannot write the result", "No space left"]);
}
