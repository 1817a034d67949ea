//! The HTTP client for calls to clouds and webhooks.

use std::time::Duration;

use reqwest::{Client, ClientBuilder};

use crate::error::Error;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(90);

/// It follows no redirect, which would take credentials elsewhere.
pub fn client() -> ClientBuilder {
    let client = Client::builder().user_agent(concat!("ancor/", env!("CARGO_PKG_VERSION")));
    client
        .connect_timeout(Duration::from_secs(15))
        .timeout(RESPONSE_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none())
}

/// The authorities in a PEM file, in place of the system's.
pub(crate) fn trusting(client: ClientBuilder, file: Option<&str>) -> crate::Result<Client> {
    let mut client = client;
    if let Some(file) = file {
        let pem =
            std::fs::read(file).map_err(Error::io("read the cloud's authorities in", file))?;
        let roots = reqwest::Certificate::from_pem_bundle(&pem).ok().filter(|it| !it.is_empty());
        client = client.tls_certs_only(
            roots.ok_or_else(|| Error::Site(format!("{file} has no certificate in PEM").into()))?,
        );
    }
    client.build().map_err(|error| Error::Site(format!("cannot set up HTTPS: {error}").into()))
}
