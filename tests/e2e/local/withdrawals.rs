//! Tests withdrawing a dead member from importers that have no `reload` hook, during other changes
//! and under real load.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use super::quick_start::CLIENTS;
use crate::support::load::during;
use crate::support::supervised::{self, decisions, kill};
use crate::support::{Home, Instance, eventually, succeeded};

/// Extra roles for the quick start. Its app servers import `cache` but never send requests to it.
/// `job` is unrelated to the other roles.
const MORE_ROLES: &str = r#"
  cache:
    min: 2
    exports: { x: { type: single_port, protocol: udp } }
    implementations: { it: { run: exec sleep 3600, ready: "true" } }
  job:
    implementations:
      it:
        configure: while [ -e $HOME/hold ]; do touch $HOME/held; sleep 0.05; done; test ! -e $HOME/fail
        timeouts: { configure: 1h }
"#;

fn list(home: &Home, importer: &Instance, role: &str) -> BTreeSet<String> {
    let data = succeeded(home.exec(importer, "cat $ANCOR_DATA"));
    let data: Value = serde_json::from_str(&data).unwrap();
    data["imports"][role].as_object().unwrap().keys().cloned().collect()
}

/// Returns once every app server lists exactly these caches, and the balancer lists every app
/// server.
fn await_caches(home: &Home, caches: &[Instance]) {
    let (apps, balancer) = (home.instances("app"), home.instances("balancer").remove(0));
    let caches: BTreeSet<_> = caches.iter().map(|it| it.name().to_owned()).collect();
    eventually(|| {
        apps.iter().all(|app| list(home, app, "cache") == caches)
            && list(home, &balancer, "app").len() == apps.len()
    });
}

#[test]
fn importers_restart_without_a_failed_request_while_a_change_is_unfinished_slow_or_paused() {
    let home = Home::new();
    home.ok("init .");
    let spec = home
        .read("quickstart.yaml")
        .replace("[balancer, app, store]", "[balancer, app, store, cache, job]")
        .replace("store: notes\n", "store: notes\n      cache: x\n");
    home.write("quickstart.yaml", &(spec + MORE_ROLES));
    home.ok("up quickstart.yaml --yes");
    let _server = supervised::start(&home, "interval: 500ms");
    let lose_a_cache = || {
        let caches = home.instances("cache");
        kill(&home, &caches[0]);
        await_caches(&home, &caches[1..]);
    };
    let await_repair = |nth: usize| {
        let is_repair = |it: &&String| it.starts_with("repaired cache");
        eventually(|| decisions(&home).iter().filter(is_repair).count() == nth);
        await_caches(&home, &home.instances("cache"));
    };

    let failures = during(&home.endpoint(), CLIENTS, || {
        home.write("fail", "");
        home.fails("instance add job");
        lose_a_cache();
        fs::remove_file(home.path("fail")).unwrap();
        home.ok("environment commit");
        await_repair(1);

        home.write("hold", "");
        let adding = home.spawn("instance add job");
        eventually(|| home.path("held").exists());
        lose_a_cache();
        fs::remove_file(home.path("hold")).unwrap();
        succeeded(adding.wait_with_output().unwrap());
        await_repair(2);

        let spec = home.read("quickstart.yaml").replace("  job:\n", "  job:\n    min: 4\n");
        home.write("quickstart.yaml", &spec);
        home.ok("plan quickstart.yaml");
        let mut command = home.command("debug step");
        command.stdin(Stdio::piped()).stdout(fs::File::create(home.path("screen")).unwrap());
        let mut debugger = command.spawn().unwrap();
        eventually(|| !home.read("screen").is_empty() && home.instances("job").len() == 4);
        lose_a_cache();
        debugger.stdin.take().unwrap().write_all("continue\n".repeat(3).as_bytes()).unwrap();
        assert!(debugger.wait().unwrap().success(), "{}", home.read("screen"));
        await_repair(3);
    });
    assert_eq!(failures, [""; 0]);
    assert!(home.instances("job").iter().all(|it| it.0["stage"] == "deploy"));
}
