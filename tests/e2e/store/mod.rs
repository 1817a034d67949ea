//! Tests the behaviour that every store must have, and the behaviour that is specific to SQLite.

pub mod conformance;
pub mod fixtures;
mod full_disk;
mod mishaps;
mod newer;
pub mod state;

use ancor_store::SqliteStore;

use crate::support::{Home, assert_has, block_on};

#[test]
fn sqlite_conforms() {
    let home = tempfile::tempdir().unwrap();
    block_on(conformance::store(async || Box::new(SqliteStore::open(home.path()).unwrap()) as _));
}

#[test]
fn a_file_that_is_no_store_is_refused_and_left_alone() {
    let home = Home::new();
    home.ok("environment add kept");
    let path = home.path("home/state.db");
    std::fs::write(&path, [b'x'; 4096]).unwrap();
    assert_has(&home.fails("environment list"), &["state.db"]);
    assert_eq!(std::fs::read(&path).unwrap(), [b'x'; 4096]);
}
