//! A load generator that detects every dropped request. Its clients send fast and slow POSTs on
//! keep-alive connections, and never retry.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::{DEADLINE, eventually};

/// The request that a client repeats, and the text that each response must contain.
#[derive(Clone, Copy)]
pub struct Post {
    pub path: &'static str,
    /// The pause between the two halves of the body.
    pub pause: Duration,
    pub expected: &'static str,
}

/// A connection, and whether the server has announced that it will close it.
pub struct Connection(BufReader<TcpStream>, bool);

impl Connection {
    pub fn open(address: &str) -> io::Result<Self> {
        let stream =
            TcpStream::connect_timeout(&address.parse().unwrap(), Duration::from_secs(10))?;
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream), false))
    }

    /// Sends a request, and returns the body if the status is 200.
    pub fn request(
        &mut self,
        method: &str,
        path: &str,
        body: &str,
        pause: Duration,
    ) -> io::Result<String> {
        let rest = self.begin(method, path, body)?;
        thread::sleep(pause);
        self.finish(rest)
    }

    /// Sends a request's headers and the first half of its body, and returns the second half.
    pub fn begin<'a>(&mut self, method: &str, path: &str, body: &'a str) -> io::Result<&'a str> {
        let (first, rest) = body.split_at(body.len() / 2);
        let host = self.0.get_ref().peer_addr()?.to_string();
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}\r\n\
             Content-Type: application/x-www-form-urlencoded\r\n\r\n{first}",
            host.trim_end_matches(":80"),
            body.len()
        );
        self.0.get_mut().write_all(head.as_bytes()).map(|()| rest)
    }

    /// Sends the rest of a request, and returns the response's body if the status is 200.
    pub fn finish(&mut self, rest: &str) -> io::Result<String> {
        self.0.get_mut().write_all(rest.as_bytes())?;

        let status = self.line()?;
        let mut length = None;
        loop {
            match self.line()?.to_lowercase().split_once(": ") {
                Some(("content-length", value)) => length = value.parse().ok(),
                Some(("connection", "close")) => self.1 = true,
                Some(_) => {}
                None => break,
            }
        }
        let body = match length {
            Some(length) => self.bytes(length)?,
            None => self.chunks()?,
        };
        match status.split(' ').nth(1) {
            Some("200") => Ok(String::from_utf8_lossy(&body).into()),
            _ => Err(io::Error::other(status)),
        }
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().into()),
        }
    }

    fn bytes(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn chunks(&mut self) -> io::Result<Vec<u8>> {
        let mut body = Vec::new();
        loop {
            let length = usize::from_str_radix(&self.line()?, 16).map_err(io::Error::other)?;
            body.extend(self.bytes(length)?);
            self.line()?;
            if length == 0 {
                return Ok(body);
            }
        }
    }
}

pub fn get(address: &str, path: &str) -> io::Result<String> {
    Connection::open(address)?.request("GET", path, "", Duration::ZERO)
}

/// Returns how long a client pauses between requests. Clients that never pause would leave a small
/// machine no time to make the change, so a fast client is active for only a tenth of the time. A
/// slow client costs little, and almost always has a request in flight.
fn rest(post: &Post, took: Duration) -> Duration {
    let least = Duration::from_millis(10);
    if post.pause.is_zero() { (9 * took).clamp(least, Duration::from_millis(500)) } else { least }
}

/// Runs `change` while each of `clients` sends its request over and over. Returns the failures.
pub fn during(address: &str, clients: &[Post], change: impl FnOnce()) -> Vec<String> {
    let (over, failures) = (AtomicBool::new(false), Mutex::new(Vec::new()));
    let sent: Vec<_> = clients.iter().map(|_| AtomicUsize::new(0)).collect();
    let deadline = Instant::now() + Duration::from_secs(1800);
    let client = |post: &Post, sent: &AtomicUsize| {
        let mut kept = None;
        while !over.load(SeqCst) && Instant::now() < deadline {
            let began = Instant::now();
            let answer =
                kept.take().map_or_else(|| Connection::open(address), Ok).and_then(|mut it| {
                    Ok((it.request("POST", post.path, "note=under+load&item=tea", post.pause)?, it))
                });
            match answer {
                Ok((page, connection)) if page.contains(post.expected) => {
                    kept = Some(connection).filter(|it| !it.1)
                }
                Ok((page, _)) => failures.lock().unwrap().push(format!("a wrong page: {page}")),
                Err(error) => failures.lock().unwrap().push(error.to_string()),
            }
            sent.fetch_add(1, SeqCst);
            thread::sleep(rest(post, began.elapsed()));
        }
    };
    let one_more_round = || {
        let before: Vec<_> = sent.iter().map(|it| it.load(SeqCst)).collect();
        eventually(|| sent.iter().zip(&before).all(|(now, before)| now.load(SeqCst) > before + 1));
    };

    /// Stops the clients even if the change panics.
    struct End<'a>(&'a AtomicBool);
    impl Drop for End<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    thread::scope(|scope| {
        let _end = End(&over);
        for (post, sent) in clients.iter().zip(&sent) {
            scope.spawn(|| client(post, sent));
        }
        one_more_round();
        change();
        one_more_round();
    });
    let failures = failures.into_inner().unwrap();
    println!(
        "{} of {} requests failed",
        failures.len(),
        sent.iter().map(|it| it.load(SeqCst)).sum::<usize>()
    );
    failures
}
