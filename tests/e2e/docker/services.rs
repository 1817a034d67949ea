//! Tests the etcd, PostgreSQL and Prometheus examples.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::backups::round_trip;
use super::crash::writes_across_a_crash;
use super::service_secrets::rotate_postgresql_password;
use super::{
    assert_no_complaint, assert_strict, connects, container, docker, home_on_shared_image,
};
use crate::support::kills::is_killed_when;
use crate::support::load::{Connection, Post, during, get};
use crate::support::provided::is_extended;
use crate::support::supervised;
use crate::support::{Home, Instance, assert_has, eventually, failed, succeeded};

fn example(name: &str) -> (Home, String) {
    let home = home_on_shared_image("");
    home.ok(&format!("init {name} ."));
    let printed = home.ok(&format!("up {name}.yaml --yes --retries 0"));
    (home, printed)
}

fn names(home: &Home, role: &str) -> BTreeSet<String> {
    home.instances(role).iter().map(|it| it.name().into()).collect()
}

/// Waits for one more write of the etcd example, and asserts that the cluster has all that it has
/// acknowledged. Returns their numbers.
pub fn assert_no_write_lost(home: &Home, writer: &Instance) -> Vec<usize> {
    let acknowledged = || succeeded(home.exec(writer, "cat acknowledged 2>/dev/null || true"));
    let earlier = acknowledged().len();
    eventually(|| acknowledged().len() > earlier);
    let numbers = acknowledged();
    let keys = succeeded(home.exec(writer, "./ask get --prefix --keys-only writer"));
    let stored: BTreeSet<_> = keys.lines().filter_map(|it| it.split('/').nth(1)).collect();
    assert!(numbers.lines().all(|it| stored.contains(it)));
    println!("{} acknowledged writes, none lost", numbers.lines().count());
    numbers.lines().map(|it| it.parse().unwrap()).collect()
}

/// Runs a query in the PostgreSQL example's database, as the superuser.
pub fn sql(home: &Home, on: &Instance, query: &str) -> String {
    succeeded(
        home.exec(on, &format!("cd / && setpriv --reuid postgres psql -XAt app -c '{query}'")),
    )
}

#[test]
#[ignore = "needs Docker"]
fn etcd_grows_shrinks_and_is_upgraded_with_a_majority_ready_and_no_write_lost() {
    let (home, _) = example("etcd");
    let (first, writer) = (home.instances("etcd"), home.instances("writer").remove(0));
    let on_writer = |line: &str| succeeded(home.exec(&writer, line));
    let etcdctl = |line: &str| on_writer(&format!("./ask {line}"));
    let with_no_login = home.exec(&writer, "etcdctl --endpoints $(cat endpoints) get key");
    assert_has(&failed(with_no_login), &["user name is empty"]);
    let members =
        || -> BTreeSet<String> { etcdctl("member list").lines().map(String::from).collect() };
    let assert_nothing_lost = || drop(assert_no_write_lost(&home, &writer));
    let founders = members();
    assert_eq!(founders.len(), 3);
    let arguments = succeeded(home.exec(&first[0], "ps -wwC etcd -o args"));
    assert_has(&arguments, &["--auto-compaction-retention 10m"]);
    assert_nothing_lost();
    assert_strict(&home);
    etcdctl("put kept yes");
    round_trip(&home, "etcd", || drop(on_writer("./ask del kept; ./ask put later yes")));
    assert_eq!(etcdctl("get kept") + &etcdctl("get later"), "kept\nyes\n");
    // The restore has discarded the writes that followed the backup.
    on_writer(": >acknowledged");
    assert_nothing_lost();
    if !is_extended() {
        return;
    }

    // etcd reports a member as healthy only if the member can commit, which needs a quorum.
    let (is_over, all) =
        (AtomicBool::new(false), first.iter().map(|it| it.address("client")).collect::<Vec<_>>());
    let probe = format!(
        "for _ in 1 2 3; do etcdctl --endpoints {} --user root:$(cat password) endpoint health 2>&1 | grep -c 'is healthy'; done | sort -n | tail -1",
        all.join(",")
    );
    let healthy = thread::scope(|scope| {
        let watching = scope.spawn(|| {
            let mut seen = Vec::new();
            while !is_over.load(SeqCst) {
                seen.push(on_writer(&probe).trim().parse::<usize>().unwrap());
                thread::sleep(Duration::from_millis(500));
            }
            seen
        });
        let changing = scope.spawn(|| {
            home.ok("role scale etcd 5");
            assert!(
                members().len() == 5
                    && members().iter().all(|it| it.contains("started") && it.ends_with("false"))
            );
            home.ok("role scale etcd 3");
            assert_eq!(members(), founders);
            home.ok("up etcd.yaml --yes --set release=2");
            assert_eq!(members(), founders, "they have kept their ids, names and addresses");
            assert_has(&home.ok("instance add etcd"), &["with the data that it has"]);
            assert_eq!(members().len(), 4);
        });
        let changed = changing.join();
        is_over.store(true, SeqCst);
        assert!(changed.is_ok());
        watching.join().unwrap()
    });
    assert!(healthy.iter().all(|it| *it >= 2), "{healthy:?}");
    assert!(
        home.instances("etcd")
            .iter()
            .zip(&first)
            .all(|(new, old)| new.0["id"] != old.0["id"] && new.0["version"] == "2")
    );
    assert_nothing_lost();
    assert_strict(&home);

    // Control: the probe does detect a lost majority. The members can only recover together.
    home.ok("role scale etcd 3");
    first[..2].iter().for_each(|it| drop(docker(&format!("rm -f {}", container(&home, it)))));
    assert_eq!(on_writer(&probe), "0\n");
    home.ok("environment repair");
    assert_eq!(members(), founders);
    assert_nothing_lost();

    let count = etcdctl("get --prefix --keys-only writer").len();
    home.ok("down --yes");
    home.ok("up etcd.yaml --yes --retries 0");
    let keys = home.exec(&home.instances("writer")[0], "./ask get --prefix --keys-only writer");
    assert!(succeeded(keys).len() >= count);
}

