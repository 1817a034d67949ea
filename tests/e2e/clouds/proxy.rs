//! An HTTP proxy for one host. It can throttle requests, fail them, and drop their responses.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::support::Home;

/// Produces the response, given a request and a function that forwards it.
type Rewrite = Arc<dyn Fn(&str, &dyn Fn() -> String) -> String + Send + Sync>;

#[derive(Default)]
struct State {
    /// The state of a seeded random generator, while faults are enabled.
    dice: Option<u64>,
    rewrite: Option<Rewrite>,
    page: Option<usize>,
    met: BTreeMap<&'static str, usize>,
    requests: Vec<String>,
}

pub struct Proxy(Arc<Mutex<State>>);

impl Proxy {
    pub fn start(home: &mut Home, host: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        home.set("HTTP_PROXY", &format!("http://{}", listener.local_addr().unwrap()));
        let (state, host) = (Arc::<Mutex<State>>::default(), host.to_owned());
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (state, host) = (shared.clone(), host.clone());
                thread::spawn(move || serve(client, &host, &state));
            }
        });
        Self(state)
    }

    pub fn set_faults(&self, are_on: bool) {
        self.0.lock().unwrap().dice = are_on.then_some(2014);
    }

    pub fn rewrite(
        &self,
        rewrite: impl Fn(&str, &dyn Fn() -> String) -> String + Send + Sync + 'static,
    ) {
        self.0.lock().unwrap().rewrite = Some(Arc::new(rewrite));
    }

    /// Adds a page size to each request that lists EC2 instances.
    pub fn page_by(&self, size: usize) {
        self.0.lock().unwrap().page = Some(size);
    }

    /// Returns the requests received since the previous call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap().requests)
    }

    #[track_caller]
    pub fn assert_every_fault_was_met(&self) {
        let met = &self.0.lock().unwrap().met;
        println!("{met:?}");
        assert!(
            ["429", "500", "503", "lost", "lost boot"].iter().all(|it| met.contains_key(it)),
            "{met:?}"
        );
    }
}

pub fn answer(status: &str, body: &str) -> String {
    format!(
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// Forwards a request, and edits the body of the response.
pub fn edited(send: &dyn Fn() -> String, edit: impl FnOnce(&str) -> String) -> String {
    let reply = send();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    let kept = head.lines().filter(|it| !it.to_lowercase().starts_with("content-length:"));
    let body = edit(body);
    format!("{}\r\nContent-Length: {}\r\n\r\n{body}", Vec::from_iter(kept).join("\r\n"), body.len())
}

fn serve(mut client: TcpStream, host: &str, state: &Mutex<State>) -> Option<()> {
    let (mut reader, mut head) = (BufReader::new(client.try_clone().ok()?), String::new());
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|&read| read > 0)?;
    }
    let length = head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    if let Some(size) =
        state.lock().unwrap().page.filter(|_| body.starts_with(b"Action=DescribeInstances&"))
    {
        let before = format!("content-length: {}", body.len());
        body.extend(format!("&MaxResults={size}").bytes());
        head = head.replace(&before, &format!("content-length: {}", body.len()));
    }
    let (method, rest) = head.split_once(" http://")?;
    let (authority, rest) =
        rest.split_once('/').filter(|it| it.0.split(':').next() == Some(host))?;
    let request = format!(
        "{method} /{}\r\nconnection: close\r\n\r\n{}",
        rest.trim_end(),
        String::from_utf8_lossy(&body)
    );
    let send = || {
        let (mut server, mut answer) = (TcpStream::connect(authority).unwrap(), Vec::new());
        server.write_all(request.as_bytes()).unwrap();
        let _ = server.read_to_end(&mut answer);
        String::from_utf8_lossy(&answer).into_owned()
    };

    let (fault, rewrite) = {
        let mut state = state.lock().unwrap();
        state.requests.push(request.clone());
        state.dice = state
            .dice
            .map(|it| it.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
        let is_boot =
            request.starts_with("POST /v2.1/servers ") || request.contains("Action=RunInstances");
        let makes = (method == "POST" && !request.contains("Action=Describe"))
            && !request.contains("/auth/tokens");
        // For half of the failing create requests, the request is carried out and only the response
        // is lost.
        let fault = state.dice.and_then(|it| match (it >> 33) % 32 {
            0 => Some("429"),
            1 => Some("500"),
            2 => Some("503"),
            3 => Some("lost"),
            4..20 if makes => Some(if is_boot { "lost boot" } else { "lost" }),
            _ => None,
        });
        fault.into_iter().for_each(|it| *state.met.entry(it).or_default() += 1);
        (fault, state.rewrite.clone())
    };
    let reply = match (fault, rewrite) {
        (Some("429"), _) => answer("429 Too Many Requests", ""),
        (Some("503"), _) => answer("503 Service Unavailable", "<html>Try later</html>"),
        (Some("500"), _) => (send(), answer("500 Internal Server Error", "")).1,
        (Some(_), _) => (send(), String::new()).1,
        (None, Some(rewrite)) => rewrite(&request, &send),
        (None, None) => send(),
    };
    client.write_all(reply.as_bytes()).ok()
}
