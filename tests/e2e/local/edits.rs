//! Tests edits to the spec of a system that is under load.

use serde_json::{Value, json};

use super::quick_start::{CLIENTS, deployed};
use crate::support::load::{during, get};
use crate::support::{Home, assert_has};

/// Changes the quick start's spec, whose balancer passes requests on to whatever it imports.
fn edit(home: &Home, change: impl FnOnce(&mut Value)) {
    let mut spec: Value = serde_yaml::from_str(&home.read("quickstart.yaml")).unwrap();
    change(&mut spec);
    spec["goals"]["guestbook"]["roles"] =
        spec["roles"].as_object().unwrap().keys().cloned().collect();
    home.write("quickstart.yaml", &spec.to_string());
}

fn up(home: &Home, options: &str) -> Value {
    home.json(&format!("up quickstart.yaml --yes {options}"))
}

fn column(home: &Home, role: &str, pointer: &str) -> Vec<Value> {
    home.instances(role).iter().map(|it| it.0.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn a_new_version_a_new_port_and_a_new_role_in_the_middle_fail_no_request() {
    let home = deployed();
    let (balancer, store) = (home.instances("balancer"), home.instances("store"));
    let failures = during(&home.endpoint(), CLIENTS, || {
        edit(&home, |spec| spec["roles"]["app"]["version"] = "2".into());
        assert_has(
            up(&home, "")["changes"][0]["reason"].as_str().unwrap(),
            &["version changes from none to 2"],
        );
        assert_eq!(column(&home, "app", "/version"), ["2"; 3]);

        edit(&home, |spec| spec["roles"]["app"]["exports"]["http"]["number"] = 9876.into());
        up(&home, "");
        assert_eq!(column(&home, "app", "/exports/http/port"), [9876; 3]);

        let apps = home.instances("app");
        edit(&home, |spec| {
            spec["roles"]["cache"] = spec["roles"]["balancer"].clone();
            spec["roles"]["cache"]["is_public"] = false.into();
            spec["roles"]["balancer"]["imports"] = json!({ "cache": "http" });
        });
        up(&home, "");
        assert_eq!(home.json(&format!("hiera {} dep_roles", balancer[0].name())), json!(["cache"]));
        assert_eq!(home.instances("app"), apps);
    });
    assert_eq!(failures, [""; 0]);
    assert_eq!((home.instances("balancer"), home.instances("store")), (balancer, store));
}

#[test]
fn three_tiers_move_to_another_site_behind_a_client_and_fail_no_request() {
    let home = Home::new();
    home.write(
        "home/ancor.yaml",
        "sites: { east: { provider: local }, west: { provider: local, capacity: 5 } }",
    );
    home.ok("init .");
    let tiers = ["balancer", "app", "store"];
    edit(&home, |spec| {
        spec["parameters"] = json!({ "at": { "type": "string", "default": "east" } });
        spec["constraints"] =
            json!(["ready(balancer) >= 1", "if ready(app@east) > 0 then ready(store@east) >= 1"]);
        spec["roles"]["client"] = spec["roles"]["balancer"].clone();
        spec["roles"]["client"]["imports"] = json!({ "balancer": "http" });
        spec["roles"]["balancer"]["is_public"] = false.into();
        tiers.iter().for_each(|role| spec["roles"][role]["sites"] = json!([{ "param": "at" }]));
    });
    up(&home, "");
    let client = home.instances("client");
    assert_has(&home.fails("up quickstart.yaml --yes --set at=west"), &["--allow-data-loss"]);
    let failures = during(&home.endpoint(), CLIENTS, || {
        let plan = up(&home, "--set at=west --allow-data-loss");
        let changes = plan["changes"].as_array().unwrap().iter();
        assert!(
            changes.filter(|it| it["action"] == "reconfigure").all(|it| it["role"] == "client")
        );
    });
    assert_eq!(failures, [""; 0]);
    assert_eq!(tiers.map(|role| column(&home, role, "/site")).concat(), ["west"; 5]);
    assert_eq!(
        (home.instances("client"), &home.list("environment")[0]["sites"]),
        (client, &json!(["local", "west"]))
    );
    assert_eq!(up(&home, "")["steps"], json!([]), "the value is kept");

    assert_has(&home.fails("instance add app"), &["the capacity of `west` (room for 5)"]);
    assert_has(&home.fails("-e other up quickstart.yaml --yes --set at=west"), &["(room for 0)"]);
}

#[test]
fn a_version_that_dies_while_it_is_watched_stops_at_its_canary_and_is_rolled_back() {
    let home = deployed();
    let (endpoint, old) = (home.endpoint(), home.instances("app"));
    edit(&home, |spec| {
        let app = &mut spec["roles"]["app"];
        (app["version"], app["rollout"]) =
            ("2".into(), json!({ "watch": "60s", "max_in_flight": "100%" }));
        let dies_after_its_first_check = "mkdir checked || kill $ANCOR_PID";
        app["implementations"]["default"]["ready"] = dies_after_its_first_check.into();
    });
    let failures = during(&endpoint, CLIENTS, || {
        assert_has(
            &home.fails("up quickstart.yaml --yes"),
            &["at its ready step", "into its watch"],
        );
        let stages = column(&home, "app", "/stage");
        assert_eq!(
            ["deploy", "error", "undefined"]
                .map(|stage| stages.iter().filter(|it| *it == stage).count()),
            [3, 1, 2]
        );
        home.ok("environment rollback");
    });
    assert_eq!((failures, home.instances("app")), (vec![], old));
    assert_has(&get(&endpoint, "/").unwrap(), &["served by"]);
}

#[test]
fn an_upgrade_within_two_constraints_rolls_one_at_a_time_or_names_them_both() {
    let home = Home::new();
    let spec = |version: u32, most: u32| {
        format!(
            "constraints:
  - instances(app) <= {most}
  - ready(app) >= 3
goals: {{ it: {{ roles: [app] }} }}
roles:
  app:
    min: 3
    version: {version}
    rollout: {{ max_unavailable: 1, max_in_flight: 100% }}
    implementations:
      it: {{ configure: echo +$ANCOR_INDEX >>$HOME/seen, terminate: echo -$ANCOR_INDEX >>$HOME/seen }}"
        )
    };
    home.up(&spec(1, 4));
    home.write("seen", "");
    home.up(&spec(2, 4));
    assert_eq!(home.read("seen").replace('\n', ""), "+1-1+2-2+3-3");

    home.write("spec.yaml", &spec(3, 3));
    insta::assert_snapshot!(home.fails("environment plan spec.yaml"));
    home.up(&spec(2, 3));
    assert_has(
        &home.fails("instance replace_all app"),
        &["spec.yaml:2:5", "`instances(app) <= 3` and `ready(app) >= 3`"],
    );
}
