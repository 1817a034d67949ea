//! Builds the cloud-init user data with which a server boots.

use ancor_compiler::name::Digest;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::ssh::KeyPair;

pub(super) const USER: &str = "ancor";

/// Builds the user data for a server that ancor logs in to. The data sets the host key, so that
/// even the first login can verify the server.
pub(super) fn for_login(name: &str, host_key: &KeyPair, authorized: Vec<&str>) -> String {
    let config = json!({
        "hostname": name,
        "manage_etc_hosts": "localhost",
        "users": [{
            "name": USER,
            "shell": "/bin/sh",
            "lock_passwd": true,
            "sudo": "ALL=(ALL) NOPASSWD:ALL",
            "ssh_authorized_keys": authorized,
        }],
        "ssh_pwauth": false,
        "disable_root": true,
        "ssh_deletekeys": true,
        "ssh_keys": { "ed25519_private": host_key.private, "ed25519_public": host_key.public },
    });
    format!("#cloud-config\n{config:#}\n")
}

/// Combines a role's user data with a script that must run first.
pub(super) fn prepend_script(script: &str, own: &str) -> String {
    // Power off if the script fails. cloud-init would otherwise continue, and the role would write
    // its data to the root disk.
    let script = script.replacen(
        "set -eu\n",
        "set -eu\nlooks=999999\ntrap '[ $? = 0 ] || systemctl poweroff --force' EXIT\n",
        1,
    );
    let boundary = Digest::of_parts([script.as_str(), own]);
    let start = own.get(..13).unwrap_or_default().to_lowercase();
    let (head, own) = match start.as_str() {
        "content-type:" | "mime-version:" => ("", own.into()),
        // cloud-init detects the type of a plain part from its first line.
        _ => (
            "Content-Type: text/plain; charset=utf-8\nContent-Transfer-Encoding: base64\n\n",
            BASE64_STANDARD.encode(own),
        ),
    };
    format!(
        "Content-Type: multipart/mixed; boundary=\"{boundary}\"\nMIME-Version: 1.0\n\n\
         --{boundary}\nContent-Type: text/cloud-boothook\n\n{script}\n\
         --{boundary}\n{head}{own}\n--{boundary}--\n"
    )
}
