//! What each command prints with `--json`.
//!
//! The snapshot has a line for each path into the JSON. It keeps the words that a program might compare,
//! such as states and kinds, and masks numbers, prose and whatever differs from run to run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::{Value, json};

use crate::support::server::Server;
use crate::support::supervised::{self, await_decision};
use crate::support::{Home, eventually, help, rig};

/// What these print is the same with `--json` and without, and is not the result of an operation.
const WITHOUT_JSON: [&str; 6] =
    ["completions", "instance exec", "instance logs", "role exec", "role logs", "schema"];

/// These need Puppet, hosts, Compose or restic. The suites that have those read their JSON.
const NEEDS_A_SERVICE: [&str; 9] = [
    "role converge",
    "host drain",
    "host reboot",
    "import compose",
    "backup create",
    "backup list",
    "backup restore",
    "backup verify",
    "backup delete",
];

const SPEC: &str = r#"
parameters:
  motto: { type: string, default: one, choices: [one, two] }
goals:
  pair: { name: Pair, roles: [front, back] }
x-it: &it
  run: exec sleep 900
  reload: "true"
  ready: if [ ! -e passed ]; then while [ -e $HOME/hold ]; do touch $HOME/held; sleep 0.05; done; fi; touch passed
roles:
  front:
    is_public: true
    exports: { http: { type: single_port, protocol: tcp } }
    imports: { back: x }
    data: { motto: { param: motto } }
    implementations: { it: *it }
  back:
    exports: { x: { type: port_range, protocol: udp, size: 2, secrets: [password] } }
    volumes: { data: { path: /data, size: 1MiB } }
    implementations: { it: *it }
jobs:
  wait: { role: back, run: touch $HOME/waiting; sleep, cron: "0 0 29 2 *" }"#;

#[test]
fn of_every_command() {
    let mut home = Home::new();
    home.set("USER", "an operator");
    home.set("DOCKER_HOST", &format!("unix://{}", home.path("no-engine").display()));
    home.write("spec.yaml", SPEC);
    // A server makes its first token only in a store that has never had one.
    drop(Server::start(&home, "--no-supervisor"));
    let mut recorder = Recorder { home: &home, outputs: BTreeMap::new() };
    without_state(&mut recorder);
    changes(&mut recorder);
    lists(&mut recorder);
    debugging(&mut recorder);
    restarts(&mut recorder);
    jobs(&mut recorder);
    serving(&mut recorder);
    templates(&mut recorder);
    removal(&mut recorder);
    hosts(&mut recorder);

    for (words, help) in help::of_every_command("-h") {
        let command = words.join(" ");
        let is_recorded =
            recorder.outputs.keys().any(|it| format!("{it} ").starts_with(&format!("{command} ")));
        let is_group = help::subcommands(&help).next().is_some();
        assert!(
            is_recorded
                || is_group
                || WITHOUT_JSON.iter().chain(&NEEDS_A_SERVICE).any(|it| *it == command),
            "run `{command}` in this test"
        );
    }
    let sections = recorder.outputs.iter().map(|(line, paths)| format!("=== {line}\n{paths}\n"));
    insta::assert_snapshot!(Vec::from_iter(sections).join("\n"));
}

#[test]
fn a_renamed_field_or_word_or_another_type_shows_and_another_run_does_not() {
    let row = |key: &str, state: &str, name: &str, port: Value| {
        outline(&[json!([{ key: state, "name": name, "port": port }])])
    };
    let before = row("state", "set_aside", "db-0123abcd", json!(80));
    assert_eq!(row("state", "set_aside", "db-99999999", json!(81)), before);
    assert_ne!(row("status", "set_aside", "db-0123abcd", json!(80)), before);
    assert_ne!(row("state", "retained", "db-0123abcd", json!(80)), before);
    assert_ne!(row("state", "set_aside", "db-0123abcd", json!("80")), before);
}

