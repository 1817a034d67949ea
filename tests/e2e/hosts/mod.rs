//! Tests the `static` site and the SSH transport. The hosts are containers that boot systemd and
//! run little more than sshd.

mod compose;
mod control_repo;
mod keeper;
mod keys;
mod released;
mod sharing;
mod tenancy;

use std::time::Duration;

use ancor_conductor::config::Config;
use serde_json::{Value, json};

use crate::docker::library::ORDERS;
use crate::docker::{connects, docker, image};
use crate::support::lab::{Lab, inside};
use crate::support::load::{Post, during, get};
use crate::support::{
    CHECKOUT, Home, Instance, assert_has, block_on, conformance, eventually, kills, succeeded,
};

/// The home is dropped before the lab, so that it removes its instances while the hosts still
/// exist.
struct Rack {
    home: Home,
    lab: Lab,
}

const WEB: &str = "
roles:
  web:
    version: 1
    exports: { http: { type: single_port, protocol: tcp } }
    implementations:
      it: { configure: echo $ANCOR_INSTANCE >index.html, run: exec python3 -m http.server $ANCOR_PORT_HTTP }";

impl Rack {
    fn new(hosts: usize) -> Self {
        let mut home = Home::new();
        // ancor will look for the user's `.ssh` folder in this directory.
        home.set("HOME", home.path("the user").to_str().unwrap());
        succeeded(
            home.program("ssh-keygen")
                .args(["-q", "-t", "ed25519", "-N", "", "-f", "key"])
                .output()
                .unwrap(),
        );
        let rack = Self {
            lab: Lab::start("python3", &["hosts", &hosts.to_string(), home.read("key.pub").trim()]),
            home,
        };
        rack.declare(&rack.home, |_| {});
        rack
    }

    fn addresses(&self) -> Vec<String> {
        self.lab.facts["containers"].as_object().unwrap().keys().cloned().collect()
    }

    /// Writes the home's ancor.yaml, after letting `edit` change its `sites`.
    fn declare(&self, home: &Home, edit: impl FnOnce(&mut Value)) {
        let ssh = json!({ "user": "deploy", "key_file": self.home.path("key") });
        let mut sites =
            json!({ "rack": { "provider": "static", "ssh": ssh, "hosts": self.addresses() } });
        edit(&mut sites);
        home.write("home/ancor.yaml", &format!("default_site: rack\nsites: {sites}"));
    }

    #[track_caller]
    fn on(&self, address: &str, line: &str) -> String {
        inside(self.lab.facts["containers"][address].as_str().unwrap(), line)
    }

    fn share_hosts(&self) {
        self.declare(&self.home, |sites| sites["rack"]["share_hosts"] = true.into());
    }

    /// Reboots the host as if it had lost power.
    fn reboot(&self, address: &str) {
        docker(&format!(
            "restart -t 0 {}",
            self.lab.facts["containers"][address].as_str().unwrap()
        ));
        let state = "systemctl is-system-running 2>&1 || true";
        eventually(|| ["running", "degraded"].contains(&self.on(address, state).trim()));
    }

    #[track_caller]
    fn assert_only_sshd_listens(&self) {
        for address in self.addresses() {
            // The only other listener is the Docker engine's resolver.
            let others = "ss -Hltn | grep -v -e ':22 ' -e 127.0.0.11: || true";
            assert_eq!(self.on(&address, others), "");
        }
    }
}

fn address(instance: &Instance) -> &str {
    instance.0["ip_address"].as_str().unwrap()
}

#[test]
#[ignore = "needs Docker"]
fn the_provider_conforms_and_every_change_survives_kill_9_at_sampled_points() {
    let rack = Rack::new(5);
    let config = Config::load(&rack.home.path("home/ancor.yaml")).unwrap();
    block_on(conformance::provider(config.site("rack").unwrap()));
    let census = || {
        let claims = rack
            .addresses()
            .into_iter()
            .map(|it| rack.on(&it, "readlink /var/lib/ancor/claim || true"));
        claims.filter_map(|it| Some(it.trim().split_once('/')?.1.into())).collect()
    };
    kills::every_change_ends_in_its_target(&rack.home, 8, census);
    for address in rack.addresses() {
        let left = "pgrep -x sleep; ls -d /var/lib/ancor /v?w/*; grep ancor /etc/fstab";
        assert_eq!(rack.on(&address, &format!("set +e; exec 2>&-; {left}; true")), "");
        eventually(|| rack.on(&address, "ss -Htn state established sport = :22").is_empty());
    }
}

