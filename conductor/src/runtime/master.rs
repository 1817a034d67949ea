//! Issues and revokes instances' certificates through the CA of a site's Puppet master.
//!
//! The private key is generated on the instance and stays there. ancor submits the request with its
//! own client certificate, so nothing is autosigned and no other request is signed.

use std::error::Error as _;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::target::Placement;
use ancor_sites::settings::PuppetMaster;
use ancor_sites::transport::{Command, Transport, capture, command_failed};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Certificate, Client, Identity, Method, RequestBuilder, StatusCode};
use serde_json::{Value, json};

use crate::error::{Cause, Error, Result};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Master {
    settings: PuppetMaster,
    client: Client,
    authority: Vec<u8>,
}

/// A master, or the error that every step which needs that master fails with.
pub type MasterConnection = Result<Arc<Master>, Arc<Error>>;

impl Master {
    pub fn new(settings: &PuppetMaster) -> Result<Self> {
        let read = |path: &Path| std::fs::read(path).map_err(Error::io("read", path));
        let authority = read(&settings.ca_file)?;
        let roots = Certificate::from_pem_bundle(&authority).ok().filter(|it| !it.is_empty());
        let roots = roots.ok_or_else(|| MasterError::BadCaFile(settings.ca_file.clone()))?;
        let own = [read(&settings.key_file)?, read(&settings.cert_file)?].join(&b'\n');
        let not_a_pair = |_| MasterError::BadKeyFile(settings.key_file.clone());
        let mut client = Client::builder()
            .tls_certs_only(roots)
            .identity(Identity::from_pem(&own).map_err(not_a_pair)?)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(TIMEOUT);
        if let Some(address) = settings.address {
            client = client.resolve(&settings.server, SocketAddr::new(address, settings.port));
        }
        let client = client.build().map_err(not_a_pair)?;
        Ok(Self { client, settings: settings.clone(), authority })
    }

    /// Returns the master's name if its CA answers and lets ancor manage certificates.
    pub async fn check(&self) -> Result<String> {
        self.state("ancor-check").await.map(|_| self.name())
    }

    /// Points an instance's agent at the master, and gives it a certificate if it has none.
    /// The certificate has the instance's role as its `pp_role`, so a new role needs a new one.
    pub async fn set_up_agent(
        &self,
        transport: &dyn Transport,
        placement: &Placement,
        environment: Option<&str>,
    ) -> Result<()> {
        let PuppetMaster { server, port, address, .. } = &self.settings;
        let environment = environment.unwrap_or(&self.settings.environment);
        let (certname, role) = (placement.name.as_str(), placement.role.as_str());
        let address = address.map(|it| it.to_string()).unwrap_or_default();
        let script = &[ancor_sites::EDIT_SCRIPT, include_str!("enrol.sh")].concat();
        let shell = ["sh", "-c", script, "enrol"];
        let arguments =
            [transport.root(), certname, server, &port.to_string(), environment, &address, role];
        let command = Command::new(&[&shell[..], &arguments].concat());
        let answer = tokio::time::timeout(TIMEOUT, capture(transport, &command, &[])).await;
        let request = match answer.map_err(|_| MasterError::NoAnswer)?? {
            (0, printed) if printed.is_empty() => return Ok(()),
            (0, request) => request,
            (_, printed) => {
                return Err(command_failed(MasterError::AgentNotSetUp, &printed).into());
            }
        };

        // An existing request with this name is from an earlier try, or from someone else.
        self.revoke_certificate(certname).await?;
        let submit = self.request(Method::PUT, "certificate_request", certname);
        let submit = submit.header(CONTENT_TYPE, "text/plain").body(request);
        self.send(submit, "accept a certificate request").await?;
        self.set_state(certname, "signed", "sign a certificate request").await?;
        let fetch = self.request(Method::GET, "certificate", certname);
        let certificate = self.send(fetch, "return a certificate").await?.unwrap_or_default();
        let files = [("ca", File::new(&self.authority)), (certname, File::new(certificate))];
        let files = files.into_iter().map(|(name, file)| (format!("ssl/certs/{name}.pem"), file));
        Ok(transport.upload(&files.collect::<Bundle>()).await?)
    }

