//! Files held in memory, so that the compiler can read them without touching a disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::name::Digest;

/// A folder's files, by relative path with `/` as the separator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bundle(BTreeMap<String, File>);

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub bytes: Arc<[u8]>,
    pub executable: bool,
    /// Whether only the file's owner may read it.
    pub private: bool,
    /// Whether the file is a symbolic link, in which case `bytes` holds the relative target path.
    pub is_link: bool,
}

impl File {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self { bytes: bytes.as_ref().into(), executable: false, private: false, is_link: false }
    }

    pub fn link(target: &str) -> Self {
        Self { is_link: true, ..Self::new(target) }
    }

    pub fn link_target(&self) -> Option<&str> {
        self.is_link.then(|| str::from_utf8(&self.bytes).ok()).flatten()
    }

    pub fn mode(&self) -> u32 {
        let mode = if self.executable { 0o755 } else { 0o644 };
        if self.private { mode & 0o700 } else { mode }
    }
}

/// Resolves the link at `path`, or returns `None` if it could lead out of the bundle. `..` is
/// allowed only at the start of `target`, because after another link it could lead anywhere.
pub fn link_destination(path: &str, target: &str) -> Option<String> {
    let mut parts: Vec<_> = path.split('/').collect();
    parts.pop();
    let mut steps = target.split('/').filter(|it| !matches!(*it, "" | ".")).peekable();
    while steps.next_if_eq(&"..").is_some() {
        parts.pop()?;
    }
    parts.extend(steps);
    let is_relative = !target.is_empty() && !target.starts_with('/') && !target.contains('\0');
    (is_relative && !parts.contains(&"..")).then(|| parts.join("/"))
}

impl Bundle {
    pub fn insert(&mut self, path: impl Into<String>, file: File) {
        self.0.insert(path.into(), file);
    }

    pub fn get(&self, path: &str) -> Option<&File> {
        self.0.get(path)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &File)> {
        self.0.iter().map(|(path, file)| (path.as_str(), file))
    }

    /// The files inside `folder`, with their full paths.
    pub fn below(&self, folder: &str) -> impl Iterator<Item = (&str, &File)> + use<'_> {
        // `0` is the character after `/`.
        let inside = self.0.range(format!("{folder}/")..format!("{folder}0"));
        inside.map(|(path, file)| (path.as_str(), file))
    }

    /// The files inside `folder`, with paths relative to it.
    pub fn folder(&self, folder: &str) -> Bundle {
        self.below(folder).map(|(path, file)| (&path[folder.len() + 1..], file.clone())).collect()
    }

    /// Returns a copy with every file moved into `folder`.
    pub fn inside(&self, folder: &str) -> Bundle {
        self.iter().map(|(path, file)| (format!("{folder}/{path}"), file.clone())).collect()
    }

    /// Adds the files of `other`, replacing any that have the same path.
    pub fn overlay(&mut self, other: Bundle) {
        self.0.extend(other.0);
    }

    /// Like `get`, but follows symbolic links in any part of the path.
    pub fn follow(&self, path: &str) -> Option<&File> {
        /// Linux has the same limit.
        const MAX_LINKS: usize = 40;
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            let mut ends = path.match_indices('/').map(|it| it.0).chain([path.len()]);
            let Some((end, target)) =
                ends.find_map(|end| Some((end, self.get(&path[..end])?.link_target()?)))
            else {
                return self.get(&path);
            };
            let next = link_destination(&path[..end], target)? + &path[end..];
            path = next.trim_start_matches('/').into();
        }
        None
    }

    /// The key of this bundle in a store.
    pub fn digest(&self) -> Digest {
        self.digest_with(|file| file.private)
    }

    /// The digest that decides whether instances are replaced. It ignores `private`, which Git does
    /// not record, because two checkouts of one commit must not replace each other's instances.
    pub fn content(&self) -> Digest {
        self.digest_with(|_| false)
    }

    fn digest_with(&self, is_private: impl Fn(&File) -> bool) -> Digest {
        Digest::of_parts(self.iter().flat_map(|(path, file)| {
            let kind: &[u8] = match (file.is_link, file.executable, is_private(file)) {
                (true, ..) => b"link",
                (_, true, true) => b"private x",
                (_, false, true) => b"private",
                (_, true, false) => b"x",
                (_, false, false) => b"-",
            };
            [path.as_bytes(), kind, &file.bytes]
        }))
    }
}

impl<P: Into<String>> FromIterator<(P, File)> for Bundle {
    fn from_iter<I: IntoIterator<Item = (P, File)>>(files: I) -> Self {
        Self(files.into_iter().map(|(path, file)| (path.into(), file)).collect())
    }
}
