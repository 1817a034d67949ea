//! The key that encrypts secrets in the store.

use std::path::Path;
use std::sync::Arc;

use ancor_sites::files;
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{Error, Result, random};

/// No reference to a channel's secret has a colon.
pub(crate) const SEALED: &str = "sealed:";

const SHORTEST_KEY: usize = 32;

#[derive(Clone)]
pub struct Key {
    cipher: Arc<LessSafeKey>,
    /// Where it came from, for messages.
    source: Arc<str>,
}

impl std::fmt::Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.source)
    }
}

impl Key {
    pub fn new(text: &[u8], source: &str) -> Result<Self> {
        let unfit = || {
            Error::Malformed(format!(
                "the key in {source} has under {SHORTEST_KEY} characters. Make one with `openssl rand -hex 32`"
            ).into())
        };
        let text =
            Some(text.trim_ascii()).filter(|it| it.len() >= SHORTEST_KEY).ok_or_else(unfit)?;
        let key = UnboundKey::new(&AES_256_GCM_SIV, digest(&SHA256, text).as_ref())
            .map_err(|_| unfit())?;
        Ok(Self { cipher: LessSafeKey::new(key).into(), source: source.into() })
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read(path).map_err(Error::io("read the key for secrets in", path))?;
        Self::new(&text, &path.to_string_lossy())
    }

    /// Of two processes that do this at once, both get the first one's.
    pub(crate) fn create(path: &Path) -> Result<Self> {
        files::create_once(path, &format!("{}\n", random::hex(4)))?;
        Self::read(path)
    }

    pub(crate) fn seal(&self, environment: &str, text: &str, salt: &str) -> Result<String> {
        let (mut bytes, environment) = (Vec::from(text), Aad::from(environment));
        let sealed = self.cipher.seal_in_place_append_tag(nonce(salt), environment, &mut bytes);
        sealed.map_err(|_| Error::Malformed("a secret is too long".into()))?;
        let colon = if salt.is_empty() { "" } else { ":" };
        Ok(format!("{SEALED}{salt}{colon}{}", BASE64_STANDARD.encode(bytes)))
    }

    pub(crate) fn open(&self, environment: &str, sealed: &str) -> Result<String> {
        let open = || {
            let sealed = sealed.strip_prefix(SEALED)?;
            let (salt, sealed) = sealed.split_once(':').unwrap_or(("", sealed));
            let mut bytes = BASE64_STANDARD.decode(sealed).ok()?;
            let text =
                self.cipher.open_in_place(nonce(salt), Aad::from(environment), &mut bytes).ok()?;
            String::from_utf8(text.into()).ok()
        };
        open().ok_or_else(|| {
            Error::Refused(format!(
                "the key in {} does not open the secrets of `{environment}`. Put back the one that sealed them",
                self.source
            ).into())
        })
    }
}

/// The start of the salt, filled up with zeros.
fn nonce(salt: &str) -> Nonce {
    let bytes = std::array::from_fn(|at| salt.as_bytes().get(at).copied().unwrap_or(0));
    Nonce::assume_unique_for_key(bytes)
}
