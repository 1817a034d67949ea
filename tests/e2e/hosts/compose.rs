//! Runs the imported Compose example on three shared hosts. One has Docker, and ancor installs Podman
//! on the others.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::{Rack, address};
use crate::docker::compose::{UP, import_example, reaches, store_note};
use crate::docker::{docker, images};
use crate::support::load::{Connection, get};
use crate::support::registry::Registry;
use crate::support::{Home, assert_has, eventually, supervised};

/// With version 1 of cgroups, a guest starts with read-only controllers.
const INSTALL_DOCKER: &str = r#"mkdir /etc/systemd/system/docker.service.d
echo 'for it in /sys/fs/cgroup/*/tasks; do mount -o remount,rw,bind ${it%/*}; done; true' >/cgroups
printf '[Service]\nExecStartPre=sh /cgroups\n' >/etc/systemd/system/docker.service.d/cgroups.conf
apt-get -qq update; apt-get -qq install -y --no-install-recommends docker.io; systemctl start docker"#;

impl Rack {
    /// Makes the registry's address on loopback work on each host too, so that the spec stays the same.
    fn connect_to(&self, registry: &Registry) {
        let (gateway, port) = (format!("{}.1", self.lab.fact("start")), registry.port);
        registry.listen_on(&gateway, true);
        let script = format!(
            r"cd /etc/systemd/system
            printf '[Socket]\nListenStream=127.0.0.1:{port}\n[Install]\nWantedBy=sockets.target\n' >registry.socket
            printf '[Service]\nExecStart=/lib/systemd/systemd-socket-proxyd {gateway}:{port}\n' >registry.service
            systemctl enable -q --now registry.socket"
        );
        self.addresses().iter().for_each(|it| drop(self.on(it, &script)));
    }

    fn hosts_of(&self, role: &str) -> BTreeSet<String> {
        self.home.instances(role).iter().map(|it| address(it).into()).collect()
    }

    fn proxy(&self) -> String {
        format!("{}:8080", self.hosts_of("proxy").first().unwrap())
    }

    /// Runs `change` under load, and returns the failures. A client tries the hosts in turn until one
    /// accepts, as a browser does with the addresses of a name. It never repeats a request.
    fn during(&self, change: impl FnOnce() + Send) -> Vec<String> {
        let (hosts, is_over, sent) =
            (self.addresses(), AtomicBool::new(false), AtomicUsize::new(0));
        let client = |pause: u64| {
            let mut failures = Vec::new();
            while !is_over.load(SeqCst) {
                let turn = hosts.iter().cycle().skip(sent.fetch_add(1, SeqCst) % hosts.len());
                let connection = turn
                    .take(2 * hosts.len())
                    .find_map(|it| Connection::open(&format!("{it}:8080")).ok());
                match connection.map(|mut it| {
                    it.request("POST", "/", "under load", Duration::from_millis(pause))
                }) {
                    Some(Ok(page)) if page.starts_with("version") => {}
                    other => failures.push(format!("{other:?}")),
                }
                thread::sleep(Duration::from_millis(100));
            }
            failures
        };
        thread::scope(|scope| {
            let clients = [0, 0, 100].map(|pause| scope.spawn(move || client(pause)));
            let outcome = scope.spawn(change).join();
            is_over.store(true, SeqCst);
            outcome.unwrap();
            println!("{} requests", sent.load(SeqCst));
            clients.into_iter().flat_map(|it| it.join().unwrap()).collect()
        })
    }
}

fn host_row(home: &Home, host: &str) -> Value {
    home.list("host").into_iter().find(|it| it["name"] == host).unwrap()
}