fn without_state(recorder: &mut Recorder) {
    recorder.home.write("wrong.yaml", "roles: { a: { mni: 1 }, A: {} }");
    recorder.home.write("next.yaml", &SPEC.replace("  back:\n", "  back:\n    version: 2\n"));
    recorder.all(
        "version; init race example; man --out man; check spec.yaml; check wrong.yaml
         compile spec.yaml --out compiled; diff spec.yaml next.yaml; graph spec.yaml --format dot",
    );
    let model = serde_json::from_str(&recorder.home.read("compiled/model.json")).unwrap();
    recorder.outputs.insert("compile, model.json".into(), outline(&[model]));
}

/// Nothing listens on the host's port.
fn hosts(recorder: &mut Recorder) {
    let site = "{ provider: static, hosts: [{ address: 127.0.0.1, port: 1, memory: 1GiB }] }";
    recorder.home.write("home/ancor.yaml", &format!("sites: {{ rack: {site} }}"));
    recorder.all("host list; host undrain 127.0.0.1");
}

fn changes(recorder: &mut Recorder) {
    recorder.all(
        "environment add empty; plan spec.yaml; environment plan spec.yaml; environment show-plan
         environment commit; commit
         up spec.yaml --yes --set motto=two; environment rollback; role scale back 2; instance add front",
    );
    for verb in ["replace", "remove"] {
        recorder.run(&format!("instance {verb} {}", recorder.home.instances("front")[1].name()));
    }
    recorder.all("instance replace_all front; role scale back --reset");
    supervised::kill(recorder.home, &recorder.home.instances("front")[0]);
    recorder.run("environment repair");
}

fn lists(recorder: &mut Recorder) {
    let front = recorder.home.instances("front")[0].name().to_owned();
    recorder.home.write("new.key", &"k".repeat(32));
    recorder.all(&format!(
        "environment list; environment show; environment history; environment drift; goal list; role list
         instance list; task list; volume list; secret list; secret rotate --all --allow-downtime --dry-run
         doctor; hiera {front}; enc {front}; inventory
         environment export --out exported; state export backup; state import backup
         state rekey --new-key-file new.key
         token create ci --scope read,plan; token list; token revoke ci
         environment protect production; environment protect production --off
         environment pause; environment expire 1d; environment extend 1h; environment expire --never
         environment resume"
    ));
    // A role's first check has no earlier one to measure the processor's load from.
    recorder.home.ok("status");
    recorder.run("status");
}

fn debugging(recorder: &mut Recorder) {
    let home = recorder.home;
    home.ok("environment plan spec.yaml --set motto=two");
    home.write(
        "script",
        "steps\ninstances\ndata front/1\nexec front/1 true\nbreak ready\ncontinue\ncontinue",
    );
    recorder.all("debug step --script script; debug traces; debug trace; debug timeline");
    recorder.all("debug trace --out trace.json; debug replay trace.json; debug explore spec.yaml");
}

fn restarts(recorder: &mut Recorder) {
    let back = recorder.home.instances("back")[0].name().to_owned();
    recorder.all(&format!("instance restart {back} --allow-downtime --dry-run; role restart back --allow-downtime --dry-run"));
}

fn jobs(recorder: &mut Recorder) {
    let home = recorder.home;
    let run = home.spawn("job run wait -- 900");
    eventually(|| home.path("waiting").exists());
    recorder.run("job stop wait");
    run.wait_with_output().unwrap();
    recorder.all("job run wait -- 0; job list; job list wait; job logs wait");
}

fn serving(recorder: &mut Recorder) {
    let home = recorder.home;
    let server = supervised::start(home, "interval: 200ms");
    recorder.outputs.insert("serve".into(), outline(std::slice::from_ref(&server.announcement)));
    await_decision(home, "ready", "production");
    eventually(|| home.json("role metrics front").as_array().unwrap().len() > 1);
    drop(server);
    let front = home.instances("front")[0].name().to_owned();
    recorder.all(&format!("environment decisions; instance checks {front}; role metrics front"));

    let server = Server::start(home, "--no-supervisor");
    rig::hold(home, || server.api.begin(json!({ "add_instance": { "role": "front" } })));
    recorder.run("environment halt");
    eventually(|| server.log().contains("halting the change"));
    rig::release(home);
    server.api.await_state("unfinished");
}

