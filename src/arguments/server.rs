//! The server, its tokens and its store.

use std::path::PathBuf;

use ancor_conductor::state::token::Scope;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token, and print its only copy
    Create {
        /// For people, and for the server's log
        name: String,
        /// What it allows. With -e, it is for that environment only
        #[arg(long = "scope", required = true, value_name = "SCOPE", value_delimiter = ',', value_parser = scope())]
        scopes: Vec<Scope>,
    },
    /// List the tokens that are not revoked
    List,
    /// Revoke a token, at once and on every server
    Revoke {
        /// Its name or id
        token: String,
    },
}

fn scope() -> impl TypedValueParser<Value = Scope> {
    let scopes = [
        ("hiera", "Look up instances' data, and post Puppet's reports"),
        ("read", "List and watch"),
        ("plan", "Check specs and make plan files"),
        ("request", "Ask for environments from templates, and see those"),
        ("operate", "Everything, which includes running code"),
    ];
    PossibleValuesParser::new(scopes.map(|(name, help)| PossibleValue::new(name).help(help)))
        .try_map(|name| serde_json::from_value(name.into()))
}

#[derive(Subcommand)]
pub enum StateCommand {
    /// Write every environment and token to a file
    Export {
        /// Default: standard output
        file: Option<PathBuf>,
    },
    /// Add a file's environments and tokens to the store
    Import {
        /// `-` for standard input
        file: PathBuf,
        /// Forget an environment that differs from the file's one of that name
        #[arg(long)]
        replace: bool,
    },
}

#[derive(Args)]
pub struct ServeOptions {
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    pub listen: String,
    /// Ask for no token. Only on loopback, where every user of this machine can then run code as you
    #[arg(long)]
    pub no_auth: bool,
    /// Serve HTTPS with this certificate and its chain, in PEM. SIGHUP reads it again
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Serve beyond loopback without TLS
    #[arg(long, conflicts_with = "tls_cert")]
    pub allow_plain_http: bool,
    /// Leave checking, repairing, scaling and notifying to another server, or to nobody
    #[arg(long)]
    pub no_supervisor: bool,
}
