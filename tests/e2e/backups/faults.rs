//! Tests that no fault costs a good backup, and that a bad backup is recognised.

use super::*;
use crate::support::{ANCOR, assert_has, eventually};

/// Kills ancor once restic has read a part of the data. restic then sees the end of its input.
fn kill_during_upload(home: &Home, line: &str) {
    let wrapper = r#"#!/bin/sh
        PATH=${PATH#*:}
        case "$*" in *data.tar*) { head -c 1000; kill -9 $PPID; } | restic "$@" >/dev/null; touch saved ;; *) exec restic "$@" ;; esac"#;
    home.write("bin/restic", wrapper);
    succeeded(home.program("chmod").args(["+x", "bin/restic"]).output().unwrap());
    let path = format!("{}:{}", home.path("bin").display(), std::env::var("PATH").unwrap());
    assert_eq!(home.command(line).env("PATH", path).output().unwrap().status.code(), None);
    eventually(|| home.path("saved").exists());
}

#[test]
#[ignore = "needs restic"]
fn a_backup_that_is_cut_short_replaces_no_good_one() {
    let home = with_repository();
    home.up(ALONE);
    set_rows(&home, "db", "good");
    let good = create(&home, "db");
    set_rows(&home, "db", "half");
    for (hook, message) in
        [("echo no room; exit 1", "no room"), ("rm $ANCOR_BACKUP_DIR/*", "ANCOR_BACKUP_DIR")]
    {
        home.write("backup.sh", hook);
        assert_has(&home.fails("backup create"), &[message]);
    }
    assert_has(&home.ok("status"), &[&good, "failed"]);

    home.write("backup.sh", "head -c 20000000 /dev/zero >$ANCOR_BACKUP_DIR/large");
    kill_during_upload(&home, "backup create");
    let snapshots = || fs::read_dir(home.path("repository/snapshots")).unwrap().count();
    assert_eq!((ids(&home), snapshots()), (vec![good.clone()], 3));
    home.ok(&format!("backup verify {good}"));

    remove(&home, "backup.sh");
    let next = create(&home, "db");
    assert_eq!((ids(&home), snapshots()), (vec![next], 2));
}

#[test]
#[ignore = "needs restic and a mount namespace"]
fn a_full_repository_keeps_its_good_backup_readable() {
    let home = with_repository();
    home.write(
        "spec.yaml",
        &ALONE.replace("run:", "configure: touch $ANCOR_VOLUME_DATA/rows\n        run:"),
    );
    let script = r#"
        mkdir repository && mount -t tmpfs -o size=4m none repository || exit
        "$0" up spec.yaml --yes >&2 && "$0" backup create >&2 || exit
        "$0" --json backup list >before
        echo 'head -c 8000000 /dev/urandom >$ANCOR_BACKUP_DIR/large' >backup.sh
        ! "$0" backup create 2>error || exit
        cat /dev/zero >repository/ballast
        "$0" --json backup list >after && "$0" backup verify "$("$0" backup list | awk 'NR == 2 { print $1 }')""#;
    let namespace = ["--map-root-user", "--mount", "sh", "-c", script, ANCOR];
    succeeded(home.program("unshare").args(namespace).output().unwrap());
    assert_has(&home.read("error"), &["no space left"]);
    assert!(home.read("before").contains("manual") && home.read("before") == home.read("after"));
}

#[test]
#[ignore = "needs restic"]
fn a_damaged_backup_fails_its_verification_and_is_not_restored() {
    let home = with_repository();
    home.up(&ALONE
        .replace("keep: 1", "keep: 9")
        .replace("        run:", "        timeouts: { ready: 5s }\n        run:"));
    set_rows(&home, "db", "good");
    home.write("backup.sh", "echo corrupt >$ANCOR_BACKUP_DIR/rows");
    let unusable = create(&home, "db");
    assert_has(&home.fails(&format!("backup verify {unusable}")), &[&unusable, "ready"]);

    home.write("backup.sh", "head -c 3000000 /dev/urandom >$ANCOR_BACKUP_DIR/large");
    let damaged = create(&home, "db");
    let folders = fs::read_dir(home.path("repository/data")).unwrap();
    let packs = folders
        .flat_map(|it| fs::read_dir(it.unwrap().path()).unwrap())
        .map(|it| it.unwrap().path());
    let pack = packs.max_by_key(|it| it.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&pack).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::remove_file(&pack).and_then(|()| fs::write(&pack, bytes)).unwrap();
    assert_has(&home.fails(&format!("backup verify {damaged}")), &[&damaged]);
    set_rows(&home, "db", "newer");
    assert_has(
        &home.fails(&format!("backup restore {damaged} --allow-downtime --yes")),
        &[&damaged],
    );
    assert_eq!(rows(&home, "db"), "newer");
    home.ok("status");
    assert_eq!(home.list("environment").len(), 1);
}

