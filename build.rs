//! `include_dir!` does not tell Cargo which files it read.

fn main() {
    println!("cargo::rerun-if-changed=arml-examples");
    println!("cargo::rerun-if-changed=role-implementations");
}
