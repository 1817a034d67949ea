//! Reads a user's folder into a bundle.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ancor_compiler::bundle::{Bundle, File, link_destination};
use ancor_sites::files::file_with_mode;

use super::error::SourceError;
use crate::{Error, Result};

/// Bundles are held in memory and stored with the environment.
const MAX_BYTES: u64 = 256 << 20;
/// This limit also ends a loop of symbolic links.
const MAX_DEPTH: usize = 32;

/// How to read a symbolic link whose target is inside the folder. Any other link is replaced with a
/// copy of its target.
#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    /// Keep the link, because a program finds the files beside it through its real path.
    Kept,
    /// Copy the target. This is for a folder that is merged with others, file by file.
    Followed,
}

pub(crate) fn is_shipped(path: &str) -> bool {
    !path.split('/').any(is_ignored_name)
}

/// Whether an editor, version control or a file manager creates files of this name. Including such
/// files would replace instances although the user has changed nothing.
fn is_ignored_name(name: &str) -> bool {
    const VCS_AND_EDITORS: &[&str] = &[".git", ".hg", ".svn", ".idea", ".vscode", ".netrwhist"];
    const FILE_MANAGERS: &[&str] = &[".directory", ".DS_Store", "Thumbs.db", "desktop.ini"];
    const PYTHON: &[&str] = &["__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"];
    // Lock and temporary files of Emacs, macOS, LibreOffice, GNOME and NFS.
    const STARTS: &[&str] = &[".#", "._", ".~lock.", ".goutputstream-", ".nfs0"];
    // Editors' backups, temporary files of Vim, Kate and JetBrains, and Windows download marks.
    const ENDS: &[&str] =
        &["~", ".swp", ".kate-swp", "___jb_tmp___", "___jb_old___", ":Zone.Identifier"];
    let swap_letter = name.rsplit_once(".sw").map(|it| it.1.as_bytes());
    let is_vim_swap = name.starts_with('.') && matches!(swap_letter, Some([b'a'..=b'p' | b'x']));
    let is_emacs_autosave = name.len() > 2 && name.starts_with('#') && name.ends_with('#');
    [VCS_AND_EDITORS, FILE_MANAGERS, PYTHON].iter().any(|names| names.contains(&name))
        || STARTS.iter().any(|it| name.starts_with(it))
        || ENDS.iter().any(|it| name.ends_with(it))
        || is_vim_swap
        || is_emacs_autosave
}

/// Reads a file or a folder into a bundle that has it under `name`.
pub fn read_as(path: &Path, name: &str) -> Result<Bundle> {
    let metadata = fs::metadata(path).map_err(Error::io("read", path))?;
    let refuse = |cause| Err(Error::io("use", path)(io::Error::other(cause)));
    if metadata.is_dir() {
        return Ok(read(path, Links::Kept, &|_| true)?.inside(name));
    } else if !metadata.is_file() {
        return refuse(SourceError::NotAFile);
    } else if metadata.len() > MAX_BYTES {
        return refuse(SourceError::TooLarge);
    }
    let bytes = fs::read(path).map_err(Error::io("read", path))?;
    Ok(Bundle::from_iter([(name, file_with_mode(bytes, metadata.permissions().mode()))]))
}

pub fn read(root: &Path, links: Links, wanted: &dyn Fn(&str) -> bool) -> Result<Bundle> {
    let mut bundle = Bundle::default();
    let (mut size, mut links_to_folders) = (0, Vec::new());
    let mut queue = vec![(root.to_owned(), String::new())];
    while let Some((folder, prefix)) = queue.pop() {
        for entry in fs::read_dir(&folder).map_err(Error::io("read", &folder))? {
            let entry = entry.map_err(Error::io("read", &folder))?;
            let path = entry.path();
            let refuse = |cause| Err(Error::io("use", &path)(io::Error::other(cause)));
            let Ok(name) = entry.file_name().into_string() else {
                return refuse(SourceError::NameNotUtf8);
            };
            let relative = format!("{prefix}{name}");
            if is_ignored_name(&name) || !wanted(&relative) {
                continue;
            }
            let is_link = entry.file_type().is_ok_and(|it| it.is_symlink());
            if is_link
                && links == Links::Kept
                && let Some(target) = inner_target(root, &relative)
            {
                match path.is_dir() {
                    true => links_to_folders.push((relative, target)),
                    false => bundle.insert(relative, File::link(&target)),
                }
                continue;
            }
            if is_link && !path.exists() {
                return refuse(SourceError::BrokenLink);
            }
            let metadata = fs::metadata(&path).map_err(Error::io("read", &path))?;
            size += metadata.len();
            if size > MAX_BYTES {
                return refuse(SourceError::TooLarge);
            } else if relative.matches('/').count() > MAX_DEPTH {
                return refuse(SourceError::TooDeep);
            } else if metadata.is_dir() {
                queue.push((path, relative + "/"));
            } else if metadata.is_file() {
                let bytes = fs::read(&path).map_err(Error::io("read", &path))?;
                bundle.insert(relative, file_with_mode(bytes, metadata.permissions().mode()));
            }
        }
    }
    // An empty folder is left out, so a link to one would lead nowhere.
    let real_root = root.canonicalize().map_err(Error::io("read", root))?;
    for (link, target) in links_to_folders {
        let folder =
            root.join(&link).canonicalize().map_err(Error::io("read", &root.join(&link)))?;
        let inside = folder.strip_prefix(&real_root).ok().and_then(Path::to_str);
        if inside.is_none_or(|it| it.is_empty() || bundle.below(it).next().is_some()) {
            bundle.insert(link, File::link(&target));
        }
    }
    Ok(bundle)
}

/// The relative target for a link, if it leads to a part of the folder that is shipped too.
fn inner_target(root: &Path, link: &str) -> Option<String> {
    let real = |path: PathBuf| path.canonicalize().ok();
    let written = fs::read_link(root.join(link)).ok()?;
    // Drop `.` and empty parts, which a tar archive does not keep.
    let parts = written.to_str()?.split('/').filter(|it| !matches!(*it, "" | "."));
    let cleaned = Some(Vec::from_iter(parts).join("/")).filter(|it| !it.is_empty());
    let cleaned = cleaned.unwrap_or(".".into());
    // Neither path needs to exist, because a hook or a template may create the target later.
    if let Some(inside) = link_destination(link, &cleaned).filter(|_| written.is_relative())
        && real(root.join(&inside)) == real(root.join(link))
    {
        return is_shipped(&inside).then_some(cleaned);
    }
    // The link is absolute, or reaches its target indirectly.
    let (destination, root) = (real(root.join(link))?, real(root.into())?);
    let inside = destination.strip_prefix(root).ok()?.to_str()?;
    let target = "../".repeat(link.matches('/').count()) + inside;
    let target = Some(target.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or(".");
    is_shipped(inside).then(|| target.into())
}
