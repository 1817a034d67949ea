//! Reads an implementation that has an `image`.

use std::collections::BTreeMap;

use super::service;
use crate::emit;
use crate::requirement::{Container, ContainerCheck, Env, Variable};
use crate::yaml::{Entry, Fields, Reader};

/// The keys that only an implementation with `image` has.
pub(super) const KEYS: &[&str] =
    &["command", "entrypoint", "mounts", "extra_hosts", "working_dir", "stop_signal"];

/// Also returns the values that are rendered like variables: arguments and mounted files.
pub(super) fn read<'a>(
    reader: &mut Reader<'a>,
    image: &Entry<'a>,
    fields: &Fields<'a>,
) -> (Container, Env) {
    let mut values = Vec::new();
    let container = Container {
        image: template(reader, image).unwrap_or_default(),
        pin: None,
        entrypoint: fields.get("entrypoint").map(|it| arguments(reader, it)),
        command: fields.get("command").map(|it| arguments(reader, it)),
        ready: fields.get("ready").and_then(|it| read_check(reader, it)),
        mounts: fields.get("mounts").map(|it| mounts(reader, it, &mut values)).unwrap_or_default(),
        extra_hosts: fields.get("extra_hosts").map(|it| hosts(reader, it)).unwrap_or_default(),
        working_dir: fields.get("working_dir").and_then(|it| {
            let text = reader.code(it)?;
            check_path(reader, it, text, true).then(|| text.into())
        }),
        stop_signal: fields.get("stop_signal").and_then(|it| {
            let is_signal = |it: &str| {
                !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric() || c == '+')
            };
            let help = "name a signal, like `SIGQUIT`";
            reader.parsed(it, "bad-name", help, |it| is_signal(it).then(|| it.into()))
        }),
        is_for_job: false,
    };
    for (key, list) in container.argument_lists() {
        let templates = list.iter().enumerate().filter(|it| it.1.contains("{{"));
        values.extend(templates.map(|(position, text)| {
            (Container::variable_for(key, position), Variable::Template(text.clone()))
        }));
    }
    (container, values.into_iter().collect())
}

/// Whether `ready` has one of the forms of [`ContainerCheck`].
pub(super) fn is_container_check<'a>(reader: &mut Reader<'a>, ready: &Entry<'a>) -> bool {
    let entries = ready.node.is_map().then(|| reader.entries(ready)).flatten().unwrap_or_default();
    ready.node.is_list() || entries.iter().any(|it| matches!(it.key, "listens" | "completes"))
}

fn read_check<'a>(reader: &mut Reader<'a>, ready: &Entry<'a>) -> Option<ContainerCheck> {
    if !is_container_check(reader, ready) {
        return None;
    }
    if ready.node.is_list() {
        let program = arguments(reader, ready);
        if program.is_empty() {
            reader
                .error("empty-hook", ready.span(), "`ready` is empty".into())
                .with_help("list a program and its arguments, or leave the key out");
        }
        return Some(ContainerCheck::Program(program));
    }
    let fields = reader.fields(ready, "`ready`", &["listens", "completes"]);
    match (fields.get("listens"), fields.get("completes")) {
        (Some(listens), None) => {
            let items = reader.items(listens);
            let channels = items.iter().filter_map(|it| reader.code(it)).map(Into::into);
            Some(ContainerCheck::Listens(channels.collect()))
        }
        (None, Some(completes)) => reader.boolean(completes)?.then_some(ContainerCheck::Completes),
        _ => {
            let message = "`ready` needs exactly one of `listens` and `completes`";
            reader
                .error("mixed-implementation", ready.key_span, message.into())
                .with_help("write `{ listens: [CHANNEL] }` or `{ completes: true }`");
            None
        }
    }
}

fn template<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<String> {
    let text = reader.code(entry)?;
    if let Err(error) = emit::check_template(entry.key, text) {
        reader
            .error("bad-template", entry.span(), error.to_string())
            .with_help("it is a handlebars template; write `\\{{` for a literal `{{`");
    }
    Some(text.into())
}

fn arguments<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Vec<String> {
    if entry.node.is_list() {
        return reader.items(entry).iter().filter_map(|it| template(reader, it)).collect();
    }
    let word = template(reader, entry);
    if word.as_ref().is_some_and(|it| it.contains(char::is_whitespace)) {
        let message = format!("`{}` is one text, and no shell splits it", entry.key);
        reader.error("wrong-type", entry.span(), message).with_help(
            "list the words, like `[bin/server, --port, \"3000\"]`, or write `[sh, -c, \"...\"]`",
        );
    }
    Vec::from_iter(word)
}

/// A mount is a path beside the spec, or `{ content: }`, which is added to `values`.
fn mounts<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    values: &mut Vec<(String, Variable)>,
) -> BTreeMap<String, String> {
    let mut mounts = BTreeMap::new();
    for mount in reader.entries(entry).unwrap_or_default() {
        let path = mount.key.trim_end_matches('/');
        check_path(reader, &mount, path, false);
        if mount.node.is_map() && mount.node.parameter().is_none() {
            let fields = reader.fields(&mount, "a mount", &["content"]);
            let content = reader.required(&mount, &fields, "content", "{ param: password }");
            let content = content.and_then(|it| service::read_variable(reader, it));
            values.extend(content.map(|it| (path.into(), it)));
        } else {
            mounts.extend(reader.code(&mount).map(|source| (path.into(), source.into())));
        }
    }
    mounts
}

fn check_path(reader: &mut Reader, entry: &Entry, path: &str, is_value: bool) -> bool {
    let is_valid = path.starts_with('/') && !path.contains(|c: char| c == ':' || c.is_control());
    if !is_valid {
        let (span, help) = match is_value {
            true => (entry.span(), "write an absolute path without `:`, like /app"),
            false => (
                entry.key_span,
                "each key is an absolute path without `:`, as in `/etc/nginx/nginx.conf: nginx.conf`",
            ),
        };
        let message = format!("`{}` cannot be a path in the container", path.escape_debug());
        reader.error("bad-path", span, message).with_help(help);
    }
    is_valid
}

fn hosts<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> BTreeMap<String, String> {
    let mut hosts = BTreeMap::new();
    for host in reader.all_entries(entry).unwrap_or_default() {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if host.key.is_empty() || !host.key.chars().all(is_plain) {
            reader
                .error("bad-name", host.key_span, "this is not a host name".into())
                .with_help("use ASCII letters, digits, `.`, `_` and `-`");
        }
        hosts.extend(reader.text(&host).map(|it| (host.key.into(), it.into())));
    }
    hosts
}