#[test]
#[ignore = "needs Docker"]
fn the_example_survives_a_new_image_a_drain_reboots_and_a_lost_host() {
    let mut rack = Rack::new(3);
    rack.share_hosts();
    let registry = import_example(&mut rack.home);
    rack.connect_to(&registry);
    let (rack, home, hosts) = (&rack, &rack.home, rack.addresses());
    rack.on(&hosts[0], INSTALL_DOCKER);
    let mut spec = home.read("out/spec.yaml");
    for role in ["proxy", "web", "worker"] {
        spec =
            spec.replace(&format!("\n  {role}:\n    min: 1"), &format!("\n  {role}:\n    min: 2"));
    }
    home.write("out/spec.yaml", &spec);
    home.ok(UP);
    assert_eq!(["proxy", "web", "worker"].map(|it| rack.hosts_of(it).len()), [2; 3]);
    store_note(&rack.proxy(), "first");
    let (db, queue) = (home.instances("db").remove(0), home.instances("queue").remove(0));
    assert!(reaches(home, "web", &db.address("tcp5432")));
    // Every host has an importer of `web`, and the database has a neighbour.
    for it in home
        .instances("web")
        .iter()
        .map(|it| it.address("tcp8000"))
        .chain([queue.address("tcp6379")])
    {
        assert!(!reaches(home, "db", &it) && Connection::open(&it).is_err(), "{it}");
    }
    assert_has(&host_row(home, address(&db))["down_if_lost"].to_string(), &["production/db"]);

    registry.push_notes(home, 2);
    let spare =
        hosts.iter().find(|it| ![address(&db), address(&queue)].contains(&it.as_str())).unwrap();
    let failures = rack.during(|| {
        home.ok(UP);
        assert_has(&get(&rack.proxy(), "/").unwrap(), &["version 2"]);

        let volume = home.list("volume").into_iter().find(|it| it["role"] == "db").unwrap();
        assert_has(
            &home.fails(&format!("host drain {}", address(&db))),
            &[volume["name"].as_str().unwrap()],
        );
        assert_eq!(host_row(home, address(&db))["state"], "up");

        assert_has(&home.fails("host reboot --all"), &["production/db on", "--allow-downtime"]);
        let mut reboot = home.command("host reboot --all --allow-downtime=db,queue --run");
        crate::support::succeeded(
            reboot.arg("echo ran >/run/before; echo ran >/before").output().unwrap(),
        );
        hosts.iter().for_each(|it| {
            assert_eq!(rack.on(it, "cat /before /run/before 2>&- || true"), "ran\n")
        });

        assert_eq!(
            home.json(&format!("host drain {spare}"))["plans"][0]["environment"],
            "production"
        );
        let row = host_row(home, spare);
        assert!(row["state"] == "drained" && row["instances"] == serde_json::json!([]), "{row}");
    });
    assert_eq!(failures, [""; 0]);
    home.ok("status");
    store_note(&rack.proxy(), "second");

    home.ok(&format!("host undrain {spare}"));
    // The empty host gets a third member of `web`, and the only member of a new role.
    let worker = spec.split("\n\n").find(|it| it.contains("  worker:\n    min")).unwrap();
    let sole = worker.replace("worker:\n    min: 2", "sole:");
    let spec = format!("{}\n{sole}\n", spec.replace("web:\n    min: 2", "web:\n    min: 3"));
    home.write(
        "out/spec.yaml",
        &spec.replace("    implementations:", "    repair: { after: 1 }\n    implementations:"),
    );
    home.ok(UP);
    assert!(rack.hosts_of("web").contains(spare) && rack.hosts_of("sole").contains(spare));
    let _server = supervised::start(home, "interval: 1s");
    docker(&format!("stop -t 0 {}", rack.lab.facts["containers"][spare].as_str().unwrap()));
    eventually(|| {
        let moved = [home.instances("web"), home.instances("sole")].concat();
        moved.len() == 4 && moved.iter().all(|it| address(it) != spare && it.0["stage"] == "deploy")
    });
    assert_eq!(get(&rack.proxy(), "/notes").unwrap(), "first\nsecond\n");
}

#[test]
#[ignore = "needs Docker"]
fn a_scratch_image_runs_through_podman_and_leaves_nothing_behind() {
    let mut rack = Rack::new(1);
    rack.share_hosts();
    let registry = Registry::start(&mut rack.home);
    rack.connect_to(&registry);
    let (home, host) = (&rack.home, &rack.addresses()[0]);
    images::a_static_binary_works(home, &registry);
    images::the_keeper_restarts_it(home, |_| {
        drop(rack.on(host, "pkill -9 -f '^/busybox httpd -f -vv'"))
    });
    let logins = "grep -rl -e auths /run /root /home /var/lib/ancor --include='*.json' || true";
    assert_eq!(rack.on(host, logins), "");
    home.ok("-e tiny down --yes");
    assert_eq!(rack.on(host, "podman ps -aq; ip netns; nft list tables | grep site- || true"), "");

    // An image also runs on a host that it has to itself.
    for volume in home.json("-e tiny volume list").as_array().unwrap() {
        home.ok(&format!("-e tiny volume purge {} --yes", volume["name"].as_str().unwrap()));
    }
    rack.declare(home, |_| {});
    let port = |number: u16| format!("type: single_port, protocol: tcp, container_port: {number}");
    home.up(&format!(
        "roles:
  site:
    exports: {{ open: {{ {}, public: true }}, closed: {{ {} }} }}
    volumes: {{ pages: {{ path: /www, size: 1GiB }} }}
    implementations:
      it:
        image: {}/tiny:1
        command: [sh, -c, 'cd /www; echo start >>index.html; /busybox httpd -p 81; /busybox httpd -f']
        stop_signal: KILL",
        port(80),
        port(81),
        registry.address()
    ));
    home.ok(&format!("host reboot {host} --allow-downtime"));
    let site = home.instances("site").remove(0);
    assert_eq!(get(&site.address("open"), "/").unwrap(), "start\nstart\n");
    assert!(Connection::open(&site.address("closed")).is_err());
}
