//! Derives Ed25519 keys from an environment's secret, so that no key has to be stored or fetched.

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair as _};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::error::SshError;
use crate::error::Result;

const KIND: &str = "ssh-ed25519";

pub(crate) struct KeyPair {
    /// In the format of `authorized_keys`.
    pub public: String,
    /// In the format that `ssh-keygen` writes.
    pub private: String,
}

impl KeyPair {
    pub fn derive(secret: &str, purpose: &str) -> Result<Self> {
        let seed =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), purpose.as_bytes());
        let pair =
            Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).map_err(SshError::KeyDerivation)?;
        let point = pair.public_key().as_ref();
        let public = strings(&[KIND.as_bytes(), point]);

        // See OpenSSH's PROTOCOL.key: two equal check numbers, the key, a comment, and padding.
        let mut secret =
            [&[0; 8], &public[..], &strings(&[&[seed.as_ref(), point].concat(), b""])].concat();
        secret.extend(1..=(secret.len().next_multiple_of(8) - secret.len()) as u8);
        let header = [&b"openssh-key-v1\0"[..], &strings(&[b"none", b"none", b""])].concat();
        let key_count = 1_u32.to_be_bytes().to_vec();
        let file = [header, key_count, strings(&[&public, &secret])].concat();
        let lines: String = file.chunks(48).map(|it| BASE64_STANDARD.encode(it) + "\n").collect();
        let label = "OPENSSH PRIVATE KEY";
        Ok(Self {
            public: format!("{KIND} {}", BASE64_STANDARD.encode(public)),
            private: format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n"),
        })
    }
}

/// Encodes each part as an SSH string: its length, and then its bytes.
fn strings(parts: &[&[u8]]) -> Vec<u8> {
    parts.iter().flat_map(|it| [&(it.len() as u32).to_be_bytes(), *it].concat()).collect()
}
