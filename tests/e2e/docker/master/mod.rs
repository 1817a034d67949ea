//! Tests ancor's Puppet module with Debian's puppetserver and real agents. The Puppet master is an
//! instance of the environment, so that it is on the same network as the agents.

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::process::Output;

use serde_json::{Value, json};

use super::home_on_shared_image;
use super::image::image;
use crate::server::hiera::EXTERNAL;
use crate::support::provided::is_extended;
use crate::support::rig::members;
use crate::support::server::Server;
use crate::support::{CHECKOUT, Home, Instance, assert_has, eventually, succeeded};

const MASTER: &str = "
roles:
  master:
    is_public: true
    exports: { puppet: { type: single_port, protocol: tcp, number: 8140 } }
    implementations: { it: { files: master, packages: [puppetserver, puppet-agent], ready: 'true' } }";

const AGENTS: &str = "
  front:
    imports: { back: x }
    data: { motto: 'a%{x}b é' }
    implementations: { it: { profile: 'role::front', reload: 'true' } }
  back:
    exports: { x: { type: single_port, protocol: udp, secrets: [password] } }
    implementations: { it: { profile: 'role::back', ready: test -e /ready, timeouts: { ready: 30m } } }";

const CODE: &str = "/etc/puppet/code/environments/production";
const SSL: &str = "/var/lib/puppet/ssl";

/// The fields are dropped in this order. Removing an agent needs the Puppet master, but the master
/// does not need ancor's server for that.
struct Site {
    server: Option<Server>,
    home: Home,
    master: Instance,
}

#[test]
#[ignore = "needs Docker"]
fn a_real_master_configures_real_agents() {
    let mut site = Site::with_a_master();
    site.home.up(&[MASTER, AGENTS].concat());
    site.a_catalog_takes_one_request_and_its_report_comes_back();
    site.a_new_member_is_named_once_it_is_ready_and_not_before();
    site.only_instances_have_certificates();
    if is_extended() {
        site.external_hosts_get_their_own_data_and_others_fall_through();
        site.a_run_on_other_data_does_not_count();
    }
    site.an_outage_fails_the_run_and_changes_nothing();
    site.home.up(MASTER);
    assert_eq!(site.certificates(), BTreeSet::new());
}

impl Site {
    fn with_a_master() -> Self {
        let home = home_on_shared_image("");
        let source = format!("{CHECKOUT}/tests/e2e/docker/master");
        succeeded(home.program("cp").args(["-r", &source, "master"]).output().unwrap());
        home.ok("init puppet-module master/code/modules");
        home.write("master/token", &home.ok("token create master --scope hiera"));
        home.up(MASTER);
        let master = home.instances("master").remove(0);
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.connect(master.address("puppet")).unwrap();
        let own = socket.local_addr().unwrap().ip();

        let mut this = Self { server: None, home, master };
        this.on_master(&format!("sh set-up.sh {own}"));
        for (file, path) in
            [("ca", "certs/ca"), ("cert", "certs/ancor.test"), ("key", "private_keys/ancor.test")]
        {
            this.home.write(
                &format!("home/{file}.pem"),
                &this.on_master(&format!("cat {SSL}/{path}.pem")),
            );
        }
        let puppet = format!(
            "puppet: {{ server: puppet, address: {}, ca_file: ca.pem, cert_file: cert.pem, key_file: key.pem }}",
            this.master.0["public_ip"]
        );
        super::declare(&this.home, &format!("image: '{}', {puppet}", image()));
        let serve =
            format!("serve --listen {own}:18443 --tls-cert home/cert.pem --tls-key home/key.pem");
        let mut server = Server::run(this.home.command(&serve));
        let reader = this.home.ok("token create reader --scope read");
        server.api = server.api.trusting(&this.home.read("home/ca.pem")).with(Some(reader.trim()));
        this.server = Some(server);
        assert_has(&this.home.ok("doctor"), &["the Puppet master puppet:8140"]);
        this
    }

    #[track_caller]
    fn on_master(&self, line: &str) -> String {
        succeeded(self.home.exec(&self.master, line))
    }

    fn front(&self) -> Instance {
        self.home.instances("front").remove(0)
    }

