//! Reads a role's `volumes`.

use std::collections::BTreeMap;

use crate::requirement::{Disk, Size};
use crate::yaml::{Entry, Reader};

pub(super) fn read_all<'a>(reader: &mut Reader<'a>, owner: &Entry<'a>) -> BTreeMap<String, Disk> {
    let mut disks = BTreeMap::new();
    for entry in reader.entries(owner).unwrap_or_default() {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        if !(1..=32).contains(&entry.key.len()) || !entry.key.chars().all(is_plain) {
            let message = format!("`{}` cannot be a volume's name", entry.key);
            reader
                .error("bad-name", entry.key_span, message)
                .with_help("use at most 32 lower-case ASCII letters, digits and `_`");
        }
        let fields = reader.fields(&entry, "a volume", &["path", "size", "shared"]);
        let path = reader.required(&entry, &fields, "path", "/var/lib/mysql");
        let path = path.and_then(|it| read_path(reader, it, &disks));
        let size = reader
            .required(&entry, &fields, "size", "10GiB")
            .and_then(|it| read_size(reader, it, "bad-volume"));
        let is_shared = fields.get("shared").and_then(|it| reader.boolean(it)) == Some(true);
        let disk = path.zip(size).map(|(path, size)| Disk { path, size, is_shared });
        disks.extend(disk.map(|it| (entry.key.into(), it)));
    }
    disks
}

fn read_path<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    others: &BTreeMap<String, Disk>,
) -> Option<String> {
    let written = reader.text(entry)?;
    let path = written.trim_end_matches('/');
    let is_plain = path
        .strip_prefix('/')
        .is_some_and(|it| it.split('/').all(|it| !matches!(it, "" | "." | "..")));
    let (message, help) = match others.iter().find(|(_, it)| it.path == path) {
        Some((other, _)) => {
            (format!("the volume `{other}` is at `{path}` too"), "give each volume its own path")
        }
        None if is_plain => return Some(path.into()),
        None => (
            format!("a volume cannot be at `{written}`"),
            "write an absolute path like /var/lib/mysql",
        ),
    };
    reader.error("bad-volume", entry.span(), message).with_help(help);
    None
}

pub(super) fn read_size<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    code: &'static str,
) -> Option<Size> {
    let text = reader.text(entry)?;
    let size = Size::parse(text);
    if size.is_none() {
        reader
            .error(code, entry.span(), format!("`{text}` is not a size"))
            .with_help("write a number and a unit, like `500MiB`, `10GiB` or `1.5TB`");
    }
    size
}
