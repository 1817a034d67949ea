//! Tests two servers on a three-member replica set while processes are killed in turn.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use super::replica_set::ReplicaSet;
use crate::server::changes::twenty_at_once;
use crate::support::server::{Api, Server};
use crate::support::supervised::{await_decision, kill};
use crate::support::{Home, assert_has, eventually, rig, succeeded};

/// The ancor.yaml of a process that must keep its leases, however long it or the database stalls.
const LONG_LEASE: &str = "home/ancor.yaml";
/// The ancor.yaml of a process whose leases should expire. The test also passes if a lease expires
/// early.
const SHORT_LEASE: &str = "short-lease.yaml";

/// The fields are dropped in this order.
struct Team {
    servers: [Server; 2],
    home: Home,
    set: ReplicaSet,
}

#[test]
#[ignore = "needs mongod"]
fn every_change_is_finished_once_and_lookups_are_answered_throughout() {
    let (set, home) = (ReplicaSet::of(3), Home::new());
    let store = format!("store: {}?replicaSet=rs", set.url("team"));
    for (config, lease) in [(LONG_LEASE, "1h"), (SHORT_LEASE, "4s")] {
        home.write(
            config,
            &format!("{store}\nlease: {lease}\nsupervisor: {{ interval: 500ms, timeout: 5m }}"),
        );
    }
    home.up(rig::SPEC);
    let token = home.ok("token create team --scope operate");
    home.write("token", token.trim());
    let mut team = Team {
        servers: [0, 1].map(|number| start(&home, number, LONG_LEASE, "--no-supervisor")),
        home,
        set,
    };

    twenty_at_once(&team.home, &[&team.servers[0].api, &team.servers[1].api]);
    team.home.ok("role scale back 2");
    team.replacing("a killed server", Team::kill_the_committing_server);
    team.replacing("a killed primary", Team::kill_the_primary);
    team.replacing("a long pause", Team::pause_a_server_past_its_lease);
    team.replacing("a short pause", Team::pause_a_server_within_its_lease);
    one_server_at_a_time_supervises(&team.home);
}

fn one_server_at_a_time_supervises(home: &Home) {
    let rounds = || home.json("role metrics back").as_array().unwrap().len();
    let first = start(home, 2, SHORT_LEASE, "");
    await_decision(home, "ready", "production");
    first.signal("STOP");
    let lapses = || first.log().matches("no longer the supervisor").count();
    let (second, victim) = (start(home, 3, LONG_LEASE, ""), home.instances("back").remove(0));
    kill(home, &victim);
    await_decision(home, "repaired", victim.name());
    first.signal("CONT");
    let terms = || first.log().matches("is the supervisor").count();
    eventually(|| lapses() == terms());
    assert!(second.log().contains("withdraw") && !first.log().contains("withdraw"));

    let (third, earlier_terms, earlier_rounds) =
        (start(home, 4, LONG_LEASE, ""), terms(), rounds());
    eventually(|| rounds() > earlier_rounds + 4);
    assert!(terms() == earlier_terms && !third.log().contains("is the supervisor"));
    rig::assert_converged(home);
}

/// Starts one of the servers, with its own `ANCOR_HOME`.
fn start(home: &Home, number: usize, config: &str, options: &str) -> Server {
    let mut command =
        home.command(&format!("--config {config} serve --listen 127.0.0.1:0 {options}"));
    command.env("ANCOR_HOME", home.path(&format!("server-{number}")));
    let mut server = Server::run(command);
    server.api.token = Some(home.read("token"));
    server
}

