//! Tests the `docker` site with real Puppet, on networks that have no route to the internet.

mod ansible;
pub mod backups;
mod blog;
pub mod compose;
mod compose_import;
mod control_repo;
mod controls;
mod crash;
mod ecommerce;
mod image;
pub mod images;
pub mod keeper;
pub mod library;
mod master;
mod puppet;
mod service_secrets;
mod services;
mod shop_secrets;
mod site;

use std::process::Command;

use serde_json::json;

pub use self::image::image;
use crate::support::{Home, Instance, succeeded};

pub fn docker(line: &str) -> String {
    succeeded(Command::new("docker").args(line.split(' ')).output().unwrap())
}

/// Creates a home whose `docker` site uses neither the internet nor a registry. `keys` holds
/// further settings for the site.
pub fn home_with(keys: &str) -> Home {
    let home = Home::new();
    declare(&home, keys);
    home
}

fn declare(home: &Home, keys: &str) {
    let site = format!("provider: docker, internet: false, base_image: mmdebstrap, {keys}");
    home.write(
        "home/ancor.yaml",
        &format!("default_site: docker\nsites: {{ docker: {{ {site} }} }}"),
    );
}

/// Returns the `docker` option that selects the containers and networks of a home's environment.
pub fn own(home: &Home) -> String {
    format!(
        "--filter label=ancor.environment={}",
        home.list("environment")[0]["id"].as_str().unwrap()
    )
}

fn container(home: &Home, instance: &Instance) -> String {
    docker(&format!("ps -q {} --filter name={}", own(home), instance.name())).trim().into()
}

fn home_on_shared_image(keys: &str) -> Home {
    home_with(&format!("image: '{}', {keys}", image()))
}

pub fn connects(home: &Home, from: &Instance, to: &str) -> bool {
    home.exec(from, &format!("timeout 5 bash -c ': </dev/tcp/{}'", to.replace(':', "/")))
        .status
        .success()
}

/// Asserts that no instance's log has an error or a warning. Puppet warns about anything that its
/// next version will reject.
fn assert_no_complaint(home: &Home) {
    for name in home.configures().keys() {
        let log = home.ok(&format!("instance logs {name}"));
        assert!(!log.contains("Error") && !log.contains("Warning"), "{log}");
    }
}

/// Applies an instance's class with Puppet 8's strict defaults, and returns Puppet's output.
fn apply_strictly(home: &Home, instance: &Instance, options: &str) -> String {
    let line = r#"root=${ANCOR_DATA%/*}; LC_ALL=C.UTF-8 puppet apply --strict=error --strict_variables \
        --no-include_legacy_facts --hiera_config $root/hiera/hiera.yaml --modulepath $root/modules \
        -e "include(lookup('classes'))""#;
    succeeded(home.exec(instance, &format!("{line} {options} 2>&1")))
}

/// Applies each role's class again, and asserts that Puppet finds nothing to change.
fn assert_strict(home: &Home) {
    for role in home.list("role") {
        let first = home.instances(role["slug"].as_str().unwrap()).remove(0);
        if home.json(&format!("hiera {} classes", first.name())) == json!([]) {
            continue;
        }
        let said = apply_strictly(home, &first, "--noop");
        assert!(
            said.contains("Applied catalog")
                && !said.contains("Warning")
                && !said.contains("(noop)"),
            "{said}"
        );
    }
}
