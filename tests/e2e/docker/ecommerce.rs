//! Tests the paper's eCommerce system from deployment to removal. All parts share one deployment.

use std::collections::BTreeSet;
use std::io::Read;
use std::process::Stdio;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::backups::{redis, the_shop_comes_back_from_the_repository_and_the_key};
use super::crash::writes_across_a_crash;
use super::library::{ORDERS, SLOW_ORDER};
use super::shop_secrets::new_passwords_fail_no_request;
use super::{
    apply_strictly, assert_no_complaint, assert_strict, connects, container, docker,
    home_on_shared_image,
};
use crate::support::load::{Connection, during, get};
use crate::support::provided::is_extended;
use crate::support::server::signal;
use crate::support::supervised::{self, await_decision, between_rounds, checks_until_withdrawn};
use crate::support::{Home, Instance, assert_has, eventually, succeeded};

/// A wrk script in which one request in ten places an order, and the others read from a replica. It
/// logs the status of every response, so that a test can wait for responses instead of sleeping.
const MIX: &str = r#"
local sent = 0
request = function()
  sent = sent + 1
  if sent % 10 > 0 then return wrk.format("GET", "/") end
  return wrk.format("POST", "/orders", { ["Content-Type"] = "application/x-www-form-urlencoded" }, "item=tea")
end
local log = io.open("statuses", "a")
log:setvbuf("line")
response = function(status) log:write(status .. "\n") end"#;

/// At full speed, wrk uses most of a small machine and a change takes several times as long. So its
/// connections pause between requests, unless `ANCOR_FULL_LOAD` is set.
const REST: &str = "\ndelay = function() return math.random(2000) end";

fn is_full_load() -> bool {
    std::env::var_os("ANCOR_FULL_LOAD").is_some()
}

#[test]
#[ignore = "needs Docker and wrk"]
fn the_shop_takes_orders_through_scaling_a_failover_and_another_balancer() {
    let (home, began) = (home_on_shared_image(""), Instant::now());
    home.ok("init ecommerce .");
    home.ok("up ecommerce.yaml --yes --retries 0");
    println!("up in {:.0?}", began.elapsed());
    assert_eq!(home.list("instance").len(), 11);
    assert_no_complaint(&home);
    assert_strict(&home);
    an_order_goes_through_every_role(&home);
    the_papers_experiments_fail_no_request(&home);
    replacing_the_master_loses_no_order(&home);
    killing_the_masters_process_loses_no_order(&home);
    let client = new_passwords_fail_no_request(&home);
    it_comes_back_after_every_container_restarts(&home);
    client.assert_old_passwords_are_refused();
    if is_extended() {
        the_supervisor_repairs_an_app_and_fails_a_lost_master_over(&home);
        one_edit_each_brings_haproxy_and_ansible(&home);
    }
    no_password_is_shown_or_given_to_a_balancer(&home);
    if is_extended() {
        the_shops_orders_outlive_the_environment(&home);
    }
    the_shop_comes_back_from_the_repository_and_the_key(&home);
    a_demotion_holds_only_for_its_own_instance(&home);
}

/// None of the shop's roles has `run`, so Puppet starts each service again, as its imports allow.
fn it_comes_back_after_every_container_restarts(home: &Home) {
    let (address, began) = (home.endpoint(), Instant::now());
    let order = place_order(&address).unwrap()["id"].clone();
    let containers = docker(&format!("ps -q {}", super::own(home)));
    docker(&format!("restart -t 0 {}", containers.trim().replace('\n', " ")));
    eventually(|| get(&address, &format!("/orders/{order}")).is_ok());
    eventually(|| home.command("status").output().unwrap().status.success());
    println!("healthy {:.0?} after the restart", began.elapsed());
    an_order_goes_through_every_role(home);
}

fn names(home: &Home, role: &str) -> Vec<String> {
    home.instances(role).iter().map(|it| it.name().into()).collect()
}

pub fn place_order(address: &str) -> std::io::Result<Value> {
    let placed = Connection::open(address)?.request(
        "POST",
        "/orders",
        "item=%3Cb%3E%27%C3%A9",
        Duration::ZERO,
    )?;
    Ok(serde_json::from_str(&placed)?)
}

