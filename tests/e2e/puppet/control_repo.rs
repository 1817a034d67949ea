//! A control repository with roles and profiles over the real haproxy, apache and postgresql
//! modules, and what must hold wherever it is deployed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use regex_lite::Regex;
use serde_json::Value;

use super::{actions, edit};
use crate::support::load::{Connection, Post, during, get};
use crate::support::{CHECKOUT, Home, Instance, assert_has, eventually, succeeded};

pub const PROFILE: &str = "repo/site-modules/profile";
pub const SECRETS: [&str; 2] = ["mail-5521-secret", "backup-8834-secret"];
const UP: &str = "up repo/library.yaml --yes --retries 0";

const FAST: Post = Post { path: "/index.html", pause: Duration::ZERO, expected: "<h1>" };
const LOAD: &[Post] = &[FAST, FAST, Post { pause: Duration::from_millis(1500), ..FAST }];

/// Copies the repository to `repo/`, and installs its modules from Debian's packages.
pub fn check_out(home: &Home) {
    let modules = "/usr/share/puppet/modules/{apache,concat,haproxy,postgresql,stdlib}";
    let line = format!(
        "cp -r '{CHECKOUT}/tests/e2e/puppet/control-repo' repo && mkdir repo/modules && cp -rL {modules} repo/modules"
    );
    succeeded(home.program("bash").args(["-c", &line]).output().unwrap());
    home.ok("init puppet-module repo/site-modules");
}

/// Creates an eyaml key in the repository, and encrypts the secrets with it.
pub fn encrypt_secrets(home: &Home) {
    eyaml(home, &["createkeys"]);
    for secret in SECRETS {
        edit(home, "repo/data/secrets.eyaml", secret, &encrypted(home, secret));
    }
}

pub fn encrypted(home: &Home, text: &str) -> String {
    eyaml(home, &["encrypt", "--output=string", "--string", text]).trim().into()
}

fn eyaml(home: &Home, arguments: &[&str]) -> String {
    succeeded(
        home.program("eyaml").current_dir(home.path("repo")).args(arguments).output().unwrap(),
    )
}

/// The repository, deployed at the home's default site.
pub struct Deployment<'a> {
    home: &'a Home,
    /// Gives an edit to the site's Puppet master, if there is one.
    publish: &'a dyn Fn(),
    names: Vec<String>,
}

impl<'a> Deployment<'a> {
    pub fn new(home: &'a Home, publish: &'a dyn Fn()) -> Self {
        publish();
        let plan = home.json(UP);
        assert!(!plan["notes"].to_string().contains("not checked"), "{}", plan["notes"]);
        let this = Self { home, publish, names: home.configures().into_keys().collect() };
        assert_has(&this.page("/"), &["<h1>Lending library</h1>", "at 9, in the east wing"]);
        assert_eq!(this.on("web", "cat /etc/motd"), "web 1 in north, frontend and pager\n");
        assert_eq!(this.on("web", "cat /etc/mail.key"), SECRETS[0]);
        assert_eq!(this.on("db", "cat /etc/backup.key"), SECRETS[1]);
        assert_has(&this.on("web", "crontab -l; systemctl is-active apache2"), &["reminders"]);
        this
    }

    #[track_caller]
    pub fn on(&self, role: &str, line: &str) -> String {
        succeeded(self.home.exec(&self.home.instances(role)[0], line))
    }

    fn page(&self, path: &str) -> String {
        get(&self.home.endpoint(), path).unwrap()
    }

    /// Runs a command that makes a change, and returns its plan. Asserts that the resources which
    /// the plan names are exactly those that Puppet then changes, apart from those of `lb`.
    #[track_caller]
    fn change(&self, line: &str) -> Value {
        let logs = || {
            let log = |role| {
                self.home.ok(&format!("instance logs {}", self.home.instances(role)[0].name()))
            };
            BTreeMap::from(["web", "db"].map(|role| (role, log(role))))
        };
        let before = logs();
        (self.publish)();
        let plan = self.home.json(line);
        let event =
            Regex::new(r"Notice: /Stage\[.*?/([A-Z]\w*\[[^\]]*\])(/\w+: |: Triggered 'refresh')")
                .unwrap();
        for (role, log) in logs() {
            // Every run of an agent also writes ancor's receipt.
            let changed: BTreeSet<_> = event
                .captures_iter(&log[before[role].len()..])
                .map(|it| it[1].to_owned())
                .filter(|it| !it.ends_with("/receipt]"))
                .collect();
            let resources =
                plan["catalogs"].as_array().unwrap().iter().filter(|it| it["role"] == role);
            let named = resources
                .flat_map(|it| it["refreshes"].as_array().unwrap().iter().chain([&it["resource"]]));
            let named: BTreeSet<_> = named.map(|it| it.as_str().unwrap().to_owned()).collect();
            assert_eq!(named, changed, "for {role}");
        }
        assert_eq!(
            Vec::from_iter(self.home.configures().into_keys()),
            self.names,
            "an instance was replaced"
        );
        plan
    }

