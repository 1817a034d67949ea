//! Reads a role's `implementations`, and the defaults files of classes and playbooks.

use std::collections::BTreeSet;

use super::{channel, image, label, service, volume};
use crate::diagnostic::{Diagnostic, Source};
use crate::emit::{self, RESERVED_KEYS};
use crate::puppet::is_class_name;
use crate::requirement::{Data, Hook, Implementation, Method, Needs, Settings};
use crate::yaml::{self, Entry, Fields, Reader};

/// The settings that are not hooks.
const SETTING_KEYS: &[&str] = &[
    "timeouts",
    "packages",
    "stateful",
    "data",
    "provides",
    "requires",
    "os",
    "needs",
    "secrets",
    "accepts_several_secrets",
    "replicated",
    "no_login",
    "no_tls",
    "pass_env",
    "env",
    "user",
    "limits",
];
const SCRIPT_KEYS: &[&str] = &["files", "configure", "run", "templates"];
const OTHER_KEYS: &[&str] = &[
    "profile",
    "playbook",
    "user_data",
    "image",
    "env_file",
    "puppet_environment",
    "name",
    "description",
];

/// The hooks that have both a command and a timeout.
const HOOKS: [Hook; 12] = [
    Hook::Configure,
    Hook::Reload,
    Hook::Ready,
    Hook::Drain,
    Hook::Terminate,
    Hook::Demote,
    Hook::Position,
    Hook::Promote,
    Hook::Metrics,
    Hook::BeforeRollout,
    Hook::Backup,
    Hook::Restore,
];

fn setting_keys() -> Vec<&'static str> {
    let hooks = HOOKS.into_iter().filter(|it| *it != Hook::Configure).map(Hook::key);
    hooks.chain(SETTING_KEYS.iter().copied()).collect()
}

pub(super) fn read_all<'a>(
    reader: &mut Reader<'a>,
    role: &Entry<'a>,
    fields: &Fields<'a>,
) -> Vec<Implementation> {
    let listed = fields.get("implementations").and_then(|it| reader.entries(it));
    match listed.filter(|listed| !listed.is_empty()) {
        Some(listed) => listed.iter().map(|entry| read(reader, role.key, entry)).collect(),
        None => vec![implied(role.key, &Entry { key: "default", ..*role })],
    }
}

/// An implementation with no body means the Puppet class `role::ROLE::NAME`.
fn implied(role: &str, entry: &Entry) -> Implementation {
    Implementation {
        slug: entry.key.into(),
        span: entry.key_span,
        method: Method::Puppet { class: format!("role::{role}::{}", entry.key) },
        settings: Settings::default(),
    }
}

fn read<'a>(reader: &mut Reader<'a>, role: &str, entry: &Entry<'a>) -> Implementation {
    let mut implementation = implied(role, entry);
    if entry.node.is_null() {
        return implementation;
    }
    if !entry.node.is_map() || entry.node.parameter().is_some() {
        read_profile(reader, entry, &mut implementation);
        return implementation;
    }
    let keys = [OTHER_KEYS, SCRIPT_KEYS, image::KEYS, &setting_keys()].concat();
    let fields = reader.fields(entry, "an implementation", &keys);
    label(reader, &fields);
    implementation.settings = own_settings(reader, &fields);
    implementation.settings.puppet_environment = read_puppet_environment(reader, &fields);

    if let Some(entry) = fields.get("image") {
        read_image(reader, entry, &fields, &mut implementation);
        return implementation;
    }
    for entry in image::KEYS.iter().filter_map(|key| fields.get(key)) {
        reader
            .error("mixed-implementation", entry.key_span, format!("`{}` needs `image`", entry.key))
            .with_help("name the image to run, or remove this key");
    }
    if let Some(entry) = fields.get("user_data") {
        read_user_data(reader, entry, &fields, &mut implementation);
        return implementation;
    }
    let script = SCRIPT_KEYS.iter().find_map(|key| fields.get(key));
    if let Some(playbook) = fields.get("playbook") {
        if let Some(forbidden) = fields.get("profile").or(script) {
            forbid(reader, forbidden, playbook, "the playbook");
        }
        let method = Method::Ansible { playbook: reader.code(playbook).unwrap_or_default().into() };
        return Implementation { span: playbook.span(), method, ..implementation };
    }
    match (fields.get("profile"), script) {
        (Some(profile), Some(script)) => {
            let message =
                format!("`{}` is for scripts, but this implementation uses Puppet", script.key);
            reader
                .error("mixed-implementation", script.key_span, message)
                .with_related(profile.key_span, "the Puppet class")
                .with_help("keep either `profile`, or `files`, `configure` and `run`");
        }
        (Some(profile), None) => read_profile(reader, profile, &mut implementation),
        (None, Some(_)) => {
            implementation.span = fields.get("files").map_or(entry.key_span, Entry::span);
            let files = fields.get("files").and_then(|it| reader.code(it));
            let templates = fields.get("templates").map(|it| read_templates(reader, it, &fields));
            implementation.method = Method::Script { files: files.map(String::from), templates };
        }
        (None, None) => {}
    }
    implementation
}

