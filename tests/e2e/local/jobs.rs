//! Tests jobs: by hand, through a server, on a schedule and in a release.

use std::fs;
use std::time::Duration;

use ancor_conductor::config::Config;
use ancor_conductor::source::Library;
use ancor_conductor::state::Context;
use ancor_conductor::supervisor::due_tasks;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::server::{Server, signal};
use crate::support::{Home, assert_has, block_on, eventually, is_alive, succeeded};

/// Each service and the migration append a line to `$HOME/events`. The file `hold` blocks two jobs.
const SPEC: &str = r#"
parameters: { v: { type: string, default: "1" } }
x-app: &app
  version: { param: v }
  data: { v: { param: v } }
  rollout: { watch: 0s }
  imports: { db: sql }
  implementations:
    it:
      env: { V: "{{v}}" }
      run: echo "start $V" >>$HOME/events; touch started; exec sleep 900
      ready: test -e started
      timeouts: { stop: 200ms }
roles:
  db:
    exports: { sql: { type: single_port, protocol: udp, secrets: [password] } }
    implementations: { it: { run: exec sleep 900, ready: "true" } }
  web: { <<: *app, min: 2 }
  worker: *app
  other: { implementations: { it: { run: exec sleep 900 } } }
jobs:
  migrate:
    role: web
    before: [web, worker]
    run: |
      echo "migrate $V" >>$HOME/events
      while [ -e $HOME/hold ]; do sleep 0.05; done
      test ! -e $HOME/fail && echo "migrated $V" >>$HOME/events
  print: { role: web, run: 'printf "<%s>"' }
  exit: { role: web, run: 'echo out; echo err >&2; exit "$1"' }
  own: { role: web, run: cat $ANCOR_DATA }
  foreign: { role: other, run: cat $ANCOR_DATA }
  stubborn: { role: web, run: 'trap "" TERM; sleep 900', timeout: 1s }
  wait:
    role: web
    run: 'trap "exit 0" TERM; sleep 900 & echo $! >$HOME/child; echo first; while [ -e $HOME/hold ]; do sleep 0.05; done; echo last'
  nightly: { role: worker, run: echo ran >>nightly, cron: "0 3 * * *" }"#;

fn deployed() -> Home {
    let home = Home::new();
    home.up(SPEC);
    home
}

fn runs(home: &Home, job: &str, field: &str) -> Value {
    let listed = home.json(&format!("job list {job}"));
    listed.as_array().unwrap().iter().map(|it| it[field].clone()).collect()
}

/// Waits until a run of `wait` is blocked.
fn hold<T>(home: &Home, begin: impl FnOnce() -> T) -> T {
    home.write("hold", "");
    home.write("child", "");
    let begun = begin();
    eventually(|| !home.read("child").is_empty());
    begun
}

fn release(home: &Home) {
    fs::remove_file(home.path("hold")).unwrap();
}

