//! Writes files and folders with safe permissions, and converts bundles to and from tar archives.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use ancor_compiler::bundle::{Bundle, File};

use crate::error::{Error, Result, SharedError};

/// Writes a bundle's files into a folder, replacing any files of the same name.
pub fn write_folder(folder: &Path, bundle: &Bundle) -> Result<()> {
    for (relative, file) in bundle.iter() {
        let path = folder.join(relative);
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            // An existing file would keep its old mode, or could be a symbolic link.
            let _ = fs::remove_file(&path);
            match file.link_target() {
                Some(target) => std::os::unix::fs::symlink(target, &path),
                None => {
                    let mut options = fs::File::options();
                    options.write(true).create_new(true).mode(file.mode());
                    options.open(&path)?.write_all(&file.bytes)
                }
            }
        };
        write().map_err(Error::io("write", &path))?;
    }
    Ok(())
}

/// Creates a folder and its parents, accessible only to this user.
pub fn create_private(folder: &Path) -> Result<()> {
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.map_err(Error::io("create", folder))
}

/// Replaces a file atomically, so that no reader sees a partial file.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let write = || {
        // A symbolic link or a device, such as /dev/stdout, must be written in place.
        if fs::symlink_metadata(path).is_ok_and(|it| !it.is_file()) {
            let mut options = fs::File::options();
            let mut file = options.write(true).create(true).truncate(true).mode(mode).open(path)?;
            // A link may point to a file that others can read.
            let found = file.metadata()?;
            let found_mode = found.permissions().mode();
            if found.is_file() && found_mode & 0o777 & !mode != 0 {
                file.set_permissions(fs::Permissions::from_mode(found_mode & mode))?;
            }
            return file.write_all(bytes);
        }
        let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let permissions = fs::Permissions::from_mode(mode);
        let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
        file.write_all(bytes)?;
        file.persist(path).map(drop).map_err(|failed| failed.error)
    };
    write().map_err(Error::io("write", path))
}

/// Creates a private file atomically and durably. If the file already exists, it is left as it is.
pub fn create_once(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(path) {
            Err(_) if path.exists() => Ok(()),
            Err(failed) => Err(failed.error),
            Ok(_) => fs::File::open(folder)?.sync_all(),
        }
    };
    write().map_err(Error::io("write", path))
}

/// Whether a path stays inside whatever folder it is joined to.
pub fn is_contained_path(path: &str) -> bool {
    !path.contains('\0') && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Writes a bundle's files into a folder, unless that would overwrite a file.
pub fn write_new(folder: &Path, bundle: &Bundle) -> Result<()> {
    refuse_overwriting(folder, bundle).and_then(|()| write_folder(folder, bundle))
}

pub fn refuse_overwriting(folder: &Path, bundle: &Bundle) -> Result<()> {
    let mut paths = bundle.iter().map(|(relative, _)| folder.join(relative));
    let existing = paths.find(|path| path.symlink_metadata().is_ok());
    existing.map_or(Ok(()), |path| Err(SharedError::FileExists(path).into()))
}

pub fn to_tar(bundle: &Bundle) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, file) in bundle.iter() {
        let mut header = tar::Header::new_gnu();
        header.set_mode(file.mode());
        header.set_uid(0);
        header.set_gid(0);
        match file.link_target() {
            Some(target) => {
                header.set_entry_type(tar::EntryType::Symlink);
                header.set_size(0);
                archive.append_link(&mut header, path, target)?;
            }
            None => {
                header.set_size(file.bytes.len() as u64);
                archive.append_data(&mut header, path, &*file.bytes)?;
            }
        }
    }
    archive.into_inner()
}

pub fn from_tar(bytes: &[u8]) -> io::Result<Bundle> {
    let mut bundle = Bundle::default();
    for entry in tar::Archive::new(bytes).entries()? {
        let mut entry = entry?;
        let mode = entry.header().mode()?;
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes)?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if !is_contained_path(&path) {
            return Err(io::Error::other(SharedError::EntryOutsideFolder(path)));
        }
        let file = match entry.link_name_bytes() {
            Some(target) => File::link(&String::from_utf8_lossy(&target)),
            None => file_with_mode(bytes, mode),
        };
        bundle.insert(path, file);
    }
    Ok(bundle)
}

pub fn file_with_mode(bytes: Vec<u8>, mode: u32) -> File {
    let (executable, private) = (mode & 0o100 != 0, mode & 0o004 == 0);
    File { bytes: bytes.into(), executable, private, is_link: false }
}
