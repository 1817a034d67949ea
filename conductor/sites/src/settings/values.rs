//! Reads the kinds of value that several settings share.

use std::net::Ipv4Addr;

use ancor_compiler::yaml::{Entry, Fields, Reader};

/// Reads each item of an optional list, and leaves out the invalid items.
pub(super) fn list<'a, T>(
    reader: &mut Reader<'a>,
    entry: Option<&Entry<'a>>,
    mut read: impl FnMut(&mut Reader<'a>, &Entry<'a>) -> Option<T>,
) -> Vec<T> {
    let items = entry.map(|it| reader.items(it)).unwrap_or_default();
    items.iter().filter_map(|it| read(reader, it)).collect()
}

pub(super) fn strings<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>, key: &str) -> Vec<String> {
    list(reader, fields.get(key), string)
}

pub(super) fn string<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<String> {
    reader.text(entry).map(String::from)
}

pub(super) fn port<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> Option<u16> {
    reader.integer(fields.get("port")?, "bad-port", 1..=65535).map(|it| it as u16)
}

pub(super) fn address<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<Ipv4Addr> {
    let text = reader.text(entry)?;
    let address = text.parse().ok();
    if address.is_none() {
        let message = format!("`{text}` is not an IPv4 address");
        reader.error("bad-address", entry.span(), message).with_help("write it like 192.0.2.1");
    }
    address
}
