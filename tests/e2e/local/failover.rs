//! Tests failover with shell hooks, including what happens when one of the hooks fails.

use std::fs;

use crate::support::{Home, Instance, assert_has, succeeded};

/// In this spec, a position is a number in a file. A hook fails while a file with the hook's name
/// exists, and a service does not start while the file `doomed` exists.
const SPEC: &str = r#"
x-db: &db
  exports: { x: { type: single_port, protocol: udp } }
  implementations:
    it:
      configure: '! test -e $HOME/configure-$ANCOR_ROLE'
      run: test ! -e doomed && touch up-$$ && exec sleep 600
      reload: 'true'
      ready: test -e up-$ANCOR_PID
      stateful: true
      demote: '! test -e $HOME/demote && echo "demote $ANCOR_INSTANCE" >>$HOME/hooks'
      position: cat position 2>/dev/null || echo 0
      promote: echo "promote $ANCOR_INSTANCE" >>$HOME/hooks
roles:
  master: { <<: *db, failover: replica, version: 1 }
  replica: { <<: *db, min: 2, imports: { master: x } }"#;

const FAIL_OVER: &str = "instance replace_all master --allow-downtime --retries 0";

pub fn deployed() -> (Home, Instance, Vec<Instance>) {
    let home = Home::new();
    home.up(SPEC);
    let (master, replicas) = (home.instances("master").remove(0), home.instances("replica"));
    (home, master, replicas)
}

fn hooks(old: &Instance, new: &Instance) -> String {
    format!("demote {}\npromote {}\n", old.name(), new.name())
}

#[test]
fn a_replica_that_lags_is_passed_over_before_the_master_is_touched() {
    let (home, master, replicas) = deployed();
    // A lagging replica must catch up within the `promote` timeout, so shorten that timeout.
    home.up(&SPEC.replace("stateful: true", "stateful: true\n      timeouts: { promote: 100ms }"));
    for it in [&master, &replicas[1]] {
        succeeded(home.exec(it, "echo 7 >position"));
    }
    let service = succeeded(home.exec(&replicas[1], "echo $ANCOR_PID"));
    assert_has(&home.fails(FAIL_OVER), &["catch_up", "it is at 0, and its master at 7"]);
    assert_eq!(home.read("hooks"), "");
    home.write("spec.yaml", SPEC);
    home.ok("up spec.yaml --yes --allow-downtime");
    assert_eq!(home.read("hooks"), hooks(&master, &replicas[1]));
    let new = home.instances("master").remove(0);
    assert_eq!(succeeded(home.exec(&new, "echo $ANCOR_PID")), service, "it has not been restarted");
    assert_eq!(home.list("instance").len(), 3);

    // Removal must stop the promoted replica's processes, although they started under its old id.
    home.ok("down --yes");
    assert!(!crate::support::is_alive(&service));
}

#[test]
fn a_master_that_cannot_be_demoted_holds_up_the_promotion_unless_forced() {
    let (home, _, replicas) = deployed();
    home.write("demote", "");
    assert_has(&home.fails(FAIL_OVER), &["demote step", "--force"]);
    home.fails("environment commit");
    assert_eq!(home.read("hooks"), "");
    home.ok("environment commit --force");
    assert_eq!(home.read("hooks"), format!("promote {}\n", replicas[0].name()));
}

#[test]
fn a_new_version_that_fails_after_its_promotion_is_rolled_back_in_place() {
    let (home, master, replicas) = deployed();
    home.write("configure-master", "");
    home.write("spec.yaml", &SPEC.replace("version: 1", "version: 2"));
    home.fails("up spec.yaml --yes --allow-downtime");
    fs::remove_file(home.path("configure-master")).unwrap();
    home.ok("environment rollback");
    let new = home.instances("master").remove(0);
    assert_eq!((home.read("hooks"), &new.0["version"]), (hooks(&master, &new), &"1".into()));
    assert_eq!(home.instances("replica"), replicas);
}

#[test]
fn without_its_master_the_replica_that_is_furthest_ahead_is_promoted() {
    let (home, master, replicas) = deployed();
    for (it, position) in [(&master, "broken"), (&replicas[0], "3"), (&replicas[1], "10")] {
        succeeded(home.exec(it, &format!("echo {position} >position")));
    }
    assert_has(&home.fails(FAIL_OVER), &["does not tell its position", "--force"]);
    home.ok("environment commit --force");
    assert_eq!(home.read("hooks"), hooks(&master, &replicas[1]));
}

#[test]
fn a_broken_promote_hook_is_fixed_by_an_edit() {
    let home = Home::new();
    home.up(&SPEC.replace("promote: echo", "promote: ehco"));
    assert_has(&home.fails(FAIL_OVER), &["ehco"]);
    home.write("spec.yaml", SPEC);
    home.ok("up spec.yaml --yes --allow-downtime");
    assert_eq!(home.read("hooks").matches("promote").count(), 1);
}

#[test]
fn a_promotion_that_cannot_finish_is_abandoned_only_by_force() {
    let home = Home::new();
    home.up(&SPEC.replace("promote: echo", "promote: test ! -e broken && echo"));
    let replicas = home.instances("replica");
    succeeded(home.exec(&replicas[0], "touch broken"));
    home.fails(FAIL_OVER);
    let replace = format!("instance replace {} --allow-downtime", replicas[0].name());
    assert_has(&home.fails(&replace), &["half way", "--force"]);
    home.ok(&format!("{replace} --force"));
    assert_eq!(home.instances("master")[0].name(), replicas[1].name());
    assert!(home.read("hooks").ends_with(&format!("promote {}\n", replicas[1].name())));
    assert_eq!(home.list("instance").len(), 3);
}
