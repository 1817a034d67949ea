//! Tests ancor with this machine's Puppet: the previews of catalogs, and the module for masters.
//! No test here applies a catalog to the machine.

mod backend;
pub mod control_repo;
mod errors;
mod library;
pub mod master;
mod preview;

use std::process::Output;

use serde_json::{Value, json};

use crate::support::{Home, provided};

/// Puppet 7, and Puppet 8.
pub fn versions() -> [String; 2] {
    ["puppet".into(), provided::path("bin/puppet8").to_str().unwrap().into()]
}

pub fn home_with(puppet: &str) -> Home {
    let mut home = Home::new();
    home.set("ANCOR_PUPPET", puppet);
    home
}

/// Replaces text that a file of the home must have.
#[track_caller]
pub fn edit(home: &Home, path: &str, old: &str, new: &str) {
    let text = home.read(path);
    assert!(text.contains(old), "no {old:?} in {path}");
    home.write(path, &text.replace(old, new));
}

/// Lists a plan's `changes` as "ACTION ROLE", without repetitions. A restart counts as an action.
pub fn actions(plan: &Value) -> Vec<String> {
    let describe = |it: &Value| {
        let action = if it["restart"] == true { "restart" } else { it["action"].as_str().unwrap() };
        format!("{action} {}", it["role"].as_str().unwrap())
    };
    let mut all: Vec<_> = plan["changes"].as_array().unwrap().iter().map(describe).collect();
    all.sort();
    all.dedup();
    all
}

/// Runs `puppet apply` as the node `certname`, with all of Puppet's state in the home. The facts come
/// from a file, so that Facter asks no metadata address.
fn apply(
    home: &Home,
    puppet: &str,
    certname: &str,
    mut facts: Value,
    arguments: &[&str],
) -> Output {
    facts["clientcert"] = certname.into();
    home.write(
        &format!("puppet/facts/{certname}.json"),
        &json!({ "name": certname, "values": facts }).to_string(),
    );
    home.write("puppet/codedir/environments/production/environment.conf", "");
    let mut command = home.program(puppet);
    command.args([
        "apply",
        "--color=false",
        "--no-report",
        "--facts_terminus=json",
        "--certname",
        certname,
    ]);
    for setting in ["confdir", "codedir", "vardir", "logdir", "rundir", "publicdir"] {
        command.arg(format!("--{setting}")).arg(home.path(&format!("puppet/{setting}")));
    }
    for setting in ["--client_datadir", "--server_datadir"] {
        command.arg(setting).arg(home.path("puppet"));
    }
    command.env("LC_ALL", "C.UTF-8").args(arguments).output().unwrap()
}