    /// Runs the agent as its own timer would, with no settings other than its puppet.conf.
    fn run_agent(&self, instance: &Instance, options: &str) -> Output {
        let line =
            "LC_ALL=C.UTF-8 puppet agent --onetime --no-daemonize --verbose --detailed-exitcodes";
        self.home.exec(instance, &format!("{line} {options} 2>&1"))
    }

    /// Runs the agent, and returns the data that the newly applied catalog writes to `/seen.json`.
    #[track_caller]
    fn next_catalog(&self, instance: &Instance, options: &str) -> Value {
        succeeded(self.home.exec(instance, "rm -f /seen.json"));
        let run = self.run_agent(instance, options);
        assert_eq!(run.status.code(), Some(2), "{}", String::from_utf8_lossy(&run.stdout));
        self.seen(instance)
    }

    fn seen(&self, instance: &Instance) -> Value {
        serde_json::from_str(&succeeded(self.home.exec(instance, "cat /seen.json"))).unwrap()
    }

    fn backs(&self) -> BTreeSet<String> {
        self.home.instances("back").iter().map(|it| it.name().into()).collect()
    }

    /// The certificates that the CA has signed for this environment's roles.
    fn certificates(&self) -> BTreeSet<String> {
        let signed = self.on_master("ls /etc/puppet/puppetserver/ca/signed");
        let names = signed.lines().filter_map(|it| it.strip_suffix(".pem"));
        names.filter(|it| it.contains('-')).map(String::from).collect()
    }

