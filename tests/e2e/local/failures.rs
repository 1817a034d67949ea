//! Tests changes that fail, are interrupted or are refused, and how to continue afterwards.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;

use serde_json::json;

use crate::support::supervised::NO_RESTART;
use crate::support::{
    Home, assert_has, eventually, failed, is_alive, kills, succeeded, with_doubling_timeout,
};

fn one_role(implementation: &str) -> String {
    format!("roles: {{ a: {{ implementations: {{ it: {{ {implementation} }} }} }} }}")
}

#[test]
fn a_failure_is_named_stops_only_its_dependents_and_is_resumed() {
    let home = Home::new();
    home.write(
        "spec.yaml",
        "roles:
  db:
    exports: { x: { type: single_port, protocol: udp } }
    implementations: { it: { configure: seq 100; echo no disk >&2; test -e $HOME/mended } }
  app: { imports: { db: x }, implementations: { it: { configure: 'true' } } }
  other: { implementations: { it: { configure: 'true' } } }",
    );
    let error = home.fails("up spec.yaml --yes --retries 0");
    let failed = format!("{} failed at its configure step", home.instances("db")[0].name());
    assert_has(
        &error,
        &[&failed, "  | 100\n  | no disk\n  | (exit status 1)", "environment commit"],
    );
    assert!(!error.contains("  | 50\n"));
    let stages = || ["db", "app", "other"].map(|role| home.instances(role)[0].0["stage"].clone());
    assert_eq!(stages(), ["error", "setup", "deploy"]);
    assert_has(&home.ok("task list"), &["error", "suspended", "completed"]);
    assert_has(&home.fails("instance add other"), &["is unfinished"]);

    home.write("mended", "");
    home.ok("environment commit");
    assert_eq!(stages(), ["deploy"; 3]);
    assert_eq!(home.configures().into_values().collect::<Vec<_>>(), [1, 2, 1]);
}

#[test]
fn a_service_that_exits_is_shown_at_once_and_a_corrected_spec_replaces_it() {
    let home = Home::new();
    let exits = "run: echo Traceback; exit 3, terminate: 'false', stateful: true";
    home.write("spec.yaml", &one_role(exits));
    // With no port and no `ready` hook, a service counts as ready if it is alive half a second
    // after it starts. On a busy machine a failing service can last that long, and the test then
    // starts again.
    let mut said = String::new();
    eventually(|| {
        let output = home.command("up spec.yaml --yes").output().unwrap();
        if output.status.success() {
            home.ok("down --yes --force");
            return false;
        }
        said = failed(output);
        true
    });
    assert_has(&said, &["at its ready step", "`run` command has exited", "| Traceback"]);
    home.up(&one_role("run: exec sleep 600"));
    assert_eq!(home.list("instance").len(), 1);
}

#[test]
fn hooks_that_hang_time_out_and_are_ended() {
    let home = Home::new();
    with_doubling_timeout(|timeout| {
        let hangs = "configure: \"trap '' TERM; echo $$ >$HOME/pid; sleep 600\"";
        home.write(
            "spec.yaml",
            &one_role(&format!("{hangs}, timeouts: {{ configure: {timeout} }}")),
        );
        let error = home.fails("up spec.yaml --yes --retries 0");
        assert_has(&error, &[&format!("`configure` took over {timeout}")]);
        home.read("pid").ends_with('\n')
    });
    eventually(|| !is_alive(&home.read("pid")));

    let silent = "roles: { a: { exports: { x: { type: single_port, protocol: tcp } },
        implementations: { it: { run: echo warming up; sleep 600, timeouts: { ready: TIMEOUT } } } } }";
    with_doubling_timeout(|timeout| {
        home.write("spec.yaml", &silent.replace("TIMEOUT", timeout));
        let error = home.fails("up spec.yaml --yes --retries 0");
        assert_has(&error, &[&format!("not ready after {timeout}")]);
        error.contains("| warming up") && error.contains("nothing listens on 127.")
    });
}

