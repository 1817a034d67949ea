//! Tests that ancor refuses state that a newer version wrote, and leaves that state unchanged.

use ancor_compiler::bundle::File;
use ancor_conductor::state::state_file::StateFile;
use ancor_sites::files::{from_tar, to_tar};
use ancor_store::{FORMAT, Record, SqliteStore, Store, Write};
use serde_json::{Value, json};

use super::conformance;
use super::fixtures::{self, SITES, SUPERVISED};
use crate::support::server::Server;
use crate::support::{Home, assert_has, block_on, rig};

const SPEC: &str =
    "roles: { a: { data: { k: one }, implementations: { it: { configure: 'true' } } } }";

fn open(home: &Home) -> SqliteStore {
    SqliteStore::open(&home.path("home")).unwrap()
}

fn put(home: &Home, space: &str, records: &[Record]) {
    block_on(open(home).write_unleased(space, records.iter().cloned().map(Write::Put).collect()))
        .unwrap();
}

/// Edits every record of a kind, expects each command to refuse and to change nothing, and undoes
/// the edit.
#[track_caller]
fn assert_refused(
    home: &Home,
    (space, kind): (&str, &str),
    edit: impl Fn(&mut Value),
    lines: &[&str],
    expected: &[&str],
) {
    let records = block_on(open(home).read(space, &[kind])).unwrap();
    assert!(!records.is_empty(), "{space} has no {kind}");
    let edited = records.iter().map(|record| {
        let mut value = serde_json::from_slice(&record.value).unwrap();
        edit(&mut value);
        Record { value: value.to_string().into(), ..record.clone() }
    });
    put(home, space, &Vec::from_iter(edited));
    let before = block_on(open(home).read(space, &[])).unwrap();
    for line in lines {
        assert_has(&home.fails(line), expected);
        assert!(block_on(open(home).read(space, &[])).unwrap() == before, "`{line}` has written");
    }
    put(home, space, &records);
}

/// Adds an unknown field to the object at the JSON pointer `pointer` in each record, and asserts
/// that each command refuses the state.
#[track_caller]
fn assert_new_field_is_refused(home: &Home, records: (&str, &str), pointer: &str, lines: &[&str]) {
    let add =
        |value: &mut Value| value.pointer_mut(pointer).expect(pointer)["future"] = json!(true);
    let path = format!("{pointer}/future")[1..].replace('/', ".");
    let expected = [records.1, "from a newer ancor", &format!("`{path}`"), "Upgrade ancor"];
    assert_refused(home, records, add, lines, &expected);
}

#[test]
fn an_unknown_field_or_variant_stops_a_change_before_it_begins() {
    let home = Home::new();
    home.up(SPEC);
    home.up(&SPEC.replace("one", "two"));
    home.write("first.yaml", SPEC);
    let changes = ["up first.yaml --yes", "instance add a", "down --yes"];
    for (kind, pointer) in [
        ("header", ""),
        ("committed", "/target/blueprint/roles/a/build/handling"),
        ("instance", "/placement"),
        ("history", ""),
        ("trace", "/aim"),
    ] {
        assert_new_field_is_refused(&home, ("production", kind), pointer, &changes);
    }
    assert_new_field_is_refused(
        &home,
        ("production", "spec"),
        "/recipe",
        &[changes[0], "environment rollback"],
    );
    let new_variant = |instance: &mut Value| instance["phase"] = json!("hibernating");
    assert_refused(
        &home,
        ("production", "instance"),
        new_variant,
        &changes,
        &["`hibernating`", "upgrade ancor"],
    );

    // Control: with the edits undone, the same commands work.
    assert_eq!(home.configures().into_values().collect::<Vec<_>>(), [2]);
    changes.iter().for_each(|line| drop(home.ok(line)));
}

#[test]
fn an_unknown_field_is_found_in_every_kind_of_record_that_is_rewritten() {
    let home = fixtures::dumped_store(SUPERVISED);
    let protect = "environment protect production";
    for (records, pointer, line) in [
        (("production", "build"), "", protect),
        (("production", "wiring"), "", protect),
        (("production", "delta"), "/2", protect),
        (("production", "firewall"), "", protect),
        (("production", "network"), "", protect),
        (("production", "volume"), "", protect),
        (("@notes/production", "terms"), "", "environment resume"),
        (("@notes/production", "diary"), "/memory", "environment show"),
        (("@templates", "template"), "", "template withdraw small"),
        (("@templates", "request"), "", "template follow small-515f289b"),
        (("@tokens", "token"), "", "token revoke designer"),
    ] {
        assert_new_field_is_refused(&home, records, pointer, &[line]);
    }
    home.ok("token revoke designer");
    let mut tokens = StateFile::from_bytes(home.ok("state export").as_bytes()).unwrap();
    tokens.0.retain(|space, _| space == "@tokens");
    home.write("revoked", &tokens.to_text());
    assert_new_field_is_refused(&home, ("@tokens", "token"), "", &["state import revoked"]);

    put(
        &home,
        "@templates",
        &[Record { kind: "draft".into(), key: "1".into(), value: b"{}".into() }],
    );
    assert_has(&home.fails("template withdraw small"), &["from a newer ancor", "`draft` records"]);

    let home = fixtures::dumped_store(SITES);
    for (kind, pointer) in [("active", "/target"), ("instance", "")] {
        assert_new_field_is_refused(
            &home,
            ("failover", kind),
            pointer,
            &["environment protect failover"],
        );
    }
}

