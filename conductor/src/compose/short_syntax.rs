//! Expands the short syntax that Compose 1 leaves in its output. Debian 12 has that version.

use ancor_compiler::diagnostic::Source;
use ancor_compiler::yaml::{self, Node};
use serde_json::{Map, Value, json};

/// Compose 1 writes YAML 1.1, in which `089` and `1e3` are text. So a value is a number only if it
/// is written exactly as JSON would write that number.
pub(super) fn parse(text: &str) -> Option<Value> {
    fn convert(node: &Node, text: &str) -> Value {
        let written = || text[node.span.start..node.span.end].trim();
        match &node.value {
            yaml::Value::Null => Value::Null,
            yaml::Value::Text(it) => it.as_str().into(),
            yaml::Value::Bool(it) if it.to_string() == written() => (*it).into(),
            yaml::Value::Number(it) if it.to_string() == written() => it.clone().into(),
            yaml::Value::List(items) => items.iter().map(|it| convert(it, text)).collect(),
            yaml::Value::Map(pairs) => {
                let key = |it| super::project::text(&convert(it, text));
                pairs.iter().map(|(name, it)| (key(name), convert(it, text))).collect()
            }
            _ => written().into(),
        }
    }
    Some(convert(&yaml::parse(&Source::new("config", text)).ok()?, text))
}

/// Splits a command as Compose does, for which `#` starts no comment.
fn split(line: &str) -> Option<Vec<String>> {
    let words = shlex::split(&line.replace('#', "\0"))?;
    Some(words.iter().map(|it| it.replace('\0', "#")).collect())
}

/// Returns the services that need no profile.
pub(super) fn expand(document: &mut Value, project: &str) -> Vec<String> {
    let (mut active, Some(document)) = (Vec::new(), document.as_object_mut()) else {
        return Vec::new();
    };
    document.insert("name".into(), project.into());
    let services = document.get_mut("services").and_then(Value::as_object_mut);
    for (name, service) in services.into_iter().flatten() {
        let Some(service) = service.as_object_mut() else { continue };
        active.extend((!service.contains_key("profiles")).then(|| name.clone()));
        if service.contains_key("build") {
            service.entry("image").or_insert(format!("{project}_{name}").into());
        }
        expand_service(service);
    }
    active
}

fn expand_service(service: &mut Map<String, Value>) {
    for (key, value) in service {
        match (key.as_str(), &mut *value) {
            ("command" | "entrypoint", Value::String(line)) => *value = json!(split(line)),
            ("healthcheck", Value::Object(check)) => {
                if let Some(line) = check.get_mut("test").filter(|it| it.is_string()) {
                    *line = json!(["CMD-SHELL", line]);
                }
            }
            ("depends_on", Value::Array(names)) => {
                *value = names.iter().filter_map(|it| Some((it.as_str()?, json!({})))).collect();
            }
            ("extra_hosts", Value::Object(hosts)) => {
                let pair = |(name, it): (&String, &Value)| {
                    format!("{name}={}", it.as_str().unwrap_or_default())
                };
                *value = hosts.iter().map(pair).collect();
            }
            ("ports", Value::Array(items)) => expand_items(items, port),
            ("volumes", Value::Array(items)) => expand_items(items, volume),
            ("volumes_from", Value::Array(items)) => {
                expand_items(items, |it| it.trim_start_matches("service:").into());
            }
            _ => {}
        }
    }
}

fn expand_items(items: &mut [Value], expand: impl Fn(&str) -> Value) {
    for item in items {
        if let Some(text) = item.as_str() {
            *item = expand(text);
        }
    }
}

/// `[[IP:]PUBLISHED:]TARGET[/PROTOCOL]`
fn port(text: &str) -> Value {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let mut parts = ports.rsplitn(3, ':');
    let (target, published, host_ip) = (parts.next(), parts.next(), parts.next());
    json!({ "target": target, "published": published, "host_ip": host_ip, "protocol": protocol })
}

/// `[SOURCE:]TARGET[:MODE]`
fn volume(text: &str) -> Value {
    let (source, target, mode) = match Vec::from_iter(text.splitn(3, ':'))[..] {
        [source, target, mode] => (Some(source), target, mode),
        [source, target] => (Some(source), target, ""),
        _ => (None, text, ""),
    };
    let kind = if source.is_some_and(|it| it.starts_with('/')) { "bind" } else { "volume" };
    let read_only = mode.split(',').any(|it| it == "ro");
    json!({ "type": kind, "source": source, "target": target, "read_only": read_only })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_output_of_compose_1_keeps_its_text_and_gets_the_long_syntax() {
        let output = "services:
  a:
    command: 'run --color #fff \"a b\"'
    environment: { A: 089123, B: 1e3, C: 0o17, D: 12e45678, E: y, F: null }
    ports: [127.0.0.1:80:81/udp]
    scale: 2
    volumes: ['/x:/y:ro']";
        let mut document = parse(output).unwrap();
        assert_eq!(expand(&mut document, "p"), ["a"]);
        let expected = json!({
            "command": ["run", "--color", "#fff", "a b"],
            "environment": { "A": "089123", "B": "1e3", "C": "0o17", "D": "12e45678", "E": "y", "F": null },
            "ports": [{ "host_ip": "127.0.0.1", "published": "80", "target": "81", "protocol": "udp" }],
            "scale": 2,
            "volumes": [{ "type": "bind", "source": "/x", "target": "/y", "read_only": true }],
        });
        assert_eq!(document["services"]["a"], expected);
    }
}
