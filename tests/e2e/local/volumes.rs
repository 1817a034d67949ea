//! Tests volumes, and what remains after an environment with volumes is removed.

use serde_json::json;

use crate::support::{Home, assert_has, succeeded};

const SPEC: &str = r#"
parameters: { pin: { type: string, secret: true } }
goals: { one: { roles: [db] } }
roles:
  db:
    exports: { x: { type: single_port, protocol: udp, secrets: [password] } }
    volumes: { data: { path: /data, size: 2GiB } }
    data: { pin: { param: pin } }
    implementations: { it: { configure: echo >>"$ANCOR_VOLUME_DATA/lives", stateful: true } }"#;

fn home() -> Home {
    let home = Home::new();
    home.write("home/ancor.yaml", "sites: { other: { provider: local } }");
    home.write("spec.yaml", SPEC);
    home.ok("up spec.yaml --yes --set pin=1234 --site other");
    home
}

/// Returns how many instances have used the volume, and the current instance's secrets.
fn seen(home: &Home, role: &str) -> (usize, serde_json::Value) {
    let it = &home.instances(role)[0];
    let data = home.json(&format!("hiera {} --reveal", it.name()));
    let lives = format!("cat {}/lives", data["ancor"]["volumes"]["data"]["path"]);
    (succeeded(home.exec(it, &lives)).len(), json!([data["exports"]["x"]["secrets"], data["pin"]]))
}

#[test]
fn data_and_its_secrets_survive_a_replacement_a_removal_and_a_rename() {
    let home = home();
    let (_, secrets) = seen(&home, "db");
    assert_has(&home.fails("instance replace_all db"), &["volume", "--allow-downtime"]);
    assert_has(
        &home.ok("instance replace_all db --allow-downtime"),
        &["Downtime", "gets the volume"],
    );
    assert_eq!(seen(&home, "db"), (2, secrets.clone()));

    assert_has(&home.ok("down --yes"), &["is kept", "Removed the environment"]);
    assert_eq!(
        (&home.list("environment")[0]["state"], home.list("instance").len()),
        (&json!("removed"), 0)
    );
    home.ok("down --yes");
    home.up(SPEC);
    assert_eq!(seen(&home, "db"), (3, secrets.clone()));

    home.up(&SPEC.replace("[db]", "[sql]").replace("  db:", "  sql:\n    renamed_from: db"));
    assert_eq!(seen(&home, "sql"), (4, secrets));
    assert_eq!(home.list("volume").len(), 1);
}

#[test]
fn only_a_purge_deletes_one_and_the_last_takes_a_removed_environment_with_it() {
    let home = home();
    let purge = format!("volume purge {} --yes", home.list("volume")[0]["name"].as_str().unwrap());
    assert_has(&home.fails(&purge), &[home.instances("db")[0].name(), "Remove that instance"]);
    assert_has(&home.fails("volume purge data --yes"), &["there is no volume `data`"]);
    for (edit, refusal) in
        [("size: 1GiB } }", "cannot shrink"), ("size: 2GiB } }\n    sites: [local]", "`failover`")]
    {
        home.write("edit.yaml", &SPEC.replace("size: 2GiB } }", edit));
        assert_has(
            &home.fails("up edit.yaml --yes --allow-downtime --allow-data-loss"),
            &[refusal],
        );
    }

    home.up(&SPEC.replace("  db:", "  db:\n    min: 0"));
    assert_eq!(home.list("volume")[0]["state"], "kept");
    home.ok("environment protect production");
    assert_has(&home.fails(&purge), &["protected"]);
    home.ok("environment protect production --off");
    home.write("spec.yaml", SPEC);
    home.ok("environment plan spec.yaml");
    let unasked = home.fails(purge.trim_end_matches(" --yes"));
    assert_has(&unasked, &["no terminal to confirm on", "--yes"]);
    home.ok(&purge);
    assert_has(&home.fails("environment commit"), &["stale"]);
    home.up(SPEC);
    assert_eq!(seen(&home, "db").0, 1);

    home.ok("down --yes");
    home.ok(&format!("volume purge {} --yes", home.list("volume")[0]["name"].as_str().unwrap()));
    assert_eq!(home.list("environment").len(), 0);
    assert!(!succeeded(home.program("ls").arg("home").output().unwrap()).contains("volumes"));
}

#[test]
fn a_role_comes_back_to_the_volume_that_it_last_used() {
    let home = home();
    let first = home.instances("db").remove(0);
    home.ok("instance add db");
    home.ok(&format!("instance remove {}", first.name()));
    let volumes = home.instances("db")[0].0["volumes"].clone();
    home.ok("down --yes");
    home.up(SPEC);
    assert_eq!(home.instances("db")[0].0["volumes"], volumes);
    let plan =
        home.up(&SPEC.replace("{ data: { path", "{ other: { path").replace("_DATA", "_OTHER"));
    assert_has(&plan["notes"].to_string(), &["starts WITHOUT the data in"]);
}

#[test]
fn a_name_that_a_rename_has_freed_gets_new_secrets_and_one_with_data_is_not_taken() {
    let home = home();
    let (_, secrets) = seen(&home, "db");
    let body = SPEC.split_once("  db:").unwrap().1;
    let spec = |roles: &[&str]| {
        let roles: String = roles.iter().map(|it| format!("\n  {it}{body}")).collect();
        format!("parameters: {{ pin: {{ type: string, secret: true }} }}\nroles:{roles}")
    };
    home.up(&spec(&["orders:\n    renamed_from: db"]));
    home.up(&spec(&["orders:", "db:"]));
    assert!(seen(&home, "orders").1 == secrets && seen(&home, "db").1 != secrets);

    home.up(&spec(&["orders:"]));
    home.write("spec.yaml", &spec(&["db:\n    renamed_from: orders"]));
    assert_has(&home.fails("up spec.yaml --yes"), &["has left the volume"]);
}
