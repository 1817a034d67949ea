//! The guarantees of `Store`, which every implementation must pass, and what is particular to SQLite.

use ancor_conductor::Error;
use ancor_conductor::store::{Lease, SqliteStore, Store, Write};

fn put(kind: &'static str, key: &str, value: &[u8]) -> Write {
    Write::Put { kind, key: key.into(), value: value.into() }
}

/// `open` gives another handle on the same store, as a second process would have.
async fn conforms(open: impl Fn() -> Box<dyn Store>) {
    let (store, other) = (open(), open());
    let lease = store.lease("a").await.unwrap();
    assert!(matches!(other.lease("a").await, Err(Error::Locked { .. })));
    assert!(other.is_leased("a").await.unwrap() && !other.is_leased("b").await.unwrap());

    let neighbour = other.lease("b").await.unwrap();
    other.write(&neighbour, vec![put("k", "1", b"b's")]).await.unwrap();
    let batch = vec![
        put("k", "2", b"old"),
        put("k", "2", b"\0\xff"),
        put("k", "1'", b""),
        put("j", "1", b""),
    ];
    store.write(&lease, batch).await.unwrap();
    assert_eq!(open().get("a", "k", "2").await.unwrap().unwrap(), b"\0\xff");
    assert_eq!(other.keys("a", "k").await.unwrap(), ["1'", "2"]);
    assert_eq!(other.read("a", &["j", "none"]).await.unwrap().len(), 1);
    assert_eq!(other.environments().await.unwrap(), ["a", "b"]);

    let writing = async {
        for round in 0..50 {
            store
                .write(&lease, vec![put("pair", "1", &[round]), put("pair", "2", &[round])])
                .await
                .unwrap();
        }
    };
    let reading = async {
        for _ in 0..200 {
            let pair = other.read("a", &["pair"]).await.unwrap();
            assert!(pair.is_empty() || pair[0].value == pair[1].value, "half of a batch");
        }
    };
    tokio::join!(writing, reading);

    let deletions = vec![Write::Delete { kind: "k", key: "2".into() }, Write::DeleteKind("pair")];
    store.write(&lease, deletions).await.unwrap();
    assert_eq!(store.read("a", &["k", "pair"]).await.unwrap().len(), 1);

    // A writer that has lost its lease without knowing it.
    let Lease { environment, token, guard } = lease;
    drop(guard);
    let (stale, newer) =
        (Lease { environment, token, guard: Box::new(()) }, other.lease("a").await.unwrap());
    assert!(newer.token > stale.token);
    assert!(store.write(&stale, vec![Write::DeleteEnvironment]).await.is_err());
    assert_eq!(store.environments().await.unwrap(), ["a", "b"]);
    other.write(&newer, vec![Write::DeleteEnvironment]).await.unwrap();
    assert_eq!(store.environments().await.unwrap(), ["b"]);
}

#[tokio::test]
async fn sqlite_conforms() {
    let home = tempfile::tempdir().unwrap();
    conforms(|| Box::new(SqliteStore::open(home.path()).unwrap())).await;
}

#[test]
fn a_newer_format_and_a_damaged_file_are_refused_and_left_alone() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("state.db");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 999).unwrap();
    let error = || SqliteStore::open(home.path()).err().unwrap().to_string();
    assert!(error().contains("Upgrade ancor"));

    std::fs::write(&path, [b'x'; 4096]).unwrap();
    assert!(error().contains("state.db"));
    assert_eq!(std::fs::read(&path).unwrap(), [b'x'; 4096]);
}
