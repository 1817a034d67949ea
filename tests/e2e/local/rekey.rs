//! Tests `state rekey`. The simulated tests crash it, and the suite `mongodb` has two servers.

use std::collections::BTreeSet;
use std::fs;

use regex_lite::Regex;
use serde_json::{Value, json};

use crate::support::server::Server;
use crate::support::{Home, assert_has, failed, succeeded};

const OLD: &str = "the old key, of at least 32 characters";
const NEW: &str = "the new key, of at least 32 characters";

/// `db` has an output with its password. `app` logs its data, and fails while `$HOME/fail` exists.
const SPEC: &str = r#"
parameters: { token: { type: string, secret: true } }
goals: { all: { roles: [db, app] } }
roles:
  db:
    exports: { sql: { type: single_port, protocol: udp, secrets: [password] } }
    volumes: { data: { path: /data, size: 1MiB } }
    implementations: { it: { files: db, configure: cp outputs "$ANCOR_OUTPUTS" } }
  app:
    imports: { db: sql }
    data: { token: { param: token }, title: first, plain: "sealed:AAAA" }
    rollout: { watch: 0s }
    implementations: { it: { configure: 'cat $ANCOR_DATA; [ ! -e $HOME/fail ]' } }"#;

const SMALL: &str = r#"
parameters: { token: { type: string, secret: true, pattern: "[a-z]+" } }
roles:
  app: { data: { token: { param: token } }, implementations: { it: { configure: "true" } } }"#;

