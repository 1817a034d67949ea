//! The options of `ancor serve`.

use std::path::PathBuf;

use clap::Args;

#[derive(Args)]
pub struct ServeOptions {
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    pub listen: String,
    /// Require no token. Allowed only on loopback, where any local user can then run code as you
    #[arg(long)]
    pub no_auth: bool,
    /// Serve HTTPS with this certificate and its chain, in PEM. SIGHUP reads it again
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Allow listening on an address other than loopback without TLS
    #[arg(long, conflicts_with = "tls_cert")]
    pub allow_plain_http: bool,
    /// Do not run the supervisor, which checks, repairs, scales and notifies
    #[arg(long)]
    pub no_supervisor: bool,
}
