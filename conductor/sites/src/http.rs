//! The HTTP client for calls to clouds and webhooks.

use std::time::Duration;

use reqwest::{Client, ClientBuilder};

use crate::error::{Error, Result, SharedError};

/// The client follows no redirects, because a redirect could send credentials to another host.
pub fn client() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("ancor/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(15))
        .timeout(Duration::from_secs(90))
        .redirect(reqwest::redirect::Policy::none())
}

/// Builds the client. If a PEM file is given, its certificate authorities replace the system's.
pub(crate) fn build_with_ca(mut client: ClientBuilder, ca_file: Option<&str>) -> Result<Client> {
    if let Some(file) = ca_file {
        let pem = std::fs::read(file).map_err(Error::io("read the cloud's CA file", file))?;
        let roots = reqwest::Certificate::from_pem_bundle(&pem).ok().filter(|it| !it.is_empty());
        let roots = roots.ok_or_else(|| SharedError::NoCertificate(file.into()))?;
        client = client.tls_certs_only(roots);
    }
    Ok(client.build().map_err(SharedError::Https)?)
}