    pub fn an_edit_of_a_comment_runs_nothing(&self) {
        let before = self.home.configures();
        edit(self.home, &format!("{PROFILE}/manifests/base.pp"), "every machine", "each machine");
        assert_eq!(self.change(UP)["steps"], serde_json::json!([]));
        assert_eq!(self.home.configures(), before);
    }

    pub fn an_edit_that_restarts_apache_fails_no_request(&self) {
        let process = || self.on("web", "systemctl show --value --property=MainPID apache2");
        let before = process();
        edit(self.home, "repo/data/common.yaml", "server_tokens: Prod", "server_tokens: Minor");
        let failures = during(&self.home.endpoint(), LOAD, || {
            assert_eq!(actions(&self.change(UP)), ["reconfigure lb", "restart web"]);
        });
        assert_eq!(failures, [""; 0]);
        assert_ne!(process(), before, "Apache has not restarted");
    }

    /// Control: restarting Apache as Puppet does, but without a drain, fails a slow request.
    pub fn a_restart_without_a_drain_fails_a_request(&self) {
        let mut connection = Connection::open(&self.home.endpoint()).unwrap();
        let rest = connection.begin("POST", FAST.path, "note=in+flight").unwrap();
        let is_connected = |it: &Instance| {
            self.home
                .exec(it, "ss -Htn state established sport = :8080 | grep -q .")
                .status
                .success()
        };
        eventually(|| self.home.instances("web").iter().any(is_connected));
        self.home.ok("role exec web -- systemctl restart apache2");
        assert!(connection.finish(rest).is_err());
    }

    pub fn each_kind_of_edit_changes_what_its_preview_names(&self) {
        for (file, old, new, role) in [
            ("manifests/db.pp", "'0600'", "'0400'", "db"),
            ("templates/index.html.epp", "We open", "Doors open", "web"),
            ("files/static/rules.txt", "3 weeks", "4 weeks", "web"),
            ("lib/puppet/functions/profile/opening_hour.rb", "9", "10", "web"),
            ("lib/facter/wing.rb", "east", "west", "web"),
        ] {
            edit(self.home, &format!("{PROFILE}/{file}"), old, new);
            let plan = self.change(UP);
            assert_eq!(actions(&plan), [format!("reconfigure {role}")], "{file}");
            assert_eq!(plan["catalogs"].as_array().unwrap().len(), 1, "{file}");
        }
        assert_has(&self.page("/"), &["Doors open at 10, in the west wing"]);
        assert_has(&self.page("/static/rules.txt"), &["4 weeks"]);
    }

    pub fn a_rollback_restores_the_former_code(&self) {
        edit(self.home, "repo/data/roles/web.yaml", "Lending library", "Reading room");
        self.change(UP);
        assert_has(&self.page("/"), &["Reading room"]);
        assert_eq!(actions(&self.change("environment rollback")), ["reconfigure web"]);
        assert_has(&self.page("/"), &["Lending library"]);
        edit(self.home, "repo/data/roles/web.yaml", "Reading room", "Lending library");
    }

    pub fn an_instance_has_no_key_and_no_secret_of_another_role(&self) {
        let key = self.home.read("repo/keys/private_key.pkcs7.pem");
        let key = key.lines().nth(3).unwrap();
        let has = |role, text: &str| {
            !self
                .on(role, &format!("grep -rlF -e '{text}' ${{ANCOR_DATA%/*}} /etc; true"))
                .is_empty()
        };
        for text in [SECRETS[1], "only-the-database-knows"] {
            assert!(has("db", text) && !has("web", text), "{text}");
        }
        assert!(!has("db", SECRETS[0]) && !has("db", key) && !has("web", key));
        let state = self.home.ok("state export");
        assert!(SECRETS.iter().all(|it| !state.contains(it)));
    }

    pub fn drift_is_found_and_converged(&self) {
        self.on("web", "echo scribble >/etc/motd");
        let name = self.home.instances("web")[0].name().to_owned();
        assert_eq!(self.home.drift(), [""; 0]);
        let deep = self.home.command("--json environment drift --deep").output().unwrap();
        let found: Value = serde_json::from_slice(&deep.stdout).unwrap();
        let found =
            found.as_array().unwrap().iter().map(|it| [&it["kind"], &it["subject"], &it["detail"]]);
        assert_eq!(Vec::from_iter(found), [["resource", &name, "File[/etc/motd]: content"]]);
        assert_eq!(deep.status.code(), Some(3));
        assert_eq!(actions(&self.home.json("role converge web")), ["reconfigure web"]);
        assert_has(&self.on("web", "cat /etc/motd"), &["frontend"]);

        // Only the member on which Puppet would restart Apache is drained.
        self.on("web", "echo '# scribble' >>/etc/apache2/apache2.conf");
        assert_has(&self.home.ok("role converge web --noop"), &["Service[httpd]: refresh"]);
        let failures = during(&self.home.endpoint(), LOAD, || {
            let plan = self.home.json("role converge web");
            assert_eq!(actions(&plan), ["reconfigure lb", "reconfigure web", "restart web"]);
        });
        assert_eq!(failures, [""; 0]);
        assert_eq!(self.on("web", "grep -c scribble /etc/apache2/apache2.conf; true"), "0\n");
    }
}
