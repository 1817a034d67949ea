//! The image that the tests share. `tests/run` runs this module's test ahead of the others, since
//! building the image needs a mirror and keeps only one core busy.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::{docker, home_with, own};
use crate::support::{provided, succeeded};

/// The file that has the image's name.
const NAME: &str = "instance-image";

/// An image for all of the role library.
pub fn image() -> String {
    fs::read_to_string(provided::path(NAME)).expect("the instances' image was not built")
}

#[test]
#[ignore = "needs Docker"]
fn it_is_built_with_no_host_key_and_lets_services_start() {
    let image = build();
    // The test runs once more with its suite, while other tests read the file.
    if !provided::path(NAME).exists() {
        fs::write(provided::path(NAME), &image).unwrap();
    }
    let list = "ls -d /usr/bin/puppet /usr/sbin/policy-rc.d /etc/ssh/ssh_host_* || true";
    let mut run = Command::new("docker");
    run.args(["run", "--rm", "--network=none", "--entrypoint=sh", &image, "-c", list]);
    assert_eq!(succeeded(run.output().unwrap()), "/usr/bin/puppet\n");
}

/// Has `ancor` build the image, if the engine lacks it.
fn build() -> String {
    let home = home_with("");
    let shop = "weblb::default weblb::haproxy weblb::nginx webapp::default db_master::default work_queue::default";
    let classes = shop.split(' ').map(|it| format!("ecommerce::{it}")).chain(
        [
            "wordpress::webapp::default",
            "etcd::default",
            "postgresql::master",
            "prometheus::default",
        ]
        .map(String::from),
    );
    let implementations = classes
        .map(|it| json!(format!("role::{it}")))
        .chain([json!({ "playbook": "work_queue/redis.yml" })]);
    let role =
        |(it, nth)| (format!("r{nth}"), json!({ "min": 0, "implementations": { "it": it } }));
    let mut roles: Value = implementations.zip(0..).map(role).collect();
    roles["probe"] = json!({ "implementations": { "it": { "configure": "true", "packages": ["puppetserver", "python3-psycopg2"] } } });
    home.up(&json!({ "roles": roles }).to_string());
    docker(&format!("ps {} --format {{{{.Image}}}}", own(&home))).trim().into()
}
