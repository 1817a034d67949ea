//! Why a hook failed, or why its result cannot be used.

use std::time::Duration;

use ancor_compiler::secret;

use crate::error::{Cause, Error};

#[derive(Debug, thiserror::Error)]
pub(super) enum HookError {
    #[error("it has no `{hook}` hook")]
    Missing { hook: &'static str },
    #[error("`{hook}` failed")]
    Failed { hook: &'static str },
    #[error("`{hook}` took over {}s; see `timeouts`", .timeout.as_secs_f32())]
    TimedOut { hook: &'static str, timeout: Duration },
    #[error("the `run` command has exited")]
    NotRunning,
    #[error("its agent could not be upgraded")]
    NotUpgraded,
    #[error("its agent could not run the job")]
    JobNotReached,
    #[error("`backup` wrote nothing into $ANCOR_BACKUP_DIR")]
    EmptyBackup,
    #[error("its files could not be read")]
    NotPacked,
    #[error("the files of the backup could not be written")]
    NotUnpacked,
    #[error("not ready after {}s", .0.as_secs_f32())]
    NotReady(Duration),
    #[error("{cause}, {:.1}s into its watch", .after.as_secs_f32())]
    DuringWatch { cause: Cause, after: Duration },
    #[error("`position` did not end with a whole number")]
    BadPosition,
    #[error(
        "the master {master} does not tell its position: {cause}. To continue, and lose the \
         writes that no replica has, add --force"
    )]
    NoMasterPosition { master: String, cause: Cause },
}

impl HookError {
    /// `output` is the end of what the hook printed.
    pub fn with_output(self, output: String) -> Error {
        Error::Hook { what: self.into(), output }
    }
}

/// Returns what the hook printed, or nothing if the error is not from a hook.
pub(crate) fn hook_output(error: &Error) -> String {
    if let Error::Hook { output, .. } = error { output.clone() } else { String::new() }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum InstanceError {
    #[error("no answer within {}s", .0.as_secs_f32())]
    NoAnswer(Duration),
    #[error("{NOT_AN_OBJECT}: it is over 64 KiB")]
    OutputsTooLarge,
    #[error("{NOT_AN_OBJECT}: a number in it has more digits than can be kept. Put it in quotes")]
    OutputLosesDigits,
    #[error("{NOT_AN_OBJECT}: the key `{}` is taken by ancor. Choose another", secret::KEY)]
    OutputKeyReserved,
    /// The parser's own message is left out, because it may quote a secret.
    #[error("{NOT_AN_OBJECT}: see line {line}, column {column}")]
    OutputsNotJson { line: usize, column: usize },
    #[error(
        "after {}s it is at {position}, and its master at {goal}. Repair its replication, or \
         raise the timeout of `promote`", .waited.as_secs_f32()
    )]
    BehindMaster { waited: Duration, position: i128, goal: i128 },
    #[error(
        "it is at {position}, and its failed master at {goal}. To promote it and lose the rest, \
         add --force"
    )]
    BehindFailedMaster { position: i128, goal: i128 },
    #[error("the replica {other} is now ahead of the replica that was chosen for promotion")]
    BehindReplica { other: String },
    #[error(
        "it has no `openssl`, which makes the key for its certificate. Install that on it, or add \
         `openssl` to the implementation's `packages`"
    )]
    NoOpenssl,
    #[error("cannot make or read the key for its certificate: {0}")]
    NoKey(String),
    #[error("its file tls/key.pem is not a P-256 key. Delete the file, and commit again")]
    UnusableKey,
    #[error("no lifetime is stored for its certificate. Run `ancor secret rotate --ca`")]
    NoLifetime,
}

const NOT_AN_OBJECT: &str = "$ANCOR_OUTPUTS must hold a JSON object";

impl From<InstanceError> for Error {
    fn from(error: InstanceError) -> Self {
        Error::Site(error.into())
    }
}
