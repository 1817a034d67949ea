//! An exclusive file lock, which the operating system releases if the holding process dies.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct LockFile {
    path: PathBuf,
    _file: File,
}

impl LockFile {
    /// Returns `None` if the lock is already held.
    pub fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let mut file = File::options().create(true).truncate(false).write(true).open(path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        // The last holder may have removed the file between our opening and locking it.
        if fs::metadata(path).map(|it| it.ino()).ok() != Some(file.metadata()?.ino()) {
            return Ok(None);
        }
        file.set_len(0)?;
        // The holder's name is only used in messages. If the disk is full, the store reports that.
        let _ = write!(file, "{}", crate::contract::this_process());
        Ok(Some(Self { path: path.into(), _file: file }))
    }

    pub fn is_taken(path: &Path) -> bool {
        File::open(path).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    pub fn holder(path: &Path) -> String {
        let named = fs::read_to_string(path).ok().filter(|holder| !holder.is_empty());
        named.unwrap_or("another process".into())
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // A leftover file is harmless, because only the lock on the file has a meaning.
        let _ = fs::remove_file(&self.path);
    }
}
