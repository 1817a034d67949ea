//! Tests the supervisor in `ancor serve`, with real processes and under real load.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use serde_json::{Value, json};

use super::failover;
use super::quick_start::{self, CLIENTS};
use crate::support::load::{Connection, during, get};
use crate::support::server::Server;
use crate::support::supervised::{
    self, await_decision, between_rounds, checks_until_withdrawn, decisions, guestbook, kill,
};
use crate::support::{ANCOR, Home, Instance, assert_has, eventually, is_alive, rig, succeeded};

const QUICKLY: &str = "interval: 500ms, drift: 1s";

/// The app servers that answer through the balancer.
fn serving(home: &Home) -> BTreeSet<String> {
    let address = home.endpoint();
    let server = |page: String| {
        page.split("served by ").nth(1).unwrap().split('.').next().unwrap().to_owned()
    };
    (0..12).map(|_| server(get(&address, "/").unwrap())).collect()
}

fn names(home: &Home, role: &str) -> BTreeSet<String> {
    home.instances(role).iter().map(|it| it.name().into()).collect()
}

#[test]
fn a_killed_app_is_withdrawn_at_its_first_check_and_a_lost_one_is_replaced() {
    const WITHDRAWN_ONE: &str = r#"ancor_decisions_total{kind="withdraw"} 1"#;
    let home = quick_start::deployed();
    let server = supervised::start(&home, QUICKLY);
    let apps = home.instances("app");
    assert_eq!(apps[0].0["health"], "healthy");
    let server = between_rounds(&home, server, || kill(&home, &apps[0]));
    await_decision(&home, "repaired", apps[0].name());
    assert_has(&server.api.call("GET /metrics").text, &[WITHDRAWN_ONE]);
    assert_eq!(checks_until_withdrawn(&home, "app"), 1);
    assert_eq!(
        decisions(&home)[1..],
        ["failed", "withdraw", "restart", "repaired"].map(|it| format!("{it} {}", apps[0].name()))
    );
    assert_eq!(serving(&home), names(&home, "app"));
    let spans = home.json(&format!("instance checks {}", apps[0].name()));
    assert_eq!(
        spans.as_array().unwrap().iter().map(|it| &it["verdict"]).collect::<Vec<_>>(),
        ["healthy", "exited", "healthy"]
    );

    let service = succeeded(home.exec(&apps[1], "echo $ANCOR_PID"));
    let folder = succeeded(home.exec(&apps[1], "dirname $ANCOR_DATA"));
    let lose_folder = || eventually(|| fs::remove_dir_all(folder.trim()).is_ok());
    let server = between_rounds(&home, server, lose_folder);
    eventually(|| decisions(&home).iter().filter(|it| it.starts_with("repaired")).count() == 2);
    assert!(!is_alive(&service) && !names(&home, "app").contains(apps[1].name()));
    assert_eq!((serving(&home).len(), serving(&home)), (3, names(&home, "app")));

    assert_has(&home.ok("environment history"), &["repair", "the `run` command has exited"]);
    assert_has(
        &server.api.call("GET /metrics").text,
        &[WITHDRAWN_ONE, r#"role="app",health="healthy"} 3"#],
    );
    let remote = |line: &str| succeeded(server.api.command(&home, line).output().unwrap());
    for line in ["environment decisions", &format!("instance checks {}", apps[0].name())] {
        assert_eq!(remote(line), home.ok(line));
    }
    assert_has(&(remote("status") + &remote("role metrics app")), &["healthy", "cpu=", "memory="]);
}

#[test]
fn a_master_that_does_not_restart_is_fenced_and_the_replica_that_is_furthest_ahead_takes_over() {
    let (home, master, replicas) = failover::deployed();
    succeeded(home.exec(&replicas[1], "echo 7 >position"));
    // One of the master's processes survives, and must be stopped before another instance may
    // accept writes.
    let straggler = succeeded(home.exec(&master, "setsid sleep 600 >/dev/null 2>&1 & echo $!"));
    succeeded(home.exec(&master, "touch doomed"));
    let _server = supervised::start(&home, QUICKLY);
    kill(&home, &master);
    await_decision(&home, "repaired", replicas[1].name());
    let remedies = ["restart", "fail_over"].map(|it| format!("{it} {}", master.name()));
    assert!(decisions(&home).into_iter().filter(|it| remedies.contains(it)).eq(remedies.clone()));
    assert!(
        home.read("hooks").ends_with(&format!("promote {}\n", replicas[1].name()))
            && !is_alive(&straggler)
    );
    assert_eq!(
        (names(&home, "master"), names(&home, "replica").len()),
        ([replicas[1].name().into()].into(), 2)
    );
    home.ok("status");
}

#[test]
fn a_killed_master_is_restarted_and_no_failover_loses_its_writes() {
    let (home, master, replicas) = failover::deployed();
    let _server = supervised::start(&home, QUICKLY);
    let repairs = || decisions(&home).iter().filter(|it| it.starts_with("repaired")).count();
    succeeded(home.exec(&master, "echo 100 >position"));
    kill(&home, &master);
    eventually(|| repairs() == 1);
    assert!(decisions(&home).contains(&format!("restart {}", master.name())));

    // The most up-to-date replica dies together with the master.
    home.ok("environment pause");
    succeeded(home.exec(&master, "echo broken >position"));
    [&master, &replicas[0]].into_iter().for_each(|it| kill(&home, it));
    home.ok("environment repair");

    // The master does not restart, but still reports a position ahead of every replica.
    succeeded(home.exec(&master, "echo 100 >position; touch doomed"));
    kill(&home, &master);
    assert_has(&home.fails("environment repair"), &["it is at 0, and its failed master at 100"]);
    succeeded(home.exec(&master, "rm doomed"));
    home.ok("environment repair");
    assert_eq!(
        (home.read("hooks"), names(&home, "master")),
        (String::new(), [master.name().into()].into())
    );
}

#[test]
fn cut_off_from_its_instances_it_destroys_nothing_and_then_repairs_one_true_failure() {
    let mut home = Home::new();
    guestbook(&home, &["min: 4"], "");
    let (apps, path) = (home.instances("app"), std::env::var("PATH").unwrap());
    // ancor runs every command on an instance through `prlimit`. This wrapper makes the instances
    // unreachable while the file `cut` exists.
    home.write(
        "bin/prlimit",
        &format!(
            "#!/bin/sh\n[ ! -e {} ] || exit 255\nPATH='{path}' exec prlimit \"$@\"",
            home.path("cut").display()
        ),
    );
    fs::set_permissions(home.path("bin/prlimit"), fs::Permissions::from_mode(0o755)).unwrap();
    home.set("PATH", &format!("{}:{path}", home.path("bin").display()));
    let _server = supervised::start(&home, QUICKLY);

    let failures = during(&home.endpoint(), CLIENTS, || {
        home.write("cut", "");
        await_decision(&home, "brake", "production");
        let rounds = || home.json("role metrics app").as_array().unwrap().len();
        let braked = rounds();
        eventually(|| rounds() > braked + 12);
        assert_has(&home.ok("environment show"), &["braked, since", "of 6 instances look down"]);
        assert_eq!(home.command("status").output().unwrap().status.code(), Some(3));
        fs::remove_file(home.path("cut")).unwrap();
        await_decision(&home, "release", "production");
    });
    assert_eq!(
        (failures, names(&home, "app"), decisions(&home).len()),
        (vec![], apps.iter().map(|it| it.name().into()).collect(), 3)
    );
    kill(&home, &apps[2]);
    await_decision(&home, "repaired", apps[2].name());
    assert_eq!(serving(&home).len(), 4);
}

#[test]
fn load_grows_a_role_and_its_end_shrinks_it_with_no_failed_request() {
    let home = Home::new();
    // The service has one thread, plus one for each request in flight.
    let hook = r#"metrics: 'echo "{\"threads\": $(($(ls /proc/$ANCOR_PID/task | wc -l) - 1))}"'"#;
    let scale = "scale: { metric: threads, target: 4, cooldown: 1s, down_after: 2s }";
    guestbook(&home, &["min: 1", "max: 4", scale], hook);
    let _server = supervised::start(&home, QUICKLY);
    let await_count = |count: usize| {
        eventually(|| {
            let shown = home.json("environment show");
            shown["state"] == "deployed" && shown["instances"] == count + 2
        })
    };
    let (address, first) = (home.endpoint(), home.instances("app")[0].address("http"));
    let light = during(&address, &CLIENTS[..1], || {
        // Keep twice the target load of four instances in flight until the test ends the requests.
        let held = [(); 32].map(|()| {
            let mut connection = Connection::open(&first).unwrap();
            (connection.begin("POST", "/", "note=held").unwrap(), connection)
        });
        assert_eq!(during(&address, CLIENTS, || await_count(4)), [""; 0]);
        for (rest, mut connection) in held {
            assert_has(&connection.finish(rest).unwrap(), &["held"]);
        }
        await_count(1);
    });
    assert_eq!(light, [""; 0]);
    println!("{}", home.ok("environment decisions"));
}

#[test]
fn rotating_every_app_under_load_fails_no_request_and_leaks_no_process() {
    rotate(1);
}

fn rotate(times: usize) {
    let home = Home::new();
    let gone = supervised::rotate(&home, times, CLIENTS);
    assert!(gone.iter().all(|it| get(&it.address("http"), "/").is_err()));
    let folders = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|it| fs::read_link(it.path().join("cwd")).ok());
    let folders: BTreeSet<_> =
        folders.filter(|it| it.starts_with(home.path("home")) && it.ends_with("work")).collect();
    assert_eq!(folders.len(), 5, "{folders:?}");
    assert_eq!(serving(&home), names(&home, "app"));
}