#[test]
fn a_failed_drain_halts_the_removal_unless_forced() {
    let home = Home::new();
    home.up(&one_role(
        "run: \"trap '' TERM; touch deaf; sleep 600\", ready: test -e deaf, drain: 'false', timeouts: { stop: 200ms }",
    ));
    let pid = succeeded(home.exec(&home.instances("a")[0], "echo $ANCOR_PID"));
    assert_has(&home.fails("down --yes"), &["at its drain step", "--force"]);
    assert!(is_alive(&pid));
    home.ok("environment commit --force");
    assert!(!is_alive(&pid));
    assert_eq!(home.json("environment list"), json!([]));
}

#[test]
fn an_instance_whose_service_or_folder_is_gone_can_be_removed() {
    let home = Home::new();
    home.up(&one_role("run: exec sleep 600, drain: 'false'"));
    home.ok("instance add a");
    let instances = home.instances("a");
    let pids = instances.iter().map(|it| succeeded(home.exec(it, "echo $ANCOR_PID")));
    let pids: Vec<_> = pids.collect();
    succeeded(home.exec(&instances[0], &format!("{NO_RESTART}; kill $ANCOR_PID")));
    eventually(|| !is_alive(&pids[0]));
    fs::remove_dir_all(succeeded(home.exec(&instances[1], "dirname $PWD")).trim()).unwrap();
    home.ok("down --yes");
    assert!(!is_alive(&pids[1]));
}

/// A spec whose `configure` hook signals that it has begun and then waits until the test releases
/// it.
const HELD: &str = "run: exec sleep 600, ready: 'true',
    configure: 'echo + >>$HOME/begun; until [ -e $HOME/go ]; do sleep 0.02; done; echo - >>$HOME/begun'";

#[test]
fn a_second_writer_learns_who_holds_the_environment_while_readers_continue() {
    let home = Home::new();
    home.write("spec.yaml", &one_role(HELD));
    let first = home.spawn("up spec.yaml --yes");
    eventually(|| home.path("begun").exists());
    assert_has(&home.fails("down --yes"), &[&format!("process {}", first.id())]);
    assert_eq!(home.list("environment")[0]["locked"], true);
    assert_has(&home.ok("task list"), &["in_progress", "pending"]);
    home.write("go", "");
    succeeded(first.wait_with_output().unwrap());
}

#[test]
fn a_commit_resumes_after_ctrl_c_and_after_kill_9() {
    for signal in ["-INT", "-KILL"] {
        let home = Home::new();
        home.write("spec.yaml", &one_role(HELD));
        let mut first = home.spawn("up spec.yaml --yes");
        eventually(|| home.path("begun").exists());
        succeeded(
            Command::new("sh")
                .args(["-c", &format!("kill {signal} {}", first.id())])
                .output()
                .unwrap(),
        );
        if signal == "-INT" {
            let mut lines = BufReader::new(first.stderr.as_mut().unwrap()).lines();
            assert!(lines.any(|line| line.unwrap().starts_with("Stopping after")));
        }
        home.write("go", "");
        assert!(!first.wait().unwrap().success());
        assert_eq!(home.list("environment")[0]["state"], "unfinished");

        home.ok("environment commit");
        assert_eq!(home.read("begun"), "+\n-\n+\n-\n", "the two configures must not overlap");
        assert_eq!(home.instances("a")[0].0["stage"], "deploy");
    }
}

#[test]
fn a_stale_plan_another_system_and_another_site_are_refused() {
    let home = Home::new();
    let spec = format!("goals: {{ one: {{ roles: [a] }} }}\n{}", one_role("configure: 'true'"));
    home.up(&spec);
    home.write("spec.yaml", &spec.replace("a: {", "a: { data: { k: v },"));
    assert_eq!(
        home.command("environment plan spec.yaml --detailed-exitcode")
            .output()
            .unwrap()
            .status
            .code(),
        Some(3)
    );
    home.ok("instance add a --dry-run");
    assert_eq!(home.list("environment")[0]["state"], "planned");
    home.ok("instance add a");
    assert_has(&home.fails("environment commit"), &["stale"]);

    assert_has(&home.fails("up spec.yaml --yes --site docker"), &["stays there"]);
    home.write("spec.yaml", &spec.replace("one:", "two:"));
    assert_has(&home.fails("up spec.yaml --yes"), &["shares no goal", "--replace-spec"]);
    home.ok("up spec.yaml --yes --replace-spec");
}

