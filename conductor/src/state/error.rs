//! The errors of reading and writing state.

use std::path::PathBuf;

use ancor_compiler::name::Digest;
use ancor_store::{FORMAT, RESTORE, UPGRADE};

use super::lossless::ReadError;
use crate::{Cause, Error};

const EXPORT: &str = "Create one with `ancor state export FILE`";
const WRITE_TRACE: &str = "Create one with `ancor debug trace --out FILE`";

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(
        "`{name}` cannot be an environment's name. Use at most 63 ASCII letters, digits, `_` and \
         `-`, starting with a letter or digit"
    )]
    InvalidName { name: String },
    #[error(
        "the environment `{name}` is protected, so {action}. To allow that, run \
         `ancor environment protect {name} --off`"
    )]
    Protected { name: String, action: ProtectedAction },

    #[error("there is no revision {revision}; see `ancor environment history`")]
    NoSuchRevision { revision: u64 },
    #[error("there is no earlier spec to return to; see `ancor environment history`")]
    NoEarlierSpec,
    #[error(
        "no change has ever finished in `{environment}`, so there is no spec to roll back to. \
         Deploy a corrected spec with `ancor up SPEC`, or remove the environment with `ancor down`"
    )]
    NeverDeployed { environment: String },
    #[error("the unfinished change only scales; finish it, or undo it with `ancor role scale`")]
    RollbackOfScaling,

    #[error("the {} are being changed by {holder}. Try again", .space.trim_start_matches('@'))]
    SpaceBusy { space: String, holder: String },
    #[error(
        "{owner} is from a newer ancor: it has `{kind}` records, which this ancor does not know. \
         {UPGRADE}"
    )]
    UnknownKind { owner: String, kind: String },
    #[error("the record `{name}` is from a newer ancor: {cause}. {UPGRADE}")]
    NewerRecord { name: String, cause: ReadError },
    #[error(
        "the record `{name}` cannot be read: {cause}. If a newer ancor has used this store, \
         upgrade ancor. Otherwise the store is damaged. {RESTORE}"
    )]
    UnexpectedRecord { name: String, cause: serde_json::Error },
    #[error("the record `{name}` is damaged: {cause}. {RESTORE}")]
    DamagedRecord { name: String, cause: serde_json::Error },
    #[error("the files {digest} are missing or damaged. {RESTORE}")]
    MissingFiles { digest: Digest },
    #[error("the definition of {instance} is missing. {RESTORE}")]
    MissingDefinition { instance: String },
    #[error("the spec of revision {revision} is missing. {RESTORE}")]
    MissingSpec { revision: u64 },

    #[error(
        "`{owner}` has secrets, and their key is not in {path}. Put it there, or name it with \
         `secrets: {{ key_file: }}` in ancor.yaml or with ANCOR_SECRET_KEY"
    )]
    KeyNotFound { owner: String, path: PathBuf },
    #[error(
        "`ancor state rekey` has given the store another key, which is not in {origin}. Put the \
         new key there"
    )]
    KeyReplaced { origin: String },
    #[error(
        "the store is being given another key. Wait for that to end or, if it was interrupted, \
         finish it with `ancor state rekey --new-key-file {file}`"
    )]
    RekeyUnfinished { file: String },
    #[error(
        "nothing was changed: `ancor state rekey` has given the store another key since this \
         change was planned. Plan it again"
    )]
    RekeyedSincePlanning,
    #[error("`ancor state rekey` began or ended during the export. Export the state again")]
    RekeyedDuringExport,
    #[error("the secrets of `{environment}` cannot be used without the key for secrets")]
    VaultLocked { environment: String },
    #[error("the secret {reference} does not exist yet. ancor generates it at the commit")]
    SecretNotGenerated { reference: String },
    #[error("the environment `{environment}` has no keys for SSH")]
    NoSshKeys { environment: String },
    /// The template engine's message, with secrets hidden.
    #[error("{message}")]
    RedactedTemplate { message: String },

    #[error("give the token a name of 1 to 100 printable characters")]
    InvalidTokenName,
    #[error("give the token at least one scope: hiera, read, plan, request or operate")]
    NoScope,
    #[error("several tokens are called `{name}`. Give an id from `ancor token list`")]
    AmbiguousToken { name: String },

    #[error("this is not a Puppet report: {0}")]
    ReportSyntax(serde_json::Error),
    #[error("this is not a Puppet report: it needs `host` and `status` at its top level")]
    ReportFields,
    #[error("this is not a Puppet report: its `status` is not `changed`, `unchanged` or `failed`")]
    ReportStatus,

    #[error(
        "{file} is not a plan file of this version of ancor, or is damaged. Create one with \
         `ancor environment plan SPEC --out FILE`"
    )]
    InvalidPlanFile { file: String },
    #[error("{file} is from a newer ancor: {cause}. {UPGRADE}")]
    NewerPlanFile { file: String, cause: ReadError },
    #[error("{file} is not a trace of this ancor: {cause}. {WRITE_TRACE}")]
    InvalidTrace { file: String, cause: Cause },
    #[error("{file} is not a trace of this ancor: it has format {format}. {WRITE_TRACE}")]
    TraceFormat { file: String, format: u32 },
    #[error(
        "the trace's copy of the file {digest} is missing or damaged. Write the trace again with \
         `ancor debug trace REVISION --out FILE`"
    )]
    DamagedTrace { digest: Digest },

    #[error("the file is not a backup of ancor's state. {EXPORT}")]
    NotABackup,
    #[error("the file is cut short. {EXPORT}")]
    TruncatedBackup,
    #[error("the file is damaged at line {line}. {EXPORT}")]
    DamagedBackup { line: usize },
    #[error("the file does not match its digest. {EXPORT}")]
    BackupDigest,
    #[error("the file has format {format}, and this ancor reads up to {FORMAT}. {UPGRADE}")]
    BackupFormat { format: i64 },
    #[error("line {line} of the file is from a newer ancor: {cause}. {UPGRADE}")]
    NewerBackup { line: usize, cause: ReadError },
    #[error("the file cannot be used, because in `{space}` {cause}")]
    UnusableBackup { space: String, cause: Cause },
    #[error(
        "the store has an environment `{name}` already, and it differs from the file's. With \
         --replace, ancor overwrites the stored environment, and forgets any instance that the \
         file does not list"
    )]
    ImportConflict { name: String },
    #[error(
        "the store's key does not open the file's secrets of `{owner}`. Import the file into an \
         empty store, give that store this key with `ancor state rekey`, and export it again"
    )]
    ImportOfOtherKey { owner: String },
    #[error(
        "the key in {origin} does not open the secrets of `{owner}` in that backup. Use the key that \
         the store had then, or import a later backup"
    )]
    BackupOfOtherKey { owner: String, origin: String },
    #[error(
        "the file was exported during a rekey, so it may need two keys. Import it into an empty \
         store, finish `ancor state rekey` there, and export it again"
    )]
    ImportDuringRekey,
}