impl Team {
    /// Runs `scenario`, which replaces every `back` through the first server, while a thread makes
    /// Hiera lookups on the second server.
    fn replacing(&mut self, name: &str, scenario: fn(&mut Self)) {
        let (old, started) = (rig::assert_converged(&self.home), rig::ever_started(&self.home));
        let (api, front) = (self.servers[1].api.clone(), self.home.instances("front").remove(0));
        let ((going_on, is_over), began) = (mpsc::channel::<()>(), Instant::now());
        let lookups = thread::spawn(move || look_up(&api, front.name(), &is_over));
        scenario(self);
        self.servers[1].api.await_state("deployed");
        drop(going_on);
        let (count, slowest, seen) = lookups.join().unwrap();
        println!(
            "{name}: {:.1?} in all; {count} lookups, the slowest {slowest:.2?}",
            began.elapsed()
        );

        let new = rig::assert_converged(&self.home);
        assert!(new.len() == old.len() && new.is_disjoint(&old));
        assert_eq!(rig::ever_started(&self.home), started + new.len(), "a duplicate");
        assert_eq!(seen, &old | &new);
    }

    fn begin(&self) {
        let change = json!({ "action": { "replace_all": { "role": "back" } } });
        let ask =
            || self.servers[0].api.send("POST /v1/environments/production/changes", change.clone());
        // A short lease can run out before the change is accepted.
        let is_accepted = || match ask() {
            answer if answer.status == 503 => false,
            answer => !answer.expect(202).is_null(),
        };
        rig::hold(&self.home, || eventually(is_accepted));
    }

    fn restart_the_first_server(&mut self, config: &str) {
        self.servers[0] = start(&self.home, 0, config, "--no-supervisor");
    }

    fn kill_the_committing_server(&mut self) {
        self.begin();
        self.servers[0].signal("KILL");
        assert!(!self.servers[0].has_ended_well());
        self.set.expire_leases("team");
        rig::release(&self.home);
        self.servers[1].api.await_state("deployed");
        assert_has(&self.servers[1].api.call("GET /metrics").text, &["ancor_takeovers_total 1"]);
        self.restart_the_first_server(LONG_LEASE);
    }

    fn kill_the_primary(&mut self) {
        let mut command = self.servers[0].api.command(&self.home, "instance replace_all back");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let (client, primary) =
            (rig::hold(&self.home, || command.spawn().unwrap()), self.set.primary());
        self.set.signal(primary, "KILL");
        rig::release(&self.home);
        succeeded(client.wait_with_output().unwrap());
        self.set.respawn(primary);
    }

    fn pause_a_server_past_its_lease(&mut self) {
        self.restart_the_first_server(SHORT_LEASE);
        let [paused, other] = &self.servers;
        self.begin();
        paused.signal("STOP");
        rig::release(&self.home);
        other.api.await_state("deployed");
        let written = || {
            (self.home.ok("state export"), self.home.read("effects"), self.home.read("services"))
        };
        let before = written();
        paused.signal("CONT");
        eventually(|| paused.log().contains("is left to the next server"));
        assert_eq!(written(), before);
        assert_eq!(paused.api.get("/v1/instances"), other.api.get("/v1/instances"));
    }

    /// The control for the previous scenario: a pause alone does not stop a server from writing.
    fn pause_a_server_within_its_lease(&mut self) {
        self.restart_the_first_server(LONG_LEASE);
        let paused = &self.servers[0];
        self.begin();
        paused.signal("STOP");
        rig::release(&self.home);
        let before = self.home.ok("state export");
        paused.signal("CONT");
        eventually(|| paused.log().contains("is done"));
        assert_ne!(self.home.ok("state export"), before);
    }
}

/// Repeats lookups until the channel closes, and then once more. Returns the number of lookups, the
/// longest wait, and every member that was listed.
fn look_up(
    api: &Api,
    name: &str,
    is_over: &mpsc::Receiver<()>,
) -> (usize, Duration, BTreeSet<String>) {
    let (mut count, mut slowest, mut seen, mut is_last) =
        (0, Duration::ZERO, BTreeSet::new(), false);
    while !is_last {
        is_last = is_over.try_recv() == Err(TryRecvError::Disconnected);
        let began = Instant::now();
        let members = rig::members(&api.get(&format!("/v1/hiera/{name}")));
        (count, slowest) = (count + 1, slowest.max(began.elapsed()));
        assert!(members.len() >= 2, "{members:?}");
        seen.extend(members);
        thread::sleep(Duration::from_millis(20));
    }
    (count, slowest, seen)
}