#[test]
fn on_demand_it_repairs_with_no_server_and_through_one() {
    let home = Home::new();
    home.up(rig::SPEC);
    let backs = home.instances("back");
    kill(&home, &backs[0]);
    let status = home.command("--json status").output().unwrap();
    let rows: Value = serde_json::from_slice(&status.stdout).unwrap();
    assert_eq!(
        (status.status.code(), &rows[0]["health"], &rows[1]["health"]),
        (Some(3), &json!("failed"), &json!("healthy"))
    );
    assert_has(
        &home.ok("environment repair --dry-run"),
        &[&format!("withdraw {}", backs[0].name())],
    );
    assert_eq!(home.json("environment show")["revision"], 1);
    home.ok("environment repair");
    rig::assert_converged(&home);

    let server = Server::start(&home, "--no-supervisor");
    kill(&home, &backs[1]);
    kill(&home, &home.instances("front")[0]);
    succeeded(server.api.command(&home, "environment repair").output().unwrap());
    assert_eq!(rig::assert_converged(&home), backs.iter().map(|it| it.name().into()).collect());
    assert_has(&home.ok("environment show"), &["Supervisor   none"]);
    assert_has(&home.fails("environment extend 1h"), &["does not expire"]);
}

#[test]
fn a_second_server_supervises_once_the_first_has_died_and_restores_a_public_address() {
    let home = quick_start::deployed();
    let first = supervised::start(&home, QUICKLY);
    let second = Server::start(&home, "");
    assert!(!second.log().contains("is the supervisor"));
    drop(first);

    let address = home.endpoint();
    succeeded(home.program("sh").args(["-c", "kill -9 $0", &home.relay()]).output().unwrap());
    await_decision(&home, "repaired", "production");
    assert_has(&get(&address, "/").unwrap(), &["Guestbook"]);
    assert_has(&second.log(), &["is the supervisor", "restore balancer-"]);
}