    /// Revokes a certificate and deletes it from the CA.
    pub async fn revoke_certificate(&self, certname: &str) -> Result<()> {
        match self.state(certname).await?.as_deref() {
            None => return Ok(()),
            Some("signed") => self.set_state(certname, "revoked", "revoke a certificate").await?,
            Some(_) => {}
        }
        let forget = self.request(Method::DELETE, "certificate_status", certname);
        self.send(forget, "delete a certificate").await.map(drop)
    }

    async fn state(&self, certname: &str) -> Result<Option<String>> {
        let ask = self.request(Method::GET, "certificate_status", certname);
        let Some(answer) = self.send(ask, "look up a certificate").await? else { return Ok(None) };
        let answer: Value = serde_json::from_str(&answer).unwrap_or_default();
        let state = answer["state"].as_str().ok_or_else(|| MasterError::NotACa(self.name()))?;
        Ok(Some(state.into()))
    }

    async fn set_state(&self, certname: &str, state: &str, action: &'static str) -> Result<()> {
        let put = self.request(Method::PUT, "certificate_status", certname);
        let answer = self.send(put.json(&json!({ "desired_state": state })), action).await?;
        let lost = || MasterError::Lost { master: self.name(), certname: certname.into() }.into();
        answer.map(drop).ok_or_else(lost)
    }

    fn name(&self) -> String {
        format!("the Puppet master {}:{}", self.settings.server, self.settings.port)
    }

    fn request(&self, method: Method, endpoint: &str, certname: &str) -> RequestBuilder {
        let PuppetMaster { server, port, .. } = &self.settings;
        let url = format!("https://{server}:{port}/puppet-ca/v1/{endpoint}/{certname}");
        let accepted =
            if endpoint == "certificate_status" { "application/json" } else { "text/plain" };
        self.client.request(method, url).header(ACCEPT, accepted)
    }

    /// Returns `None` for "not found". `action` completes "the master could not ...".
    async fn send(&self, request: RequestBuilder, action: &'static str) -> Result<Option<String>> {
        let failed = |cause| MasterError::Request { master: self.name(), action, cause }.into();
        let unanswered = |error: reqwest::Error| -> Error {
            let cause = std::iter::successors(error.source(), |&it| it.source()).last();
            failed(cause.map_or(error.to_string(), ToString::to_string).into())
        };
        let response = request.send().await.map_err(unanswered)?;
        let (status, body) = (response.status(), response.text().await.map_err(unanswered)?);
        match status {
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::FORBIDDEN => {
                Err(failed(MasterError::Forbidden(self.settings.cert_file.clone()).into()))
            }
            _ if status.is_success() => Ok(Some(body)),
            _ => Err(failed(MasterError::Status { status, body }.into())),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum MasterError {
    #[error("{0} is not a certificate in PEM; see the site's `puppet`")]
    BadCaFile(PathBuf),
    #[error("{0} is not the key of `cert_file` in PEM; see the site's `puppet`")]
    BadKeyFile(PathBuf),
    #[error("no answer from the instance")]
    NoAnswer,
    #[error("could not set up the Puppet agent")]
    AgentNotSetUp,
    #[error("{0} does not answer like a Puppet CA. Check the site's `puppet`")]
    NotACa(String),
    #[error("{master} no longer has the certificate or request of {certname}")]
    Lost { master: String, certname: String },
    #[error("{master} could not {action}: {cause}")]
    Request { master: String, action: &'static str, cause: Cause },
    #[error("it refuses {0}. Create a certificate with `puppetserver ca generate --ca-client`")]
    Forbidden(PathBuf),
    #[error("{status}: {body:.300}")]
    Status { status: StatusCode, body: String },
}

impl From<MasterError> for Error {
    fn from(error: MasterError) -> Self {
        Error::Site(error.into())
    }
}
