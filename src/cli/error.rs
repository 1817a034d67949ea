//! The errors of the command line, including those of its connection to a server.

use std::path::PathBuf;

use ancor_conductor::Error;
use reqwest::{StatusCode, Url};

use super::value_files::ReadError;
use crate::text::counted;

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    #[error("there is no home folder; set ANCOR_HOME")]
    NoHome,
    #[error("there is no state in {0}. Name a server with --server, or set ANCOR_HOME")]
    NoState(PathBuf),
    #[error(
        "`{role}` has no instance that has been set up. `ancor instance list` shows its stages"
    )]
    NoMembers { role: String },
    #[error("ANCOR_STORE is not a store; {help}")]
    InvalidStore { help: &'static str },
    #[error("the parameter `{name}` is given two values; keep one")]
    TwoValues { name: String },
    #[error("cannot read the file that --set-file names for `{name}`: {cause}")]
    UnreadableValue { name: String, cause: String },
    #[error("cannot read {file}, which --values names: {cause}")]
    UnreadableValues { file: String, cause: ReadError },
    #[error(
        "the values came from standard input, so the console cannot read its commands there. Add \
         --script FILE, or pass the values as in `--values <(COMMAND)`"
    )]
    ConsoleWithoutInput,
    #[error(
        "the variable that --set-env names for `{name}` is not set, or is not UTF-8. Export it, \
         and give its name with no `$`"
    )]
    UnsetVariable { name: String },
    #[error("nothing was changed: there is no terminal to confirm on. Add --yes")]
    NoTerminal,
    #[error("nothing was changed: the answer was not yes")]
    Declined,
    #[error("interrupted. Resume the change with `ancor environment commit`")]
    ChangeInterrupted,
    #[error("interrupted. The next `ancor debug replay` or `explore --live` removes what is left")]
    ScratchInterrupted,
    #[error("`debug step` needs the store. Run it on a machine with the store, without --server")]
    StepThroughServer,
    #[error(
        "`state rekey` sends no key to a server. Run it on a machine with the store and its key, \
         without --server, --host or ANCOR_SERVER. The servers can keep running"
    )]
    RekeyThroughServer,
    #[error("the trace has {}, so --until cannot be {until}", counted(*.macrosteps, "macrostep"))]
    BeyondTrace { macrosteps: usize, until: usize },
    #[error("a simulation runs at no site. Add --live, or leave --site out")]
    SimulationAtSite,
    #[error("{id}: {reason}")]
    RequestFailed { id: String, reason: String },

    #[error(
        "write the server like https://ancor.example.org:3000, and put the token in ANCOR_TOKEN"
    )]
    InvalidServerUrl,
    #[error("the token must be one line of text. Check ANCOR_TOKEN, or --token-file")]
    InvalidToken,
    #[error("{0} holds no certificate in PEM")]
    NoCertificate(PathBuf),
    #[error("`{0}` cannot be a name. Check the command for an empty variable or a path")]
    InvalidName(String),
    #[error("cannot set up TLS: {cause}")]
    Tls { cause: String },
    #[error("no answer from {url}: {cause}. If its CA is your own, name that with --ca-file")]
    UntrustedServer { url: Url, cause: String },
    #[error(
        "no answer from {url}: {cause}. Check the URL and its scheme, and that `ancor serve` runs \
         there"
    )]
    Unreachable { url: Url, cause: String },
    #[error("{url} answered {status}, and not as ancor would. Check the URL")]
    NotAncor { url: Url, status: StatusCode },
    #[error("the connection to the server was lost")]
    ConnectionLost,
    #[error("the server began a change without sending its plan. Check the server's version")]
    NoPlanEvent,
    #[error("the change is unfinished: {reason}")]
    Unfinished { reason: String },
    #[error("no server has resumed the change. The servers' logs say why")]
    NotResumed,
    #[error(
        "the outcome is unknown, since any server of the store may resume the change. Check with \
         `ancor environment show`. The last attempt to check failed: {0}"
    )]
    OutcomeUnknown(Box<Error>),
}

impl From<CliError> for Error {
    fn from(error: CliError) -> Self {
        use CliError::*;
        match error {
            InvalidStore { .. } | InvalidName(_) => Self::Malformed(error.into()),
            InvalidServerUrl | InvalidToken | NoCertificate(_) => Self::Malformed(error.into()),
            _ => Self::Refused(error.into()),
        }
    }
}
