//! `include_dir!` does not tell Cargo which files it read.

fn main() {
    println!("cargo::rerun-if-changed=arml-examples");
    println!("cargo::rerun-if-changed=compose-example");
    println!("cargo::rerun-if-changed=role-implementations");
    println!("cargo::rerun-if-changed=puppet-module");
    println!("cargo::rerun-if-changed=src/server/dashboard/pages");
}
