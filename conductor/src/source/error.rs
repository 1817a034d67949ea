//! The errors in the folders that come with a spec.

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub(super) enum SourceError {
    #[error("`{path}` cannot be a file of the folder `{folder}`. Write a path like `bin/run`")]
    InvalidPath { folder: String, path: String },
    #[error(
        "in the uploaded files, the link `{path}` leads out of the folder `{folder}`. Upload a \
         copy of its target instead, as the `ancor` command does"
    )]
    LinkLeavesFolder { folder: String, path: String },
    // The rest are causes of an `Error::Io`, which names the file.
    #[error("the file's name is not UTF-8. Rename the file")]
    NameNotUtf8,
    #[error("it is a link to something that does not exist. Correct or remove it")]
    BrokenLink,
    #[error("it is neither a file nor a folder. Only those can be copied to an instance")]
    NotAFile,
    #[error("the folder is over 256 MiB; have `configure` fetch large files")]
    TooLarge,
    #[error(
        "folders nest too deeply, or symbolic links form a loop. Remove the loop, or move the \
         files up"
    )]
    TooDeep,
}

impl From<SourceError> for Error {
    fn from(error: SourceError) -> Self {
        Self::Malformed(error.into())
    }
}