pub fn sql(home: &Home, on: &Instance, query: &str) -> String {
    succeeded(home.exec(on, &format!("mariadb -NB shop -e '{query}'")))
}

pub fn an_order_goes_through_every_role(home: &Home) {
    for balancer in home.instances("weblb") {
        let address = format!("{}:80", balancer.0["public_ip"].as_str().unwrap());
        let (path, mut order) =
            (format!("/orders/{}", place_order(&address).unwrap()["id"]), Value::Null);
        eventually(|| {
            order =
                serde_json::from_str(&get(&address, &path).unwrap_or_default()).unwrap_or_default();
            order["state"] == "handled"
        });
        assert_eq!(order["item"], "<b>'é");
        for (field, role) in [
            ("taken_by", "webapp"),
            ("written_to", "db_master"),
            ("handled_by", "worker"),
            ("read_from", "db_slave"),
        ] {
            assert!(names(home, role).iter().any(|it| order[field] == *it), "{field}: {order}");
        }
    }
}

/// Waits until wrk has received `count` more responses.
fn await_answers(home: &Home, count: usize) {
    let answers = || home.read("statuses").lines().count();
    let before = answers();
    eventually(|| answers() >= before + count);
}

/// Runs a change under wrk, with the paper's 4 threads and 40 connections, and returns wrk's
/// report. The load starts before the change. wrk's timeout is longer than the balancers', so a
/// hung request shows as a balancer error, while a request that a busy machine delays is not
/// reported.
fn under_wrk(home: &Home, name: &str, change: impl FnOnce()) -> String {
    let rest = if is_full_load() { "" } else { REST };
    home.write("mix.lua", &[MIX, rest].concat());
    home.write("statuses", "");
    let mut wrk = home.program("wrk");
    wrk.args([
        "-t4",
        "-c40",
        "-d30m",
        "--timeout=2m",
        "-s",
        "mix.lua",
        &format!("http://{}/", home.endpoint()),
    ]);
    let mut wrk = wrk.stdout(Stdio::piped()).spawn().expect("`tests/run docker` installs wrk");
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        await_answers(home, 10);
        change();
        await_answers(home, 10);
    }));
    signal(&wrk, "INT");
    let mut report = String::new();
    wrk.stdout.take().unwrap().read_to_string(&mut report).unwrap();
    assert!(wrk.wait().unwrap().success() && outcome.is_ok());
    println!("{name}\n{report}");
    report
}

fn the_papers_experiments_fail_no_request(home: &Home) {
    let oldest = |role| format!("instance remove {}", names(home, role)[0]);
    let mut lines = vec!["instance add webapp".into(), oldest("webapp")];
    if is_extended() {
        let more = ["instance add db_slave", &oldest("db_slave"), "instance replace_all webapp"];
        lines.extend(more.map(String::from));
    }
    let answers = if is_full_load() { 4000 } else { 200 };
    let mut reports = vec![under_wrk(home, "baseline", || await_answers(home, answers))];
    // wrk's requests finish instantly, so add slow requests that are in flight during every step.
    let failures = during(&home.endpoint(), &[SLOW_ORDER; 2], || {
        reports.extend(lines.iter().map(|line| under_wrk(home, line, || drop(home.ok(line)))));
    });
    assert_eq!(failures, [""; 0]);
    for report in reports {
        assert!(
            report.contains("requests in")
                && !report.contains("errors")
                && !report.contains("Non-2xx"),
            "{report}"
        );
    }

    // Control: wrk does report errors when a member disappears without being withdrawn.
    let victim = home.instances("webapp").remove(0);
    let report =
        under_wrk(home, "a web server that is killed", || {
            succeeded(home.exec(
                &victim,
                "master=$(cat /run/shop/web.pid); kill -9 $master $(pgrep -P $master)",
            ));
            eventually(|| home.read("statuses").lines().any(|status| status.starts_with('5')));
        });
    assert_has(&report, &["Non-2xx"]);
    succeeded(home.exec(&victim, "shop-control web start"));
    // After a refused connection, Varnish fails requests for a moment without trying the server
    // again.
    let address = home.endpoint();
    eventually(|| place_order(&address).is_ok_and(|it| it["taken_by"] == victim.name()));
}

