//! The image that the tests share. `tests/run` runs this module's test ahead of the others, since
//! building the image needs a mirror and keeps only one core busy.

use std::fs;
use std::process::Command;

use ancor_compiler::name::Digest;
use serde_json::{Value, json};

use super::{docker, home_with, own};
use crate::support::{assert_has, provided, succeeded};

/// The file in which the image's name is stored for the other tests.
const NAME: &str = "instance-image";

/// Returns the name of the shared image, which has the packages for the whole role library.
pub fn image() -> String {
    fs::read_to_string(provided::path(NAME)).expect("the instances' image was not built")
}

#[test]
#[ignore = "needs Docker"]
fn the_image_is_built_with_no_host_key_and_lets_services_start() {
    let image = with_quicker_puppet(&build());
    // This test runs a second time with its suite, and must not rewrite the file while others read
    // it.
    if !provided::path(NAME).exists() {
        fs::write(provided::path(NAME), &image).unwrap();
    }
    let list = "ls -d /usr/bin/puppet /usr/sbin/policy-rc.d /etc/ssh/ssh_host_* || true";
    let mut run = Command::new("docker");
    run.args(["run", "--rm", "--network=none", "--entrypoint=sh", &image, "-c", list]);
    assert_eq!(succeeded(run.output().unwrap()), "/usr/bin/puppet\n");
}

/// This also builds the image of the agent that runs images, for the other tests.
#[test]
#[ignore = "needs Docker"]
fn an_image_that_no_registry_has_is_pinned_by_its_id() {
    let home = home_with("");
    let image = format!("ancor-test-local:{}", std::process::id());
    // The machine's own `sleep`, with its libraries.
    let import = r#"tar -ch /bin/sleep $(ldd /bin/sleep | grep -o '/[^ ]*') | docker import -c "ENV N=$1" - "$0""#;
    let make =
        |nth| succeeded(home.program("sh").args(["-c", import, &image, nth]).output().unwrap());
    make("1");
    home.up(&format!("roles: {{ a: {{ implementations: {{ it: {{ image: '{image}', command: [/bin/sleep, infinity], stop_signal: KILL }} }} }} }}"));
    make("2");
    assert_has(
        &home.ok("plan spec.yaml --allow-downtime"),
        &[&format!("the tag {image} has moved")],
    );
    docker(&format!("rmi {image}"));
}

/// Makes `ancor` build the image if the Docker engine lacks it, and returns the image's name.
fn build() -> String {
    let home = home_with("init: systemd");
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
    roles["probe"] = json!({ "implementations": { "it": { "configure": "true", "packages": ["puppetserver", "python3-psycopg2", "cron"] } } });
    home.up(&json!({ "roles": roles }).to_string());
    docker(&format!("ps {} --format {{{{.Image}}}}", own(&home))).trim().into()
}

/// Returns an image like `base` in which Puppet starts faster. The two Ruby scripts explain why.
fn with_quicker_puppet(base: &str) -> String {
    let scripts =
        [include_str!("../../labs/ruby-cache.rb"), include_str!("../../labs/puppet-loader.rb")];
    // One run fills the cache. Facter's settings keep it from asking a metadata address.
    let install = r#"cd /usr/local/lib
        printf %s "$0" >ruby-cache.rb
        printf %s "$1" >puppet-loader.rb
        sed -i -e '1a require "/usr/local/lib/ruby-cache.rb"' \
            -e '1a require "/usr/local/lib/puppet-loader.rb" if ARGV[0] == "apply"' /usr/bin/puppet
        scratch=$(mktemp -d) && cd "$scratch"
        echo 'facts: { blocklist: [EC2, gce, az_metadata, "cloud.provider"] }' >facter.conf
        mkdir /etc/facter && mv facter.conf /etc/facter
        LC_ALL=C.UTF-8 puppet apply --noop --vardir "$scratch" --ssldir "$scratch/ssl" -e "
            file { '/a': content => inline_epp('') } exec { '/bin/true': } package { 'apt': } user { 'root': }
            service { 'a': provider => base } notice(lookup('a', undef, undef, 1))"
        rm -r /etc/facter "$scratch""#;
    let digest = Digest::of_parts([base, install].into_iter().chain(scripts));
    let image = format!("ancor-test-instance:{:.12}", digest.as_str());
    if docker(&format!("images --quiet {image}")).is_empty() {
        let mut create = Command::new("docker");
        create.args(["create", "--network=none", base, "sh", "-ec", install]).args(scripts);
        let container = succeeded(create.output().unwrap());
        docker(&format!("start --attach {}", container.trim()));
        docker(&format!("commit {} {image}", container.trim()));
        docker(&format!("rm {}", container.trim()));
    }
    image
}

/// Returns an image like the shared one, but with Puppet 8.
pub fn with_puppet_8() -> String {
    let base = image();
    let image = format!("ancor-test-puppet-8:{:.12}", Digest::of_parts([&base]).as_str());
    let create = format!(
        "create --network=none --entrypoint ln {base} -sf /opt/puppet8/puppet /usr/bin/puppet"
    );
    let container = docker(&create).trim().to_owned();
    docker(&format!("cp {}/. {container}:/opt/puppet8", provided::path("puppet8").display()));
    docker(&format!("start --attach {container}"));
    docker(&format!("commit {container} {image}"));
    docker(&format!("rm {container}"));
    image
}
