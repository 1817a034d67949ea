//! Files held in memory, so that the compiler can read them without touching a disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::name::Digest;

/// A folder's files by relative path, with `/` between the parts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bundle(BTreeMap<String, File>);

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub bytes: Arc<[u8]>,
    pub executable: bool,
}

impl File {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self { bytes: bytes.as_ref().into(), executable: false }
    }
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

    /// The files inside `folder`, with their whole paths.
    pub fn below(&self, folder: &str) -> impl Iterator<Item = (&str, &File)> + use<'_> {
        // `0` is the character after `/`.
        let inside = self.0.range(format!("{folder}/")..format!("{folder}0"));
        inside.map(|(path, file)| (path.as_str(), file))
    }

    /// The files inside `folder`, with paths relative to it.
    pub fn folder(&self, folder: &str) -> Bundle {
        self.below(folder).map(|(path, file)| (&path[folder.len() + 1..], file.clone())).collect()
    }

    /// The same files, moved into `folder`.
    pub fn inside(&self, folder: &str) -> Bundle {
        self.iter().map(|(path, file)| (format!("{folder}/{path}"), file.clone())).collect()
    }

    /// Adds the files of `other`, over any of the same path.
    pub fn overlay(&mut self, other: Bundle) {
        self.0.extend(other.0);
    }

    pub fn digest(&self) -> Digest {
        Digest::of_parts(self.iter().flat_map(|(path, file)| {
            let mode: &[u8] = if file.executable { b"x" } else { b"-" };
            [path.as_bytes(), mode, &file.bytes]
        }))
    }
}

impl<P: Into<String>> FromIterator<(P, File)> for Bundle {
    fn from_iter<I: IntoIterator<Item = (P, File)>>(files: I) -> Self {
        Self(files.into_iter().map(|(path, file)| (path.into(), file)).collect())
    }
}