#[test]
#[ignore = "needs Docker"]
fn an_app_on_postgresql_migrates_once_across_a_crash_and_its_master_fails_over() {
    let (home, _) = example("postgresql");
    assert_no_complaint(&home);
    assert_strict(&home);
    let sql = |on: &Instance, query: &str| sql(&home, on, query);
    let master = || home.instances("db").remove(0);
    let migrations = || sql(&master(), "SELECT version FROM migrations ORDER BY at");
    assert_eq!(migrations(), "1\n");

    // Version 2 of the app fails every POST until the migration has added its column.
    let post = Post { path: "/", pause: Duration::ZERO, expected: "id" };
    let failures = during(&home.endpoint(), &[post, post], || {
        let has_migrated = |progress: &[String]| {
            progress.iter().any(|it| it.starts_with("done") && it.contains("before_rollout"))
                && progress.last().unwrap().starts_with("started")
        };
        assert!(is_killed_when(&home, "up postgresql.yaml --yes --set release=2", has_migrated));
        assert_eq!(home.json("environment show")["state"], "unfinished");
        home.ok("environment commit");
    });
    assert_eq!((failures, migrations()), (vec![], "1\n2\n".into()));
    assert!(home.instances("webapp").iter().all(|it| it.0["version"] == "2"));
    assert_has(&home.ok("environment rollback"), &["WARNING: a rollback skips"]);
    assert_eq!(migrations(), "1\n2\n");

    rotate_postgresql_password(&home);

    let note = || Connection::open(&home.endpoint())?.request("POST", "/", "note", Duration::ZERO);
    let is_everywhere = |id: &str| {
        let id: Value = serde_json::from_str(id).unwrap();
        let (query, replicas) = (
            format!("SELECT count(*) FROM notes WHERE id = {}", id["id"]),
            home.instances("db_replica"),
        );
        assert_eq!(replicas.len(), 2);
        eventually(|| replicas.iter().chain([&master()]).all(|it| sql(it, &query) == "1\n"));
    };
    let (last, replicas) = (note().unwrap(), names(&home, "db_replica"));
    // No WAL record that the old master writes after the promotion may reach a replica. Frequent
    // checkpoints make the old master write such records sooner.
    let hurry = "while :; do /usr/lib/postgresql/*/bin/psql -c CHECKPOINT; sleep 1; done";
    let mut exec = home.program("docker");
    exec.args(["exec", "-d", "-u", "postgres", &container(&home, &master()), "sh", "-c", hurry]);
    succeeded(exec.output().unwrap());
    home.ok("instance replace_all db --allow-downtime --retries 0");
    assert!(replicas.contains(master().name()));
    is_everywhere(&last);
    let last = note().unwrap();
    is_everywhere(&last);

    let write = || Ok(serde_json::from_str::<Value>(&note()?)?["id"].to_string());
    let acknowledged = writes_across_a_crash(&home, ("db", "postgres"), write);
    for server in [home.instances("db"), home.instances("db_replica")].concat() {
        eventually(|| {
            let stored = sql(&server, "SELECT id FROM notes");
            acknowledged.is_subset(&stored.lines().map(String::from).collect())
        });
    }
    let last = note().unwrap();
    round_trip(&home, "db", || drop(sql(&master(), "DELETE FROM notes")));
    is_everywhere(&last);
    is_everywhere(&note().unwrap());
    if !is_extended() {
        return;
    }

    let _server = supervised::start(&home, "interval: 3s");
    let old = master();
    docker(&format!("rm -f {}", container(&home, &old)));
    supervised::await_failover(&home, &old, "db-replica");
    eventually(|| home.json("environment show")["state"] == "deployed");
    is_everywhere(&last);
    is_everywhere(&note().unwrap());
    assert_eq!(migrations(), "1\n2\n");
}

