//! The errors of starting a server, of its own routes, and of the dashboard's forms.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use ancor_conductor::Error;

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("cannot listen on `{0}`. Give an address and a port, like 127.0.0.1:3000")]
    InvalidAddress(String),
    #[error(
        "--no-auth would let anyone who reaches {0} run code. Listen on 127.0.0.1, or use tokens"
    )]
    NoAuthBeyondLoopback(SocketAddr),
    #[error(
        "tokens and instances' data would reach {0} in the clear. Add --tls-cert and --tls-key, \
         or --allow-plain-http if a proxy or the network protects them"
    )]
    PlainHttpBeyondLoopback(SocketAddr),
    #[error("cannot use {cert} and {key} as a certificate and its key in PEM: {cause}")]
    UnusableCertificate { cert: PathBuf, key: PathBuf, cause: io::Error },
    #[error("this is a bug in ancor: {0}")]
    InvalidPage(Box<handlebars::TemplateError>),
    #[error(
        "with --no-auth, this server answers only to localhost and loopback addresses, and to no \
         other site's pages"
    )]
    ForeignRequest,
    #[error(
        "this form did not come from the dashboard's own pages, so nothing was changed. Open the \
         dashboard, and submit the form there"
    )]
    CrossSiteForm,
    #[error("storing a plan needs a token with the `operate` scope. Add --out FILE or --dry-run")]
    MayNotStorePlan,
    #[error("the plan is no longer the one that was reviewed. Review it again")]
    PlanChanged,
    #[error(
        "another change has removed every instance of `{role}` in the meantime. Add the instance \
         again"
    )]
    RoleEmptied { role: String },
    #[error("there is no action `{0}`")]
    UnknownAction(String),
    #[error("give the {field} as a whole number, not `{text}`")]
    NotANumber { field: String, text: String },
    #[error(r#"start the body like {{"command": ["ls", "-l"]}}: {0}"#)]
    UnreadableCommand(#[from] io::Error),
    #[error(r#"start the body like {{"command": ["ls", "-l"]}}: it needs a program, and no NUL"#)]
    InvalidCommand,
    #[error(r#"start the body like {{"command": ["ls", "-l"]}}: it is cut short, or too long"#)]
    IncompleteCommand,
    #[error(
        "cannot read the log, because the instance does not answer. `ancor status` shows its health"
    )]
    LogTimeout,
}

impl From<ServerError> for Error {
    fn from(error: ServerError) -> Self {
        use ServerError::*;
        let kind = match error {
            InvalidAddress(_) | UnknownAction(_) | NotANumber { .. } => Self::Malformed,
            UnreadableCommand(_) | InvalidCommand | IncompleteCommand => Self::Malformed,
            ForeignRequest | CrossSiteForm | MayNotStorePlan => Self::Forbidden,
            LogTimeout => Self::Site,
            _ => Self::Refused,
        };
        kind(error.into())
    }
}