#[test]
fn an_unknown_kind_of_record_stops_every_change_and_is_kept_by_a_backup() {
    for space in ["production", "@notes/production"] {
        let home = Home::new();
        home.up(SPEC);
        put(
            &home,
            space,
            &[Record { kind: "future".into(), key: "1".into(), value: b"{}".into() }],
        );
        let before = home.ok("state export");
        for line in ["instance add a", "down --yes", "environment repair", "volume purge any --yes"]
        {
            assert_has(
                &home.fails(line),
                &["from a newer ancor", "`future` records", "Upgrade ancor"],
            );
        }
        assert_eq!(home.ok("state export"), before);

        let restored = Home::new();
        restored.write("backup", &before);
        restored.ok("state import backup");
        assert_eq!(restored.ok("state export"), before);

        block_on(open(&home).write_unleased(space, vec![Write::DeleteKind("future")])).unwrap();
        home.ok("down --yes");
    }
}

#[test]
fn an_unknown_field_in_a_backup_or_a_plan_file_is_refused() {
    let (home, other) = (Home::new(), Home::new());
    home.write("spec.yaml", SPEC);
    home.ok("environment plan spec.yaml --out made.plan");

    let export = home.ok("state export");
    let mut state = StateFile::from_bytes(export.as_bytes()).unwrap();
    let header = state.0.values_mut().flatten().find(|it| it.kind == "header").unwrap();
    header.value.splice(1..1, *br#""future":1,"#);
    for text in [state.to_text(), export.replace(r#"{"key":"#, r#"{"future":1,"key":"#)] {
        other.write("backup", &text);
        assert_has(
            &other.fails("state import backup"),
            &["from a newer ancor", "`future`", "Upgrade ancor"],
        );
        assert_eq!(other.list("environment").len(), 0);
    }

    let made = from_tar(&std::fs::read(home.path("made.plan")).unwrap()).unwrap();
    let commit_with = |field: Value| {
        let mut plan: Value =
            serde_json::from_slice(&made.get("plan.json").unwrap().bytes).unwrap();
        plan["pending"]["plan"]["future"] = field;
        let rest = made.iter().filter(|(path, _)| *path != "digest");
        let mut archive: ancor_compiler::bundle::Bundle =
            rest.map(|(path, it)| (path, it.clone())).collect();
        archive.insert("plan.json", File::new(plan.to_string()));
        archive.insert("digest", File::new(archive.digest().as_str()));
        std::fs::write(home.path("edited.plan"), to_tar(&archive).unwrap()).unwrap();
        home.command("environment commit --plan edited.plan").output().unwrap()
    };
    assert_has(
        &crate::support::failed(commit_with(json!(1))),
        &["from a newer ancor", "`pending.plan.future`"],
    );
    // Control: the file is otherwise valid, because it is accepted with a null in that place.
    crate::support::succeeded(commit_with(Value::Null));
}

#[test]
fn a_newer_format_is_refused_also_by_processes_that_opened_the_store_before() {
    let home = Home::new();
    home.up(rig::SPEC);
    let (server, store) = (Server::start(&home, "--no-supervisor"), open(&home));
    let lease = block_on(store.lease("other")).unwrap();
    let database = rusqlite::Connection::open(home.path("home/state.db")).unwrap();
    let before = home.ok("state export");
    server.api.get("/v1/instances");

    database.pragma_update(None, "user_version", 99).unwrap();
    for line in ["environment list", "environment add more", "serve --listen 127.0.0.1:0"] {
        assert_has(&home.fails(line), &["has format 99", "Upgrade ancor"]);
    }
    let problem = server.api.send("POST /v1/instances", json!({ "role": "back" })).expect(503);
    assert_has(problem["detail"].as_str().unwrap(), &["has format 99", "Upgrade ancor"]);
    for line in ["GET /v1/health", "GET /v1/instances"] {
        server.api.call(line).expect(503);
    }
    block_on(conformance::refuses_a_raised_format(&store, &lease));

    database.pragma_update(None, "user_version", FORMAT).unwrap();
    assert_eq!(home.ok("state export"), before);
}
