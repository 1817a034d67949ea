//! Checks that no import cycle in the source crosses a folder, and that the conductor's modules
//! respect their layers.

use crate::support::{CHECKOUT, Home, assert_has, failed, succeeded};

fn check(checkout: &str) -> std::process::Output {
    let script = format!("{CHECKOUT}/tests/harness/check_imports.py");
    Home::new().program("python3").args([&script, checkout]).output().unwrap()
}

fn check_planted(files: &[(&str, &str)]) -> std::process::Output {
    let home = Home::new();
    files.iter().for_each(|(path, text)| home.write(path, text));
    check(home.path("").to_str().unwrap())
}

#[test]
fn this_checkout_passes() {
    succeeded(check(CHECKOUT));
}

#[test]
fn a_cycle_is_found_through_a_re_export_or_a_path_but_not_within_one_folder() {
    let with = |import| {
        check_planted(&[
            ("src/main.rs", "mod a;\nmod b;"),
            ("src/a/mod.rs", "mod inner;\npub use inner::A;"),
            ("src/a/inner.rs", "use crate::b::{self, other::{C}};\npub struct A;"),
            ("src/b/mod.rs", "pub mod other;\nuse other::C;\npub struct B;"),
            ("src/b/other.rs", import),
        ])
    };
    succeeded(with("use super::B; // use crate::a::A;"));
    for import in ["use crate::a::A;", "fn f(_: crate::a::A) {}", "use super::super::a;"] {
        assert_has(&failed(with(import)), &["a cycle crosses a folder", "b/other.rs imports"]);
    }
}

#[test]
fn an_import_of_a_higher_layer_is_found() {
    let files = [
        ("conductor/src/lib.rs", "mod change;\nmod state;"),
        ("conductor/src/change/mod.rs", "pub struct Change;"),
        ("conductor/src/state/mod.rs", "use crate::change::Change;"),
    ];
    assert_has(&failed(check_planted(&files)), &["a lower layer", "state/mod.rs imports"]);
}