fn templates(recorder: &mut Recorder) {
    let home = recorder.home;
    recorder
        .all("template publish pair spec.yaml --description Both --approval; template show pair");
    // An operator's own request needs no approval, so these two are a requester's.
    let server = Server::start(home, "--no-supervisor");
    let requester = server.api.granted(&["request"], None);
    let [approved, denied] = [(); 2].map(|()| {
        let asked = requester.send("POST /v1/requests", json!({ "template": "pair" })).expect(201);
        asked["id"].as_str().unwrap().to_owned()
    });
    drop(server);
    recorder.all(&format!(
        "template requests; template deny {denied} --reason no; template approve {approved}
         template follow {approved}; template renew {approved}; template upgrade {approved} --set motto=two
         template remove {approved} --yes; template request pair --label mine --no-wait
         template withdraw pair"
    ));
    // What the examples offer changes with the examples.
    for template in home.list("template") {
        home.ok(&format!("template withdraw {}", template["name"].as_str().unwrap()));
    }
    home.ok("template publish pair spec.yaml");
    recorder.run("template list");
}

fn removal(recorder: &mut Recorder) {
    recorder.home.ok("environment commit");
    recorder.all("environment remove empty --yes; down --yes");
    recorder.run(&format!(
        "volume purge {} --yes",
        recorder.home.list("volume")[0]["name"].as_str().unwrap()
    ));
}

struct Recorder<'a> {
    home: &'a Home,
    /// By the command line, with its masks.
    outputs: BTreeMap<String, String>,
}

impl Recorder<'_> {
    fn all(&mut self, lines: &str) {
        lines.split([';', '\n']).for_each(|line| self.run(line.trim()));
    }

    fn run(&mut self, line: &str) {
        let output = self.home.command(&format!("--json {line}")).output().unwrap();
        let documents = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        let documents: Vec<_> = documents.map(|it| it.expect(line)).collect();
        assert!(!documents.is_empty(), "{line}: {output:?}");
        let text = format!("{}\n{}", output.status, outline(&documents));
        assert!(self.outputs.insert(mask(line), text).is_none(), "`{line}` is recorded twice");
    }
}

/// A sorted line for each path that leads to a value, with all the values that it has in any item of a list.
fn outline(documents: &[Value]) -> String {
    let mut paths = BTreeMap::new();
    documents.iter().for_each(|document| collect(document, String::new(), &mut paths));
    let lines = paths
        .into_iter()
        .map(|(path, values)| format!("{path} = {}", Vec::from_iter(values).join(" | ")));
    Vec::from_iter(lines).join("\n")
}

fn collect(value: &Value, path: String, paths: &mut BTreeMap<String, BTreeSet<String>>) {
    let shown = match value {
        Value::Object(fields) if !fields.is_empty() => {
            return fields
                .iter()
                .for_each(|(key, it)| collect(it, format!("{path}.{}", mask(key)), paths));
        }
        Value::Array(items) if !items.is_empty() => {
            return items.iter().for_each(|it| collect(it, format!("{path}[]"), paths));
        }
        Value::Number(_) => "NUMBER".into(),
        Value::String(text) if text.len() > 200 || is_prose(&path, &mask(text)) => "TEXT".into(),
        Value::String(text) => format!("{:?}", mask(text)),
        other => other.to_string(),
    };
    paths.entry(path).or_default().insert(shown);
}

/// A `detail` is for people too, and can be a path on this machine.
fn is_prose(path: &str, text: &str) -> bool {
    text.contains(char::is_whitespace) || path.ends_with(".detail")
}

fn mask(text: &str) -> String {
    static MASKS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
        let masks = [
            (r"^/.*/ancor-test-[^/]+", "FOLDER"),
            (r"\d{4}-\d\d-\d\dT[\d:.]+Z", "TIME"),
            (r"\d+\.\d+\.\d+\.\d+(:\d+)?", "ADDRESS"),
            (r"^\d+\.\d+\.\d+(-[\w.]+)?$", "VERSION"),
            (r"[0-9a-f]{8,}", "ID"),
            (r"\b\d{5}\b", "PORT"),
        ];
        masks.map(|(pattern, mask)| (Regex::new(pattern).unwrap(), mask)).into()
    });
    MASKS.iter().fold(text.into(), |text, (pattern, mask)| pattern.replace_all(&text, *mask).into())
}
