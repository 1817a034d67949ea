//! Tests that ancor can use the state that released versions wrote, which is in `tests/fixtures`.

use std::fs;

use ancor_conductor::config::Config;
use ancor_conductor::notify;
use ancor_conductor::source::Library;
use ancor_conductor::state::Context;
use ancor_conductor::state::sessions;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::state::assert_has_kinds;
use crate::support::server::Server;
use crate::support::{CHECKOUT, Home, assert_has, block_on};

pub const SUPERVISED: &str = "format-1-supervised";
pub const SITES: &str = "format-1-sites";
/// The fixtures that are dumps of a SQLite store.
pub const DUMPS: [&str; 2] = [SUPERVISED, SITES];

pub fn fixture(name: &str) -> String {
    fixture_of("format-1", name)
}

pub fn fixture_of(folder: &str, name: &str) -> String {
    fs::read_to_string(format!("{CHECKOUT}/tests/fixtures/{folder}/{name}")).unwrap()
}

/// Creates a home's SQLite store directly from SQL, without using the code under test.
pub fn store_from(home: &Home, sql: &str) -> rusqlite::Connection {
    fs::create_dir(home.path("home")).unwrap();
    let store = rusqlite::Connection::open(home.path("home/state.db")).unwrap();
    store.execute_batch(sql).unwrap();
    store
}

/// Asserts that a home with the `format-1` fixture shows everything that the original release
/// showed, and that its environments can still be changed.
pub fn assert_opens_format_1(home: &Home) {
    assert_shows(home, &fixture("shown.json"));
    let server = Server::start(home, "--no-supervisor");
    server.api.with(Some(fixture("token").trim())).get("/v1/hiera/web01.dc2");
    drop(server);

    home.ok("-e hosts environment commit");
    assert_eq!(home.json("-e hosts hiera web01.dc2 motto"), "planned");
    home.ok("-e hosts environment rollback");
    assert_eq!(home.json("-e hosts up hosts.yaml --dry-run")["steps"], json!([]));
    // The instances of `production` ran on the machine that made the fixture, so a commit is
    // refused.
    assert_has(&home.fails("environment commit"), &["not on this machine"]);
    let rest = home.json("environment commit --dry-run --force --no-refresh");
    assert_eq!(
        rest["changes"].as_array().unwrap().iter().map(|it| &it["role"]).collect::<Vec<_>>(),
        ["front"]
    );
}

fn assert_shows(home: &Home, shown: &str) {
    let shown: Value = serde_json::from_str(shown).unwrap();
    for (line, expected) in shown.as_object().unwrap() {
        assert_covers(&home.json(line), expected, line);
    }
}

/// Asserts that `found` has everything in `expected`. Extra fields are allowed, because a later
/// release may add some.
#[track_caller]
fn assert_covers(found: &Value, expected: &Value, at: &str) {
    match (found, expected) {
        (Value::Object(_), Value::Object(fields)) => fields
            .iter()
            .for_each(|(key, it)| assert_covers(&found[key], it, &format!("{at}.{key}"))),
        (Value::Array(found), Value::Array(items)) if found.len() == items.len() => {
            found.iter().zip(items).for_each(|(found, it)| assert_covers(found, it, at))
        }
        _ => assert_eq!(found, expected, "{at}"),
    }
}

/// The fixture's records, with their spaces, read without the code under test.
pub fn records_of_format_1() -> Vec<([String; 3], Vec<u8>)> {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let text = fixture("state.jsonl");
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let record = |line: Value| {
        let decoded = || BASE64_STANDARD.decode(line["base64"].as_str().unwrap()).unwrap();
        let value = line["text"].as_str().map_or_else(decoded, Vec::from);
        (["space", "kind", "key"].map(|it| line[it].as_str().unwrap().into()), value)
    };
    lines.filter(|line| line.get("space").is_some()).map(record).collect()
}

/// Creates a home that contains the spec from which the fixture's `hosts` environment was deployed.
pub fn home_for_format_1() -> Home {
    let home = Home::new();
    home.write("hosts.yaml", &fixture("hosts.yaml"));
    home
}

