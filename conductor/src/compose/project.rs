//! The resolved application. A service's keys are taken as they are used, so the rest can be listed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde_json::{Map, Value};

use super::error::ComposeError;
use super::image::ImageFacts;
use super::known::{self, Server};
use super::program::Resolved;
use super::{has_word, identifier, unique_name};
use crate::Result;

const MAX_ROLE_NAME: usize = 54;

pub(super) struct Project {
    pub name: String,
    pub folder: PathBuf,
    pub services: Vec<Service>,
    /// The top-level `volumes`, `secrets` and `configs`.
    pub declared: Value,
    pub notes: Vec<String>,
}

#[derive(Default)]
pub(super) struct Service {
    pub name: String,
    pub role: String,
    pub image: String,
    pub build: Value,
    /// `None` if the image could not be read.
    pub facts: Option<ImageFacts>,
    pub count: u64,
    pub environment: BTreeMap<String, String>,
    pub entrypoint: Option<Vec<String>>,
    pub command: Option<Vec<String>>,
    /// The health check's program and arguments. It is empty if the check is turned off.
    pub check: Option<Vec<String>>,
    pub networks: BTreeSet<String>,
    /// The host names that lead to the service, including its own name.
    pub host_names: BTreeSet<String>,
    /// The services that this one waits for, and whether each is required.
    pub depends_on: BTreeMap<String, bool>,
    /// Whether the service does some work and exits.
    pub is_one_shot: bool,
    keys: Map<String, Value>,
    notes: Vec<String>,
}

impl Project {
    pub fn read(Resolved { mut document, folder, active, warnings }: Resolved) -> Result<Self> {
        let (name, mut notes) = (identifier(&text(&document["name"])), warnings);
        let listed = document.as_object_mut().and_then(|it| it.remove("services"));
        let listed = listed.and_then(|it| it.as_object().cloned()).filter(|it| !it.is_empty());
        let listed = listed.ok_or(ComposeError::NoServices)?;
        let awaited = listed.values().flat_map(|it| entries(&it["depends_on"]));
        let awaited = awaited.filter(|it| it.1["condition"] == "service_completed_successfully");
        let awaited: BTreeSet<_> = awaited.map(|it| it.0.clone()).collect();
        let (mut taken, mut services) = (BTreeSet::new(), Vec::new());
        for (name, keys) in listed {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let plain = name.replace(|c| !is_plain(c), "-");
            let plain = if plain.starts_with(['-', '_']) { format!("x{plain}") } else { plain };
            let mut service = Service {
                role: unique_name(&plain, MAX_ROLE_NAME, &mut taken),
                keys: keys.as_object().cloned().unwrap_or_default(),
                is_one_shot: awaited.contains(&name),
                name,
                ..Service::default()
            };
            service.read_process(&text(&document["name"]));
            service.read_lifetime(active.contains(&service.name));
            service.read_network();
            services.push(service);
        }
        for (name, _) in entries(&document["networks"]).filter(|it| is_set(&it.1["external"])) {
            notes.push(format!("the network `{name}` is external. Containers outside this spec can reach only public channels"));
        }
        let used = ["name", "version", "networks", "volumes", "secrets", "configs"];
        let unused =
            entries(&document).filter(|it| !used.contains(&&**it.0) && !it.0.starts_with("x-"));
        notes.extend(unused.map(|it| format!("the top-level `{}` is not carried over", it.0)));
        Ok(Self { name, folder, services, declared: document, notes })
    }

    /// The content of one of the `secrets` or `configs`, if it is known and is text.
    pub fn declared_text(&self, kind: &str, name: &str) -> Option<String> {
        let declared = &self.declared[kind][name];
        match declared["file"].as_str() {
            Some(path) => std::fs::read_to_string(self.folder.join(path)).ok(),
            None => declared["content"].as_str().map(Into::into),
        }
    }

    pub fn position(&self, service: &str) -> Option<usize> {
        self.services.iter().position(|it| it.name == service)
    }
}

impl Service {
    pub fn get(&self, key: &str) -> &Value {
        self.keys.get(key).unwrap_or(&Value::Null)
    }

    /// Removes the value at a path like `deploy/replicas`, and returns it.
    pub fn take(&mut self, path: &str) -> Value {
        let (key, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        self.keys
            .get_mut(key)
            .and_then(|it| it.pointer_mut(rest))
            .map(Value::take)
            .unwrap_or_default()
    }

    pub fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        self.notes.extend((!self.notes.contains(&note)).then_some(note));
    }

