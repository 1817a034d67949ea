//! Tests the role library's backup hooks, on deployments that other tests have made.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use super::ecommerce::{an_order_goes_through_every_role, place_order, sql};
use super::{docker, own};
use crate::backups::{create, keep_only_the_key};
use crate::support::load::get;
use crate::support::provided::is_extended;
use crate::support::{Home, eventually, succeeded};

pub fn add_repository(home: &Home) {
    let settings = home.read("home/ancor.yaml");
    home.write("home/ancor.yaml", &format!("backups: {{ repository: ../repository }}\n{settings}"));
}

/// Backs a role up, runs `spoil`, and restores the backup.
pub fn round_trip(home: &Home, role: &str, spoil: impl FnOnce()) {
    add_repository(home);
    let id = create(home, role);
    spoil();
    home.ok(&format!("backup restore {id} --allow-downtime --yes --retries 0"));
    home.ok("status");
}

pub fn redis(home: &Home, command: &str) -> String {
    let password = r#"$(sed -n 's/^requirepass "\(.*\)"$/\1/p' /etc/redis/redis.conf)"#;
    let line = format!("REDISCLI_AUTH={password} redis-cli -p $ANCOR_PORT_REDIS {command}");
    succeeded(home.exec(&home.instances("work_queue")[0], &line))
}

pub fn the_shop_comes_back_from_the_repository_and_the_key(home: &Home) {
    add_repository(home);
    redis(home, "set kept yes");
    let (address, placed, is_over) =
        (home.endpoint(), Mutex::new(BTreeSet::new()), AtomicBool::new(false));
    let (acknowledged, backups) = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            while !is_over.load(SeqCst) {
                let id = place_order(&address).unwrap()["id"].to_string();
                placed.lock().unwrap().insert(id);
            }
        });
        eventually(|| writer.is_finished() || placed.lock().unwrap().len() >= 50);
        let acknowledged = placed.lock().unwrap().clone();
        let output = home.command("--json backup create").output();
        is_over.store(true, SeqCst);
        (acknowledged, succeeded(output.unwrap()))
    });
    assert!(placed.into_inner().unwrap().len() > acknowledged.len());
    let backups: Vec<serde_json::Value> = serde_json::from_str(&backups).unwrap();
    assert_eq!(Vec::from_iter(backups.iter().map(|it| &it["role"])), ["db_master", "work_queue"]);
    let ids = Vec::from_iter(backups.iter().map(|it| it["id"].as_str().unwrap())).join(" ");
    let restore = format!("backup restore {ids} --yes --retries 0");
    if is_extended() {
        it_is_copied_into_staging(home, &restore, acknowledged.last().unwrap());
    }

    let own = own(home);
    for (list, remove) in
        [("ps -aq", "rm -f"), ("volume ls -q", "volume rm"), ("network ls -q", "network rm")]
    {
        docker(&format!("{remove} {}", docker(&format!("{list} {own}")).trim().replace('\n', " ")));
    }
    keep_only_the_key(home);
    home.ok(&restore);
    for server in [home.instances("db_master"), home.instances("db_slave")].concat() {
        let stored = sql(home, &server, "SELECT id FROM orders");
        assert!(acknowledged.is_subset(&stored.lines().map(String::from).collect()));
    }
    assert_eq!(redis(home, "get kept"), "yes\n");
    an_order_goes_through_every_role(home);
}

fn it_is_copied_into_staging(home: &Home, restore: &str, order: &str) {
    let production = || {
        (
            home.list("instance"),
            home.configures(),
            sql(home, &home.instances("db_master")[0], "SELECT id FROM orders"),
        )
    };
    let before = production();
    home.ok("-e staging up ecommerce.yaml --yes --retries 0");
    home.ok(&format!("-e staging {restore} --allow-downtime"));
    let url = home.json("-e staging environment show")["endpoints"][0]["url"].clone();
    let address = url.as_str().unwrap().split('/').nth(2).unwrap();
    for id in [order.to_owned(), place_order(address).unwrap()["id"].to_string()] {
        eventually(|| get(address, &format!("/orders/{id}")).is_ok());
    }
    assert_eq!(production(), before);
    home.ok("-e staging down --yes");
    for volume in home.json("-e staging volume list").as_array().unwrap() {
        home.ok(&format!(
            "-e staging volume purge {} --yes --no-backup",
            volume["name"].as_str().unwrap()
        ));
    }
}
