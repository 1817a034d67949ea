//! Conformance tests for `Store`, which every implementation must pass.

use ancor_store::Error;
use ancor_store::{Lease, Record, Store, Write};

use crate::support::assert_has;

pub fn put(kind: &str, key: &str, value: &[u8]) -> Write {
    Write::Put(Record { kind: kind.into(), key: key.into(), value: value.into() })
}

/// Runs the conformance tests. Each call of `open` must return a new handle on the same store, as a
/// second process would have.
pub async fn store(open: impl AsyncFn() -> Box<dyn Store>) {
    let (store, other) = (open().await, open().await);
    let (store, other) = (&*store, &*other);
    keeps_any_key_and_value(store, &*open().await).await;
    applies_a_batch_in_order_and_atomically(store, other).await;
    stamps_every_batch(store, other).await;
    has_one_writer(store, other).await;
    assert_eq!(store.stamps().await.unwrap().len(), 0);
}

/// Asserts that reads and writes fail on a newer store format. Before the call, another process
/// must have raised the format of the open store to 99.
pub async fn refuses_a_raised_format(store: &dyn Store, lease: &Lease) {
    let errors = [
        store.write(lease, vec![put("late", "", b"")]).await.unwrap_err(),
        store.write_unleased("@notes", vec![put("late", "", b"")]).await.unwrap_err(),
        store.read(&lease.space, &[]).await.unwrap_err(),
        store.get(&lease.space, "header", "").await.unwrap_err(),
        store.stamps().await.unwrap_err(),
    ];
    for error in errors {
        assert_has(&error.to_string(), &["has format 99", "Upgrade ancor"]);
    }
}

async fn keeps_any_key_and_value(store: &dyn Store, other: &dyn Store) {
    let lease = store.lease("a").await.unwrap();
    let keys = ["", "$gt", "1'", "A", "a", "a.b", "é"];
    // This value is larger than MongoDB's 16 MiB limit for a document.
    let large: Vec<_> = (0..17_000_000_u32).map(|at| (at % 251) as u8).collect();
    let mut batch = Vec::from_iter(keys.iter().rev().map(|key| put("k", key, key.as_bytes())));
    batch.extend([put("j", "large", &large), put("j", "small", b"\0\xff")]);
    store.write(&lease, batch).await.unwrap();
    other.write_unleased("b", vec![put("k", "a", b"another space's")]).await.unwrap();

    assert_eq!(other.kinds("a").await.unwrap(), ["j", "k"]);
    assert_eq!(other.kinds("none").await.unwrap(), [""; 0]);
    assert_eq!(other.keys("a", "k").await.unwrap(), keys);
    assert_eq!(other.keys("a", "j").await.unwrap(), ["large", "small"]);
    for key in keys {
        assert_eq!(other.get("a", "k", key).await.unwrap().unwrap(), key.as_bytes());
    }
    assert_eq!(other.get("a", "k", "none").await.unwrap(), None);
    assert_eq!(other.read("a", &["k", "none"]).await.unwrap().len(), keys.len());
    let all = other.read("a", &[]).await.unwrap();
    assert!(all.len() == 9 && all[0].value == large && all[1].value == b"\0\xff");

    store.write(&lease, vec![put("j", "large", b"no longer")]).await.unwrap();
    assert_eq!(other.get("a", "j", "large").await.unwrap().unwrap(), b"no longer");
    store.write(&lease, vec![Write::DeleteAll]).await.unwrap();
    assert_eq!(store.read("b", &[]).await.unwrap().len(), 1);
    store.write_unleased("b", vec![Write::DeleteAll]).await.unwrap();
}

async fn applies_a_batch_in_order_and_atomically(store: &dyn Store, other: &dyn Store) {
    let lease = store.lease("a").await.unwrap();
    let delete = |key: &str| Write::Delete { kind: "k", key: key.into() };
    let batch = vec![
        put("gone", "1", b""),
        Write::DeleteAll,
        put("k", "1", b""),
        Write::DeleteKind("k"),
        put("k", "2", b"old"),
        put("k", "2", b"new"),
        put("k", "3", b""),
        delete("3"),
        delete("4"),
        put("k", "4", b"back"),
    ];
    store.write(&lease, batch).await.unwrap();
    let values = other.read("a", &[]).await.unwrap().into_iter().map(|it| it.value);
    assert_eq!(Vec::from_iter(values), [b"new".to_vec(), b"back".to_vec()]);

    // Each batch has more records than MongoDB returns in one reply.
    let writing = async {
        for round in 1..=20 {
            let batch = (0..150).map(|key| put("many", &key.to_string(), &[round]));
            store.write(&lease, batch.collect()).await.unwrap();
            assert_eq!(other.get("a", "many", "0").await.unwrap().unwrap(), [round]);
        }
    };
    let reading = async {
        let mut round = 0;
        while round < 20 {
            let many = other.read("a", &["many"]).await.unwrap();
            round = many.first().map_or(0, |it| it.value[0]);
            assert!(
                many.len() % 150 == 0 && many.iter().all(|it| it.value == [round]),
                "half a batch"
            );
        }
    };
    tokio::join!(writing, reading);
    store.write(&lease, vec![Write::DeleteAll]).await.unwrap();
}

async fn stamps_every_batch(store: &dyn Store, other: &dyn Store) {
    let lease = store.lease("a").await.unwrap();
    let stamp = async || other.stamps().await.unwrap().get("a").copied();
    let mut seen = vec![stamp().await];
    assert_eq!(seen, [None], "a lease alone makes no space");
    for write in [put("k", "", b""), put("k", "", b""), Write::DeleteKind("none")] {
        store.write(&lease, vec![write]).await.unwrap();
        assert!(!seen.contains(&stamp().await));
        seen.push(stamp().await);
    }
    store.write(&lease, Vec::new()).await.unwrap();
    store.write_unleased("b", vec![put("k", "", b""), Write::DeleteAll]).await.unwrap();
    assert_eq!(stamp().await, seen[3]);
    store.write(&lease, vec![Write::DeleteAll]).await.unwrap();
}

async fn has_one_writer(store: &dyn Store, other: &dyn Store) {
    let rivals = [store, other].repeat(4).into_iter().map(|it| it.lease("new"));
    let outcomes = futures_util::future::join_all(rivals).await;
    assert_eq!(outcomes.iter().filter(|it| it.is_ok()).count(), 1);
    assert!(outcomes.iter().all(|it| matches!(it, Ok(_) | Err(Error::Locked { .. }))));
    assert!(other.is_leased("new").await.unwrap() && !other.is_leased("a").await.unwrap());
    drop(outcomes);
    assert!(!other.is_leased("new").await.unwrap());

    // Simulate a writer that has lost its lease without knowing it.
    let Lease { space, token, guard, .. } = store.lease("a").await.unwrap();
    drop(guard);
    let stale = Lease { space, token, deadline: Default::default(), guard: Box::new(()) };
    let newer = other.lease("a").await.unwrap();
    assert!(newer.token > stale.token);
    assert!(store.write(&stale, vec![put("k", "", b"late")]).await.is_err());
    assert_eq!(other.read("a", &[]).await.unwrap(), []);
}