/// Returns the members of `back` that a `front` instance of the rig lists in its data.
fn listed(home: &Home, front: &Instance) -> BTreeSet<String> {
    let data = succeeded(home.exec(front, "cat $ANCOR_DATA"));
    rig::members(&serde_json::from_str(&data).unwrap())
}

/// Deploys three `back` instances, each of which fails its check while a file with its name exists.
/// The first is made to fail, so that the server is stuck repairing it. Returns the home, the
/// server and the `back` instances.
fn in_an_endless_repair() -> (Home, Server, Vec<Instance>) {
    let home = Home::new();
    let ready = "  ready: test ! -e $HOME/$ANCOR_INSTANCE || exit; ";
    let spec = rig::SPEC.replace("min: 2", "min: 3").replace("  ready: ", ready);
    home.up(&spec.replace("x-it: &it\n", "x-it: &it\n  timeouts: { ready: 1h }\n"));
    let (server, backs) = (supervised::start(&home, QUICKLY), home.instances("back"));
    home.write(backs[0].name(), "");
    await_decision(&home, "reconfigure", backs[0].name());
    eventually(|| home.json("environment show")["locked"] == true);
    (home, server, backs)
}

#[test]
fn a_dead_member_is_withdrawn_while_a_slow_repair_runs() {
    let (home, _server, backs) = in_an_endless_repair();
    let front = home.instances("front").remove(0);
    kill(&home, &backs[1]);
    eventually(|| listed(&home, &front) == [backs[2].name().into()].into());
    assert!(!decisions(&home).iter().any(|it| it.starts_with("repaired")));
}

