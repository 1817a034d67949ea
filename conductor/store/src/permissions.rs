//! Keeps state files private to their owner, or to the group of a shared folder.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Returns the permission bits that a private file may have in `folder`. The group's bits are
/// included if the folder has the setgid bit, which marks it as shared on purpose.
pub fn private_mask(folder: &Path) -> u32 {
    let is_shared = fs::metadata(folder).is_ok_and(|it| it.permissions().mode() & 0o2000 != 0);
    if is_shared { 0o7770 } else { 0o7700 }
}

/// Removes the permissions that [`private_mask`] does not allow. Only the owner of `path` can
/// change them, so this does nothing for any other user.
pub fn make_private(path: &Path) {
    let Ok(mode) = fs::metadata(path).map(|it| it.permissions().mode() & 0o7777) else { return };
    let private = mode & path.parent().map_or(0o7700, private_mask);
    if private != mode {
        let _ = fs::set_permissions(path, fs::Permissions::from_mode(private));
    }
}