/// Reads the implementation of a job that has an image of its own.
pub(super) fn read_for_job<'a>(
    reader: &mut Reader<'a>,
    job: &Entry<'a>,
    image: &Entry<'a>,
    fields: &Fields<'a>,
) -> Implementation {
    let mut implementation = implied(job.key, &Entry { key: "default", ..*job });
    implementation.settings = own_settings(reader, fields);
    read_image(reader, image, fields, &mut implementation);
    if let Method::Image(container) = &mut implementation.method {
        container.is_for_job = true;
    }
    implementation
}

/// Reads the settings that a spec can have. A file of defaults has no `env_file`.
fn own_settings<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> Settings {
    let env_file = fields.get("env_file").and_then(|it| Some((reader.code(it)?.into(), it.span())));
    Settings { env_file, ..settings(reader, fields) }
}

fn read_puppet_environment<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> Option<String> {
    let entry = fields.get("puppet_environment")?;
    let mut others = ["playbook", "user_data", "image"].iter().chain(SCRIPT_KEYS);
    if let Some(method) = others.find_map(|key| fields.get(key)) {
        forbid(reader, entry, method, "this implementation does not use Puppet");
    }
    let name = reader.code(entry)?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        reader
            .error("bad-name", entry.span(), format!("`{name}` cannot be a Puppet environment"))
            .with_help("use letters, digits and `_`. r10k writes a branch's `-` as `_`");
    }
    Some(name.into())
}

fn read_templates<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    fields: &Fields<'a>,
) -> BTreeSet<String> {
    reader.required(entry, fields, "files", "app");
    let items = code_items(reader, entry);
    let paths = items.iter().filter_map(|item| reader.code(item));
    paths.map(|it| it.trim_start_matches("./").trim_end_matches('/').into()).collect()
}

fn read_image<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    fields: &Fields<'a>,
    into: &mut Implementation,
) {
    let others = ["profile", "playbook", "user_data", "packages", "pass_env"];
    for forbidden in others.iter().chain(SCRIPT_KEYS).filter_map(|key| fields.get(key)) {
        forbid(reader, forbidden, entry, "the image has the service and its files");
    }
    let (container, values) = image::read(reader, entry, fields);
    let env = &mut into.settings.service.env;
    *env = values.over(std::mem::take(env));
    (into.span, into.method) = (entry.span(), Method::Image(container.into()));
}

