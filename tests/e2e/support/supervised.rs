//! Helpers that start the supervisor and observe it through the command line.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::load::{Post, during};
use super::server::Server;
use super::{Home, Instance, eventually, is_alive, succeeded};

/// Adds `supervisor` to the home's ancor.yaml, with settings under which no check fails for being
/// slow.
pub fn configure(home: &Home, settings: &str) {
    let before = home.read("home/ancor.yaml");
    // Drop the `supervisor` line that an earlier call in the same test may have appended.
    let before = before.split("\nsupervisor: ").next().unwrap();
    home.write("home/ancor.yaml", &format!("{before}\nsupervisor: {{ timeout: 5m, {settings} }}"));
}

/// Starts a server with these supervisor settings, and returns once the supervisor has found every
/// instance healthy.
pub fn start(home: &Home, settings: &str) -> Server {
    configure(home, settings);
    let server = Server::start(home, "");
    await_decision(home, "ready", "production");
    server
}

/// Like [`start`], in a home that has had a supervisor before. Its decisions say nothing about the new
/// one, and the time without one trips the circuit breaker.
pub fn start_again(home: &Home, settings: &str) -> Server {
    let supervision = || home.json("environment show")["supervision"].take();
    let (earlier, server) = (supervision()["checked_at"].take(), start(home, settings));
    eventually(|| supervision()["checked_at"] != earlier && supervision()["brake"].is_null());
    server
}

/// Stops the server, runs `fault`, and returns a new server. Every check therefore runs entirely
/// before or entirely after the fault, so a test can count the checks.
pub fn between_rounds(home: &Home, mut server: Server, fault: impl FnOnce()) -> Server {
    server.signal("TERM");
    assert!(server.has_ended_well());
    fault();
    Server::start(home, "")
}

/// Returns the kind and subject of each of the supervisor's decisions.
pub fn decisions(home: &Home) -> Vec<String> {
    let text = |it: &Value| {
        format!("{} {}", it["kind"].as_str().unwrap(), it["subject"].as_str().unwrap())
    };
    home.json("environment decisions").as_array().unwrap().iter().map(text).collect()
}

#[track_caller]
pub fn await_decision(home: &Home, kind: &str, subject: &str) {
    eventually(|| decisions(home).iter().any(|it| it.starts_with(&format!("{kind} {subject}"))));
}

/// Waits for the supervisor to fail `master` over, and then to report `subject` repaired. Earlier
/// repairs do not count.
#[track_caller]
pub fn await_failover(home: &Home, master: &Instance, subject: &str) {
    let failover = format!("fail_over {}", master.name());
    eventually(|| {
        let mut since = decisions(home).into_iter().skip_while(|it| *it != failover);
        since.any(|it| it.starts_with(&format!("repaired {subject}")))
    });
}

/// Keeps an instance's agent from restarting its service, as if the service could not start again.
pub const NO_RESTART: &str = "rm -f ../serving";

/// Kills the service of an instance at a `local` site, and returns once it is dead. The service
/// stays dead until a change starts it.
pub fn kill(home: &Home, instance: &Instance) {
    let line = format!("{NO_RESTART}; kill -9 $ANCOR_PID && echo $ANCOR_PID");
    let pid = succeeded(home.exec(instance, &line));
    eventually(|| !is_alive(&pid));
}

/// Counts the consecutive rounds that found a member of `role` unhealthy, up to the first
/// withdrawal of one of its members.
pub fn checks_until_withdrawn(home: &Home, role: &str) -> usize {
    let at = |it: &Value| it["at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let (decisions, samples) =
        (home.json("environment decisions"), home.json(&format!("role metrics {role}")));
    let is_withdrawal =
        |it: &&Value| it["kind"] == "withdraw" && it["subject"].as_str().unwrap().starts_with(role);
    let withdrawn = at(decisions.as_array().unwrap().iter().find(is_withdrawal).unwrap());
    let until = samples.as_array().unwrap().iter().rev().filter(|it| at(it) <= withdrawn);
    until.take_while(|it| it["healthy"] != it["count"]).count()
}

/// Deploys the quick start with `keys` in place of the `min` of `app`, and with `hook` added to the
/// implementation of `app`. The balancer appends each generation of its data to the file `told`.
pub fn guestbook(home: &Home, keys: &[&str], hook: &str) {
    home.ok("init .");
    let spec = home
        .read("quickstart.yaml")
        .replace("min: 3", &keys.join("\n    "))
        .replace("python3 app.py", &format!("python3 app.py\n        {hook}"))
        .replace(
            "run: exec python3 balancer.py",
            "run: exec python3 balancer.py\n        configure: cat $ANCOR_DATA >>told",
        );
    home.write("quickstart.yaml", &spec);
    home.ok("up quickstart.yaml --yes");
}

/// Every app server that the guestbook's balancer has ever been given, by name.
fn apps_ever_published(home: &Home) -> BTreeMap<String, Instance> {
    let told = succeeded(home.exec(&home.instances("balancer")[0], "cat told"));
    let mut apps = BTreeMap::new();
    for data in serde_json::Deserializer::from_str(&told).into_iter::<Value>() {
        for (name, it) in data.unwrap()["imports"]["app"].as_object().unwrap() {
            let row = json!({ "name": name, "ip_address": it["ip_address"], "exports": { "http": it["http"] } });
            apps.insert(name.clone(), Instance(row));
        }
    }
    apps
}

/// Lets the supervisor rotate the quick start's three app servers several times under load. Returns
/// the servers that were replaced.
pub fn rotate(home: &Home, times: usize, clients: &[Post]) -> Vec<Instance> {
    guestbook(home, &["min: 3", "rotate: { every: 1s }"], "");
    let mut server = start(home, "interval: 2s");
    let rotations = || home.json("environment history").as_array().unwrap()[1..].to_vec();
    let failures = during(&home.endpoint(), clients, || {
        for count in 1..=times {
            eventually(|| rotations().len() >= count);
        }
        server.signal("TERM");
        assert!(server.has_ended_well());
        home.ok("environment commit");
    });
    assert_eq!(failures, [""; 0]);
    for it in &rotations()[..times] {
        assert!(it["purpose"] == "rotate" && it["added"] == 3 && it["removed"] == 3, "{it}");
    }

    let seen = apps_ever_published(home);
    assert!(seen.len() >= 3 * (times + 1));
    for field in ["ip_address", "exports"] {
        let values: BTreeSet<_> = seen.values().map(|it| it.0[field].to_string()).collect();
        assert!(values.len() > 2 * (times + 1), "{field} is not fresh: {values:?}");
    }
    let last = home.instances("app");
    assert_eq!((last.len(), home.drift()), (3, vec![]));
    seen.into_values().filter(|it| last.iter().all(|other| other.name() != it.name())).collect()
}
