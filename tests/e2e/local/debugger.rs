//! Tests `debug step`, and the traces that commits record.

use serde_json::{Value, json};

use crate::support::{Home, assert_has, failed, succeeded};

const SPEC: &str = "
x-it: &it { configure: 'true', run: exec sleep 600, reload: 'true', ready: 'true' }
roles:
  front: { imports: { back: x }, implementations: { it: *it } }
  back:
    min: 2
    version: 1
    exports: { x: { type: single_port, protocol: udp } }
    implementations: { it: *it }";

fn planned(spec: &str) -> Home {
    let home = Home::new();
    home.write("spec.yaml", spec);
    home.ok("environment plan spec.yaml");
    home
}

/// Runs debugger commands, separated by `;`, and returns the answers.
#[track_caller]
fn answers(home: &Home, line: &str, commands: &str) -> Vec<Value> {
    home.write("commands", &commands.replace(';', "\n"));
    let printed = home.ok(&format!("--json debug {line} --script commands"));
    printed.lines().map(|it| serde_json::from_str(it).unwrap()).collect()
}

fn labels(steps: &Value) -> Vec<String> {
    let word = |it: &Value| it.as_str().unwrap().to_owned();
    let steps = steps.as_array().unwrap().iter();
    steps.map(|it| format!("{} {}", word(&it["kind"]), word(&it["subject"]))).collect()
}

fn row<'a>(rows: &'a Value, subject: &str) -> &'a Value {
    rows.as_array().unwrap().iter().find(|it| it["subject"] == subject).unwrap()
}

fn trace(home: &Home) -> Value {
    serde_json::from_str(&home.ok("debug trace")).unwrap()
}

#[test]
fn a_plan_is_stepped_through_in_a_chosen_order_left_and_resumed() {
    let home = planned(SPEC);
    let commands = "break back configure; continue; run configure back/2; instances; steps
        data back/2 ancor.index; exec back/2 echo $ANCOR_ROLE";
    let [start, _, stop, chosen, instances, steps, data, exec, end] =
        answers(&home, "step", commands).try_into().unwrap();
    assert_eq!((&start["macrostep"], &end), (&json!(0), &json!({ "done": false })));
    assert_has(stop["why"].as_str().unwrap(), &["breakpoint 1 at configure back/"]);
    assert_eq!(labels(&chosen["enabled"]), ["configure back/1", "start back/2"]);
    let phase = |subject| &row(&instances["instances"], subject)["phase"];
    assert!(phase("back/1") == phase("front/1") && phase("back/1") != phase("back/2"));
    let waiting = row(&steps["steps"], "front/1");
    assert_eq!((&waiting["kind"], &waiting["state"]), (&json!("configure"), &json!("waiting")));
    assert_ne!(waiting["waits_for"], json!([]));
    assert_eq!((&data["data"], &exec["output"]), (&json!(2), &json!("back\n")));

    assert_eq!(home.json("environment show")["state"], "unfinished");
    home.ok("environment commit");
    home.ok("status");
    let order = labels(&trace(&home)["steps"]);
    let at = |label: &str| order.iter().position(|it| it == label).unwrap();
    assert!(at("configure back/2") < at("configure back/1"), "{order:?}");
}

#[test]
fn faults_are_injected_recorded_and_replayed() {
    let home = planned(SPEC);
    let commands = "break configure back/1; c; fail configure back/1; delete 1; c; c";
    assert_eq!(answers(&home, "step", commands).pop().unwrap(), json!({ "done": true }));
    let recorded = trace(&home);
    let steps = recorded["steps"].as_array().unwrap();
    let faults: Value = steps.iter().filter(|it| it["outcome"] == "injected").cloned().collect();
    assert_eq!(labels(&faults), ["configure back/1"]);
    assert_eq!(steps.last().unwrap()["plan"], 2);

    home.ok("debug trace --out first.json");
    let replayed = home.json("debug replay first.json");
    assert_eq!((&replayed["departures"], &replayed["differences"]), (&json!([]), &json!([])));
    let picture = home.ok("debug timeline first.json");
    assert_has(&picture, &["<svg", "front/1", "configure back/1 is made to fail"]);
    assert_eq!(picture, home.ok("debug timeline"));
}

