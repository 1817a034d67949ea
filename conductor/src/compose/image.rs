//! Learns the ports, volumes and health check of each service's image.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Stdio;

use ancor_sites::registry;
use futures_util::future::join_all;
use serde_json::Value;
use tokio::process::Command;

use super::project::{Project, Service, entries, text};

#[derive(Clone, Default)]
pub(super) struct ImageFacts {
    /// Each is like `80/tcp`.
    pub ports: Vec<String>,
    pub volumes: Vec<String>,
    pub has_check: bool,
}

pub(super) async fn inspect_all(project: &mut Project, is_offline: bool) {
    let images: BTreeSet<_> = project.services.iter().map(|it| it.image.clone()).collect();
    let is_built =
        |image: &str| project.services.iter().any(|it| it.image == image && !it.build.is_null());
    // A short name of an image that is built here belongs to someone else in a public registry.
    let lookups =
        images.iter().map(|it| inspect(it, is_offline || is_built(it) && !it.contains('/')));
    for (image, facts) in images.iter().zip(join_all(Vec::from_iter(lookups)).await) {
        for service in project.services.iter_mut().filter(|it| it.image == *image) {
            service.facts = facts.clone().or_else(|| read_dockerfile(service));
        }
    }
    let unknown = project.services.iter().filter(|it| it.facts.is_none());
    let unknown =
        Vec::from_iter(BTreeSet::from_iter(unknown.map(|it| it.image.as_str()))).join(", ");
    if !unknown.is_empty() {
        project.notes.push(format!(
            "these images could not be read, so their own ports and volumes are unknown: {unknown}. \
             For a tighter spec, pull or build them and import again"
        ));
    }
}

async fn inspect(image: &str, is_local: bool) -> Option<ImageFacts> {
    let mut docker = Command::new("docker");
    docker
        .args(["image", "inspect", "--format", "{{json .Config}}", "--", image])
        .stdin(Stdio::null());
    let found = docker.output().await.ok().filter(|it| it.status.success());
    let config: Value = match found {
        Some(output) => serde_json::from_slice(&output.stdout).ok()?,
        None if is_local => return None,
        None => registry::config_of(image).await.ok()?,
    };
    let keys = |key: &str| entries(&config[key]).map(|it| it.0.clone()).collect();
    let has_check = config["Healthcheck"]["Test"][0].as_str().is_some_and(|it| it != "NONE");
    Some(ImageFacts { ports: keys("ExposedPorts"), volumes: keys("Volumes"), has_check })
}

/// A Dockerfile without `EXPOSE` says nothing, because its base image may have ports.
fn read_dockerfile(service: &Service) -> Option<ImageFacts> {
    let context = service.build["context"].as_str()?;
    let path =
        Path::new(context).join(service.build["dockerfile"].as_str().unwrap_or("Dockerfile"));
    let dockerfile =
        std::fs::read_to_string(path).unwrap_or(text(&service.build["dockerfile_inline"]));
    let arguments_of = |instruction: &str| -> Vec<String> {
        let lines = dockerfile.lines().filter_map(|it| it.trim().split_once(char::is_whitespace));
        let rests = lines.filter(|it| it.0.eq_ignore_ascii_case(instruction)).map(|it| it.1);
        let all = rests.flat_map(|it| it.split([' ', '\t', ',', '[', ']', '"']));
        all.filter(|it| !it.is_empty() && !it.contains(['$', '\\'])).map(String::from).collect()
    };
    let facts = ImageFacts {
        ports: arguments_of("EXPOSE"),
        volumes: arguments_of("VOLUME"),
        has_check: false,
    };
    (!facts.ports.is_empty()).then_some(facts)
}
