//! Tests failed writes to the SQLite store, and a damaged database file.

use std::fs;

use crate::support::{ANCOR, Home, assert_has, failed};

pub fn spec(count: usize) -> String {
    format!(
        "roles: {{ a: {{ min: {count}, implementations: {{ it: {{ configure: 'true' }} }} }} }}"
    )
}

/// Writes fail because of a file size limit, which needs no root. The test raises the limit until
/// the change succeeds, so that writes fail at many points of the change.
#[test]
fn a_write_that_fails_loses_nothing_and_the_change_resumes_later() {
    let home = Home::new();
    home.up(&spec(1));
    let first = home.instances("a").remove(0);
    home.write("spec.yaml", &spec(4));
    let mut refusals = 0;
    for blocks in (32..).step_by(48) {
        let script = format!(r#"trap '' XFSZ; ulimit -f {blocks}; exec "$0" up spec.yaml --yes"#);
        let output = home.program("sh").args(["-c", &script, ANCOR]).output().unwrap();
        assert!(home.instances("a").contains(&first));
        if output.status.success() {
            break;
        }
        assert_has(
            &failed(output),
            &["state.db", "not full", "All that was stored before is kept"],
        );
        refusals += 1;
    }
    assert!(refusals > 2, "{refusals}");
    assert_eq!(home.json("environment show")["state"], "deployed");
    assert_eq!((home.instances("a").len(), home.drift()), (4, Vec::new()));
}

#[test]
fn damage_to_any_page_or_one_letter_stops_every_change_and_a_backup_brings_all_back() {
    const PAGE: usize = 4096;
    let home = Home::new();
    home.up(&spec(2));
    let (path, instances) = (home.path("home/state.db"), home.instances("a"));
    home.ok("state export backup");
    let (backup, store) = (home.read("backup"), rusqlite::Connection::open(&path).unwrap());
    // After this, every page is in use and is in the main database file.
    store.execute_batch("VACUUM").unwrap();
    store.close().unwrap();
    let whole = fs::read(&path).unwrap();

    let blanked = (0..whole.len() / PAGE).map(|page| {
        let mut bytes = whole.clone();
        bytes[page * PAGE..][..PAGE].fill(0);
        bytes
    });
    // Change one byte of a hook's command, so that the records still parse but are wrong.
    let mut misspelt = whole.clone();
    let hook = br#""configure":"true""#;
    for (at, _) in whole.windows(hook.len()).enumerate().filter(|it| it.1 == hook) {
        misspelt[at + hook.len() - 2] = b'a';
    }
    for bytes in blanked.chain([misspelt, whole[..whole.len() / 2].into(), Vec::new()]) {
        fs::write(&path, &bytes).unwrap();
        for line in ["instance add a", "state export backup", "doctor"] {
            let output = home.command(line).output().unwrap();
            let printed = String::from_utf8_lossy(&output.stdout).into_owned();
            assert_has(&(printed + &failed(output)), &["is damaged", "ancor state import"]);
        }
        assert_eq!(home.read("backup"), backup);
        for file in ["state.db-wal", "state.db-shm"] {
            let _ = fs::remove_file(home.path("home").join(file));
        }
    }
    fs::rename(&path, home.path("damaged.db")).unwrap();
    home.ok("state import backup");
    assert_eq!((home.instances("a"), home.drift()), (instances, Vec::new()));
}

#[test]
fn a_damaged_record_stops_only_its_own_environment() {
    let home = Home::new();
    home.up(&spec(1));
    home.ok("-e staging up spec.yaml --yes");
    let store = rusqlite::Connection::open(home.path("home/state.db")).unwrap();
    for kind in ["instance", "header", "committed", "build"] {
        let find = "SELECT rowid, value FROM records WHERE space = 'staging' AND kind = ?";
        let (row, whole): (i64, Vec<u8>) =
            store.query_row(find, [kind], |it| Ok((it.get(0)?, it.get(1)?))).unwrap();
        let put = |value: &[u8]| {
            store.execute("UPDATE records SET value = ? WHERE rowid = ?", (value, row)).unwrap()
        };
        put(&whole[..whole.len() - 1]);
        home.ok("instance add a");
        let states = home.list("environment").into_iter().map(|it| it["state"].clone());
        assert_eq!(Vec::from_iter(states), ["deployed", "unreadable"], "{kind}");
        assert_has(&home.fails("-e staging instance add a"), &["damaged"]);
        assert_eq!(home.command("doctor").output().unwrap().status.code(), Some(1));
        put(&whole);
    }
    home.ok("-e staging instance add a");
}
