//! Tests script roles of two environments that share hosts.

use super::{Rack, address};
use crate::docker::connects;
use crate::support::server::Server;
use crate::support::{Instance, assert_has, succeeded};

const SPEC: &str = "
x-server: &server
  configure: echo $ANCOR_INSTANCE >index.html
  run: exec python3 -m http.server $ANCOR_PORT_HTTP
  ready: { http: / }
  needs: { memory: 1GiB }
roles:
  web:
    exports:
      http: { type: single_port, protocol: tcp, number: 8000 }
      secure: { type: single_port, protocol: udp, tls: true }
    implementations: { it: *server }
  client:
    imports: { web: [http, secure] }
    placement: { labels: { disk: ssd } }
    implementations: { it: { configure: 'true' } }
  stranger:
    placement: { labels: { disk: ssd } }
    implementations: { it: { configure: 'true' } }";

#[test]
#[ignore = "needs Docker"]
fn neighbours_are_kept_apart_and_a_drain_moves_every_environment_or_none() {
    let rack = Rack::new(3);
    let (home, hosts) = (&rack.home, rack.addresses());
    let declare = |memory: [&str; 3]| {
        rack.declare(home, |sites| {
            sites["rack"]["share_hosts"] = true.into();
            let host =
                |(address, memory)| serde_json::json!({ "address": address, "memory": memory });
            sites["rack"]["hosts"] = hosts.iter().zip(memory).map(host).collect();
            sites["rack"]["hosts"][1]["labels"] = serde_json::json!({ "disk": "ssd" });
        })
    };
    declare(["2GiB", "512MiB", "512MiB"]);
    home.up(SPEC);
    let [web, client, stranger] =
        ["web", "client", "stranger"].map(|it| home.instances(it).remove(0));
    assert_eq!((address(&web), address(&client)), (&*hosts[0], address(&stranger)));
    assert!(connects(home, &client, &web.address("http")));
    assert!(!connects(home, &stranger, &web.address("http")), "its neighbour may connect");
    let data = succeeded(home.exec(&client, "echo $ANCOR_DATA"));
    assert!(home.exec(&client, &format!("cat {data}")).status.success());
    assert!(!home.exec(&stranger, &format!("cat {data}")).status.success());
    let verify = r#"openssl verify -CAfile $ANCOR_TLS_CA $ANCOR_TLS_CERT >&2 && grep -qF "\"$ANCOR_TLS_KEY\"" $ANCOR_DATA &&
        openssl pkey -in $ANCOR_TLS_KEY -noout && echo $ANCOR_TLS_KEY"#;
    let key = succeeded(home.exec(&client, verify));
    assert!(!home.exec(&stranger, &format!("cat {key}")).status.success());

    home.write("other.yaml", SPEC);
    let refusal = home.fails("-e other up other.yaml --yes");
    assert_has(
        &refusal,
        &[
            &format!("{} has port 8000/tcp in use", hosts[0]),
            &format!("{} has 512MiB of 1GiB memory left", hosts[1]),
        ],
    );
    home.write(
        "other.yaml",
        &SPEC
            .replace(", number: 8000", "")
            .replace("client:\n    imports: { web: [http, secure] }", "client:"),
    );
    home.ok("-e other up other.yaml --yes");
    let other = || Instance(home.json("-e other instance list --role web")[0].clone());
    assert_eq!(address(&other()), hosts[0]);
    assert!(!connects(home, &web, &other().address("http")), "it is on the same host");
    assert!(!connects(home, &web, &other().address("http").replace(&hosts[0], "127.0.0.1")));

    // Each environment would find room by itself.
    declare(["2GiB", "512MiB", "1GiB"]);
    let drain = format!("host drain {}", hosts[0]);
    assert_has(&home.fails(&drain), &["is drained", "memory left"]);
    assert!(home.instances("web") == [web] && address(&other()) == hosts[0]);

    declare(["2GiB", "512MiB", "2GiB"]);
    let server = Server::start(home, "");
    home.ok(&format!("{drain} --server {} --token-file home/first-token", server.api.url));
    let web = home.instances("web").remove(0);
    assert_eq!([address(&web), address(&other())], [&hosts[2]; 2]);
    assert!(connects(home, &client, &web.address("http")));
    assert_has(&home.ok("host list"), &["drained", "other/web, production/web"]);
    assert_eq!(rack.on(&hosts[0], "grep ancor /etc/passwd || pgrep -a python || true"), "");
    assert_eq!(home.drift(), [""; 0]);
}

const REPLICATED: &str = "
x-db: &db
  exports: { sql: { type: single_port, protocol: udp } }
  volumes: { data: { path: /data, size: 1GiB } }
  implementations:
    it: { run: exec sleep 900, reload: 'true', position: echo 1, demote: 'true', promote: 'true' }
roles:
  db: { <<: *db, failover: replica }
  replica: { <<: *db, imports: { db: sql } }
  app: { min: 2, imports: { db: sql }, implementations: { it: { run: exec sleep 900, reload: 'true' } } }";

#[test]
#[ignore = "needs Docker"]
fn a_reboot_fails_the_master_over_and_a_failed_command_reboots_nothing() {
    let rack = Rack::new(2);
    let home = &rack.home;
    rack.share_hosts();
    home.up(REPLICATED);
    let (master, replica) = (home.instances("db").remove(0), home.instances("replica").remove(0));
    let host = address(&master);
    rack.on(host, "touch /run/same-boot");
    let is_same_boot = || !rack.on(host, "ls /run/same-boot 2>&- || true").is_empty();
    assert_has(
        &home.fails(&format!("host reboot {host}")),
        &["fails `db` over", "--allow-downtime"],
    );

    let reboot = format!("host reboot {host} --allow-downtime=db");
    home.fails(&format!("{reboot} --run false"));
    assert_eq!(address(&home.instances("db")[0]), address(&replica));
    assert!(is_same_boot() && home.json("environment show")["state"] == "deployed");
    home.ok("status");

    let apps = home.instances("app");
    home.ok(&reboot);
    assert!(!is_same_boot());
    assert!(
        apps.iter().zip(home.instances("app")).all(|(before, after)| before.name() == after.name())
    );
    home.ok("status");
    assert_eq!(home.drift(), [""; 0]);
}
