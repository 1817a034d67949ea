//! An `image` implementation: the image that an instance runs, and how its container is started.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::name::ChannelName;

/// A change to any of these settings replaces the role's instances.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Container {
    /// The image's reference. In a spec it is a template, which resolving renders.
    pub image: String,
    /// The exact image. The conductor sets this when it plans, because that needs a registry.
    pub pin: Option<Pin>,
    pub entrypoint: Option<Vec<String>>,
    pub command: Option<Vec<String>>,
    pub ready: Option<ContainerCheck>,
    /// For each path in the container, the file or folder beside the spec that appears there.
    pub mounts: BTreeMap<String, String>,
    /// More host names. Each stands for an imported role, the role itself, or an IPv4 address.
    pub extra_hosts: BTreeMap<String, String>,
    pub working_dir: Option<String>,
    pub stop_signal: Option<String>,
    /// Whether the container runs only for each run of a job. The instance then has no service.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_job: bool,
}

/// Identifies an image by its content.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pin {
    /// The digest of the image's manifest in its registry.
    Digest(String),
    /// The id of an image that only the engine of a `docker` site has.
    Local(String),
}

/// The forms of `ready` that only an image has. None of them needs a shell in the image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ContainerCheck {
    /// A program and its arguments, which run in the container.
    Program(Vec<String>),
    /// The container listens on any of these channels. If there is none, it only has to run.
    Listens(BTreeSet<ChannelName>),
    /// The container has exited with status 0.
    Completes,
}

/// The parts of `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageReference {
    pub registry: String,
    pub repository: String,
    pub tag: String,
    pub digest: Option<String>,
}

impl Container {
    /// The name of the variable that holds an argument which is a template. As a variable, it is
    /// rendered with the instance's data, and a new value restarts the instance.
    pub fn variable_for(key: &str, position: usize) -> String {
        format!("{key}[{position}]")
    }

    /// Each list of arguments, with its key in the spec.
    pub fn argument_lists(&self) -> impl Iterator<Item = (&'static str, &[String])> {
        let ready = match &self.ready {
            Some(ContainerCheck::Program(arguments)) => Some(arguments),
            _ => None,
        };
        let lists = [
            ("entrypoint", self.entrypoint.as_ref()),
            ("command", self.command.as_ref()),
            ("ready", ready),
        ];
        lists.into_iter().filter_map(|(key, list)| Some((key, list?.as_slice())))
    }

    /// The name under which an engine pulls and runs exactly the pinned image.
    pub fn pinned_name(&self) -> String {
        match (&self.pin, ImageReference::parse(&self.image)) {
            (Some(Pin::Digest(digest)), Some(it)) => format!("{}@{digest}", it.name()),
            (Some(pin), _) => pin.text().into(),
            (None, _) => self.image.clone(),
        }
    }
}

impl Pin {
    pub fn text(&self) -> &str {
        let (Pin::Digest(text) | Pin::Local(text)) = self;
        text
    }

    /// The first twelve digits, as engines show them.
    pub fn short(&self) -> &str {
        let digits = self.text().trim_start_matches("sha256:");
        digits.get(..12).unwrap_or(digits)
    }
}

impl ImageReference {
    pub const DOCKER_HUB: &str = "docker.io";

    /// Completes a short name as Docker does, so `redis` is `docker.io/library/redis:latest`.
    pub fn parse(text: &str) -> Option<Self> {
        let (name, digest) = text.split_once('@').map_or((text, None), |it| (it.0, Some(it.1)));
        let is_host = |it: &(&str, &str)| it.0.contains(['.', ':']) || it.0 == "localhost";
        let (registry, rest) = match name.split_once('/').filter(is_host) {
            Some(("index.docker.io", rest)) => (Self::DOCKER_HUB, rest),
            found => found.unwrap_or((Self::DOCKER_HUB, name)),
        };
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_word = |word: &str, others: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        let is_valid = is_word(registry, ".-:")
            && repository.split('/').all(|it| is_word(it, "._-"))
            && !repository.contains(|c: char| c.is_ascii_uppercase())
            && is_word(tag, "._-")
            && tag.len() <= 128
            && digest.is_none_or(Self::is_digest);
        let is_official = registry == Self::DOCKER_HUB && !repository.contains('/');
        is_valid.then(|| Self {
            registry: registry.into(),
            repository: format!("{}{repository}", if is_official { "library/" } else { "" }),
            tag: tag.into(),
            digest: digest.map(Into::into),
        })
    }

    pub fn is_digest(text: &str) -> bool {
        let is_hex = |it: &str| it.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
        text.strip_prefix("sha256:").is_some_and(|it| it.len() == 64 && is_hex(it))
    }

    /// The registry and the repository.
    pub fn name(&self) -> String {
        format!("{}/{}", self.registry, self.repository)
    }
}
