//! Tests the Docker client's settings against a fake engine that speaks TLS and is newer than the
//! tests' real engine.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use serde_json::{Value, json};

use crate::support::server::write_certificates;
use crate::support::{CHECKOUT, Home, assert_has, failed};

/// The SHA-256 of `remote`. The Docker client stores the context `remote` under this name.
const REMOTE: &str = "b71199ebd070b36beab7317920c2c2f1d777df8d05e5527d8458fda57cb17a7a";

#[test]
fn tls_contexts_and_registry_logins_are_followed_and_routed_traffic_is_allowed() {
    let home = Home::for_foreign_state();
    write_certificates(&home, "127.0.0.1");
    let mut python = home.program("python3");
    python.args([&format!("{CHECKOUT}/tests/labs/fake_engine.py"), "."]);
    let mut engine = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(engine.stdout.take().unwrap()).lines().map(Result::unwrap);
    let host = format!("tcp://127.0.0.1:{}", said.next().unwrap());
    let mut next_to = |path: &str| {
        let mut requests = said.by_ref().map(|it| serde_json::from_str::<Value>(&it).unwrap());
        requests.find(|it| it["path"].as_str().unwrap().ends_with(path)).unwrap()
    };
    home.write("spec.yaml", "roles: { a: { implementations: { it: { configure: 'true' } } } }");
    let up = |settings: &str, variables: &[(&str, &str)]| {
        home.write(
            "home/ancor.yaml",
            &format!("sites: {{ docker: {{ provider: docker, {settings} }} }}"),
        );
        let mut command = home.command("up spec.yaml --yes --site docker --retries 0");
        for name in ["HOST", "CONTEXT", "CONFIG", "TLS", "TLS_VERIFY", "CERT_PATH"] {
            command.env_remove(format!("DOCKER_{name}"));
        }
        failed(command.envs(variables.iter().copied()).output().unwrap())
    };

    assert_has(
        &up("image: present", &[("DOCKER_HOST", &host), ("DOCKER_TLS", "1")]),
        &["without DOCKER_TLS_VERIFY"],
    );
    assert_has(&up("image: present", &[("DOCKER_HOST", "ssh://127.0.0.1")]), &["`ssh -L`"]);
    assert_has(&up("image: present", &[("DOCKER_CONTEXT", "remote")]), &["no context `remote`"]);

    let meta = json!({ "Name": "remote", "Endpoints": { "docker": { "Host": host, "SkipTLSVerify": false } } });
    home.write(&format!(".docker/contexts/meta/{REMOTE}/meta.json"), &meta.to_string());
    for file in ["ca.pem", "cert.pem", "key.pem"] {
        home.write(&format!(".docker/contexts/tls/{REMOTE}/docker/{file}"), &home.read(file));
    }
    let config = json!({
        "currentContext": "remote",
        "auths": { "https://registry.example.org": { "auth": BASE64_STANDARD.encode("stored:a:b") } },
        "credHelpers": { "helped.example.org": "test" },
    });
    home.write(".docker/config.json", &config.to_string());
    home.write(
        "bin/docker-credential-test",
        "#!/bin/sh\necho \"{\\\"Username\\\": \\\"$(cat)\\\", \\\"Secret\\\": \\\"c\\\"}\"",
    );
    fs::set_permissions(home.path("bin/docker-credential-test"), fs::Permissions::from_mode(0o755))
        .unwrap();
    let path = format!("{}:{}", home.path("bin").display(), std::env::var("PATH").unwrap());
    let logins = [
        ("registry", json!(["stored", "a:b"])),
        ("helped", json!(["helped.example.org", "c"])),
        ("other", json!([null, null])),
    ];
    for (registry, login) in logins {
        assert_has(
            &up(&format!("image: {registry}.example.org/app"), &[("PATH", &path)]),
            &["could not pull"],
        );
        let header = next_to("/images/create")["login"]
            .as_str()
            .unwrap_or_default()
            .replace('+', "-")
            .replace('/', "_");
        let sent: Value =
            serde_json::from_slice(&BASE64_URL_SAFE.decode(header).unwrap()).unwrap_or_default();
        assert_eq!(json!([sent["username"], sent["password"]]), login);
    }

    let without_mmdebstrap = [("PATH", "bin")];
    assert_has(&up("", &without_mmdebstrap), &["could not pull", "mmdebstrap"]);
    let error = up("mmdebstrap_fallback: false", &without_mmdebstrap);
    assert!(error.contains("could not pull") && !error.contains("mmdebstrap"), "{error}");

    fs::remove_dir_all(home.path(".docker")).unwrap();
    let variables =
        [("DOCKER_HOST", &host[..]), ("DOCKER_TLS_VERIFY", "1"), ("DOCKER_CERT_PATH", ".")];
    assert_has(&up("image: present", &variables), &["could not create the network"]);
    assert_has(
        next_to("/networks/create")["body"].as_str().unwrap(),
        &[r#"gateway_mode_ipv4":"nat-unprotected""#],
    );
    drop(engine.stdin.take());
    engine.wait().unwrap();
}
