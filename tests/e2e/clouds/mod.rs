//! Tests the cloud providers against a real OpenStack control plane and against moto, which
//! simulates EC2. A server is backed by a container only if a test needs to log in to it. See
//! `tests/labs/lab.py`.

mod across;
mod ec2;
mod ec2_options;
mod openstack;
mod openstack_answers;
mod proxy;

use std::collections::BTreeMap;
use std::fs;

use ancor_conductor::config::Config;
use serde_json::{Value, json};

use crate::support::kills::is_killed;
use crate::support::{Home, Instance, assert_has, block_on, conformance, provided, succeeded};
use proxy::Proxy;

/// The names or other identifiers of all of a tenant's resources, by kind, as the cloud's own
/// client lists them.
type Census = BTreeMap<String, Vec<String>>;

/// The paper's eCommerce topology, on images that need no login.
const SHOP: &str = r##"
x-port: &port { type: single_port, protocol: tcp }
x-services: &services { db_master: querying, db_slave: querying, work_queue: redis }
x-data: &data { data: { path: /data, size: 1GiB } }
x-baked: &baked
  it:
    user_data: |
      #cloud-config
      write_files: [{ path: /etc/imports.json, content: {{json (json imports)}} }]
roles:
  weblb: { min: 2, is_public: true, exports: { http: { <<: *port, number: 80 } }, imports: { webapp: http }, implementations: *baked }
  webapp: { min: 3, spread: zone, exports: { http: *port }, imports: *services, implementations: *baked }
  worker: { min: 2, imports: *services, implementations: *baked }
  work_queue: { exports: { redis: *port }, implementations: *baked }
  db_master: { exports: { querying: *port }, volumes: *data, implementations: *baked }
  db_slave: { min: 2, exports: { querying: *port }, volumes: *data, imports: { db_master: querying }, implementations: *baked }"##;

const PAIR: &str = r##"
x-baked: &baked { it: { user_data: "#cloud-config\n# {{json imports}}" } }
roles:
  front: { is_public: true, exports: { http: &port { type: single_port, protocol: tcp } }, imports: { back: http }, implementations: *baked }
  back: { exports: { http: *port }, volumes: { data: { path: /data, size: 1GiB } }, implementations: *baked }"##;

fn declare(home: &Home, site: &Value) {
    home.write(
        "home/ancor.yaml",
        &json!({ "default_site": "cloud", "sites": { "cloud": site } }).to_string(),
    );
}

/// Claims a /24 for guest containers, from a range that is reserved for testing. No other test of
/// this run gets the same /24.
fn free_range() -> String {
    let first = std::process::id();
    let is_claimed =
        |third: &u32| fs::create_dir(provided::path(&format!("range-{third}"))).is_ok();
    format!("198.18.{}.0/24", (first..first + 256).map(|it| it % 256).find(is_claimed).unwrap())
}

fn sorted<T: ToString>(items: impl IntoIterator<Item = T>) -> Vec<String> {
    let mut items: Vec<_> = items.into_iter().map(|it| it.to_string()).collect();
    items.sort();
    items
}

fn field(rows: &[Value], key: &str) -> Vec<String> {
    sorted(rows.iter().filter_map(|it| it[key].as_str()))
}

/// Asserts that the tenant has exactly the environment's resources in addition to those it had
/// `before`. A rule is written `ROLE PORT SOURCE`.
#[track_caller]
fn assert_exact(home: &Home, before: &Census, now: Census) {
    let (instances, volumes) = (home.list("instance"), home.list("volume"));
    let roles = if instances.is_empty() { Vec::new() } else { home.list("role") };
    let of = |role: &Value| Vec::from_iter(instances.iter().filter(|it| it["role"] == *role));
    let mut rules = Vec::new();
    for role in &roles {
        let (name, ports) = (role["slug"].as_str().unwrap(), &of(&role["slug"])[0]["exports"]);
        let importers =
            roles.iter().filter(|it| it["imports"].to_string().contains(&format!("\"{name}\"")));
        let sources = importers
            .flat_map(|it| of(&it["slug"]))
            .map(|it| format!("{}/32", it["ip_address"].as_str().unwrap()));
        for source in sources.chain((role["is_public"] == true).then(|| "0.0.0.0/0".into())) {
            rules.extend(
                ports
                    .as_object()
                    .unwrap()
                    .values()
                    .map(|it| format!("{name} {} {source}", it["port"])),
            );
        }
    }
    let led = instances.iter().filter_map(|it| {
        Some(format!("{} {}", it["public_ip"].as_str()?, it["ip_address"].as_str()?))
    });
    let placed = instances.iter().map(|it| {
        format!("{} {}", it["name"].as_str().unwrap(), it["ip_address"].as_str().unwrap())
    });
    let held = volumes.iter().map(|it| {
        format!(
            "{} {}",
            it["name"].as_str().unwrap(),
            if it["state"] == "attached" { "in-use" } else { "available" }
        )
    });
    let one = || vec!["network".to_owned(); usize::from(!instances.is_empty())];
    let mut expected = before.clone();
    for (kind, names) in [
        ("servers", sorted(placed)),
        ("volumes", sorted(held)),
        ("addresses", sorted(led)),
        ("groups", field(&roles, "slug")),
        ("rules", rules),
        ("networks", one()),
        ("routers", one()),
        ("ports", field(&instances, "name")),
    ] {
        expected.entry(kind.into()).and_modify(|it| *it = sorted(it.iter().chain(&names)));
    }
    assert_eq!(now, expected);
}

