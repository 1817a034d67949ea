//! Tests that every number and string reaches an instance unchanged, or is refused with a reason.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::support::server::Server;
use crate::support::{Home, assert_has, succeeded};

const SEED: u64 = 2014;
const CASES: usize = 400;

/// Fragments for building unquoted scalars, many of which look like numbers, dates or booleans.
const PLAIN: &[&str] = &[
    "0",
    "1",
    "7",
    "00",
    "512",
    "0733",
    "99999999999",
    "e",
    "E",
    "e-",
    "x",
    "o",
    "b",
    "f",
    ".",
    ".",
    "-",
    "+",
    "_",
    ":1",
    "inf",
    "NaN",
    "no",
    "é",
];
const QUOTED: &[&str] = &[
    "a",
    " ",
    "\n",
    "\r\n",
    "\t",
    "'",
    "\"",
    "\\",
    "#",
    ": ",
    "%{x}",
    "{{x}}",
    "$x",
    "`",
    "=",
    ",",
    "[",
    "1.10",
    "~",
    "null",
    "é",
    "\u{1f600}",
    "\u{a0}",
    "\u{2028}",
    "\u{1b}",
];

fn text(dice: &mut fastrand::Rng, pieces: &[&str]) -> String {
    (0..dice.usize(1..6)).map(|_| pieces[dice.usize(..pieces.len())]).collect()
}

fn any_json(dice: &mut fastrand::Rng, depth: usize) -> Value {
    match dice.usize(..if depth == 0 { 7 } else { 9 }) {
        0 => json!([Value::Null, true.into(), false.into()][dice.usize(..3)]),
        1 => (dice.i64(..) >> dice.u32(..64)).into(),
        2 => dice.u64(..).into(),
        3 => dice.f64().into(),
        4 => f64::from_bits(dice.u64(..)).into(),
        5 => text(dice, PLAIN).into(),
        6 => text(dice, QUOTED).into(),
        7 => (0..dice.usize(..4)).map(|_| any_json(dice, depth - 1)).collect(),
        _ => {
            (0..dice.usize(..4)).map(|_| (text(dice, QUOTED), any_json(dice, depth - 1))).collect()
        }
    }
}

/// Plans and commits in two processes, so that the values pass through the store. Returns the
/// instance's data.
fn deployed(home: &Home, options: &[String]) -> Value {
    succeeded(home.command("plan spec.yaml").args(options).output().unwrap());
    home.ok("commit");
    assert_eq!(home.json("plan spec.yaml")["steps"], json!([]));
    // An independent parser determines the value of each number.
    let reprint = "python3 -c 'import json, os; print(json.dumps(json.load(open(os.environ[\"ANCOR_DATA\"], encoding=\"utf-8\"))))'";
    serde_json::from_str(&succeeded(home.exec(&home.instances("app")[0], reprint))).unwrap()
}

