//! Checks that the JSON Schema and the checker accept the same keys. The `schema` suite also tests
//! the schema in a validator.

use std::collections::BTreeSet;
use std::fs;

use ancor_compiler::arml::{self, Values};
use ancor_compiler::diagnostic::Source;
use serde_json::Value;

/// Each mapping's path in the schema, and a spec that has `KEYS` in place of that mapping.
const MAPPINGS: [(&str, &str); 20] = [
    ("", "KEYS"),
    ("/definitions/goal", "{ roles: { a: }, goals: { a: KEYS } }"),
    ("/definitions/parameter", "{ roles: { a: }, parameters: { a: KEYS } }"),
    ("/definitions/role", "roles: { a: KEYS }"),
    ("/definitions/channel", "roles: { a: { exports: { a: KEYS } } }"),
    ("/definitions/import", "roles: { a: { imports: { a: KEYS } } }"),
    ("/definitions/implementation", "roles: { a: { implementations: { a: KEYS } } }"),
    ("/definitions/timeouts", "roles: { a: { implementations: { a: { timeouts: KEYS } } } }"),
    ("/definitions/needs", "roles: { a: { implementations: { a: { needs: KEYS } } } }"),
    ("/definitions/placement", "roles: { a: { placement: KEYS } }"),
    ("/definitions/rollout", "roles: { a: { rollout: KEYS } }"),
    ("/definitions/repair/else", "roles: { a: { repair: KEYS } }"),
    ("/definitions/scale", "roles: { a: { scale: KEYS } }"),
    ("/definitions/window", "roles: { a: { scale: { schedule: [KEYS] } } }"),
    ("/definitions/rotate", "roles: { a: { rotate: KEYS } }"),
    ("/definitions/backup", "roles: { a: { backup: KEYS } }"),
    ("/definitions/job", "{ roles: { a: }, jobs: { b: KEYS } }"),
    ("/definitions/volume", "roles: { a: { volumes: { a: KEYS } } }"),
    ("/definitions/external", "roles: { a: { external: KEYS } }"),
    ("/definitions/member", "roles: { a: { external: { members: [KEYS] } } }"),
];

/// Returns every quoted word in the schema and in the front end's source, which includes all keys.
fn words() -> BTreeSet<String> {
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/src");
    let paths = fs::read_dir(format!("{sources}/arml")).unwrap().map(|it| it.unwrap().path());
    let paths = paths.chain([format!("{sources}/requirement/implementation.rs").into()]);
    let text: String = paths.map(|it| fs::read_to_string(it).unwrap()).collect();
    let is_word =
        |it: &&str| it.len() > 1 && it.chars().all(|c| c.is_ascii_lowercase() || c == '_');
    text.split('"').filter(is_word).map(String::from).collect()
}

#[test]
fn the_schema_and_the_checker_know_the_same_keys() {
    let (schema, words) = (serde_json::from_str::<Value>(arml::SCHEMA).unwrap(), words());
    let keys = format!("{{ {} }}", String::from_iter(words.iter().map(|it| format!("'{it}': , "))));
    for (pointer, spec) in MAPPINGS {
        let spec = spec.replace("KEYS", &keys);
        let checked = arml::check(&Source::new("spec.yaml", spec.as_str()), &Values::default());
        let unknown = checked.diagnostics.iter().filter(|it| it.code == "unknown-key");
        let unknown: BTreeSet<_> = unknown.filter_map(|it| it.message.split('`').nth(1)).collect();
        let known = words.iter().filter(|it| !unknown.contains(it.as_str()));
        let described = schema.pointer(pointer).unwrap()["properties"].as_object().unwrap().keys();
        assert_eq!(BTreeSet::from_iter(described), BTreeSet::from_iter(known), "{pointer}");
    }
}
