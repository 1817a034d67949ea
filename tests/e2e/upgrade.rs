//! Today's binary takes over a running system that the released binary has deployed.

use std::fs;

use serde_json::{Value, json};

use crate::docker::{self, image};
use crate::local::quick_start::CLIENTS;
use crate::support::load::{Connection, during, get};
use crate::support::server::Server;
use crate::support::services::{crash, pid};
use crate::support::{
    ANCOR, Home, Instance, assert_has, eventually, is_alive, provided, succeeded,
};

/// These follow the quick start's own roles. `keeper` has a volume and both kinds of secret.
const ROLES: &str = r#"
  keeper:
    exports: { x: { type: single_port, protocol: udp, secrets: [password] } }
    volumes: { data: { path: /data, size: 1MiB } }
    data: { pin: { param: pin } }
    implementations:
      default:
        files: keeper
        before_rollout: echo migrated >>"$ANCOR_VOLUME_DATA/migrations"
        run: exec sh serve
        ready: "true"
  monitor:
    imports: { keeper: { channels: [x], observe: true } }
    implementations: { default: { configure: "true" } }
"#;

/// A class of the release's own role library.
const PUPPET_ROLE: &str = "
  queue:
    exports: { redis: { type: single_port, protocol: tcp, secrets: [password] } }
    implementations: { default: 'role::ecommerce::work_queue::default' }
";

const PARAMETERS: &str = "
parameters:
  pin: { type: string, secret: true }
  title: { type: string, default: Guestbook }
";

#[test]
#[ignore = "needs the released binary"]
fn on_local() {
    let released = Released::deploy(Home::new(), "");
    let home = &released.home;
    let instances = home.list("instance").into_iter().map(Instance);
    let pids = instances.map(|it| succeeded(home.exec(&it, "echo $ANCOR_PID")));
    let pids: Vec<_> = pids.filter(|pid| pid != "\n").collect();
    assert!(pids.len() == 6 && pids.iter().all(|pid| is_alive(pid)), "{pids:?}");

    let endpoint = home.endpoint();
    let home = released.take_over();
    remove_all(&home);
    assert!(!pids.iter().any(|pid| is_alive(pid)) && get(&endpoint, "/").is_err());
}

#[test]
#[ignore = "needs the released binary, and Docker"]
fn on_docker() {
    let home = docker::home_with(&format!("image: '{}'", image()));
    let home = Released::deploy(home, PUPPET_ROLE).take_over();
    home.ok("instance add queue");

    let filter = docker::own(&home);
    remove_all(&home);
    for list in ["ps -aq", "network ls -q", "volume ls -q"] {
        assert_eq!(docker::docker(&format!("{list} {filter}")), "");
    }
}

/// A system as the released binary has left it, with what that binary said of it.
struct Released {
    home: Home,
    token: String,
    instances: Vec<Value>,
    /// How many times each instance has been configured.
    configures: Value,
    secrets: Value,
    stored_plan: Value,
}

impl Released {
    fn deploy(mut home: Home, more_roles: &str) -> Self {
        let binary = provided::path("released-ancor");
        assert!(fs::read(&binary).unwrap() != fs::read(ANCOR).unwrap());
        home.use_binary(binary.to_str().unwrap());

        // With no files beside the spec, the quick start's roles come from the release's role library.
        home.ok("init quickstart example");
        let spec = home
            .read("example/quickstart.yaml")
            .replace("title: Guestbook", "title: { param: title }");
        home.write("spec.yaml", &[&spec, ROLES, more_roles, PARAMETERS].concat());
        home.write("keeper/serve", "exec sleep 900");
        home.ok("up spec.yaml --yes --set pin=90817263");
        succeeded(home.exec(&home.instances("keeper")[0], "echo kept >$ANCOR_VOLUME_DATA/note"));
        let mut connection = Connection::open(&home.endpoint()).unwrap();
        connection.request("POST", "/", "note=before", Default::default()).unwrap();

        Self {
            token: home.ok("token create master --scope hiera").trim().into(),
            configures: json!(home.configures()),
            secrets: secrets(&home.json(&format!("hiera {} --reveal", keeper(&home).name()))),
            stored_plan: home.json("environment plan spec.yaml --set title=Planned"),
            instances: home.list("instance"),
            home,
        }
    }

    fn take_over(mut self) -> Home {
        self.home.use_binary(ANCOR);
        let services = self.services();
        self.is_healthy_and_needs_no_step();
        assert_eq!(self.services(), services, "the agent's upgrade has restarted a service");
        self.keeps_its_old_services_running();
        self.has_its_token_and_secrets();
        self.changes_under_load();
        self.keeps_its_volume_and_public_address();
        self.home
    }