fn home(spec: &str) -> Home {
    let home = Home::new();
    home.write("spec.yaml", spec);
    home.write("db/outputs.hbs", r#"{"url": "db://{{exports.sql.secrets.password}}"}"#);
    home.write("new.key", NEW);
    home
}

fn sealed_texts(text: &str) -> BTreeSet<String> {
    let sealed = Regex::new("sealed:[A-Za-z0-9+/=:]{20,}").unwrap();
    sealed.find_iter(text).map(|it| it.as_str().into()).collect()
}

fn revealed(home: &Home) -> Value {
    home.json(&format!("hiera {} --reveal", home.instances("app")[0].name()))
}

#[test]
fn nothing_keeps_the_old_key_and_every_kind_of_state_stays_usable() {
    let home = home(SPEC);
    home.ok("-e removed up spec.yaml --yes --set token=in-a-tombstone");
    home.ok("-e removed down --yes");
    home.ok("up spec.yaml --yes --set token=first-token");
    home.ok("up spec.yaml --yes --set token=second-token");
    home.ok("plan spec.yaml --set token=third-token --out stored.plan");
    home.ok("-e unborn plan spec.yaml --set token=any --dry-run --out unborn.plan");
    home.write("fail", "");
    home.fails("-e failed up spec.yaml --yes --set token=unfinished --retries 0");
    fs::remove_file(home.path("fail")).unwrap();

    // The server keeps running. A token that cannot read secrets gets its value salted.
    let server = Server::start(&home, "--no-supervisor");
    let planner = server.api.granted(&["plan"], None);
    let line = "-e salted plan spec.yaml --set token=salted --out salted.plan";
    succeeded(planner.command(&home, line).output().unwrap());
    home.ok("-e salted commit --plan salted.plan");
    home.write("small.yaml", SMALL);
    home.ok("template publish small small.yaml --description Small");
    let request = "--json template request small --set token=requested";
    let request = succeeded(server.api.command(&home, request).output().unwrap());
    let request =
        serde_json::from_str::<Value>(&request).unwrap()["id"].as_str().unwrap().to_owned();

    let (old_key, data) = (home.read("home/secret.key"), revealed(&home));
    let (before, configures) = (home.ok("state export"), home.configures());
    let rekeyed = home.json("state rekey --new-key-file new.key");
    assert_eq!(
        rekeyed["environments"],
        json!(["failed", "production", "removed", "salted", request])
    );
    assert_eq!(home.read("home/secret.key"), NEW);
    assert_eq!(home.read(rekeyed["old_key_file"].as_str().unwrap()), old_key);

    let after = home.ok("state export");
    let (old, new) = (sealed_texts(&before), sealed_texts(&after));
    let salted = |all: &BTreeSet<String>| all.iter().filter(|it| it[7..].contains(':')).count();
    assert_eq!((json!(old.len()), salted(&old)), (rekeyed["secrets"].clone(), 1));
    assert_eq!((new.len(), salted(&new)), (old.len(), 1));
    for file in ["home/state.db", "home/state.db-wal"] {
        let bytes = String::from_utf8_lossy(&fs::read(home.path(file)).unwrap()).into_owned();
        assert!(old.iter().all(|it| !bytes.contains(it) && !after.contains(it)), "{file}");
    }
    // The request still records the blueprint that its environment has.
    let blueprint = |export: &str| {
        let id = Regex::new(r#"blueprint\\":\\"([0-9a-f]{32})"#).unwrap();
        id.captures(export).unwrap()[1].to_owned()
    };
    assert_ne!(blueprint(&before), blueprint(&after));

    let app = home.instances("app").remove(0);
    assert_eq!(revealed(&home), data);
    assert_eq!(server.api.get(&format!("/v1/hiera/{}", app.name()))["token"], "second-token");
    let same = home.json("plan spec.yaml --set token=second-token --dry-run");
    assert_eq!(same["steps"], json!([]));
    let log = home.ok(&format!("instance logs {}", app.name()));
    assert!(log.contains("[secret]") && !log.contains("-token"), "{log}");
    for line in ["commit --plan stored.plan", "-e unborn commit --plan unborn.plan"] {
        assert_has(&home.fails(line), &["has given the store another key since the plan was made"]);
    }
    assert_eq!(home.configures(), configures);

    home.ok("commit");
    assert_eq!(revealed(&home)["token"], "third-token");
    home.ok("environment rollback 1 --restore-secrets");
    assert_eq!(revealed(&home)["token"], "first-token");
    // Equal specs still have equal digests, whichever key they were first stored with.
    let history = home.json("environment history");
    let specs =
        BTreeSet::from_iter(history.as_array().unwrap().iter().map(|it| it["spec"].as_str()));
    assert_eq!(specs.len(), 3, "{history:#}");
    home.ok("debug replay 2 --set token=any");
    home.ok("-e failed commit");
    home.ok("-e removed up spec.yaml --yes");
    assert_eq!(home.json("-e salted plan spec.yaml --set token=salted")["steps"], json!([]));
    succeeded(server.api.command(&home, &format!("template upgrade {request}")).output().unwrap());
    let names = home.json(&format!("-e {request} instance list"));
    let line = format!("-e {request} hiera {} token --reveal", names[0]["name"].as_str().unwrap());
    assert_eq!(home.json(&line), "requested");
}

#[test]
fn a_key_that_ancor_does_not_keep_is_left_to_the_user_and_mistakes_change_nothing() {
    let home = home(SMALL);
    home.write("home/ancor.yaml", "secrets: { key_file: ../key }");
    home.write("key", OLD);
    home.write("short", "short");
    home.ok("up spec.yaml --yes --set token=kept");
    home.ok("state export before");
    for (options, message) in [
        ("none", "cannot read the new key in none"),
        ("short", "under 32 characters"),
        ("key", "already has the key"),
        ("/dev/stdin", "Save the new key in a file first"),
        ("new.key --host 127.0.0.1", "sends no key to a server"),
    ] {
        assert_has(&home.fails(&format!("state rekey --new-key-file {options}")), &[message]);
    }
    let with_variable =
        |key: &str, line: &str| home.command(line).env("ANCOR_SECRET_KEY", key).output().unwrap();
    let rekey = "state rekey --new-key-file new.key";
    assert_has(&failed(with_variable(NEW, rekey)), &["does not open the secrets of `production`"]);
    assert_eq!(home.ok("state export"), home.read("before"));

    assert_has(&home.ok(rekey), &["1 secret again, in 1 environment", "replace", "with new.key"]);
    assert_eq!(home.read("key"), OLD);
    assert_has(
        &home.fails("role scale app 2"),
        &["After `ancor state rekey`, that is the new key"],
    );
    let other = "-e other up spec.yaml --yes --set token=any";
    assert_has(&home.fails(other), &["another key, which is not in"]);
    let findings = home.command("doctor").output().unwrap().stdout;
    assert_has(&String::from_utf8_lossy(&findings), &["another key, which is not in"]);
    assert_has(&succeeded(with_variable(OLD, rekey)), &["0 secrets", "set ANCOR_SECRET_KEY"]);
    home.write("key", NEW);
    assert_eq!(revealed(&home)["token"], "kept");

    // An earlier export cannot bring the old key back, and a later one carries that protection.
    assert_has(&home.fails("state import before --replace"), &["does not open the file's secrets"]);
    home.ok("state export after");
    let restored = Home::for_foreign_state();
    restored.write("spec.yaml", SMALL);
    restored.write("home/secret.key", OLD);
    restored.ok(&format!("state import {}", home.path("after").display()));
    assert_has(&restored.fails(other), &["another key, which is not in"]);
}
