//! Tests the variables and data that hooks receive, and the order in which hooks run.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Home, assert_has, conformance, eventually, succeeded};

/// Each hook appends a line to `$HOME/trace`, but `ready` only once after each `configure`.
const TRACED: &str = r#"
x-traced: &traced
  configure: rm -f passed; echo configure $ANCOR_ROLE/$ANCOR_INDEX $ANCOR_REASON >>$HOME/trace
  run: exec sleep 600
  ready: test -e passed || { touch passed; echo ready $ANCOR_ROLE/$ANCOR_INDEX >>$HOME/trace; }
  drain: echo drain $ANCOR_ROLE/$ANCOR_INDEX >>$HOME/trace
  terminate: echo terminate $ANCOR_ROLE/$ANCOR_INDEX $ANCOR_REASON >>$HOME/trace
x-port: &port { x: { type: single_port, protocol: tcp } }
roles:
"#;

fn trace_of(home: &Home, line: &str) -> Vec<String> {
    home.write("trace", "");
    home.ok(line);
    home.read("trace").lines().map(String::from).collect()
}

#[test]
fn an_importer_without_reload_restarts_one_instance_at_a_time() {
    let home = Home::new();
    home.up(&format!(
        "{TRACED}
  db: {{ exports: *port, implementations: {{ it: *traced }} }}
  app: {{ min: 3, imports: {{ db: x }}, implementations: {{ it: *traced }} }}"
    ));
    let pids = || {
        home.instances("app").iter().map(|it| succeeded(home.exec(it, "echo $ANCOR_PID"))).collect()
    };
    let before: Vec<_> = pids();
    let mut expected = vec!["configure db/2 join".to_owned(), "ready db/2".into()];
    for app in ["app/1", "app/2", "app/3"] {
        expected.extend(
            ["drain {}", "terminate {} change", "configure {} change", "ready {}"]
                .map(|it| it.replace("{}", app)),
        );
    }
    assert_eq!(trace_of(&home, "instance add db"), expected);
    let after: Vec<_> = pids();
    assert!(after.iter().all(|pid| pid != "\n" && !before.contains(pid)));

    home.write("spec.yaml", &home.read("spec.yaml").replace("min: 3", "min: 1"));
    home.ok("up spec.yaml --yes");
    assert_has(&home.fails("role scale db 1"), &["`app`", "--allow-downtime"]);
    assert_has(&home.ok("role scale db 1 --allow-downtime=app"), &["Downtime, waived"]);
}

/// A service that listens on its port, and is ready once it can connect to every imported member.
const PEER: &str = "
import json, os, socket, sys, time
if sys.argv[1] == 'run':
    server = socket.create_server((os.environ['ANCOR_IP'], int(os.environ['ANCOR_PORT_X'])))
    while True:
        server.accept()[0].close()
for role in json.load(open(os.environ['ANCOR_DATA']))['imports'].values():
    for member in role.values():
        socket.create_connection((member['ip_address'], member['x']['port'])).close()
";

#[test]
fn an_import_cycle_deploys_grows_shrinks_and_is_removed() {
    let home = Home::new();
    home.write("peer/peer.py", PEER);
    home.write(
        "spec.yaml",
        "x-it: &it { files: peer, run: exec python3 peer.py run, ready: python3 peer.py ready }
x-port: &port { x: { type: single_port, protocol: tcp } }
roles:
  a: { exports: *port, imports: { b: x }, implementations: { it: { <<: *it, reload: 'true' } } }
  b: { min: 2, exports: *port, imports: { a: x, b: x }, implementations: { it: *it } }",
    );
    // With one step at a time, a ready check that ran before the others had started would hang.
    home.ok("up spec.yaml --yes --parallelism 1");
    let sees_all = || {
        for (importer, role) in [("a", "b"), ("b", "a"), ("b", "b")] {
            let mut names: Vec<_> =
                home.instances(role).iter().map(|it| it.name().to_owned()).collect();
            names.sort();
            for instance in home.instances(importer) {
                let data: Value =
                    serde_json::from_str(&succeeded(home.exec(&instance, "cat $ANCOR_DATA")))
                        .unwrap();
                assert!(data["imports"][role].as_object().unwrap().keys().eq(&names), "{data}");
            }
        }
    };
    sees_all();
    for line in ["instance add a", "role scale b 3", "role scale b --reset"] {
        home.ok(line);
        sees_all();
    }
    assert_eq!((home.instances("a").len(), home.instances("b").len()), (2, 2));
    home.ok("down --yes");
    assert_eq!(home.json("environment list"), json!([]));
}