#[test]
fn a_users_change_takes_the_place_of_a_repair_that_is_under_way() {
    let (home, _server, backs) = in_an_endless_repair();
    assert_has(&home.fails("plan spec.yaml"), &["is being changed by"]);
    home.ok(&format!("instance replace {}", backs[0].name()));
    let now = rig::assert_converged(&home);
    assert!(now.len() == 3 && !now.contains(backs[0].name()));
}

#[test]
fn a_question_that_nobody_answers_holds_up_no_withdrawal() {
    let home = Home::new();
    home.up(rig::SPEC);
    let (_server, dead) = (supervised::start(&home, QUICKLY), home.instances("back").remove(0));
    let on_a_terminal =
        "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
    let mut command = home.program("python3");
    command.args(["-c", on_a_terminal, ANCOR, "down"]).stdin(Stdio::piped());
    let mut asking =
        command.stdout(fs::File::create(home.path("screen")).unwrap()).spawn().unwrap();
    let _keyboard = asking.stdin.take();
    eventually(|| home.read("screen").contains("[y/N]"));
    kill(&home, &dead);
    await_decision(&home, "repaired", dead.name());
    assert_eq!(asking.wait().unwrap().code(), Some(1));
    assert_has(&home.read("screen"), &[dead.name(), "has failed since this was planned"]);
}

#[test]
fn a_stored_plan_withdraws_a_member_that_dies_meanwhile_and_leaves_its_repair_to_the_supervisor() {
    let home = Home::new();
    home.up(rig::SPEC);
    home.write("spec.yaml", &format!("{}  job: {{ implementations: {{ it: *it }} }}", rig::SPEC));
    home.ok("plan spec.yaml");
    let (_server, dead) = (supervised::start(&home, QUICKLY), home.instances("back").remove(0));
    let (front, commit) =
        (home.instances("front").remove(0), rig::hold(&home, || home.spawn("commit")));
    kill(&home, &dead);
    eventually(|| !listed(&home, &front).contains(dead.name()));
    rig::release(&home);
    let output = commit.wait_with_output().unwrap();
    let progress = String::from_utf8_lossy(&output.stderr).into_owned();
    succeeded(output);
    assert!(
        !progress.lines().any(|it| it.starts_with("started") && it.contains(dead.name())),
        "{progress}"
    );
    await_decision(&home, "repaired", dead.name());
}

#[test]
fn mistakes_in_its_settings_are_named() {
    let home = Home::new();
    let cases = [
        ("supervisor: { intervall: 1s }", "interval"),
        ("supervisor: { interval: 0s }", "interval"),
        ("supervisor: { brake: { over: 0.2 } }", "such as 20%"),
        ("notify: [{ events: [failed] }]", "goes nowhere"),
        ("notify: [{ webhook: chat.example.org }]", "https://"),
        ("notify: [{ webhook: 'http://a', events: [faild] }]", "`failed`"),
        ("notify: [{ webhook: 'http://a', smtp: 'b:25' }]", "other kind"),
        ("notify: [{ email: ops, from: a@b, smtp: 'b:25' }]", "not an e-mail address"),
        ("notify: [{ email: a@b, from: a@b, smtp: b }]", "host and a port"),
        (
            "notify: [{ email: a@b, from: a@b, smtp: 'b:25', tls: none, user: a, password_file: p }]",
            "password would cross",
        ),
    ];
    for (text, expected) in cases {
        home.write("wrong.yaml", text);
        assert_has(&home.fails("--config wrong.yaml environment list"), &[expected]);
    }
}

mod extended {
    #[test]
    fn rotating_every_app_five_times_under_load_fails_no_request_and_leaks_no_process() {
        super::rotate(5);
    }
}
