//! A site's `puppet`.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ancor_compiler::yaml::{Entry, Reader};

/// The Puppet master that configures a site's instances, and how ancor proves itself to its CA.
#[derive(Clone, Debug)]
pub struct PuppetMaster {
    /// A name in its certificate.
    pub server: String,
    pub port: u16,
    /// Where that name leads, if no DNS says so.
    pub address: Option<IpAddr>,
    /// Puppet's own kind of environment.
    pub environment: String,
    pub ca_file: PathBuf,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

pub(super) fn read<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    folder: &Path,
) -> Option<PuppetMaster> {
    let keys = ["server", "port", "address", "environment", "ca_file", "cert_file", "key_file"];
    let fields = reader.fields(entry, "`puppet`", &keys);
    let [ca_file, cert_file, key_file] = ["ca_file", "cert_file", "key_file"].map(|key| {
        let path = reader.required(entry, &fields, key, "PATH").and_then(|it| reader.text(it));
        path.map(|path| folder.join(path))
    });
    let port = fields.get("port").and_then(|it| reader.integer(it, "bad-port", 1..=65535));
    let address = fields.get("address").and_then(|entry| {
        let address = reader.text(entry)?.parse().ok();
        if address.is_none() {
            reader
                .error("bad-address", entry.span(), "this is not an IP address".into())
                .with_help("a name goes under `server`");
        }
        address
    });
    let server = reader.required(entry, &fields, "server", "puppet.example.org");
    // Both go into puppet.conf as they are.
    let mut word = |entry: &Entry<'a>, others: &str, example: &str| {
        let text = reader.text(entry)?;
        if text.is_empty() || !text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        {
            reader
                .error(
                    "bad-name",
                    entry.span(),
                    format!("`{text}` cannot be a Puppet `{}`", entry.key),
                )
                .with_help(format!("write it like `{example}`"));
        }
        Some(text.to_owned())
    };
    let environment = fields.get("environment").and_then(|it| word(it, "_", "production"));
    Some(PuppetMaster {
        server: word(server?, ".-", "puppet.example.org")?,
        port: port.map_or(8140, |port| port as u16),
        address,
        environment: environment.unwrap_or("production".into()),
        ca_file: ca_file?,
        cert_file: cert_file?,
        key_file: key_file?,
    })
}
