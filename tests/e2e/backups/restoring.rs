//! Tests restoring: in place, into another environment, and after everything is lost.

use super::*;
use crate::manual::running;
use crate::support::{assert_has, eventually, failed};

fn password(home: &Home, environment: &str) -> Value {
    let db = home.json(&format!("-e {environment} instance list --role db"))[0]["name"].clone();
    home.json(&format!(
        "-e {environment} hiera {} exports.sql.secrets.password --reveal",
        db.as_str().unwrap()
    ))
}

#[test]
#[ignore = "needs restic"]
fn a_restore_stops_importers_saves_the_old_data_and_is_resumed_after_a_failure() {
    let home = with_repository();
    home.up(SPEC);
    for role in ["db", "replica"] {
        set_rows(&home, role, "one");
    }
    let saved = create(&home, "db");
    set_rows(&home, "db", "two");
    let restore = format!("backup restore {saved} --allow-downtime --yes");
    assert_has(&home.fails(&restore.replace("--allow-downtime", "")), &["--allow-downtime"]);
    home.ok("environment protect production");
    assert_has(&home.fails(&restore), &["protected"]);
    home.ok("environment protect production --off");

    let writer = home.spawn("job run write");
    eventually(|| take_events(&home).contains("write"));
    home.write("fail", "");
    assert_has(&home.fails(&restore), &["ancor environment commit", "ancor backup restore"]);
    assert_eq!(take_events(&home), "stop web, backup db, restore db");
    assert!(!writer.wait_with_output().unwrap().status.success());
    assert_has(&home.fails("up spec.yaml --yes"), &["--allow-data-loss"]);
    assert_has(&home.fails("job run migrate"), &["restore"]);
    remove(&home, "fail");
    home.ok("environment commit");
    assert_eq!(take_events(&home), "restore db, start web");
    assert_eq!([rows(&home, "db"), rows(&home, "replica")], ["one", "one"]);
    assert_eq!(home.drift(), [""; 0]);
    assert_has(&home.ok("status"), &[&saved]);

    let overwritten = home.list("backup").pop().unwrap();
    assert_eq!(overwritten["reason"], "restore");
    home.ok(&restore.replace(&saved, &id(&overwritten)));
    assert_eq!([rows(&home, "db"), rows(&home, "replica")], ["two", "two"]);
}

#[test]
#[ignore = "needs restic"]
fn production_is_copied_into_staging_and_comes_back_from_the_repository_and_a_new_key() {
    let home = with_repository();
    home.write("spec.yaml", SPEC);
    home.ok("up spec.yaml --yes --set v=7");
    home.ok("-e staging up spec.yaml --yes");
    for role in ["db", "replica"] {
        set_rows(&home, role, "one\\n");
    }
    let saved = create(&home, "db");
    set_rows(&home, "db", "two");
    let production = || (home.list("instance"), home.configures(), rows(&home, "db"));
    let (before, secrets) = (production(), ["production", "staging"].map(|it| password(&home, it)));
    home.ok(&format!("-e staging backup restore {saved} --allow-downtime --yes"));
    home.ok("-e staging status");
    assert_eq!(in_volume(&home, "staging", "replica", "cat rows"), "one\n");
    assert!(secrets[0] != secrets[1] && password(&home, "staging") == secrets[1]);
    assert_eq!(production(), before);

    let old_key = home.read("home/secret.key");
    home.write("new.key", &"k".repeat(32));
    home.ok("state rekey --new-key-file new.key");
    failed(home.command("backup list").env("ANCOR_SECRET_KEY", old_key.trim()).output().unwrap());
    home.ok("-e staging down --yes");
    home.ok("down --yes");
    keep_only_the_key(&home);
    assert_has(&home.fails(&format!("state import --from-backup {saved}")), &["key"]);
    home.ok(&format!("backup restore {saved} --yes"));
    assert!(rows(&home, "replica").starts_with("one\n"));
    assert_eq!(password(&home, "production"), secrets[0]);
    assert_eq!(home.instances("web")[0].0["version"], "7");
    assert_has(&home.ok("status"), &[&saved]);
}

#[test]
#[ignore = "needs restic"]
fn a_lost_store_is_imported_with_the_instances_of_the_last_release() {
    let home = with_repository();
    home.up(SPEC);
    // The backup before the migration waits until the replica has caught up.
    set_rows(&home, "replica", &rows(&home, "db"));
    home.ok("up spec.yaml --yes --set v=2");
    let before = home.instances("web");
    for file in ["", "-wal", "-shm"] {
        let _ = fs::remove_file(home.path(&format!("home/state.db{file}")));
    }
    home.ok("state import --from-backup");
    assert_eq!((home.instances("web"), home.drift()), (before, vec![]));
}

#[test]
#[ignore = "needs restic"]
fn the_volumes_of_a_role_without_hooks_are_copied_while_it_is_stopped() {
    let home = with_repository();
    let run = "cd $ANCOR_VOLUME_DATA; trap 'rm lock; exit' TERM; touch lock; while :; do sleep 900 & wait; done";
    let implementation =
        serde_json::json!({ "run": run, "ready": "test -e $ANCOR_VOLUME_DATA/lock" });
    let volumes = "{ data: { path: /data, size: 1GiB }, empty: { path: /empty, size: 1GiB } }";
    home.up(&format!(
        "roles: {{ files: {{ volumes: {volumes}, implementations: {{ it: {implementation} }} }} }}"
    ));
    let fill = r#"mkdir -p 'a b/.é'; printf '\0\377' >"a b/-$(printf 'x\ny')"; chmod 751 'a b'; ln -s /etc link; echo 1 >.hidden"#;
    let listing = || {
        in_volume(
            &home,
            "production",
            "files",
            "find . -printf '%p %m %y %l\\n' | sort; cksum .hidden a*/-*; stat -c %y .hidden",
        )
    };
    in_volume(&home, "production", "files", fill);
    let before = listing();
    assert_has(&home.fails("backup create"), &["--allow-downtime"]);
    let saved = create(&home, "files --allow-downtime");
    assert_eq!(listing(), before);

    // The manual's commands read the backup without ancor.
    let read = r#"hash=$(printf %s "$(cat home/secret.key)" | sha256sum | cut -c1-64)
        export RESTIC_PASSWORD=$(printf 'restic:%s' "$hash" | sha256sum | cut -c1-64) RESTIC_REPOSITORY=repository
        restic dump "$(restic snapshots --json | grep -o 'archive=1:data:[0-9a-f]*' | cut -d: -f3)" data.tar | tar -t"#;
    let files = succeeded(home.program("sh").args(["-c", read]).output().unwrap());
    assert!(files.contains(".hidden") && !files.contains("lock"), "{files}");

    in_volume(&home, "production", "files", "rm -r 'a b' link; echo 2 >.hidden; touch .later");
    home.ok(&format!("backup restore {saved} --allow-downtime --yes"));
    assert_eq!(listing(), before);
}

#[test]
#[ignore = "needs restic"]
fn the_guide_to_recovering_from_a_disaster_runs() {
    running::assert_runs(running::WITH_RESTIC);
}