/// An action that a protected environment refuses.
#[derive(Debug, thiserror::Error)]
pub enum ProtectedAction {
    #[error("it cannot be removed")]
    Remove,
    #[error("its system cannot be replaced with another system")]
    ReplaceSystem,
    #[error("its volumes cannot be deleted")]
    DeleteVolume,
    #[error("its backups cannot be deleted")]
    DeleteBackup,
    #[error("it cannot be given a lifetime")]
    SetLifetime,
    #[error("its data cannot be replaced with a backup")]
    Restore,
}

impl From<StateError> for Error {
    fn from(error: StateError) -> Self {
        use StateError::*;
        let kind = match error {
            Protected { .. } | AmbiguousToken { .. } | RedactedTemplate { .. } => Self::Refused,
            NoSuchRevision { .. } | NoEarlierSpec | NeverDeployed { .. } => Self::Refused,
            RollbackOfScaling | KeyNotFound { .. } | VaultLocked { .. } => Self::Refused,
            SecretNotGenerated { .. } | NoSshKeys { .. } => Self::Refused,
            BackupFormat { .. } | NewerBackup { .. } | ImportConflict { .. } => Self::Refused,
            BackupOfOtherKey { .. }
            | KeyReplaced { .. }
            | RekeyUnfinished { .. }
            | RekeyedSincePlanning => Self::Refused,
            RekeyedDuringExport | ImportOfOtherKey { .. } | ImportDuringRekey => Self::Refused,
            SpaceBusy { .. } | UnknownKind { .. } | MissingSpec { .. } => Self::Store,
            NewerRecord { .. } | UnexpectedRecord { .. } | DamagedRecord { .. } => Self::Unreadable,
            MissingFiles { .. } | MissingDefinition { .. } => Self::Unreadable,
            // The rest are mistakes in a name, a token, a report or a file that the caller gave.
            _ => Self::Malformed,
        };
        kind(error.into())
    }
}
