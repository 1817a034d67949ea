//! Scenarios in which an instance's own machine keeps its service running. No server runs in them.
//! Each kind of site runs the same scenarios on a small version of the quick start.

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::load::{Connection, get};
use super::{Home, Instance, assert_has, eventually, succeeded};

const SECRET: &str = "s3cr3t-4417";

/// While the file `grow` exists, a child of the app takes more memory than the limit allows.
const APP: &str = r#"
        user: shop
        limits: { memory: 96MiB, cpu: 1.5, files: 999 }
        ready: { http: / }
        env: { TOKEN: { param: token }, STORE: '{{addresses imports.store "notes"}}' }
        run: |
          set -e
          echo "$(id -un) $(ulimit -n) $STORE $TOKEN" >seen
          echo starting >/dev/stderr
          (until [ -e grow ]; do sleep 0.2; done; rm grow; exec python3 -c 'from time import sleep; sleep(4); x = b"x" * (400 << 20); sleep(900)') &
          exec python3 app.py"#;

const STORE: &str = r#"
        configure: echo "$ANCOR_REASON" >>configured
        run: cd "$ANCOR_VOLUME_DATA" && exec python3 "$OLDPWD/store.py""#;

/// The master's `promote` fails, so a failover stops with the master demoted. `CONFIGURE` stands for
/// that hook.
const FAILOVER: &str = "
x-db: &db
  exports: { x: { type: single_port, protocol: udp } }
  implementations:
    it: { configure: CONFIGURE, run: exec sleep 901, demote: 'true', position: echo 0, promote: 'false' }
roles:
  master: { <<: *db, failover: replica }
  replica: { <<: *db, imports: { master: x } }";

pub struct Guestbook<'a> {
    pub home: &'a Home,
    pub app: Instance,
    pub store: Instance,
    /// The notes of the first plan.
    pub notes: String,
}

pub fn pid(home: &Home, instance: &Instance) -> String {
    String::from_utf8(home.exec(instance, "printf %s $ANCOR_PID").stdout).unwrap()
}

pub fn status(home: &Home, instance: &Instance) -> Value {
    let output = home.command("--json status").output().unwrap();
    let rows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    rows.into_iter().find(|it| it["name"] == instance.name()).unwrap()
}

/// Kills the service, and waits until its machine has started another. This runs no check.
pub fn crash(home: &Home, instance: &Instance) {
    let old = succeeded(home.exec(instance, "printf %s $ANCOR_PID; kill -9 $ANCOR_PID"));
    eventually(|| ![old.as_str(), ""].contains(&pid(home, instance).as_str()));
}

impl<'a> Guestbook<'a> {
    pub fn deploy(home: &'a Home) -> Self {
        home.ok("init .");
        let spec = (home.read("quickstart.yaml").replace("min: 3", "min: 1"))
            .replace("\n        run: exec python3 app.py", APP)
            .replace("\n        run: exec python3 store.py", STORE)
            .replace("max: 1", "max: 1\n    volumes: { data: { path: /srv/notes, size: 1MiB } }");
        home.write("spec.yaml", &(spec + "parameters: { token: { type: string, secret: true } }"));
        let notes =
            home.json(&format!("up spec.yaml --yes --set token={SECRET}"))["notes"].to_string();
        let [app, store] = ["app", "store"].map(|it| home.instances(it).remove(0));
        let mut connection = Connection::open(&home.endpoint()).unwrap();
        connection.request("POST", "/", "note=kept", Duration::ZERO).unwrap();
        Self { home, app, store, notes }
    }

    fn await_the_note(&self, endpoint: &str) {
        eventually(|| get(endpoint, "/").is_ok_and(|it| it.contains("<li>kept</li>")));
    }

    pub fn the_service_has_its_user_variables_and_limits(&self, user: &str) {
        let Self { home, app, store, .. } = self;
        let seen = succeeded(home.exec(app, "cat seen"));
        assert_eq!(seen, format!("{user} 999 {} {SECRET}\n", store.address("notes")));
        let public =
            "cat /proc/[0-9]*/cmdline /etc/systemd/system/ancor* 2>/dev/null | tr -cd ' -~'";
        let public = succeeded(home.exec(app, public));
        assert!(public.contains("app.py") && !public.contains(SECRET));
        assert_has(&home.ok(&format!("instance logs {}", app.name())), &["Z starting\n"]);
    }

    pub fn a_killed_service_comes_back(&self) {
        let Self { home, store, .. } = self;
        crash(home, store);
        self.await_the_note(&home.endpoint());
        let row = status(home, store);
        assert!(row["health"] == "healthy" && row["restarts"] == 1, "{row}");
        assert_eq!(row["detail"], "its last run was ended by SIGKILL");
        eventually(|| home.json("instance list --role store")[0]["restarts"] == 1);
    }

    pub fn a_service_over_its_memory_limit_is_restarted(&self) {
        let Self { home, app, .. } = self;
        let old = pid(home, app);
        succeeded(home.exec(app, "touch grow"));
        eventually(|| ![old.as_str(), ""].contains(&pid(home, app).as_str()));
        self.await_the_note(&home.endpoint());
        assert_eq!(status(home, app)["detail"], "its last run exceeded its memory limit of 96MiB");
    }

    /// `reboot` restarts every machine. The store's firewall does not admit this machine.
    pub fn it_comes_back_behind_its_firewall(&self, reboot: impl FnOnce()) {
        let (endpoint, is_over) = (self.home.endpoint(), AtomicBool::new(false));
        let store = self.store.address("notes").parse().unwrap();
        let was_open = thread::scope(|scope| {
            let probe = scope.spawn(|| {
                let mut was_open = false;
                while !is_over.load(SeqCst) {
                    was_open |=
                        TcpStream::connect_timeout(&store, Duration::from_millis(50)).is_ok();
                    thread::sleep(Duration::from_millis(5));
                }
                was_open
            });
            let _stop = Stop(&is_over);
            reboot();
            self.await_the_note(&endpoint);
            is_over.store(true, SeqCst);
            probe.join().unwrap()
        });
        assert!(!was_open);
        self.was_configured_again_and_is_healthy();
    }

    pub fn was_configured_again_and_is_healthy(&self) {
        self.await_the_note(&self.home.endpoint());
        assert_has(
            &succeeded(self.home.exec(&self.store, "cat configured")),
            &["bootstrap\nchange\n"],
        );
        self.home.ok("status");
        assert_eq!(self.home.drift(), [""; 0]);
    }

    pub fn a_command_gets_a_terminal(&self) {
        let mut exec =
            self.home.command(&format!("instance exec -it {} -- sh -c", self.app.name()));
        let output = exec.arg("test -t 0 && stty size && echo $STORE; exit 3").output().unwrap();
        assert_has(
            &String::from_utf8_lossy(&output.stdout),
            &["24 80\r\n", &self.store.address("notes")],
        );
        assert_eq!(output.status.code(), Some(3));
    }
}

/// Ends a loop in another thread even if this thread panics.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Deploys a master and its replica, and returns the master while it still serves.
pub fn deploy_master(home: &Home, configure: &str) -> Instance {
    home.write("spec.yaml", &FAILOVER.replace("CONFIGURE", &Value::from(configure).to_string()));
    home.ok("up spec.yaml --yes --replace-spec");
    home.instances("master").remove(0)
}

pub fn demote(home: &Home, master: &Instance) {
    assert_has(
        &home.fails("instance replace_all master --allow-downtime --retries 0"),
        &["promote"],
    );
    assert_ne!(pid(home, master), "", "a demoted master runs until it is stopped");
}