#[test]
#[ignore = "needs Docker"]
fn a_key_is_pinned_for_an_instance_and_a_host_keeps_all_else() {
    let mut rack = Rack::new(3);
    let [jump, first, second] = &rack.addresses()[..] else { panic!() };
    rack.declare(&rack.home, |sites| {
        sites["rack"]["hosts"] = json!([first, second]);
        sites["rack"]["ssh"]["jump"] = format!("deploy@{jump}").into();
    });
    let others = "nft add table inet theirs; systemd-run -q python3 -m http.server 8080";
    rack.on(first, &format!("apt-get -qq update; apt-get -qq install -y nftables; {others}"));
    let home = &rack.home;
    keys::known_hosts_decide_who_a_host_is(&rack, jump, second);
    let spec = format!(
        "{WEB}\n  client: {{ imports: {{ web: http }}, implementations: {{ it: {{ configure: 'true' }} }} }}"
    );
    let logins = || rack.on(first, "journalctl -u ssh -o cat | grep Accepted || true");
    let earlier = logins().lines().count();
    home.up(&spec.replace("  client", "  x-client"));
    let logins = logins();
    assert!(
        logins.lines().count() == earlier + 1 && logins.contains(&format!("from {jump} ")),
        "{logins}"
    );
    home.up(&spec);
    let (web, client) = (home.instances("web").remove(0), home.instances("client").remove(0));
    assert_has(
        &rack
            .on(first, &format!("systemctl is-active ancor-{}.scope; nft list tables", web.name())),
        &["active", "theirs"],
    );
    assert!(
        connects(home, &client, &web.address("http")) && get(&web.address("http"), "/").is_err()
    );
    assert!(connects(home, &client, &format!("{first}:8080")));

    home.write("other.yaml", WEB);
    assert_has(
        &home.fails("-e other up other.yaml --yes"),
        &["no free host", "other environments have 2"],
    );
    let lost = Home::new();
    rack.declare(&lost, |_| {});
    lost.write("spec.yaml", WEB);
    assert_has(
        &lost.fails("up spec.yaml --yes"),
        &["already holds an environment named `production`"],
    );
    home.write("locked.yaml", &spec.replace("protocol: tcp", "protocol: tcp, number: 22"));
    assert_has(&home.fails("up locked.yaml --yes --allow-downtime"), &["lock you out"]);

    assert_eq!(home.drift(), [""; 0]);
    rack.on(first, "nft delete table inet ancor");
    assert_eq!(home.drift(), [format!("rules {}", web.name())]);

    rack.lab.tell(first);
    let home = &rack.home;
    assert_has(
        &crate::support::failed(home.exec(&web, "true")),
        &["is not the one that is pinned"],
    );
    assert_eq!(home.drift(), [format!("unreachable {}", web.name())]);
    // No other host is free, so the replacement reuses this host once its old key is forgotten.
    let replace = format!("instance replace {} --allow-downtime", web.name());
    keys::forget(home, &home.fails(&replace));
    assert_has(&home.fails(&replace), &["pinned"]);
    home.ok("environment commit --force");
    let new = home.instances("web").remove(0);
    assert!(
        new.name() != web.name()
            && address(&new) == first
            && connects(home, &client, &new.address("http"))
    );

    rack.on(first, "rm /etc/sudoers.d/deploy");
    assert_has(&crate::support::failed(home.exec(&new, "true")), &["whose sudo needs no password"]);
}

