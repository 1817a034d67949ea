//! Reads the `notify` section of `ancor.yaml`, which lists webhooks and e-mail recipients.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ancor_compiler::diagnostic::Span;
use ancor_compiler::yaml::{Entry, Fields, Reader};
use lettre::message::Mailbox;
use reqwest::Url;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub struct Recipient {
    pub route: Route,
    /// An empty list of topics or environments matches all of them.
    pub topics: Vec<Topic>,
    pub environments: Vec<String>,
}

#[derive(Clone, Debug)]
pub enum Route {
    Webhook { url: Url, secret_file: Option<PathBuf> },
    Mail(Mail),
}

#[derive(Clone, Debug)]
pub struct Mail {
    pub to: Mailbox,
    pub from: Mailbox,
    pub host: String,
    pub port: u16,
    pub tls: Tls,
    /// The user name, and the file that holds the password.
    pub login: Option<(String, PathBuf)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tls {
    Start,
    Implicit,
    None,
}

pub(super) fn read<'a>(reader: &mut Reader<'a>, item: &Entry<'a>, folder: &Path) -> Vec<Recipient> {
    let keys = ["webhook", "secret_file", "email", "from", "smtp", "tls", "user", "password_file"];
    let fields =
        reader.fields(item, "a notification", &[&keys[..], &["events", "environments"]].concat());
    let mut list = |key: &'static str| {
        let items = fields.get(key).map(|it| reader.items(it)).unwrap_or_default();
        if let Some(entry) = fields.get(key).filter(|_| items.is_empty()) {
            let help = "list some, or leave it out";
            reject(reader, entry.span(), &format!("`{key}` is empty"), help);
        }
        items
    };
    let (events, environments, addresses) = (list("events"), list("environments"), list("email"));
    let topic =
        |it: &Entry<'a>| reader.word(&Entry { key: "event", ..*it }, "bad-notify", &Topic::WORDS);
    let topics: Vec<_> = events.iter().filter_map(topic).collect();
    let environments: Vec<String> =
        environments.iter().filter_map(|it| Some(reader.text(it)?.into())).collect();

    let (misplaced, routes) = match (fields.get("webhook"), fields.get("email")) {
        (Some(entry), _) => {
            let secret_file = reader.string(&fields, "secret_file").map(|it| folder.join(it));
            let route = webhook_url(reader, entry).map(|url| Route::Webhook { url, secret_file });
            (&keys[2..], Vec::from_iter(route))
        }
        (None, Some(_)) => {
            (&keys[..2], mails(reader, item, &fields, &addresses, folder).unwrap_or_default())
        }
        (None, None) => {
            if !fields.has_errors() {
                let help = "give it a `webhook` or an `email`";
                reject(reader, item.span(), "this notification goes nowhere", help);
            }
            return Vec::new();
        }
    };
    for entry in misplaced.iter().filter_map(|key| fields.get(key)) {
        let message = format!("`{}` is for the other kind of notification", entry.key);
        let help = "make a webhook and an e-mail two items of the list";
        reject(reader, entry.key_span, &message, help);
    }
    let recipient =
        |route| Recipient { route, topics: topics.clone(), environments: environments.clone() };
    routes.into_iter().map(recipient).collect()
}

fn reject(reader: &mut Reader, span: Span, message: &str, help: &str) {
    reader.error("bad-notify", span, message.into()).with_help(help);
}

fn webhook_url<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<Url> {
    let url =
        Url::parse(reader.text(entry)?).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
    if url.is_none() {
        let help = "write it like `https://chat.example.org/hook`";
        reject(reader, entry.span(), "this is not a webhook's URL", help);
    }
    url
}

fn mails<'a>(
    reader: &mut Reader<'a>,
    item: &Entry<'a>,
    fields: &Fields<'a>,
    addresses: &[Entry<'a>],
    folder: &Path,
) -> Option<Vec<Route>> {
    let to: Vec<_> = addresses.iter().filter_map(|it| mailbox(reader, it)).collect();
    let from = reader.required(item, fields, "from", "ancor@example.org");
    let from = from.and_then(|it| mailbox(reader, it));
    let words = [("starttls", Tls::Start), ("implicit", Tls::Implicit), ("none", Tls::None)];
    let tls = fields.get("tls").and_then(|it| reader.word(it, "bad-notify", &words));
    let entry = reader.required(item, fields, "smtp", "mail.example.org:587")?;
    let server = Url::parse(&format!("smtp://{}", reader.text(entry)?.trim())).ok();
    let server = server
        .filter(|it| it.path().is_empty() && it.username().is_empty() && it.port() != Some(0));
    let Some((host, port)) = server.as_ref().and_then(|it| Some((it.host_str()?, it.port()?)))
    else {
        let help = "write it like `mail.example.org:587`";
        reject(reader, entry.span(), "this is not a host and a port", help);
        return None;
    };
    let host = host.trim_matches(['[', ']']);
    let is_local = is_loopback(host);
    let tls = tls.unwrap_or(match port {
        465 => Tls::Implicit,
        _ if is_local => Tls::None,
        _ => Tls::Start,
    });
    let mut login = None;
    if fields.get("user").or(fields.get("password_file")).is_some() {
        let user = reader.required(item, fields, "user", "ancor").and_then(|it| reader.text(it));
        let file =
            reader.required(item, fields, "password_file", "PATH").and_then(|it| reader.text(it));
        login = Some((user?.to_owned(), folder.join(file?)));
        if tls == Tls::None && !is_local {
            let help = "remove `tls: none`";
            reject(reader, entry.span(), "the password would cross the network unencrypted", help);
        }
    }
    let from = from?;
    let mail =
        |to| Mail { to, from: from.clone(), host: host.into(), port, tls, login: login.clone() };
    Some(to.into_iter().map(mail).map(Route::Mail).collect())
}

pub(crate) fn is_loopback(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

fn mailbox<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<Mailbox> {
    let text = reader.text(entry)?;
    let mailbox = text.trim().parse().ok();
    if mailbox.is_none() {
        let help = "write one like `ops@example.org`, and several as a list";
        reject(reader, entry.span(), &format!("`{text}` is not an e-mail address"), help);
    }
    mailbox
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Ready,
    Failed,
    Repaired,
    Scaled,
    Braked,
    Expiring,
    Expired,
    Requested,
    Denied,
}

impl Topic {
    pub(crate) const WORDS: [(&str, Self); 9] = [
        ("ready", Self::Ready),
        ("failed", Self::Failed),
        ("repaired", Self::Repaired),
        ("scaled", Self::Scaled),
        ("braked", Self::Braked),
        ("expiring", Self::Expiring),
        ("expired", Self::Expired),
        ("requested", Self::Requested),
        ("denied", Self::Denied),
    ];

    /// Whether a requester is notified too. The other topics concern only operators.
    pub(crate) fn is_for_requester(self) -> bool {
        matches!(self, Self::Ready | Self::Expiring | Self::Expired | Self::Denied)
    }
}
