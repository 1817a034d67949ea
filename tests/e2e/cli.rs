//! Tests the commands that start no instance, and the mistakes that are refused before any starts.

use std::collections::BTreeMap;
use std::fs;

use ancor_conductor::source::folder::{self, Links};
use serde_json::{Value, json};

use crate::support::{CHECKOUT, Home, assert_has, succeeded};

const MISTAKES: &str = "roles:
  web:
    imports: { ap: http }
  app:
    min: 3
    max: 2
";

#[test]
fn check_shows_each_mistake_with_its_source_and_its_fix() {
    let home = Home::new();
    home.write("spec.yaml", MISTAKES);
    insta::assert_snapshot!(home.fails("check spec.yaml"));
    assert!(!home.path("home").exists(), "check keeps no state");
}

#[test]
fn check_speaks_json_and_github() {
    let home = Home::new();
    home.write("spec.yaml", MISTAKES);
    let output = |line| home.command(line).output().unwrap();
    let report: Value =
        serde_json::from_slice(&output("check spec.yaml none.yaml --json").stdout).unwrap();
    let summary =
        |it: &Value| json!([it["severity"], it["code"], it["file"], it["line"], it["column"]]);
    let found: Vec<_> = report["diagnostics"].as_array().unwrap().iter().map(summary).collect();
    let expected = json!([
        ["error", "unknown-role", "spec.yaml", 3, 16],
        ["error", "min-above-max", "spec.yaml", 5, 10],
        ["error", "unreadable", "none.yaml", 1, 1],
    ]);
    assert_eq!(json!(found), expected);

    home.write("spec.yaml", "roles: { \"a\\n::stop-commands::x\": }");
    let annotations = String::from_utf8(output("check spec.yaml --format github").stdout).unwrap();
    assert!(annotations.starts_with("::error file=spec.yaml,line=1,col=10,title=bad-name::"));
    assert_eq!(annotations.lines().count(), 1);
}

#[test]
fn every_example_is_plain_yaml_that_init_writes_and_check_accepts() {
    for entry in fs::read_dir(format!("{CHECKOUT}/arml-examples")).unwrap() {
        let (home, path) = (Home::new(), entry.unwrap().path());
        let name = path.file_stem().unwrap().to_str().unwrap();
        home.ok(&format!("init {name} mine"));
        let spec = format!("mine/{name}.yaml");
        assert!(serde_yaml::from_str::<Value>(&home.read(&spec)).unwrap()["roles"].is_object());
        assert_has(&home.ok(&format!("check {spec}")), &["0 errors, 0 warnings"]);
        assert_has(&home.fails(&format!("init {name} mine")), &["exists already"]);
    }
    assert_has(&Home::new().fails("init blgo mine"), &["did you mean `blog`?"]);
}

#[test]
fn compile_writes_the_same_bytes_each_time_and_only_over_its_own_output() {
    let home = Home::new();
    home.write("a.yaml", "roles: { a: { min: 3 }, b: }");
    home.write("b.yaml", "roles: { b: , a: { min: 3 } }");
    home.write("c.yaml", "roles: { c: }");
    for line in ["a.yaml --out one", "c.yaml --out two", "b.yaml --out two"] {
        home.ok(&format!("compile {line}"));
    }
    let [one, two] =
        ["one", "two"].map(|it| folder::read(&home.path(it), Links::Followed, &|_| true).unwrap());
    assert_eq!(one, two);
    assert_eq!(one.iter().count(), 7);
    let common: BTreeMap<String, Value> =
        serde_json::from_str(&home.read("one/data/common.json")).unwrap();
    assert_eq!(
        (common["instances"].as_object().unwrap().len(), &common["proxy_url"]),
        (4, &json!(""))
    );

    home.write("mine/hiera.yaml", "precious");
    assert_has(&home.fails("compile a.yaml --out mine"), &["hiera.yaml exists already"]);
    assert_eq!(home.read("mine/hiera.yaml"), "precious");
}