    /// Returns the notes, and one more for the keys that nothing has taken.
    pub fn take_notes(&mut self) -> Vec<String> {
        let mut unused = Vec::new();
        for (key, value) in self.keys.iter().filter(|it| is_set(it.1) && !it.0.starts_with("x-")) {
            let inner =
                entries(value).filter(|it| is_set(it.1)).map(|it| format!("`{key}.{}`", it.0));
            match key.as_str() {
                "deploy" | "ulimits" => unused.extend(inner),
                _ => unused.push(format!("`{key}`")),
            }
        }
        self.notes.extend(
            (!unused.is_empty()).then(|| format!("not carried over: {}", unused.join(", "))),
        );
        std::mem::take(&mut self.notes)
    }

    /// The entry point, the command and the health check, each as one line.
    pub fn command_lines(&self) -> impl Iterator<Item = String> {
        [&self.entrypoint, &self.command, &self.check].into_iter().flatten().map(|it| it.join(" "))
    }

    pub fn has_own_command(&self) -> bool {
        self.command.is_some() || self.entrypoint.is_some()
    }

    /// The well-known server that the service runs.
    pub fn server(&self) -> Option<&'static Server> {
        let line = [&self.entrypoint, &self.command].into_iter().flatten().flatten();
        known::server(&self.image, &Vec::from_iter(line.cloned()).join(" "))
    }

    fn read_process(&mut self, project: &str) {
        self.build = self.take("build");
        self.image = self
            .take("image")
            .as_str()
            .map_or(format!("{project}-{}", self.name.to_lowercase()), Into::into);
        if !self.build.is_null() {
            self.note(format!(
                "ancor does not build images. `docker compose build` makes {}, which a `docker` \
                 site can run. Hosts and clouds need it in a registry",
                self.image
            ));
        }
        // A variable without a value is not set in the container.
        let environment = self.take("environment");
        let set = entries(&environment).filter(|it| !it.1.is_null());
        self.environment = set.map(|(name, it)| (name.clone(), text(it))).collect();
        self.take("env_file");
        [self.entrypoint, self.command] = ["entrypoint", "command"]
            .map(|key| self.take(key).as_array().map(|it| it.iter().map(text).collect()));
        let (is_off, test) =
            (self.take("healthcheck/disable") == true, self.take("healthcheck/test"));
        self.check = match &Vec::from_iter(items(&test).map(text))[..] {
            _ if is_off => Some(Vec::new()),
            [] => None,
            [kind, rest @ ..] if kind == "CMD" => Some(rest.into()),
            [kind, rest @ ..] if kind == "CMD-SHELL" => {
                Some(vec!["/bin/sh".into(), "-c".into(), rest.join(" ")])
            }
            _ => Some(Vec::new()),
        };
    }

    fn read_lifetime(&mut self, is_active: bool) {
        let counts = [self.take("deploy/replicas"), self.take("scale")];
        self.count = counts.iter().find_map(Value::as_u64).unwrap_or(1);
        let profiles = Vec::from_iter(items(&self.take("profiles")).map(text)).join(", ");
        if !is_active {
            self.count = 0;
            self.note(format!("its profile ({profiles}) is not active, so it has `min: 0`"));
        }
        let restart = text(&self.take("restart"));
        let may_exit =
            !["always", "unless-stopped"].contains(&&*restart) && !is_set(self.get("ports"));
        self.is_one_shot |= may_exit && has_word(&self.name, known::ONE_SHOT_WORDS);
        if restart == "no" && !self.is_one_shot {
            self.note("ancor restarts it when it exits. If it runs only once, move it to `jobs`");
        }
        let depends_on = self.take("depends_on");
        self.depends_on = entries(&depends_on)
            .map(|(name, it)| (name.clone(), it["required"] != false))
            .collect();
    }

    fn read_network(&mut self) {
        self.host_names.insert(self.name.clone());
        let container_name = self.take("container_name");
        self.host_names.extend(container_name.as_str().map(String::from));
        if let Some(name) = self.take("hostname").as_str() {
            self.host_names.insert(name.into());
            self.note(format!(
                "the name {name} leads to it, but the container's own host name is the instance's"
            ));
        }
        let networks = self.take("networks");
        for (name, settings) in entries(&networks) {
            self.networks.insert(name.clone());
            self.host_names.extend(items(&settings["aliases"]).map(text));
            for (key, _) in entries(settings).filter(|it| it.0 != "aliases") {
                self.note(format!("not carried over: `networks.{name}.{key}`"));
            }
        }
        match text(&self.take("network_mode")).as_str() {
            "none" => return,
            "" | "bridge" | "default" => {}
            mode => self.note(format!(
                "`network_mode: {mode}` is not carried over. The container has a network of its \
                 own, so it must use a role's name in place of `localhost`"
            )),
        }
        self.networks.extend(self.networks.is_empty().then(|| "default".into()));
    }
}

pub(super) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

/// Whether a value says more than an absent key would.
pub(super) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => entries.values().any(is_set),
        _ => true,
    }
}
