//! The errors of a rekey.

use std::path::PathBuf;

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub(super) enum RekeyError {
    #[error(
        "the store already has the key in {0}, so nothing was changed. Create another with \
         `openssl rand -hex 32`"
    )]
    SameKey(PathBuf),
    #[error(
        "{0} is not a regular file, and ancor keeps no copy of a key that `secrets.key_file` or \
         ANCOR_SECRET_KEY supplies. Save the new key in a file first, so that it cannot be lost"
    )]
    NotAFile(PathBuf),
    #[error(
        "an earlier rekey is unfinished, and no key here opens the secrets of `{owner}`. Finish \
         it first with `ancor state rekey --new-key-file {file}`"
    )]
    OtherRekeyUnfinished { owner: String, file: String },
    #[error(
        "the rekey is unfinished: {cause}. No secret is lost. Keep both keys, and finish it with \
         `ancor state rekey --new-key-file {file}`"
    )]
    Interrupted { cause: Box<Error>, file: String },
}

impl From<RekeyError> for Error {
    fn from(error: RekeyError) -> Self {
        match error {
            RekeyError::NotAFile(_) => Self::Malformed(error.into()),
            _ => Self::Refused(error.into()),
        }
    }
}
