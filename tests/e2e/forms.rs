//! Tests the examples and `ancor.yaml` in the encodings and styles that people and editors use.

use std::fs;

use ancor_conductor::config::Config;

use crate::support::{CHECKOUT, Home, assert_has};

const CONFIG: &str = "default_site: lab
lease: 45
sites:
  lab:
    provider: docker
    capacity: 40
    internet: false
    module_path: [modules]
  rack:
    provider: static
    ssh: { user: deploy, port: 2222 }
    hosts: [192.0.2.10]
supervisor:
  interval: 5s
  brake: { at_least: 3 }
";

/// Returns other ways to save `text` that all have the same meaning.
fn forms(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let mut quoted = text.to_owned();
    for key in ["min", "max", "number", "lease", "capacity", "port", "at_least"] {
        let key = format!("{key}: ");
        let quote = |part: &str| match part.find(|c: char| !c.is_ascii_digit()) {
            Some(end @ 1..) => format!("\"{}\"{}", &part[..end], &part[end..]),
            _ => part.into(),
        };
        quoted = Vec::from_iter(quoted.split(&key).map(quote)).join(&key);
    }
    let words =
        text.replace(": true", ": yes").replace(": false", ": No").replace(": tcp", ": TCP");
    vec![
        ("a byte-order mark", format!("\u{feff}{text}").into()),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("UTF-16LE", utf16(u16::to_le_bytes)),
        ("UTF-16BE", utf16(u16::to_be_bytes)),
        ("document marks", format!("%YAML 1.2\n---\n{text}...\n").into()),
        ("no last newline", text.trim_end().into()),
        ("quoted numbers", quoted.into()),
        ("yes and TCP", words.into()),
        ("non-ASCII text", format!("# Größe, 日本語 ✓\nx-née: “é”\n{text}").into()),
    ]
}

#[test]
fn every_form_of_an_example_gives_the_clean_files_result() {
    let home = Home::new();
    for example in fs::read_dir(format!("{CHECKOUT}/arml-examples")).unwrap() {
        let example = example.unwrap().path();
        let compile = |bytes: &[u8]| {
            fs::write(home.path("spec.yaml"), bytes).unwrap();
            let written = home.json("compile spec.yaml --out out");
            let paths = written["files"].as_array().unwrap().iter();
            String::from_iter(paths.map(|it| home.read(&format!("out/{}", it.as_str().unwrap()))))
        };
        let text = fs::read_to_string(&example).unwrap();
        let clean = compile(text.as_bytes());
        assert_has(&clean, &["ip_address"]);
        for (form, bytes) in forms(&text) {
            assert!(compile(&bytes) == clean, "{} with {form}", example.display());
        }
    }
}

#[test]
fn every_form_of_the_configuration_gives_the_clean_files_result() {
    let home = Home::new();
    let read = |bytes: &[u8]| {
        fs::write(home.path("ancor.yaml"), bytes).unwrap();
        format!("{:?}", Config::load(&home.path("ancor.yaml")).unwrap())
    };
    let clean = read(CONFIG.as_bytes());
    assert_has(&clean, &["2222", "45s"]);
    for (form, bytes) in forms(CONFIG) {
        assert_eq!(read(&bytes), clean, "{form}");
    }
}

#[test]
fn text_that_is_not_ascii_reaches_the_data_as_it_is() {
    let home = Home::new();
    for (form, bytes) in forms(
        "roles:\n  a:\n    implementations: { it: { run: it } }\n    data:\n      title: Gästebuch 日本語 🙂\n",
    ) {
        fs::write(home.path("spec.yaml"), bytes).unwrap();
        home.ok("environment plan spec.yaml");
        let data = home.json(&format!("hiera {}", home.instances("a")[0].name()));
        assert_eq!(data["title"], "Gästebuch 日本語 🙂", "{form}");
    }
}

#[test]
fn a_tab_or_a_decimal_comma_is_named() {
    let home = Home::new();
    for (role, cause) in [
        ("\tmin: 2", "tab"),
        ("    min: 1,000", "decimal comma"),
        ("    rollout:\n      watch: 1,5s", "decimal comma"),
        ("    rollout: { watch: 1,5s }", "decimal comma"),
        ("    volumes: { it: { path: /data, size: '2,5GiB' } }", "decimal comma"),
        ("    max: 3\n    scale:\n      metric: cpu\n      target: 62,5", "decimal comma"),
        ("    data: { ratio: 0,5 }", "decimal comma"),
    ] {
        home.write("spec.yaml", &format!("roles:\n  a:\n{role}\n"));
        assert_has(&home.fails("check spec.yaml"), &[cause, "spec.yaml:"]);
    }
    for (right, wrong, cause) in
        [("  interval", "\tinterval", "tab"), (" 5s", " 2,5s", "decimal comma")]
    {
        home.write("ancor.yaml", &CONFIG.replace(right, wrong));
        assert_has(&home.fails("--config ancor.yaml environment list"), &[cause, "ancor.yaml:"]);
    }
}
