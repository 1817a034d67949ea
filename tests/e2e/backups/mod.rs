//! Tests backups with the real restic, on the `local` site.

mod faults;
mod restoring;
mod taking;

use std::fs;

use serde_json::Value;

use crate::support::{Home, succeeded};

/// The data of `db` and `files` is the file `rows` in a volume. A replica copies its master's file when
/// it first starts. Everything that happens is a line in `$HOME/events`.
const SPEC: &str = r#"
parameters: { v: { type: string, default: "1" } }
x-db: &db
  exports: { sql: { type: single_port, protocol: udp, secrets: [password] } }
  volumes: { data: { path: /data, size: 1GiB } }
  implementations:
    it:
      run: exec sleep 900
      ready: "! grep -s corrupt $ANCOR_VOLUME_DATA/rows"
      reload: "true"
      demote: "true"
      promote: "true"
      position: wc -c <$ANCOR_VOLUME_DATA/rows
      configure: |
        master=$HOME/master-of-$ANCOR_ENVIRONMENT rows=$ANCOR_VOLUME_DATA/rows
        if [ $ANCOR_ROLE = db ]; then touch $rows; ln -sf $rows $master; else [ -e $rows ] || cp $master $rows; fi
      backup: |
        echo backup $ANCOR_ROLE >>$HOME/events
        cp $ANCOR_VOLUME_DATA/rows $ANCOR_BACKUP_DIR
        [ ! -e $HOME/backup.sh ] || . $HOME/backup.sh
      restore: |
        echo restore $ANCOR_ROLE >>$HOME/events
        test ! -e $HOME/fail && cp $ANCOR_BACKUP_DIR/rows $ANCOR_VOLUME_DATA
roles:
  db: { <<: *db, failover: replica, backup: { keep: 2 } }
  replica: { <<: *db, imports: { db: sql } }
  web:
    version: { param: v }
    rollout: { watch: 0s }
    imports: { db: sql, replica: sql }
    implementations:
      it:
        run: trap 'echo stop web >>$HOME/events; exit' TERM; echo start web >>$HOME/events; touch up; while :; do sleep 900 & wait; done
        ready: rm up 2>/dev/null && touch was-up || test -e was-up
        reload: "true"
jobs:
  write: { role: db, run: 'echo write >>$HOME/events; sleep 900' }
  migrate: { role: web, run: 'echo migrated >>$HOME/master-of-$ANCOR_ENVIRONMENT; test ! -e $HOME/fail', before: [web] }"#;

/// One instance with hooks, for the tests that need no other role.
const ALONE: &str = r#"
roles:
  db:
    volumes: { data: { path: /data, size: 1GiB } }
    backup: { keep: 1 }
    implementations:
      it:
        run: exec sleep 900
        ready: "! grep -s corrupt $ANCOR_VOLUME_DATA/rows"
        backup: cp $ANCOR_VOLUME_DATA/rows $ANCOR_BACKUP_DIR; [ ! -e $HOME/backup.sh ] || . $HOME/backup.sh
        restore: cp $ANCOR_BACKUP_DIR/rows $ANCOR_VOLUME_DATA"#;

fn with_repository() -> Home {
    let home = Home::new();
    home.write("home/ancor.yaml", "backups: { repository: ../repository }");
    home
}

/// Runs a shell line in the volume of a role's first instance.
fn in_volume(home: &Home, environment: &str, role: &str, line: &str) -> String {
    let listed = home.json(&format!("-e {environment} instance list --role {role} --no-refresh"));
    let name = listed[0]["name"].as_str().unwrap();
    let mut exec = home.command(&format!("-e {environment} instance exec {name} -- sh -ec"));
    succeeded(exec.arg(format!("cd $ANCOR_VOLUME_DATA; {line}")).output().unwrap())
}

fn rows(home: &Home, role: &str) -> String {
    in_volume(home, "production", role, "cat rows")
}

fn set_rows(home: &Home, role: &str, text: &str) {
    in_volume(home, "production", role, &format!("printf '{text}' >rows"));
}

/// Backs up a role of production, and returns the backup's id.
pub fn create(home: &Home, role: &str) -> String {
    id(&home.json(&format!("backup create {role}"))[0])
}

fn id(backup: &Value) -> String {
    backup["id"].as_str().unwrap_or_else(|| panic!("{backup}")).into()
}

fn ids(home: &Home) -> Vec<String> {
    home.list("backup").iter().map(id).collect()
}

/// Returns what has happened since the last call.
fn take_events(home: &Home) -> String {
    let events = home.read("events");
    home.write("events", "");
    Vec::from_iter(events.lines()).join(", ")
}

fn remove(home: &Home, file: &str) {
    fs::remove_file(home.path(file)).unwrap();
}

/// Deletes `ANCOR_HOME`, and makes a new one that has only the key and the configuration.
pub fn keep_only_the_key(home: &Home) {
    let kept = ["home/ancor.yaml", "home/secret.key"].map(|it| (it, home.read(it)));
    fs::remove_dir_all(home.path("home")).unwrap();
    kept.iter().for_each(|(path, text)| home.write(path, text));
}
