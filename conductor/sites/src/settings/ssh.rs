//! Reads a site's `ssh` settings, and the `hosts` of a `static` site.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use ancor_compiler::arml::read_resources;
use ancor_compiler::requirement::Needs;
use ancor_compiler::yaml::{Entry, Fields, Reader};
use ipnet::Ipv4Net;

use super::values::{address, list, port, strings};

#[derive(Clone, Debug, Default)]
pub struct Ssh {
    /// The user on `static` hosts. Cloud instances have a user and a key that ancor creates.
    pub user: Option<String>,
    pub port: Option<u16>,
    /// The key for `static` hosts and the jump host. Without one, ssh uses its agent and `~/.ssh`.
    pub key_file: Option<PathBuf>,
    pub jump: Option<Endpoint>,
    /// The file in which ancor stores the keys of `static` hosts and of the jump host.
    pub known_hosts: PathBuf,
    /// On a cloud, the ranges that may connect to sshd.
    pub from: Vec<Ipv4Net>,
    /// On a cloud, additional public keys for ancor's user.
    pub authorized_keys: Vec<String>,
}

/// An SSH server.
#[derive(Clone, Debug, Default)]
pub struct Endpoint {
    pub user: Option<String>,
    /// A name or an address.
    pub host: String,
    pub port: Option<u16>,
    /// The key's type, a space, and the key in base64.
    pub host_key: Option<String>,
}

#[derive(Clone, Debug)]
pub struct PoolSite {
    pub ssh: Ssh,
    pub hosts: Vec<Host>,
    /// Whether a host may run several instances.
    pub share_hosts: bool,
}

#[derive(Clone, Debug)]
pub struct Host {
    pub endpoint: Endpoint,
    pub zone: Option<String>,
    pub public_address: Option<Ipv4Addr>,
    pub labels: BTreeMap<String, String>,
    /// The resources that instances may use, in place of those that the host reports.
    pub resources: Needs,
}

const HOST_KEYS: [&str; 6] = ["zone", "public_address", "labels", "cpu", "memory", "disk"];
const ENDPOINT_KEYS: [&str; 4] = ["address", "user", "port", "host_key"];

pub(super) fn read<'a>(
    reader: &mut Reader<'a>,
    site: &Fields<'a>,
    folder: &Path,
    is_cloud: bool,
) -> Ssh {
    let known_hosts = folder.join("known_hosts");
    let Some(entry) = site.get("ssh") else { return Ssh { known_hosts, ..Ssh::default() } };
    let own = if is_cloud { ["from", "authorized_keys"] } else { ["user", "port"] };
    let fields = reader.fields(entry, "`ssh`", &[own, ["key_file", "jump"]].concat());
    let in_home = |path: &str| Some(std::env::home_dir()?.join(path.strip_prefix("~/")?));
    let resolve = |path: String| in_home(&path).unwrap_or(folder.join(path));
    let from = list(reader, fields.get("from"), |reader, item| match reader.text(item)?.parse() {
        Ok(range) => Some(Ipv4Net::trunc(&range)),
        Err(_) => address(reader, item).map(Ipv4Net::from),
    });
    Ssh {
        from,
        user: fields.get("user").and_then(|it| user(reader, it)),
        port: port(reader, &fields),
        key_file: reader.string(&fields, "key_file").map(resolve),
        jump: fields.get("jump").and_then(|it| Some(endpoint(reader, it, &[])?.0)),
        known_hosts,
        authorized_keys: strings(reader, &fields, "authorized_keys"),
    }
}

pub(super) fn read_pool<'a>(
    reader: &mut Reader<'a>,
    site: &Entry<'a>,
    fields: &Fields<'a>,
    folder: &Path,
) -> PoolSite {
    let listed = reader.required(site, fields, "hosts", "[192.0.2.10, 192.0.2.11]");
    let mut hosts: Vec<Host> = Vec::new();
    for item in listed.map(|it| reader.items(it)).unwrap_or_default() {
        let Some((endpoint, fields)) = endpoint(reader, &item, &HOST_KEYS) else {
            continue;
        };
        if hosts.iter().any(|it| it.endpoint.host == endpoint.host) {
            reader
                .error("name-clash", item.span(), format!("`{}` is listed twice", endpoint.host))
                .with_help("remove the duplicate. To run several instances on a host, set `share_hosts: true`");
        }
        let zone = fields.as_ref().and_then(|it| reader.string(it, "zone"));
        let public_address =
            fields.as_ref().and_then(|it| address(reader, it.get("public_address")?));
        let labels =
            fields.as_ref().map(|it| reader.texts_by_key(it, "labels")).unwrap_or_default();
        let resources = fields.map(|it| read_resources(reader, &it)).unwrap_or_default();
        hosts.push(Host { endpoint, zone, public_address, labels, resources });
    }
    let share_hosts = fields.get("share_hosts").and_then(|it| reader.boolean(it)) == Some(true);
    PoolSite { ssh: read(reader, fields, folder, false), hosts, share_hosts }
}

/// Reads `[USER@]HOST[:PORT]`, or a mapping that may also have the keys in `extra_keys`.
fn endpoint<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    extra_keys: &[&str],
) -> Option<(Endpoint, Option<Fields<'a>>)> {
    if !entry.node.is_map() {
        return Some((destination(reader, entry)?, None));
    }
    let fields = reader.fields(entry, "a host", &[&ENDPOINT_KEYS, extra_keys].concat());
    let address = reader.required(entry, &fields, "address", "192.0.2.10")?;
    let mut endpoint = destination(reader, address)?;
    endpoint.user = fields.get("user").and_then(|it| user(reader, it)).or(endpoint.user);
    endpoint.port = port(reader, &fields).or(endpoint.port);
    if let Some(entry) = fields.get("host_key") {
        let words: Vec<_> = reader.text(entry)?.split_whitespace().take(2).collect();
        if !matches!(words[..], [kind, key] if kind.contains('-') && key.starts_with("AAAA")) {
            reader
                .error("bad-key", entry.span(), "this is not a host's public key".into())
                .with_help("give the text of its /etc/ssh/ssh_host_ed25519_key.pub");
        }
        endpoint.host_key = Some(words.join(" "));
    }
    Some((endpoint, Some(fields)))
}

fn destination<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<Endpoint> {
    let text = reader.text(entry)?;
    let (user, rest) = text.rsplit_once('@').map_or((None, text), |it| (Some(it.0), it.1));
    let (host, port) = rest.split_once(':').map_or((rest, None), |it| (it.0, Some(it.1)));
    let port = port.map(|port| port.parse().unwrap_or(0));
    if !is_safe_argument(host) || !user.is_none_or(is_safe_argument) || port == Some(0) {
        reader.error("bad-address", entry.span(), format!("`{text}` is not a host")).with_help(
            "write an IPv4 address or a name, as in `192.0.2.10` or `deploy@host.example.org:2222`",
        );
        return None;
    }
    Some(Endpoint { user: user.map(String::from), host: host.into(), port, host_key: None })
}

fn user<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<String> {
    let text = reader.text(entry)?;
    if !is_safe_argument(text) {
        let message = format!("`{text}` cannot be a user");
        reader.error("bad-name", entry.span(), message).with_help("write it like `deploy`");
    }
    Some(text.into())
}

/// Whether ssh will use the text literally, and cannot mistake it for an option.
fn is_safe_argument(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c))
}
