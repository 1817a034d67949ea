//! Sealing secrets for the store, and opening them for the instances that are to have them.
//!
//! A marker refers either to a channel's secret, which the environment keeps sealed, or to a sealed
//! text itself. Sealing is AES-256-GCM-SIV with a fixed nonce, so that an unchanged parameter gives
//! an unchanged marker and reconfigures nobody. That shows which secrets are equal, and nothing else.
//! A value from someone who may not read secrets gets a random nonce, or they could test guesses that way.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ancor_compiler::secret;
use ancor_sites::files;
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::{Error, Result, random};

/// No reference to a channel's secret has a colon.
const SEALED: &str = "sealed:";
const SHORTEST_KEY: usize = 32;

#[derive(Clone)]
pub struct Key {
    cipher: Arc<LessSafeKey>,
    /// Where it came from, for messages.
    source: Arc<str>,
}

/// One environment's secrets. Without a key, it opens none.
#[derive(Clone, Default)]
pub struct Vault {
    pub(crate) key: Option<Key>,
    pub(crate) environment: String,
    /// Sealed texts, by reference.
    pub(crate) channels: Arc<BTreeMap<String, String>>,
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

pub(crate) fn is_sealed(reference: &str) -> bool {
    reference.starts_with(SEALED)
}

impl Vault {
    fn key(&self) -> Result<&Key> {
        self.key.as_ref().ok_or_else(|| Error::Refused("this needs the key for secrets".into()))
    }

    /// What is sealed for one environment does not open in another.
    pub(crate) fn seal(&self, text: &str) -> Result<String> {
        self.seal_with(text, "")
    }

    /// Equal texts are sealed alike only with the same `salt`, which must have no colon.
    pub(crate) fn seal_with(&self, text: &str, salt: &str) -> Result<String> {
        let (mut bytes, environment) = (Vec::from(text), Aad::from(&self.environment));
        let sealed =
            self.key()?.cipher.seal_in_place_append_tag(nonce(salt), environment, &mut bytes);
        sealed.map_err(|_| Error::Malformed("a secret is too long".into()))?;
        let colon = if salt.is_empty() { "" } else { ":" };
        Ok(format!("{SEALED}{salt}{colon}{}", BASE64_STANDARD.encode(bytes)))
    }

    pub(crate) fn open(&self, reference: &str) -> Result<String> {
        let sealed = match self.channels.get(reference) {
            Some(sealed) => sealed,
            None if is_sealed(reference) => reference,
            None => {
                return Err(Error::Refused(
                    format!("the secret {reference} is made at the commit").into(),
                ));
            }
        };
        self.key()?.open(&self.environment, sealed)
    }

    /// An instance's data with its secrets as text, and in `ancor.secret_paths` where they are.
    pub fn reveal(&self, mut data: Value) -> Result<Value> {
        let paths = secret::replace(&mut data, &mut |reference| self.open(reference))?;
        if !paths.is_empty() {
            data["ancor"]["secret_paths"] = paths.into();
        }
        Ok(data)
    }
}
