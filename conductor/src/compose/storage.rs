//! Carries over volumes, bind mounts, and Compose's `secrets` and `configs`.
//!
//! A bind mount names a path on one machine. Code and settings are copied beside the spec, so that any
//! host can get them. A folder that a container may keep data in becomes a volume.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ancor_compiler::bundle::{Bundle, File};
use serde_json::Value;

use super::project::{Project, Service, entries, is_set, items, text};
use super::secrets::{Data, Secrets, reference};
use super::yaml::Node;
use super::{identifier, pattern, unique_name};
use crate::source::folder::read_as;

/// Compose has no sizes. Only a cloud enforces one.
const SIZE: &str = "10GiB";
const MAX_VOLUME_KEY: usize = 32;
/// A volume starts with a copy of a folder that is no larger than this.
const MAX_SEED_BYTES: usize = 32 << 20;
/// A larger file is not searched for host names.
const MAX_SEARCHED_BYTES: usize = 256 << 10;

pattern!(
    OF_THE_MACHINE,
    r"^/((proc|sys|dev|run|boot|lib|usr/(bin|sbin|lib|share|src)|var/(run|log|lib/docker))(/|$)|(etc|tmp|home|usr|var)?/?$|etc/(localtime|timezone|passwd|group|hosts|machine-id)$)"
);
pattern!(
    FOR_DATA,
    r"(?i)^/var/(lib|log)/|^/config$|/[\w-]*(data|db|storage|uploads?|media|logs?|backups?|state)/?$"
);
pattern!(DATA_FILE, r"\.(db|sqlite3?|rdb|aof|dat|log)$");
pattern!(FOR_SETTINGS, r"^/(etc/|docker-entrypoint)");
pattern!(
    CODE_FILE,
    r"\.(py|js|jsx|tsx?|rb|php|go|java|cs|rs|sh|sql|conf|cfg|ya?ml|toml|ini|html|css|template)$"
);

/// What one service mounts.
#[derive(Default)]
pub(super) struct Storage {
    pub volumes: BTreeMap<String, Node>,
    pub mounts: BTreeMap<String, Node>,
    pub data: Data,
    /// The content of the mounted text files.
    pub texts: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Named(String),
    Path(PathBuf),
    /// A volume that only this service has, at this path.
    Anonymous(usize, String),
}

struct Use {
    service: usize,
    target: String,
    is_read_only: bool,
}

struct Carrier<'a> {
    project: &'a mut Project,
    secrets: &'a mut Secrets,
    storage: Vec<Storage>,
    files: Bundle,
    /// The name of each path's copy beside the spec.
    copies: BTreeMap<PathBuf, String>,
    volume_keys: BTreeSet<String>,
}

/// Returns each service's storage, and the files to put beside the spec.
pub(super) fn carry_over(project: &mut Project, secrets: &mut Secrets) -> (Vec<Storage>, Bundle) {
    let storage = project.services.iter().map(|_| Storage::default()).collect();
    let (files, copies, volume_keys) = Default::default();
    let mut carrier = Carrier { project, secrets, storage, files, copies, volume_keys };
    for (source, uses) in carrier.collect_uses() {
        match source {
            Source::Named(name) => carrier.add_named_volume(&name, &uses),
            Source::Path(path) => carrier.add_path(&path, &uses),
            Source::Anonymous(service, path) => {
                let name = format!(
                    "{} {}",
                    carrier.project.services[service].role,
                    file_name(Path::new(&path))
                );
                carrier.add_volume(&name, &uses, uses.len() > 1);
            }
        }
    }
    for service in 0..carrier.storage.len() {
        carrier.add_declared_files(service);
    }
    if !carrier.volume_keys.is_empty() {
        let note = "the volumes are new. ancor does not copy the data that Compose's volumes have";
        carrier.project.notes.push(note.into());
    }
    (carrier.storage, carrier.files)
}