#[test]
#[ignore = "needs restic"]
fn a_mistake_in_the_set_up_is_named() {
    let home = Home::new();
    home.up(ALONE);
    set_rows(&home, "db", "good");
    assert_has(&home.fails("backup create"), &["ancor.yaml", "repository"]);
    home.write("home/ancor.yaml", "backups: { repository: '../a $b' }");
    assert_eq!(ids(&home), [""; 0]);
    for line in ["backup create", "doctor"] {
        let output = home.command(line).env("PATH", "/nowhere").output().unwrap();
        assert_has(
            &String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
            &["restic", "nstall"],
        );
    }
    let saved = create(&home, "db");
    assert_has(&home.fails("backup restore 00000000 --yes"), &["00000000"]);
    home.write("home/other", "another password");
    home.write("home/ancor.yaml", "backups: { repository: '../a $b', password_file: other }");
    for line in ["backup create".into(), format!("backup verify {saved}")] {
        assert_has(&home.fails(&line), &["password", "home/other"]);
    }
}

#[test]
#[ignore = "needs restic"]
fn a_repository_that_has_vanished_is_not_created_again() {
    let home = with_repository();
    home.up(ALONE);
    set_rows(&home, "db", "good");
    let saved = create(&home, "db");
    // A disk that is not mounted leaves an empty folder.
    fs::rename(home.path("repository"), home.path("disk")).unwrap();
    fs::create_dir(home.path("repository")).unwrap();
    for line in ["backup create", "backup list", &format!("backup verify {saved}")] {
        assert_has(&home.fails(line), &["has vanished", "another location"]);
    }
    let doctor = home.command("doctor").output().unwrap();
    assert_has(&String::from_utf8_lossy(&doctor.stdout), &["has vanished"]);
    assert_has(&home.ok("status"), &[&saved, "has vanished"]);
    fs::remove_dir(home.path("repository")).unwrap();
    fs::rename(home.path("disk"), home.path("repository")).unwrap();
    assert_eq!(ids(&home), [saved]);

    home.write("home/ancor.yaml", "backups: { repository: ../another }");
    let first = create(&home, "db");
    assert_eq!(ids(&home), [first]);
}

#[test]
#[ignore = "needs restic"]
fn a_copy_that_is_killed_or_finds_no_repository_is_reported_as_failed() {
    let home = with_repository();
    home.up(ALONE.split("\n        backup:").next().unwrap());
    let saved = create(&home, "db --allow-downtime");
    fs::rename(home.path("repository"), home.path("disk")).unwrap();
    home.fails("backup create --allow-downtime");
    assert_has(&home.ok("status"), &[&saved, "has vanished"]);
    fs::rename(home.path("disk"), home.path("repository")).unwrap();

    kill_during_upload(&home, "backup create --allow-downtime");
    assert_has(&home.fails("environment commit"), &["`db` was not backed up"]);
    assert_has(&home.ok("status"), &[&saved, "the change ended before"]);
    home.ok("environment commit");
    assert_eq!(ids(&home), [saved]);
}

#[test]
#[ignore = "needs restic"]
fn an_unfinished_change_that_took_no_backup_excuses_none() {
    let home = with_repository();
    let broken = "\n  broken: { implementations: { it: { configure: exit 1 } } }";
    let job = "\njobs: { migrate: { role: db, run: touch $HOME/migrated, before: [db] } }";
    home.up(ALONE);
    home.write("spec.yaml", &[ALONE, broken].concat());
    home.fails("up spec.yaml --yes --retries 0");
    set_rows(&home, "db", "corrupt");
    home.write("spec.yaml", &[ALONE, job].concat());
    home.write("backup.sh", "exit 1");
    let refusal = home.fails("up spec.yaml --yes --retries 0 --allow-downtime");
    assert_has(&refusal, &["needs a backup first"]);
    assert!(!home.path("migrated").exists());
}

#[test]
#[ignore = "needs restic"]
fn no_backup_leaves_out_an_instance_and_no_other_role_prunes_one() {
    let home = with_repository();
    let spec = |version: u32| {
        let configure =
            format!("configure: touch $ANCOR_VOLUME_DATA/rows; test {version} = 1\n        run:");
        ALONE.replace("  db:\n", "  db:\n    min: 2\n").replace("run:", &configure)
    };
    home.up(&spec(1));
    let whole = create(&home, "db");
    home.write("spec.yaml", &spec(2).replace("min: 2", "min: 2\n    version: 2"));
    home.fails("up spec.yaml --yes --retries 0");
    assert_has(&home.fails("backup create"), &["not in service"]);
    home.ok("environment rollback");

    let renamed = spec(1).replace("  db:\n", "  legacy:\n    renamed_from: db\n");
    home.up(&renamed);
    let both =
        renamed.replace("    renamed_from: db\n", "") + spec(1).split("roles:").last().unwrap();
    home.up(&both);
    let other = create(&home, "db");
    assert_eq!(ids(&home), [whole.clone(), other]);
    assert_has(&home.ok("status"), &[&format!("backup of legacy is {whole}")]);
    home.ok("down --yes");
    home.up(&both);
    let other = create(&home, "db");
    assert_eq!(ids(&home), [whole.clone(), other]);
    let next = create(&home, "legacy");
    assert!(!ids(&home).contains(&whole));
    home.ok("environment protect production");
    assert_has(&home.fails(&format!("backup delete {next} --yes")), &["protected"]);
    home.ok("environment protect production --off");
}
