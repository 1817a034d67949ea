//! Reads a role's `exports`, and checks that their names and ports do not clash.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use foldhash::HashMap;
use ipnet::Ipv4Net;

use super::{is_plain_name, label};
use crate::diagnostic::Span;
use crate::emit::MEMBER_KEYS;
use crate::lower::ports::{self, AUTOMATIC_PORTS};
use crate::requirement::{Channel, Export, Protocol, TlsMode};
use crate::yaml::{self, Entry, Fields, Reader};

const KEYS: &[&str] = &[
    "type",
    "protocol",
    "number",
    "container_port",
    "size",
    "secrets",
    "tls",
    "public",
    "name",
    "description",
];

/// Replaces an invalid channel, so that its importers do not get errors as well.
const PLACEHOLDER: Channel =
    Channel { protocol: Protocol::Tcp, number: None, size: None, container_port: None, tls: None };

/// Returns the exports sorted by name.
pub(super) fn read_all<'a>(reader: &mut Reader<'a>, owner: &Entry<'a>) -> Option<Vec<Export>> {
    let mut exports = Vec::new();
    let mut variables = HashMap::default();
    let (mut pinned, mut listening) = (Vec::new(), Vec::new());
    for entry in reader.entries(owner)? {
        let fields = reader.fields(&entry, "a channel", KEYS);
        let (channel, port_span) =
            read(reader, &entry, &fields).unwrap_or((PLACEHOLDER, entry.key_span));
        let (secrets, rotate_every) =
            fields.get("secrets").map(|it| secrets_with_periods(reader, it)).unwrap_or_default();
        let public = fields.get("public").and_then(|it| read_public(reader, it));
        // Deleting the last range from `public` must not make the channel follow `is_public`.
        if let Some(blank) = fields.blank("public") {
            reader
                .error("bad-address", blank.key_span, "`public` has no value".into())
                .with_help("use `true`, `false`, or IPv4 ranges like `[203.0.113.0/24]`");
        }
        let (name, span) = (entry.key.into(), entry.key_span);
        let export = Export { name, span, channel, secrets, rotate_every, public };
        check_name(reader, &export, &mut variables);
        if let Some(first) = channel.number {
            pinned.push(Pinned { first: first.into(), span: port_span, export: export.clone() });
        }
        if let Some(first) = channel.container_port.or(channel.number) {
            let span = fields.get("container_port").map_or(port_span, Entry::span);
            listening.push(Pinned { first: first.into(), span, export: export.clone() });
        }
        exports.push(export);
    }
    check_clashes(reader, pinned, "change one `number`, or leave it out to have a port picked");
    if exports.iter().any(|it| it.channel.container_port.is_some()) {
        check_clashes(reader, listening, "export each port of the container once");
    }

    exports.sort_by(|a, b| a.name.cmp(&b.name));
    if !ports::fit(exports.iter().map(|export| (&export.name, &export.channel))) {
        let (first, last) = (AUTOMATIC_PORTS.start, AUTOMATIC_PORTS.end - 1);
        let message = format!("these channels do not fit in {first}-{last}");
        reader
            .error("bad-port", owner.key_span, message)
            .with_help("ancor picks ports from that range; lower a `size`, or set a `number`");
    }
    Some(exports)
}

pub(super) fn secrets<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for item in reader.items(entry) {
        let Some(name) = reader.text(&item) else { continue };
        check_secret_name(reader, name, item.span());
        names.insert(name.into());
    }
    names
}

/// Reads an export's `secrets`: a list of names, or a mapping from each name to its options.
fn secrets_with_periods<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
) -> (BTreeSet<String>, BTreeMap<String, Duration>) {
    let (mut names, mut periods) = (BTreeSet::new(), BTreeMap::new());
    if !entry.node.is_map() || entry.node.parameter().is_some() {
        return (secrets(reader, entry), periods);
    }
    for secret in reader.entries(entry).unwrap_or_default() {
        check_secret_name(reader, secret.key, secret.key_span);
        let fields = reader.fields(&secret, "a secret", &["rotate_every"]);
        let period = fields.get("rotate_every").and_then(|it| reader.period(it));
        periods.extend(period.map(|it| (secret.key.into(), it)));
        names.insert(secret.key.into());
    }
    (names, periods)
}

