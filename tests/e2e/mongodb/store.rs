//! Tests the MongoDB store with one ancor process at a time.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_store::{MongoStore, Store, Write};
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Bson, Document, doc};

use super::replica_set::ReplicaSet;
use crate::store::conformance::{self, put};
use crate::store::{fixtures, state};
use crate::support::{Home, assert_has, block_on, failed, succeeded};

/// Opens a store whose leases outlast any test.
async fn open(url: &str) -> Box<dyn Store> {
    Box::new(MongoStore::open(url, Duration::from_secs(3600)).await.unwrap())
}

#[test]
#[ignore = "needs mongod"]
fn the_store_conforms_and_a_write_waits_for_a_majority() {
    let set = ReplicaSet::of(3);
    block_on(conformance::store(async || open(&set.url("conforms")).await));

    // The URL asks for weaker guarantees, which the store must ignore.
    let store = block_on(open(&format!("{}?w=1", set.url("majority"))));
    let (lease, primary) = (block_on(store.lease("a")).unwrap(), set.primary());
    let signal_others =
        |name| (0..3).filter(|&it| it != primary).for_each(|it| set.signal(it, name));
    signal_others("STOP");
    block_on(async {
        let mut write = store.write(&lease, vec![put("k", "", b"kept")]);
        let early = tokio::time::timeout(Duration::from_secs(1), &mut write).await;
        signal_others("CONT");
        assert!(early.is_err(), "one member of three has acknowledged it");
        write.await.unwrap();
    });
    set.signal(set.primary(), "KILL");
    assert_eq!(block_on(store.get("a", "k", "")).unwrap().unwrap(), b"kept");
}

#[test]
#[ignore = "needs mongod"]
fn the_database_fences_a_writer_that_believes_in_its_lease() {
    let set = ReplicaSet::of(1);
    let [store, other] = [(); 2].map(|()| block_on(open(&set.url("fence"))));
    let stale = block_on(store.lease("a")).unwrap();
    block_on(store.write(&stale, vec![put("k", "", b"in time")])).unwrap();
    // This simulates a machine that sleeps while its clock stands still.
    set.expire_leases("fence");
    let _newer = block_on(other.lease("a")).unwrap();
    stale.deadline.check().unwrap();
    assert!(block_on(store.write(&stale, vec![put("k", "", b"late")])).is_err());
    drop(stale);
    assert_eq!(block_on(other.get("a", "k", "")).unwrap().unwrap(), b"in time");
    assert!(block_on(store.is_leased("a")).unwrap(), "the stale one has released its successor's");
}

#[test]
#[ignore = "needs mongod"]
fn a_batch_that_outgrows_a_transaction_is_written_completely_or_not_at_all() {
    let set = ReplicaSet::of(1);
    let [store, other] = [(); 2].map(|()| block_on(open(&set.url("large"))));
    let lease = block_on(store.lease("a")).unwrap();
    // The value is incompressible, and about as large as the server's cache.
    let mut large = vec![0; 200 << 20];
    fastrand::Rng::with_seed(1).fill(&mut large);
    block_on(store.write(&lease, vec![put("files", "", &large)])).unwrap();
    assert!(block_on(other.get("a", "files", "")).unwrap().unwrap() == large);

    let batch = |value: &[u8]| {
        let many = (0..25_000).map(|nth| put("task", &nth.to_string(), value));
        Vec::from_iter(
            [Write::DeleteKind("files"), Write::DeleteKind("task")].into_iter().chain(many),
        )
    };
    let values = || {
        BTreeSet::from_iter(block_on(other.read("a", &[])).unwrap().into_iter().map(|it| it.value))
    };
    block_on(store.write(&lease, batch(b"first"))).unwrap();
    // The first write fails while its batch is being staged, and the second when its batch is
    // partly applied.
    for (namespace, seen) in [("large.staged", &b"first"[..]), ("large.records", b"second")] {
        let data = doc! { "failCommands": ["insert"], "namespace": namespace, "errorCode": 8 };
        let fail = |mode: Bson| {
            set.ask(0, doc! { "configureFailPoint": "failCommand", "mode": mode, "data": &data })
                .unwrap()
        };
        fail(doc! { "skip": 1 }.into());
        assert!(block_on(store.write(&lease, batch(b"second"))).is_err());
        fail("off".into());
        assert_eq!(values(), [seen.to_vec()].into());
        assert_eq!(block_on(other.keys("a", "task")).unwrap().len(), 25_000);
    }
    block_on(store.write(&lease, vec![Write::DeleteAll])).unwrap();
    assert_eq!(values(), [].into());
}

