//! Tests a store on a real file system that runs out of space.

use std::fs::{self, File};

use super::mishaps::spec;
use crate::support::server::Server;
use crate::support::{ANCOR, Home, assert_has, eventually, succeeded};

#[test]
#[ignore = "needs a mount namespace"]
fn a_full_disk_is_named_loses_nothing_and_can_be_read() {
    let home = Home::new();
    home.write("one.yaml", &spec(1));
    home.write("many.yaml", &spec(3000));
    let script = r#"
        mkdir home && mount -t tmpfs -o size=4m none home && "$0" up one.yaml --yes >&2 || exit
        "$0" --json instance list >before
        head -c 3500000 /dev/zero >home/ballast
        ! "$0" environment plan many.yaml 2>nearly-full || exit
        cat /dev/zero >>home/ballast
        ! "$0" role scale a 2 2>full || exit
        ! "$0" doctor >doctor 2>&1 || exit
        cat /dev/zero >>home/ballast
        "$0" --json instance list >meanwhile && "$0" state export backup >&2 && "$0" status >&2 || exit
        rm home/ballast
        "$0" --json instance list >after
        "$0" role scale a 2 && "$0" down --yes"#;
    let namespace = ["--map-root-user", "--mount", "sh", "-c", script, ANCOR];
    succeeded(home.program("unshare").args(namespace).output().unwrap());
    assert_has(&home.read("nearly-full"), &["state.db is full. Free some space"]);
    assert_has(&home.read("full"), &["state.db", "full"]);
    assert_has(&home.read("doctor"), &["state.db", "full"]);
    assert_has(&home.read("before"), &["deploy"]);
    assert_eq!(home.read("before"), home.read("after"));
    assert_eq!(home.read("before"), home.read("meanwhile"));
    assert_has(&home.read("backup"), &["committed"]);
}

#[test]
#[ignore = "needs a mount namespace"]
fn a_server_is_unhealthy_for_as_long_as_its_supervisor_cannot_write() {
    let home = Home::new();
    home.write("one.yaml", &spec(1));
    let script = r#"
        mkdir home && mount -t tmpfs -o size=8m none home && "$0" up one.yaml --yes >&2 || exit
        echo 'supervisor: { interval: 200ms }' >home/ancor.yaml
        exec "$0" serve --no-auth --listen 127.0.0.1:0 "$@""#;
    let mut command = home.program("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script, ANCOR]);
    let server = Server::run(command);
    let ballast = format!("/proc/{}/cwd/home/ballast", server.id());
    let health = || server.api.call("GET /v1/health");
    health().expect(200);
    eventually(|| {
        // Each health check deletes a temporary file and frees space, so refill the disk on every
        // poll.
        let mut file = File::options().create(true).append(true).open(&ballast).unwrap();
        std::io::copy(&mut std::io::repeat(0), &mut file).unwrap_err();
        health().json["code"] == "supervisor"
    });
    assert_has(&server.api.call("GET /v1/doctor").text, &["supervising production", "full"]);
    fs::remove_file(&ballast).unwrap();
    eventually(|| health().status == 200);
}
