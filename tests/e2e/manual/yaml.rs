//! Checks that the specs and configuration files in the manual are valid.

use super::{Block, Page, assert_each, assert_none};
use crate::support::Home;

#[test]
fn every_spec_and_configuration_is_valid() {
    assert_none(Page::all().iter().flat_map(invalid_yaml));
}

#[test]
fn a_mistake_in_yaml_is_found() {
    let blocks = [
        "roles: { a: { imports: { b: c } } }",
        "{ goals: { g: { roles: [a] } }, roles: { a: {}, b: {} } }",
        "sites: { a: { provider: local, cird: x } }",
        "rollout: { canary: 1 }",
        "constraints: [ready(a) >>= 1]",
        "imports: { b: c }",
    ];
    let page = Page::planted(&blocks.map(|it| format!("```yaml\n{it}\n```\n")).concat());
    let causes = ["unknown-role", "role-in-no-goal", "cird", "unknown-key", "bad-constraint"];
    assert_each(&invalid_yaml(&page), &causes);
}

fn invalid_yaml(page: &Page) -> Vec<String> {
    const CONFIGURATION: [&str; 9] = [
        "store",
        "lease",
        "secrets",
        "default_site",
        "sites",
        "supervisor",
        "notify",
        "domains",
        "backups",
    ];
    let complaint = |block: &Block| {
        let Ok(keys) = serde_yaml::from_str::<serde_yaml::Mapping>(&block.text) else {
            return Some("it is not a mapping".into());
        };
        let home = Home::new();
        if keys.keys().all(|key| CONFIGURATION.iter().any(|it| key == it)) {
            home.write("it.yaml", &block.text.replace("AAAA...", "AAAAC3NzaC1lZDI1NTE5"));
            // These settings override the file, whose database and key do not exist here.
            let mut list = home.command("--config it.yaml environment list");
            list.env("ANCOR_STORE", "sqlite").env("ANCOR_SECRET_KEY", "k".repeat(32));
            let output = list.output().unwrap();
            return (!output.status.success())
                .then(|| String::from_utf8_lossy(&output.stderr).into_owned());
        }

        let is_whole = keys.contains_key("roles");
        let spec = if is_whole {
            block.text.clone()
        } else if keys.contains_key("constraints") || keys.contains_key("parameters") {
            format!("{}roles: {{ it: {{}} }}", block.text)
        } else {
            format!("roles:\n  it:\n    {}", block.text.replace('\n', "\n    "))
        };
        home.write("it.yaml", &spec);
        let output = home.command("--json check it.yaml").output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let mut found = report["diagnostics"].as_array().unwrap().iter();
        let counts = |it: &&serde_json::Value| match it["severity"].as_str().unwrap() {
            // A partial spec may refer to names that the rest of the spec would define.
            "error" => is_whole || (it["code"] != "unknown-role" && it["code"] != "missing-files"),
            "warning" => keys.contains_key("goals"),
            _ => false,
        };
        found.find(counts).map(|it| format!("{}: {}", it["code"], it["message"]))
    };
    let blocks = page.blocks.iter().filter(|it| it.language == "yaml" && !it.is_exempt);
    blocks.filter_map(|it| Some(format!("{}: {}", page.place(it), complaint(it)?))).collect()
}
