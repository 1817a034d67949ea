//! Writes the files from which `main.sh` learns how to create an instance's container.

use std::collections::BTreeMap;

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::emit::TLS_FILES;
use ancor_compiler::name::Digest;
use ancor_compiler::requirement::{Container, ContainerCheck, Needs, Service, Variable};
use ancor_compiler::resolve::MOUNTED;
use ancor_compiler::secret;
use ancor_compiler::target::Placement;
use ancor_sites::engine::kept_tag;
use ancor_sites::isolation::interface_of;
use ancor_sites::transport::quoted;

/// An engine's file of variables holds one on each line, and its reader limits a line's length.
const MAX_LINE_BYTES: usize = 60 << 10;
/// These variables would act on the engine's own client, if it had them. `_` ends a prefix.
const OF_THE_CLIENT: &str = "LD_ GLIBC_ DOCKER_ CONTAINER_ CONTAINERS_ PODMAN_ XDG_ REGISTRY_AUTH_FILE \
    GCONV_PATH GODEBUG PATH HOME TMPDIR";

pub(crate) struct Settings<'a> {
    pub placement: &'a Placement,
    pub build: &'a Build,
    pub container: &'a Container,
    pub service: &'a Service,
    pub has_certificate: bool,
    /// The service's rendered variables, including its arguments and the content of its files.
    pub values: &'a BTreeMap<String, String>,
}

