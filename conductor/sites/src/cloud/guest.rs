//! The user data with which a server boots.

use ancor_compiler::name::Digest;
use serde_json::json;

use crate::ssh::KeyPair;

pub(super) const USER: &str = "ancor";

/// For one that ancor logs in to. Its host key is known before it boots, so the first login is pinned too.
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

/// A role's own, after a script that runs before anything in it does.
pub(super) fn after_script(script: &str, own: &str) -> String {
    // cloud-init would go on after a failure, and the role would then write to the system's own disk.
    let script = script.replacen(
        "set -eu\n",
        "set -eu\nlooks=999999\ntrap '[ $? = 0 ] || systemctl poweroff --force' EXIT\n",
        1,
    );
    let script = script.as_str();
    let boundary = Digest::of_parts([script, own]);
    // cloud-init tells a plain part's kind from its first line.
    let is_mime = own
        .get(..13)
        .is_some_and(|it| ["content-type:", "mime-version:"].contains(&it.to_lowercase().as_str()));
    let head = if is_mime {
        ""
    } else {
        "Content-Type: text/plain; charset=utf-8\nContent-Transfer-Encoding: base64\n\n"
    };
    let own = if is_mime {
        own.into()
    } else {
        base64::Engine::encode(&base64::prelude::BASE64_STANDARD, own)
    };
    format!(
        "Content-Type: multipart/mixed; boundary=\"{boundary}\"\nMIME-Version: 1.0\n\n\
         --{boundary}\nContent-Type: text/cloud-boothook\n\n{script}\n\
         --{boundary}\n{head}{own}\n--{boundary}--\n"
    )
}
