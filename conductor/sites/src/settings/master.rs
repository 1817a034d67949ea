//! Reads a site's `puppet` settings.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ancor_compiler::yaml::{Entry, Reader};

use super::values::port;

/// The Puppet master that configures a site's instances, and ancor's credentials for its CA.
#[derive(Clone, Debug)]
pub struct PuppetMaster {
    /// A host name that is in the master's certificate.
    pub server: String,
    pub port: u16,
    /// The address of `server`, for sites where DNS does not resolve it.
    pub address: Option<IpAddr>,
    /// The Puppet environment, which is unrelated to ancor's environments.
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
    let port = port(reader, &fields).unwrap_or(8140);
    let address = fields.get("address").and_then(|entry| {
        let address = reader.text(entry)?.parse().ok();
        if address.is_none() {
            reader
                .error("bad-address", entry.span(), "this is not an IP address".into())
                .with_help("put a host name under `server`");
        }
        address
    });
    let server = reader.required(entry, &fields, "server", "puppet.example.org");
    // `server` and `environment` are written to puppet.conf without escaping.
    let mut word = |entry: &Entry<'a>, others: &str, example: &str| {
        let text = reader.text(entry)?;
        if text.is_empty() || !text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        {
            let message = format!("`{text}` cannot be a Puppet `{}`", entry.key);
            let help = format!("write it like `{example}`");
            reader.error("bad-name", entry.span(), message).with_help(help);
        }
        Some(text.to_owned())
    };
    let environment = fields.get("environment").and_then(|it| word(it, "_", "production"));
    Some(PuppetMaster {
        server: word(server?, ".-", "puppet.example.org")?,
        port,
        address,
        environment: environment.unwrap_or("production".into()),
        ca_file: ca_file?,
        cert_file: cert_file?,
        key_file: key_file?,
    })
}
