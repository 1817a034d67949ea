//! Tests an image that has nothing but one static binary.

use super::backups::add_repository;
use super::{docker, home_with};
use crate::support::load::get;
use crate::support::registry::{PASSWORD, Registry};
use crate::support::{Home, Instance, assert_has, eventually};

/// `REGISTRY` stands for the registry's address.
const SPEC: &str = r#"
parameters: { token: { type: string, secret: true } }
roles:
  site:
    version: "1"
    is_public: true
    exports: { http: { type: single_port, protocol: tcp, container_port: 80 } }
    imports: { setup: done, left: http, right: http }
    volumes: { pages: { path: /www/shared, size: 1GiB, shared: true } }
    data: { port: 80, motto: "it's $(true) {{x}}" }
    implementations:
      it:
        image: "REGISTRY/tiny:{{ancor.version}}"
        command: [httpd, -f, -vv, -p, "{{port}}", -h, /www]
        stop_signal: KILL
        ready: { http: /index.html }
        env: { MOTTO: "{{motto}}", a.b: "two\nlines", root: "{{motto}}\n", TOKEN: { param: token } }
        mounts: { /www/index.html: page.html, /www/token: { content: { param: token } } }
  left:
    exports: { http: { type: single_port, protocol: tcp, number: 8081, container_port: 80 } }
    implementations:
      it:
        image: "REGISTRY/tiny:1"
        command: [httpd, -f, -h, /www]
        stop_signal: KILL
        mounts: { /www/index.html: { content: "{{ancor.role}}" } }
  # Only the image's own health check can pass, and only if the volume starts with the image's page.
  right:
    exports:
      http: { type: single_port, protocol: tcp, container_port: 80 }
      unused: { type: single_port, protocol: tcp }
    volumes: { own: { path: /www, size: 1GiB } }
    implementations:
      it: { image: "REGISTRY/seeded:1", command: [httpd, -f, -h, /www], stop_signal: KILL }
  setup:
    exports: { done: { type: single_port, protocol: udp, tls: true } }
    volumes: { pages: { path: /out, size: 1GiB, shared: true } }
    implementations:
      it: { image: "REGISTRY/tiny:1", command: [cp, /ancor/data.json, /out/made], ready: { completes: true } }
jobs:
  fetch:
    image: "REGISTRY/tiny:1"
    imports: { left: http }
    command: [sh, -c]
  seed:
    image: "REGISTRY/tiny:1"
    volumes: { pages: { path: /out, size: 1GiB, shared: true } }
    command: [cp, /ancor/data.json, /out/seeded]
    before: [site]
"#;

