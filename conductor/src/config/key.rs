//! The key that encrypts secrets in the store.

use std::path::Path;
use std::sync::Arc;

use ancor_compiler::name::Digest;
use ancor_sites::files;
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{Error, Result, random};

/// The prefix of an encrypted text. A reference to a channel's secret never contains a colon.
pub(crate) const SEALED: &str = "sealed:";

const MIN_KEY_BYTES: usize = 32;
/// No environment can have this name, so no marker can open a sealed key.
const OWNER_OF_KEYS: &str = "@keys";

#[derive(Clone)]
pub struct Key {
    cipher: Arc<LessSafeKey>,
    /// The cipher's key, which is a hash of the user's text.
    bytes: Arc<[u8]>,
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
        Ok(Self::from_bytes(digest(&SHA256, text).as_ref(), source).ok_or_else(too_short)?)
    }

    fn from_bytes(bytes: &[u8], source: &str) -> Option<Self> {
        let cipher = LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, bytes).ok()?).into();
        Some(Self { cipher, bytes: bytes.into(), source: source.into() })
    }

    /// Identifies the key, and may be stored and shown.
    pub(crate) fn fingerprint(&self) -> Digest {
        Digest::of_parts([b"fingerprint".as_slice(), &self.bytes])
    }

    /// The password of the repository for backups. The manual shows how to derive it in a shell.
    pub(crate) fn repository_password(&self) -> String {
        let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|it| format!("{it:02x}")));
        hex(digest(&SHA256, format!("restic:{}", hex(&self.bytes)).as_bytes()).as_ref())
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

    /// Seals the secret that `old` has sealed, with the same salt.
    pub(crate) fn seal_again(&self, environment: &str, sealed: &str, old: &Key) -> Result<String> {
        let salted = sealed.strip_prefix(SEALED).and_then(|it| it.split_once(':'));
        self.seal(environment, &old.open(environment, sealed)?, salted.map_or("", |it| it.0))
    }

    pub(crate) fn seal_key(&self, other: &Key) -> Result<String> {
        self.seal(OWNER_OF_KEYS, &BASE64_STANDARD.encode(&other.bytes), "")
    }

    pub(crate) fn open_key(&self, sealed: &str) -> Option<Key> {
        let bytes = BASE64_STANDARD.decode(self.open(OWNER_OF_KEYS, sealed).ok()?).ok()?;
        Self::from_bytes(&bytes, "the store")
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
         encrypted them. After `ancor state rekey`, that is the new key. If a rekey was \
         interrupted, run it again"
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
