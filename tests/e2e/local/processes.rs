//! Tests that a service starts clean and ends whole, and that all its output reaches the log.

use crate::support::{ANCOR, Home, Instance, assert_has, eventually, is_alive, succeeded};

fn deploy(home: &Home, implementation: &str) -> Instance {
    home.up(&format!("roles: {{ a: {{ implementations: {{ it: {{ {implementation} }} }} }} }}"));
    home.instances("a").remove(0)
}

fn log(home: &Home, instance: &Instance, options: &str) -> String {
    home.ok(&format!("instance logs {} {options}", instance.name()))
}

#[test]
fn no_open_file_and_no_ignored_signal_of_the_caller_is_inherited() {
    let home = Home::new();
    home.write(
        "spec.yaml",
        "roles: { a: { is_public: true, exports: { x: { type: single_port, protocol: udp } },
           implementations: { it: { configure: grep SigIgn /proc/self/status >hook, run: exec sleep 900 } } } }",
    );
    let line = r#"exec 3>low 200>high; flock 3; flock 200; trap '' HUP INT QUIT TERM USR1 TSTP TTOU; exec "$0" up spec.yaml --yes"#;
    succeeded(home.program("bash").args(["-c", line, ANCOR]).output().unwrap());
    for lock in ["low", "high"] {
        succeeded(home.program("flock").args(["-n", lock, "true"]).output().unwrap());
    }
    let look = |line| succeeded(home.exec(&home.instances("a")[0], line));
    assert_eq!(look("ls /proc/$ANCOR_PID/fd"), "0\n1\n2\n");
    // Signals 32 and 33 belong to the C library, and no program can reset them.
    let masks = look("grep -hE 'Sig(Ign|Blk)' hook /proc/$ANCOR_PID/status | cut -f2");
    let masks = masks.lines().map(|it| u64::from_str_radix(it, 16).unwrap() & !(0b11 << 31));
    assert_eq!(Vec::from_iter(masks), [0; 3]);
}

/// Records its pid, and needs longer to end than the site itself would give it.
const SLOW_TO_END: &str = "trap 'sleep 3; touch $HOME/saved-$1; exit' TERM; echo $$ >$HOME/$1; while :; do sleep 0.1; done";

#[test]
fn every_process_gets_the_grace_period_and_none_outlives_a_stop() {
    let home = Home::new();
    home.write("slow", SLOW_TO_END);
    let instance = deploy(
        &home,
        "configure: setsid -f sh $HOME/slow daemon, timeouts: { stop: 15m },
         run: 'setsid -f env -i HOME=$HOME sh $HOME/slow worker; exec sleep 900',
         ready: test -s $HOME/daemon -a -s $HOME/worker",
    );
    let follower = home.spawn(&format!("instance logs -f {}", instance.name()));
    let old = ["daemon", "worker"].map(|it| home.read(it));
    home.ok("role restart a --allow-downtime");
    assert!(!old.iter().any(|it| is_alive(it)));
    assert!(home.path("saved-daemon").exists() && home.path("saved-worker").exists());
    assert!(is_alive(&follower.id().to_string()), "a user's command is not part of the service");
    home.ok("down --yes");
    follower.wait_with_output().unwrap();
}

#[test]
fn a_process_that_ignores_sigterm_is_killed_after_a_crash_and_at_a_stop() {
    let home = Home::new();
    home.write("deaf", "trap '' TERM; echo $$ >$HOME/child; while :; do sleep 0.1; done");
    let instance = deploy(
        &home,
        "run: 'setsid -f sh $HOME/deaf; exec sleep 900', ready: test -s $HOME/child, timeouts: { stop: 200ms }",
    );
    let first = home.read("child");
    succeeded(home.exec(&instance, "kill -9 $ANCOR_PID"));
    eventually(|| ![first.as_str(), ""].contains(&home.read("child").as_str()));
    assert!(!is_alive(&first));
    let second = home.read("child");
    home.ok("role restart a --allow-downtime");
    assert!(!is_alive(&second));
}

#[test]
fn all_output_reaches_the_log_with_its_time() {
    let home = Home::new();
    home.write(
        "daemon",
        "until [ -e go ]; do sleep 0.05; done; echo daemon >&2; echo late >/dev/stdout",
    );
    home.write(
        "service",
        r"echo one; echo two >/dev/stderr; echo; printf '%09000d\n' 3; printf 'no newline'; touch up; exec sleep 900",
    );
    let instance = deploy(
        &home,
        "configure: 'echo before; echo hook >/dev/stderr; sh $HOME/daemon &', run: exec sh $HOME/service,
         ready: test -e up, drain: touch go, terminate: 'false'",
    );
    home.fails("down --yes");
    eventually(|| log(&home, &instance, "").contains("late"));
    let log = log(&home, &instance, "");
    let lines = log.lines().map(|it| it.split_once(' ').unwrap());
    assert!(lines.clone().all(|it| it.0.parse::<jiff::Timestamp>().is_ok()), "{log}");
    let printed: Vec<_> = lines.map(|it| it.1).filter(|it| !it.starts_with("[ancor] ")).collect();
    let long = format!("{:09000}", 3);
    assert_eq!(
        printed,
        ["before", "hook", "one", "two", "", &long, "no newline", "daemon", "late"]
    );
}

#[test]
fn a_log_writer_that_dies_is_replaced_and_no_line_is_lost() {
    let home = Home::new();
    let instance = deploy(
        &home,
        "run: 'until [ -e go ]; do sleep 0.05; done; echo meanwhile; touch said; exec sleep 900'",
    );
    let killed = "kill -9 -$(cut -d' ' -f1 ../logger) $(cut -d' ' -f1 ../keeper); touch go";
    succeeded(home.exec(&instance, killed));
    eventually(|| log(&home, &instance, "").contains("meanwhile"));
    // A program that copies the home would hang on a named pipe.
    assert_eq!(succeeded(home.exec(&instance, "find .. -type p")), "");
}

#[test]
fn a_log_is_rotated_without_any_command_and_loses_no_line_at_the_cut() {
    let home = Home::new();
    let instance = deploy(&home, "run: 'seq -f %0999.0f 40000; echo end; exec sleep 900'");
    eventually(|| log(&home, &instance, "-n 1").ends_with(" end\n"));
    let kept = succeeded(home.exec(&instance, "cat ../log.old ../log"));
    assert!((16 << 20..33 << 20).contains(&kept.len()), "{}", kept.len());
    let numbers: Vec<u32> =
        kept.lines().filter_map(|it| it.split_once(' ')?.1.parse().ok()).collect();
    assert!(numbers.iter().copied().eq(numbers[0]..=40000) && numbers[0] > 1);
}

#[test]
fn the_log_of_a_removed_instance_is_kept_without_its_secrets() {
    let home = Home::new();
    home.write(
        "spec.yaml",
        "parameters: { key: { type: string, secret: true } }
roles: { a: { implementations: { it: { env: { KEY: { param: key } }, ready: test -e up,
  run: 'trap ''echo \"last words $KEY\"; exit'' TERM; touch up; while :; do sleep 900 & wait; done' } } } }",
    );
    home.ok("up spec.yaml --yes --set key=hunter-2291");
    let old = home.instances("a").remove(0);
    home.ok("instance replace_all a");
    assert_has(&log(&home, &old, ""), &["] configure (bootstrap", "last words [secret]\n"]);
    assert_eq!(log(&home, &old, "-n 1 -f").lines().count(), 1);
    assert!(!home.ok("state export").contains("hunter-2291"));
    assert_has(&home.fails("instance logs a-00000000"), &["a-00000000"]);
}
