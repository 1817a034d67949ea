use ancor_compiler::arml::{self, Values};
use ancor_compiler::diagnostic::{Diagnostic, Source};
use ancor_compiler::yaml;
use insta::assert_snapshot;

use crate::world::{TIERS, blueprint};

/// Formats each diagnostic with the source text at its spans.
pub fn check(spec: &str) -> String {
    check_with(spec, &Values::default())
}

pub fn check_with(spec: &str, values: &Values) -> String {
    let checked = arml::check(&Source::new("spec.yaml", spec), values);
    assert_eq!(checked.spec.is_none(), checked.diagnostics.iter().any(Diagnostic::is_error));
    describe(spec, &checked.diagnostics)
}

pub fn describe(spec: &str, diagnostics: &[Diagnostic]) -> String {
    let line = |found: &Diagnostic| {
        let (line, column) = found.position();
        let texts: Vec<_> =
            found.labels.iter().map(|(span, _)| &spec[span.start..span.end]).collect();
        let help = found.help.as_deref().unwrap_or_default();
        format!(
            "{line}:{column} {:?} {} {texts:?}: {found}\n    {help}\n",
            found.severity, found.code
        )
    };
    diagnostics.iter().map(line).collect()
}

#[test]
fn every_mistake_is_reported_in_one_run() {
    assert_snapshot!(check(
        "
goals:
  café: { roles: [web, ap, db], nmae: Café }
roles:
  web:
    min: 3
    max: 2
    is_public: maybe
    imports: { app: htp, cache: x, db: sql, idle: [] }
    data: { classes: [x], a: 1, a: 2 }
  app:
    mni: 2
    exports:
      http: { type: single_port, protocol: tcp, number: 8080 }
      admin: { type: port_range, protocol: tcp, number: 8075, size: 10 }
      dns: { type: single_port, protocol: udp, number: 8080 }
      HTTP: { type: singleport, protocol: icmp }
      index: { type: single_port, protocol: tcp, number: 70000 }
      high: { type: port_range, protocol: tcp, number: 65530, size: 7 }
      open: { type: port_range, protocol: tcp }
    implementations:
      both: { profile: role::app, run: x }
      odd: { profile: python3 app.py, timeouts: { redy: 2m, drain: soon }, packages: [a b] }
  db:
    min: 0
    exports: { sql: { type: single_port, protocol: tcp } }
  db: {}
  my.role: { min: '1,5' }
  idle: { exports: { all: { type: port_range, protocol: tcp, size: 30000 } } }
"
    ));
}

#[test]
fn a_valid_spec_gets_warnings_and_advice() {
    assert_snapshot!(check(
        "
goals: { shop: { roles: [web, db] } }
roles:
  web: { min: 2, imports: { db: sql } }
  db:
    exports:
      sql: &port { type: single_port, protocol: tcp }
      admin: *port
  stray:
"
    ));
}

#[test]
fn a_file_that_is_not_a_spec_gets_one_clear_error() {
    let texts = [
        "",
        "[a]",
        "é: 1\nroles: {a: [}\n",
        "roles:\n\ta: 1\n",
        "a: 1\n---\nb: 2\n",
        "role: {a: }",
        "roles: *no",
        "roles:\n  a:\u{a0}x\n  b: 1\n",
    ];
    assert_snapshot!(texts.map(check).join("\n"));
}

#[test]
fn aliases_that_expand_without_end_are_refused() {
    let mut spec = "x-0: &a0 [x, x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        spec += &format!("x-{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9));
    }
    assert!(check(&spec).contains("Error too-large"));
}

#[test]
fn anchors_merges_json_and_loose_spellings_mean_the_same() {
    let plain = blueprint(TIERS);
    let loose = TIERS
        .replace(
            "roles:",
            "---\nx-tcp: &tcp { type: single_port, protocol: TCP }\nroles:\n  x-note: hi",
        )
        .replace("{ type: single_port, protocol: tcp, number: 80 }", "{ <<: *tcp, number: '80' }")
        .replace("is_public: true", "is_public: yes")
        .replace("app: http", "app: [http]");
    assert_eq!(blueprint(&loose), plain);
    let json = serde_yaml::from_str::<serde_json::Value>(TIERS).unwrap().to_string();
    assert_eq!(blueprint(&json), plain);
}

#[test]
fn files_are_decoded_from_the_encodings_that_editors_use() {
    let windows = TIERS.replace('\n', "\r\n");
    let utf16 = format!("\u{feff}{windows}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{feff}{windows}").into_bytes(), utf16] {
        assert_eq!(blueprint(yaml::decode("spec", &bytes).unwrap().text()), blueprint(TIERS));
    }
    assert_eq!(yaml::decode("spec", b"roles:\n  caf\xe9: 1").unwrap_err().position(), (2, 6));
}

#[test]
fn mistakes_in_constraints_rollouts_and_renames_are_reported_where_they_are() {
    assert_snapshot!(check(
        "
constraints:
  - ready(ap) >= 2
  - redy(app) >= 2
  - ready(app) => 2
  - ready(app) >= 50%
  - ready(app >= 1
  - if ready(app) > 0 ready(db) >= 1
  - ready(app) >= 1 and ready(db) >= 1
  - 2 >= 1
  - 'ready(app@) >= 99999999999'
  - { ready: 2 }
roles:
  app:
    renamed_from: db
    rollout: { canary: 1, max_in_flight: 0, max_unavailable: 150%, watch: soon }
    implementations: { it: { run: x, requires: { db: mysql } } }
  db: { renamed_from: old }
  cache: { renamed_from: old }
"
    ));
}