    fn is_healthy_and_needs_no_step(&self) {
        let home = &self.home;
        let status = home.json("status");
        assert_eq!(status.as_array().unwrap().len(), self.instances.len());
        assert!(
            status.as_array().unwrap().iter().all(|it| it["health"] == "healthy"),
            "{status:#}"
        );
        assert_eq!(home.drift(), [""; 0]);
        home.ok("doctor");

        let plan = home.json("up spec.yaml --yes");
        assert_eq!((&plan["steps"], &plan["changes"]), (&json!([]), &json!([])));
        assert_eq!(json!(home.configures()), self.configures);
        let identities = |rows: &[Value]| {
            let keys = ["id", "name", "ip_address", "public_ip", "exports", "volumes", "stage"];
            Vec::from_iter(rows.iter().map(|row| keys.map(|key| row[key].clone())))
        };
        assert_eq!(identities(&home.list("instance")), identities(&self.instances));
        assert_has(&get(&home.endpoint(), "/").unwrap(), &["<li>before</li>"]);
    }

    fn services(&self) -> Vec<String> {
        self.instances.iter().map(|it| pid(&self.home, &Instance(it.clone()))).collect()
    }

    fn keeps_its_old_services_running(&self) {
        let (home, endpoint) = (&self.home, self.home.endpoint());
        crash(home, &home.instances("store")[0]);
        if self.instances[0]["site"] == "docker" {
            for role in ["balancer", "queue"] {
                docker::keeper::reboot(home, &home.instances(role)[0]);
            }
        }
        eventually(|| get(&endpoint, "/").is_ok_and(|it| it.contains("<li>before</li>")));
        eventually(|| home.command("status").output().unwrap().status.success());
        assert_eq!(home.drift(), [""; 0]);
    }

    fn has_its_token_and_secrets(&self) {
        let server = Server::start(&self.home, "--no-supervisor");
        let api = server.api.with(Some(&self.token));
        assert_eq!(self.secrets["pin"], "90817263");
        assert_eq!(
            secrets(&api.get(&format!("/v1/hiera/{}", keeper(&self.home).name()))),
            self.secrets
        );
        api.call("GET /v1/tokens").expect(403);
    }

    fn changes_under_load(&self) {
        let (home, endpoint) = (&self.home, self.home.endpoint());
        let old = home.instances("app");
        let failures = during(&endpoint, CLIENTS, || {
            let ran = home.json("environment commit");
            assert_ne!(ran["steps"], json!([]));
            assert_eq!(kinds_of_steps(&ran), kinds_of_steps(&self.stored_plan));
            assert_has(&get(&endpoint, "/").unwrap(), &["<h1>Planned</h1>"]);

            home.ok("role scale app 4");
            home.ok(&format!("instance remove {}", old[0].name()));
            home.ok("instance replace_all app");
            home.ok("environment rollback");
            assert_has(&get(&endpoint, "/").unwrap(), &["<h1>Guestbook</h1>"]);
        });
        assert_eq!(failures, [""; 0]);
        let new = home.instances("app");
        assert!(
            new.len() == 3
                && new.iter().all(|it| old.iter().all(|other| other.name() != it.name()))
        );
    }

    fn keeps_its_volume_and_public_address(&self) {
        let (home, endpoint, old) = (&self.home, self.home.endpoint(), keeper(&self.home));
        home.ok("instance replace_all keeper --allow-downtime");
        home.ok("instance replace_all balancer");
        let new = keeper(home);
        assert_ne!(new.name(), old.name());
        let kept = home.exec(&new, "cd $ANCOR_VOLUME_DATA && cat note migrations");
        assert_eq!(succeeded(kept), "kept\nmigrated\n");
        let given = serde_json::from_str(&succeeded(home.exec(&new, "cat $ANCOR_DATA"))).unwrap();
        assert_eq!(secrets(&given), self.secrets);
        assert_eq!(home.endpoint(), endpoint);
        assert_has(&get(&endpoint, "/").unwrap(), &["<h1>Guestbook</h1>"]);
        home.ok("status");
    }
}

fn keeper(home: &Home) -> Instance {
    home.instances("keeper").remove(0)
}

fn secrets(data: &Value) -> Value {
    json!({ "pin": data["pin"], "password": data["exports"]["x"]["secrets"]["password"].as_str().unwrap() })
}

fn kinds_of_steps(plan: &Value) -> Vec<[&Value; 2]> {
    plan["steps"].as_array().unwrap().iter().map(|it| [&it["kind"], &it["instance"]]).collect()
}

fn remove_all(home: &Home) {
    home.ok("down --yes");
    home.ok(&format!("volume purge {} --yes", home.list("volume")[0]["name"].as_str().unwrap()));
    assert_eq!(home.list("environment").len(), 0);
}