fn replacing_the_master_loses_no_order(home: &Home) {
    let (old, replicas) = (home.instances("db_master").remove(0), names(home, "db_slave"));
    let (address, is_over) = (home.endpoint(), AtomicBool::new(false));
    let has_begun = Barrier::new(4);
    // Each writer places an order before the change begins, and another after it has ended.
    let write = || {
        let place = || {
            let order = place_order(&address).unwrap();
            (Instant::now(), order["id"].to_string(), order["written_to"] == old.name())
        };
        let first = std::panic::catch_unwind(place);
        has_begun.wait();
        let mut placed = vec![first.unwrap()];
        while !is_over.load(SeqCst) {
            placed.push(place());
            thread::sleep(Duration::from_millis(200));
        }
        placed.push(place());
        placed
    };
    let (outcome, mut placed) = thread::scope(|scope| {
        let writers = [(); 3].map(|()| scope.spawn(write));
        has_begun.wait();
        let outcome =
            home.command(&format!("instance replace {} --allow-downtime", old.name())).output();
        is_over.store(true, SeqCst);
        (outcome, writers.map(|it| it.join().unwrap()).concat())
    });
    succeeded(outcome.unwrap());
    placed.sort();
    let last_on_old = placed.iter().rposition(|it| it.2).unwrap();
    let pause = placed[last_on_old + 1].0 - placed[last_on_old].0;
    let longest = placed.windows(2).map(|it| it[1].0 - it[0].0).max().unwrap();
    println!(
        "{} orders; a pause of {pause:.2?} between the masters, and at most {longest:.2?} anywhere",
        placed.len()
    );

    let (new, others) = (home.instances("db_master").remove(0), home.instances("db_slave"));
    assert!(replicas.contains(&new.name().into()) && others.len() == 2);
    let acknowledged: BTreeSet<_> = placed.iter().map(|it| it.1.as_str()).collect();
    assert_eq!(acknowledged.len(), placed.len(), "two orders have one id");
    for server in others.iter().chain([&new]) {
        eventually(|| {
            acknowledged.is_subset(&sql(home, server, "SELECT id FROM orders").lines().collect())
        });
    }
    let aside: Vec<_> =
        home.list("volume").into_iter().filter(|it| it["state"] == "set_aside").collect();
    assert!(aside.len() == 1 && aside[0]["name"] == old.0["volumes"]["data"]);
    assert!(
        connects(home, &others[0], &new.address("querying"))
            && !connects(home, &new, &others[0].address("querying"))
    );
    assert!(!connects(home, &home.instances("weblb")[0], &new.address("querying")));
    assert_eq!(
        sql(home, &new, "SELECT @@read_only") + &sql(home, &others[0], "SELECT @@read_only"),
        "0\n1\n"
    );
    an_order_goes_through_every_role(home);
}

fn killing_the_masters_process_loses_no_order(home: &Home) {
    let address = home.endpoint();
    let place = || Ok(place_order(&address)?["id"].to_string());
    // MariaDB's wrapper script would restart the server before the supervisor noticed the crash.
    let master = ("db_master", "mariadbd|mariadbd-safe|mysqld_safe");
    let acknowledged = writes_across_a_crash(home, master, place);
    for server in [home.instances("db_master"), home.instances("db_slave")].concat() {
        eventually(|| {
            let stored = sql(home, &server, "SELECT id FROM orders");
            acknowledged.is_subset(&stored.lines().map(String::from).collect())
        });
    }
}

