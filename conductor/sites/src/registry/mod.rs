//! Asks an image registry what a tag stands for, and how an image is configured.
//!
//! Engines pull the images themselves. This client lets ancor plan with no engine, as on a cloud.

mod error;
mod login;

use std::collections::BTreeMap;
use std::time::Duration;

use ancor_compiler::requirement::ImageReference;
use aws_lc_rs::digest::{SHA256, digest};
use ipnet::IpNet;
use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{Certificate, Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

use self::error::{Problem, RegistryError};
pub(crate) use self::login::Login;
use crate::docker_settings::read_json;
use crate::error::{Result, SharedError};
use crate::http;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the digest of the manifest that the reference names now.
pub async fn digest_of(image: &str) -> Result<String> {
    let mut repository = Repository::open(image).await?;
    let path = format!("manifests/{}", repository.version());
    // Docker Hub counts a GET as a pull, and limits those.
    let response = repository.request(Method::HEAD, &path).await?;
    let header = response.headers().get("docker-content-digest").and_then(|it| it.to_str().ok());
    if let Some(digest) = header.filter(|it| ImageReference::is_digest(it)) {
        return Ok(digest.into());
    }
    let hash = digest(&SHA256, &repository.read(&path).await?);
    Ok(hash.as_ref().iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}")))
}

/// Returns the image's `config`, which has keys such as `ExposedPorts` and `Healthcheck`.
pub async fn config_of(image: &str) -> Result<Value> {
    let mut repository = Repository::open(image).await?;
    let mut manifest = repository.json(&format!("manifests/{}", repository.version())).await?;
    let mut platforms = manifest["manifests"].as_array().into_iter().flatten();
    if let Some(linux) = platforms.find(|it| it["platform"]["os"] == "linux") {
        manifest = repository.json(&format!("manifests/{}", repository.digest_in(linux)?)).await?;
    }
    let blob = format!("blobs/{}", repository.digest_in(&manifest["config"])?);
    Ok(repository.json(&blob).await?["config"].take())
}

struct Repository {
    image: String,
    reference: ImageReference,
    client: Client,
    login: Option<Login>,
    scheme: &'static str,
    /// What the registry has asked for.
    authorization: Option<Authorization>,
}

enum Authorization {
    Basic,
    Bearer(String),
}

impl Repository {
    async fn open(image: &str) -> Result<Self> {
        let invalid = || RegistryError { image: image.into(), problem: Problem::NotAReference };
        let reference = ImageReference::parse(image).ok_or_else(invalid)?;
        // A blob is often at another host. The client sends no credentials there.
        let mut client = http::client().timeout(TIMEOUT).redirect(Default::default());
        for folder in ["/etc/docker/certs.d", "/etc/containers/certs.d"] {
            let files = std::fs::read_dir(format!("{folder}/{}", reference.registry));
            let files = files.into_iter().flatten().flatten().map(|it| it.path());
            for file in files.filter(|it| it.extension().is_some_and(|it| it == "crt")) {
                let roots = Certificate::from_pem_bundle(&std::fs::read(file).unwrap_or_default());
                client = client.tls_certs_merge(roots.unwrap_or_default());
            }
        }
        let (client, login) =
            (client.build().map_err(SharedError::Https)?, Login::for_image(image).await?);
        Ok(Self {
            image: image.into(),
            reference,
            client,
            login,
            scheme: "https",
            authorization: None,
        })
    }

    fn version(&self) -> &str {
        self.reference.digest.as_ref().unwrap_or(&self.reference.tag)
    }

    fn fail(&self, problem: Problem) -> RegistryError {
        RegistryError { image: self.image.clone(), problem }
    }

    fn digest_in<'v>(&self, descriptor: &'v Value) -> Result<&'v str> {
        let digest = descriptor["digest"].as_str().filter(|it| ImageReference::is_digest(it));
        Ok(digest.ok_or_else(|| self.fail(Problem::NotAnImage))?)
    }

    async fn read(&mut self, path: &str) -> Result<Vec<u8>> {
        let body = self.request(Method::GET, path).await?.bytes().await;
        Ok(body.map_err(|it| self.fail(Problem::unreachable(&it)))?.into())
    }

    async fn json(&mut self, path: &str) -> Result<Value> {
        let body = self.read(path).await?;
        Ok(serde_json::from_slice(&body).map_err(|_| self.fail(Problem::NotAnImage))?)
    }

    async fn request(&mut self, method: Method, path: &str) -> Result<Response> {
        let mut sent = self.send(&method, path).await;
        if sent.as_ref().is_err_and(|it| it.is_connect() && !it.is_timeout())
            && self.scheme == "https"
            && self.trust().await? != Trust::Public
        {
            self.scheme = "http";
            // A registry that has only TLS answers with 400, and then the first error is the cause.
            let plain = self.send(&method, path).await.ok();
            sent = plain.filter(|it| it.status() != StatusCode::BAD_REQUEST).map_or(sent, Ok);
        }
        let mut response = sent.map_err(|it| self.fail(Problem::unreachable(&it)))?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = response.headers().get(WWW_AUTHENTICATE);
            self.log_in(challenge.and_then(|it| it.to_str().ok()).unwrap_or_default()).await?;
            let again = self.send(&method, path).await;
            response = again.map_err(|it| self.fail(Problem::unreachable(&it)))?;
        }
        self.require_success(response)
    }

    fn require_success(&self, response: Response) -> Result<Response> {
        let registry = self.reference.registry.clone();
        let problem = match response.status() {
            status if status.is_success() => return Ok(response),
            StatusCode::NOT_FOUND => Problem::NotFound,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Problem::Denied { registry },
            status => Problem::Status(status),
        };
        Err(self.fail(problem).into())
    }

    async fn send(&self, method: &Method, path: &str) -> reqwest::Result<Response> {
        let ImageReference { registry, repository, .. } = &self.reference;
        let is_hub = registry == ImageReference::DOCKER_HUB;
        let host = if is_hub { "registry-1.docker.io" } else { registry };
        let url = format!("{}://{host}/v2/{repository}/{path}", self.scheme);
        let request = self.client.request(method.clone(), url).header(ACCEPT, MANIFEST_TYPES);
        match &self.authorization {
            Some(Authorization::Bearer(token)) => request.bearer_auth(token).send().await,
            Some(Authorization::Basic) => self.with_password(request).send().await,
            None => request.send().await,
        }
    }

    fn with_password(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.login {
            Some(Login { username: Some(name), password, .. }) => {
                request.basic_auth(name, password.as_ref())
            }
            _ => request,
        }
    }

    async fn log_in(&mut self, challenge: &str) -> Result<()> {
        // A challenge is like `Bearer realm="URL",service="NAME"`.
        let parts: Vec<_> = challenge.split('"').collect();
        let pairs = parts
            .chunks_exact(2)
            .filter_map(|it| Some((it[0].trim_end_matches('=').rsplit([' ', ',']).next()?, it[1])));
        let settings: BTreeMap<_, _> = pairs.collect();
        let is_bearer = challenge.to_ascii_lowercase().starts_with("bearer");
        let realm = settings.get("realm").filter(|_| is_bearer).and_then(|it| Url::parse(it).ok());
        let is_plain =
            self.scheme == "http" || realm.as_ref().is_some_and(|it| it.scheme() == "http");
        if is_plain && self.login.is_some() && self.trust().await? != Trust::Insecure {
            let registry = self.reference.registry.clone();
            return Err(self.fail(Problem::LoginInTheClear { registry }).into());
        }
        let Some(realm) = realm else {
            self.authorization = Some(Authorization::Basic);
            return Ok(());
        };
        let scope = format!("repository:{}:pull", self.reference.repository);
        let query = [("service", *settings.get("service").unwrap_or(&"")), ("scope", &scope)];
        let request = match self.login.as_ref().and_then(|it| it.identity_token.as_deref()) {
            Some(token) => {
                let mut form = form_urlencoded::Serializer::new(String::new());
                let grant = [("grant_type", "refresh_token"), ("client_id", "ancor")];
                form.extend_pairs(query).extend_pairs(grant).append_pair("refresh_token", token);
                let post = self.client.post(realm).body(form.finish());
                post.header("content-type", "application/x-www-form-urlencoded")
            }
            None => self.with_password(self.client.get(realm).query(&query)),
        };
        let response = request.send().await.map_err(|it| self.fail(Problem::unreachable(&it)))?;
        let answer: Value = self.require_success(response)?.json().await.unwrap_or_default();
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        self.authorization = token.map(|it| Authorization::Bearer(it.into()));
        Ok(())
    }

    async fn trust(&self) -> Result<Trust> {
        let registry = &self.reference.registry;
        let host = registry.split(':').next().unwrap_or_default();
        let daemon: Value = read_json("/etc/docker/daemon.json".as_ref())?;
        let listed = daemon["insecure-registries"].as_array().into_iter().flatten();
        let listed: Vec<_> = listed.filter_map(Value::as_str).collect();
        let found = tokio::net::lookup_host((host, 0)).await.into_iter().flatten();
        let of_address = |address: std::net::IpAddr| {
            let mut ranges = listed.iter().filter_map(|it| it.parse::<IpNet>().ok());
            let is_listed =
                listed.contains(&registry.as_str()) || ranges.any(|it| it.contains(&address));
            match address {
                _ if is_listed || address.is_loopback() => Trust::Insecure,
                std::net::IpAddr::V4(it) if !crate::host::is_global(it) => Trust::Private,
                _ => Trust::Public,
            }
        };
        Ok(found.map(|it| of_address(it.ip())).min().unwrap_or(Trust::Public))
    }
}

/// What ancor may do with a registry that has no TLS.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trust {
    /// Nothing.
    Public,
    /// Read from it without a login, because it has a private address.
    Private,
    /// Also log in, because it is on this machine or among Docker's `insecure-registries`.
    Insecure,
}
