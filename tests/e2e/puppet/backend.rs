//! Tests the module for Puppet masters, and exported data, under each version of Puppet.

use serde_json::{Value, json};

use super::{apply, versions};
use crate::support::server::Server;
use crate::support::{Home, assert_has, failed, succeeded};

const SPEC: &str = "
parameters: { key: { type: string, secret: true } }
roles:
  web:
    external: { members: [{ certname: web1.test, address: 192.0.2.1 }, { certname: web2.test, address: 192.0.2.2 }] }
    data: { theme: dark, key: { param: key }, nested: { keys: [{ param: key }] } }
    implementations: { it: { profile: 'role::web', puppet_environment: next } }";

const CLASS: &str = "class role::web {
  $secrets = assert_type(Array[Sensitive[String]], [lookup('key'), lookup('nested.keys.0')])
  notice(\"role has ${secrets.map |$it| { $it.unwrap }.join(' and ')}\")
}";

const THEME: &str = "include ancor notice(\"theme is ${lookup('theme')}\")";

fn deployed() -> Home {
    let home = Home::new();
    home.ok("init puppet-module modules");
    home.write("modules/role/manifests/web.pp", CLASS);
    home.write("spec.yaml", SPEC);
    home.ok("up spec.yaml --yes --set key=a%{b}c");
    home
}

fn arguments(home: &Home, hierarchy: &str) -> Vec<String> {
    let path = |it: &str| home.path(it).display().to_string();
    [
        "--hiera_config".into(),
        path(hierarchy),
        "--modulepath".into(),
        path("modules"),
        "-e".into(),
        THEME.into(),
    ]
    .into()
}

#[test]
#[ignore = "needs Puppet"]
fn an_outage_fails_only_the_catalogs_of_ancors_nodes() {
    for puppet in versions() {
        let home = deployed();
        let server = Server::start(&home, "--no-auth");
        assert_eq!(server.api.get("/v1/enc/web1.test")["environment"], "next");
        home.write("data/common.yaml", "theme: plain");
        let ancor = json!({ "name": "ancor", "lookup_key": "ancor::hiera", "options": { "url": server.api.url } });
        let common = json!({ "name": "common", "data_hash": "yaml_data", "path": "common.yaml" });
        home.write(
            "hiera.yaml",
            &json!({ "version": 5, "hierarchy": [ancor, common] }).to_string(),
        );
        let arguments = arguments(&home, "hiera.yaml");
        let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
        let run = |certname, facts: Value| apply(&home, &puppet, certname, facts, &arguments);
        assert_has(
            &succeeded(run("web1.test", json!({}))),
            &["theme is dark", "role has a%{b}c and a%{b}c"],
        );

        // The master has never seen any of these three nodes.
        drop(server);
        assert_has(&succeeded(run("mail.test", json!({}))), &["theme is plain"]);
        assert_has(&failed(run("web2.test", json!({}))), &["ancor: cannot look up web2.test"]);
        assert_has(
            &failed(run("new-1a2b3c4d", json!({ "ancor": { "role": "new" } }))),
            &["cannot look up"],
        );

        // A master that has never had an answer cannot tell the nodes apart.
        std::fs::remove_dir_all(home.path("puppet/vardir/ancor")).unwrap();
        assert_has(&failed(run("mail.test", json!({}))), &["cannot look up"]);
    }
}

#[test]
#[ignore = "needs Puppet"]
fn exported_files_give_a_node_its_classes_and_sensitive_secrets() {
    let home = deployed();
    home.ok("environment export --out out --reveal");
    let arguments = arguments(&home, "out/hiera.yaml");
    for puppet in versions() {
        let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
        let said = succeeded(apply(&home, &puppet, "web1.test", json!({}), &arguments));
        assert_has(&said, &["theme is dark", "role has a%{b}c and a%{b}c"]);
    }
}
