//! Runs `ancor serve` as a child process, and sends requests to it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reqwest::Certificate;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{DEADLINE, Home, eventually, succeeded};

/// A running server. Dropping this value kills the server with SIGKILL.
pub struct Server {
    process: Child,
    log: NamedTempFile,
    /// The announcement that the server prints once it is listening.
    pub announcement: Value,
    /// A client that uses the first token, if this server's home has it.
    pub api: Api,
}

#[derive(Clone)]
pub struct Api {
    http: Client,
    pub url: String,
    pub token: Option<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    /// The parsed body, or null if the body is not JSON.
    pub json: Value,
}

impl Server {
    /// Starts a server on a free loopback port.
    pub fn start(home: &Home, options: &str) -> Self {
        Self::run(home.command(&format!("serve --listen 127.0.0.1:0 {options}")))
    }

    pub fn run(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.arg("--json").stdout(Stdio::piped()).stderr(File::create(&log).unwrap());
        let mut process = command.spawn().unwrap();
        let said = serde_json::Deserializer::from_reader(process.stdout.take().unwrap());
        let said = said.into_iter::<Value>().next().and_then(Result::ok).unwrap_or_default();
        let home = command.get_envs().find(|(name, _)| *name == "ANCOR_HOME").unwrap().1.unwrap();
        let token = fs::read_to_string(PathBuf::from(home).join("first-token")).ok();

        let api = Api {
            http: client(""),
            url: said["url"].as_str().unwrap_or_default().into(),
            token: token.map(|it| it.trim().into()),
        };
        let this = Self { process, log, announcement: said, api };
        assert!(!this.api.url.is_empty(), "it did not start");
        this
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn signal(&self, name: &str) {
        signal(&self.process, name);
    }

    pub fn has_ended_well(&mut self) -> bool {
        self.process.wait().unwrap().success()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("the end of the log of {}:\n{end}", self.api.url);
        }
    }
}

fn client(authorities: &str) -> Client {
    let roots = Certificate::from_pem_bundle(authorities.as_bytes()).unwrap();
    Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_certs_only(roots)
        .timeout(DEADLINE)
        .build()
        .unwrap()
}

pub fn signal(process: &Child, name: &str) {
    let line = format!("kill -s {name} {}", process.id());
    succeeded(Command::new("sh").args(["-c", &line]).output().unwrap());
}

impl Api {
    pub fn with(&self, token: Option<&str>) -> Self {
        Self { token: token.map(String::from), ..self.clone() }
    }

    pub fn trusting(&self, authorities: &str) -> Self {
        Self { http: client(authorities), ..self.clone() }
    }

    /// Returns a client for the same server with a new token. The token has the given scopes, and
    /// covers one environment or, with `None`, all of them.
    pub fn granted(&self, scopes: &[&str], environment: Option<&str>) -> Self {
        let grant =
            json!({ "name": scopes.join("+"), "scopes": scopes, "environment": environment });
        self.with(self.send("POST /v1/tokens", grant).expect(201)["token"].as_str())
    }

    /// Builds an `ancor` command from the words of `line` that uses this server and has no local
    /// state.
    pub fn command(&self, home: &Home, line: &str) -> Command {
        let mut command = home.command(line);
        command.env("ANCOR_SERVER", &self.url).env("ANCOR_HOME", home.path("unused"));
        command.envs(self.token.iter().map(|token| ("ANCOR_TOKEN", token)));
        command
    }

    /// Builds a request with this client's token. `route` is a method and a path, like `GET /v1`.
    pub fn request(&self, route: &str) -> RequestBuilder {
        let (method, path) = route.split_once(' ').unwrap();
        let request = self.http.request(method.parse().unwrap(), format!("{}{path}", self.url));
        self.token.iter().fold(request, RequestBuilder::bearer_auth)
    }

    pub fn call(&self, route: &str) -> Answer {
        Answer::to(self.request(route))
    }

    pub fn send(&self, route: &str, body: Value) -> Answer {
        Answer::to(self.request(route).json(&body))
    }

    pub fn post(&self, path: &str, kind: &str, body: &str) -> Answer {
        let request = self.request(&format!("POST {path}")).header("content-type", kind);
        Answer::to(request.body(body.to_owned()))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}")).expect(200)
    }

    /// Starts a change to `production`.
    #[track_caller]
    pub fn begin(&self, action: Value) {
        self.send("POST /v1/environments/production/changes", json!({ "action": action }))
            .expect(202);
    }

    #[track_caller]
    pub fn await_state(&self, state: &str) -> Value {
        let mut shown = Value::Null;
        eventually(|| {
            shown = self.get("/v1/environments/production");
            shown["locked"] == false && (shown["state"] == state || !shown["error"].is_null())
        });
        assert_eq!(shown["state"], state, "{shown:#}");
        shown
    }

    /// Opens an event stream, and yields the data of each server-sent event.
    pub fn events(&self, path: &str) -> impl Iterator<Item = Value> + use<> {
        let lines = BufReader::new(self.request(&format!("GET {path}")).send().unwrap()).lines();
        let lines = lines.map_while(Result::ok);
        lines.filter_map(|line| Some(serde_json::from_str(line.strip_prefix("data: ")?).unwrap()))
    }
}

impl Answer {
    pub fn to(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let is_endless = headers.get("content-type").is_some_and(|it| it == "text/event-stream");
        let text = if is_endless { String::new() } else { response.text().unwrap() };
        Self { status, headers, json: serde_json::from_str(&text).unwrap_or_default(), text }
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        if status >= 400 {
            assert_eq!(self.headers["content-type"], "application/problem+json");
            assert_eq!(self.json["status"], status);
        }
        self.json
    }
}

/// Creates a certificate authority in `ca.pem`, and uses it to issue `cert.pem` and `key.pem` for a
/// server at `address`.
pub fn write_certificates(home: &Home, address: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "ancor's tests");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let own = CertificateParams::new([address.to_owned()]).unwrap().signed_by(&key, &authority);
    home.write("ca.pem", &authority.pem());
    home.write("cert.pem", &own.unwrap().pem());
    home.write("key.pem", &key.serialize_pem());
}
