//! Tests the command line as a client of a server, through `--server`.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use super::deployed;
use crate::support::server::{Server, signal};
use crate::support::{Home, assert_has, eventually, failed, rig, succeeded};

#[test]
fn every_command_prints_the_same_with_and_without_a_server() {
    let (home, server) = deployed("");
    home.write("next.yaml", &rig::SPEC.replace("min: 2", "min: 2\n    version: 2"));
    home.write("wrong.yaml", "roles:\n  é: { mni: 2 }");
    let name = home.instances("front")[0].name().to_owned();
    let lines = format!(
        "environment list; environment show; environment history; environment drift; goal list; role list; task list
         instance list; instance list --role back; token list; state export; doctor
         graph; graph --format mermaid --show roles; graph --show plan
         hiera {name}; hiera {name} imports.back; hiera {name} a/b?c; hiera fornt; enc {name}; enc other
         instance logs {name}; instance logs {name} -n 1; instance exec {name} -- ls none .
         environment export --out out; environment halt; environment add production; environment add a.b
         up next.yaml --dry-run; up next.yaml; up wrong.yaml --yes; down --dry-run; down
         environment plan next.yaml --dry-run --detailed-exitcode; environment plan next.yaml --site none
         environment commit --dry-run; environment rollback 9; role scale back 5 --dry-run
         instance add bakc; instance remove {name} --dry-run; instance replace {name} --dry-run
         instance replace_all back --dry-run; instance list --role none; instance logs none
         -e none instance list; -e none environment commit; -e none down --yes; token revoke none
         template list; template show etcd; template show ectd; template requests; template approve none
         template request etcd --set release=x; template publish a.b next.yaml; template publish wrong wrong.yaml
         environment show-plan; plan next.yaml --dry-run --no-refresh; commit --dry-run
         debug traces; debug trace; debug trace 9; debug timeline
         volume list; volume purge none --yes; inventory --list; inventory --host {name}; hiera {name} --reveal"
    );
    for line in
        lines.split([';', '\n']).flat_map(|line| [line.to_owned(), format!("--json {line}")])
    {
        let [direct, remote] =
            [home.command(&line), server.api.command(&home, &line)].map(|mut it| {
                let output = it.output().unwrap();
                let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8);
                (output.status.code(), stdout.unwrap(), stderr.unwrap())
            });
        assert_eq!(remote, direct, "{line}");
    }
    assert!(!home.path("unused").exists());
}

#[test]
fn a_system_with_files_goes_through_its_whole_life_remotely() {
    let home = Home::new();
    let server = Server::start(&home, "--no-supervisor");
    let command = |line: &str| server.api.command(&home, line);
    let ok = |line: &str| succeeded(command(line).output().unwrap());
    ok("init quickstart mine");
    std::fs::write(home.path("mine/quickstart/app/binary"), b"\0\xff").unwrap();
    assert_has(&ok("up mine/quickstart.yaml --yes"), &["http://127."]);
    assert_has(&crate::support::load::get(&home.endpoint(), "/").unwrap(), &["Guestbook"]);

    let app = home.instances("app")[0].name().to_owned();
    let mut exec = command(&format!("instance exec {app} -- sh -c"));
    exec.arg("read -r line; echo \"$line\"; cat binary -; exit 7");
    let mut exec = exec.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    exec.stdin.as_ref().unwrap().write_all(b"$(hello)\n").unwrap();
    let mut output = BufReader::new(exec.stdout.take().unwrap()).split(b'\n');
    assert_eq!(output.next().unwrap().unwrap(), b"$(hello)", "before its input has ended");
    exec.stdin.take().unwrap().write_all(b"\xfe").unwrap();
    assert_eq!(output.next().unwrap().unwrap(), b"\0\xff\xfe");
    assert_eq!(exec.wait().unwrap().code(), Some(7));

    ok("environment protect production");
    assert_has(&failed(command("down --yes").output().unwrap()), &["protected"]);
    ok("environment protect production --off");
    ok("state export backup");
    ok("state import backup");
    assert_has(&ok("down --yes"), &["Removed"]);
    assert_eq!(home.list("environment").len(), 0);
}

#[test]
fn ctrl_c_halts_the_servers_change_and_a_client_that_dies_does_not() {
    let (home, server) = deployed("");
    let spawn = |line| {
        let mut command = server.api.command(&home, line);
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let client = rig::hold(&home, || spawn("instance add back"));
    signal(&client, "INT");
    eventually(|| server.log().contains("halting the change"));
    rig::release(&home);
    assert_has(&failed(client.wait_with_output().unwrap()), &["environment commit"]);
    server.api.await_state("unfinished");

    let mut client = rig::hold(&home, || spawn("environment commit"));
    client.kill().unwrap();
    client.wait().unwrap();
    rig::release(&home);
    server.api.await_state("deployed");
    assert_eq!(rig::assert_converged(&home).len(), 3);
}

#[test]
fn the_originals_options_name_a_server_and_none_there_is_a_clear_error() {
    let (home, server) = deployed("--no-auth");
    let options = format!("--host 127.0.0.1 --port {}", server.api.url.rsplit(':').next().unwrap());
    assert_has(&home.ok(&format!("role list {options}")), &["front"]);
    drop(server);
    assert_has(&home.fails(&format!("role list {options}")), &["no answer from", "ancor serve"]);
    assert_has(&home.fails("--server localhost:3000 role list"), &["https://"]);
}

#[test]
fn a_command_may_leave_its_input_unread_and_a_followed_log_ends_with_its_token() {
    let (home, server) = deployed("");
    let name = home.instances("front")[0].name().to_owned();
    server.signal("HUP");
    home.write("input", &"line\n".repeat(4 << 20));
    for _ in 0..10 {
        let mut exec = server.api.command(&home, &format!("instance exec {name} -- head -n 1"));
        exec.stdin(std::fs::File::open(home.path("input")).unwrap());
        assert_eq!(succeeded(exec.output().unwrap()), "line\n");
    }

    let mut follow = server
        .api
        .granted(&["read"], None)
        .command(&home, &format!("instance logs {name} --follow"));
    let mut follow = follow.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(follow.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    home.ok("token revoke read");
    failed(follow.wait_with_output().unwrap());
}