#[test]
fn an_export_of_format_1_opens_whole() {
    let home = home_for_format_1();
    assert_has_kinds(&fixture("state.jsonl"), &[]);
    home.write("state.jsonl", &fixture("state.jsonl"));
    assert_has(&home.ok("state import state.jsonl"), &["3 environments and 2 tokens"]);
    assert_opens_format_1(&home);
}

#[test]
fn a_sqlite_store_of_format_1_opens_whole() {
    let home = home_for_format_1();
    let store = store_from(&home, &fixture("sqlite.sql"));
    for ([space, kind, key], value) in records_of_format_1() {
        store.execute("INSERT OR REPLACE INTO stamps VALUES (?1, 1)", [&space]).unwrap();
        store
            .execute("INSERT INTO records VALUES (?1, ?2, ?3, ?4)", (space, kind, key, value))
            .unwrap();
    }
    assert_opens_format_1(&home);
}

/// A home that holds the SQLite dump of a fixture, and has the key to its secrets.
pub fn dumped_store(folder: &str) -> Home {
    let home = home_with_key_of(folder);
    store_from(&home, &fixture_of(folder, "store.sql"));
    home
}

fn home_with_key_of(folder: &str) -> Home {
    let mut home = Home::for_foreign_state();
    home.set("ANCOR_SECRET_KEY", fixture_of(folder, "key").trim());
    home
}

#[test]
fn each_dump_of_format_1_opens_whole_and_so_does_its_export() {
    for folder in DUMPS {
        let (stored, imported) = (dumped_store(folder), home_with_key_of(folder));
        assert_shows(&stored, &fixture_of(folder, "shown.json"));

        imported.write("state.jsonl", &stored.ok("state export"));
        imported.ok("state import state.jsonl");
        assert_shows(&imported, &fixture_of(folder, "shown.json"));
    }
}

/// No command shows sessions or queued notifications, and both expire. The test therefore calls the
/// conductor directly, with times relative to when the fixture was written.
#[test]
fn a_session_and_a_waiting_notification_of_format_1_are_still_honoured() {
    let home = dumped_store(SITES);
    let written_at: Timestamp = fixture_of(SITES, "written-at").trim().parse().unwrap();
    let later = |hours| written_at + SignedDuration::from_hours(hours);
    block_on(async {
        let folder = home.path("home");
        let config = Config::find(&folder, None).unwrap();
        let opened = Context::open(&folder, config, Library::default(), Default::default()).await;
        let context = opened.unwrap();

        let session = fixture_of(SITES, "session");
        let token = sessions::signed_in(&context, session.trim(), later(1)).await.unwrap();
        assert_eq!(token.unwrap().grant.name, "first");
        assert!(sessions::signed_in(&context, session.trim(), later(13)).await.unwrap().is_none());

        let waiting = notify::notifications_waiting(&context).await.unwrap();
        let dropped = notify::deliver(&context, later(100)).await.unwrap();
        assert!(waiting > 0 && dropped.len() == waiting, "{dropped:?}");
        assert_has(&dropped.concat(), &["gave up after three days", ": ready"]);
    });
}

#[test]
fn a_store_of_format_1_keeps_its_format_until_the_first_write() {
    let home = dumped_store(SUPERVISED);
    let format = || -> i64 {
        let store = rusqlite::Connection::open(home.path("home/state.db")).unwrap();
        store.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap()
    };
    let instances = home.list("instance");
    assert_eq!(format(), 1);
    home.ok("environment protect production");
    assert_eq!((format(), home.list("instance")), (2, instances));
}

#[test]
fn an_export_of_format_2_opens_whole() {
    let home = Home::new();
    for name in ["spec.yaml", "state.jsonl"] {
        home.write(name, &fixture_of("format-2", name));
    }
    home.ok("state import state.jsonl");
    let stored = home.json("environment show-plan");
    assert_eq!(stored["steps"], home.json("plan spec.yaml --dry-run")["steps"]);
    assert_has(&home.ok("state export"), &["on_failure"]);
}
