//! Renders instance data as a Hiera 5 hierarchy.
//!
//! The files are JSON because Ruby reads YAML 1.1, in which `no` and `22:22` are not text.

use serde_json::{Value, json};

use super::data::{all_instances, instance_data};
use super::json_file;
use crate::bundle::{Bundle, File};
use crate::secret;
use crate::system::SystemModel;

const HIERARCHY: &str = r#"---
version: 5
defaults:
  datadir: data
  data_hash: json_data
hierarchy:
  - name: "An instance, by its certname"
    path: "nodes/%{trusted.certname}.json"
  - name: "The whole environment"
    path: "common.json"
"#;

/// Returns `hiera.yaml`, `common.json` and a file for each instance that has data. Every top-level
/// key starts with `prefix`. `show` replaces the secret markers in an instance's data. An instance
/// whose name has no dot also gets a file for its name in each of `domains`.
pub fn hiera_for_environment<E>(
    model: &SystemModel,
    environment: &str,
    prefix: &str,
    domains: &[String],
    show: impl Fn(Value) -> Result<Value, E>,
) -> Result<Bundle, E> {
    let prefixed = |data: Value| {
        let Value::Object(data) = data else { return data };
        data.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)).collect()
    };
    let mut files = Bundle::default();
    files.insert("hiera.yaml", File::new(HIERARCHY));
    let mut instances: Vec<_> = model.instances.values().collect();
    instances.sort_by_key(|it| it.precedence());
    for instance in instances {
        if let Some(data) = instance_data(model, environment, instance) {
            let (name, data) = (&instance.placement.name, show(data)?);
            let file = File { private: secret::are_revealed(&data), ..node_file(&prefixed(data)) };
            for domain in domains.iter().filter(|_| !name.contains('.')) {
                let certname = format!("{name}.{domain}");
                if model.instance_named(&certname).is_none() {
                    files.insert(format!("data/nodes/{certname}.json"), file.clone());
                }
            }
            files.insert(format!("data/nodes/{name}.json"), file);
        }
    }
    let common = json!({ "instances": all_instances(model), "proxy_url": "" });
    files.insert("data/common.json", json_file(&prefixed(common)));
    Ok(files)
}

fn node_file(data: &Value) -> File {
    // Hiera interpolates `%{...}` in keys and values. JSON's own syntax has no `%`, and escapes
    // neither character, so replacing in the text reaches exactly the strings.
    File::new(format!("{data:#}\n").replace("%{", "%{literal('%')}{"))
}
