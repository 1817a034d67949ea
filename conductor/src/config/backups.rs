//! Reads the `backups` section of `ancor.yaml`, which names the restic repository.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use ancor_compiler::yaml::{Entry, Reader};

#[derive(Clone)]
pub struct BackupConfig {
    /// An absolute path, or a location as restic writes it. It may contain a password.
    pub repository: String,
    /// Without this, the password is derived from the key for secrets.
    pub password_file: Option<PathBuf>,
    /// More variables for restic, such as the credentials of a bucket.
    pub env: BTreeMap<String, String>,
}

impl BackupConfig {
    /// The repository without the user and the password that a URL may have.
    pub fn location(&self) -> String {
        let parts =
            self.repository.split_once("://").and_then(|it| Some((it.0, it.1.rsplit_once('@')?.1)));
        parts.map_or(self.repository.clone(), |(scheme, rest)| format!("{scheme}://{rest}"))
    }
}

impl fmt::Debug for BackupConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.location())
    }
}

pub(super) fn read<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    folder: &Path,
) -> Option<BackupConfig> {
    let fields = reader.fields(entry, "`backups`", &["repository", "password_file", "env"]);
    let password_file = reader.string(&fields, "password_file").map(|it| folder.join(it));
    let env = reader.texts_by_key(&fields, "env");
    let given = reader.required(entry, &fields, "repository", "/srv/backups")?;
    let text = reader.text(given)?.trim();
    let (text, has_backend) = match text.strip_prefix("local:") {
        Some(path) => (path, false),
        None => (text, text.split('/').next().is_some_and(|it| it.contains(':'))),
    };
    let help = match text {
        "" => Some("name a folder, or a location like `s3:s3.example.org/BUCKET`"),
        _ if text.starts_with('~') => Some("write the whole path, since no shell expands `~` here"),
        _ => None,
    };
    if let Some(help) = help {
        reader
            .error("bad-repository", given.span(), "this is not a repository".into())
            .with_help(help);
    }
    let path = std::path::absolute(folder.join(text)).unwrap_or_default();
    let repository = if has_backend { text.into() } else { path.to_string_lossy().into() };
    Some(BackupConfig { repository, password_file, env })
}