fn read_user_data<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    fields: &Fields<'a>,
    into: &mut Implementation,
) {
    let needing_login = [
        "profile",
        "playbook",
        "files",
        "templates",
        "run",
        "timeouts",
        "packages",
        "pass_env",
        "env",
        "env_file",
        "user",
        "limits",
    ];
    let keys = needing_login.into_iter().chain(HOOKS.map(Hook::key));
    for forbidden in keys.filter_map(|key| fields.get(key)) {
        forbid(reader, forbidden, entry, "the cloud applies this at boot, and ancor never logs in");
    }
    let template = reader.code(entry).unwrap_or_default();
    if let Err(error) = emit::check_template("user_data", template) {
        reader
            .error("bad-template", entry.span(), error.to_string())
            .with_help("it is a handlebars template; write `\\{{` for a literal `{{`");
    }
    into.span = entry.key_span;
    into.method = Method::UserData { template: template.into() };
}

fn read_needs<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Needs {
    let fields = reader.fields(entry, "`needs`", &["cpu", "memory", "disk"]);
    read_resources(reader, &fields)
}

/// Reads the keys `cpu`, `memory` and `disk`.
pub fn read_resources<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> Needs {
    let [memory, disk] =
        ["memory", "disk"].map(|key| volume::read_size(reader, fields.get(key)?, "bad-size"));
    Needs {
        cpu: fields.get("cpu").and_then(|it| reader.integer(it, "bad-count", 1..=4096)),
        memory,
        disk,
    }
}

/// Reports a key that cannot be used together with `method`, the key that sets the method.
fn forbid(reader: &mut Reader, forbidden: &Entry, method: &Entry, label: &str) {
    let message =
        format!("an implementation with `{}` cannot have `{}`", method.key, forbidden.key);
    reader
        .error("mixed-implementation", forbidden.key_span, message)
        .with_related(method.key_span, label)
        .with_help("remove one of the two keys");
}

fn read_profile<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>, into: &mut Implementation) {
    let Some(class) = reader.code(entry) else { return };
    let class = class.strip_prefix("::").unwrap_or(class);
    if !is_class_name(class) {
        reader
            .error("bad-name", entry.span(), format!("`{class}` cannot be a Puppet class"))
            .with_help("write it like `role::app::default`; a command goes under `run`");
    }
    into.span = entry.span();
    into.method = Method::Puppet { class: class.into() };
}

fn settings<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> Settings {
    let mut settings = Settings { data: data(reader, fields), ..Settings::default() };
    settings.stateful = fields.get("stateful").and_then(|it| reader.boolean(it));
    settings.os = fields.get("os").and_then(|it| reader.code(it)).map(String::from);
    settings.needs = fields.get("needs").map(|it| read_needs(reader, it)).unwrap_or_default();
    for hook in HOOKS.into_iter().chain([Hook::Run]) {
        let Some(entry) = fields.get(hook.key()) else { continue };
        let has_image = fields.get("image").is_some();
        if hook == Hook::Ready && has_image && image::is_container_check(reader, entry) {
            continue;
        }
        if hook == Hook::Ready && entry.node.is_map() && entry.node.parameter().is_none() {
            settings.http_check = service::read_http_check(reader, entry);
            continue;
        }
        let Some(command) = reader.code(entry) else { continue };
        if command.trim().is_empty() {
            reader
                .error("empty-hook", entry.span(), format!("`{}` is empty", entry.key))
                .with_help("give it a command (`true` does nothing), or leave the key out");
        }
        settings.hooks.insert(hook, command.into());
    }
    if let Some(timeouts) = fields.get("timeouts") {
        let hooks = || HOOKS.into_iter().chain([Hook::Stop]);
        let timeouts =
            reader.fields(timeouts, "`timeouts`", &Vec::from_iter(hooks().map(Hook::key)));
        let timed = |hook: Hook| Some((hook, reader.duration(timeouts.get(hook.key())?, false)?));
        settings.timeouts = hooks().filter_map(timed).collect();
    }
    for item in fields.get("packages").map(|it| reader.items(it)).unwrap_or_default() {
        let Some(package) = reader.text(&item) else { continue };
        if !is_package_name(package) {
            reader
                .error("bad-name", item.span(), format!("`{package}` cannot be a Debian package"))
                .with_help("list one package per item, in lower-case letters, digits and `+-.`");
        }
        settings.packages.insert(package.into());
    }
    settings.provides = fields.get("provides").map(|it| words(reader, it)).unwrap_or_default();
    for entry in fields.get("requires").and_then(|it| reader.entries(it)).unwrap_or_default() {
        settings.requires.insert(entry.key.into(), (words(reader, &entry), entry.key_span));
    }
    for entry in fields.get("secrets").and_then(|it| reader.entries(it)).unwrap_or_default() {
        settings.secrets.insert(entry.key.into(), channel::secrets(reader, &entry));
    }
    settings.accepts_several_secrets =
        fields.get("accepts_several_secrets").and_then(|it| reader.boolean(it));
    settings.replicated = fields.get("replicated").and_then(|it| reader.boolean(it));
    settings.no_login = fields.get("no_login").map(|it| words(reader, it)).unwrap_or_default();
    settings.no_tls = fields.get("no_tls").map(|it| words(reader, it)).unwrap_or_default();
    settings.pass_env = fields.get("pass_env").map(|it| variables(reader, it)).unwrap_or_default();
    settings.service = service::read(reader, fields);
    settings
}