#[test]
#[ignore = "needs mongod"]
fn every_kind_of_record_goes_from_sqlite_to_mongodb_and_back_unchanged() {
    let (set, home) = (ReplicaSet::of(1), Home::new());
    let export = state::with_every_kind_of_record(&home);
    assert_goes_there_and_back(&home, &set.url("moved"), &export);
    for line in
        ["environment list", "instance list", "task list", "token list", "-e hosts instance list"]
    {
        let line = format!("--json {line}");
        assert_eq!(in_store(&home, &set.url("moved"), "second", &line), home.ok(&line));
    }

    for folder in fixtures::DUMPS {
        let home = fixtures::dumped_store(folder);
        assert_goes_there_and_back(&home, &set.url(folder), &home.ok("state export"));
    }
    // Starting a replica set takes longer than this scenario, so it shares this one.
    super::rekey::with_two_servers(&set.url("rekeyed"));
}

fn assert_goes_there_and_back(home: &Home, url: &str, export: &str) {
    home.ok("state export there");
    in_store(home, url, "second", "state import there");
    assert!(!home.path("second/state.db").exists());
    in_store(home, url, "second", "state export back");
    in_store(home, "sqlite", "third", "state import back");
    assert_eq!([home.read("back"), in_store(home, "sqlite", "third", "state export")], [export; 2]);
}

fn in_store(home: &Home, store: &str, folder: &str, line: &str) -> String {
    let mut command = home.command(line);
    command.env("ANCOR_STORE", store).env("ANCOR_HOME", home.path(folder));
    succeeded(command.output().unwrap())
}

#[test]
#[ignore = "needs mongod"]
fn format_1_opens_intact_and_a_newer_one_is_refused() {
    let (set, home) = (ReplicaSet::of(1), fixtures::home_for_format_1());
    home.write("home/ancor.yaml", &format!("store: {}", set.url("old")));
    set.with("old", async |it| {
        let collection = |name| it.collection::<Document>(name);
        collection("meta").insert_one(doc! { "_id": "format", "format": 1_i64 }).await?;
        for ([space, kind, key], bytes) in fixtures::records_of_format_1() {
            let stamp = doc! { "$set": { "stamp": 1_i64 } };
            collection("spaces").update_one(doc! { "_id": &space }, stamp).upsert(true).await?;
            let value = Binary { subtype: BinarySubtype::Generic, bytes };
            let record =
                doc! { "space": space, "kind": kind, "key": key, "part": 0, "value": value };
            collection("records").insert_one(record).await?;
        }
        Ok(())
    });
    fixtures::assert_opens_format_1(&home);

    let opened_before = block_on(open(&set.url("old")));
    let lease = block_on(opened_before.lease("hosts")).unwrap();
    set.with("old", async |it| {
        it.collection::<Document>("meta")
            .update_many(doc! {}, doc! { "$set": { "format": 99 } })
            .await
    });
    assert_has(&home.fails("environment add more"), &["has format 99", "Upgrade ancor"]);
    block_on(conformance::refuses_a_raised_format(&*opened_before, &lease));
    let count = |it: mongodb::Database| async move {
        it.collection::<Document>("records").count_documents(doc! { "kind": "late" }).await
    };
    assert_eq!(set.with("old", count), 0);
}

#[test]
#[ignore = "needs mongod"]
fn a_store_that_cannot_be_used_says_why_and_shows_no_password() {
    let (alone, home) = (ReplicaSet::standalone(), Home::new());
    let url = alone.url("ancor");
    let list = |url: &str| {
        failed(home.command("environment list").env("ANCOR_STORE", url).output().unwrap())
    };
    assert_has(&list(&url), &["not a replica set", "--replSet"]);
    let with = |password| url.replace("//", &format!("//user:{password}@"));
    let refused = list(&with("hunter2"));
    drop(alone);
    let errors = [
        (refused, "Authentication failed"),
        (list(&with("hunter2@:/")), "percent-encode"),
        (list(&with("hunter2").replace("mongodb", "mongo")), "mongodb://"),
        (list(&format!("{}?serverSelectionTimeoutMS=200", with("hunter2"))), "no primary"),
    ];
    for (error, cause) in errors {
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}