#[test]
fn a_run_gets_its_arguments_as_text_and_reports_its_output_and_status() {
    let home = deployed();
    let server = Server::start(&home, "--no-supervisor");
    let remote = |line: &str| server.api.command(&home, line);
    let commands: [&dyn Fn(&str) -> std::process::Command; 2] = [&|it| home.command(it), &remote];
    for command in commands {
        let arguments = ["a b", "$(touch $HOME/injected)", "it's \"é\"\n", "", "--json", "*"];
        let printed = succeeded(command("job run print --").args(arguments).output().unwrap());
        assert_eq!(printed.trim_end(), String::from_iter(arguments.map(|it| format!("<{it}>"))));
        let failed = command("job run exit -- 7").output().unwrap();
        assert_eq!((failed.status.code(), &failed.stdout[..]), (Some(7), &b"out\nerr\n"[..]));
        assert_eq!(succeeded(command("job logs exit").output().unwrap()), "out\nerr\n");
    }
    assert!(!home.path("injected").exists());
    assert_eq!(runs(&home, "exit", "status"), json!([7, 7]));
    assert_eq!(home.command("job run stubborn").output().unwrap().status.code(), Some(124));
    assert_eq!(runs(&home, "stubborn", "state"), json!(["timed_out"]));
    assert_has(&home.fails("job run prnit"), &["prnit", "print"]);
    assert_has(
        &server.api.call("GET /metrics").text,
        &["ancor_job_failed{", "\"exit\"} 1", "\"print\"} 0"],
    );

    // Only a job whose role imports the database has its password, and no log shows it.
    assert_has(&home.ok("job run own"), &[r#""password": "[secret]""#]);
    assert_has(&home.ok("job logs own"), &[r#""password": "[secret]""#]);
    assert!(!home.ok("job run foreign").contains("password"));
    let reader = server.api.granted(&["read"], None);
    assert_has(
        &crate::support::failed(reader.command(&home, "job run print").output().unwrap()),
        &["operate"],
    );

    home.ok("instance replace_all web");
    assert_eq!(home.ok("job logs exit --run 1"), "out\nerr\n");
}

#[test]
fn runs_do_not_overlap_and_outlive_the_process_that_started_them() {
    let home = deployed();
    let mut first = hold(&home, || home.spawn("job run wait"));
    assert_has(&home.fails("job run wait"), &["wait", "running"]);
    home.ok("job run print");
    first.kill().and_then(|()| first.wait()).unwrap();
    assert_has(&home.fails("job run wait"), &["wait", "running"]);
    release(&home);
    assert_eq!(home.ok("job logs wait --follow"), "first\nlast\n");
    eventually(|| runs(&home, "wait", "state") == json!(["succeeded"]));
    eventually(|| !is_alive(home.read("child").trim()));

    let by_command = |_: &_| drop(home.ok("job stop wait"));
    let by_restart = |_: &_| drop(home.ok("role restart web"));
    let stops: [&dyn Fn(&std::process::Child); 3] =
        [&by_command, &|it| signal(it, "INT"), &by_restart];
    for stop in stops {
        let run = hold(&home, || home.spawn("job run wait"));
        stop(&run);
        assert!(!run.wait_with_output().unwrap().status.success());
        eventually(|| !is_alive(home.read("child").trim()));
    }
    assert_eq!(
        runs(&home, "wait", "state"),
        json!(["succeeded", "interrupted", "interrupted", "interrupted"])
    );
}

#[test]
fn a_release_migrates_once_before_either_role_starts_across_a_kill_and_a_failure() {
    let home = deployed();
    let events = |version: u32| {
        let all = home.read("events");
        let own = all.lines().filter_map(|it| it.strip_suffix(&format!(" {version}")));
        Vec::from_iter(own).join(" ")
    };
    const ONCE: &str = "migrate migrated start start start";
    assert_eq!(events(1), ONCE);

    // The job ends either while no conductor runs, or after the next one has found it running.
    for (version, ends_unobserved) in [(2, true), (3, false)] {
        home.write("hold", "");
        let mut up = home.spawn(&format!("up spec.yaml --yes --set v={version}"));
        eventually(|| events(version) == "migrate");
        up.kill().and_then(|()| up.wait()).unwrap();
        if ends_unobserved {
            release(&home);
            eventually(|| events(version) == "migrate migrated");
            home.ok("environment commit");
        } else {
            let mut commit = home.command("environment commit");
            let mut commit =
                commit.stderr(fs::File::create(home.path("progress")).unwrap()).spawn().unwrap();
            eventually(|| {
                home.read("progress")
                    .lines()
                    .any(|it| it.starts_with("started") && it.contains("job"))
            });
            release(&home);
            assert!(commit.wait().unwrap().success(), "{}", home.read("progress"));
        }
        assert_eq!(events(version), ONCE);
    }

    home.write("fail", "");
    let workers = home.instances("worker");
    assert_has(&home.fails("up spec.yaml --yes --set v=4"), &["migrate", "status 1"]);
    assert_eq!(events(4), "migrate");
    succeeded(home.exec(&workers[0], "test -e started"));
    fs::remove_file(home.path("fail")).unwrap();
    home.ok("environment commit");
    assert_eq!(events(4), format!("migrate {ONCE}"));
    assert_eq!(runs(&home, "migrate", "status"), json!([0, 0, 0, 1, 0]));

    home.ok("role scale web 3");
    home.ok("environment rollback");
    assert_eq!(runs(&home, "migrate", "number"), json!([1, 2, 3, 4, 5]));

    // The job's last run has succeeded for this version, but for another role.
    home.write("spec.yaml", &SPEC.replace("role: web\n    before", "role: worker\n    before"));
    home.ok("up spec.yaml --yes --set v=4");
    assert_eq!(runs(&home, "migrate", "number"), json!([1, 2, 3, 4, 5, 6]));
}

#[test]
fn a_role_that_is_removed_and_deployed_again_migrates_again() {
    let home = Home::new();
    let role = "{ version: 7, implementations: { it: { run: exec sleep 900 } } }";
    let job = "{ role: web, run: echo migrated >>$HOME/events, before: [web] }";
    let spec = format!("{{ roles: {{ web: {role}, other: {role} }}, jobs: {{ migrate: {job} }} }}");
    for spec in [&spec, &format!("roles: {{ other: {role} }}"), &spec] {
        home.up(spec);
    }
    assert_eq!(home.read("events"), "migrated\nmigrated\n");
}

#[test]
fn two_schedulers_make_up_for_missed_nights_with_one_run() {
    let home = deployed();
    let folder = home.path("home");
    let open = || {
        Context::open(
            &folder,
            Config::find(&folder, None).unwrap(),
            Library::default(),
            Default::default(),
        )
    };
    let day = |nth: u64| {
        "2030-01-01T12:00:00Z".parse::<Timestamp>().unwrap() + Duration::from_hours(24 * nth)
    };
    let serve = |now| {
        block_on(async {
            let (one, other) = (open().await.unwrap(), open().await.unwrap());
            // Both find the job due before either has started it.
            let [first, second] = [&one, &other].map(|it| due_tasks(it, "production", now));
            let (first, second) = (first.await.unwrap(), second.await.unwrap());
            for (context, task) in [(&one, first), (&other, second)] {
                for task in task {
                    task.run(context, "production", now).await.unwrap();
                }
            }
        });
        succeeded(home.exec(&home.instances("worker")[0], "touch nightly; cat nightly"))
            .lines()
            .count()
    };
    assert_eq!([0, 0, 1, 1, 9, 9].map(|nth| serve(day(nth))), [0, 0, 1, 1, 2, 2]);
    assert_eq!(runs(&home, "nightly", "trigger"), json!(["schedule", "schedule"]));
}
