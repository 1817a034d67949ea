//! Tests that the role library compiles under each version of Puppet, by that version's own rules.

use serde_json::json;

use super::{home_with, versions};
use crate::support::{CHECKOUT, succeeded};

#[test]
#[ignore = "needs Puppet"]
fn every_example_compiles_under_both_versions() {
    for (puppet, os) in versions().into_iter().zip(["debian-12", "debian-13"]) {
        let home = home_with(&puppet);
        for example in ["blog", "ecommerce", "etcd", "postgresql", "prometheus"] {
            home.ok(&format!("init {example} {example}"));
            // The `os` decides whether Puppet 8's strict mode applies.
            let line = format!(
                "cp -r '{CHECKOUT}/role-implementations/puppet/.' {example}/modules && \
                for it in $(find {example}/modules -name '*.ancor.yaml'); do echo 'os: {os}' >>$it; done"
            );
            succeeded(home.program("sh").args(["-c", &line]).output().unwrap());
            let found = home.json(&format!("check {example}/{example}.yaml"));
            let found = found["diagnostics"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["severity"] != "advice");
            assert_eq!(json!(Vec::from_iter(found)), json!([]), "{example} under {puppet}");
        }
    }
}
