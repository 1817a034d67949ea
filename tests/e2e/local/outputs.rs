//! Tests the outputs that `configure` writes for importers.

use serde_json::json;

use crate::support::{Home, assert_has, succeeded};

/// Each role passes on the value that it receives, so a change must travel through two importers.
const SPEC: &str = r#"
x-it: &it
  exports: { x: { type: single_port, protocol: udp } }
  implementations: { it: { files: relay, configure: cp outputs "$ANCOR_OUTPUTS" } }
roles:
  a: { <<: *it, data: { word: one, other: 1 } }
  b: { <<: *it, imports: { a: x }, data: { word: b } }
  c: { <<: *it, imports: { b: x }, data: { word: c } }
  weak: { imports: { a: { channels: x, weak: true } }, implementations: { it: { configure: 'true' } } }"#;

const RELAY: &str =
    r#"{"words": "{{word}}{{#each imports}}{{#each this}} {{outputs.words}}{{/each}}{{/each}}"}"#;

#[test]
fn they_reach_importers_and_reconfigure_them_only_when_they_change() {
    let home = Home::new();
    home.write("relay/outputs.hbs", RELAY);
    home.up(SPEC);
    let words = || succeeded(home.exec(&home.instances("c")[0], "cat outputs"));
    let configures = || Vec::from_iter(home.configures().into_values());
    assert_eq!((words().as_str(), configures()), (r#"{"words": "c b one"}"#, vec![1, 1, 1, 1]));

    let plan = home.up(&SPEC.replace("other: 1", "other: 2"));
    assert_has(&plan["notes"].to_string(), &["if the outputs of a change"]);
    assert_eq!(configures(), [2, 1, 1, 1]);
    home.up(&SPEC.replace("one", "two"));
    assert_eq!((words().as_str(), configures()), (r#"{"words": "c b two"}"#, vec![3, 2, 2, 1]));
    assert_eq!(home.json("environment commit")["steps"], json!([]));
}

#[test]
fn passing_them_on_waits_for_a_waiver_that_it_needs() {
    let home = Home::new();
    home.write("relay/outputs.hbs", RELAY);
    let spec = format!(
        "{SPEC}\n  lone: {{ imports: {{ a: x }}, implementations: {{ it: {{ run: exec sleep 600, ready: 'true' }} }} }}"
    );
    home.up(&spec);
    home.write("spec.yaml", &spec.replace("word: one", "word: two"));
    assert_has(&home.fails("up spec.yaml --yes"), &["`lone`", "--allow-downtime"]);
    assert_has(
        &home.ok("environment commit --allow-downtime"),
        &["outputs that it imports have changed"],
    );
    assert_eq!(home.json("environment show")["state"], "deployed");
}

#[test]
fn output_that_is_not_a_json_object_fails_the_instance() {
    let home = Home::new();
    home.write("spec.yaml", SPEC);
    for (text, cause) in [
        ("[1]", "line 1"),
        (r#"{"a": {"$secret": "a/x/password"}}"#, "is taken"),
        (&" {}".repeat(30_000), "64 KiB"),
    ] {
        home.write("relay/outputs", text);
        assert_has(
            &home.fails("up spec.yaml --yes --retries 0"),
            &["$ANCOR_OUTPUTS must hold a JSON object", cause],
        );
    }
}

#[test]
fn an_output_with_a_channels_secret_goes_only_to_that_channels_importers() {
    let home = Home::new();
    let password = "{{exports.sql.secrets.password}}";
    home.write(
        "db/outputs.hbs",
        &format!(r#"{{"url": "db:{password}", "pin": {{{{pin}}}}, "name": "shop"}}"#),
    );
    home.write(
        "spec.yaml",
        r#"
parameters: { pin: { type: string, secret: true } }
roles:
  db:
    exports: { sql: { type: single_port, protocol: udp, secrets: [password] }, stats: { type: single_port, protocol: udp } }
    data: { pin: { param: pin } }
    implementations: { it: { files: db, configure: cp outputs "$ANCOR_OUTPUTS" } }
  app: { imports: { db: sql }, implementations: &it { it: { configure: 'true' } } }
  watcher: { imports: { db: stats }, implementations: *it }"#,
    );
    home.ok("up spec.yaml --yes --set pin=90817263");
    let has_url =
        |role| succeeded(home.exec(&home.instances(role)[0], "cat $ANCOR_DATA")).contains("db:");
    assert_eq!(["app", "watcher"].map(has_url), [true, false]);
    let shown = home.ok(&format!("hiera {}", home.instances("watcher")[0].name()))
        + &home.ok("state export");
    assert!(shown.contains("shop") && !shown.contains("90817263"));

    home.write("db/outputs.hbs", &format!(r#"{{"users": {{"{password}": 1}} }}"#));
    assert_has(&home.fails("up spec.yaml --yes --retries 0"), &["a key in $ANCOR_OUTPUTS"]);
}