fn the_supervisor_repairs_an_app_and_fails_a_lost_master_over(home: &Home) {
    let server = supervised::start_again(home, "interval: 5s, drift: 30s");
    let kill = |it: &Instance| docker(&format!("kill {}", container(home, it)));
    let app = home.instances("webapp").remove(0);
    let server = between_rounds(home, server, || drop(kill(&app)));
    await_decision(home, "repaired", app.name());
    assert_eq!(checks_until_withdrawn(home, "webapp"), 1);
    assert!(connects(home, &home.instances("weblb")[0], &app.address("http")));
    assert!(!connects(home, &home.instances("worker")[0], &app.address("http")));

    let (master, replicas, apps) =
        (home.instances("db_master").remove(0), names(home, "db_slave"), names(home, "webapp"));
    let last = place_order(&home.endpoint()).unwrap()["id"].to_string();
    eventually(|| {
        sql(home, &home.instances("db_slave")[1], "SELECT id FROM orders")
            .lines()
            .any(|it| it == last)
    });
    let began = Instant::now();
    docker(&format!("rm -f {}", container(home, &master)));
    eventually(|| place_order(&home.endpoint()).is_ok());
    println!("orders are taken again after {:.1?}", began.elapsed());
    supervised::await_failover(home, &master, "db-slave");
    let new = home.instances("db_master").remove(0);
    assert!(replicas.contains(&new.name().into()) && names(home, "db_slave").len() == 2);
    assert!(sql(home, &new, "SELECT id FROM orders").lines().any(|it| it == last));

    let queue = home.instances("work_queue").remove(0);
    docker(&format!("exec {} nft insert rule inet ancor input accept", container(home, &queue)));
    await_decision(home, "restore", queue.name());
    await_decision(home, "repaired", "production");
    println!("{}", home.ok("environment decisions"));
    drop(server);
    assert_eq!((home.drift(), names(home, "webapp")), (vec![], apps));
    home.ok("status");
    an_order_goes_through_every_role(home);
}

fn one_edit_each_brings_haproxy_and_ansible(home: &Home) {
    let edit = |from, to| {
        home.write("ecommerce.yaml", &home.read("ecommerce.yaml").replace(from, to));
        home.ok("environment plan ecommerce.yaml --allow-downtime=work_queue");
        home.ok("environment commit");
    };
    let (address, apps) = (home.endpoint(), names(home, "webapp"));
    edit("weblb::default", "weblb::haproxy");
    assert_eq!((home.endpoint(), names(home, "webapp")), (address.clone(), apps.clone()));
    for balancer in home.instances("weblb") {
        assert_eq!(
            succeeded(home.exec(&balancer, "ps -eo comm | grep -xE 'haproxy|varnishd' | uniq")),
            "haproxy\n"
        );
    }
    let failures =
        during(&address, ORDERS, || drop(home.ok(&format!("instance replace {}", apps[0]))));
    assert_eq!(failures, [""; 0]);

    redis(home, "set kept yes");
    edit("puppet: role::ecommerce::work_queue::default", "");
    assert_has(
        &home.ok(&format!("instance logs {}", names(home, "work_queue")[0])),
        &["PLAY RECAP"],
    );
    assert_eq!(redis(home, "get kept"), "yes\n");
    an_order_goes_through_every_role(home);
}

fn no_password_is_shown_or_given_to_a_balancer(home: &Home) {
    let mut shown = home.ok("state export") + &home.ok("inventory");
    for name in home.configures().keys() {
        shown += &home.ok(&format!("instance logs {name}"));
    }
    let balancer = home.instances("weblb").remove(0);
    for (role, channel) in [("db_master", "querying"), ("work_queue", "redis")] {
        let password = home.json(&format!(
            "hiera {} exports.{channel}.secrets.password --reveal",
            names(home, role)[0]
        ));
        assert!(!shown.contains(password.as_str().unwrap()));
        let has = |it: &Instance| {
            home.exec(it, &format!("grep -rqF {password} /var/lib/ancor")).status.success()
        };
        assert!(!has(&balancer) && has(&home.instances("webapp")[0]));
    }
}

fn the_shops_orders_outlive_the_environment(home: &Home) {
    let count = || sql(home, &home.instances("db_master")[0], "SELECT COUNT(*) FROM orders");
    let before = count();
    home.ok("down --yes");
    home.ok("up ecommerce.yaml --yes --retries 0");
    assert_eq!(count(), before);
    an_order_goes_through_every_role(home);
}

/// A pooled host keeps the files of its previous instance, including the record of a demotion.
fn a_demotion_holds_only_for_its_own_instance(home: &Home) {
    let master = home.instances("db_master").remove(0);
    for (demoted, read_only) in [(master.name(), "1\n"), ("a-former-master", "0\n")] {
        succeeded(home.exec(&master, &format!("ANCOR_INSTANCE={demoted} mariadb-control demote")));
        let said = apply_strictly(home, &master, "");
        assert_eq!(sql(home, &master, "SELECT @@read_only"), read_only, "{said}");
    }
}
