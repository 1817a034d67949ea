//! Imports the Compose example, and runs it with no edit.

use std::time::Duration;

use super::backups::round_trip;
use super::home_with;
use crate::support::load::{Connection, Post, during, get};
use crate::support::registry::Registry;
use crate::support::{Home, assert_has, eventually, succeeded};

pub const UP: &str = "up out/spec.yaml --values out/secrets.yaml --yes";
const DB_PASSWORD: &str = "correct-horse";

/// Fills a registry, and imports the example to the folder `out`.
pub fn import_example(home: &mut Home) -> Registry {
    let registry = Registry::start(home);
    registry.push_example(home);
    home.set("DB_PASSWORD", DB_PASSWORD);
    home.ok("init compose app");
    // A retry would hide a failed request.
    let strict =
        home.read("app/nginx.conf").replace("proxy_pass", "proxy_next_upstream off; proxy_pass");
    home.write("app/nginx.conf", &strict);
    home.ok("import compose app/compose.yaml --out out");
    assert!(!home.read("out/spec.yaml").contains(DB_PASSWORD));
    registry
}

/// The note passes through all five roles.
pub fn store_note(address: &str, note: &str) {
    let post = || Connection::open(address)?.request("POST", "/notes", note, Duration::ZERO);
    assert_eq!(post().unwrap(), "queued\n");
    eventually(|| get(address, "/notes").is_ok_and(|it| it.contains(note)));
}

/// Whether the first instance of a role can open a connection, from inside its container.
pub fn reaches(home: &Home, role: &str, address: &str) -> bool {
    super::connects(home, &home.instances(role)[0], address)
}

#[test]
#[ignore = "needs Docker"]
fn the_example_runs_unedited_and_a_rollback_finds_its_image_after_the_tag_has_moved() {
    let mut home = home_with("");
    let registry = import_example(&mut home);
    let home = &home;
    home.ok(UP);
    let endpoints = home.json("environment show")["endpoints"].clone();
    assert_eq!(endpoints.as_array().unwrap().len(), 1, "the queue's port was only on loopback");
    let address = home.endpoint();
    store_note(&address, "first");
    assert!(reaches(home, "web", "db:5432") && reaches(home, "web", "queue:6379"));
    assert!(!reaches(home, "db", &home.instances("queue")[0].address("tcp6379")));
    assert_eq!(home.json(&UP.replace("--yes", "--dry-run"))["steps"], serde_json::json!([]));

    registry.push_notes(home, 2);
    const ANY: Post = Post { path: "/", pause: Duration::ZERO, expected: "version" };
    let failures =
        during(&address, &[ANY, Post { pause: Duration::from_millis(300), ..ANY }], || {
            assert_has(&home.ok(UP), &["notes:1 has moved from"]);
            assert_has(&get(&address, "/").unwrap(), &["version 2"]);
            registry.delete("notes");
            home.ok("environment rollback");
            assert_has(&get(&address, "/").unwrap(), &["version 1"]);
        });
    assert_eq!(failures, [""; 0]);

    home.ok("instance replace_all db --allow-downtime");
    store_note(&address, "second");
    assert_eq!(get(&address, "/notes").unwrap(), "first\nsecond\n");
    let web = home.instances("web").remove(0);
    assert_eq!(succeeded(home.exec(&web, "id -un; pwd")), "nobody\n/app\n");
    assert_has(&home.ok(&format!("instance logs {}", web.name())), &["POST /notes"]);
    assert_eq!(home.drift(), [""; 0]);
    hooks_and_jobs_run_in_containers(home);
}

fn hooks_and_jobs_run_in_containers(home: &Home) {
    let mut spec: serde_json::Value = serde_yaml::from_str(&home.read("out/spec.yaml")).unwrap();
    let db = &mut spec["roles"]["db"]["implementations"]["default"];
    db["backup"] = "echo saved >$ANCOR_BACKUP_DIR/it".into();
    db["restore"] = "grep -x saved $ANCOR_BACKUP_DIR/it".into();
    spec["jobs"]["who"] =
        serde_json::json!({ "role": "web", "run": "id -un; pwd; echo $ANCOR_JOB" });
    home.write("out/spec.yaml", &spec.to_string());
    let before = home.instances("db");
    home.ok(UP);
    assert_eq!(home.instances("db"), before);
    assert_eq!(home.ok("job run who -- it's"), "nobody\n/app\nwho it's\n");
    round_trip(home, "db", || {});
    assert_has(&home.ok(&format!("instance logs {}", before[0].name())), &["saved"]);
}
