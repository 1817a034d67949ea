//! A real puppetserver in a container of its own, which serves the control repository.

use std::net::UdpSocket;
use std::process::Command;

use serde_json::{Value, json};

use super::control_repo::{self, Deployment};
use super::edit;
use crate::docker::{docker, image};
use crate::support::lab::inside;
use crate::support::server::Server;
use crate::support::{CHECKOUT, Home, succeeded};

struct Container(String);

impl Drop for Container {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rm", "--force", &self.0]).output();
    }
}

/// Deploys the control repository through a master on `network`, changes it, and removes it.
/// `declare` must give the home's default site the `puppet` settings that it is called with.
pub fn serves_the_control_repository(home: &Home, network: &str, declare: impl FnOnce(Value)) {
    control_repo::check_out(home);
    // Decrypting is the master's own business.
    edit(home, "repo/hiera.yaml", "lookup_key: eyaml_lookup_key", "data_hash: yaml_data");
    edit(home, "repo/hiera.yaml", "options: { pkcs7_private_key", "# { pkcs7_private_key");
    edit(home, "repo/library.yaml", "puppet: {", "puppet: { puppet_environment: library,");
    let run =
        format!("run --detach --init --network {network} --entrypoint sleep {} infinity", image());
    let Container(master) = &Container(docker(&run).trim().into());
    let address = inside(master, "hostname -i").trim().to_owned();
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect((&*address, 8140)).unwrap();
    let own = socket.local_addr().unwrap().ip();

    home.write("master/token", &home.ok("token create master --scope hiera"));
    home.write("master/code/environments/production/environment.conf", "");
    // Debian's apache module is older than Puppet's strict mode.
    let set_up =
        std::fs::read_to_string(format!("{CHECKOUT}/tests/e2e/docker/master/set-up.sh")).unwrap();
    home.write(
        "master/set-up.sh",
        &set_up.replace("strict = error\nstrict_variables = true\n", ""),
    );
    let copy = |from: &str, to: &str| {
        succeeded(
            home.program("docker")
                .args(["cp", "--quiet", from, &format!("{master}:{to}")])
                .output()
                .unwrap(),
        );
    };
    copy("master", "/master");
    inside(master, &format!("cd /master && sh set-up.sh {own}"));
    for (file, path) in
        [("ca", "certs/ca"), ("cert", "certs/ancor.test"), ("key", "private_keys/ancor.test")]
    {
        home.write(
            &format!("home/{file}.pem"),
            &inside(master, &format!("cat /var/lib/puppet/ssl/{path}.pem")),
        );
    }
    declare(
        json!({ "server": "puppet", "address": address, "ca_file": "ca.pem", "cert_file": "cert.pem", "key_file": "key.pem" }),
    );
    let serve = format!(
        "serve --no-supervisor --listen {own}:18443 --tls-cert home/cert.pem --tls-key home/key.pem"
    );
    let _server = Server::run(home.command(&serve));

    let publish = || copy("repo/.", "/etc/puppet/code/environments/library");
    let deployment = Deployment::new(home, &publish);
    deployment.an_edit_of_a_comment_runs_nothing();
    deployment.an_edit_that_restarts_apache_fails_no_request();
    deployment.drift_is_found_and_converged();
    home.ok("down --yes");
}
