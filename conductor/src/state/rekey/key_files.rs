//! Reads the new key, and puts it in the place of the key in `ANCOR_HOME`.
//!
//! Each step is atomic and durable, and can be repeated. No step overwrites the only copy of a key.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::error::RekeyError;
use crate::config::Key;
use crate::state::keys::{next_file, with_suffix};
use crate::{Error, Result};

pub(super) struct NewKey {
    pub key: Key,
    text: Vec<u8>,
}

impl NewKey {
    /// A pipe is accepted only if ancor `keeps_a_copy`, because it may hold a key that was
    /// generated for this command and exists nowhere else.
    pub fn read(path: &Path, keeps_a_copy: bool) -> Result<Self> {
        let unreadable = || Error::io("read the new key in", path);
        let is_file = path.metadata().map_err(unreadable())?.is_file();
        if !is_file && !keeps_a_copy {
            return Err(RekeyError::NotAFile(path.into()).into());
        }
        let (mut file, mut text) = (File::open(path).map_err(unreadable())?, Vec::new());
        file.read_to_end(&mut text).map_err(unreadable())?;
        // A file that was just written could otherwise be empty after a power failure. Some file
        // systems that are read-only refuse the call.
        let _ = file.sync_all();
        Ok(Self { key: Key::new(&text, &path.to_string_lossy())?, text })
    }

    /// Puts the key beside `file`, where every process of this machine finds it.
    pub fn put_beside(&self, file: &Path) -> Result<()> {
        let next = next_file(file);
        self.keep_other_key(&next, file)?;
        write(&next, &self.text, file)
    }

    /// Makes the key beside `file` the only one. Returns the file that now has the old key.
    pub fn replace(&self, file: &Path) -> Result<Option<PathBuf>> {
        let kept = self.keep_other_key(file, file)?;
        let renamed = fs::rename(next_file(file), file).and_then(|()| sync_folder(file));
        renamed.map(|()| kept).map_err(Error::io("write", file))
    }

    /// Copies the key in `path`, unless it is this key, because earlier backups may need it.
    fn keep_other_key(&self, path: &Path, file: &Path) -> Result<Option<PathBuf>> {
        if !path.exists() {
            return Ok(None);
        }
        let text = fs::read(path).map_err(Error::io("read the key for secrets in", path))?;
        let fingerprint = Key::new(&text, "").ok().map(|it| it.fingerprint());
        let Some(other) = fingerprint.filter(|it| *it != self.key.fingerprint()) else {
            return Ok(None);
        };
        let copy = with_suffix(file, &format!(".{}.old", &other.as_str()[..12]));
        write(&copy, &text, file).map(|()| Some(copy))
    }
}

/// The file gets the owner and the mode of `model`, so that the same users can read the key.
fn write(path: &Path, text: &[u8], model: &Path) -> Result<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        if let Ok(model) = model.metadata() {
            // Only root may change the owner, but a member of the group may set the group.
            let _ = std::os::unix::fs::fchown(&file, None, Some(model.gid()));
            let _ = std::os::unix::fs::fchown(&file, Some(model.uid()), None);
            file.as_file().set_permissions(model.permissions())?;
        }
        file.write_all(text)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_folder(path)
    };
    write().map_err(Error::io("write", path))
}

fn sync_folder(file: &Path) -> std::io::Result<()> {
    File::open(file.parent().unwrap_or(Path::new(".")))?.sync_all()
}
