//! A role's exports: their names, their ports, and clashes between them.

use std::collections::HashMap;

use super::{is_plain_name, label};
use crate::diagnostic::Span;
use crate::emit::MEMBER_KEYS;
use crate::lower::ports::{self, PICKED};
use crate::requirement::{Channel, Export, Protocol};
use crate::yaml::{Entry, Reader};

const KEYS: &[&str] = &["type", "protocol", "number", "size", "name", "description"];

/// Stands in for a broken channel, so that its importers are not blamed as well.
const PLACEHOLDER: Channel = Channel { protocol: Protocol::Tcp, number: None, size: None };

/// The exports, sorted by name.
pub(super) fn read_all<'a>(reader: &mut Reader<'a>, owner: &Entry<'a>) -> Option<Vec<Export>> {
    let mut exports = Vec::new();
    let mut variables = HashMap::new();
    let mut pinned = Vec::new();
    for entry in reader.entries(owner)? {
        let (channel, port_span) = read(reader, &entry).unwrap_or((PLACEHOLDER, entry.key_span));
        let export = Export { name: entry.key.into(), span: entry.key_span, channel };
        check_name(reader, &export, &mut variables);
        if let Some(first) = channel.number {
            pinned.push(Pinned { first: first.into(), span: port_span, export: export.clone() });
        }
        exports.push(export);
    }
    check_clashes(reader, pinned);

    exports.sort_by(|a, b| a.name.cmp(&b.name));
    if !ports::fit(exports.iter().map(|export| (&export.name, &export.channel))) {
        let message = format!("these channels do not fit in {}-{}", PICKED.start, PICKED.end - 1);
        reader
            .error("bad-port", owner.key_span, message)
            .with_help("ports are picked from there; shrink a range, or pin it with `number`");
    }
    Some(exports)
}

fn read<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<(Channel, Span)> {
    let fields = reader.fields(entry, "a channel", KEYS);
    label(reader, &fields);
    let is_range = reader.required(entry, &fields, "type", "single_port").and_then(|kind| {
        reader.word(kind, "unknown-type", &[("single_port", false), ("port_range", true)])
    });
    let protocol = reader.required(entry, &fields, "protocol", "tcp").and_then(|protocol| {
        reader.word(protocol, "unknown-protocol", &[("tcp", Protocol::Tcp), ("udp", Protocol::Udp)])
    });
    let number = fields.get("number").and_then(|it| reader.integer(it, "bad-port", 1..=65535));
    let size = match (is_range?, fields.get("size")) {
        (true, _) => {
            let size = reader.required(entry, &fields, "size", "10")?;
            Some(reader.integer(size, "bad-port", 1..=65535)?)
        }
        (false, Some(size)) => {
            reader
                .error("bad-port", size.key_span, "a `single_port` has no `size`".into())
                .with_help("remove it, or use `type: port_range`");
            return None;
        }
        (false, None) => None,
    };
    let span = fields.get("number").map_or(entry.key_span, Entry::span);
    if let (Some(first), Some(size)) = (number, size)
        && first + size - 1 > 65535
    {
        reader
            .error("bad-port", span, format!("{size} ports from {first} go past 65535"))
            .with_help("lower `number` or `size`");
        return None;
    }
    let (number, size) = (number.map(|it| it as u16), size.map(|it| it as u16));
    Some((Channel { protocol: protocol?, number, size }, span))
}

fn check_name(reader: &mut Reader, export: &Export, variables: &mut HashMap<String, Span>) {
    let Export { name, span, .. } = export;
    let variable = name.port_variable();
    if !is_plain_name(name.as_str()) {
        reader
            .error("bad-name", *span, format!("`{name}` cannot be a channel's name"))
            .with_help("use ASCII letters, digits, `_` and `-`, starting with a letter or digit");
    } else if MEMBER_KEYS.contains(&name.as_str()) {
        reader
            .error("reserved-name", *span, format!("a channel cannot be called `{name}`"))
            .with_help(format!(
                "each member in an importer's data has its own `{name}`; rename it"
            ));
    } else if let Some(other) = variables.insert(variable.clone(), *span) {
        reader
            .error("name-clash", *span, format!("two channels would both set `{variable}`"))
            .with_related(other, "the other one")
            .with_help("rename one");
    }
}

struct Pinned {
    first: u32,
    span: Span,
    export: Export,
}

fn check_clashes(reader: &mut Reader, mut pinned: Vec<Pinned>) {
    pinned.sort_by_key(|it| it.first);
    let end = |it: &Pinned| it.first + it.export.channel.width();
    let mut furthest: HashMap<Protocol, &Pinned> = HashMap::new();
    for this in &pinned {
        let protocol = this.export.channel.protocol;
        let earlier = furthest.get(&protocol).copied();
        if let Some(earlier) = earlier.filter(|earlier| end(earlier) > this.first) {
            let (name, other) = (&this.export.name, &earlier.export.name);
            let message = format!("`{name}` and `{other}` both use {protocol} port {}", this.first);
            reader
                .error("port-clash", this.span, message)
                .with_related(earlier.span, format!("`{other}` has it"))
                .with_help("change one `number`, or leave it out to have a port picked");
        }
        if earlier.is_none_or(|earlier| end(earlier) < end(this)) {
            furthest.insert(protocol, this);
        }
    }
}