#[test]
fn what_cannot_work_is_refused_before_anything_is_created() {
    let home = Home::new();
    home.write("files/conf.hbs", "line\n{{exports.htp.port}}");
    home.write("modules/role/manifests/a/default.pp", "class role::a::default {}");
    let cases: [(&str, &str, &[&str]); 7] = [
        (MISTAKES, "", &["unknown-role", "min-above-max"]),
        (
            "roles: { a: { implementations: { it: { files: nowhere, run: x } } } }",
            "",
            &["nowhere is not a folder"],
        ),
        (
            "roles: { a: { implementations: { it: { files: files } } } }",
            "",
            &["conf.hbs", "line 2", "exports.htp.port"],
        ),
        ("roles: { b: }", "", &["there is no Puppet class `role::b::default`"]),
        ("roles: { a: }", "--site local", &["the site `local` cannot run `a`"]),
        ("roles: { a: }", "--site dokcer", &["did you mean `docker`?"]),
        (
            "roles: { a: { implementations: { it: role::wordpress::db::default } } }",
            "",
            &["needs a Docker engine", "no-engine.sock"],
        ),
    ];
    for (spec, options, expected) in cases {
        home.write("spec.yaml", spec);
        let no_engine = format!("unix://{}", home.path("no-engine.sock").display());
        let mut command = home.command(&format!("up spec.yaml --yes {options}"));
        let output = command.env("DOCKER_HOST", no_engine).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert_has(&String::from_utf8(output.stderr).unwrap(), expected);
        assert_eq!(home.json("environment list"), json!([]));
    }
}

#[test]
fn mistakes_in_the_configuration_are_reported_like_a_specs() {
    let home = Home::new();
    let config = "default_site: lba\nsites:\n  lab: { provider: dockr }\n  dev: { provider: local, cidr: 10.0.0.0/8, image: x }\n";
    home.write("other.yaml", config);
    let expected =
        ["did you mean `lab`?", "did you mean `docker`?", "within 127.0.0.0/8", "has no `image`"];
    assert_has(&home.fails("--config other.yaml environment list"), &expected);
}

#[test]
fn environments_are_added_listed_and_removed_by_name() {
    let home = Home::new();
    assert_eq!(home.json("instance list"), json!([]));
    home.ok("environment add staging");
    assert_has(&home.fails("environment add staging"), &["exists already"]);
    assert_has(&home.fails("environment add ../x"), &["cannot be an environment's name"]);
    assert_has(&home.fails("-e stagign role list"), &["did you mean `staging`?"]);
    assert_has(&home.fails("-e staging environment commit"), &["nothing is planned"]);
    assert_has(&home.fails("-e staging instance add app"), &["nothing is deployed"]);
    assert_eq!(home.json("environment show staging")["state"], "empty");
    home.ok("environment remove staging");
    assert_eq!(home.json("environment list"), json!([]));
    assert_eq!(home.command("role scale app").output().unwrap().status.code(), Some(2));
}

#[test]
fn doctor_fails_only_for_a_site_that_is_needed() {
    let home = Home::new();
    let doctor = || {
        let no_engine = format!("unix://{}", home.path("no-engine.sock").display());
        let output = home.command("doctor").env("DOCKER_HOST", no_engine).output().unwrap();
        assert_has(&String::from_utf8(output.stdout).unwrap(), &["needs a Docker engine"]);
        output.status.code()
    };
    assert_eq!(doctor(), Some(0));
    home.write("home/ancor.yaml", "default_site: docker");
    assert_eq!(doctor(), Some(1));
}