impl Settings<'_> {
    pub fn files(&self) -> Bundle {
        let (short, long): (Vec<_>, Vec<_>) =
            self.variables().into_iter().partition(|(name, it)| fits_on_a_line(name, it));
        let variables: String = short.iter().map(|(name, it)| format!("{name}={it}\n")).collect();
        let script = self.assignments() + &self.options(&long) + &self.mounts() + &self.commands();
        // The agent restarts the service if `env` has changed. A hook reads that file as root, so it
        // has none of the image's variables.
        let contents = self.contents().map(|it| it.2);
        let digest = Digest::of_parts([&script, &variables].into_iter().chain(contents));
        let private = |text: String| File { private: true, ..File::new(text) };
        let files = [
            ("container-settings", script),
            ("container-env", variables),
            ("env", format!("# {digest}\n")),
        ];
        let mut files: Bundle =
            files.into_iter().map(|(name, text)| (name, private(text))).collect();
        files.overlay(self.contents().map(|(name, _, text)| (name, File::new(text))).collect());
        files
    }

    /// Returns a variable that may hold a secret, and that only a command line could pass.
    pub fn exposed_variable(&self) -> Option<String> {
        let is_plain = |name: &str| match self.service.env.variables().get(name) {
            Some(Variable::Template(text)) => !text.contains("{{"),
            Some(Variable::Literal(value)) => secret::references(value).is_empty(),
            None => true,
        };
        let long = self.variables().into_iter().filter(|(name, it)| !fits_on_a_line(name, it));
        long.map(|it| it.0).find(|name| !can_be_exported(name) && !is_plain(name))
    }

    fn variables(&self) -> BTreeMap<String, String> {
        let Placement { name, role, index, address, .. } = self.placement;
        let own = [
            ("ANCOR_INSTANCE".into(), name.clone()),
            ("ANCOR_ROLE".into(), role.to_string()),
            ("ANCOR_INDEX".into(), index.to_string()),
            ("ANCOR_IP".into(), address.to_string()),
            ("ANCOR_DATA".into(), "/ancor/data.json".into()),
        ];
        let ports = self.placement.listening_ports();
        let ports = ports.map(|(channel, it)| (channel.port_variable(), it.first().to_string()));
        let volumes = self.build.volumes.iter();
        let volumes = volumes
            .map(|(key, it)| (format!("ANCOR_VOLUME_{}", key.to_ascii_uppercase()), it.clone()));
        let given = self.values.clone().into_iter().filter(|it| !it.0.contains(['/', '[']));
        let tls = self.placement.tls_folder.iter().filter(|_| self.has_certificate);
        let tls = tls
            .flat_map(|it| TLS_FILES.map(|(_, name, file)| (name.into(), format!("{it}/{file}"))));
        given.chain(own).chain(ports).chain(volumes).chain(tls).collect()
    }

    /// For each mount with `content`, its file in the root folder, its path and its text.
    fn contents(&self) -> impl Iterator<Item = (String, &String, &String)> {
        let files = self.values.iter().filter(|it| it.0.starts_with('/')).enumerate();
        files.map(|(nth, (path, text))| (format!("contents/{nth}"), path, text))
    }

    fn assignments(&self) -> String {
        let (placement, limits) = (self.placement, self.service.limits);
        let ports = placement.listening_ports();
        let ports =
            ports.map(|(name, it)| format!("{}:{}:{it}", it.protocol(), placement.ports[name]));
        let completes = self.container.ready == Some(ContainerCheck::Completes);
        let settings = [
            ("instance", placement.name.clone()),
            ("address", placement.address.to_string()),
            ("interface", interface_of(placement)),
            ("ports", Vec::from_iter(ports).join(" ")),
            ("kept_tag", kept_tag(self.container)),
            ("pinned_name", self.container.pinned_name()),
            ("memory", limits.memory.map(|it| it.0.to_string()).unwrap_or_default()),
            (
                "cpus",
                limits
                    .cpu_percent
                    .map(|it| (f64::from(it) / 100.0).to_string())
                    .unwrap_or_default(),
            ),
            ("completes", if completes { "1" } else { "" }.into()),
        ];
        settings.map(|(name, value)| format!("{name}={}\n", quoted(&value))).concat()
    }

    /// The `long` variables do not fit in the file of variables. Where that is safe they reach the
    /// engine through its environment, because other users can read a command line.
    fn options(&self, long: &[(String, String)]) -> String {
        // An engine's 64 MB of shared memory are too few for PostgreSQL, and unused memory is free.
        let shared_memory = self.build.needs.or(Needs::FALLBACK).memory;
        let given = [
            shared_memory.map(|it| format!("--shm-size={}", it.0)),
            self.service.user.as_ref().map(|it| format!("--user={it}")),
            self.service.limits.files.map(|it| format!("--ulimit=nofile={it}:{it}")),
            self.container.working_dir.as_ref().map(|it| format!("--workdir={it}")),
            self.container.stop_signal.as_ref().map(|it| format!("--stop-signal={it}")),
        ];
        let (mut options, mut exports) =
            (Vec::from_iter(given.into_iter().flatten()), String::new());
        for (name, value) in long {
            if !can_be_exported(name) {
                options.push(format!("--env={name}={value}"));
            } else {
                options.push(format!("--env={name}"));
                exports += &format!("export {name}={}\n", quoted(value));
            }
        }
        format!(
            "add_options() {{\nprintf '%s\\0' {}\n}}\nexport_long_variables() {{\n{exports}:\n}}\n",
            words(&options)
        )
    }

    /// A mount at the path of a volume is that volume's first content.
    fn mounts(&self) -> String {
        let mounts = self.container.mounts.keys().enumerate();
        let mut sources: BTreeMap<_, _> =
            mounts.map(|(nth, path)| (path, format!("\"$root\"/mounts/{nth}/{MOUNTED}"))).collect();
        let mut lines = Vec::new();
        for (key, path) in &self.build.volumes {
            let (folder, source) = (&self.placement.volumes[key].path, sources.remove(path));
            lines.push(format!(
                "volume {} {} {}",
                quoted(folder),
                quoted(path),
                source.unwrap_or_default()
            ));
        }
        sources.extend(self.contents().map(|(name, path, _)| (path, format!("\"$root\"/{name}"))));
        lines.extend(
            sources.iter().map(|(path, source)| format!("mount {source} {}", quoted(path))),
        );
        lines.push(":".into());
        format!("add_mounts() {{\n{}\n}}\n", lines.join(" &&\n"))
    }

    fn commands(&self) -> String {
        let mut lists: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (key, list) in self.container.argument_lists() {
            let rendered = list.iter().enumerate().map(|(position, text)| {
                self.values.get(&Container::variable_for(key, position)).unwrap_or(text).clone()
            });
            lists.insert(key, rendered.collect());
        }
        // The engines take only the entry point's first word as an option.
        let mut arguments = lists.get("entrypoint").cloned().unwrap_or_default();
        let program = lists.contains_key("entrypoint").then(|| {
            let program = if arguments.is_empty() { String::new() } else { arguments.remove(0) };
            quoted(&format!("--entrypoint={program}"))
        });
        arguments.extend(lists.remove("command").unwrap_or_default());
        format!(
            "create_with_command() {{\nwith_options create {} \"$image\" {} \"$@\"\n}}\n\
             run_ready_program() {{\nrun_inside {}\n}}\n",
            program.unwrap_or_default(),
            words(&arguments),
            words(&lists.remove("ready").unwrap_or_default()),
        )
    }
}

fn fits_on_a_line(name: &str, value: &str) -> bool {
    name.len() + value.len() < MAX_LINE_BYTES && !value.contains(['\n', '\r'])
}

fn can_be_exported(name: &str) -> bool {
    let is_named = |it: &str| name == it || it.ends_with('_') && name.starts_with(it);
    !name.contains(['.', '-']) && !OF_THE_CLIENT.split(' ').any(is_named)
}

fn words(list: &[String]) -> String {
    Vec::from_iter(list.iter().map(|it| quoted(it))).join(" ")
}