#[test]
#[ignore = "needs Docker"]
fn a_role_moves_between_docker_and_hosts_and_fails_no_request() {
    let rack = Rack::new(3);
    let home = &rack.home;
    let declare = |are_routed: bool| {
        rack.declare(home, |sites| {
            let (network, cidr) = (json!({ "existing": rack.lab.fact("network") }), format!("{}.128/25", rack.lab.fact("start")));
            sites["lab"] = json!({ "provider": "docker", "image": image(), "internet": false, "network": network, "cidr": cidr });
            if are_routed {
                (sites["lab"]["reaches"], sites["rack"]["reaches"]) = (json!(["rack"]), json!(["lab"]));
            }
        })
    };
    home.ok("init quickstart .");
    let quick_start = home.read("quickstart.yaml");
    let place = |sites: &str| {
        home.write(
            "quickstart.yaml",
            &quick_start.replace("    min: 3", &format!("    min: 2\n    sites: [{sites}]")),
        )
    };
    place("lab, rack");
    declare(false);
    assert_has(&home.fails("up quickstart.yaml --yes --site lab"), &["no route", "reaches"]);
    declare(true);
    home.ok("up quickstart.yaml --yes --site lab");

    const NOTE: Post = Post { path: "/", pause: Duration::ZERO, expected: "under load" };
    let sites = || {
        Vec::from_iter(
            home.instances("app").iter().map(|it| it.0["site"].as_str().unwrap().to_owned()),
        )
    };
    assert_eq!(sites(), ["lab", "rack"]);
    let failures = during(
        &home.endpoint(),
        &[NOTE, NOTE, Post { pause: Duration::from_millis(400), ..NOTE }],
        || {
            for site in ["rack", "lab"] {
                place(site);
                home.ok("up quickstart.yaml --yes");
                assert_eq!(sites(), [site; 2]);
                let (store, app) =
                    (home.instances("store").remove(0), home.instances("app").remove(0));
                assert!(!connects(home, &store, &app.address("http")));
            }
        },
    );
    assert_eq!(failures, [""; 0]);
}

#[test]
#[ignore = "needs Docker"]
fn a_class_runs_under_systemd_on_a_host_that_had_no_puppet() {
    let rack = Rack::new(1);
    let (home, host) = (&rack.home, &rack.addresses()[0]);
    assert_eq!(rack.on(host, "command -v puppet nft redis-server || true"), "");
    let theirs = "[main]\nserver = theirs.test\nnoop = true\nhttp_proxy_port = 8\n";
    rack.on(host, &format!("mkdir /etc/puppet; printf '{theirs}' >/etc/puppet/puppet.conf"));
    let settings = "cat /etc/puppet/puppet.conf /etc/hosts; find /etc -name facter.conf";
    let before = rack.on(host, settings);
    home.up("roles: { work_queue: { exports: { redis: { type: single_port, protocol: tcp } } } }");
    assert_eq!(rack.on(host, "systemctl is-active redis-server"), "active\n");

    // The enrolment script needs no Puppet master, which only signs the certificate request later.
    // The tests in `docker::master` cover a real agent.
    let read = |file| std::fs::read_to_string(format!("{CHECKOUT}/conductor/{file}")).unwrap();
    let enrol = format!(
        "set -- ${{ANCOR_DATA%/*}} node ours.test 8140 production 192.0.2.1 work_queue\n{}{}\ncat $1/puppet.conf",
        read("sites/src/ssh/edit.sh"),
        read("src/runtime/enrol.sh")
    );
    let own = succeeded(home.exec(&home.instances("work_queue")[0], &enrol));
    assert_has(&own, &["server = ours.test", "http_proxy_port = 8"]);
    assert_eq!(rack.on(host, "cat /etc/puppet/puppet.conf"), theirs);

    home.ok("down --yes");
    assert_eq!(rack.on(host, settings), before);
    rack.reboot(host);
    rack.assert_only_sshd_listens();
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs Docker"]
    fn the_shop_runs_under_systemd_on_hosts_that_had_no_puppet() {
        let rack = Rack::new(7);
        let home = &rack.home;
        assert_eq!(rack.on(&rack.addresses()[0], "command -v puppet nft varnishd || true"), "");
        home.ok("init ecommerce .");
        let spec =
            home.read("ecommerce.yaml").replace("min: 2", "min: 1").replace("min: 3", "min: 1");
        home.up(&spec);
        let failures =
            during(&home.endpoint(), ORDERS, || drop(home.ok("instance replace_all webapp")));
        assert_eq!(failures, [""; 0]);
        // A volume stays on its host, so the replacement must be placed on the same host.
        let replica = home.instances("db_slave").remove(0);
        home.ok("instance replace_all db_slave --allow-downtime");
        assert_eq!(address(&home.instances("db_slave")[0]), address(&replica));
        eventually(|| {
            get(&home.endpoint(), "/orders/1").is_ok_and(|it| it.contains(r#""handled""#))
        });
        home.ok("down --yes");
        rack.assert_only_sshd_listens();
    }
}
