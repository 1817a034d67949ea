//! Renders instance data as a Hiera 5 hierarchy.
//!
//! The files are JSON because Ruby reads YAML 1.1, in which `no` and `22:22` are not text.

use std::mem::replace;

use serde_json::{Map, Value, json};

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
    let mut files = Bundle::default();
    files.insert("hiera.yaml", File::new(HIERARCHY));
    let mut instances: Vec<_> = model.instances.values().collect();
    instances.sort_by_key(|it| it.precedence());
    for instance in instances {
        if let Some(data) = instance_data(model, environment, instance) {
            let (name, data) = (&instance.placement.name, show(data)?);
            let file = File { private: secret::are_revealed(&data), ..node_file(data, prefix) };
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
    files.insert("data/common.json", json_file(&prefixed(common, prefix)));
    Ok(files)
}

fn prefixed(data: Value, prefix: &str) -> Value {
    let Value::Object(data) = data else { return data };
    data.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)).collect()
}

fn node_file(data: Value, prefix: &str) -> File {
    let mut data = escaped(data);
    let (own, mut extra) = (data["ancor"].clone(), Map::new());
    // Hiera can make only a whole key Sensitive. So a secret inside a value gets a key of its own,
    // and the value has an alias for that key.
    let mut options = Map::new();
    for (nth, path) in own["secret_paths"].as_array().into_iter().flatten().enumerate() {
        let key = match path.as_array().map_or(&[][..], Vec::as_slice) {
            [Value::String(key)] => format!("{prefix}{key}"),
            path => {
                let key = format!("ancor::secret_{nth}");
                let alias = json!(format!("%{{alias('{key}')}}"));
                let value = secret::value_at(&mut data, path).map(|it| replace(it, alias));
                extra.insert(key.clone(), value.unwrap_or_default());
                key
            }
        };
        options.insert(key, json!({ "convert_to": "Sensitive" }));
    }
    extra.extend((!options.is_empty()).then(|| ("lookup_options".into(), options.into())));
    // The class `ancor` reads this key, whatever the prefix.
    let name = own["instance"].as_str().unwrap_or_default();
    let receipt = format!("{name} at generation {}", own["generation"]);
    extra.insert("ancor::node".into(), json!({ "classes": data["classes"], "receipt": receipt }));
    let mut data = prefixed(data, prefix);
    extra.into_iter().for_each(|(key, value)| data[key] = value);
    json_file(&data)
}

/// Hiera interpolates `%{...}` in keys and values.
fn escaped(value: Value) -> Value {
    let escape = |text: String| text.replace("%{", "%{literal('%')}{");
    match value {
        Value::String(text) => escape(text).into(),
        Value::Array(items) => items.into_iter().map(escaped).collect(),
        Value::Object(entries) => {
            entries.into_iter().map(|(key, it)| (escape(key), escaped(it))).collect()
        }
        other => other,
    }
}