impl Carrier<'_> {
    fn service(&mut self, nth: usize) -> &mut Service {
        &mut self.project.services[nth]
    }

    fn collect_uses(&mut self) -> BTreeMap<Source, Vec<Use>> {
        let mut all: Vec<(Source, Use)> = Vec::new();
        for (nth, service) in self.project.services.iter_mut().enumerate() {
            let mut targets = Vec::new();
            for mount in items(&service.take("volumes")) {
                let target = text(&mount["target"]).trim_end_matches('/').to_owned();
                targets.push(target.clone());
                let source = match (mount["type"].as_str(), mount["source"].as_str()) {
                    (Some("bind"), Some(path)) => Source::Path(self.project.folder.join(path)),
                    (Some("volume"), Some(name)) => Source::Named(name.into()),
                    (Some("volume"), None) => Source::Anonymous(nth, target.clone()),
                    (kind, _) => {
                        service.note(format!(
                            "the {} mount at {target} is not carried over",
                            kind.unwrap_or_default()
                        ));
                        continue;
                    }
                };
                if is_set(&mount["volume"]["subpath"]) {
                    service.note(format!(
                        "the entire volume is at {target}, because `subpath` is not carried over"
                    ));
                }
                all.push((
                    source,
                    Use { service: nth, target, is_read_only: mount["read_only"] == true },
                ));
            }
            // Compose keeps an image's own volumes when it creates a container again.
            let own =
                service.facts.iter().flat_map(|it| &it.volumes).filter(|_| !service.is_one_shot);
            for path in own.map(|it| it.trim_end_matches('/')) {
                let is_related = |it: &String| {
                    Path::new(path).starts_with(it) || Path::new(it).starts_with(path)
                };
                if !targets.iter().any(is_related) {
                    let it = Use { service: nth, target: path.into(), is_read_only: false };
                    all.push((Source::Anonymous(nth, path.into()), it));
                }
            }
        }
        for service in 0..self.storage.len() {
            for from in items(&self.service(service).take("volumes_from")).map(text) {
                let Some(owner) = from.split(':').next().and_then(|it| self.project.position(it))
                else {
                    self.service(service)
                        .note(format!("`volumes_from: {from}` is not carried over"));
                    continue;
                };
                let owned = all.iter().filter(|it| it.1.service == owner);
                let copy = |it: &Use| Use {
                    service,
                    target: it.target.clone(),
                    is_read_only: it.is_read_only || from.ends_with(":ro"),
                };
                all.extend(Vec::from_iter(owned.map(|(source, it)| (source.clone(), copy(it)))));
            }
        }
        let mut by_source: BTreeMap<_, Vec<_>> = BTreeMap::new();
        all.into_iter().for_each(|(source, it)| by_source.entry(source).or_default().push(it));
        by_source
    }

    /// In Compose, the replicas of a service have the same volume.
    fn is_shared(&self, uses: &[Use]) -> bool {
        uses.iter()
            .any(|it| it.service != uses[0].service || self.project.services[it.service].count > 1)
    }

    fn add_named_volume(&mut self, name: &str, uses: &[Use]) {
        let declared = &self.project.declared["volumes"][name];
        let is_custom = |(key, it): &(&String, &Value)| match key.as_str() {
            "name" => false,
            "driver" => *it != "local",
            _ => is_set(it),
        };
        let keys =
            Vec::from_iter(entries(declared).filter(is_custom).map(|it| format!("`{}`", it.0)))
                .join(", ");
        if !keys.is_empty() {
            self.project.notes.push(format!("not carried over for the volume `{name}`: {keys}"));
        }
        self.add_volume(name, uses, self.is_shared(uses));
    }

    fn add_volume(&mut self, name: &str, uses: &[Use], is_shared: bool) {
        let key = unique_name(&identifier(name), MAX_VOLUME_KEY, &mut self.volume_keys);
        for Use { service, target, is_read_only } in uses {
            if self.storage[*service].volumes.contains_key(&key) {
                self.service(*service).note(format!(
                    "the volume `{key}` is mounted only once, and not also at {target}"
                ));
                continue;
            } else if *is_read_only {
                self.service(*service).note(format!(
                    "it can write to the volume `{key}`, since ancor has no read-only volumes"
                ));
            }
            let shared = is_shared.then(|| Node::raw(true)).into();
            let volume = Node::inline([
                ("path", Node::text(target)),
                ("size", Node::raw(SIZE)),
                ("shared", shared),
            ]);
            self.storage[*service].volumes.insert(key.clone(), volume);
        }
    }

    fn add_path(&mut self, path: &Path, uses: &[Use]) {
        let shown = path
            .strip_prefix(&self.project.folder)
            .map_or(path.into(), |it| Path::new(".").join(it));
        let note_all = |this: &mut Self, text: &str| {
            for Use { service, target, .. } in uses {
                this.service(*service).note(format!("{}, at {target}, {text}", shown.display()));
            }
        };
        if !path.starts_with(&self.project.folder)
            && OF_THE_MACHINE.is_match(&path.to_string_lossy())
        {
            return note_all(self, "is not mounted, because a role gets no files of its host");
        }
        let read = read_as(path, "files");
        let written =
            Vec::from_iter(uses.iter().filter(|it| !it.is_read_only).map(|it| &it.target));
        let has_extension = |it: &Path| it.extension().is_some_and(|it| it != "d");
        let is_named_like_file = has_extension(path)
            || written.iter().any(|it| FOR_SETTINGS.is_match(it) && has_extension(Path::new(it)));
        let is_folder = path.is_dir() || !path.exists() && !is_named_like_file;
        let names = || read.iter().flat_map(Bundle::iter).map(|it| it.0);
        let is_data = |target: &&String| match FOR_SETTINGS.is_match(target) {
            _ if names().next().is_none() || names().any(|it| DATA_FILE.is_match(it)) => true,
            true => false,
            false => FOR_DATA.is_match(target) || !names().any(|it| CODE_FILE.is_match(it)),
        };
        if is_folder && written.iter().any(is_data) {
            self.add_volume(&file_name(path), uses, self.is_shared(uses));
            let size = |it: &Bundle| it.iter().map(|it| it.1.bytes.len()).sum::<usize>();
            // The files of a running database cannot be copied one by one.
            let is_database = uses.iter().any(|it| {
                self.project.services[it.service].server().is_some_and(|it| it.is_passive)
            });
            return match read
                .ok()
                .filter(|it| !is_database && !it.is_empty() && size(it) <= MAX_SEED_BYTES)
            {
                Some(files) => {
                    uses.iter().for_each(|it| self.add_copy(it.service, &it.target, path, &files));
                    note_all(self, "is now a volume, which starts with a copy of that folder");
                }
                None => note_all(self, "is now a volume, which starts empty"),
            };
        }
        match read {
            Ok(files) if files.is_empty() => note_all(self, "is not mounted, because it is empty"),
            Ok(files) => {
                uses.iter().for_each(|it| self.add_copy(it.service, &it.target, path, &files));
                if !written.is_empty() {
                    note_all(
                        self,
                        "is now a copy. What an instance writes there is lost when it is replaced",
                    );
                }
            }
            Err(_) if !path.exists() => {
                note_all(self, "is not mounted, because it does not exist. Add it to `mounts`")
            }
            Err(error) => note_all(self, &format!("is not mounted: {error}")),
        }
    }

    /// `files` has the file or the folder under the name `files`.
    fn add_copy(&mut self, service: usize, target: &str, path: &Path, files: &Bundle) {
        let (copies, relative) = (&self.copies, path.strip_prefix(&self.project.folder).ok());
        let wanted = relative.filter(|it| !it.as_os_str().is_empty() && !it.starts_with(".."));
        let wanted =
            format!("files/{}", wanted.map_or(file_name(path), |it| it.to_string_lossy().into()));
        let mut names =
            [wanted.clone()].into_iter().chain((2..).map(|it| format!("{wanted}-{it}")));
        let name = copies
            .get(path)
            .cloned()
            .or_else(|| names.find(|it| copies.values().all(|other| other != it)));
        let name = name.unwrap_or_default();
        for (inner, file) in files.iter() {
            self.files.insert(inner.replacen("files", &name, 1), file.clone());
            let Ok(text) = std::str::from_utf8(&file.bytes) else { continue };
            if self.secrets.occurs_in(text) {
                let copy = inner.replacen("files", &name, 1);
                self.files.insert(&copy, File { private: true, ..file.clone() });
                self.service(service).note(format!(
                    "{copy} contains a password, and ancor stores mounted files unencrypted"
                ));
            }
            self.storage[service]
                .texts
                .extend((text.len() <= MAX_SEARCHED_BYTES).then(|| text.into()));
        }
        self.storage[service].mounts.insert(target.into(), Node::text(&name));
        self.copies.insert(path.into(), name);
    }

    fn add_declared_files(&mut self, service: usize) {
        for (kind, folder) in [("secrets", "/run/secrets"), ("configs", "/")] {
            for it in items(&self.service(service).take(kind)) {
                let name = it["source"].as_str().map_or(text(it), Into::into);
                let target = Path::new(folder).join(it["target"].as_str().unwrap_or(&name));
                let mode = it["mode"]
                    .as_u64()
                    .or_else(|| u64::from_str_radix(it["mode"].as_str()?, 8).ok());
                if is_set(&it["uid"])
                    || is_set(&it["gid"])
                    || mode.is_some_and(|it| it & 0o004 == 0)
                {
                    self.service(service).note(format!(
                        "every user in the container can read `{name}`, which belongs to root"
                    ));
                }
                let is_program = mode.is_some_and(|it| it & 0o111 != 0);
                self.add_declared_file(service, kind, &name, &target.to_string_lossy(), is_program);
            }
        }
    }

    fn add_declared_file(
        &mut self,
        service: usize,
        kind: &str,
        name: &str,
        target: &str,
        is_program: bool,
    ) {
        let content = self.project.declared_text(kind, name);
        let path = self.project.declared[kind][name]["file"]
            .as_str()
            .map(|it| self.project.folder.join(it));
        let is_secret =
            kind == "secrets" && content.as_ref().is_none_or(|it| !it.trim().is_empty());
        let copy = match (path, &content) {
            (_, Some(_)) if is_secret => None,
            (Some(path), _) => read_as(&path, "files").ok().map(|files| (path, files)),
            // Only a copy has a mode.
            (None, Some(text)) if is_program => {
                let file = File { executable: true, ..File::new(text) };
                Some((Path::new(kind).join(name), Bundle::from_iter([("files", file)])))
            }
            (None, _) => None,
        };
        let content = match (copy, content) {
            (Some((path, files)), _) => {
                if is_secret {
                    self.service(service).note(format!("the secret `{name}` is not text, so it is a mounted file, which ancor stores unencrypted"));
                }
                return self.add_copy(service, target, &path, &files);
            }
            (None, Some(content)) if !is_secret => {
                let template = self.secrets.template(&content, &mut self.storage[service].data);
                self.storage[service].texts.push(content);
                Node::text(template)
            }
            (None, content) => {
                let parameter = self.secrets.add(name, content.as_deref());
                if content.is_none() {
                    self.service(service).note(format!("the content of `{name}` is not known here. Give the parameter `{parameter}` a value"));
                }
                reference(&parameter)
            }
        };
        self.storage[service].mounts.insert(target.into(), Node::inline([("content", content)]));
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().map_or("root".into(), |it| it.to_string_lossy().into())
}
