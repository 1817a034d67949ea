//! Tests the output of `ancor schema` with an independent JSON Schema validator.

use std::fs;
use std::process::Output;

use crate::support::{CHECKOUT, Home, assert_has, provided, succeeded};

fn validate(home: &Home, arguments: &[&str]) -> Output {
    home.write("schema.json", &home.ok("schema"));
    home.program(&provided::python_tool("schema", "check-jsonschema"))
        .args(arguments)
        .output()
        .unwrap()
}

#[test]
#[ignore = "needs check-jsonschema"]
fn the_schema_is_valid_and_every_example_fits() {
    let home = Home::new();
    succeeded(validate(&home, &["--check-metaschema", "schema.json"]));
    let examples = fs::read_dir(format!("{CHECKOUT}/arml-examples")).unwrap();
    let examples: Vec<_> = examples.map(|it| it.unwrap().path().display().to_string()).collect();
    assert!(examples.len() >= 7);
    let examples = examples.iter().map(String::as_str);
    succeeded(validate(
        &home,
        &Vec::from_iter(["--schemafile=schema.json"].into_iter().chain(examples)),
    ));
}

#[test]
#[ignore = "needs check-jsonschema"]
fn the_schema_agrees_with_the_checker_on_loose_spellings_and_on_mistakes() {
    let home = Home::new();
    let channel = "exports: { it: { type: single_port, protocol: tcp } }";
    let loose = [
        "min: '2', is_public: yes, x-note: 1".to_owned(),
        "min: { param: count }, repair: never, rollout: { max_in_flight: 25%, watch: 30 }".into(),
        "implementations: { it: role::ecommerce::weblb::haproxy }".into(),
        channel.replace("tcp", "TCP, number: '80'"),
    ];
    let wrong = [
        ("mni: 2".to_owned(), "mni"),
        ("min: many".into(), "many"),
        ("min: -1".into(), "-1"),
        ("is_public: perhaps".into(), "perhaps"),
        ("volumes: { it: { path: /data } }".into(), "size"),
        ("rollout: { watch: soon }".into(), "soon"),
        (channel.replace("tcp", "icmp"), "icmp"),
        (channel.replace("tcp", "tcp, number: 70000"), "70000"),
    ];
    let judge = |role: &str| {
        let head = "parameters: { count: { type: integer, default: 2 } }";
        home.write("spec.yaml", &format!("{head}\nroles: {{ a: {{ {role} }} }}"));
        let output = validate(&home, &["--schemafile=schema.json", "--verbose", "spec.yaml"]);
        let checked = home.command("check spec.yaml").output().unwrap();
        assert_eq!(output.status.code(), checked.status.code(), "{role}: {output:?} {checked:?}");
        output
    };
    for role in loose {
        succeeded(judge(&role));
    }
    for (role, cause) in wrong {
        let output = judge(&role);
        assert_eq!(output.status.code(), Some(1), "{role}");
        assert_has(&String::from_utf8_lossy(&output.stdout), &[cause]);
    }
}
