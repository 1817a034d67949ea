use ancor_compiler::arml::{self, Values};
use ancor_compiler::diagnostic::Source;
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::front_end::{check, check_with};

const SPEC: &str = "
parameters:
  size: { type: integer, default: 3, min: 1, max: 50 }
  tag: { type: string, default: 1.10, pattern: '[0-9.]+|latest' }
  open: { type: boolean, default: no }
  where: { type: list, default: [a], choices: [a, b] }
  title: { type: string }
roles:
  app:
    min: { param: size }
    version: { param: tag }
    is_public: { param: open }
    sites: { param: where }
    data: { param: kept, all: [{ param: title }, { param: size }, { param: open }, { param: where }] }
";

fn values(kept: Value, given: Value) -> Values {
    let [kept, given] = [kept, given].map(|it| serde_json::from_value(it).unwrap());
    Values { kept, given, allow_missing: false }
}

fn read(values: &Values) -> Value {
    let spec = arml::check(&Source::new("spec.yaml", SPEC), values).spec.unwrap();
    let role = &spec.roles()[0];
    json!([role.min, role.version, role.is_public, role.sites, role.data, spec.values()])
}

#[test]
fn a_value_keeps_its_declared_type_and_text_stays_text() {
    let title = "{ param: size }: $(x) \"007\"\n";
    let given = json!({ "title": title, "size": " 7", "open": "Yes", "where": "b, a" });
    let set = json!({ "title": title, "size": 7, "open": true, "where": ["b", "a"] });
    let data = json!({ "param": "kept", "all": [title, 7, true, ["b", "a"]] });
    assert_eq!(read(&values(json!({}), given)), json!([7, "1.10", true, ["a", "b"], data, set]));
}

#[test]
fn a_kept_value_lasts_until_it_is_unset_or_its_parameter_is_gone() {
    let kept = json!({ "title": "007", "size": 9, "tag": "2", "gone": 1 });
    let read = read(&values(kept, json!({ "size": null, "tag": "latest" })));
    assert_eq!((&read[0], &read[5]), (&json!(3), &json!({ "title": "007", "tag": "latest" })));
}

#[test]
fn a_spec_can_be_checked_without_its_values() {
    let checked = arml::check(
        &Source::new("spec.yaml", SPEC),
        &Values { allow_missing: true, ..Values::default() },
    );
    assert!(checked.spec.is_some());
}

#[test]
fn a_bad_value_is_refused_with_the_rule_that_it_breaks() {
    let given =
        json!({ "size": "1,5", "tag": "latest!", "open": "maybe", "where": "[a, c]", "sise": "1" });
    assert_snapshot!(
        check_with(SPEC, &values(json!({}), given))
            + &check_with(SPEC, &values(json!({ "size": 99, "title": "" }), json!({})))
    );
}

#[test]
fn a_parameter_cannot_decide_what_runs_or_be_used_as_another_type() {
    assert_snapshot!(check(
        "
parameters:
  text: { type: string, default: '3', min: 1, pattern: 'a)|(b' }
  low: { type: integer, default: 0, min: 1 }
  odd: { type: number }
  word: { type: string, default: '3' }
roles:
  a:
    min: { param: word }
    max: { param: wrd }
    implementations:
      class: { param: word }
      puppet: { profile: { param: word } }
      script: { files: { param: word }, run: { param: word } }
"
    ));
}