#[test]
fn scaling_uses_the_committed_files_and_not_those_on_disk() {
    let home = Home::new();
    home.write("files/text", "committed");
    home.up(&one_role("files: files"));
    fs::remove_dir_all(home.path("files")).unwrap();
    home.ok("instance add a");
    assert_eq!(succeeded(home.exec(&home.instances("a")[1], "cat text")), "committed");
}

#[test]
fn a_replacement_does_not_pass_for_ready_on_its_predecessors_socket() {
    let home = Home::new();
    // The service listens on 0.0.0.0 but binds to the loopback device, so other machines cannot
    // reach it.
    home.write(
        "files/listen.py",
        "import os, socket, time
server = socket.socket()
server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'lo')
time.sleep(0.3)
server.bind(('0.0.0.0', int(os.environ['ANCOR_PORT_X'])))
server.listen()
time.sleep(600)",
    );
    let spec = "roles: { a: { version: 1, is_public: true, exports: { x: { type: single_port, protocol: tcp } },
                              implementations: { it: { files: files, run: exec python3 listen.py } } } }";
    home.up(spec);
    let old = home.instances("a").remove(0);
    let port = &old.0["exports"]["x"]["port"];
    let pinned = spec.replace("tcp }", &format!("tcp, number: {port} }}"));
    home.write("spec.yaml", &pinned);
    assert_has(&home.fails("up spec.yaml --yes"), &["at its ready step", "Address already in use"]);
    assert!(is_alive(&succeeded(home.exec(&old, "echo $ANCOR_PID"))));
}

#[test]
fn a_restart_ends_the_children_of_a_service_that_has_died() {
    let home = Home::new();
    let spec = one_role(
        "run: 'sleep 600 & echo $! >$HOME/child; touch up-$$; wait', ready: test -e up-$ANCOR_PID",
    );
    home.up(&spec);
    let child = home.read("child");
    succeeded(home.exec(&home.instances("a")[0], &format!("{NO_RESTART}; kill -9 $ANCOR_PID")));
    home.write("spec.yaml", &spec.replace("a: {", "a: { data: { k: v },"));
    home.ok("up spec.yaml --yes --allow-downtime");
    assert!(!is_alive(&child) && is_alive(&home.read("child")));
}

#[test]
fn repeating_a_failed_add_finishes_it_and_a_plan_that_it_outdates_is_named() {
    let home = Home::new();
    let spec = one_role("configure: test ! -e $HOME/broken || exit 124");
    home.up(&spec);
    home.write("spec.yaml", &spec.replace("a: {", "a: { data: { k: v },"));
    home.ok("environment plan spec.yaml");
    home.write("broken", "");
    assert_has(&home.fails("instance add a"), &["(exit status 124)"]);
    assert_has(&home.ok("environment commit --dry-run"), &["not the stored plan"]);
    fs::remove_file(home.path("broken")).unwrap();
    home.ok("instance add a");
    assert_eq!(home.instances("a").len(), 2);
}

#[test]
fn every_change_survives_kill_9_at_sampled_points() {
    kill_at_every(5);
}

/// Kills each change after every `stride` lines of progress, and checks that it still completes.
fn kill_at_every(stride: usize) {
    let home = Home::new();
    kills::every_change_ends_in_its_target(&home, stride, || {
        let list = |folder| fs::read_dir(folder).into_iter().flatten().map(|it| it.unwrap().path());
        let folders = list(home.path("home")).flat_map(list);
        let names = folders.map(|it| it.file_name().unwrap().to_str().unwrap().to_owned());
        names.filter(|name| !name.starts_with('.')).collect()
    });
    assert!(home.has_only_its_store());
}

#[test]
fn an_instance_that_fails_to_come_up_once_is_planned_around() {
    let home = Home::new();
    home.write("spec.yaml", &one_role("configure: '! mkdir $HOME/tried'"));
    let output = home.command("up spec.yaml --yes").output().unwrap();
    assert_has(
        &String::from_utf8_lossy(&output.stderr),
        &["FAILED", "Planning again from what is there (1 of 2)"],
    );
    succeeded(output);
    assert_eq!(home.instances("a")[0].0["stage"], "deploy");
}

mod extended {
    #[test]
    fn every_change_survives_kill_9_at_closer_points() {
        super::kill_at_every(2);
    }
}
