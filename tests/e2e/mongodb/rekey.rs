//! Rekeys a store that two servers share. A test of the store calls this with its replica set.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use crate::support::server::Server;
use crate::support::{Home, assert_has, failed, succeeded};

const SPEC: &str = r#"
parameters: { token: { type: string, secret: true } }
roles:
  app: { data: { token: { param: token } }, implementations: { it: { configure: "true" } } }"#;

/// One server has been given the new key in advance, and the other has only the old key.
pub fn with_two_servers(url: &str) {
    let home = Home::new();
    let [old, new] = ["a", "b"].map(|it| it.repeat(32));
    for folder in ["home", "late"] {
        let config = format!("store: {url}\nlease: 1h\nsecrets: {{ key_file: key }}");
        home.write(&format!("{folder}/ancor.yaml"), &config);
        home.write(&format!("{folder}/key"), &old);
    }
    home.write("home/key.new", &new);
    home.write("spec.yaml", SPEC);
    home.ok("up spec.yaml --yes --set token=kept");
    let token = home.ok("token create team --scope operate,hiera");
    let [prepared, late] = ["home", "late"].map(|folder| {
        let mut command = home.command("serve --listen 127.0.0.1:0 --no-supervisor");
        command.env("ANCOR_HOME", home.path(folder));
        let mut server = Server::run(command);
        server.api.token = Some(token.trim().into());
        server
    });

    let path = format!("/v1/hiera/{}", home.instances("app")[0].name());
    let is_over = AtomicBool::new(false);
    assert_eq!(late.api.get(&path)["token"], "kept");
    let rekeyed = thread::scope(|scope| {
        scope.spawn(|| {
            let mut is_last = false;
            while !is_last {
                is_last = is_over.load(Ordering::Relaxed);
                assert_eq!(prepared.api.get(&path)["token"], "kept");
            }
        });
        let output = home.command("state rekey --new-key-file home/key.new").output();
        is_over.store(true, Ordering::Relaxed);
        output
    });
    assert_has(&succeeded(rekeyed.unwrap()), &["to every machine"]);

    let before = home.ok("state export");
    let plan = |name| format!("-e {name} plan spec.yaml --set token=other");
    let plan = |name| late.api.command(&home, &plan(name)).output().unwrap();
    assert_has(&late.api.call(&format!("GET {path}")).text, &["does not open the secrets"]);
    assert_has(&failed(plan("production")), &["does not open the secrets"]);
    assert_has(&failed(plan("other")), &["another key, which is not in"]);
    assert_eq!(home.ok("state export"), before);

    fs::rename(home.path("home/key.new"), home.path("home/key")).unwrap();
    home.write("late/key", &new);
    succeeded(plan("other"));
    for server in [&prepared, &late] {
        assert_eq!(server.api.get(&path)["token"], "kept");
    }
}
