//! Tests that real Puppet correctly reads the data that `ancor` gives it.

use std::fs::File;

use serde_json::{Value, json};

use super::home_on_shared_image;
use crate::support::{assert_has, conformance, succeeded};

/// Values that Hiera would interpolate, or that Ruby's YAML would not read as text.
const AWKWARD: &str =
    r#"{ braces: "a%{x}b", no: no, time: 22:22, "%{key}": ["%{lookup('classes')}", "100% %{"] }"#;

fn awkward() -> Value {
    json!({ "braces": "a%{x}b", "no": "no", "time": "22:22", "%{key}": ["%{lookup('classes')}", "100% %{"] })
}

/// Writes what the three lookup functions return to /seen.json.
const READER: &str = r#"
class role::weblb::default {
  $seen = {
    'exports' => hiera('exports'), 'imports' => hiera('imports'), 'classes' => lookup('classes'),
    'old' => hiera('awkward'), 'new' => lookup('awkward'), 'instances' => lookup('instances', undef, undef, 'none'),
  }
  file { '/seen.json': content => inline_template('<%= require "json"; JSON.generate(@seen) %>') }
}"#;

#[test]
#[ignore = "needs Docker"]
fn puppet_reads_compiled_data_and_an_instances_data_intact() {
    let home = home_on_shared_image("module_path: [../shelf]");
    home.write("shelf/role/manifests/weblb/default.pp", READER);
    home.up(&format!("roles: {{ weblb: {{ data: {{ awkward: {AWKWARD} }} }} }}"));
    let instance = home.instances("weblb").remove(0);
    let seen = || {
        serde_json::from_str::<Value>(&succeeded(home.exec(&instance, "cat /seen.json"))).unwrap()
    };
    assert_eq!(
        [&seen()["old"], &seen()["new"], &seen()["instances"]],
        [&awkward(), &awkward(), &json!("none")]
    );
    assert_has(
        &succeeded(home.exec(&instance, "cat /etc/facter/facter.conf")),
        &["blocklist: [EC2"],
    );

    home.write(
        "figure.yaml",
        &format!(
            "roles:
  weblb:
    exports: {{ http: {{ type: single_port, protocol: tcp, number: 80 }} }}
    imports: {{ webapp: http }}
    data: {{ awkward: {AWKWARD} }}
  webapp: {{ min: 3, exports: {{ http: {{ type: single_port, protocol: tcp }} }} }}"
        ),
    );
    home.ok("compile figure.yaml --out out");
    succeeded(home.program("tar").args(["cf", "out.tar", "out"]).output().unwrap());
    let mut unpack = home.command(&format!("instance exec {} -- tar x", instance.name()));
    succeeded(unpack.stdin(File::open(home.path("out.tar")).unwrap()).output().unwrap());
    let model: Value = serde_json::from_str(&home.read("out/model.json")).unwrap();
    let (apps, balancer) = model["instances"].as_array().unwrap().split_at(3);

    let apply_in = |domain: &str| {
        let apply = format!(
            "rm /seen.json; puppet apply --detailed-exitcodes --strict_variables --hiera_config $PWD/out/hiera.yaml \
             --modulepath ../modules --certname {}{domain} -e \"hiera_include('classes')\"",
            balancer[0]["name"].as_str().unwrap()
        );
        home.exec(&instance, &apply)
    };
    let stranger = apply_in(".example.org");
    assert_eq!(stranger.status.code(), Some(1), "{stranger:?}");
    assert!(String::from_utf8_lossy(&stranger.stderr).contains("classes"), "{stranger:?}");

    let applied = apply_in("");
    assert_eq!(applied.status.code(), Some(2), "{applied:?}");
    let seen = seen();
    assert_eq!([&seen["old"], &seen["new"]], [&awkward(); 2]);
    assert_eq!(seen["classes"], json!(["role::weblb::default"]));
    assert_eq!(seen["exports"], json!({ "http": { "port": 80, "protocol": "tcp" } }));
    assert_eq!(seen["instances"].as_object().unwrap().len(), 4);
    let member = |app: &Value| {
        let fields = json!({
            "ip_address": app["ip_address"], "index": app["index"], "http": app["exports"]["http"],
            "stage": "deploy", "planned_stage": "deploy", "ancor_stage": "deploy", "ancor_planned_stage": "deploy",
        });
        (app["name"].as_str().unwrap().to_owned(), fields)
    };
    assert_eq!(seen["imports"], json!({ "webapp": apps.iter().map(member).collect::<Value>() }));
}

#[test]
#[ignore = "needs Docker"]
fn the_puppet_configurer_conforms() {
    let home = home_on_shared_image("");
    let class = "class role::a {
      file { '/var/lib/ancor/work/seen': content => lookup('text') }
      -> exec { 'planted': command => '/bin/test -e /var/lib/ancor/work/mended' }
    }";
    home.write("modules/role/manifests/a.pp", class);
    conformance::configurer(&home, "{ profile: 'role::a', reload: 'true' }");
}

#[test]
#[ignore = "needs Docker"]
fn a_class_without_reload_restarts_one_instance_at_a_time() {
    let home = home_on_shared_image("");
    home.write("modules/role/manifests/app/default.pp", "class role::app::default {}");
    let defaults = "drain: rm /up; date +%s%N >/down\nready: test -e /up || date +%s%N >/up";
    home.write("modules/role/manifests/app/default.ancor.yaml", defaults);
    home.up("roles:
  app: { min: 2, imports: { db: x } }
  db: { exports: { x: { type: single_port, protocol: udp } }, implementations: { it: { configure: 'true' } } }");
    home.ok("instance add db");
    let apps = home.instances("app");
    let times: String = apps.iter().map(|app| succeeded(home.exec(app, "cat /down /up"))).collect();
    assert!(times.lines().count() == 4 && times.lines().is_sorted(), "{times}");
}

#[test]
#[ignore = "needs Docker"]
fn a_secret_is_sensitive_and_stays_out_of_what_a_careless_class_prints() {
    let home = home_on_shared_image("");
    let class = r#"class role::a::default (Sensitive[String] $token) {
      $password = assert_type(Sensitive[String], lookup('exports.x.secrets.password'))
      file { '/seen': content => $token }
      notice("wrapped ${token}, unwrapped ${token.unwrap} and ${password.unwrap}")
      exec { 'careless': command => "/bin/echo ${token.unwrap}; /bin/false", provider => shell }
    }"#;
    home.write("modules/role/manifests/a/default.pp", class);
    home.write(
        "spec.yaml",
        "parameters: { token: { type: string, secret: true } }
roles:
  a:
    exports: { x: { type: single_port, protocol: udp, secrets: [password] } }
    data: { 'role::a::default::token': { param: token } }",
    );
    let error = home.fails("up spec.yaml --yes --retries 0 --set token=pl4nted%{x}");
    let it = home.instances("a").remove(0);
    assert_eq!(succeeded(home.exec(&it, "cat /seen")), "pl4nted%{x}");
    let printed = [
        error,
        home.ok(&format!("instance logs {}", it.name())),
        home.ok("task list"),
        home.ok("state export"),
    ];
    for text in &printed[..2] {
        assert_has(text, &["wrapped Sensitive [value redacted], unwrapped [secret] and [secret]"]);
    }
    assert!(!printed.concat().contains("pl4nted"));
    assert_eq!(
        home.program("grep").args(["-rqaF", "pl4nted", "home"]).status().unwrap().code(),
        Some(1)
    );
}
