//! Tests the routes that a Puppet master calls.

use serde_json::{Value, json};

use super::deployed;
use crate::support::server::{Answer, Server};
use crate::support::{Home, assert_has, rig};

/// Two hosts whose certnames start alike, and a third that imports them.
pub const EXTERNAL: &str = r#"
roles:
  web_east:
    external: { members: [{ certname: web01.dc1, address: 192.0.2.1 }] }
    exports: { http: { type: single_port, protocol: tcp, number: 8080 } }
    imports: { db: sql }
    data: { motto: "east %{facts.x} é" }
  web_west:
    external: { members: [{ certname: web01.dc2, address: 198.51.100.1 }] }
    exports: { http: { type: single_port, protocol: tcp, number: 8081 } }
    data: { motto: west }
  db:
    external: { members: [{ certname: db01.dc1, address: 192.0.2.9 }] }
    exports: { sql: { type: single_port, protocol: tcp, number: 5432 } }
"#;

#[test]
fn a_lookup_is_never_stale_and_names_no_member_that_is_not_ready() {
    let (home, server) = deployed("");
    let (api, name) =
        (server.api.granted(&["hiera"], None), home.instances("front")[0].name().to_owned());
    let path = format!("/v1/hiera/{name}");
    let mut data = api.get(&path);
    assert_eq!(data, home.json(&format!("hiera {name}")));
    assert_eq!(api.get(&format!("{path}/imports")), data["imports"]);
    assert_eq!(
        data.as_object_mut().unwrap().remove("instances").unwrap().as_object().unwrap().len(),
        3
    );
    assert_eq!(api.get(&format!("{path}?without=instances")), data);
    let missing =
        |path: &str| api.call(&format!("GET {path}")).expect(404)["missing"]["kind"].clone();
    assert_eq!(missing("/v1/hiera/other.example.org"), "instance");
    assert_eq!(missing(&format!("{path}/none")), "key");
    assert_eq!(missing(&format!("{path}?environment=none")), "environment");

    let mut adding = rig::hold(&home, || home.spawn("instance add back"));
    assert_eq!(rig::members(&api.get(&path)), rig::members(&data));
    rig::release(&home);
    assert!(adding.wait().unwrap().success());
    assert_eq!(rig::members(&api.get(&path)).len(), 3);
}

#[test]
fn external_members_get_data_by_their_own_certnames_and_nothing_is_touched() {
    let home = Home::new();
    let server = Server::start(&home, "--no-auth");
    let api = &server.api;
    home.write("spec.yaml", EXTERNAL);
    assert_has(&home.ok("environment plan spec.yaml"), &["touch no host"]);
    api.call("GET /v1/hiera/web01.dc1").expect(404);
    assert_eq!(home.json("hiera web01.dc2 motto"), "west");
    home.ok("environment commit");

    assert_eq!(api.get("/v1/hiera/web01.dc1/motto"), "east %{facts.x} é");
    assert_eq!(api.get("/v1/hiera/web01.dc2/motto"), "west");
    assert_eq!(api.get("/v1/hiera/web01.dc1/imports.db.db01.dc1.ip_address"), "192.0.2.9");
    assert_eq!(api.get("/v1/hiera/web01.dc1/classes"), json!([]));
    for other in ["web01", "web01.dc3", "web01.dc1.example.org"] {
        api.call(&format!("GET /v1/hiera/{other}")).expect(404);
    }
    for line in [
        "instance add db",
        "instance replace db01.dc1",
        "instance remove db01.dc1",
        "instance exec db01.dc1 -- true",
    ] {
        assert_has(&home.fails(line), &["external"]);
    }
    assert_eq!(home.json("environment show")["sites"], json!([]));

    home.up(&EXTERNAL.replace("192.0.2.9", "192.0.2.10"));
    assert_eq!(api.get("/v1/hiera/web01.dc1/imports.db.db01.dc1.ip_address"), "192.0.2.10");
    assert_eq!(api.get("/v1/hiera/db01.dc1/ancor.ip_address"), "192.0.2.10");

    assert_has(&home.ok("-e staging up spec.yaml --yes"), &["db01.dc1 is also in `production`"]);
    assert_has(&api.call("GET /v1/hiera/db01.dc1").expect(409).to_string(), &["in both"]);
    assert_eq!(api.get("/v1/hiera/db01.dc1/ancor.environment?environment=staging"), "staging");
}

#[test]
fn enc_and_export_give_the_published_data() {
    let home = Home::new();
    assert_has(&home.fails("enc db01.dc1"), &["there is no state", "--server"]);
    home.up(EXTERNAL);
    let plan = home.up(&format!("{EXTERNAL}    implementations: {{ it: 'role::db' }}"));
    assert_eq!(plan["changes"].as_array().unwrap().len(), 1, "a class is nothing to importers");
    let classify =
        |certname| serde_yaml::from_str::<Value>(&home.ok(&format!("enc {certname}"))).unwrap();
    assert_eq!(classify("db01.dc1")["classes"], json!(["role::db"]));
    assert_eq!(classify("db01.dc1")["parameters"]["ancor_role"], "db");
    assert_eq!(classify("other.dc1"), json!({ "classes": [], "parameters": {} }));

    home.ok("environment export --out out --prefix ancor::");
    let node: Value = serde_json::from_str(&home.read("out/data/nodes/web01.dc2.json")).unwrap();
    assert!(node.as_object().unwrap().keys().all(|key| key.starts_with("ancor::")));
    assert_eq!(node["ancor::exports"], home.json("hiera web01.dc2 exports"));
    home.up(&EXTERNAL.replace("web01.dc2", "web02.dc2"));
    home.ok("environment export --out out");
    assert!(!home.path("out/data/nodes/web01.dc2.json").exists());
    assert_has(
        &home.fails("environment export --out out --prefix a.b"),
        &["cannot start a Hiera key"],
    );
}

#[test]
fn a_report_is_kept_with_its_instance_and_leaves_a_plan_valid() {
    let home = Home::new();
    home.up(EXTERNAL);
    home.write("spec.yaml", &EXTERNAL.replace("motto: west", "motto: east"));
    home.ok("environment plan spec.yaml");
    let server = Server::start(&home, "");
    let post = |host: &str| {
        let report = format!(
            "--- !ruby/object:Puppet::Transaction::Report\nhost: {host}\nlogs:\n- status: x\n  host: y\n\
             status: unchanged\ncached_catalog_status: on_failure\n"
        );
        let request = server.api.with(None).request("POST /v1/webhook/puppet").body(report);
        Answer::to(request.basic_auth("puppet", server.api.token.as_ref())).expect(200)
    };
    assert_eq!(
        [post("db01.dc1"), post("other")],
        [json!({ "kept": true }), json!({ "kept": false })]
    );
    let report = &home.instances("db")[0].0["report"];
    assert_eq!((&report["status"], &report["cached_catalog"]), (&json!("unchanged"), &json!(true)));
    server.api.post("/v1/webhook/puppet", "application/x-yaml", "host: db01.dc1").expect(400);
    home.ok("environment commit");
}