/// Deploys the image at the home's default site, and checks what every site must do for it.
pub fn a_static_binary_works(home: &Home, registry: &Registry) {
    registry.push_scratch(home, "tiny:1", &[], &[]);
    home.write("www/index.html", "right");
    let check = r#"HEALTHCHECK CMD ["/busybox", "wget", "-qO-", "http://127.0.0.1/"]"#;
    registry.push_scratch(home, "seeded:1", &["www"], &["VOLUME /www", check]);
    home.write("page.html", "hello");
    let spec = SPEC.replace("REGISTRY", &registry.address());
    home.write("tiny.yaml", &spec.replace(r#"version: "1""#, r#"version: "2""#));
    let up = "-e tiny up tiny.yaml --yes --set token=sesame-opens";
    assert_has(&home.fails(up), &["tiny:2", "does not have it"]);
    home.write("tiny.yaml", &spec);
    let anonymous = home.command(up).env("DOCKER_CONFIG", home.path("nobody")).output().unwrap();
    assert_has(&crate::support::failed(anonymous), &["docker login 127.0.0.1"]);
    let printed = home.ok(up);
    assert!(!printed.contains("sesame-opens") && !printed.contains(PASSWORD));

    let url = home.json("-e tiny environment show")["endpoints"][0]["url"].clone();
    let address = url.as_str().unwrap().split('/').nth(2).unwrap();
    assert_eq!(get(address, "/").unwrap(), "hello");
    assert_eq!(get(address, "/token").unwrap(), "sesame-opens");
    assert_has(&get(address, "/shared/made").unwrap(), &[r#""setup""#]);
    let row = || home.json("-e tiny instance list --role site")[0].clone();
    let name = row()["name"].as_str().unwrap().to_owned();
    let variables = home.ok(&format!("-e tiny instance exec {name} -- /busybox env"));
    assert_has(
        &variables,
        &["MOTTO=it's $(true) {{x}}\n", "a.b=two\nlines\n", "TOKEN=sesame-opens\n"],
    );
    assert_has(&variables, &["root=it's $(true) {{x}}\n\n"]);
    assert_has(&variables, &["ANCOR_TLS_KEY=/ancor/tls/key.pem\n"]);
    let files = home.ok(&format!("-e tiny instance exec {name} -- /busybox cat /ancor/tls/key.pem /ancor/tls/cert.pem /ancor/tls/ca.pem"));
    assert_eq!(files.matches("-----BEGIN").count(), 3);
    // Both roles listen on one port, and may be on one host.
    for (url, page) in [("left", "left"), ("right", "right"), ("left:8081", "left")] {
        let fetched =
            home.ok(&format!("-e tiny instance exec {name} -- /busybox wget -qO- http://{url}/"));
        assert_eq!(fetched, page);
    }
    eventually(|| home.ok(&format!("-e tiny instance logs {name}")).contains("url:/token"));

    assert_has(&get(address, "/shared/seeded").unwrap(), &[r#""seed""#]);
    let fetch = |seconds: u32, address: &str| {
        let line =
            format!("/busybox timeout {seconds} /busybox wget -qO- http://{address}/ || exit 1");
        home.command("-e tiny job run fetch --").arg(line).output().unwrap()
    };
    assert_eq!(crate::support::succeeded(fetch(900, "left")).trim(), "left");
    let right = Instance(home.json("-e tiny instance list --role right")[0].clone());
    crate::support::failed(fetch(2, &right.address("http")));
    volumes_are_copied_and_restored_without_a_shell(home, &right);
}

fn volumes_are_copied_and_restored_without_a_shell(home: &Home, instance: &Instance) {
    let busybox = |line: &str| {
        home.ok(&format!("-e tiny instance exec {} -- /busybox {line}", instance.name()))
    };
    add_repository(home);
    let id = home.json("-e tiny backup create right --allow-downtime")[0]["id"].clone();
    busybox("cp /ancor/data.json /www/index.html");
    busybox("touch /www/later");
    home.ok(&format!("-e tiny backup restore {} --allow-downtime --yes", id.as_str().unwrap()));
    assert_eq!(busybox("ls /www") + &busybox("cat /www/index.html"), "index.html\nright");
}

/// Ends the service with `kill`, which gets the instance's row, and waits for the keeper.
pub fn the_keeper_restarts_it(home: &Home, kill: impl FnOnce(&serde_json::Value)) {
    let row = || home.json("-e tiny instance list --role site")[0].clone();
    kill(&row());
    eventually(|| {
        row()["restarts"] == 1 && home.command("-e tiny status").output().unwrap().status.success()
    });
}

#[test]
#[ignore = "needs Docker"]
fn a_scratch_image_gets_its_files_variables_and_volume_and_is_kept_running() {
    let mut home = home_with("");
    let registry = Registry::start(&mut home);
    a_static_binary_works(&home, &registry);
    let mut name = String::new();
    the_keeper_restarts_it(&home, |row| {
        name = row["name"].as_str().unwrap().into();
        docker(&format!("kill {}", docker(&format!("ps -q --filter name={name}.*-image$")).trim()));
    });
    home.ok("-e tiny down --yes");
    assert_eq!(docker(&format!("ps -aq --filter name={name}")), "");
}
