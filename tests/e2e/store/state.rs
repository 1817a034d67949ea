//! Tests `state export` and `state import`.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use ancor_conductor::state::state_file::StateFile;
use serde_json::json;

use super::fixtures::fixture;
use crate::server::hiera::EXTERNAL;
use crate::support::server::Server;
use crate::support::{Home, assert_has, eventually, rig};

/// The kinds of record in the fixture, and the other kinds that a store can hold.
const KINDS: &str = "active build committed delta files firewall halt header history instance network \
                     pending report run spec task token wiring";
const MORE_KINDS: [&str; 6] = ["agent", "issued", "secret", "trace", "trace_marks", "volume"];

pub fn assert_has_kinds(export: &str, more: &[&str]) {
    let StateFile(spaces) = StateFile::from_bytes(export.as_bytes()).unwrap();
    let kinds: BTreeSet<_> = spaces.values().flatten().map(|it| it.kind.as_str()).collect();
    assert_eq!(kinds, KINDS.split(' ').chain(more.iter().copied()).collect());
}

/// Leaves `production` halted in the middle of a change, and `hosts` with a plan. Returns the
/// export.
pub fn with_every_kind_of_record(home: &Home) -> String {
    home.write("files/binary", "\0é");
    let filed = "  filed:
    exports: { x: { type: single_port, protocol: udp, secrets: [password] } }
    volumes: { data: { path: /data, size: 1MiB } }
    implementations: { it: { files: files } }";
    home.up(&[rig::SPEC, filed].concat());
    home.write("hosts.yaml", EXTERNAL);
    home.ok("-e hosts up hosts.yaml --yes");
    home.write("hosts.yaml", &EXTERNAL.replace("motto: west", "motto: planned"));
    home.ok("-e hosts environment plan hosts.yaml");
    let server = Server::start(home, "--no-supervisor");
    home.ok("token create revoked --scope read");
    home.ok("token revoke revoked");
    server
        .api
        .send("POST /v1/webhook/puppet", json!({ "host": "db01.dc1", "status": "changed" }))
        .expect(200);
    rig::hold(home, || server.api.begin(json!({ "add_instance": { "role": "back" } })));
    home.ok("environment halt");
    eventually(|| server.log().contains("halting the change"));
    rig::release(home);
    server.api.await_state("unfinished");
    let export = home.ok("state export");
    assert_has_kinds(&export, &MORE_KINDS);
    export
}

#[test]
fn a_backup_restores_a_lost_store_and_its_change_resumes() {
    let home = Home::new();
    let export = with_every_kind_of_record(&home);
    home.ok("state export backup");
    assert_eq!(fs::metadata(home.path("backup")).unwrap().permissions().mode() & 0o777, 0o600);
    for file in ["state.db", "state.db-wal", "state.db-shm"] {
        let _ = fs::remove_file(home.path("home").join(file));
    }
    assert_eq!(home.list("environment").len(), 0);
    for _ in 0..2 {
        home.ok("state import backup");
        assert_eq!(home.ok("state export"), export);
    }
    home.ok("environment commit");
    assert_eq!(home.instances("back").len(), 3);
}

#[test]
fn a_host_stays_drained_after_an_import() {
    let [old, new] = [(); 2].map(|()| Home::new());
    let site = "{ provider: static, hosts: [{ address: 127.0.0.1, port: 1, memory: 1GiB }] }";
    for home in [&old, &new] {
        home.write("home/ancor.yaml", &format!("sites: {{ rack: {site} }}"));
    }
    old.ok("host drain 127.0.0.1");
    assert_eq!(new.json("host list")[0]["is_drained"], false);
    new.write("export", &old.ok("state export"));
    new.ok("state import export");
    assert_eq!(new.json("host list")[0]["is_drained"], true);
}

#[test]
fn an_import_that_is_damaged_newer_or_in_the_way_changes_nothing() {
    let (home, whole) = (Home::new(), fixture("state.jsonl"));
    home.ok("environment add production");
    let before = home.ok("state export");
    let files = [
        ("", "is not a backup"),
        (&whole[..whole.len() / 2], "cut short"),
        (&whole.replacen("web01", "web02", 1), "does not match its digest"),
        (&whole.replacen(r#""ancor_state":1"#, r#""ancor_state":99"#, 1), "Upgrade ancor"),
        (&whole, "--replace"),
    ];
    for (text, refusal) in files {
        home.write("file", text);
        assert_has(&home.fails("state import file"), &[refusal]);
        assert_eq!(home.ok("state export"), before);
    }
    home.ok("state import file --replace");
    home.ok("token revoke first");
    home.ok("state import file");
    assert_eq!(home.list("token").len(), 0, "a backup brings no revoked token back");
}
