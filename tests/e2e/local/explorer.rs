//! Tests `debug explore`, both simulated and live.

use std::fs;

use serde_json::{Value, json};

use crate::support::server::signal;
use crate::support::{CHECKOUT, Home, assert_has, eventually, is_alive};

/// Runs a command that must exit with 3, which means that it found a problem. Returns its JSON.
#[track_caller]
fn finding(home: &Home, line: &str) -> Value {
    let output = home.command(&format!("--json {line}")).output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn scratch_homes(home: &Home) -> usize {
    let entries = fs::read_dir(home.path("home/scratch")).into_iter().flatten();
    entries.filter(|it| it.as_ref().unwrap().path().is_dir()).count()
}

#[test]
fn the_planted_race_is_found_reproduced_and_gone_after_the_fix() {
    find_and_fix_the_race(1);
}

fn find_and_fix_the_race(replays: usize) {
    let home = Home::new();
    home.ok("init race .");
    assert_eq!(home.json("debug explore race.yaml")["is_exhaustive"], true);
    let found = finding(&home, "debug explore race.yaml --live");
    let first = &found["findings"][0];
    assert_has(first["summary"].as_str().unwrap(), &["ready app/1 fails"]);
    assert_has(first["output"].as_str().unwrap(), &["ConnectionRefusedError"]);
    assert!(!first["steps"].to_string().contains("start settings/1"), "{first}");
    assert_eq!(found["trace"], "race.trace.json");

    for _ in 0..replays {
        let replayed = finding(&home, "debug replay race.trace.json");
        assert_eq!(replayed["is_reproduced"], true, "{replayed}");
    }

    let weak = "settings: { channels: [http], weak: true }";
    home.write("race.yaml", &home.read("race.yaml").replace(weak, "settings: http"));
    let clean = home.json("debug explore race.yaml --live");
    assert_eq!((&clean["findings"], &clean["is_exhaustive"]), (&json!([]), &json!(true)));
    assert_eq!(home.json("debug replay race.trace.json --spec race.yaml")["is_reproduced"], false);
    assert_eq!(scratch_homes(&home), 0);
}

#[test]
fn a_live_fault_finds_a_hook_that_cannot_run_twice() {
    let home = Home::new();
    let spec = "roles: { a: { repair: never, implementations: { it: { configure: 'true' } } } }";
    home.write("spec.yaml", spec);
    let clean = home.json("debug explore spec.yaml --live --faults 1");
    assert_eq!(clean["is_exhaustive"], true, "{clean}");

    // The hook creates something that outlives the instance, so replacing the instance does not
    // help.
    home.write("spec.yaml", &spec.replace("'true'", "'mkdir ../../../made'"));
    let found = finding(&home, "debug explore spec.yaml --live --faults 1");
    assert_has(&found["findings"].to_string(), &["do not converge", "the conductor crashes"]);
}

#[test]
fn the_shop_is_explored_exhaustively_with_one_fault() {
    let home = Home::new();
    let shop = fs::read_to_string(format!("{CHECKOUT}/arml-examples/ecommerce.yaml")).unwrap();
    home.write("shop.yaml", &shop);
    home.write("wider.yaml", &shop.replace("    min: 3\n", "    min: 5\n"));
    home.write("newer.yaml", &shop.replace("    min: 3\n", "    min: 3\n    version: 2\n"));
    for to in ["", "--to wider.yaml", "--to newer.yaml"] {
        let found = home.json(&format!("debug explore shop.yaml {to}"));
        assert_eq!((&found["is_exhaustive"], &found["faults"]), (&json!(true), &json!(1)));
        assert!(found["runs"].as_u64().unwrap() > 3 * found["steps"].as_u64().unwrap());
        assert_has(&found["outages"].to_string(), &["an instance of `db_master` dies"]);
    }
    assert!(!home.path("home").exists());
}

const SLOW: &str = "
x-it: &it
  run: echo $$ >>$HOME/pids; exec sleep 600
  ready: grep -qx $ANCOR_PID $HOME/pids && { test ! -e $HOME/hold || ! echo >>$HOME/held; }
roles: { a: { min: 2, implementations: { it: *it } } }";

#[test]
fn exploring_leaves_the_real_environment_alone_and_cleans_up_however_it_ends() {
    let home = Home::new();
    home.up(SLOW);
    let (state, real) = (home.ok("state export"), home.read("pids"));
    let scratch = || Vec::from_iter(home.read("pids").lines().skip(2).map(String::from));
    let held = || {
        let before = scratch().len();
        home.write("hold", "");
        home.write("held", "");
        let child = home.spawn("debug explore spec.yaml --live");
        eventually(|| !home.read("held").is_empty() && scratch().len() == before + 2);
        child
    };

    for name in ["INT", "TERM"] {
        let child = held();
        signal(&child, name);
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert_has(&String::from_utf8_lossy(&output.stdout), &["NOT everything", "interrupted"]);
        assert!(scratch_homes(&home) == 0 && !scratch().iter().any(|it| is_alive(it)));
    }

    let mut child = held();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(scratch_homes(&home) == 1 && scratch().iter().any(|it| is_alive(it)));
    fs::remove_file(home.path("hold")).unwrap();
    home.ok("debug explore spec.yaml --live --faults 1 --runs 6");
    assert!(scratch_homes(&home) == 0 && !scratch().iter().any(|it| is_alive(it)));

    assert!(real.lines().all(is_alive));
    assert_eq!(home.ok("state export"), state);
}

#[test]
fn no_scratch_instance_is_given_real_hosts_unasked() {
    let home = Home::new();
    home.write(
        "spec.yaml",
        "roles:
  mail:
    external: { members: [{ certname: mx.example.org, address: 127.0.0.9 }] }
    exports: { smtp: { type: single_port, protocol: tcp, number: 25 } }
  app: { imports: { mail: smtp }, implementations: { it: { configure: 'true' } } }",
    );
    assert_has(&home.fails("debug explore spec.yaml --live"), &["--allow-external"]);
    home.ok("debug explore spec.yaml --live --allow-external");
    home.ok("debug explore spec.yaml");
}

mod extended {
    #[test]
    fn the_planted_race_is_reproduced_every_time() {
        super::find_and_fix_the_race(10);
    }
}
