//! Reading a folder of the user's into a bundle.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ancor_compiler::bundle::{Bundle, File, link_destination};
use ancor_sites::files::file_with_mode;

use super::error::SourceError;
use crate::{Error, Result};

/// Bundles are held in memory and stored with the environment.
const MAX_BYTES: u64 = 256 << 20;
/// Also what ends a loop of symbolic links.
const MAX_DEPTH: usize = 32;

/// What becomes of a symbolic link that leads to something else in the same folder. Any other link is
/// replaced by a copy of what it leads to.
#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    /// It stays a link. A program that is run through one finds its neighbours by its real path.
    Kept,
    /// It is copied too, for a folder whose files are merged one by one with others.
    Followed,
}

/// Whether a file or folder of this name is left by an editor, a version control system or a file manager.
/// Counting those would replace instances for no change of the user's.
pub(crate) fn is_left_by_a_tool(name: &str) -> bool {
    const VCS_AND_EDITORS: &[&str] = &[".git", ".hg", ".svn", ".idea", ".vscode", ".netrwhist"];
    const FILE_MANAGERS: &[&str] = &[".directory", ".DS_Store", "Thumbs.db", "desktop.ini"];
    const PYTHON: &[&str] = &["__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"];
    // Emacs's lock, macOS's metadata, LibreOffice's lock, GNOME's draft, and NFS's open but deleted file.
    const STARTS: &[&str] = &[".#", "._", ".~lock.", ".goutputstream-", ".nfs0"];
    // Many editors' backup, the drafts of Vim, Kate and JetBrains, and Windows's mark of a download.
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

/// `wanted` sees each relative path, and can leave it out.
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
            if is_left_by_a_tool(&name) || !wanted(&relative) {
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
    let is_shipped = |path: &str| !path.split('/').any(is_left_by_a_tool);
    let written = fs::read_link(root.join(link)).ok()?;
    // Without `.` and empty parts, which a tar archive does not keep.
    let parts = written.to_str()?.split('/').filter(|it| !matches!(*it, "" | "."));
    let tidy = Some(Vec::from_iter(parts).join("/")).filter(|it| !it.is_empty());
    let tidy = tidy.unwrap_or(".".into());
    // Both may lead nowhere, as a link does to a file that a hook or a template makes.
    if let Some(inside) = link_destination(link, &tidy).filter(|_| written.is_relative())
        && real(root.join(&inside)) == real(root.join(link))
    {
        return is_shipped(&inside).then_some(tidy);
    }
    // The link is absolute, or takes a way around.
    let (destination, root) = (real(root.join(link))?, real(root.into())?);
    let inside = destination.strip_prefix(root).ok()?.to_str()?;
    let target = "../".repeat(link.matches('/').count()) + inside;
    let target = Some(target.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or(".");
    is_shipped(inside).then(|| target.into())
}
