//! Tells Cargo which files the binary includes, and how to link an unoptimized binary.

use std::env;

fn main() {
    // `include_dir!` does not tell Cargo which files it read.
    println!("cargo::rerun-if-changed=arml-examples");
    println!("cargo::rerun-if-changed=compose-example");
    println!("cargo::rerun-if-changed=role-implementations");
    println!("cargo::rerun-if-changed=puppet-module");
    println!("cargo::rerun-if-changed=src/server/dashboard/pages");

    // Relocating an unoptimized binary takes a third of a short command's time, and the tests run
    // thousands of commands. A release build stays position-independent.
    let is = |name, value| env::var(name).is_ok_and(|it| it == value);
    if is("PROFILE", "debug") && is("CARGO_CFG_TARGET_ENV", "gnu") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