#[test]
#[ignore = "needs Docker"]
fn prometheus_follows_scaling_gets_what_outsiders_cannot_and_holds_up_nothing() {
    let (home, printed) = example("prometheus");
    assert_has(
        &printed,
        &["+ weblb http (80/tcp) from anywhere", "+ prometheus http (9090/tcp) from 10.0.0.0/8"],
    );
    assert!(!printed.contains("weblb metrics"), "{printed}");
    assert_strict(&home);
    let (prometheus, balancer) =
        (home.instances("prometheus").remove(0), home.instances("weblb").remove(0));
    let public = |it: &Instance, channel: &str| {
        format!("{}:{}", it.0["public_ip"].as_str().unwrap(), it.0["exports"][channel]["port"])
    };
    let ask = |login: &str| {
        let url = format!("http://{login}{}/api/v1/targets", public(&prometheus, "http"));
        home.exec(&prometheus, &format!("curl -sS --noproxy '*' {url}"))
    };
    let password =
        home.json(&format!("hiera {} exports.http.secrets.password --reveal", prometheus.name()));
    let login = format!("prometheus:{}@", password.as_str().unwrap());
    let refusal = get(&public(&prometheus, "http"), "/api/v1/targets").unwrap_err();
    assert_has(&refusal.to_string(), &["401"]);
    assert_has(&succeeded(ask("prometheus:prometheus@")), &["Unauthorized"]);
    let await_targets = || {
        let wanted: BTreeSet<_> = (&names(&home, "webapp") | &names(&home, "weblb"))
            .into_iter()
            .map(|it| (it, true))
            .collect();
        eventually(|| {
            let answer: Value = serde_json::from_slice(&ask(&login).stdout).unwrap_or_default();
            let targets = answer["data"]["activeTargets"].as_array().into_iter().flatten();
            wanted
                == targets
                    .map(|it| {
                        (it["labels"]["instance"].as_str().unwrap().into(), it["health"] == "up")
                    })
                    .collect()
        });
    };
    await_targets();
    for count in [4, 2].into_iter().filter(|_| is_extended()) {
        home.ok(&format!("role scale webapp {count}"));
        await_targets();
    }

    assert_has(&get(&public(&balancer, "http"), "/").unwrap(), &["Hello from webapp-"]);
    assert!(get(&public(&balancer, "metrics"), "/metrics").is_err());
    assert!(!connects(&home, &home.instances("webapp")[0], &balancer.address("metrics")));
    let scrape = format!("curl -fsS --noproxy '*' http://{}/metrics", balancer.address("metrics"));
    assert_has(&succeeded(home.exec(&prometheus, &scrape)), &["haproxy_backend_active_servers"]);

    // Control: outside clients can connect only if an allowed range includes them.
    let spec = home.read("prometheus.yaml");
    for (range, is_admitted) in [("203.0.113.0/24", false), ("10.0.0.0/8", true)] {
        let plan = home.up(&spec.replace("public: false", &format!("public: [{range}]")));
        assert!(
            plan["changes"] == json!([])
                && plan["openings"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|it| it["from"] == range && it["state"] == "opens")
        );
        assert_eq!(get(&public(&balancer, "metrics"), "/metrics").is_ok(), is_admitted);
    }
    if !is_extended() {
        return;
    }

    docker(&format!("kill {}", container(&home, &prometheus)));
    for line in ["role scale webapp 3", "instance replace_all webapp"] {
        let output = home.command(line).output().unwrap();
        assert_has(&String::from_utf8_lossy(&output.stderr), &["was not notified of this change"]);
        succeeded(output);
    }
    home.ok("environment repair");
    await_targets();
}
