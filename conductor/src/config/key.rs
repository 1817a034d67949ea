//! The key that encrypts secrets in the store.

use std::path::Path;
use std::sync::Arc;

use ancor_sites::files;
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{Error, Result, random};

/// The prefix of an encrypted text. A reference to a channel's secret never contains a colon.
pub(crate) const SEALED: &str = "sealed:";

const MIN_KEY_BYTES: usize = 32;

#[derive(Clone)]
pub struct Key {
    cipher: Arc<LessSafeKey>,
    /// Where the key came from, for error messages.
    source: Arc<str>,
}

impl std::fmt::Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.source)
    }
}

impl Key {
    pub fn new(text: &[u8], source: &str) -> Result<Self> {
        let too_short = || KeyError::TooShort { origin: source.into() };
        let text = text.trim_ascii();
        if text.len() < MIN_KEY_BYTES {
            return Err(too_short().into());
        }
        let key = UnboundKey::new(&AES_256_GCM_SIV, digest(&SHA256, text).as_ref());
        let cipher = LessSafeKey::new(key.map_err(|_| too_short())?).into();
        Ok(Self { cipher, source: source.into() })
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read(path).map_err(Error::io("read the key for secrets in", path))?;
        Self::new(&text, &path.to_string_lossy())
    }

    /// If two processes create the key at once, both get the key that was written first.
    pub(crate) fn create(path: &Path) -> Result<Self> {
        files::create_once(path, &format!("{}\n", random::hex(4)))?;
        Self::read(path)
    }

    pub(crate) fn seal(&self, environment: &str, text: &str, salt: &str) -> Result<String> {
        let (mut bytes, environment) = (Vec::from(text), Aad::from(environment));
        let sealed = self.cipher.seal_in_place_append_tag(nonce(salt), environment, &mut bytes);
        sealed.map_err(|_| KeyError::SecretTooLong)?;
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
        let wrong_key =
            || KeyError::WrongKey { origin: self.source.clone(), owner: environment.into() };
        Ok(open().ok_or_else(wrong_key)?)
    }
}

/// The nonce is the start of the salt, padded with zeros.
fn nonce(salt: &str) -> Nonce {
    let bytes = std::array::from_fn(|at| salt.as_bytes().get(at).copied().unwrap_or(0));
    Nonce::assume_unique_for_key(bytes)
}

#[derive(Debug, thiserror::Error)]
enum KeyError {
    #[error(
        "the key in {origin} has under {MIN_KEY_BYTES} characters. Create one with \
         `openssl rand -hex 32`"
    )]
    TooShort { origin: Arc<str> },
    #[error(
        "the key in {origin} does not open the secrets of `{owner}`. Restore the key that \
         encrypted them"
    )]
    WrongKey { origin: Arc<str>, owner: String },
    #[error("a secret is too long")]
    SecretTooLong,
}

impl From<KeyError> for Error {
    fn from(error: KeyError) -> Self {
        match error {
            KeyError::WrongKey { .. } => Self::Refused(error.into()),
            _ => Self::Malformed(error.into()),
        }
    }
}