#[test]
fn an_instance_killed_in_the_middle_of_a_change_is_repaired() {
    let home = planned(SPEC);
    let said = answers(&home, "step", "break front configure; c; kill back/1");
    assert_eq!(said.last(), Some(&json!({ "done": false })));
    let victim = home.instances("back").into_iter().find(|it| it.0["index"] == 1).unwrap();
    home.ok("environment repair");
    home.ok("status");
    assert_eq!(home.json("environment show")["state"], "deployed");
    let data = home.ok(&format!("hiera {} imports", home.instances("front")[0].name()));
    assert!(!data.contains(victim.name()) && data.matches("back-").count() == 2, "{data}");
}

#[test]
fn a_mistake_in_a_script_names_its_line_and_runs_nothing_after_it() {
    let home = planned(SPEC);
    for (commands, part) in [
        ("stpe", "commands:1: there is no command `stpe`"),
        ("# a comment\nbreak bakc", "`back`"),
        ("run configure front", "is waiting for"),
        ("kill back/1", "back/1 has no machine yet"),
        ("step many", "`many` is not a whole number"),
    ] {
        home.write("commands", &format!("{commands}\ncontinue"));
        assert_has(&home.fails("debug step --script commands"), &[part]);
    }
    assert!(home.list("instance").iter().all(|it| it["stage"] != "deploy"));
    home.ok("environment commit");
}

#[test]
fn a_change_is_replayed_from_its_start_stops_at_a_macrostep_and_says_what_differs() {
    let home = Home::new();
    home.up(SPEC);
    home.up(&SPEC.replace("version: 1", "version: 2"));
    home.ok("instance add back");
    let traces = home.json("debug traces");
    assert_eq!(traces.as_array().unwrap().len(), 3);
    assert_has(&home.ok("debug traces"), &["scale back", "spec.yaml"]);
    assert_eq!(home.json("debug replay 3")["departures"], json!([]));

    let real = home.list("instance");
    let [stop, instances, end] =
        answers(&home, "replay 2 --until 2", "instances").try_into().unwrap();
    assert_eq!((&stop["macrostep"], &end["departures"]), (&json!(2), &json!([])));
    let old = row(&instances["instances"], "back/1-old");
    assert!(real.iter().all(|it| it["ip_address"] != old["ip_address"]));
    assert_eq!(home.list("instance"), real);

    home.write("spec.yaml", &SPEC.replace("version: 1", "version: 3"));
    let differences = |line| home.json(line)["differences"].to_string();
    assert_has(&differences("debug replay 2"), &["now differs from the trace's copy"]);
    assert_has(&differences("debug replay 2 --spec spec.yaml"), &["differ from the trace's"]);

    assert_has(&home.fails("debug replay 2 --until 999"), &["--until cannot be 999"]);
    assert_has(&home.fails("debug replay spec.yaml"), &["is not a trace"]);
    assert_has(&failed(home.command("debug trace 9").output().unwrap()), &["9"]);
}

#[test]
fn a_trace_has_no_secret() {
    let home = Home::new();
    let spec = "
parameters: { key: { type: string, secret: true } }
roles: { a: { data: { key: { param: key } }, implementations: { it: { configure: 'true' } } } }";
    home.write("spec.yaml", spec);
    home.ok("up spec.yaml --yes --set key=hunter2hunter2");
    assert!(!home.ok("debug trace").contains("hunter2"));
    let replayed = succeeded(home.command("--json debug replay 1").output().unwrap());
    assert_has(&replayed, &["a trace has no secrets"]);
}