#[test]
fn hooks_get_their_variables_their_files_and_users_text_as_text() {
    let home = Home::new();
    home.write("files/sub/settings.sh.hbs", "text={{sh text}}\n");
    home.up(r#"
roles:
  my_role:
    data: { text: "it's $(touch pwned) <b> {{x}} %{x}" }
    exports:
      my-http: { type: single_port, protocol: udp, number: 23456 }
      media: { type: port_range, protocol: udp, number: 24000, size: 10 }
    implementations:
      it:
        files: files
        configure: |
          . sub/settings.sh
          echo "$text" "$ANCOR_ROLE $ANCOR_INDEX $ANCOR_REASON $ANCOR_PORT_MY_HTTP $ANCOR_PORT_MEDIA" >seen
          echo "$ANCOR_INSTANCE $ANCOR_IP" >>seen
"#);
    let instance = home.instances("my_role").remove(0);
    assert!(instance.name().starts_with("my-role-"));
    let (name, address) = (instance.name(), instance.0["ip_address"].as_str().unwrap());
    let expected = format!(
        "it's $(touch pwned) <b> {{{{x}}}} %{{x}} my_role 1 bootstrap 23456 24000\n{name} {address}\nseen\nsub\n"
    );
    assert_eq!(succeeded(home.exec(&instance, "cat seen; ls")), expected);

    let sent: Value =
        serde_json::from_str(&succeeded(home.exec(&instance, "cat $ANCOR_DATA"))).unwrap();
    let mut looked_up = home.json(&format!("hiera {name}"));
    assert_eq!(
        looked_up.as_object_mut().unwrap().remove("instances").unwrap(),
        json!({ name: { "ip_address": address } })
    );
    assert_eq!(sent, looked_up);
    assert_eq!(
        sent["exports"]["media"],
        json!({ "from_port": 24000, "to_port": 24009, "protocol": "udp" })
    );
    assert_eq!(home.exec(&instance, "exit 9").status.code(), Some(9));
}

#[test]
fn steps_run_together_up_to_the_parallelism() {
    let home = Home::new();
    // Each hook waits until three hooks have begun, so a limit below three would block forever.
    home.write(
        "spec.yaml",
        "roles:
  a:
    min: 6
    implementations:
      it:
        configure: |
          cd $HOME; echo + >>trace
          until [ $(grep -c + trace) -ge 3 ]; do sleep 0.02; done
          sleep 0.1; echo - >>trace",
    );
    let trace = trace_of(&home, "up spec.yaml --yes --parallelism 3");
    let running = trace.iter().scan(0, |running, line| {
        *running += if line == "+" { 1 } else { -1 };
        Some(*running)
    });
    assert_eq!(running.max(), Some(3));
}

#[test]
fn the_default_drain_waits_for_a_request_in_flight() {
    let home = Home::new();
    home.write(
        "echo/echo.py",
        "import os, socket
server = socket.create_server((os.environ['ANCOR_IP'], int(os.environ['ANCOR_PORT_X'])))
while True:
    client = server.accept()[0]
    client.sendall(b'!')
    client.sendall(client.recv(9))
    client.close()",
    );
    home.up(
        "roles: { a: { is_public: true, exports: { x: { type: single_port, protocol: tcp } },
                           implementations: { it: { files: echo, run: exec python3 echo.py } } } }",
    );
    let mut client = TcpStream::connect(home.endpoint()).unwrap();
    client.read_exact(&mut [0]).expect("the service greets a client once it has accepted it");
    let instance = home.instances("a").remove(0);
    let down = home.spawn("down --yes");
    eventually(|| home.ok(&format!("instance logs {}", instance.name())).contains("] drain"));
    // The pause gives a faulty drain, which does not wait, time to stop the service. A correct
    // drain passes without the pause.
    std::thread::sleep(Duration::from_millis(500));
    client.write_all(b"late").unwrap();
    let mut answer = String::new();
    client.read_to_string(&mut answer).unwrap();
    assert_eq!(answer, "late");
    succeeded(down.wait_with_output().unwrap());
}

#[test]
fn the_script_configurer_conforms() {
    let home = Home::new();
    home.write("files/setup.hbs", "printf %s {{sh text}} >seen; test -e mended || ! echo planted");
    conformance::configurer(&home, "{ files: files, configure: sh setup, reload: 'true' }");
}