fn check_secret_name(reader: &mut Reader, name: &str, span: Span) {
    if !is_plain_name(name) {
        reader
            .error("bad-name", span, format!("`{name}` cannot be a secret's name"))
            .with_help("list names like `[password]`; ancor generates the values");
    }
}

fn read_tls<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<TlsMode> {
    let text = reader.text(entry)?.trim();
    match yaml::boolean(text) {
        Some(is_on) => is_on.then_some(TlsMode::Server),
        None if text.eq_ignore_ascii_case("mutual") => Some(TlsMode::Mutual),
        None => {
            reader.error("bad-tls", entry.span(), format!("`tls` cannot be {text}")).with_help(
                "use `true`, `false`, or `mutual` if importers must present a certificate too",
            );
            None
        }
    }
}

/// Reads `public`, which is `true` (any address), `false` (no address) or a list of ranges.
fn read_public<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<BTreeSet<Ipv4Net>> {
    let (mut ranges, items) = (Vec::new(), reader.items(entry));
    for item in &items {
        let text = reader.text(item)?.trim();
        let range = text.parse().ok().or(text.parse::<Ipv4Addr>().ok().map(Ipv4Net::from));
        let help = match (yaml::boolean(text), range) {
            (Some(true), _) if items.len() == 1 => {
                return Some([Ipv4Net::default()].into());
            }
            (Some(false), _) if items.len() == 1 => break,
            (_, Some(range)) if range == range.trunc() => {
                ranges.push(range);
                continue;
            }
            (_, Some(range)) => format!(
                "write `{}` for its whole range, or `{}` for the one address",
                range.trunc(),
                range.addr()
            ),
            (_, None) => "use `true`, `false`, or IPv4 ranges like `[203.0.113.0/24]`".into(),
        };
        reader
            .error("bad-address", item.span(), format!("`public` cannot be {text}"))
            .with_help(help);
    }
    Some(Ipv4Net::aggregate(&ranges).into_iter().collect())
}

fn read<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    fields: &Fields<'a>,
) -> Option<(Channel, Span)> {
    label(reader, fields);
    let is_range = reader.required(entry, fields, "type", "single_port").and_then(|kind| {
        reader.word(kind, "unknown-type", &[("single_port", false), ("port_range", true)])
    });
    let protocol = reader.required(entry, fields, "protocol", "tcp").and_then(|protocol| {
        reader.word(protocol, "unknown-protocol", &[("tcp", Protocol::Tcp), ("udp", Protocol::Udp)])
    });
    let number = fields.get("number").and_then(|it| reader.integer(it, "bad-port", 1..=65535));
    let size = match (is_range?, fields.get("size")) {
        (true, _) => {
            let size = reader.required(entry, fields, "size", "10")?;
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
    let container_port = fields.get("container_port").and_then(|entry| {
        if size.is_some() {
            reader
                .error("bad-port", entry.key_span, "a `port_range` has no `container_port`".into())
                .with_help("an image listens on the range itself, so set its `number`");
        }
        reader.integer(entry, "bad-port", 1..=65535).map(|it| it as u16)
    });
    let tls = fields.get("tls").and_then(|it| read_tls(reader, it));
    Some((Channel { protocol: protocol?, number, size, container_port, tls }, span))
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
                "importers' data already uses `{name}` for each member; rename the channel"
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

fn check_clashes(reader: &mut Reader, mut pinned: Vec<Pinned>, help: &str) {
    pinned.sort_by_key(|it| it.first);
    let end = |it: &Pinned| it.first + it.export.channel.width();
    let mut furthest: HashMap<Protocol, &Pinned> = HashMap::default();
    for this in &pinned {
        let protocol = this.export.channel.protocol;
        let earlier = furthest.get(&protocol).copied();
        if let Some(earlier) = earlier.filter(|earlier| end(earlier) > this.first) {
            let (name, other) = (&this.export.name, &earlier.export.name);
            let message = format!("`{name}` and `{other}` both use {protocol} port {}", this.first);
            reader
                .error("port-clash", this.span, message)
                .with_related(earlier.span, format!("`{other}` uses this port"))
                .with_help(help);
        }
        if earlier.is_none_or(|earlier| end(earlier) < end(this)) {
            furthest.insert(protocol, this);
        }
    }
}