fn remove_all(home: &Home) {
    home.ok("down --yes");
    for name in field(&home.list("volume"), "name") {
        home.ok(&format!("volume purge {name} --yes"));
    }
}

fn the_shop_is_scaled_and_replaced(home: &Home, census: &dyn Fn() -> Census) -> Census {
    let before = census();
    home.up(SHOP);
    assert_eq!(home.list("instance").len(), 11);
    assert_exact(home, &before, census());
    let addresses = field(&home.list("instance"), "public_ip");

    // The balancers' user data lists their members, so adding a member replaces the balancers. The
    // replacements keep the public addresses.
    let plan = home.json("instance add webapp");
    assert_eq!(
        field(plan["changes"].as_array().unwrap(), "role"),
        ["webapp", "weblb", "weblb", "weblb", "weblb"]
    );
    home.ok(&format!("instance replace {}", home.instances("worker")[0].name()));
    home.ok("role scale webapp 3");
    assert_eq!(field(&home.list("instance"), "public_ip"), addresses);
    assert_exact(home, &before, census());
    assert_eq!(home.drift(), [""; 0]);
    assert_eq!(home.json("environment commit")["steps"], json!([]));
    before
}

/// `lost` is a second home that has the same site but none of the environment's state.
fn a_runner_that_has_lost_its_state_is_refused(lost: &Home) {
    lost.write("spec.yaml", SHOP);
    assert_has(
        &lost.fails("up spec.yaml --yes"),
        &["already holds an environment named `production`", "state import"],
    );
    assert_eq!(lost.json("environment list"), json!([]));
}

fn faults_and_kills_leave_no_duplicate_and_no_orphan(
    home: &Home,
    proxy: &Proxy,
    census: &dyn Fn() -> Census,
) {
    let before = census();
    home.write("spec.yaml", PAIR);
    proxy.set_faults(true);
    for line in ["up spec.yaml --yes", "instance replace_all back --allow-downtime", "down --yes"] {
        let (mut line, mut kills) = (line, 0);
        while is_killed(home, line, 7 + 4 * kills) {
            (line, kills) = ("environment commit", kills + 1);
        }
        assert!(kills > 0, "{line} was never killed");
        println!("killed {kills} times");
        assert_exact(home, &before, census());
    }
    remove_all(home);
    assert_eq!(census(), before);
    proxy.assert_every_fault_was_met();
}

/// Credentials come from environment variables, so the test reruns itself in a process that has the
/// home's variables.
fn conforms(test: &str, home: impl FnOnce() -> Home) {
    match std::env::var_os("CONFORMING_SITE") {
        Some(path) => block_on(conformance::provider(
            Config::load(path.as_ref()).unwrap().site("cloud").unwrap(),
        )),
        None => {
            let home = home();
            let mut again = home.program(std::env::current_exe().unwrap().to_str().unwrap());
            again
                .args([test, "--exact", "--ignored"])
                .env("CONFORMING_SITE", home.path("home/ancor.yaml"));
            assert_has(&succeeded(again.output().unwrap()), &["1 passed"]);
        }
    }
}

/// Returns the id of the container that backs an instance's server, or an empty string.
fn guest_of(lab: &str, instance: &Instance) -> String {
    let docker = |words: &[&str]| {
        succeeded(std::process::Command::new("docker").args(words).output().unwrap())
    };
    let all = docker(&["ps", "-q", &format!("--filter=label=ancor.lab={lab}")]);
    let is_it = |id: &&str| {
        docker(&["inspect", "-f", "{{.Config.Hostname}}", id]).trim() == instance.name()
    };
    all.lines().find(is_it).unwrap_or_default().into()
}