#[test]
fn a_mistake_in_a_site_is_named_before_anything_is_asked_of_it() {
    let home = Home::new();
    for (site, cause) in [
        ("provider: ec2, hosts: [a]", "an `ec2` site has no `hosts`"),
        ("provider: static", "hosts"),
        ("provider: static, hosts: ['-oProxyCommand=x']", "is not a host"),
        ("provider: static, hosts: [a, 'root@a:2']", "listed twice"),
        (
            "provider: static, hosts: [{ address: a, host_key: 'SHA256:abc' }]",
            "not a host's public key",
        ),
        ("provider: openstack, tags: { path: a/b }", "cannot be used as a tag"),
        ("provider: openstack, ssh: { jump: a }", "has yet to create"),
        ("provider: docker, reaches: [local]", "add `nat:`"),
        ("provider: ec2, reaches: [locl]", "there is no site `locl`"),
    ] {
        home.write("home/ancor.yaml", &format!("sites: {{ it: {{ {site} }} }}"));
        assert_has(&home.fails("environment list"), &[cause]);
    }
    home.write("spec.yaml", "roles: { a: { implementations: { it: { user_data: x } } } }");
    for (site, cause) in [
        ("openstack", "`auth_url`"),
        ("ec2", "needs a `region`"),
        ("ec2, region: a-1, endpoint: 'http://127.0.0.1:1'", "no AWS credentials"),
    ] {
        home.write("home/ancor.yaml", &format!("sites: {{ it: {{ provider: {site} }} }}"));
        assert_has(&home.fails("environment plan spec.yaml --site it"), &[cause]);
    }
}

#[test]
fn diff_shows_the_plan_and_the_waivers_that_it_needs_without_state() {
    let home = Home::new();
    home.ok("init blog old");
    home.ok("init blog new");
    assert_eq!(home.json("diff old/blog.yaml new/blog.yaml")["steps"], json!([]));
    home.write("new/blog.yaml", &home.read("old/blog.yaml").replace("min: 2", "min: 3"));
    let template = "new/modules/profile/templates/mariadb/server.cnf.epp";
    home.write(template, &(home.read(template) + "max-connections = 500\n"));
    insta::assert_snapshot!(home.ok("diff old/blog.yaml new/blog.yaml"));
    assert!(!home.path("home").exists());
}

#[test]
fn graph_draws_a_spec_in_each_format_and_keeps_its_text_as_text() {
    let home = Home::new();
    home.write(
        "spec.yaml",
        r#"roles:
  web: { is_public: true, version: "<b>\"1\" & \\", imports: { db: sql, cache: { channels: get, weak: true } } }
  db: { min: 2, sites: [east, west], imports: { db: sql }, exports: { sql: &port { type: single_port, protocol: tcp } } }
  cache: { exports: { get: *port } }"#,
    );
    insta::assert_snapshot!(
        ["dot", "mermaid"]
            .map(|format| home.ok(&format!("graph spec.yaml --format {format}")))
            .concat()
    );
    for (show, text) in
        [("roles", r#"version <b>"1" & \"#), ("instances", " at west"), ("plan", "create_network")]
    {
        home.write("it.svg", &home.ok(&format!("graph spec.yaml --show {show}")));
        let read =
            "import xml.etree.ElementTree as x; print(*x.parse('it.svg').getroot().itertext())";
        assert_has(
            &succeeded(home.program("python3").args(["-c", read]).output().unwrap()),
            &[text],
        );
    }
    home.write("spec.yaml", "roles: { a: { min: 2000 } }");
    assert_has(&home.fails("graph spec.yaml --show instances"), &["--format dot"]);
    assert!(!home.path("home").exists());
}

#[test]
fn a_constraint_that_the_counts_break_is_found_without_state_unless_it_needs_a_site() {
    let home = Home::new();
    let spec = |constraint: &str| {
        let roles =
            "goals: { it: { roles: [a, b] } }\nroles: { a: , b: { min: 3, sites: [x, y] } }";
        home.write("spec.yaml", &format!("{roles}\nconstraints: ['{constraint}']"));
    };
    for constraint in ["ready(a@local) >= 1", "ready(b@x) >= 2 * ready(b@y)"] {
        spec(constraint);
        assert_eq!(home.json("check spec.yaml")["diagnostics"], json!([]));
        home.ok("compile spec.yaml --out out");
    }
    spec("ready(b@y) >= 2");
    assert_eq!(home.json("check spec.yaml")["diagnostics"][0]["code"], "constraint-unmet");
    assert_has(
        &home.fails("compile spec.yaml --out out"),
        &["would itself break `ready(b@y) >= 2`"],
    );
}
