//! A shared scenario that kills a database master's process while clients are writing.

use std::collections::BTreeSet;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::support::services::{pid, status};
use crate::support::supervised::{self, await_decision, decisions};
use crate::support::{Home, eventually, succeeded};

/// Kills the master's processes whose names match `processes`. The master must be restarted, by
/// its agent if it has `run` and otherwise by the supervisor, and must not be failed over.
/// `write` returns the id of a row that the application has
/// acknowledged. Returns the ids written before, during and after the crash.
pub fn writes_across_a_crash(
    home: &Home,
    (role, processes): (&str, &str),
    write: impl Fn() -> io::Result<String> + Sync,
) -> BTreeSet<String> {
    let master = home.instances(role).remove(0);
    let has_run = !pid(home, &master).is_empty();
    let mut server = supervised::start(home, "interval: 3s");
    let earlier = decisions(home).len();
    let (acknowledged, is_over) = (Mutex::new(Vec::new()), AtomicBool::new(false));
    let await_more = || {
        let before = acknowledged.lock().unwrap().len();
        eventually(|| acknowledged.lock().unwrap().len() >= before + 10);
    };
    thread::scope(|scope| {
        let crashing = scope.spawn(|| {
            await_more();
            // Use `pkill`, because `kill` would fail if a client's process ended just before the
            // signal.
            succeeded(home.exec(&master, &format!("pkill -9 -x '{processes}'")));
            match has_run {
                true => eventually(|| status(home, &master)["restarts"] == 1),
                false => await_decision(home, "repaired", master.name()),
            }
            await_more();
        });
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    let id = write();
                    thread::sleep(Duration::from_millis(if id.is_ok() { 50 } else { 500 }));
                    acknowledged.lock().unwrap().extend(id);
                }
            });
        }
        let crashed = crashing.join();
        is_over.store(true, SeqCst);
        assert!(crashed.is_ok());
    });
    eventually(|| home.command("status").output().unwrap().status.success());
    eventually(|| home.json("environment show")["state"] == "deployed");
    server.signal("TERM");
    assert!(server.has_ended_well());

    let decided = decisions(home).split_off(earlier);
    assert!(has_run || decided.contains(&format!("restart {}", master.name())), "{decided:?}");
    assert_eq!(home.instances(role)[0].name(), master.name(), "{decided:?}");
    let acknowledged = acknowledged.into_inner().unwrap();
    println!("{} writes were acknowledged across {decided:?}", acknowledged.len());
    let ids = BTreeSet::from_iter(acknowledged.iter().cloned());
    assert_eq!(ids.len(), acknowledged.len(), "a write has been lost, and its id given again");
    ids
}
