//! Tests which addresses a server may listen on, and which requests it accepts.

use std::net::TcpListener;

use super::deployed;
use crate::support::server::{Answer, Server, write_certificates};
use crate::support::{Home, assert_has, eventually, failed, succeeded};

#[test]
fn without_tokens_it_answers_no_foreign_host_or_origin() {
    let (home, server) = deployed("--no-auth");
    let (api, before) = (&server.api, home.ok("state export"));
    let port = api.url.rsplit(':').next().unwrap();
    let foreign = [
        ("host", format!("rebound.example:{port}")),
        ("host", "localhost.example".into()),
        ("host", "127.0.0.1.example".into()),
        ("origin", "https://pages.example".into()),
        ("origin", "http://127.0.0.1:1".into()),
        ("origin", "null".into()),
    ];
    for (name, value) in foreign {
        for route in ["GET /v1/instances", "POST /v1/instances/back/replace_all"] {
            Answer::to(api.request(route).header(name, &value)).expect(403);
        }
    }
    assert_eq!(home.ok("state export"), before);
    let own = [("host", "localhost:3000"), ("host", "[::1]"), ("origin", api.url.as_str())];
    for (name, value) in own {
        Answer::to(api.request("GET /v1/instances").header(name, value)).expect(200);
    }
}

#[test]
fn beyond_loopback_it_needs_tokens_and_tls_or_the_flag() {
    let home = Home::new();
    // 192.0.2.1 is reserved for documentation, so the server can never actually bind to it.
    let serve = |options| home.fails(&format!("serve --listen 192.0.2.1:3000 {options}"));
    assert_has(&serve("--no-auth --allow-plain-http"), &["--no-auth would let anyone"]);
    assert_has(&serve(""), &["in the clear", "--tls-cert", "--allow-plain-http"]);
    assert_has(&serve("--allow-plain-http"), &["listen on 192.0.2.1:3000"]);
    assert_has(&serve("--tls-cert a --tls-key b"), &["cannot use a and b"]);
    assert_has(&home.fails("serve --listen 3000"), &["like 127.0.0.1:3000"]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    assert_has(
        &home.fails(&format!("serve --listen {}", taken.local_addr().unwrap())),
        &["in use"],
    );
    assert!(!home.path("home/first-token").exists());
}

#[test]
fn the_server_serves_tls_from_files_and_reads_them_again_on_sighup() {
    let home = Home::new();
    write_certificates(&home, "127.0.0.1");
    let server = Server::start(&home, "--tls-cert cert.pem --tls-key key.pem");
    let list = || server.api.command(&home, "environment list --ca-file ca.pem").output().unwrap();
    assert!(server.api.url.starts_with("https://"));
    succeeded(list());
    let plain = server.api.url.replace("https", "http");
    assert_has(&home.fails(&format!("--server {plain} environment list")), &["scheme"]);

    write_certificates(&home, "127.0.0.1");
    assert_has(&failed(list()), &["certificate", "--ca-file"]);
    server.signal("HUP");
    eventually(|| list().status.success());
    home.write("key.pem", "cut short");
    server.signal("HUP");
    eventually(|| server.log().contains("keeping the certificate"));
    succeeded(list());
}