    fn a_catalog_takes_one_request_and_its_report_comes_back(&self) {
        let lookups = || -> usize {
            let metrics = self.server.as_ref().unwrap().api.call("GET /metrics").text;
            let counts = metrics
                .lines()
                .filter(|it| it.contains("requests_total") && it.contains("/v1/hiera"));
            counts.map(|it| it.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
        };
        let (before, front) = (lookups(), self.front());
        let seen = self.next_catalog(&front, "");
        assert_eq!((members(&seen), &seen["motto"]), (self.backs(), &json!("a%{x}b é")));
        assert_eq!(lookups(), before + 1);
        let identity =
            "facter ancor.role; openssl x509 -noout -text -in ../ssl/certs/$ANCOR_INSTANCE.pem";
        let identity = succeeded(self.home.exec(&front, identity));
        let pp_role = identity.lines().skip_while(|it| !it.contains("34380.1.1.13")).nth(1);
        assert!(
            identity.starts_with("front\n") && pp_role.unwrap().ends_with("front"),
            "{identity}"
        );
        let report = &self.front().0["report"];
        assert!(report["started_at"].is_string(), "{report}");
        assert!(report["status"] == "changed" && *report != front.0["report"], "{report}");
    }

    fn a_new_member_is_named_once_it_is_ready_and_not_before(&self) {
        let (old, front) = (self.backs(), self.front());
        self.on_master("touch /hold");
        let adding = self.home.spawn("instance add back");
        eventually(|| {
            self.home
                .list("task")
                .iter()
                .any(|it| it["type"] == "ready" && it["state"] == "in_progress")
        });
        let (new, seen) = (self.home.instances("back").remove(1), self.next_catalog(&front, ""));
        assert_eq!(members(&seen), old);
        assert!(seen["instances"].get(new.name()).is_some(), "the run was not during the change");

        self.on_master("rm /hold");
        succeeded(self.home.exec(&new, "touch /ready"));
        succeeded(adding.wait_with_output().unwrap());
        assert_eq!((members(&self.seen(&front)), self.backs().len()), (self.backs(), 2));
    }

    fn only_instances_have_certificates(&self) {
        let (front, leaver) = (self.front(), self.home.instances("back").remove(0));
        let unknown =
            self.run_agent(&front, "--certname back-00000000 --ssldir /tmp/ssl --waitforcert 0");
        assert_has(&String::from_utf8_lossy(&unknown.stdout), &["has not been signed"]);

        let serial = format!(
            "openssl x509 -noout -serial -in /etc/puppet/puppetserver/ca/signed/{}.pem",
            leaver.name()
        );
        let serial = self.on_master(&serial).replace("serial=", "Serial Number: ");
        let revoked = || {
            self.on_master("openssl crl -noout -text -in /etc/puppet/puppetserver/ca/ca_crl.pem")
        };
        assert!(!revoked().contains(&serial));
        self.beside_an_agent_for_another_master(&front, || {
            self.home.ok(&format!("instance remove {}", leaver.name()));
        });
        assert_has(&revoked(), &[&serial]);
        assert_eq!(self.certificates(), &self.backs() | &[front.name().into()].into());
    }

    /// Runs `change`, which must reconfigure the instance, while the instance's puppet.conf names
    /// another master. Asserts that the file is untouched and that the instance gets its new data.
    fn beside_an_agent_for_another_master(&self, instance: &Instance, change: impl FnOnce()) {
        let on_it =
            |line: &str| succeeded(self.home.exec(instance, &format!("cd /etc/puppet; {line}")));
        let theirs = "[agent]\nserver = theirs.test\nnoop = true\n";
        on_it(&format!("mv puppet.conf ours; printf '{theirs}' >puppet.conf"));
        change();
        assert_eq!(
            (on_it("cat puppet.conf"), members(&self.seen(instance))),
            (theirs.into(), self.backs())
        );
        on_it("mv ours puppet.conf");
    }

    fn external_hosts_get_their_own_data_and_others_fall_through(&self) {
        self.home.write("shop.yaml", EXTERNAL);
        self.home.ok("-e shop up shop.yaml --yes");
        self.on_master("puppetserver ca generate --certname web01.dc1,web01.dc2,web01.dc3");
        let [east, west, other] = ["dc1", "dc2", "dc3"].map(|domain| {
            self.next_catalog(
                &self.master,
                &format!("--environment shop --certname web01.{domain}"),
            )
        });
        let mottos = [&east, &west, &other].map(|it| [&it["motto"], &it["ancor::motto"]]);
        assert_eq!(
            json!(mottos),
            json!([
                ["their own", "east %{facts.x} é"],
                ["their own", "west"],
                ["their own", "not ancor's"]
            ])
        );
        assert_eq!([&east, &west].map(|it| &it["ancor::exports"]["http"]["port"]), [8080, 8081]);
        assert_eq!(east["ancor::imports"]["db"]["db01.dc1"]["ip_address"], "192.0.2.9");
        assert_eq!(
            [&west["ancor::imports"], &west["ancor::instances"]],
            [&json!({}), &Value::Null]
        );
    }

    fn a_run_on_other_data_does_not_count(&self) {
        self.home.write("spec.yaml", &[MASTER, &AGENTS.replace("a%{x}b é", "new")].concat());
        let receipt = format!("{} at generation 1", self.front().name());
        let old = json!({ "ancor::node": { "classes": [], "receipt": receipt } });
        self.on_master(&format!("mkdir {CODE}/data && echo '{old}' >{CODE}/data/cache.json"));
        assert_has(
            &self.home.fails("up spec.yaml --yes"),
            &[&format!("applied the data of {receipt}")],
        );

        self.on_master(&format!("rm {CODE}/data/cache.json && echo >{CODE}/manifests/site.pp"));
        assert_has(&self.home.fails("environment commit"), &["`include ancor`"]);
        self.on_master(&format!("echo 'include ancor' >{CODE}/manifests/site.pp"));
        self.home.ok("environment commit");
        assert_eq!(self.seen(&self.front())["motto"], "new");
    }

    fn an_outage_fails_the_run_and_changes_nothing(&mut self) {
        let front = self.front();
        let motto = if is_extended() { "new" } else { "a%{x}b é" };
        succeeded(self.home.exec(&front, "echo 0 >/seen.json"));
        let assert_fails = |site: &Self, cause| {
            let run = site.run_agent(&front, "");
            assert_has(&String::from_utf8_lossy(&run.stdout), &["ancor: cannot look up", cause]);
            assert_eq!((run.status.code(), site.seen(&front)), (Some(1), json!(0)));
        };
        self.home.ok("token revoke master");
        assert_fails(self, "answered 401");
        self.server = None;
        assert_fails(self, "refused");

        // Control: with Puppet's default setting, the same run applies an old catalog and succeeds.
        assert_eq!(self.next_catalog(&front, "--usecacheonfailure")["motto"], motto);
    }
}