/// Reads the variable names in `pass_env`. A name must not come from a parameter, because whoever
/// sets the parameter could then read any of the operator's environment variables.
fn variables<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for item in &code_items(reader, entry) {
        let Some(name) = reader.code(item) else { continue };
        if !service::is_variable_name(name) {
            reader
                .error("bad-name", item.span(), "this is not the name of a variable".into())
                .with_help("list whole names with no `$` and no value, like `[HTTP_PROXY]`");
        } else if name.starts_with("ANCOR_") {
            reader
                .error("reserved-name", item.span(), format!("`pass_env` cannot have `{name}`"))
                .with_help("ancor's own variables can hold its token or its key; use another name");
        }
        names.insert(name.into());
    }
    names
}

/// Like `Reader::items`, but does not expand a list parameter, so that `Reader::code` rejects it.
fn code_items<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Vec<Entry<'a>> {
    if entry.node.parameter().is_some() { vec![entry.clone()] } else { reader.items(entry) }
}

fn words<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> BTreeSet<String> {
    reader.items(entry).iter().filter_map(|item| reader.text(item)).map(String::from).collect()
}

fn is_package_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.starts_with(is_plain) && name.chars().all(|c| is_plain(c) || "+-.".contains(c))
}

/// Reads the `data` of a role or an implementation. Here `x-` keys are ordinary data.
pub(super) fn data<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> Data {
    let mut data = Data::new();
    for entry in fields.get("data").and_then(|it| reader.all_entries(it)).unwrap_or_default() {
        if RESERVED_KEYS.contains(&entry.key) {
            let message = format!("`data` cannot set `{}`", entry.key);
            reader
                .error("reserved-name", entry.key_span, message)
                .with_help("ancor sets that key in every instance's data; choose another name");
        }
        data.insert(entry.key.into(), reader.json(&entry));
    }
    data
}

/// Reads the defaults file of a class or a playbook. Also returns the class named under `like`.
pub(crate) fn defaults(
    name: &str,
    bytes: &[u8],
) -> Result<(Settings, Option<String>), Vec<Diagnostic>> {
    let source: Source = yaml::decode(name, bytes).map_err(|error| vec![*error])?;
    let document = yaml::parse(&source).map_err(|error| vec![*error])?;
    let mut reader = Reader::new(&source);
    let root = Reader::root("defaults", &document);
    let fields =
        reader.fields(&root, "a file of defaults", &[setting_keys(), vec!["like", "run"]].concat());
    let settings = (settings(&mut reader, &fields), reader.string(&fields, "like"));
    if reader.has_errors() { Err(reader.finish()) } else { Ok(settings) }
}
