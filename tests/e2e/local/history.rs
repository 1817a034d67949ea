//! Tests replacing instances, rolling back changes and protecting an environment.

use serde_json::json;

use super::quick_start::{CLIENTS, deployed};
use crate::support::load::{during, get};
use crate::support::{Home, assert_has};

#[test]
fn replacing_under_load_renews_names_addresses_and_ports_but_not_indexes() {
    let home = deployed();
    let first = home.instances("app");
    let failures = during(&home.endpoint(), CLIENTS, || {
        home.ok(&format!("instance replace {}", first[1].name()));
        let second = home.instances("app");
        assert_eq!([&second[0], &second[2]], [&first[0], &first[2]]);
        assert_ne!(second[1].name(), first[1].name());
        home.ok("instance replace_all app");
    });
    assert_eq!(failures, [""; 0]);
    let last = home.instances("app");
    for key in ["name", "ip_address", "exports"] {
        assert!(first.iter().zip(&last).all(|(old, new)| old.0[key] != new.0[key]));
    }
    assert_eq!(last.iter().map(|it| it.0["index"].clone()).collect::<Vec<_>>(), [1, 2, 3]);
    assert_has(&home.fails("instance replace_all store"), &["--allow-data-loss"]);
    assert_has(&home.fails("instance replace_all ap"), &["did you mean `app`?"]);
}

#[test]
fn rollback_undoes_a_broken_version_and_a_working_one_under_load() {
    let home = deployed();
    let (endpoint, original, code) =
        (home.endpoint(), home.instances("app"), home.read("quickstart/app/app.py"));
    assert_has(&home.fails("environment rollback"), &["no earlier spec"]);
    let failures = during(&endpoint, CLIENTS, || {
        home.write("quickstart/app/app.py", "raise SystemExit('broken')");
        assert_has(&home.fails("up quickstart.yaml --yes"), &["| broken"]);
        home.ok("environment rollback");
        assert_eq!(home.instances("app"), original);

        home.write("quickstart/app/app.py", &code.replace("served by", "brought by"));
        home.ok("up quickstart.yaml --yes");
        home.ok("instance add app");
        assert_has(&get(&endpoint, "/").unwrap(), &["brought by"]);
        home.ok("environment rollback");
        assert_has(&get(&endpoint, "/").unwrap(), &["served by"]);
    });
    assert_eq!(failures, [""; 0]);
    assert_eq!(home.instances("app").len(), 4);

    let history = home.json("environment history");
    let purposes: Vec<_> = history
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["revision"], it["purpose"]]))
        .collect();
    assert_eq!(
        json!(purposes),
        json!([[1, "spec"], [3, "rollback"], [4, "spec"], [5, "scale"], [6, "rollback"]])
    );
    assert_has(&home.fails("environment rollback 2"), &["no revision 2"]);
    home.ok("environment rollback 4");
    assert_has(&get(&endpoint, "/").unwrap(), &["brought by"]);
}

const SPEC: &str = "goals: { one: { roles: [a] } }
roles: { a: { implementations: { it: { configure: test ! -e $HOME/broken } } } }";

#[test]
fn a_failed_replacement_can_be_repeated_or_rolled_back() {
    let home = Home::new();
    home.up(SPEC);
    let original = home.instances("a");
    let replace = format!("instance replace {}", original[0].name());
    home.write("broken", "");
    home.fails(&replace);
    home.fails(&replace);
    assert_eq!(home.instances("a").len(), 2);
    home.ok("environment rollback");
    assert_eq!(home.instances("a"), original);
}

#[test]
fn a_protected_environment_can_be_changed_but_not_removed_or_taken_over() {
    let home = Home::new();
    home.up(SPEC);
    home.ok("environment protect production");
    home.ok("instance add a");
    home.write("spec.yaml", &SPEC.replace("one:", "two:"));
    home.ok("environment protect production --off");
    home.ok("environment plan spec.yaml --replace-spec");
    home.ok("environment protect production");
    let refusals =
        ["down --yes --force", "up spec.yaml --yes --replace-spec", "environment commit"]
            .map(|line| home.fails(line));
    home.ok("environment protect production --off");
    assert!(refusals.iter().all(|refusal| refusal.contains("is protected")), "{refusals:?}");
    home.ok("down --yes");
}