#[test]
fn any_json_in_a_spec_and_any_text_for_a_parameter_arrive_as_they_are() {
    let (home, dice) = (Home::new(), &mut fastrand::Rng::with_seed(SEED));
    let mut wanted: Map<_, _> =
        (0..CASES).map(|nth| (format!("json{nth}"), any_json(dice, 2))).collect();
    let (mut data, mut parameters, mut file, mut options) =
        (wanted.clone(), Map::new(), String::new(), Vec::new());
    for nth in 0..CASES {
        let (name, value) =
            (format!("p{nth}"), text(dice, if nth % 2 == 0 { PLAIN } else { QUOTED }));
        parameters.insert(name.clone(), json!({ "type": "string" }));
        data.insert(name.clone(), json!({ "param": name }));
        match nth % 4 {
            0 if value != "-" => file += &format!("{name}: {value}\n"),
            1 => file += &format!("{name}: {}\n", json!(value)),
            _ => options.push(format!("--set={name}={value}")),
        }
        wanted.insert(name, value.into());
    }
    parameters.insert("versions".into(), json!({ "type": "list" }));
    data.insert("versions".into(), json!({ "param": "versions" }));
    wanted.insert("versions".into(), json!(["1.10", "2e3", "x"]));
    options.extend([r#"--set=versions=[1.10, 2e3, "x"]"#.into(), "--values=values.yaml".into()]);

    let app = json!({ "data": data, "implementations": { "it": { "configure": "true" } } });
    home.write(
        "spec.yaml",
        &format!("{:#}", json!({ "parameters": parameters, "roles": { "app": app } })),
    );
    home.write("values.yaml", &file);
    let arrived = deployed(&home, &options);
    for (key, value) in wanted {
        assert_eq!(arrived[&key], value, "{key}");
    }
}

#[test]
fn any_scalar_in_data_arrives_as_its_text_or_as_its_number_or_is_refused() {
    let (home, dice) = (Home::new(), &mut fastrand::Rng::with_seed(SEED));
    let known = [
        "512e0733",
        "512e073",
        "+15550100",
        "2024_01",
        "0x1f",
        "0.12345678901234567890",
        "1e-999",
        "1.10",
        "1e6",
    ];
    let random = (0..4 * CASES).map(|_| text(dice, PLAIN)).filter(|it| it != "-");
    // The scalars, keyed by line number.
    let mut scalars: BTreeMap<u64, String> =
        (5..).zip(known.map(String::from).into_iter().chain(random)).collect();
    let write_spec = |scalars: &BTreeMap<u64, String>| {
        let lines: String =
            scalars.iter().map(|(line, it)| format!("      k{line}: {it}\n")).collect();
        home.write("spec.yaml", &format!("roles:\n  app:\n    implementations: {{ it: {{ configure: 'true' }} }}\n    data:\n{lines}"));
    };
    write_spec(&scalars);
    let checked: Value =
        serde_json::from_slice(&home.command("--json check spec.yaml").output().unwrap().stdout)
            .unwrap();
    let mut refused = Vec::new();
    for found in checked["diagnostics"].as_array().unwrap() {
        assert!(
            found["code"] == "unclear-number" && found["help"].as_str().unwrap().contains("quotes"),
            "{found}"
        );
        refused.extend(scalars.remove(&found["line"].as_u64().unwrap()));
    }
    assert_eq!(refused[..6], known[1..7]);

    write_spec(&scalars);
    let (arrived, mut numbers) = (deployed(&home, &[]), 0);
    let digits = |text: &str| {
        text.split(['e', 'E']).next().unwrap().replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    for (line, written) in &scalars {
        match &arrived[format!("k{line}")] {
            Value::Number(number) => {
                assert_eq!(number.as_f64(), written.parse().ok(), "{written}");
                assert!(
                    digits(&number.to_string()) == digits(written) && !written.starts_with('+'),
                    "{written}"
                );
                numbers += 1;
            }
            other => assert_eq!(other, written),
        }
    }
    assert!(
        numbers > 20 && refused.len() > 10,
        "{numbers} numbers, and {} refusals",
        refused.len()
    );
}

#[test]
fn a_number_that_would_lose_digits_on_another_way_is_refused() {
    let home = Home::new();
    let spec = r#"
parameters: { release: { type: string, default: "1" } }
roles:
  app:
    exports: { x: { type: single_port, protocol: udp } }
    implementations: { it: { configure: 'echo "{\"ids\": [123456789012345678901234]}" >$ANCOR_OUTPUTS' } }"#;
    home.write("spec.yaml", spec);
    assert_has(&home.fails("up spec.yaml --yes --retries 0"), &["more digits than can be kept"]);
    let server = Server::start(&home, "--no-supervisor");
    let body = format!(r#"{{"spec": {}, "values": {{"release": 1.10}}}}"#, json!({ "text": spec }));
    assert_has(
        &server.api.post("/v1/check", "application/json", &body).text,
        &["must be text in quotes"],
    );
}

#[test]
fn a_plan_says_when_a_kept_value_hides_a_new_default() {
    let home = Home::new();
    let spec = "
parameters: { release: { type: string, default: '1.0' } }
roles: { app: { data: { release: { param: release } }, implementations: { it: { configure: 'true' } } } }";
    home.write("spec.yaml", spec);
    home.ok("up spec.yaml --yes --set release=hotfix");
    home.write("spec.yaml", &format!("{spec}\n# An edit that leaves the default alone."));
    assert!(!home.ok("plan spec.yaml").contains("release"));
    home.write("spec.yaml", &spec.replace("1.0", "2.0"));
    assert_has(
        &home.ok("plan spec.yaml"),
        &[r#"is now "2.0", but it stays "hotfix""#, "--unset release"],
    );
    assert!(!home.ok("plan spec.yaml --unset release").contains("it stays"));
}

#[test]
fn ansible_gets_a_group_for_each_role_and_runs_no_text() {
    let home = Home::new();
    let role = "{ data: { motd: '#jinja2:variable_start_string:\"[[\"' }, implementations: { it: { configure: 'true' } } }";
    let roles = ["a-b", "a_b", "c-d", "all"];
    home.up(&format!("roles: {{ {} }}", roles.map(|it| format!("{it}: {role}")).join(", ")));
    let inventory = home.json("inventory");
    for (role, group) in roles.into_iter().zip(["a-b", "a_b", "c_d", "_all"]) {
        let name = home.instances(role)[0].name().to_owned();
        assert_eq!(inventory[group]["hosts"], json!([name]));
        assert!(inventory["_meta"]["hostvars"][name]["motd"]["__ansible_unsafe"].is_string());
    }
}

#[test]
fn a_template_is_published_only_with_a_bound_on_each_number_that_sizes_the_system() {
    let home = Home::new();
    let publish = |keys: &str| {
        let role = format!("{{ {keys}, implementations: {{ it: {{ run: x }} }} }}");
        home.write(
            "spec.yaml",
            &format!(
                "parameters: {{ n: {{ type: integer, default: 1 }} }}\nroles: {{ data: {role} }}"
            ),
        );
        home.command("template publish farm spec.yaml --description Workers").output().unwrap()
    };
    for keys in ["min: { param: n }", "max: { param: n }"] {
        assert_has(
            &crate::support::failed(publish(keys)),
            &["could make `n` as large as they like"],
        );
    }
    succeeded(publish("data: { n: { param: n } }"));
}
